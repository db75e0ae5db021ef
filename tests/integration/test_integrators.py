import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import KEY, assert_mean, map_over_keys

import mcvae
from mcvae import samplers


def square(x):
    return x**2


def test_hit_or_miss_is_unbiased_with_nominal_coverage():
    def estimate(key):
        out = mcvae.hit_or_miss(key, square, 1.0, 3.0, 10.0, 500)
        return out.value, out.stderr, *out.interval()

    values, stderrs, low, high = map_over_keys(estimate, 4000)
    assert_mean(values, 26 / 3)
    np.testing.assert_allclose(values * 500 / 20, np.round(values * 500 / 20), atol=1e-3)
    assert stderrs.mean() == pytest.approx(20 * (13 / 30 * 17 / 30 / 500) ** 0.5, rel=0.01)
    assert 0.935 < np.mean((low < 26 / 3) & (high > 26 / 3)) < 0.965


@pytest.mark.slow
def test_vector_bounds_define_a_box():
    def estimate(key):
        a, b = jnp.array([0.0, 1.0]), jnp.array([1.0, 3.0])
        area = mcvae.hit_or_miss(key, jnp.prod, a, b, 3.0, 200)
        return area.value, mcvae.integrate(key, jnp.prod, a, b, 200).value

    assert_mean(np.transpose(map_over_keys(estimate, 1000)), 2.0)


def test_integrate_is_differentiable_in_bounds_and_closure():
    def estimate_area(point, key):
        return mcvae.integrate(
            key, lambda x: point[2] * x**2, point[0], point[1], 100, chunk_size=30
        ).value

    assert_mean(
        map_over_keys(lambda key: jax.grad(estimate_area)(jnp.array([1.0, 2.0, 3.0]), key), 1000),
        [-3, 12, 7 / 3],
    )


@pytest.mark.slow
def test_zero_hits_give_positive_upper_limit():
    out = mcvae.hit_or_miss(KEY, lambda x: 1e-12 * x, 0.0, 1.0, 1.0, 1000)
    low, high = out.interval()
    assert out.value == low == 0
    assert 0.002 < high < 0.006


@pytest.mark.slow
def test_stderr_is_accurate_with_large_offset():
    assert mcvae.integrate(KEY, lambda x: 1e6 + x, 0.0, 1.0, 4096).stderr == pytest.approx(
        0.0045, rel=0.05
    )
    constant = mcvae.integrate(KEY, lambda x: 1e6 + 0.1, 0.0, 1.0, 4096)
    assert (constant.value, constant.stderr) == (np.float32(1e6 + 0.1), 0)


@pytest.mark.slow
@pytest.mark.parametrize("sampler", [samplers.iid, samplers.sobol])
def test_chunk_size_does_not_change_estimate(sampler):
    def estimate(chunk_size):
        out = mcvae.integrate(
            KEY, square, 0.0, 1.0, 1002, sampler, num_replicates=2, chunk_size=chunk_size
        )
        return out.value, out.stderr

    expected = estimate(10_000)
    np.testing.assert_allclose(estimate(100), expected, atol=1e-6)
    np.testing.assert_allclose(estimate(3), expected, atol=1e-6)


@pytest.mark.slow
def test_num_samples_may_exceed_32_bit_counter():
    count = 2**32 + 2**20 + 1
    lowered = jax.jit(lambda key: mcvae.hit_or_miss(key, square, 0.0, 1.0, 1.0, count)).lower(KEY)
    compiled = lowered.compile(
        {"xla_backend_optimization_level": 3, "xla_llvm_disable_expensive_passes": False}
    )
    assert compiled.memory_analysis().temp_size_in_bytes < 2**24
    out = compiled(KEY)
    assert out.num_evals == count
    assert out.stderr == pytest.approx((2 / 9 / count) ** 0.5, rel=1e-3)
    assert abs(out.value - 1 / 3) < 4 * out.stderr
    assert out.interval()[0] < out.value < out.interval()[1]


@pytest.mark.slow
def test_sobol_points_reduce_variance():
    values = map_over_keys(
        lambda key: mcvae.hit_or_miss(key, square, 0.0, 1.0, 1.0, 4096, samplers.sobol).value, 300
    )
    assert_mean(values, 1 / 3)
    assert values.var() < 2 / 9 / 4096 / 30


@pytest.mark.slow
def test_hit_or_miss_supports_float64_and_scan():
    with jax.enable_x64():
        keys = jax.random.split(KEY, 200)
        _, out = jax.lax.scan(
            lambda _, key: (None, mcvae.hit_or_miss(key, square, 0, 1, 1, 1000)), None, keys
        )
        assert out.value.dtype == jnp.float64
        assert_mean(out.value, 1 / 3)


@pytest.mark.parametrize(
    ("f", "message"),
    [
        (lambda x: 2 * x, "above the bound c=1"),
        (lambda x: x - 0.5, "below the bound 0"),
        (lambda x: jnp.sqrt(x - 0.5), "NaN"),
    ],
)
def test_f_outside_range_raises_or_gives_nan(f, message):
    with pytest.raises(ValueError, match=message):
        mcvae.hit_or_miss(KEY, f, 0.0, 1.0, 1.0, 100)
    assert jnp.isnan(jax.jit(lambda key: mcvae.hit_or_miss(key, f, 0.0, 1.0, 1.0, 100).value)(KEY))


@pytest.mark.slow
@pytest.mark.parametrize(
    "estimate_area",
    [
        lambda t: mcvae.hit_or_miss(KEY, lambda x: t * x, 0.0, 1.0, 1.0, 10),
        lambda t: mcvae.hit_or_miss(KEY, square, 0.0, t, 1.0, 10),
    ],
)
def test_differentiating_hit_or_miss_is_refused(estimate_area):
    for transform in (lambda f: f, jax.jit):
        with pytest.raises(TypeError, match=r"use mcvae\.integrate"):
            jax.grad(transform(lambda t: estimate_area(t).value))(0.5)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((square, 1.0, 0.0, 1.0, 10), "a < b"),
        ((square, 0.0, 1.0, 0.0, 10), "c > 0"),
        ((square, 0.0, 1.0, 1.0, 0), "positive integer"),
        ((square, jnp.zeros(2), jnp.ones(2), 1.0, 10), r"shape \(\) for one point, got \(2,\)"),
    ],
)
def test_invalid_arguments_raise_descriptive_error(arguments, message):
    with pytest.raises(ValueError, match=message):
        mcvae.hit_or_miss(KEY, *arguments)
