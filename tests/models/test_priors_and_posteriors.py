import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import KEY, assert_mean, assert_trees_close, map_over_keys
from jax.flatten_util import ravel_pytree
from scipy import stats

import mcvae
from mcvae import runs
from mcvae.distributions import NormalMixture
from mcvae.objectives import ELBO

X = np.float32([[1, 0, 1]])
STATISTICS = mcvae.data.from_arrays(np.float32(np.eye(3)).repeat(2, 0)).describe()
AXIS = np.linspace(-9, 9, 361, dtype=np.float32)
GRID = np.stack(np.meshgrid(AXIS, AXIS), -1).reshape(-1, 1, 2)
CELL_AREA = 0.05**2


@functools.cache
def make_perturbed_model(**settings):
    """Returns a model of two latents, with parameters perturbed enough to make it nonlinear."""
    config = runs.TrainConfig(likelihood="bernoulli", hidden=(), latent_size=2, **settings)
    model = config.build_model(STATISTICS)

    @jax.jit
    def init_perturbed(key):
        flat, unflatten = ravel_pytree(model.init(key))
        return unflatten(0.7 * flat + 0.2 * jax.random.normal(key, flat.shape))

    return model, jax.device_get(init_perturbed(KEY))


@pytest.mark.parametrize("posterior", ["full", pytest.param("flow", marks=pytest.mark.slow)])
def test_posterior_density_is_normalized_and_matches_draws(posterior):
    model, params = make_perturbed_model(posterior=posterior)

    @jax.jit
    def evaluate_posterior(params, grid):
        q = model.posterior(params, X)
        z, log_q = q.sample_and_log_prob(KEY, 100_000)
        return q.log_prob(grid), z, log_q, q.log_prob(z[:100])

    log_density, z, log_q, recomputed = jax.device_get(evaluate_posterior(params, GRID))
    mass = np.exp(np.float64(log_density))[:, 0] * CELL_AREA
    assert mass.sum() == pytest.approx(1, abs=1e-4)

    def compute_moments(z):
        return np.stack(
            [z[:, 0], z[:, 1], z[:, 0] * z[:, 1], z[:, 0] ** 2, np.tanh(z[:, 1]) ** 3], 1
        )

    assert_mean(compute_moments(z[:, 0]), mass @ compute_moments(GRID[:, 0]), 0.004)
    np.testing.assert_allclose(log_q[:100], recomputed, atol=1e-3)
    assert abs(np.corrcoef(z[:, 0].T)[0, 1]) > 0.03


@pytest.mark.slow
def test_flow_log_determinant_matches_jacobian():
    model = runs.TrainConfig(hidden=(), latent_size=7, posterior="flow").build_model(STATISTICS)

    def evaluate_layer(layer, point):
        image, log_det = layer.forward(point)
        jacobian = jax.jacobian(lambda x: layer.forward(x[None])[0][0])(point[0])
        return log_det[0], jacobian, layer.inverse(image)

    @jax.jit
    def evaluate_layers(key):
        flat, unflatten = ravel_pytree(model.init(key))
        q = model.posterior(unflatten(flat + 0.2 * jax.random.normal(key, flat.shape)), X)
        point = jax.random.normal(key, (1, 7))
        return point, [evaluate_layer(layer, point) for layer in q.layers]

    point, results = jax.device_get(evaluate_layers(KEY))
    for log_det, jacobian, preimage in results:
        assert log_det == pytest.approx(np.linalg.slogdet(jacobian)[1], abs=1e-3)
        assert np.count_nonzero(jacobian) == 28
        assert_trees_close(preimage, point, 1e-2)


def test_full_posterior_is_multivariate_normal():
    model, params = make_perturbed_model(posterior="full")

    @jax.jit
    def evaluate_posterior(params, z):
        q = model.posterior(params, X)
        return q.center[0], q.layers[0].lower[0], q.base.scale, q.log_prob(z)[:, 0]

    mean, lower, scale, log_q = jax.device_get(evaluate_posterior(params, GRID[::997]))
    root = (np.eye(2) + lower) * scale
    expected = stats.multivariate_normal(mean, root @ root.T).logpdf(GRID[::997, 0])
    np.testing.assert_allclose(log_q, expected, 1e-4)


@pytest.mark.parametrize("prior", ["mixture", pytest.param("vamp", marks=pytest.mark.slow)])
def test_prior_density_is_normalized_and_matches_draws(prior):
    model, params = make_perturbed_model(prior=prior, num_components=3)
    mass = np.exp(np.float64(jax.jit(model.log_prior)(params, X, GRID[:, 0]))) * CELL_AREA
    assert mass.sum() == pytest.approx(1, abs=1e-4)
    z = np.asarray(jax.jit(lambda key: model.sample_prior(params, key, 100_000))(KEY))
    assert_mean(np.hstack([z, z**2]), mass @ np.hstack([GRID[:, 0], GRID[:, 0] ** 2]))


@pytest.mark.slow
@pytest.mark.parametrize(("shape", "width"), [((), 1.0), ((5,), 1e-3), ((2, 5), 1.0)])
def test_mixture_derivatives_match_formula_at_any_width(shape, width):
    rng = np.random.default_rng(0)
    loc, scale = 3 + width * rng.normal(size=(4, 3)), width * rng.uniform(0.5, 2, (4, 3))
    z = 3 + width * rng.normal(size=(*shape, 3))
    point, unflatten = ravel_pytree(jax.tree.map(np.float32, (rng.normal(size=4), loc, scale, z)))

    def compute_builtin(point):
        logits, loc, scale, z = unflatten(point)
        return NormalMixture(logits, mcvae.Normal(loc, scale)).log_density(z).sum()

    @jax.numpy_rank_promotion("allow")
    def compute_reference(point):
        logits, loc, scale, z = unflatten(point)
        terms = jax.scipy.stats.norm.logpdf(z[..., None, :], loc, scale).sum(-1)
        return jax.nn.logsumexp(terms + jax.nn.log_softmax(logits), -1).sum()

    @jax.jit
    def differentiate(point):
        return [
            (d(compute_builtin)(point), d(compute_reference)(point))
            for d in (jax.grad, jax.hessian)
        ]

    for actual, expected in jax.device_get(differentiate(point)):
        np.testing.assert_allclose(actual, expected, atol=2e-3 * np.abs(expected).max())


def test_vampprior_is_the_mean_posterior_of_its_pseudo_inputs():
    model, params = make_perturbed_model(prior="vamp", num_components=3)
    q = jax.jit(model.posterior)(params, STATISTICS.mean + params["prior"]["pseudo_inputs"])
    z = np.float32([[0.3, -0.2]])
    expected = stats.norm.pdf(z, q.loc, q.scale).prod(1).mean()
    assert np.exp(jax.jit(model.log_prior)(params, X, z)) == pytest.approx(expected, 1e-4)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("settings", "estimator"),
    [
        ({"posterior": "flow"}, mcvae.pathwise),
        ({"posterior": "flow", "prior": "vamp", "num_components": 2}, mcvae.stl),
        ({"posterior": "full", "prior": "mixture", "num_components": 2}, mcvae.rloo),
        ({"prior": "vamp", "num_components": 2}, mcvae.pathwise),
        ({"encoder": "user_code:WrappingEncoder"}, mcvae.pathwise),
    ],
    ids=["flow", "flow-vamp-stl", "full-mixture-rloo", "vamp", "wrapped"],
)
def test_elbo_gradient_matches_quadrature(settings, estimator):
    model, params = make_perturbed_model(**settings)
    objective, grid = ELBO(model, estimator, 8, beta=0.7), GRID.reshape(361, 361, 1, 2)[::2, ::2]

    def compute_exact(params):
        def compute_term(z):
            log_q = model.posterior(params, X).log_prob(z)
            kl = log_q - model.log_prior(params, X, z)
            return jnp.exp(log_q) * (model.log_likelihood(params, X, z) - 0.7 * kl)

        return jax.vmap(compute_term)(grid.reshape(-1, 1, 2)).sum() * 4 * CELL_AREA

    def estimate(params, key):
        return objective(mcvae.objectives.Variables(params, {}, None), key, X).value[0]

    def project_gradient(function, *key):
        """Returns the gradient along four fixed directions, and the value."""
        value, gradient = jax.value_and_grad(function)(params, *key)
        flat = ravel_pytree(gradient)[0]
        return jnp.append(jax.random.normal(KEY, (4, flat.size)) @ flat, value)

    draws = map_over_keys(lambda key: project_gradient(estimate, key), 40_000)
    assert_mean(draws, np.asarray(jax.jit(lambda: project_gradient(compute_exact))()), 0.015)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"prior": "vamp", "latent": "bernoulli"}, "VampPrior does not support a Bernoulli"),
        ({"posterior": "flow", "latent": "categorical"}, "needs Gaussian latents"),
    ],
)
def test_incompatible_modules_raise(settings, message):
    with pytest.raises(ValueError, match=message):
        make_perturbed_model(**settings)
