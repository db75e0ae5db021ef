"""The public integrators: the sample mean, and hit-or-miss."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from mcvae._core.derivative_guards import make_derivative_guard
from mcvae._core.errors import UsageError
from mcvae._core.estimate import Estimate
from mcvae._core.numerics import as_float, as_real_array, as_threefry_key
from mcvae.integration.adaptive import learn_proposal, split_budget
from mcvae.integration.box import Box
from mcvae.integration.integrand_analysis import apply_integrand_analysis
from mcvae.integration.running_moments import Sampling, estimate_integral
from mcvae.integration.unbounded import Substitution
from mcvae.samplers import Sampler, iid, sobol

Integrand = Callable[[Array], ArrayLike]

_CHUNK_SIZE = 2**17
_MAX_LOG = 87.0  # Of a float32.

_forbid_derivative = make_derivative_guard(
    "hit_or_miss counts points, so its derivative would be wrong; use mcvae.integrate"
)


def integrate(
    key: Array,
    f: Integrand,
    a: ArrayLike,
    b: ArrayLike,
    num_samples: int,
    sampler: Sampler | None = None,
    *,
    adaptive: bool = False,
    num_replicates: int = 1,
    chunk_size: int = _CHUNK_SIZE,
) -> Estimate:
    """Estimates the integral of f from a to b as the volume times the mean of f.

    It is unbiased. It is differentiable in a, b and whatever f closes over, as long as no jump of
    f moves with them; if f's trace shows that one does, the derivative is refused.

    Args:
        key: The PRNG key.
        f: Maps one point to a number, or to an array of them.
        a: The lower bound, or a vector of them for a box. It may be infinite.
        b: The upper bound, or a vector of them. It may be infinite.
        num_samples: The number of points.
        sampler: Generates the points: by default `iid`, or `sobol` if `adaptive`.
        adaptive: Whether to spend up to 3/8 of the points on learning where f is large. The
            estimate uses the other points alone, whose density is everywhere at least 1/16 of the
            uniform one. It needs `num_samples` >= 1,024.
        num_replicates: Independent groups into which correlated points are divided. If
            `adaptive`, 1 means 10 to 19, each of a power of two.
        chunk_size: The maximum number of points evaluated at once.

    Returns:
        The estimate, shaped like f's result, with its standard error over points or replicates.
        If one point dominates the variance, or f was 0 at every point, its interval is unbounded.
        The same holds if `adaptive` and the search for the peaks of f was inconclusive.

    >>> out = integrate(jax.random.key(0), jnp.sin, 0.0, jnp.pi, 100_000)
    >>> bool(abs(out.value - 2) < 4 * out.stderr)
    True
    """
    substitution = Substitution.from_bounds(a, b)
    box = Box.from_corners(*((substitution.a, substitution.b) if substitution else (a, b)))
    shape = jax.eval_shape(lambda x: as_real_array(f(x)), box.a).shape
    memory_per_point = max(1, math.prod(shape) // 8)
    sampler = sampler or (sobol if adaptive else iid)
    chunk_size = max(1, chunk_size // memory_per_point)
    sampling = Sampling(sampler, num_samples, num_replicates, chunk_size)

    def evaluate_integrand(uniform: Array) -> Array:
        """Returns the values of f, shaped (points, f's entries)."""
        points = box.transform_points(uniform)
        slope_root: ArrayLike = 1
        if substitution:
            points, log_slope = jax.vmap(substitution.transform_point)(points)
            # The slope is applied in two factors, to avoid 0 * inf at a distant point.
            slope_root = jnp.exp(jnp.minimum(log_slope / 2, _MAX_LOG))[:, None]
        return as_real_array(jax.vmap(f)(points)).reshape(len(points), -1) * slope_root * slope_root

    evaluate_points, learning_count, sampled_box = evaluate_integrand, 0, box
    if adaptive:
        key, learning_key = jax.random.split(as_threefry_key(key))
        schedule, sampling = split_budget(sampling, _CHUNK_SIZE // memory_per_point)
        proposal, is_unreliable = learn_proposal(
            learning_key, evaluate_integrand, box.a.size, box.a.dtype, schedule, chunk_size
        )
        evaluate_points = functools.partial(proposal.compute_weighted_values, evaluate_integrand)
        learning_count = schedule.num_samples
        # One more coordinate, from 0 to 1, selects the component of the proposal.
        sampled_box, _ = _add_dimension(box, jnp.ones((), box.a.dtype))

    def integrate_entry(index: ArrayLike) -> Estimate:
        def evaluate(uniform: Array) -> tuple[Array, None]:
            return evaluate_points(uniform)[:, index], None

        return estimate_integral(key, evaluate, sampled_box, sampling, False)[0]

    entry_count = math.prod(shape)
    estimate = jax.vmap(integrate_entry)(jnp.arange(entry_count)) if shape else integrate_entry(0)
    fields = {name: getattr(estimate, name) for name in ("value", "stderr", "skew", "margin")}
    if adaptive and estimate.margin is not None:
        is_empty = (box.width == 0).any()
        fields["margin"] = jnp.where(is_unreliable & ~is_empty, jnp.inf, estimate.margin)
    fields = jax.tree.map(lambda x: x.reshape(shape), fields)
    estimate = Estimate(**fields, num_evals=estimate.num_evals + learning_count, dof=estimate.dof)
    return apply_integrand_analysis(estimate, f, box, [substitution.origin] if substitution else [])


def hit_or_miss(
    key: Array,
    f: Integrand,
    a: ArrayLike,
    b: ArrayLike,
    c: ArrayLike,
    num_samples: int,
    sampler: Sampler = iid,
    *,
    num_replicates: int = 1,
    chunk_size: int = _CHUNK_SIZE,
) -> Estimate:
    """Estimates the area under f as c (b - a) times the fraction of points with y <= f(x).

    The points are uniform in [a, b] x [0, c]. Unbiased, and not differentiable.

    Args:
        key: The PRNG key.
        f: Maps one point to one number between 0 and c.
        a: The lower bound, or a vector of them for a box.
        b: The upper bound, or a vector of them.
        c: An upper bound on f.
        num_samples: The number of points.
        sampler: Generates the points.
        num_replicates: Independent groups into which correlated points are divided.
        chunk_size: The maximum number of points evaluated at once.

    Returns:
        The estimate, with its standard error over points or replicates.

    Raises:
        ValueError: If a value of f is outside [0, c]. Under jit the value is NaN instead.

    >>> out = hit_or_miss(jax.random.key(0), jnp.sin, 0.0, 3.0, 1.0, 100_000)
    >>> low, high = out.interval(0.999)
    >>> bool(low < 1 - jnp.cos(3.0) < high)
    True
    """
    base, c = jax.tree.map(_forbid_derivative, (Box.from_corners(a, b), as_float(c)))
    if c.shape:
        raise UsageError(f"c must be one number, got shape {c.shape}")
    box, ceiling = _add_dimension(base, c)
    is_valid_box = jnp.all(box.width > 0) & jnp.isfinite(ceiling)
    if _is_concretely_false(is_valid_box):
        raise UsageError(f"hit_or_miss needs finite a < b and c > 0, got a={a}, b={b}, c={c}")

    def evaluate_hits(uniform: Array) -> tuple[Array, Array]:
        points = base.transform_points(uniform[:, :-1])
        values = _forbid_derivative(as_real_array(jax.vmap(f)(points)))
        if values.ndim != 1:
            raise UsageError(f"f must return shape () for one point, got {values.shape[1:]}")
        return values, c * uniform[:, -1] <= values

    sampling = Sampling(sampler, num_samples, num_replicates, chunk_size)
    area, min_value, max_value = estimate_integral(key, evaluate_hits, box, sampling, True)
    if _is_concretely_false(~jnp.isnan(max_value)):
        raise UsageError("f returned NaN; it must lie between 0 and c on [a, b]")
    if _is_concretely_false(min_value >= 0):
        raise UsageError(f"f reached {min_value:.6g}, below the bound 0; use mcvae.integrate")
    if _is_concretely_false(max_value <= c):
        raise UsageError(f"f reached {max_value:.6g}, above the bound c={c:.6g}; increase c")
    is_valid = is_valid_box & (min_value >= 0) & (max_value <= c)
    fields: dict[str, Any] = {"value": area.value, "stderr": area.stderr}
    fields["ceiling"] = ceiling if sampler.independent else None
    fields = jax.tree.map(lambda x: jnp.where(is_valid, x, jnp.nan), fields)
    return apply_integrand_analysis(dataclasses.replace(area, **fields), f, base)


@jax.jit
def _add_dimension(base: Box, c: Array) -> tuple[Box, Array]:
    """Returns `base` with one more dimension, from 0 to `c`, and the new volume."""
    box = Box(*map(jnp.append, base, (jnp.zeros_like(c), c, c)))
    return box, box.volume.multiply(1.0)


def _is_concretely_false(condition: Array) -> bool:
    return not isinstance(condition, jax.core.Tracer) and not condition
