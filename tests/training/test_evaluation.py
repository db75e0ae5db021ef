"""Held-out metrics, against a linear Gaussian model whose log p(x) is exact."""

import dataclasses

import jax
import numpy as np
import pytest
from helpers import KEY, assert_mean
from scipy import special, stats

import mcvae
from experiments.analytic import compute_ppca_log_likelihood
from mcvae import models, training
from mcvae.training.evaluation import map_batches

WEIGHT = np.random.default_rng(0).normal(size=(2, 5))
MODEL = models.VAE(
    models.MLPEncoder("gaussian", 2, 0, (), "relu", 0.0, None),
    models.MLPDecoder((5,), (), "relu", 0.0, None),
    (5,),
    models.GaussianLikelihood(),
)


def make_linear_params(weight, bias, scale, encoder, std):
    def make_layer(kernel, bias):
        return {"mlp": {"output": {"kernel": kernel, "bias": bias}}}

    raw_scale = np.log(np.expm1(std))
    params = {
        "encoder": make_layer(
            np.hstack([encoder, 0 * encoder]), np.hstack([-bias @ encoder, raw_scale])
        ),
        "decoder": make_layer(weight, bias),
        "likelihood": {"log_scale": np.log([scale - 1e-3])},
        "prior": {},
    }
    return jax.tree.map(np.float32, params)


# The encoder ignores x, so q is far from the posterior.
PARAMS = make_linear_params(WEIGHT, np.zeros(5), 1.0, np.zeros((5, 2)), np.full(2, 1.2))


@pytest.fixture(scope="module")
def simulation():
    x, z = jax.device_get(jax.jit(MODEL.simulate, static_argnums=2)(PARAMS, KEY, 203))
    return x, z, stats.multivariate_normal(cov=WEIGHT.T @ WEIGHT + np.eye(5)).logpdf(x)


def test_padded_last_batch_counts_every_example_once():
    values = map_batches(lambda _, batch: batch, np.arange(1, 8), 3)
    assert values.tolist() == [1, 2, 3, 4, 5, 6, 7]
    assert mcvae.average(values).value == 4


def test_importance_sampling_converges_to_exact_likelihood(simulation):
    x, _, exact = simulation
    result = training.Evaluator(MODEL, x).importance_sampling(PARAMS, 5003)
    assert_mean(result.log_likelihood - exact, 0, 0.005)
    assert_mean(
        np.square(result.log_likelihood - exact) / (1 / result.effective_samples - 1 / 5003),
        1,
        0.12,
    )


def test_laplace_proposal_is_exact_for_linear_gaussian_model(simulation):
    x, _, exact = simulation
    result = training.Evaluator(MODEL, x).importance_sampling(PARAMS, 3, proposal="laplace")
    np.testing.assert_allclose(result.log_likelihood, exact, atol=1e-4)


def make_nonlinear_model(activation, likelihood):
    """Returns a nonlinear model of two latents, its params, an x, and log p(x) by quadrature."""
    decoder = models.MLPDecoder((5,), (8,), activation, 0.0, None)
    model = dataclasses.replace(MODEL, decoder=decoder, likelihood=likelihood)

    @jax.jit
    def init_and_simulate(key):
        params = model.init(key) | {"encoder": PARAMS["encoder"]}
        params["decoder"] = jax.tree.map(lambda x: 2.5 * x, params["decoder"])
        return params, model.simulate(params, key, 1)[0]

    params, x = jax.device_get(init_and_simulate(KEY))
    axis = np.linspace(-7, 7, 701, dtype="float32")
    x = np.clip(x, 0, 1) if isinstance(likelihood, models.SquaredError) else x
    grid = np.stack(np.meshgrid(axis, axis), -1).reshape(-1, 2)
    log_joint = jax.jit(model.log_joint)(params, x.repeat(len(grid), 0), grid)
    return model, params, x, special.logsumexp(np.float64(log_joint)) + 2 * np.log(0.02)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("activation", "likelihood"),
    [
        ("tanh", models.GaussianLikelihood(initial_scale=0.3)),
        ("relu", models.BernoulliLikelihood()),
        ("cos", models.SquaredError()),  # Its posterior has several modes.
    ],
)
def test_laplace_weights_are_unbiased_and_bound_is_no_looser(activation, likelihood):
    model, params, x, exact = make_nonlinear_model(activation, likelihood)
    evaluator = training.Evaluator(model, x.repeat(4000, 0))
    encoder_errors, laplace_errors = (
        evaluator.importance_sampling(params, 101, proposal=proposal).log_likelihood - exact
        for proposal in ("encoder", "laplace")
    )
    assert_mean(np.exp(laplace_errors), 1, 0.012)
    gain = mcvae.average(laplace_errors - encoder_errors)
    assert gain.value > -3 * gain.stderr


def test_unsupported_proposal_raises():
    binary_model = dataclasses.replace(
        MODEL, encoder=models.MLPEncoder("bernoulli", 2, 0, (), "", 0.0, None)
    )
    evaluator, params = (
        training.Evaluator(binary_model, np.ones((4, 5))),
        jax.jit(binary_model.init)(KEY),
    )
    with pytest.raises(ValueError, match="Gaussian latents, not Bernoulli"):
        evaluator.importance_sampling(params, 10, proposal="laplace")
    with pytest.raises(ValueError, match="proposal must be"):
        evaluator.importance_sampling(params, 10, proposal="prior")


@pytest.mark.slow
@pytest.mark.parametrize("proposal", ["encoder", "laplace"])
def test_memory_is_independent_of_particle_count(simulation, proposal):
    evaluator = training.Evaluator(MODEL, simulation[0])

    def get_temp_bytes(count):
        compute_weights = jax.jit(evaluator._compute_weights, static_argnums=(0, 1))
        lowered = compute_weights.lower(count, proposal, PARAMS, KEY, simulation[0])
        return lowered.compile().memory_analysis().temp_size_in_bytes

    assert get_temp_bytes(10**6) <= 1.05 * get_temp_bytes(100)


@pytest.mark.slow
def test_ais_is_unbiased_in_both_directions_and_brackets_the_likelihood(simulation):
    x, z, exact = simulation

    def compute_errors(temperatures, chains, draw, repeats=1):
        def run_ais(key):
            q, log_joint = MODEL.posterior(PARAMS, x), lambda z: MODEL.log_joint(PARAMS, x, z)
            return mcvae.ais(
                key, log_joint, q, chains, temperatures, 5, posterior_draw=draw
            ).log_likelihood

        return (
            np.asarray(jax.jit(jax.vmap(run_ais))(jax.random.split(KEY, repeats))) - exact
        ).ravel()

    lower, upper = compute_errors(10, 1, None, 100), compute_errors(10, 1, z, 100)
    assert lower.mean() < -0.1 < 0.05 < upper.mean()
    assert_mean(np.exp(lower), 1, 0.008)
    assert_mean(np.exp(-upper).reshape(100, -1).mean(0), 1, 0.03)
    assert_mean(compute_errors(300, 8, None), 0, 0.008)


def test_closed_form_elbo_is_stationary_at_ppca_optimum(simulation):
    x = simulation[0].astype(np.float64)
    variances, axes = np.linalg.eigh(np.cov(x.T, bias=True))
    noise, top_variances = variances[:3].mean(), variances[3:]
    weight = (axes[:, 3:] * np.sqrt(top_variances - noise)).T
    params = make_linear_params(
        weight, x.mean(0), noise**0.5, weight.T / top_variances, np.sqrt(noise / top_variances)
    )

    def compute_elbo(params):
        return mcvae.objectives.ClosedForm(MODEL)(
            mcvae.objectives.Variables(params, {}, None), KEY, simulation[0]
        ).value.mean()

    value, gradient = jax.jit(jax.value_and_grad(compute_elbo))(params)
    assert value == pytest.approx(compute_ppca_log_likelihood(x, 2), abs=1e-4)
    assert max(np.abs(leaf).max() for leaf in jax.tree.leaves(gradient)) < 1e-4
    assert training.Evaluator(MODEL, simulation[0]).elbo(params)["active_units"] == 2


def test_bits_saved_as_uint8_are_read_as_in_training():
    bits = np.eye(5, dtype=np.uint8)
    np.testing.assert_allclose(training.Evaluator(MODEL, bits).examples, bits, 1e-6)
