import dataclasses

import jax
import numpy as np
import optax
import pytest
from helpers import KEY, assert_mean, map_over_keys
from jax.flatten_util import ravel_pytree

import mcvae
from mcvae import training
from mcvae.runs import TrainConfig
from mcvae.runs.setup import TrainingSetup

slow = pytest.mark.slow
QUICK_ESTIMATORS = ("pathwise", "iwae", "nvil")


def make_setup(dataset_name, dataset=None, **overrides):
    defaults = {"likelihood": "bernoulli", "hidden": (), "latent_size": (3,), "batch_size": 16}
    return TrainingSetup(TrainConfig(dataset=dataset_name, **defaults | overrides), dataset=dataset)


@pytest.mark.parametrize(
    "name", [x if x in QUICK_ESTIMATORS else pytest.param(x, marks=slow) for x in mcvae.ESTIMATORS]
)
def test_every_estimator_trains(name):
    # Four patterns of 40 bits: a model that ignores its latents stays below -20.
    patterns = np.random.default_rng(0).integers(0, 2, (4, 40)).astype(bool).repeat(8, 0)
    dataset = mcvae.data.from_arrays(patterns, patterns)
    is_binary = "bernoulli" in mcvae.ESTIMATORS[name].declaration.latents
    latent = "bernoulli" if is_binary else "gaussian"
    objective = make_setup("patterns", dataset, estimator=name, latent=latent).objective
    optimizer = optax.adam(0.03)
    step = training.make_train_step(objective, optimizer)

    @jax.jit
    def train(batch):
        initial = training.init_state(objective, optimizer, KEY)
        return initial, *jax.lax.scan(lambda state, _: step(state, batch), initial, length=300)

    initial, final, values = jax.device_get(train(dataset.train))
    assert values[0] < -20 < -12 < values[-50:].mean() < -np.log(4)
    leaves = (jax.tree.leaves((x.controls, x.estimator_state)) for x in (initial, final))
    for before, after in zip(*leaves, strict=True):
        assert (before != after).any()


@pytest.mark.parametrize(
    "settings",
    [
        {"latent_size": (3, 2), "likelihood": "gaussian"},
        {"posterior": "flow", "prior": "mixture"},
        {"posterior": "full", "encoder": "conv", "decoder": "conv", "hidden": (8,)},
        {"estimator": "rebar", "latent": "categorical", "latent_size": (2, 2)},
    ],
    ids=["two-layers", "flow-mixture", "full-conv", "rebar"],
)
def test_built_in_model_needs_no_runtime_independence_check(digits, settings):
    setup = make_setup(digits, **{"estimator": "dreg"} | settings)

    def estimate(batch):
        variables = setup.objective.init(KEY, None, batch)
        return setup.objective(variables, KEY, setup.model.observe(KEY, batch)).value.sum()

    assert "mcvae_refuse_if" not in str(jax.make_jaxpr(estimate)(setup.train[:4]))


def test_second_derivative_of_sampled_kl_raises(digits):
    setup = make_setup(digits, estimator="rloo", latent="bernoulli")

    def estimate(scale, batch):
        variables, x = setup.objective.init(KEY), setup.model.observe(KEY, batch)
        params = jax.tree.map(lambda weights: scale * weights, variables.params)
        return setup.objective(variables._replace(params=params), KEY, x).value.sum()

    with pytest.raises(mcvae.UsageError, match="first derivatives only"):
        jax.eval_shape(jax.hessian(estimate), 1.0, setup.train[:4])


CATEGORICAL = {"latent": "categorical", "num_classes": 3}


@pytest.mark.parametrize(
    ("estimator", "settings"),
    [
        pytest.param("nvil", {"latent_size": (2, 2, 2)}, marks=slow),
        pytest.param("disarm", {"latent_size": (2, 2)}, marks=slow),
        ("rloo", {"latent_size": (2,), **CATEGORICAL}),
        pytest.param("flip_cv", {"latent_size": (2, 1), **CATEGORICAL}, marks=slow),
        pytest.param("rebar", {"latent_size": (2, 2)}, marks=slow),
        pytest.param("user_code:bare", {}, marks=slow),
    ],
)
def test_gradient_matches_enumerated_elbo(estimator, settings, tmp_path):
    path = str(tmp_path / "x.npy")
    np.save(path, np.random.default_rng(0).integers(0, 2, (20, 3)).astype(bool))
    setup = make_setup(
        path, estimator=estimator, num_samples=8, **{"latent": "bernoulli"} | settings
    )
    model, x = setup.model, np.float32([[1, 0, 1]])

    def compute_exact(params):
        q = model.posterior(params, x)
        return mcvae.exact(KEY, lambda z: model.log_joint(params, x, z) - q.log_prob(z), q).value[0]

    @jax.jit
    def init_and_differentiate(key):
        variables = setup.objective.init(key)
        return variables, ravel_pytree(jax.value_and_grad(compute_exact)(variables.params))[0]

    variables, expected = init_and_differentiate(KEY)

    def estimate(params, key):
        return setup.objective(variables._replace(params=params), key, x).value[0]

    draws = map_over_keys(
        lambda key: ravel_pytree(jax.value_and_grad(estimate)(variables.params, key))[0], 40_000
    )
    assert_mean(draws, np.asarray(expected), 0.005)


@slow
def test_elbo_sums_over_pixels():
    setup = make_setup("mnist_small", latent="bernoulli", estimator="nvil")
    shapes = jax.eval_shape(setup.objective.init, KEY)
    variables = jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), shapes)
    values = jax.jit(setup.objective)(variables, KEY, setup.evaluator.examples[:2]).value
    np.testing.assert_allclose(values, -543.427, atol=1e-3)
    assert setup.evaluator.elbo(variables.params)["elbo"].value == pytest.approx(-543.427, abs=1e-3)


@pytest.mark.parametrize("estimator", ["pathwise", pytest.param("stl", marks=slow)])
def test_beta_scales_only_the_kl(estimator, digits):
    setup = make_setup(digits, estimator=estimator, num_samples=20_000)
    model = setup.model

    @jax.jit
    def evaluate_terms(x):
        variables = setup.objective.init(KEY)
        q, prior = (
            model.posterior(variables.params, x),
            model.prior_distribution(variables.params, x),
        )
        objectives = (dataclasses.replace(setup.objective, beta=beta) for beta in (1.0, 0.5))
        return *(f(variables, KEY, x).value for f in objectives), mcvae.kl_divergence(q, prior)

    full, half, kl = jax.device_get(evaluate_terms(setup.evaluator.examples[:2]))
    np.testing.assert_allclose(half - full, kl / 2, atol=0.02)


def test_dropout_gets_one_key_per_draw_and_none_in_evaluation(digits):
    setup = make_setup(digits, decoder="user_code:Dropping", num_samples=8)

    @jax.jit
    def run_both_modes(x, z):
        variables = setup.objective.init(KEY)
        return setup.objective(variables, KEY, x).stderr, setup.model.decode(variables.params, z)

    stderr, outputs = jax.device_get(run_both_modes(setup.evaluator.examples[:2], np.ones((2, 3))))
    assert (stderr > 0.01).all()
    np.testing.assert_array_equal(outputs[0], outputs[1])


def test_num_particles_without_a_bound_raises(digits):
    with pytest.raises(ValueError, match="`num_particles` is for bounds"):
        dataclasses.replace(make_setup(digits).objective, num_particles=5)
