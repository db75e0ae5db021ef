"""Intervals at extreme scales, for skewed values, and when rounding or ties hide the error."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import KEY, map_over_keys
from scipy.stats import norm

import mcvae
from mcvae import diagnostics, samplers

SCALES = [1e-33, 1e-18, 1e18, 3e38]
slow = pytest.mark.slow


def make_standard_normal():
    return mcvae.Normal(jnp.zeros(1), 1.0)


def run_jitted(function):
    """Returns `function()` as NumPy arrays, from one compilation instead of one per operation."""
    return jax.device_get(jax.jit(function)())


def interval_contains(estimate, expected, level=0.9999):
    low, high = map(float, jax.device_get(estimate).interval(level))
    return -np.inf < low < expected < high < np.inf


@functools.partial(jax.jit, static_argnums=1)
def integrate_scaled_line(scale, chunk_size):
    return mcvae.integrate(KEY, lambda x: scale * x, 0.0, 1.0, 4096, chunk_size=chunk_size)


@pytest.mark.parametrize("scale", SCALES)
@pytest.mark.parametrize("chunk_size", [100, pytest.param(4096, marks=slow)])
def test_integral_stderr_is_proportional_to_scale(scale, chunk_size):
    estimate = integrate_scaled_line(scale, chunk_size)
    assert float(estimate.stderr) / scale == pytest.approx(0.00451, rel=0.03)
    assert interval_contains(estimate, scale / 2)


@functools.partial(jax.jit, static_argnums=1)
def estimate_scaled_sines(scale, sampler):
    q, options = make_standard_normal(), {"sampler": sampler, "num_replicates": 8}
    return (
        mcvae.pathwise(KEY, lambda z: scale * jnp.sin(z[0]), q, 512, **options),
        mcvae.integrate(KEY, lambda x: scale * jnp.sin(9 * x), 0.0, 1.0, 512, **options),
    )


@pytest.mark.parametrize("scale", SCALES)
@pytest.mark.parametrize(
    "sampler", [samplers.iid, pytest.param(samplers.latin_hypercube, marks=slow)], ids=repr
)
def test_stderr_over_draws_and_replicates_is_proportional_to_scale(scale, sampler):
    pairs = zip(*(estimate_scaled_sines(x, sampler) for x in (scale, 1.0)), strict=True)
    for scaled, unscaled in pairs:
        assert float(scaled.stderr) / scale == pytest.approx(float(unscaled.stderr), rel=1e-2)
        assert float(scaled.value) / scale == pytest.approx(float(unscaled.value), abs=1e-5)


@slow
def test_moments_are_rescaled_when_scale_grows_between_chunks():
    def compute_moments(chunk_size):
        estimate = mcvae.integrate(
            KEY, lambda x: jnp.exp(160 * x - 80), 0.0, 1.0, 999, chunk_size=chunk_size
        )
        return estimate.value, estimate.stderr, estimate.skew

    chunked, unchunked = run_jitted(lambda: (compute_moments(3), compute_moments(999)))
    np.testing.assert_allclose(chunked, unchunked, 1e-4)


@slow
def test_interval_contains_integral_of_30_dimensional_density():
    def compute_density(x):
        return jax.scipy.stats.norm.pdf(x).prod()

    bound = np.full(30, 2)
    estimate = run_jitted(lambda: mcvae.integrate(KEY, compute_density, -bound, bound, 10**6))
    assert interval_contains(estimate, (2 * norm.cdf(2) - 1) ** 30)
    assert 0.003 < estimate.stderr < 0.05


@slow
@pytest.mark.parametrize(
    ("height", "width", "dimensions"), [(1e30, 0.1, 40), (1e-30, 10.0, 50), (1e-35, 1.5, 300)]
)
def test_volume_may_exceed_float32_range(height, width, dimensions):
    def compute_integral(b):
        return mcvae.integrate(KEY, lambda x: height, 0.0, b, 8).value

    b = np.full(dimensions, width)
    with_traced_bound, with_constant_bound = jax.jit(
        lambda traced_b: (compute_integral(traced_b), compute_integral(b))
    )(b)
    for value in (compute_integral(b), with_traced_bound, with_constant_bound):
        assert float(value) == pytest.approx(height * width**dimensions, rel=1e-4, abs=0)


def test_bounds_are_validated_before_rounding():
    with pytest.raises(ValueError, match=r"too few numbers between .* shift x"):
        mcvae.integrate(KEY, lambda x: 1.0, 1e6, 1e6 + 0.1, 100)
    assert mcvae.integrate(KEY, lambda x: 1.0, 1e3, 1e3 + 0.1, 100).value == np.float32(0.1)
    with pytest.raises(ValueError, match="must be finite"):
        mcvae.hit_or_miss(KEY, jnp.exp, -np.inf, 0.0, 1.0, 100)
    assert mcvae.integrate(KEY, jnp.exp, 1.0, 1.0, 100).value == 0
    assert interval_contains(mcvae.integrate(KEY, jnp.exp, 1.0, 0.0, 100), 1 - np.e)


@slow
@pytest.mark.parametrize("sampler", [samplers.iid, samplers.sobol], ids=repr)
def test_points_are_not_rounded_to_a_singular_endpoint(sampler):
    @jax.jit
    def integrate_log_distance(endpoint, sign):
        def f(x):
            return jnp.log(sign * (x - endpoint))

        return mcvae.integrate(KEY, f, 100, 101, 2**20, sampler, num_replicates=8)

    for endpoint, sign in [(100.0, 1.0), (101.0, -1.0)]:
        estimate = jax.device_get(integrate_log_distance(endpoint, sign))
        assert interval_contains(estimate, -1) and estimate.stderr < 2e-3


@slow
@pytest.mark.parametrize(
    ("f", "count", "sampler", "expected"),
    [
        (lambda x: 1e4 + x**2, 10**7, samplers.iid, 1e4 + 1 / 3),
        (jnp.exp, 2**20, samplers.sobol, np.e - 1),
        (lambda x: 1e4 + x, 2**16, samplers.sobol, 1e4 + 0.5),
        (lambda x: x - 0.5, 2**10, samplers.antithetic, 0),
    ],
    ids=["iid_offset", "sobol", "sobol_offset", "antithetic"],
)
def test_interval_includes_rounding_error(f, count, sampler, expected):
    estimate = run_jitted(
        lambda: mcvae.integrate(KEY, f, 0.0, 1.0, count, sampler, num_replicates=8)
    )
    low, high = estimate.interval()
    assert interval_contains(estimate, expected, 0.95)
    assert high - low < 1e-6 * expected + 5e-3 * (expected == 0)


@slow
def test_interval_of_tied_replicates_includes_step_size():
    estimate = run_jitted(
        lambda: mcvae.integrate(
            KEY, lambda x: x < 0.5001, 0.0, 1.0, 512, samplers.sobol, num_replicates=8
        )
    )
    assert estimate.stderr == 0 and interval_contains(estimate, 0.5001, 0.95)


def test_equal_draws_give_infinite_interval_unless_exact():
    rare_event, exact = run_jitted(
        lambda: (
            mcvae.rloo(KEY, lambda z: 1e4 * z[0], mcvae.Bernoulli(jnp.array([-9.0])), 1000),
            mcvae.exact(KEY, jnp.sum, mcvae.Bernoulli(jnp.zeros(3))),
        )
    )
    integral = mcvae.integrate(KEY, lambda x: x < 1e-9, 0, 1, 100)
    for estimate in (rare_event, integral, mcvae.average([0.1] * 7)):
        assert estimate.stderr == 0 and estimate.interval() == (-np.inf, np.inf)
    assert interval_contains(exact, 1.5)


# Each case has f(z, xp), its mean, the draw count, and the range of the coverage at a level of 95%.
COVERAGE_CASES = {
    "lognormal": (lambda z, xp: xp.exp(2 * z), np.exp(2), 100, 0.87, 0.9),
    "negated": (lambda z, xp: -xp.exp(2 * z), -np.exp(2), 100, 0.87, 0.9),
    "square": (lambda z, xp: xp.square(z), 1, 32, 0.94, 0.965),
    "normal": (lambda z, xp: z, 0, 32, 0.945, 0.96),
    "symmetric_tails": (lambda z, xp: z**3, 0, 32, 0.95, 0.975),
}


@functools.cache
def sample_intervals(count):
    """Returns, by case, 20,000 intervals of `pathwise` and `integrate` from `count` draws."""
    functions = {name: case[0] for name, case in COVERAGE_CASES.items() if case[2] == count}

    def apply_all(z):
        return jnp.stack([f(z, jnp) for f in functions.values()])

    def compute_intervals(key):
        def run_pathwise(index):
            q = make_standard_normal()
            return mcvae.pathwise(key, lambda z: apply_all(z[0])[index], q, count)

        expectations = jax.vmap(run_pathwise)(jnp.arange(len(functions)))
        integrals = mcvae.integrate(
            key, lambda u: apply_all(jax.scipy.special.ndtri(u)), 0, 1, count
        )
        return jnp.array([expectations.interval(), integrals.interval()])

    intervals = map_over_keys(compute_intervals, 20_000)
    return dict(zip(functions, intervals.transpose(3, 1, 2, 0), strict=True))


def assert_coverage(name, low, high):
    _, expected, _, min_coverage, max_coverage = COVERAGE_CASES[name]
    assert min_coverage < np.mean((low < expected) & (expected < high)) < max_coverage


@slow
@pytest.mark.parametrize("name", COVERAGE_CASES)
def test_estimator_interval_coverage_accounts_for_skew(name):
    for low, high in sample_intervals(COVERAGE_CASES[name][2])[name]:
        assert_coverage(name, low, high)


@pytest.mark.parametrize("name", COVERAGE_CASES)
def test_average_interval_coverage_accounts_for_skew(name):
    f, _, count, *_ = COVERAGE_CASES[name]
    values = f(np.random.default_rng(0).normal(size=(count, 20_000)), np)
    assert_coverage(name, *mcvae.average(values).interval())


def sample_rare_component(key):
    first, second = jax.random.split(key)
    return jnp.stack([jax.random.uniform(first), 1e4 * jax.random.bernoulli(second, 1e-4)])


def sample_symmetric_pareto(key):
    magnitude = 1 / jax.random.uniform(key) ** (2 / 3)
    return magnitude * jax.random.rademacher(jax.random.fold_in(key, 1))


NON_CONVERGENT_DRAWS = {
    "rare_component": jax.jit(sample_rare_component),
    "pareto": jax.jit(lambda key: jax.random.pareto(key, 1.5)),
    "symmetric_pareto": jax.jit(sample_symmetric_pareto),
    "constant": jax.jit(lambda key: 0.0),
}


@slow
@pytest.mark.parametrize("atol", [0.05, 5.0])
@pytest.mark.parametrize("name", NON_CONVERGENT_DRAWS)
def test_estimate_until_does_not_converge_if_variance_is_unobserved(name, atol):
    draw = NON_CONVERGENT_DRAWS[name]
    for key in jax.random.split(KEY, 10):
        assert not diagnostics.estimate_until(key, draw, atol, max_samples=2**16).converged


@slow
@pytest.mark.parametrize("scale", [1e-30, 1e30])
def test_estimate_until_converges_per_component_at_any_scale(scale):
    def draw(key):
        return scale * jnp.array([1, 30]) * jax.random.exponential(key)

    result = diagnostics.estimate_until(KEY, draw, atol=scale)
    estimate = result.estimate
    low, high = estimate.interval()
    assert result.converged and (high - low < 2 * scale).all()
    assert (np.abs(estimate.value / scale - [1, 30]) < 4.5 * estimate.stderr / scale).all()


@pytest.mark.parametrize(
    "integrate",
    [
        lambda t: mcvae.integrate(KEY, lambda x: x < t, 0.0, 1.0, 100),
        lambda t: mcvae.integrate(KEY, lambda x: jnp.where(x < t, x, 0), 0.0, 1.0, 100),
        lambda t: mcvae.integrate(KEY, lambda x: x < 0.3, 0.0, t, 100),
        lambda t: mcvae.hit_or_miss(KEY, lambda x: x < t, 0.0, 1.0, 1.0, 100),
    ],
    ids=["indicator", "where", "bound", "hit_or_miss"],
)
@slow
def test_derivative_in_jump_location_raises(integrate):
    def compute_value(t):
        return integrate(t).value

    assert compute_value(0.5) > 0
    with pytest.raises(ValueError, match="Split the integral at the jump"):
        jax.grad(compute_value)(0.5)
    with pytest.raises(ValueError, match="Split the integral at the jump"):
        jax.eval_shape(jax.grad(jax.jit(compute_value)), 0.5)


@slow
def test_integral_with_fixed_jump_is_differentiable():
    def compute_integral(t):
        return mcvae.integrate(KEY, lambda x: t**2 * (x < 0.25), 0.0, 1.0, 64, samplers.sobol).value

    derivatives = run_jitted(
        lambda: (jax.grad(compute_integral)(3.0), jax.hessian(compute_integral)(3.0))
    )
    assert derivatives == (1.5, 0.5)


def test_complex_integrand_raises():
    with pytest.raises(ValueError, match="complex"):
        mcvae.integrate(KEY, lambda x: jnp.exp(1j * x), 0.0, 1.0, 100)
