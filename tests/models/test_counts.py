import jax
import numpy as np
import pytest
from helpers import KEY, assert_mean
from scipy import special, stats

import mcvae
from mcvae import models, runs, training

COUNTS = np.float32([0, 1, 2, 7, 8, 9, 30, 1000, 2_000_000])
RATIOS = np.array([1e-3, 0.5, 0.999, 1, 3])[:, None]
LOG_MEANS = np.float32(np.log(RATIOS * np.maximum(COUNTS, 0.5)))
X = np.broadcast_to(COUNTS, LOG_MEANS.shape)


def test_poisson_matches_scipy():
    log_pmf = np.asarray(jax.jit(models.PoissonLikelihood().apply)({}, LOG_MEANS, X))
    expected = stats.poisson.logpmf(np.float64(X), np.exp(np.float64(LOG_MEANS)))
    np.testing.assert_allclose(log_pmf, expected, rtol=2e-5, atol=2e-3)
    np.testing.assert_allclose(log_pmf[:, :-2], expected[:, :-2], rtol=1e-5, atol=1e-5)


@jax.jit
def differentiate_negative_binomial(log_r, log_means):
    """Returns the log pmf of `X`, and the gradients of its sum in both arguments."""

    def compute_log_pmf(log_r, log_means):
        return models.NegativeBinomialLikelihood().apply({"params": {"log_r": log_r}}, log_means, X)

    log_pmf, vjp = jax.vjp(compute_log_pmf, log_r, log_means)
    return log_pmf, *vjp(np.ones_like(X))


@pytest.mark.parametrize("r", [0.01, 1.0, 7.9, 300.0, 1e6])
def test_negative_binomial_and_its_gradient_match_scipy(r):
    log_r = np.full(len(COUNTS), np.log(r), np.float32)
    log_pmf, r_gradient, mean_gradient = jax.device_get(
        differentiate_negative_binomial(log_r, LOG_MEANS)
    )
    r, x, mean = np.exp(np.float64(log_r)), np.float64(X), np.exp(np.float64(LOG_MEANS))
    expected = stats.nbinom.logpmf(x, r, r / (r + mean))
    np.testing.assert_allclose(log_pmf, expected, rtol=2e-5, atol=2e-3)
    if r[0] < 1000:
        expected_r = special.digamma(x + r) - special.digamma(r) + np.log(r / (r + mean))
        expected_r = (r * (expected_r + (mean - x) / (r + mean))).sum(0)
        np.testing.assert_allclose(r_gradient[:-1], expected_r[:-1], rtol=1e-3, atol=5e-3)
        expected_mean = r * (x - mean) / (r + mean)
        np.testing.assert_allclose(
            mean_gradient[:, :-1], expected_mean[:, :-1], rtol=1e-3, atol=5e-3
        )


@pytest.mark.slow
def test_negative_binomial_draws_match_its_pmf():
    likelihood, params = models.NegativeBinomialLikelihood(), {"log_r": np.log(np.float32([2]))}
    outputs = np.full((200_000, 1), np.log(3), np.float32)
    sample = jax.jit(lambda *inputs: likelihood.apply({"params": params}, *inputs, method="sample"))
    draws = np.asarray(sample(KEY, outputs))
    assert_mean(np.float32(draws == np.arange(6)), stats.nbinom.pmf(np.arange(6), 2, 0.4))


@pytest.mark.parametrize("max_count", [1, 9])
def test_uint8_counts_are_not_pixels(max_count, tmp_path):
    counts = np.random.default_rng(0).integers(0, max_count + 1, (40, 3), np.uint8)
    np.savez(path := tmp_path / "x.npz", train=counts, test=counts)
    config = runs.TrainConfig(dataset=path, likelihood="poisson")
    statistics = config.load_data().describe()
    np.testing.assert_allclose(statistics.mean, counts.mean(0), 1e-6)
    for examples in (counts, config.load_data().test):
        observed = training.Evaluator(config.build_model(statistics), examples).examples
        np.testing.assert_array_equal(observed, counts)


@pytest.mark.parametrize("value", [-1.0, 2.5])
def test_negative_or_fractional_count_raises(value):
    table = np.array([[1.0, np.nan], [3, 2], [0, value]])
    statistics = mcvae.data.from_arrays(np.ones((4, 2))).describe()
    objective = runs.TrainConfig(likelihood="negative_binomial").objective(statistics)
    with pytest.raises(ValueError, match=f"contains {value:g}, but this likelihood needs counts"):
        training.fit(objective, table, 1, 2)
