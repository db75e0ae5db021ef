"""Invalid parameters give NaN, and a zero-probability example does not affect the others."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import KEY, assert_trees_close

import mcvae
from mcvae import ESTIMATORS, Bernoulli, Categorical, Normal, kl_divergence

INF = np.inf
NORMAL_ESTIMATORS = ["rloo", "pathwise", "iwae", "measure_valued", "muprop"]
CATEGORICAL_ESTIMATORS = ["rloo", "exact", "rebar", "gumbel_softmax", "reinmax", "unordered_set"]
RELAXATIONS = ["gumbel_softmax", "gumbel_rao", "reinmax"]
BOUNDS = ["iwae", "dreg", "vimco", "ovis", "rws"]
FUNCTIONS = {"square": lambda z: z[:, 0] ** 2, "identity": lambda z: z[:, 0]}


def evaluate_cases(function, cases, *args):
    """Returns {case: function(case, *args)}, from one program that shares its sampling code."""
    return jax.device_get(jax.jit(lambda *args: {x: function(x, *args) for x in cases})(*args))


@pytest.fixture(scope="module")
def negative_scale_results():
    def differentiate(case, loc):
        estimator, f, scale = ESTIMATORS[case[0]], FUNCTIONS[case[1]], np.float32([[1], [-1]])
        value, pullback = jax.vjp(lambda x: estimator(KEY, f, Normal(x, scale), 2).value, loc)
        return value, pullback(jnp.ones(2))[0][:, 0]

    cases = [(name, f_name) for name in NORMAL_ESTIMATORS for f_name in FUNCTIONS]
    return evaluate_cases(differentiate, cases, np.full((2, 1), 0.3, "float32"))


@pytest.mark.parametrize("name", NORMAL_ESTIMATORS)
@pytest.mark.parametrize("f_name", FUNCTIONS)
def test_negative_scale_gives_nan_value_and_gradient(name, f_name, negative_scale_results):
    for result in negative_scale_results[name, f_name]:
        assert np.isfinite(result[0]) and np.isnan(result[1])


def test_negative_scale_gives_nan_outside_estimators():
    @jax.jit
    def compute_outputs():
        q, layer = Normal(jnp.zeros(1), -1.0), (jnp.ones((1, 1)), jnp.zeros(1))
        error = mcvae.closed_form.linear_squared_error(jnp.zeros(1), q, layer)
        return q.sample(KEY)[0], q.log_prob(jnp.ones(1)), kl_divergence(q, q), error

    assert np.isnan(compute_outputs()).all()


def test_negative_scale_from_link_gives_nan():
    @jax.jit
    def estimate(logits):
        q = mcvae.Chain(Bernoulli(logits), lambda z: Normal(z, 1 - 2 * z))
        return mcvae.rloo(KEY, lambda z: z[0][0], q, 32).value

    assert np.isnan(estimate(np.zeros(1)))


def test_infinite_logit_has_probability_one():
    @jax.jit
    def compute_outputs(logits):
        q, uniform = Categorical(logits), Categorical(jnp.zeros((1, 3)))
        return q.sample(KEY, 100), q.log_prob(jnp.eye(3)[:, None]), kl_divergence(q, uniform)

    samples, log_probs, kl = jax.device_get(compute_outputs(np.array([[0, INF, 0]])))
    assert (samples == [0, 1, 0]).all()
    assert log_probs.tolist() == [-INF, 0, -INF]
    assert kl == pytest.approx(np.log(3))


@pytest.mark.slow
def test_infinite_logit_gives_exact_value_and_zero_gradient():
    def estimate(name, logits):
        return ESTIMATORS[name](KEY, lambda z: z[0, 1], Categorical(logits), 2).value

    logits = np.array([[0, INF, 0]])
    results = evaluate_cases(jax.value_and_grad(estimate, 1), CATEGORICAL_ESTIMATORS, logits)
    assert_trees_close(results, dict.fromkeys(CATEGORICAL_ESTIMATORS, (1.0, np.zeros((1, 3)))))


@functools.partial(jax.jit, static_argnums=0)
def compute_estimates(family, logits):
    def f(z):
        return (z.reshape(2, 2) > 0).sum(-1)

    q = family(logits)
    estimates = [ESTIMATORS[name](KEY, f, q, 4) for name in ("rloo", "exact", "local_expectation")]
    return [x for estimate in estimates for x in (estimate.value, estimate.stderr)]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "logits"),
    [
        (Categorical, [[[0, 1.0]], [[0, np.nan]]]),
        (Categorical, [[[0, 1.0]], [[-INF, -INF]]]),
        (Bernoulli, [[0, 1.0], [0, np.nan]]),
    ],
)
def test_undefined_probabilities_give_nan(family, logits):
    sample = np.asarray(family(np.array(logits)).sample(KEY)).reshape(2, 2).sum(-1)
    outputs = [sample, *compute_estimates(family, np.array(logits))]
    assert np.isnan(outputs).tolist() == [[False, True]] * len(outputs)


@jax.jit
def differentiate_relaxations(logits, temperature):
    def estimate(name, logits):
        return ESTIMATORS[name](KEY, jnp.sum, Bernoulli(logits), temperature=temperature).value

    return {name: jax.value_and_grad(estimate, 1)(name, logits) for name in RELAXATIONS}


@pytest.mark.slow
@pytest.mark.parametrize("name", RELAXATIONS)
@pytest.mark.parametrize("temperature", [-1.0, 0.0])
def test_traced_nonpositive_temperature_gives_nan(name, temperature):
    value, gradient = differentiate_relaxations(np.array([0.4]), temperature)[name]
    assert np.isnan(value) and np.isnan(gradient)


def test_zero_probability_outcome_has_infinite_log_prob_and_kl():
    @jax.jit
    def compute_outputs(logits):
        q, uniform = Bernoulli(logits), Bernoulli(jnp.zeros(1))
        log_probs = q.log_prob(jnp.ones((2, 1))), q.log_prob(jnp.zeros((2, 1)))
        return log_probs, (kl_divergence(uniform, q), kl_divergence(q, q))

    log_probs, kls = compute_outputs(np.array([[-INF], [INF]]))
    assert np.array(log_probs).tolist() == [[-INF, 0], [0, -INF]]
    assert np.array(kls).tolist() == [[INF, INF], [0, 0]]


@pytest.mark.parametrize(
    "family",
    [Bernoulli, lambda x: Categorical(x[:, None]), lambda x: Normal(x, jnp.exp(x))],
    ids=["bernoulli", "categorical", "normal"],
)
def test_kl_of_nearly_equal_distributions_is_nonnegative(family):
    x = np.random.default_rng(0).normal(size=(1000, 3))
    compute_kl = jax.jit(lambda x, y: kl_divergence(family(x), family(y)))
    assert np.asarray(compute_kl(x, x + 1e-5 * x[::-1])).min() >= 0


@jax.jit
def differentiate_bounds(params, offset, weights):
    """Differentiates the weighted sum of two examples. The second's log_joint gets `offset`."""

    def estimate(name, params):
        def log_joint(z):
            return jnp.array([0, offset]) - params[1] * z[:, 0] ** 2

        q = Normal(jnp.full((2, 1), params[0]), 1.0)
        return ESTIMATORS[name](KEY, log_joint, q, 3).value @ weights

    return {name: jax.value_and_grad(estimate, 1)(name, params) for name in BOUNDS}


@pytest.mark.slow
@pytest.mark.parametrize("name", BOUNDS)
def test_zero_probability_example_adds_no_gradient_to_bound(name):
    params = np.array([0.3, 0.7])
    _, expected = differentiate_bounds(params, 0.0, np.array([1.0, 0.0]))[name]
    assert_trees_close(differentiate_bounds(params, -INF, np.ones(2))[name], (-INF, expected))


@pytest.mark.slow
def test_f_at_zero_probability_outcome_is_ignored():
    def estimate(name, scale):
        q = Categorical(np.array([[0, -INF]]))
        return ESTIMATORS[name](KEY, lambda z: jnp.log(scale * z[0, 0]), q, 2).value

    names = ["exact", "unordered_set", "local_expectation"]
    results = evaluate_cases(jax.value_and_grad(estimate, 1), names, 1.0)
    assert results == dict.fromkeys(names, (0, 1))


def test_joint_rejects_tuple():
    with pytest.raises(mcvae.UsageError, match="Joint takes a dict of named parts"):
        mcvae.Joint((Bernoulli(jnp.zeros(1)),) * 2)


@pytest.mark.parametrize("name", ["flip_cv", "nvil", "rebar"])
def test_nan_state_is_rejected(name):
    estimator, q = ESTIMATORS[name], Bernoulli(jnp.zeros(3))
    state = jax.tree.map(lambda x: x + np.nan, estimator.declaration.init_state(q))
    with pytest.raises(mcvae.UsageError, match="has NaN; restart from state=None"):
        estimator(KEY, jnp.sum, q, state=state)


@pytest.mark.slow
def test_traced_nan_state_resets_flip_cv():
    @jax.jit
    @jax.grad
    def compute_gradient(logits, state):
        return mcvae.flip_cv(KEY, lambda z: z.sum() ** 2, Bernoulli(logits), state=state).value

    logits = jnp.zeros(3)
    state = mcvae.flip_cv.declaration.init_state(Bernoulli(logits))
    nan_state = jax.tree.map(lambda x: x + np.nan, state)
    np.testing.assert_array_equal(
        compute_gradient(logits, nan_state), compute_gradient(logits, state)
    )
