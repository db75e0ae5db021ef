"""Uniformity, chunking and structure of the samplers' point sets."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import KEY, assert_mean, map_over_keys
from jax.extend.random import threefry_2x32
from scipy import stats

import mcvae
from mcvae import samplers
from mcvae.samplers import bits, sobol_sequence


def parametrize_samplers(*quick_names):
    """Parametrizes over all samplers, and marks those outside `quick_names` as slow."""
    params = [
        pytest.param(sampler, id=name, marks=() if name in quick_names else pytest.mark.slow)
        for name, sampler in samplers.SAMPLERS.items()
    ]
    return pytest.mark.parametrize("sampler", params)


def compute_integrand(u, xp=jnp):
    return xp.exp(u[..., 0] * u[..., 1]) + u[..., 2] ** 2


INTEGRAND_MEAN = 1.3179021514544038 + 1 / 3  # The first term is the sum of 1 / (n n!).


def test_threefry_matches_jax():
    key_data, counters = np.uint32([7, 2**32 - 5]), np.arange(8, dtype=np.uint32) * 123456789
    actual = jax.jit(bits.hash_threefry)(key_data, counters[:4], counters[4:])
    np.testing.assert_array_equal(
        np.concatenate(actual), jax.jit(threefry_2x32)(key_data, counters)
    )


@parametrize_samplers("iid", "antithetic", "sobol")
@pytest.mark.parametrize("count", [1, 7])
def test_points_are_uniform_and_uncorrelated_across_examples(sampler, count):
    points = np.asarray(sampler(KEY, count, (40_000, 3)))
    assert_mean(compute_integrand(points, np).T, INTEGRAND_MEAN)
    for column in points[-1].T:
        assert stats.kstest(column, "uniform").pvalue > 1e-4
    assert_mean((points[0, ::2] - 0.5) * (points[0, 1::2] - 0.5), 0, precision=1e-3)


@parametrize_samplers("iid", "antithetic")
def test_chunk_equals_slice_of_full_set(sampler):
    full_set = np.asarray(sampler(KEY, 23, (2, 3)))
    for start in range(19):
        chunk = sampler(KEY, 23, (2, 3), start=start, count=5)
        np.testing.assert_allclose(chunk, full_set[start : start + 5], atol=1e-6)


@parametrize_samplers()
def test_replicated_intervals_have_nominal_coverage(sampler):
    def compute_intervals(key):
        q = mcvae.Normal(jnp.zeros(3), 1.0)
        f = lambda z: compute_integrand(jax.scipy.special.ndtr(z))  # noqa: E731
        integral = mcvae.integrate(
            key, compute_integrand, 0.0, jnp.ones(3), 256, sampler, num_replicates=8
        )
        mean = mcvae.pathwise(key, f, q, 256, sampler=sampler, num_replicates=8)
        return jnp.array([integral.interval(), mean.interval()]).T

    low, high = map_over_keys(compute_intervals, 4000).swapaxes(0, 1)
    coverage = ((low <= INTEGRAND_MEAN) & (high >= INTEGRAND_MEAN)).mean(0)
    assert np.all((coverage > 0.93) & (coverage < 0.97)), coverage


@pytest.mark.parametrize(
    ("sampler", "count"), [(samplers.latin_hypercube, 13), (samplers.sobol, 16)]
)
def test_every_stratum_contains_one_point(sampler, count):
    strata = np.sort(np.floor(count * np.asarray(sampler(KEY, count, (2, 1100)), np.float64)), 0)
    assert (strata == np.arange(count)[:, None, None]).all()


@pytest.mark.slow
def test_latin_hypercube_orders_are_equally_likely():
    orders = np.argsort(np.asarray(samplers.latin_hypercube(KEY, 4, (48_000,))), 0)
    counts = np.unique(4 ** np.arange(4) @ orders, return_counts=True)[1]
    assert len(counts) == 24
    assert stats.chisquare(counts).pvalue > 1e-4


@pytest.mark.slow
def test_direction_numbers_reproduce_scipy_sobol_points():
    directions = sobol_sequence.compute_direction_numbers(4096, 10)
    gray = np.arange(1024) ^ (np.arange(1024) >> 1)
    actual = np.bitwise_xor.reduce(
        [((gray[:, None] >> bit) & 1) * d for bit, d in enumerate(directions)]
    )
    np.testing.assert_array_equal(
        actual / 2**32, stats.qmc.Sobol(4096, scramble=False).random(1024)
    )


@pytest.mark.slow
def test_orthogonal_draws_are_antithetic_frames_with_stratified_radii():
    with jax.enable_x64():
        noise = stats.norm.ppf(samplers.orthogonal(KEY, 10, (5,)))
    np.testing.assert_allclose(noise[::2], -noise[1::2], atol=1e-8)
    gram = noise[::2] @ noise[::2].T
    np.testing.assert_allclose(gram, np.diag(np.diag(gram)), atol=1e-8)
    assert sorted(np.floor(5 * stats.chi2.cdf(np.diag(gram), 5))) == [0, 1, 2, 3, 4]


@jax.jit
def compute_endpoint_draws(endpoint, word):
    sampler = samplers.Sampler(
        lambda key, draws, total, shape, dtype: jnp.full((len(draws), *shape), endpoint)
    )
    uniform = jnp.full(1, endpoint)
    return {
        "sampler": sampler(KEY, 1, (1,)),
        "bits": bits.to_uniform(word, jnp.float32),
        "normal": mcvae.Normal(jnp.zeros(1), 1.0).quantile(uniform),
        "categorical": mcvae.Categorical(jnp.array([[-jnp.inf, 0.0, -jnp.inf]])).quantile(uniform),
        "bernoulli": mcvae.Bernoulli(jnp.array([jnp.inf, -jnp.inf])).quantile(uniform),
    }


@pytest.mark.parametrize("endpoint", [0.0, 1.0])
def test_endpoint_maps_to_finite_draw(endpoint):
    draws = jax.device_get(compute_endpoint_draws(endpoint, np.uint32(endpoint * (2**32 - 1))))
    assert 0 < draws["sampler"].item() < 1
    assert 0 < draws["bits"] < 1
    assert np.isfinite(draws["normal"]).all()
    assert draws["categorical"].tolist() == [[0, 1, 0]]
    assert draws["bernoulli"].tolist() == [1, 0]


@pytest.mark.slow
def test_legacy_and_rbg_keys_are_accepted():
    np.testing.assert_array_equal(
        samplers.iid(jax.random.PRNGKey(0), 2, (2,)), samplers.iid(KEY, 2, (2,))
    )
    assert_mean(samplers.iid(jax.random.key(0, impl="rbg"), 20_000, (1,)), 0.5)


def test_sobol_rejects_too_many_dimensions():
    with pytest.raises(ValueError, match="4096 dimensions"):
        samplers.sobol(KEY, 2, (5000,))


@pytest.mark.slow
def test_long_sobol_chunk_equals_concatenated_short_chunks():
    def generate_points(start, count):
        return mcvae.samplers.sobol(jax.random.key(3), 3000, (3,), start=start, count=count)

    chunks = np.concatenate([generate_points(start, 1000) for start in (77, 1077, 2077)])
    np.testing.assert_array_equal(generate_points(77, 3000), chunks)
