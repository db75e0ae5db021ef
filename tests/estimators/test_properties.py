"""Tests of each estimator's known properties, including biases that the contract cannot check."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from estimators.gradient_helpers import (
    compute_exact_gradient,
    compute_variance_ratio,
    create_discrete,
    sample_gradients,
)
from helpers import KEY, assert_mean, assert_trees_close
from scipy import integrate, special

import mcvae
from mcvae import testing

LOGITS = np.float32([0.4, -0.7, 1.1, 0.0, 0.3, -1.2])
CLASS_LOGITS = LOGITS.reshape(2, 3)
WEIGHTS = np.float32([1.0, -2.0, 0.5, 1.5, -1.0, 0.7])
LOGITS_CASES = [
    pytest.param(LOGITS, id="bernoulli"),
    pytest.param(CLASS_LOGITS, id="categorical", marks=pytest.mark.slow),
]


def compute_linear(z):
    return z.ravel() @ WEIGHTS - 0.3


def compute_quadratic(z):
    return compute_linear(z) ** 2


def create_two_classes(logits):
    return mcvae.Categorical(jnp.stack([logits, 0 * logits], -1))


@pytest.mark.parametrize("logits", LOGITS_CASES)
def test_straight_through_is_exact_for_linear_f(logits):
    (gradient,) = sample_gradients(mcvae.straight_through, compute_linear, logits, 1)
    assert_trees_close(gradient, compute_exact_gradient(compute_linear, logits))


@pytest.mark.parametrize("logits", LOGITS_CASES)
def test_reinmax_is_unbiased_for_quadratic_f_and_biased_for_quartic_f(logits):
    def compute_quartic(z):
        return compute_linear(z) ** 4

    gradients = sample_gradients(mcvae.reinmax, compute_quadratic, logits, num_samples=16)
    assert_mean(gradients, compute_exact_gradient(compute_quadratic, logits))
    gradients = sample_gradients(mcvae.reinmax, compute_quartic, logits)
    with pytest.raises(AssertionError):
        assert_mean(gradients, compute_exact_gradient(compute_quartic, logits), np.inf)


@pytest.mark.parametrize(
    ("estimator", "hard"),
    [
        pytest.param(mcvae.gumbel_softmax, True, id="hard"),
        pytest.param(mcvae.gumbel_rao, True, id="gumbel_rao", marks=pytest.mark.slow),
        pytest.param(
            functools.partial(mcvae.gumbel_softmax, hard=False),
            False,
            id="soft",
            marks=pytest.mark.slow,
        ),
    ],
)
@pytest.mark.parametrize(
    "create_q", [mcvae.Bernoulli, pytest.param(create_two_classes, marks=pytest.mark.slow)]
)
def test_gumbel_gradient_matches_quadrature(estimator, hard, create_q):
    def integrand(u):
        soft = special.expit((0.4 + special.logit(u)) / 0.7)
        return 2 * ((soft > 0.5 if hard else soft) + 1) * soft * (1 - soft) / 0.7

    gradients = sample_gradients(
        estimator, lambda z: (z.ravel()[0] + 1) ** 2, LOGITS[:1], create_q=create_q, temperature=0.7
    )
    assert_mean(gradients, integrate.quad(integrand, 0, 1, points=[special.expit(-0.4)])[0])


@pytest.mark.slow
def test_gumbel_rao_has_less_variance_than_gumbel_softmax():
    softmax_gradients, rao_gradients = (
        sample_gradients(estimator, compute_quadratic, CLASS_LOGITS, 5000, temperature=0.2)
        for estimator in (mcvae.gumbel_softmax, mcvae.gumbel_rao)
    )
    assert rao_gradients.var(0).sum() < 0.5 * softmax_gradients.var(0).sum()


def test_taylor_equals_local_expectation_for_quadratic_f():
    expected = sample_gradients(mcvae.local_expectation, compute_quadratic, LOGITS, 20)
    for curvature in (None, lambda z: 2 * WEIGHTS**2):
        actual = sample_gradients(mcvae.taylor, compute_quadratic, LOGITS, 20, curvature=curvature)
        assert_trees_close(actual, expected)


@pytest.mark.parametrize(
    ("params", "create_q"),
    [
        pytest.param(LOGITS, create_discrete, id="bernoulli", marks=pytest.mark.slow),
        pytest.param(CLASS_LOGITS, create_discrete, id="categorical", marks=pytest.mark.slow),
        pytest.param(LOGITS, lambda x: mcvae.Normal(x, jnp.exp(x / 4)), id="normal"),
    ],
)
def test_delta_method_has_no_variance_for_quadratic_f(params, create_q):
    def compute_expectation(x):
        layer = WEIGHTS[:, None], jnp.zeros(1)
        return mcvae.closed_form.linear_squared_error(jnp.array([0.3]), create_q(x), layer)

    gradients = sample_gradients(mcvae.delta_method, compute_quadratic, params, 20, create_q)
    expected = jax.jit(jax.grad(compute_expectation))(params)
    assert_trees_close(gradients, np.broadcast_to(expected, gradients.shape), 1e-4)


def test_muprop_has_no_variance_for_linear_f():
    assert sample_gradients(mcvae.muprop, compute_linear, LOGITS, 20).std(0).max() < 1e-5


@pytest.fixture(scope="module")
def disarm_gradients():
    return sample_gradients(mcvae.disarm, compute_quadratic, LOGITS)


def test_disarm_has_less_variance_than_arm(disarm_gradients):
    arm_gradients = sample_gradients(mcvae.arm, compute_quadratic, LOGITS)
    assert (disarm_gradients.var(0) < arm_gradients.var(0)).all()


@pytest.mark.slow
def test_disarm_with_two_classes_matches_binary_disarm(disarm_gradients):
    gradients = sample_gradients(
        mcvae.disarm, lambda z: compute_quadratic(z[:, 0]), LOGITS, create_q=create_two_classes
    )
    assert_mean(gradients, compute_exact_gradient(compute_quadratic, LOGITS), 0.01)
    np.testing.assert_allclose(gradients.var(0), disarm_gradients.var(0), 0.05)


@pytest.mark.slow
@pytest.mark.parametrize("logits", LOGITS_CASES)
def test_unordered_set_of_full_support_is_exact(logits):
    (gradient,) = sample_gradients(
        mcvae.unordered_set, compute_quadratic, logits, 1, num_samples=100
    )
    assert_trees_close(gradient, compute_exact_gradient(compute_quadratic, logits), 1e-4)


@pytest.mark.slow
def test_unordered_set_of_improbable_outcomes_has_variance_of_rloo():
    def compute_variance(estimator):
        logits = np.zeros(300, "float32")
        gradients = sample_gradients(estimator, jnp.sum, logits, 2000, num_samples=4)
        assert_mean(gradients.mean(1), 0.25, 0.005)
        return gradients.var(0).sum()

    expected = compute_variance(mcvae.rloo)
    assert compute_variance(mcvae.unordered_set) == pytest.approx(expected, rel=0.12)


@pytest.mark.slow
def test_measure_valued_is_unbiased_for_discontinuous_f():
    gradients = sample_gradients(
        mcvae.measure_valued,
        lambda z: z[0] > 1,
        np.float32([0, 1]),
        create_q=lambda x: mcvae.Normal(x[:1], x[1:]),
        num_samples=4,
    )
    assert_mean(gradients, np.exp(-0.5) / (2 * np.pi) ** 0.5)


@pytest.mark.slow
@pytest.mark.parametrize(
    "estimator", [mcvae.stl, functools.partial(mcvae.dreg, num_particles=3)], ids=["stl", "dreg"]
)
def test_path_derivative_is_zero_at_posterior(estimator):
    def create_q(params):
        return mcvae.Normal(params[:3], jnp.exp(params[3:]))

    gradients = sample_gradients(
        estimator, lambda z: create_q(LOGITS).log_prob(z), LOGITS, 20, create_q
    )
    assert np.abs(gradients).max() < 1e-5


@pytest.mark.slow
@pytest.mark.parametrize(
    ("estimator", "reference", "problem_name"),
    [(mcvae.dreg, mcvae.iwae, "normal"), (mcvae.rws, mcvae.vimco, "bernoulli")],
)
def test_decoder_receives_gradient_of_bound(estimator, reference, problem_name):
    problem = testing.PROBLEMS[problem_name]

    def compute_gradient(estimator, params):
        return jax.grad(lambda x: estimator(KEY, *problem(x), 5).value.sum())(params)["f"]

    compute_both = jax.jit(lambda x: [compute_gradient(e, x) for e in (estimator, reference)])
    assert_trees_close(*compute_both(problem.params))


def test_rws_moves_q_towards_posterior():
    target = np.float32([1.5, -1.0])
    gradients = sample_gradients(
        mcvae.rws,
        lambda z: mcvae.Bernoulli(target).log_prob(z),
        LOGITS[:2],
        300,
        num_particles=5000,
    )
    assert_mean(gradients, special.expit(target) - special.expit(LOGITS[:2]))


def create_network_only_relax():
    params = jax.jit(lambda: mcvae.relax.declaration.init_control(KEY, mcvae.Bernoulli(LOGITS)))()
    return functools.partial(mcvae.relax, control_params=params | {"scale": 0.0})


@pytest.mark.slow
@pytest.mark.parametrize(
    "create_estimator",
    [
        lambda: functools.partial(
            mcvae.rebar, control_params={"log_temperature": 0.0, "scale": 0.3}
        ),
        create_network_only_relax,
        lambda: mcvae.rodeo,
        lambda: functools.partial(mcvae.double_cv, control_params=0.0),
        lambda: functools.partial(
            mcvae.relax, control=lambda params, z: z @ params, control_params=np.zeros(6, "float32")
        ),
    ],
    ids=["rebar", "relax", "rodeo", "double_cv", "custom_control"],
)
def test_control_loss_reduces_variance(create_estimator):
    def create_problem(logits):
        return lambda z: 3 * compute_linear(z) + compute_quadratic(z) / 4 + 4, mcvae.Bernoulli(
            logits
        )

    assert compute_variance_ratio(create_estimator(), create_problem, LOGITS, 5000, 2) < 0.85


@pytest.mark.slow
def test_rebar_baselines_remove_offset_that_control_leaves():
    def f(z):
        return compute_linear(z) + 30 * jnp.square(z - 0.5).sum()  # Much lower at a relaxed draw.

    @jax.jit
    def run_rebar(state, baseline):
        def estimate_value(logits, key):
            estimate = mcvae.rebar(key, f, mcvae.Bernoulli(logits), state=state, baseline=baseline)
            return estimate.value

        return jax.vmap(jax.grad(estimate_value), (None, 0))(LOGITS, jax.random.split(KEY, 20_000))

    expected = compute_exact_gradient(f, LOGITS)

    def compute_variance(state, baseline):
        gradients = np.asarray(run_rebar(state, baseline))
        assert_mean(gradients, expected, 0.1)
        return gradients.var(0).sum()

    state = jax.device_get(
        jax.jit(lambda: mcvae.rebar(KEY, f, mcvae.Bernoulli(LOGITS), 1000).state)()
    )
    zero_state, zero = jax.tree.map(np.zeros_like, state), np.float32(0)
    variance = compute_variance(state, zero)
    assert variance == pytest.approx(compute_variance(zero_state, state.mean[0]), rel=1e-3)
    assert variance < 0.6 * compute_variance(zero_state, zero)


def create_three_layers(x):
    return mcvae.Chain(
        mcvae.Bernoulli(x[:2]),
        lambda z: mcvae.Categorical((x[2:5] + 2 * z[0] * WEIGHTS[:3] - z[1] * x[:3])[None]),
        lambda z: mcvae.Bernoulli(x[5:] + z @ WEIGHTS[3:]),
    )


def compute_layered_quadratic(z):
    return compute_quadratic(jnp.concatenate([x.ravel() for x in z]))


@pytest.fixture(scope="module")
def three_layer_gradient():
    (gradient,) = sample_gradients(
        mcvae.exact, compute_layered_quadratic, LOGITS, 1, create_three_layers
    )
    return gradient


@pytest.mark.slow
@pytest.mark.parametrize("name", ["rebar", "relax", "double_cv", "muprop", "flip_cv", "disarm"])
def test_gradient_is_unbiased_for_heterogeneous_chain(name, three_layer_gradient):
    estimator, f = mcvae.ESTIMATORS[name], compute_layered_quadratic
    gradients = sample_gradients(estimator, f, LOGITS, create_q=create_three_layers, num_samples=2)
    assert_mean(gradients, three_layer_gradient, 0.015)
