import jax
import numpy as np
import optax
import pytest
from helpers import KEY, assert_mean, assert_trees_close, map_over_keys
from scipy import special, stats

import mcvae
from mcvae import models, runs, training
from mcvae.runs.setup import TrainingSetup


def make_config(dataset_name, **overrides):
    defaults = {"likelihood": "bernoulli", "hidden": (), "latent_size": (3,), "batch_size": 16}
    return runs.TrainConfig(dataset=dataset_name, **defaults | overrides)


def test_likelihood_omits_missing_cells():
    table = np.random.default_rng(0).normal(size=(30, 3))
    table[::3, 1] = np.nan
    dataset = mcvae.data.from_arrays(table, table)
    setup = TrainingSetup(make_config("x", likelihood="gaussian"), dataset=dataset)

    @jax.jit
    def evaluate_model(x, z):
        params = setup.model.init(KEY)
        return params, setup.model.reconstruct(params, z), setup.model.log_likelihood(params, x, z)

    params, mean, log_likelihood = jax.device_get(evaluate_model(table, np.ones((30, 3))))
    scale = np.exp(params["likelihood"]["log_scale"]) + 1e-3
    expected = np.nansum(stats.norm.logpdf(table, mean, scale), 1)
    np.testing.assert_allclose(log_likelihood, expected, 1e-5)
    assert np.isfinite(training.fit(setup.objective, table, 20, 10).history).all()


@pytest.mark.parametrize("likelihood", ["bernoulli", "mse", "gaussian"])
def test_curvature_equals_hessian_diagonal(likelihood, digits):
    setup = TrainingSetup(make_config(digits, likelihood=likelihood))

    @jax.jit
    def differentiate(batch, z):
        params, x = setup.model.init(KEY), setup.model.observe(KEY, batch)
        hessian = jax.hessian(lambda z: setup.model.log_likelihood(params, x, z[None])[0])(z)
        return setup.model.curvature(params, x)(z[None])[0], hessian

    curvature, hessian = differentiate(setup.held_out[:1], np.float32([1, 0, 1]))
    assert_trees_close(curvature, np.diag(hessian), 1e-4)


@pytest.mark.parametrize("feature_count", [784, 13])
def test_bernoulli_total_and_derivatives_match_the_formula(feature_count):
    rng, shape = np.random.default_rng(0), (3, feature_count)
    logits = np.float32(rng.choice([0, 1, 100], shape) * rng.normal(size=shape))
    x = np.float32(rng.uniform(size=shape))

    def compute_total(logits, x):
        return models.BernoulliLikelihood().apply({}, logits, x, method="total")

    @jax.jit
    def differentiate(logits, x):
        gradient = jax.grad(lambda *inputs: compute_total(*inputs).sum(), (0, 1))
        hvp = jax.jvp(lambda logits: gradient(logits, x)[0], (logits,), (x,))[1]
        return compute_total(logits, x), *gradient(logits, x), hvp

    probs = special.expit(np.float64(logits))
    total = (np.float64(x) * logits - np.logaddexp(0, np.float64(logits))).sum(-1)
    expected = total, x - probs, logits, -probs * (1 - probs) * x
    assert_trees_close(differentiate(logits, x), expected)


def test_binarization_is_unbiased_and_uncorrelated(digits):
    model = TrainingSetup(make_config(digits)).model
    image = np.arange(49, dtype=np.uint8).reshape(1, 7, 7, 1) * 5 + 15
    draws = map_over_keys(lambda key: model.observe(key, image), 20_000).reshape(-1, 49)
    assert_mean(draws, image.ravel() / 255)
    assert np.abs(np.corrcoef(draws[:, :-1].T) - np.eye(48)).max() < 0.035


def test_data_outside_the_support_raises(digits):
    objective = TrainingSetup(make_config(digits)).objective
    with pytest.raises(ValueError, match="ranges from 255 to 255"):
        training.fit(objective, np.full((20, 7, 7), 255.0), 1, 4)


@pytest.mark.parametrize(
    ("decoder", "message"),
    [
        ("Normalised", "BatchNorm couples"),
        ("Coupled", "couples the examples"),
        ("WrongSize", r"returned shape \(1,\)"),
    ],
)
def test_invalid_decoder_raises_before_writing_files(decoder, message, digits, tmp_path):
    settings = {"decoder": f"user_code:{decoder}", "latent": "bernoulli", "estimator": "rloo"}
    with pytest.raises(ValueError, match=message):
        runs.train(make_config(digits, **settings), tmp_path)
    assert not list(tmp_path.iterdir())


@pytest.mark.slow
@pytest.mark.parametrize(
    "settings",
    [{"encoder": "conv", "decoder": "conv"}, {"precision": "bfloat16", "hidden": (8,)}],
    ids=["conv", "bfloat16"],
)
def test_model_fits_color_images(settings):
    colors = np.random.default_rng(0).integers(0, 2, (8, 1, 1, 3)).astype(np.uint8)
    images = colors * np.full((6, 5, 1), 255, np.uint8)
    dataset = mcvae.data.from_arrays(images, images)
    setup = TrainingSetup(make_config("x", **settings), dataset=dataset)
    fitted = training.fit(setup.objective, images, 100, 8, optax.adam(0.01))
    assert fitted.history[-10:].mean() > fitted.history[0] + 20
    assert {leaf.dtype for leaf in jax.tree.leaves(fitted.state.params)} == {np.dtype("float32")}


@pytest.mark.slow
def test_conditional_model_uses_the_label_of_every_example():
    # Each label has one pattern, so a model that receives the label needs no latents.
    patterns = np.random.default_rng(0).integers(0, 2, (4, 30)).astype(bool)
    labels = np.arange(64) % 4
    dataset = mcvae.data.from_arrays(patterns[labels], train_labels=labels)
    config = runs.TrainConfig(likelihood="bernoulli", hidden=16, latent_size=1, conditional=True)
    objective = config.objective(dataset.describe())
    params = training.fit(objective, dataset, 600, 16, training.adam(0.02)).state.params
    correct, permuted = (
        training.Evaluator(objective.model, {"x": patterns, "label": label}).elbo(params)["elbo"]
        for label in (np.arange(4), np.arange(4)[::-1])
    )
    assert permuted.value < -20 < -0.5 < correct.value  # Without labels, -log 4.
    x, _ = jax.jit(objective.model.simulate, static_argnums=2)(params, KEY, 4)
    np.testing.assert_array_equal(x["x"], patterns)
    with pytest.raises(ValueError, match="class indices below 4, or -1 for none, got 4"):
        training.Evaluator(objective.model, {"x": patterns, "label": np.arange(1, 5)})
    with pytest.raises(ValueError, match="needs a parameter named label in MLP"):
        models.VAE(objective.model.encoder, models.MLP((), 30), (30,), num_labels=4)


@pytest.mark.slow
def test_deep_belief_net_uses_its_latents_by_default():
    dataset = mcvae.data.load()
    config = runs.TrainConfig(
        latent="bernoulli",
        latent_size=(200,),
        hidden=(200, 200),
        likelihood="bernoulli",
        estimator="reinmax",
    )
    history = training.fit(config.objective(dataset.describe()), dataset.train, 150, 100).history
    assert history[-20:].mean() > -190  # With ReLUs it stalls at -206, as for independent pixels.
