"""Scores at draws that saturate in float32, and draws with surrogate gradients."""

import distrax
import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from helpers import KEY, assert_mean

import mcvae
from mcvae._core.derivative_guards import unwrap_runtime_errors
from mcvae.diagnostics import check_gradient

# Each is (q of the parameters, f, the parameters, E[f] as a function of the parameters).
LOG_SPACE_FAMILIES = {
    "beta": (lambda p: dist.Beta(*p), jnp.sum, [0.1, 0.1], lambda p: p[0] / p.sum()),
    "distrax_beta": (lambda p: distrax.Beta(*p), jnp.sum, [0.1, 0.1], lambda p: p[0] / p.sum()),
    "expanded_beta": (
        lambda p: dist.Beta(*p).expand([2]).to_event(1),
        jnp.mean,
        [0.2, 0.05],
        lambda p: p[0] / p.sum(),
    ),
    "dirichlet": (dist.Dirichlet, lambda z: z[0], [0.02] * 3, lambda p: p[0] / p.sum()),
    "distrax_dirichlet": (distrax.Dirichlet, lambda z: z[0], [0.02] * 3, lambda p: p[0] / p.sum()),
    "gamma": (lambda p: dist.Gamma(p, 1.0), jnp.sum, [0.01, 0.02], jnp.sum),
    "gamma_rate": (lambda p: distrax.Gamma(*p), jnp.sum, [0.03, 0.2], lambda p: p[0] / p[1]),
    "inverse_gamma": (
        lambda p: dist.InverseGamma(*p),
        jnp.sum,
        [6.0, 2.0],
        lambda p: p[1] / (p[0] - 1),
    ),
}


def mark_slow_except(quick_name, names):
    return [x if x == quick_name else pytest.param(x, marks=pytest.mark.slow) for x in names]


def map_in_batches(function, count):
    """Returns `map_over_keys(function, count)`, at a lower cost for a Gamma sampler.

    Its rejection loop runs until the whole batch is accepted, and is slow in unoptimized code.
    """

    def map_keys(keys):
        return jax.lax.map(function, keys, batch_size=100)

    options = {"xla_backend_optimization_level": 1}
    return jax.jit(map_keys, compiler_options=options)(jax.random.split(KEY, count))


@pytest.mark.parametrize("name", mark_slow_except("gamma_rate", LOG_SPACE_FAMILIES))
def test_score_gradient_of_a_saturating_family_is_unbiased(name):
    family, f, parameters, compute_mean = LOG_SPACE_FAMILIES[name]
    parameters = np.float32(parameters)

    def estimate(parameters, key):
        return mcvae.rloo(key, f, mcvae.wrap(family(parameters), False), 32).value

    exact = jax.jit(jax.grad(compute_mean))(parameters)
    gradients = map_in_batches(
        lambda key: jax.grad(estimate)(parameters, key), 100_000 if name == "gamma" else 20_000
    )
    assert_mean(gradients, exact, 0.01 * np.abs(exact).max())


@pytest.mark.slow
@pytest.mark.parametrize("name", ["distrax_beta", "expanded_beta", "dirichlet", "inverse_gamma"])
def test_dreg_gradient_is_zero_when_q_equals_the_posterior(name):
    family, _, parameters, _ = LOG_SPACE_FAMILIES[name]
    parameters = 2 + np.float32(parameters)

    def estimate(x):
        posterior, q = (mcvae.wrap(family(p), True) for p in (parameters, x))
        return mcvae.dreg(KEY, posterior.log_prob, q, 4).value

    np.testing.assert_allclose(jax.jit(jax.grad(estimate))(parameters), 0, atol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["beta", "gamma"])
def test_pathwise_gradient_of_a_saturating_family_is_unbiased(name):
    family, f, parameters, compute_mean = LOG_SPACE_FAMILIES[name]
    parameters = np.float32(parameters)

    def estimate(parameters, key):
        return mcvae.pathwise(key, f, mcvae.wrap(family(parameters))).value

    exact = jax.jit(jax.grad(compute_mean))(parameters)
    gradients = map_in_batches(lambda key: jax.grad(estimate)(parameters, key), 600_000)
    assert_mean(gradients, exact, 0.011 * np.abs(exact).max())


@pytest.mark.slow
def test_check_gradient_passes_pathwise_for_a_saturated_beta():
    def create_problem(parameters):
        return jnp.sum, mcvae.wrap(dist.Beta(*parameters))

    assert check_gradient(
        KEY, mcvae.pathwise, create_problem, jnp.array([0.1, 0.1]), num_repeats=4000
    )


class Power(mcvae.CustomDistribution):
    """Beta(1, b), as a user-defined distribution."""

    b: jax.Array
    reparameterizable = True

    def draw(self, key):
        return jnp.minimum(1 - jax.random.uniform(key, self.b.shape) ** (1 / self.b), 1 - 1e-7)

    def log_density(self, z):
        return (jnp.log(self.b) + (self.b - 1) * jnp.log1p(-z)).sum(-1)


# Each is (q of one parameter, a value at which draws saturate, one at which they do not).
OTHER_FAMILIES = {
    "kumaraswamy": (lambda x: mcvae.wrap(dist.Kumaraswamy(1.0, x)), 0.1, 0.9),
    "narrow_normal": (lambda x: mcvae.wrap(dist.Normal(1.0, x)), 1e-8, 1e-3),
    "custom": (Power, 0.1, 0.9),
}


@pytest.mark.parametrize("name", mark_slow_except("narrow_normal", OTHER_FAMILIES))
def test_score_gradient_of_other_families_raises_at_a_saturated_draw(name):
    family, saturated, unsaturated = OTHER_FAMILIES[name]

    def estimate(x):
        return mcvae.rloo(KEY, jnp.sum, family(x * jnp.ones(1)), 100_000).value

    gradient = jax.jit(jax.grad(estimate))
    assert np.isfinite(gradient(unsaturated))
    jax.jit(estimate)(saturated).block_until_ready()  # The value needs no score.
    with pytest.raises(mcvae.UsageError, match="is saturated"), unwrap_runtime_errors():
        gradient(saturated).block_until_ready()


@pytest.mark.slow
def test_check_gradient_is_inconclusive_if_only_the_reference_saturates():
    result = check_gradient(
        KEY, mcvae.pathwise, lambda b: (jnp.sum, Power(b)), jnp.array([0.1]), num_repeats=200
    )
    assert result.verdict == "inconclusive" and "saturated" in result.sentence


@jax.custom_vjp
def sample_with_custom_vjp(probs, uniform):
    return 1.0 * (uniform < probs)


sample_with_custom_vjp.defvjp(
    lambda *args: (sample_with_custom_vjp(*args), None),
    lambda _, cotangent: (cotangent, 0 * cotangent),
)


def sample_straight_through(probs, uniform):
    return probs + jax.lax.stop_gradient((uniform < probs) - probs)


@pytest.mark.parametrize("sample", [sample_with_custom_vjp, sample_straight_through])
def test_surrogate_gradient_must_be_declared_biased(sample):
    class BinaryDistribution(mcvae.CustomDistribution):
        logits: jax.Array
        reparameterizable = True

        def draw(self, key):
            return sample(jax.nn.sigmoid(self.logits), jax.random.uniform(key, self.logits.shape))

        def log_density(self, z):
            return jax.nn.log_sigmoid((2 * z - 1) * self.logits).sum(-1)

    class BiasedBinaryDistribution(BinaryDistribution):
        biased = True

    def compute_gradient(family):
        gradient = jax.grad(lambda x: mcvae.pathwise(KEY, jnp.sum, family(x)).value)
        return jax.jit(gradient)(np.zeros(1))

    with pytest.raises(mcvae.UsageError, match=r"makes a discrete choice.* biased = True"):
        compute_gradient(BinaryDistribution)
    assert compute_gradient(BiasedBinaryDistribution) == 0.25


def test_wrap_rejects_a_straight_through_sampler():
    family = distrax.straight_through_wrapper(distrax.OneHotCategorical)
    with pytest.raises(mcvae.UsageError, match="makes a discrete choice"):
        jax.eval_shape(lambda x: mcvae.wrap(family(x, dtype=float), True), np.zeros(3))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["pathwise", "stl", "rloo"])
def test_spline_flow_is_reparameterizable(name):
    def estimate(parameters):
        spline = distrax.RationalQuadraticSpline(parameters, -1.0, 1.0)
        q = mcvae.wrap(distrax.Transformed(distrax.Normal(jnp.zeros(1), 1.0), spline), True)
        return mcvae.ESTIMATORS[name](KEY, lambda z: z[0] - q.log_prob(z), q, 8).value

    assert np.isfinite(jax.jit(jax.grad(estimate))(np.linspace(-1, 1, 7))).all()
