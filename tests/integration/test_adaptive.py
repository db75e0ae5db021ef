"""`integrate(adaptive=True)` on integrands with several peaks."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import KEY, assert_mean, map_over_keys
from jax.scipy.stats import norm

import mcvae
from benchmarks.peak_mixtures import PROFILES, Mixture, integrate_mixture, run_trials
from mcvae import samplers
from mcvae.integration.adaptive import Schedule, learn_proposal


def test_two_distant_peaks_are_both_integrated():
    # The shapes are those of `run_trials`, so the next test reuses the compiled function.
    centers, widths = np.repeat([[0.2], [0.8], [0.5], [0.5]], 4, 1), np.full(4, 0.03)
    heights = np.array([1, 1, 0, 0]) / (2 * np.pi * widths**2) ** 2
    mixture = Mixture(PROFILES.index("gaussian"), centers, widths, heights)
    runs = [integrate_mixture(seed, mixture, 65_536, True) for seed in np.arange(40)]
    values, low, high = np.array(runs).T
    assert_mean(values, 2.0, precision=0.001)
    assert np.mean((low < 2) & (high > 2)) >= 0.9
    assert np.mean(high - low < 0.02) >= 0.95


@pytest.mark.slow
@pytest.mark.parametrize(
    ("profile", "width_range", "max_unbounded"),
    [
        ("gaussian", (0.02, 0.1), 0.3),
        ("cauchy", (0.05, 0.05), 0.15),
        ("compact", (0.05, 0.05), 0.15),
    ],
)
def test_intervals_cover_random_mixtures(profile, width_range, max_unbounded):
    errors, covered, unbounded = run_trials(0, 100, profile, width_range, 4, 65_536, True)
    assert covered.mean() >= 0.9
    assert unbounded.mean() <= max_unbounded
    assert np.median(np.abs(errors)) < 0.01
    assert_mean(errors + 1, 1.0, precision=0.01)


@pytest.mark.slow
def test_interval_covers_narrow_peak_masked_by_wide_peak():
    errors, covered, _ = run_trials(0, 100, "gaussian", (0.02, 0.1), 6, 4096, True)
    assert np.mean(errors < -0.1) > 0.15
    assert covered.mean() >= 0.9


@pytest.mark.slow
def test_peaks_detected_by_few_points_have_unbounded_interval():
    # About one uniform point lands on each peak, so most trials detect only some of the peaks.
    errors, covered, _ = run_trials(0, 100, "compact", (0.02, 0.02), 4, 16_384, True)
    assert np.mean(errors < -0.1) > 0.3
    assert covered.mean() >= 0.9


@pytest.mark.slow
@pytest.mark.parametrize("width", [0.02, 0.2])  # With and without a component for the peak.
def test_proposal_density_has_lower_bound(width):
    def evaluate_peak(width, points):
        return jnp.exp(-jnp.square((points - 0.2) / width).sum(1, keepdims=True) / 2)

    @jax.jit
    def sample_proposal(key, width):
        f = functools.partial(evaluate_peak, width)
        proposal, _ = learn_proposal(key, f, 3, float, Schedule(994, 30, 8, 64), 1024)
        return proposal.sample_mixture(samplers.sobol(key, 2**15, (4,)).T)

    points, densities, _ = jax.device_get(sample_proposal(KEY, width))
    in_far_corner = (points > 0.6).all(0)
    assert np.median(densities) > 2
    assert densities.min() >= 1 / 16
    assert in_far_corner.mean() > 0.9 * 0.4**3 / 16
    assert_mean(in_far_corner / densities, 0.4**3, precision=0.006)


@pytest.mark.slow
def test_peaks_support_arrays_infinite_bounds_gradients_and_sampling_options():
    options = {"sampler": samplers.latin_hypercube, "num_replicates": 7, "chunk_size": 500}

    def integrate_moments(key, mass):
        def f(x):
            density = mass * norm.pdf(x, 1.5, 0.1).prod() + 2 * norm.pdf(x, -1.0, 0.1).prod()
            return density * jnp.stack([1.0, x[0]])

        bounds = np.full(2, np.inf)
        estimate = mcvae.integrate(key, f, -bounds, bounds, 5000, adaptive=True, **options)
        assert 4500 < estimate.num_evals <= 5000
        return estimate.value

    values, slopes = map_over_keys(
        lambda key: jax.jvp(lambda mass: integrate_moments(key, mass), (3.0,), (1.0,)), 100
    )
    assert_mean(values, [5.0, 2.5], precision=0.02)
    assert_mean(slopes, [1.0, 1.5], precision=0.01)
