"""Settings that modify the objective."""

import dataclasses
import functools

import jax
import numpy as np
import pytest
from helpers import KEY, assert_trees_close, assert_trees_equal

import mcvae
from mcvae import runs
from mcvae.objectives.protocol import evaluate_objective
from mcvae.runs.metrics import compute_final_metrics
from mcvae.runs.setup import TrainingSetup


def make_config(digits, **settings):
    defaults = {"likelihood": "bernoulli", "hidden": (), "latent_size": 3, "batch_size": 16}
    return runs.TrainConfig(dataset=digits, **defaults | settings)


def initialize_setup(config):
    setup = TrainingSetup(config)
    return setup, jax.jit(setup.objective.init)(KEY), setup.evaluator.examples[:8]


@pytest.mark.parametrize(
    "settings",
    [
        {"estimator": "pathwise"},
        pytest.param({"estimator": "stl"}, marks=pytest.mark.slow),
        pytest.param(
            {"estimator": "closed_form", "likelihood": "gaussian"}, marks=pytest.mark.slow
        ),
        {"estimator": "rloo", "latent": "bernoulli"},
        pytest.param(
            {"estimator": "nvil", "latent": "bernoulli", "latent_size": (3, 2)},
            marks=pytest.mark.slow,
        ),
    ],
    ids=lambda settings: settings["estimator"],
)
def test_kl_warmup_increases_the_weight_to_beta(settings, digits):
    setup, variables, x = initialize_setup(make_config(digits, beta=2.0, kl_warmup=4, **settings))
    compute_metrics = jax.jit(
        lambda step: evaluate_objective(setup.objective, variables, KEY, x, step)[1]
    )
    first = compute_metrics(0)
    for step, weight in ((0, 0.5), (1, 1.0), (3, 2.0), (500, 2.0), (None, 2.0)):
        expected = first["reconstruction"] - weight * first["kl"]
        assert compute_metrics(step)["objective"] == pytest.approx(float(expected), abs=1e-3)
    assert first["kl"] > 0.02


@pytest.mark.slow
def test_bound_kl_metric_is_the_mean_over_particles(digits):
    setup, variables, x = initialize_setup(
        make_config(digits, estimator="iwae", num_particles=4000, beta=0.5)
    )
    model, params = setup.model, variables.params

    @jax.jit
    def compute_exact_kl(params):
        return mcvae.kl_divergence(model.posterior(params, x), model.prior_distribution(params, x))

    exact = compute_exact_kl(params)
    assert_trees_close(jax.jit(setup.objective)(variables, KEY, x).aux["kl"], exact, 0.06)


@pytest.mark.slow
@pytest.mark.parametrize("settings", [{}, {"latent": "bernoulli", "estimator": "rloo"}])
def test_free_bits_stop_the_gradient_below_the_threshold(settings, digits):
    setup, variables, x = initialize_setup(make_config(digits, **settings))
    model, params = setup.model, variables.params

    def compute_kl_terms(params):
        pair = model.posterior(params, x), model.prior_distribution(params, x)
        return mcvae.distributions.kl_per_variable(*pair).mean(0)

    threshold = float(np.sort(jax.jit(compute_kl_terms)(params))[:2].mean())

    def compute_penalty(params):
        def compute_value(beta):
            objective = dataclasses.replace(setup.objective, beta=beta, free_bits=threshold)
            return objective(variables._replace(params=params), KEY, x).value.mean()

        return compute_value(0.0) - compute_value(1.0)

    expected = jax.value_and_grad(
        lambda params: jax.numpy.maximum(compute_kl_terms(params), threshold).sum()
    )
    assert_trees_close(
        jax.jit(jax.value_and_grad(compute_penalty))(params), jax.jit(expected)(params), 1e-4
    )


@pytest.mark.slow
def test_held_out_metrics_ignore_kl_weighting(digits):
    unweighted, variables, _ = initialize_setup(make_config(digits))
    weighted = TrainingSetup(make_config(digits, beta=9.0, free_bits=2.0, kl_warmup=50))
    assert_trees_equal(
        *(compute_final_metrics(setup, variables.params, 0) for setup in (unweighted, weighted))
    )


@pytest.mark.slow
def test_annealed_temperature_is_geometric_then_constant(digits):
    shared = {"latent": "bernoulli", "estimator": "gumbel_softmax"}
    config = make_config(digits, estimator_options="temperature=2:0.5", anneal_steps=10, **shared)
    setup, variables, x = initialize_setup(config)
    evaluate_annealed = jax.jit(setup.objective)

    @functools.cache
    def evaluate_fixed(temperature):
        fixed = make_config(digits, estimator_options={"temperature": temperature}, **shared)
        return jax.jit(TrainingSetup(fixed).objective)(variables, KEY, x)

    for step, temperature in ((0, 2.0), (5, 1.0), (10, 0.5), (99, 0.5)):
        actual, expected = (
            evaluate_annealed(variables, KEY, x, step),
            evaluate_fixed(temperature),
        )
        assert_trees_close(actual.value, expected.value, 1e-4)
    assert (
        config.is_extendable()
        and not dataclasses.replace(config, anneal_steps=None).is_extendable()
    )
