"""Infinite bounds, and integrands that are array-valued, peaked, discontinuous or constant."""

import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import KEY, assert_mean, map_over_keys

import mcvae
from mcvae import samplers

INF = np.inf
CENTER = np.linspace(0.3, 0.7, 5, dtype=np.float32)
PEAK_AREA = (0.02**2 * 2 * math.pi) ** 2.5


def evaluate_peak(x):
    return jnp.exp(-jnp.square((x - CENTER) / 0.02).sum() / 2)


def evaluate_gaussian(x):
    return jnp.exp(-jnp.square(x).sum() / 2)


def run_integrations(count, f, a, b, num_samples, **options):
    """Returns the values of `count` run_integrations, and the limits of their 95% intervals."""

    def integrate_once(key):
        out = mcvae.integrate(key, f, a, b, num_samples, **options)
        return out.value, *out.interval()

    return map_over_keys(integrate_once, count)


@pytest.mark.parametrize(
    ("f", "a", "b", "exact"),
    [
        pytest.param(evaluate_gaussian, -INF, INF, math.sqrt(2 * math.pi), marks=pytest.mark.slow),
        pytest.param(jnp.exp, -INF, 2.0, math.exp(2), marks=pytest.mark.slow),
        pytest.param(lambda x: x**-2.5, 3.0, INF, 3**-1.5 / 1.5, marks=pytest.mark.slow),
        pytest.param(lambda x: jnp.exp(-x), INF, 1.0, -math.exp(-1), marks=pytest.mark.slow),
        (lambda x: x[0] * evaluate_gaussian(x[1:]), [1.0, 0.0, -INF], [3.0, INF, INF], 4 * math.pi),
    ],
)
def test_infinite_bounds_are_unbiased_and_covered(f, a, b, exact):
    values, low, high = run_integrations(1000, f, np.array(a), np.array(b), 1000)
    assert_mean(values, exact)
    assert np.isfinite(high).all()
    assert 0.92 < np.mean((low < exact) & (exact < high)) < 0.98


@pytest.mark.slow
def test_traced_bound_may_be_infinite_and_finite_bound_is_differentiable():
    def estimate_area(a, b, key):
        return mcvae.integrate(key, lambda x: jnp.exp(-x), a, b, 200).value

    compute_value_and_gradient = jax.jit(
        jax.vmap(jax.value_and_grad(estimate_area), (None, None, 0))
    )
    for b in (INF, 2.0):
        results = np.transpose(compute_value_and_gradient(0.5, b, jax.random.split(KEY, 500)))
        assert_mean(results, [math.exp(-0.5) - math.exp(-b), -math.exp(-0.5)])


@pytest.mark.slow
def test_divergent_integral_rarely_has_bounded_interval():
    *_, high = run_integrations(200, lambda x: 1 / jnp.sqrt(x), 1.0, INF, 10_000)
    assert np.isinf(high).mean() > 0.95


@pytest.mark.slow
@pytest.mark.parametrize("sampler", [samplers.iid, samplers.sobol])
def test_array_entries_match_scalar_integrals(sampler):
    scales = jnp.array([[1e-12, 1.0, -3.0], [1e12, 2.0, 5.0]])
    options = {"sampler": sampler, "num_replicates": 1 if sampler.independent else 8}

    def f(x):
        return scales * x ** jnp.arange(1, 7).reshape(2, 3)

    @jax.jit
    def integrate_array():
        estimate = mcvae.integrate(KEY, f, 0.0, 2.0, 1024, **options)
        return estimate, jnp.stack(estimate.interval())

    @jax.jit
    def integrate_entry(index):
        estimate = mcvae.integrate(KEY, lambda x: f(x)[index], 0.0, 2.0, 1024, **options)
        return estimate.value, estimate.interval()

    estimate, intervals = jax.device_get(integrate_array())
    assert estimate.value.shape == estimate.stderr.shape == (2, 3)
    assert estimate.num_evals == 1024
    for index in ((0, 0), (1, 0), (1, 2)):
        value, interval = integrate_entry(index)
        np.testing.assert_allclose(estimate.value[index], value, rtol=1e-5)
        np.testing.assert_allclose(intervals[:, *index], interval, rtol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("num_samples", [100, 20_000])
def test_interval_covers_undersampled_peak(num_samples):
    _, low, high = run_integrations(200, evaluate_peak, np.zeros(5), np.ones(5), num_samples)
    assert np.mean((low < PEAK_AREA) & (high > PEAK_AREA)) >= 0.9


@pytest.mark.slow
def test_unsampled_peak_has_unbounded_interval():
    out = mcvae.integrate(KEY, lambda x: evaluate_gaussian(x - 1e5), -INF, INF, 1000)
    assert (out.value, *out.interval()) == (0, -INF, INF)


@pytest.mark.slow
def test_adaptive_estimate_of_narrow_peak_is_precise_and_unbiased():
    values, low, high = run_integrations(
        300, evaluate_peak, np.zeros(5), np.ones(5), 8192, adaptive=True
    )
    assert_mean(values / PEAK_AREA, 1.0)
    assert np.std(values / PEAK_AREA) < 0.015
    assert np.isfinite(high).mean() > 0.95
    assert np.mean((low < PEAK_AREA) & (high > PEAK_AREA)) >= 0.9


@pytest.mark.slow
def test_adaptive_supports_arrays_infinite_bounds_and_gradients():
    def integrate_moments(mean, key):
        def f(x):
            return (
                evaluate_gaussian((x - mean) / 0.1)
                * jnp.stack([1.0, x])
                / math.sqrt(0.02 * math.pi)
            )

        return mcvae.integrate(key, f, -INF, INF, 4096, adaptive=True).value

    values, slopes = map_over_keys(
        lambda key: jax.jvp(lambda m: integrate_moments(m, key), (4.0,), (1.0,)), 400
    )
    assert_mean(values, [1.0, 4.0])
    assert_mean(slopes, [0.0, 1.0], precision=0.015)


def test_adaptive_respects_num_samples():
    for count in (1024, 5000):
        out = jax.eval_shape(
            lambda n=count: mcvae.integrate(KEY, evaluate_gaussian, 0, 1, n, adaptive=True)
        )
        assert 0.9 * count < out.num_evals <= count
    with pytest.raises(ValueError, match="num_samples >= 1024, got 1000"):
        mcvae.integrate(KEY, evaluate_gaussian, 0.0, 1.0, 1000, adaptive=True)


@pytest.mark.slow
@pytest.mark.parametrize(
    "f",
    [
        lambda x, s: jax.scipy.stats.uniform.pdf(x, 0, s),
        lambda x, s: jnp.where(x < s, s * x, 0),
    ],
    ids=["uniform", "ramp"],
)
def test_derivative_of_jump_position_is_refused(f):
    with pytest.raises(mcvae.UsageError, match="f jumps, through"):
        jax.grad(lambda s: mcvae.integrate(KEY, lambda x: f(x, s), 0.0, 1.0, 16).value)(0.5)


@pytest.mark.slow
def test_derivative_of_kink_position_or_jump_height_is_unbiased():
    def estimate_area(s, key):
        def f(x):
            return jnp.where(x < s, s - x, 0) + s * (x < 0.25)

        return mcvae.integrate(key, f, 0.0, 1.0, 100).value

    assert_mean(map_over_keys(lambda key: jax.grad(estimate_area)(0.5, key), 1000), 0.75)


@pytest.mark.slow
@pytest.mark.parametrize("adaptive", [False, True])
def test_constant_integrand_has_only_rounding_error(adaptive):
    low, high = mcvae.integrate(KEY, lambda x: 1.0, 0.0, 1.0, 1024, adaptive=adaptive).interval()
    assert 1 - 1e-5 < low <= 1 <= high < 1 + 1e-5
    rare_event = mcvae.integrate(KEY, lambda x: 1.0 + (x < 1e-9), 0.0, 1.0, 1024)
    assert rare_event.interval() == (-INF, INF)
