"""Tests of the estimators on a Scan: a Markov chain and a random walk with known expectations."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import KEY, assert_mean, map_over_keys

import mcvae

RNG = np.random.default_rng(0)
LOGITS, REWARDS = np.float32(RNG.normal(size=(3, 3))), np.float32(RNG.normal(size=(40, 2, 3)))
INITIAL_STATES = np.eye(3, dtype="float32")[:2]


def mark_slow(*values):
    return [pytest.param(value, marks=pytest.mark.slow) for value in values]


def differentiate(function, x):
    """Returns the gradient of a NumPy `function` at `x`, by complex-step differentiation."""
    steps = 1e-20j * np.eye(x.size).reshape(-1, *x.shape)
    return np.reshape([function(x + step).imag / 1e-20 for step in steps], x.shape)


def create_markov_chain(logits, length):
    """Returns two Markov chains on three states, which start from states 0 and 1."""

    def step(previous, _):
        return mcvae.Categorical((previous @ logits)[:, None]), lambda z: z[:, 0]

    return mcvae.Scan(step, INITIAL_STATES, length)


def compute_rewards(z):
    return (z[:, :, 0] * REWARDS[: z.shape[1]].swapaxes(0, 1)).sum(-1)


def compute_transitions(logits):
    return np.exp(logits) / np.exp(logits).sum(-1, keepdims=True)


def compute_expected_reward(logits, length, shift=0):
    """Runs the forward algorithm. The state at step t gets the reward of step t - `shift`."""
    marginal, total = INITIAL_STATES, 0
    for t in range(length):
        marginal = marginal @ compute_transitions(logits)
        total += (marginal * REWARDS[(t - shift) % length]).sum()
    return total


def sample_gradients(name, f, length=5, count=40_000, **options):
    def estimate_total(logits, key):
        q = create_markov_chain(logits, length)
        return mcvae.ESTIMATORS[name](key, f, q, **options).value.sum()

    return map_over_keys(lambda key: jax.grad(estimate_total)(LOGITS, key), count)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["reinforce", "rloo", "nvil"])
@pytest.mark.optimized
def test_score_gradient_matches_forward_algorithm(name):
    expected = differentiate(lambda x: compute_expected_reward(x, 5), LOGITS)
    assert_mean(sample_gradients(name, compute_rewards, count=320_000), expected, 0.0025)


@pytest.mark.slow
def test_per_step_terms_reduce_variance():
    per_step, summed = (
        sample_gradients("rloo", f, 40, 4000)
        for f in (compute_rewards, lambda z: compute_rewards(z).sum(-1))
    )
    assert per_step.var(0).sum() < 0.7 * summed.var(0).sum()


@pytest.mark.slow
@pytest.mark.optimized
def test_noncausal_terms_add_no_bias():
    gradients = sample_gradients(
        "rloo", lambda z: compute_rewards(jnp.roll(z, -1, 1)), count=320_000
    )
    expected = differentiate(lambda x: compute_expected_reward(x, 5, 1), LOGITS)
    assert_mean(gradients, expected, 0.0025)


@pytest.mark.parametrize(
    "wrap", [pytest.param(lambda f: f, id="checked"), *mark_slow(mcvae.unchecked)]
)
def test_single_noncausal_term_in_long_scan_adds_no_bias(wrap):
    def f(z):
        return jnp.zeros(z.shape[:2]).at[:, 100].set(z[:, 101, 0])

    def estimate_total(logits, key):
        def step(_, logit):
            return mcvae.Bernoulli(jnp.full((1, 1), logit)), lambda z: 0.0

        return mcvae.rloo(key, wrap(f), mcvae.Scan(step, 0.0, 300, logits), 4).value.sum()

    gradients = map_over_keys(lambda key: jax.grad(estimate_total)(jnp.zeros(300), key)[101], 500)
    assert_mean(gradients, 0.25, 0.01)


@pytest.mark.slow
def test_second_derivative_matches_forward_algorithm():
    def estimate_total(t, key):
        return mcvae.rloo(key, compute_rewards, create_markov_chain(t * LOGITS, 4), 4).value.sum()

    derivatives = map_over_keys(lambda key: jax.grad(jax.grad(estimate_total))(1.0, key), 60_000)
    totals = [compute_expected_reward(t * np.float64(LOGITS), 4) for t in (0.999, 1, 1.001)]
    assert_mean(derivatives, np.diff(totals, 2)[0] / 0.001**2, 0.01)


@pytest.mark.slow
def test_vimco_on_hidden_markov_model_matches_enumeration():
    def log_joint(z):
        return create_markov_chain(LOGITS.T, 2).log_prob(z) + compute_rewards(z).sum(-1)

    first, second = np.array(list(itertools.product(range(3), repeat=2))).T

    def compute_path_probs(logits):
        """Returns the probabilities of the paths, shaped (chains, paths)."""
        transitions = compute_transitions(logits)
        return transitions[:2, first] * transitions[first, second]

    def compute_bound(logits):
        probs, rewards = compute_path_probs(logits), REWARDS[0][:, first] + REWARDS[1][:, second]
        weights = compute_path_probs(LOGITS.T) * np.exp(rewards) / probs
        pair_bounds = np.log((weights[:, None] + weights[..., None]) / 2)
        return (probs[:, None] * probs[..., None] * pair_bounds).sum()

    gradients = sample_gradients("vimco", log_joint, 2, num_particles=2)
    assert_mean(gradients, differentiate(compute_bound, LOGITS), 0.01)


@pytest.mark.parametrize("name", ["straight_through", *mark_slow("reinmax", "gumbel_softmax")])
def test_relaxation_matches_unrolled_chain(name):
    def estimate_unrolled(logits, key):
        def link(z):
            return mcvae.Categorical(z @ logits)

        def f(z):
            return compute_rewards(jnp.stack(z, 1)).sum(-1)

        q = mcvae.Chain(link(INITIAL_STATES[:, None]), link, link)
        return mcvae.ESTIMATORS[name](key, f, q).value.sum()

    unrolled = map_over_keys(lambda key: jax.grad(estimate_unrolled)(LOGITS, key), 40_000, 1)
    assert np.abs(unrolled.mean(0)).max() > 0.1
    assert_mean(sample_gradients(name, compute_rewards, 3) - unrolled, 0.0, 0.01)


@pytest.mark.parametrize("name", ["pathwise", *mark_slow("stl", "dreg", "rloo")])
def test_random_walk_with_inputs_matches_closed_form(name):
    drifts = np.float32([[0.5], [-1.0], [0.2]])
    has_entropy = mcvae.ESTIMATORS[name].declaration.objective != "expectation"

    def estimate_value(params, key):
        def step(previous, drift):
            return mcvae.Normal(params[0] * previous + drift, params[1]), lambda z: z

        q = mcvae.Scan(step, jnp.zeros(1), 3, drifts)
        return mcvae.ESTIMATORS[name](key, lambda z: -jnp.square(z[:, 0]), q).value

    def compute_objective(params):
        mean = variance = total = 0
        for drift in drifts[:, 0]:
            mean, variance = params[0] * mean + drift, params[0] ** 2 * variance + params[1] ** 2
            total += has_entropy * np.log(params[1]) - mean**2 - variance
        return total

    params = np.float32([0.8, 0.6])
    gradients = map_over_keys(lambda key: jax.grad(estimate_value)(params, key), 100_000)
    assert_mean(gradients, differentiate(compute_objective, params), 0.05)


def test_program_size_is_independent_of_length():
    def count_lines(length):
        def estimate_total(logits):
            q = create_markov_chain(logits, length)
            return mcvae.nvil(KEY, lambda z: z[:, :, 0, 0], q).value.sum()

        return len(jax.jit(jax.grad(estimate_total)).lower(LOGITS).as_text().splitlines())

    assert count_lines(1000) < 1.1 * count_lines(10)


@pytest.mark.slow
def test_step_that_couples_examples_raises():
    def step(previous, _):
        return mcvae.Bernoulli(previous), lambda z: z - z.mean(0)

    with pytest.raises(mcvae.UsageError, match="a link of q couples"):
        mcvae.rloo(KEY, lambda z: z.sum((1, 2)), mcvae.Scan(step, jnp.zeros((4, 2)), 3))


def test_estimator_without_scan_support_raises():
    with pytest.raises(mcvae.UsageError, match="cannot handle a Scan"):
        jax.eval_shape(lambda: mcvae.disarm(KEY, compute_rewards, create_markov_chain(LOGITS, 3)))


def test_pathwise_gradient_through_discontinuous_step_raises():
    def estimate_value(scale):
        def step(previous, _):
            return mcvae.Normal(previous, scale), lambda z: 1.0 * (z > 0)

        return mcvae.pathwise(KEY, jnp.sum, mcvae.Scan(step, jnp.zeros(1), 3)).value

    with pytest.raises(mcvae.UsageError, match="no gradient"):
        jax.eval_shape(jax.grad(estimate_value), 1.0)
