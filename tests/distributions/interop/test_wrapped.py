"""NumPyro and Distrax distributions through `mcvae.wrap`."""

import distrax
import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as npd
import pytest
import scipy.special
from helpers import KEY, assert_mean, map_over_keys

import mcvae
from mcvae._core.derivative_guards import unwrap_runtime_errors
from mcvae.distributions.interop.supports import has_valid_parameters

PARAMS = jnp.array([2.0, 3.0])

# Each is (q of the parameters, f, the exact mean).
CASES = {
    "gamma": (lambda p: mcvae.wrap(npd.Gamma(p[:1], p[1:])), jnp.sum, lambda p: p[0] / p[1]),
    "beta": (lambda p: mcvae.wrap(npd.Beta(p[:1], p[1:])), jnp.sum, lambda p: p[0] / p.sum()),
    "dirichlet": (lambda p: mcvae.wrap(npd.Dirichlet(p)), lambda z: z[0], lambda p: p[0] / p.sum()),
    "categorical": (
        lambda p: mcvae.wrap(npd.Categorical(logits=p[None])),
        jnp.sum,
        lambda p: jax.nn.softmax(p)[1],
    ),
    "bernoulli_at_zero": (
        lambda p: mcvae.wrap(npd.Bernoulli(logits=p - PARAMS).to_event(1)),
        jnp.sum,
        lambda p: jax.nn.sigmoid(p - PARAMS).sum(),
    ),
    "distrax_normal": (
        lambda p: mcvae.wrap(distrax.Normal(p[:1], p[1:]), reparameterized=True),
        lambda z: z[0] ** 2,
        lambda p: p @ p,
    ),
    "distrax_bernoulli": (
        lambda p: mcvae.wrap(distrax.Bernoulli(p), reparameterized=False),
        jnp.sum,
        lambda p: jax.nn.sigmoid(p).sum(),
    ),
}


@pytest.mark.parametrize(
    ("name", "estimator"),
    [
        pytest.param("gamma", mcvae.pathwise, marks=pytest.mark.slow),
        pytest.param("beta", mcvae.pathwise, marks=pytest.mark.slow),
        pytest.param("dirichlet", mcvae.pathwise, marks=pytest.mark.slow),
        pytest.param("gamma", mcvae.rloo, marks=pytest.mark.slow),
        pytest.param("distrax_bernoulli", mcvae.rloo, marks=pytest.mark.slow),
        ("distrax_normal", mcvae.pathwise),
        ("categorical", mcvae.rloo),
        ("bernoulli_at_zero", mcvae.reinforce),
    ],
)
def test_gradients_match_closed_forms(name, estimator):
    create_q, f, compute_mean = CASES[name]
    gradients = map_over_keys(
        lambda key: jax.grad(lambda p: estimator(key, f, create_q(p), 4).value)(PARAMS), 50_000
    )
    exact = np.asarray(jax.jit(jax.grad(compute_mean))(PARAMS))
    assert_mean(gradients, exact, 0.007 * abs(exact).max())


@pytest.mark.slow
def test_wrapped_part_of_a_joint_preserves_the_example_axes():
    q = mcvae.Joint(
        {"a": mcvae.wrap(npd.Gamma(jnp.full((3, 2), 2.0))), "b": mcvae.Bernoulli(jnp.zeros((3, 1)))}
    )
    estimate = jax.jit(
        lambda q: mcvae.rloo(KEY, lambda z: z["a"].sum(-1) * z["b"][:, 0], q, 10_000)
    )(q)
    assert estimate.value.shape == (3,)
    assert (np.abs(np.asarray(estimate.value) - 2) < 4 * np.asarray(estimate.stderr)).all()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: mcvae.wrap(distrax.Normal(PARAMS, 1.0)), "reparameterized=True or False"),
        (lambda: mcvae.wrap(distrax.Bernoulli(PARAMS), reparameterized=True), "draws integers"),
        (lambda: mcvae.wrap(npd.Poisson(PARAMS), reparameterized=True), "no reparameterized draws"),
        (lambda: mcvae.pathwise(KEY, jnp.sum, mcvae.wrap(npd.Poisson(PARAMS))), "use rloo"),
        (
            lambda: mcvae.pathwise(
                KEY, jnp.sum, mcvae.wrap(npd.Gamma(PARAMS)), sampler=mcvae.samplers.sobol
            ),
            "own noise",
        ),
        (lambda: mcvae.pathwise(KEY, jnp.sum, npd.Gamma(PARAMS)), r"mcvae\.wrap"),
    ],
)
def test_invalid_arguments_raise(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call()


def sample_values_and_gradients(estimator, f, create_q, x, count=100_000, **options):
    """Returns `count` estimates of (value, gradient) for `create_q` at the scalar `x`."""

    def estimate(x, key):
        return estimator(key, f, create_q(x[None]), **options).value

    return map_over_keys(
        lambda key: jnp.stack(jax.value_and_grad(estimate)(jnp.float32(x), key)), count
    )


def create_bounded_flow(library, loc, scale):
    if library == "numpyro":
        flow = npd.TransformedDistribution(
            npd.Normal(loc, scale), npd.transforms.SigmoidTransform()
        )
        return mcvae.wrap(flow)
    return mcvae.wrap(distrax.Transformed(distrax.Normal(loc, scale), distrax.Tanh()), True)


@pytest.mark.parametrize(
    ("library", "loc", "scale", "exact"),
    [
        ("distrax", 1.0, 3.0, (-2.106, -0.525)),
        pytest.param("numpyro", 10.0, 8.0, (-8.25, -0.804), marks=pytest.mark.slow),
    ],
)
@pytest.mark.parametrize(
    "estimator",
    [
        pytest.param(mcvae.iwae, marks=pytest.mark.slow),
        mcvae.stl,
        pytest.param(mcvae.dreg, marks=pytest.mark.slow),
    ],
)
def test_saturated_flow_computes_log_q_in_the_forward_pass(library, loc, scale, exact, estimator):
    def create_q(loc):
        return create_bounded_flow(library, loc, scale)

    draws = sample_values_and_gradients(
        estimator, lambda z: -(z[0] ** 2), create_q, loc, 20_000, num_samples=8
    )
    assert np.all(np.abs(draws.mean(0) - exact) < 4.5 * draws.std(0) / len(draws) ** 0.5 + 0.005)
    assert draws.std(0)[1] / len(draws) ** 0.5 < 0.005


T = npd.transforms
# Each is (a flow with a constant support, the sum of its draw as a function of x and normal noise).
FLOWS = {
    "numpyro_composed": (
        lambda x: (
            npd.TransformedDistribution(
                npd.Normal(0, 1),
                T.ComposeTransform([T.AffineTransform(x, 2 * x), T.SigmoidTransform()]),
            )
            .expand([2, 1])
            .to_event(2)
        ),
        lambda x, noise: 2 * jax.nn.sigmoid(x + 2 * x * noise),
    ),
    "numpyro_scaled_positive": (
        lambda x: npd.TransformedDistribution(npd.LogNormal(0, 0.3), T.AffineTransform(0, x)),
        lambda x, noise: x * jnp.exp(0.3 * noise),
    ),
    "distrax_chained": (
        lambda x: distrax.Independent(
            distrax.Transformed(
                distrax.Normal(0.0, 1.0),
                distrax.Chain([distrax.Tanh(), distrax.ScalarAffine(x * jnp.ones(2), 6 * x)]),
            ),
            1,
        ),
        lambda x, noise: 2 * jnp.tanh(x + 6 * x * noise) + 0 * x,
    ),
    "distrax_diagonal": (
        lambda x: distrax.MultivariateNormalDiag(x, x),
        lambda x, noise: x + x * noise,
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", FLOWS)
@pytest.mark.parametrize("estimator", [mcvae.rloo, mcvae.pathwise])
def test_flow_gradient_matches_quadrature(name, estimator):
    flow, transform = FLOWS[name]
    noise = np.linspace(-8, 8, 4001)
    weights = scipy.special.softmax(-(noise**2) / 2)
    exact = jax.jit(jax.value_and_grad(lambda x: (weights * transform(x, noise)).sum()))(0.7)
    draws = sample_values_and_gradients(
        estimator, jnp.sum, lambda x: mcvae.wrap(flow(x), True), 0.7, 50_000, num_samples=16
    )
    assert_mean(draws, np.array(exact), 0.005)


VARIABLE_SUPPORTS = {
    "uniform": lambda x: npd.Uniform(0, x),
    "expanded": lambda x: npd.Uniform(0, x).expand([3]).to_event(1),
    "truncated": lambda x: npd.TruncatedNormal(low=x),
    "pareto": lambda x: npd.Pareto(x, 3.0),
    "delta": lambda x: npd.Delta(x),
    "shifted": lambda x: npd.TransformedDistribution(npd.Exponential(), T.AffineTransform(x, 1)),
    "distrax_uniform": lambda x: distrax.Uniform(0.0, x),
    "distrax_scaled_beta": lambda x: distrax.Transformed(
        distrax.Beta(1.0, 1.0), distrax.ScalarAffine(0.0, x)
    ),
    "distrax_scaled_tanh": lambda x: distrax.Transformed(
        distrax.Normal(0.0, 1.0), distrax.Chain([distrax.ScalarAffine(0.0, x), distrax.Tanh()])
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", VARIABLE_SUPPORTS)
@pytest.mark.parametrize("estimator", [mcvae.reinforce, mcvae.stl])
def test_score_gradient_raises_if_the_support_depends_on_a_parameter(name, estimator):
    def estimate(x):
        return estimator(KEY, jnp.sum, mcvae.wrap(VARIABLE_SUPPORTS[name](x), True)).value

    assert np.isfinite(estimate(PARAMS[:1]))
    for gradient in (jax.grad(estimate), jax.jit(jax.grad(estimate)), jax.grad(jax.jit(estimate))):
        with (
            pytest.raises(ValueError, match=r"depends on a parameter.* use pathwise"),
            unwrap_runtime_errors(),
        ):
            gradient(PARAMS[:1]).block_until_ready()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("estimator", "f", "q", "x", "exact"),
    [
        (mcvae.pathwise, jnp.sum, VARIABLE_SUPPORTS["uniform"], 2.0, 0.5),
        (mcvae.pathwise, jnp.sum, VARIABLE_SUPPORTS["truncated"], 0.0, 0.63662),
        (mcvae.iwae, lambda z: -(z[0] ** 2) / 2, VARIABLE_SUPPORTS["uniform"], 2.0, -1 / 6),
        (mcvae.rloo, jnp.sum, lambda x: npd.TruncatedNormal(x, low=0.0), 0.0, 1 - 0.63662),
    ],
)
def test_supported_estimators_are_unbiased_for_a_bounded_support(estimator, f, q, x, exact):
    draws = sample_values_and_gradients(
        estimator, f, lambda x: mcvae.wrap(q(x)), x, 50_000, num_samples=16
    )
    assert_mean(draws[:, 1], exact)


class BinaryDistribution(npd.Distribution):
    """A user's class. With no `arg_constraints`, NumPyro reports it as reparameterized."""

    pytree_data_fields = ("logits",)
    support = npd.constraints.boolean

    def __init__(self, logits):
        self.logits = logits
        super().__init__(logits.shape)

    def sample(self, key, sample_shape=()):
        return 1.0 * jax.random.bernoulli(key, jax.nn.sigmoid(self.logits))

    def log_prob(self, value):
        return jax.nn.log_sigmoid((2 * value - 1) * self.logits)


class UndeclaredBinaryDistribution(BinaryDistribution):
    support = npd.constraints.real


@pytest.mark.slow
@pytest.mark.parametrize("family", [BinaryDistribution, UndeclaredBinaryDistribution])
def test_discrete_distribution_is_scored_regardless_of_its_declaration(family):
    with pytest.raises(ValueError, match="use rloo"):
        mcvae.pathwise(KEY, jnp.sum, mcvae.wrap(family(PARAMS)))
    draws = sample_values_and_gradients(
        mcvae.rloo, jnp.sum, lambda x: mcvae.wrap(family(x)), 0.0, num_samples=4
    )
    assert_mean(draws[:, 1], 0.25)


@pytest.mark.parametrize(
    "dist",
    [
        distrax.Bernoulli(PARAMS, dtype=float),
        distrax.OneHotCategorical(PARAMS, dtype=float),
        distrax.MixtureSameFamily(
            distrax.Categorical(PARAMS[None]), distrax.Normal(PARAMS[None], 1)
        ),
    ],
    ids=["bernoulli", "one_hot", "mixture"],
)
def test_discrete_draw_with_a_float_dtype_is_not_reparameterizable(dist):
    with pytest.raises(ValueError, match="makes a discrete choice"):
        mcvae.wrap(dist, reparameterized=True)


@pytest.mark.parametrize(
    ("estimator", "q"),
    [
        (mcvae.pathwise, lambda x: mcvae.wrap(npd.Normal(0.3, x))),
        pytest.param(
            mcvae.pathwise,
            lambda x: mcvae.wrap(distrax.Normal(0.3, x), True),
            marks=pytest.mark.slow,
        ),
        pytest.param(
            mcvae.rloo, lambda x: mcvae.wrap(npd.Bernoulli(probs=x)), marks=pytest.mark.slow
        ),
        (mcvae.rloo, lambda x: mcvae.wrap(distrax.Bernoulli(probs=1 - x), False)),
    ],
)
def test_traced_parameter_out_of_range_gives_nan_for_its_example(estimator, q):
    def estimate(x):
        values = estimator(KEY, lambda z: z[:, 0] ** 2, q(x), 8).value
        return values.sum(), values

    gradients, values = jax.jit(jax.grad(estimate, has_aux=True))(np.array([[0.5], [-0.5]]))
    for result in (np.asarray(values), np.asarray(gradients)[:, 0]):
        assert np.isfinite(result[0]) and np.isnan(result[1])


def test_missing_distrax_parameter_attribute_raises():
    dist = distrax.Gamma(PARAMS, PARAMS)
    dist.renamed_rate = vars(dist).pop("_rate")
    with pytest.raises(RuntimeError, match="Gamma has no `_rate`"):
        has_valid_parameters(dist, ())


def test_clipped_distrax_support_raises_on_the_score_gradient():
    def estimate(maximum):
        dist = distrax.ClippedNormal(jnp.zeros(1), 1.0, -1.0, maximum)
        return mcvae.rloo(KEY, jnp.sum, mcvae.wrap(dist, reparameterized=False)).value

    with pytest.raises(ValueError, match="depends on a parameter"):
        jax.eval_shape(jax.grad(estimate), 1.0)


def test_scalar_distribution_has_an_unbiased_gradient():
    def estimate(rate, key):
        return mcvae.pathwise(key, lambda z: z, mcvae.wrap(npd.Exponential(rate))).value

    assert_mean(map_over_keys(lambda key: jax.grad(estimate)(2.0, key), 50_000), -0.25)


def test_kl_divergence_uses_the_closed_form_of_the_library():
    def compute_kl(prior_family):
        q, p = npd.Normal(jnp.ones((3, 2))), prior_family(jnp.zeros(2))
        return mcvae.kl_divergence(mcvae.wrap(q), mcvae.wrap(p))

    np.testing.assert_allclose(jax.jit(lambda: compute_kl(npd.Normal))(), np.ones(3), rtol=1e-6)
    with pytest.raises(mcvae.UsageError, match="no closed-form KL"):
        jax.eval_shape(lambda: compute_kl(npd.Cauchy))
