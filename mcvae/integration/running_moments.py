"""The mean of a function at any number of uniform points, and its error, in constant memory."""

import dataclasses
import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.lax import stop_gradient

from mcvae._core.chunking import compute_chunk_layout, map_indices, scan_chunks
from mcvae._core.estimate import Estimate
from mcvae._core.moments import (
    compute_central_moments,
    compute_margin,
    compute_stderr_and_skew,
    get_exponent,
    make_power_of_two,
)
from mcvae._core.numerics import as_threefry_key, center_values, replace_gradient, zero_non_finite
from mcvae.integration.box import Box
from mcvae.samplers import Sampler, group_size
from mcvae.samplers.base import MAX_DRAWS

# Maps rows of uniform numbers to the values of f and, for hit-or-miss, a mask of the hits.
Evaluate = Callable[[Array], tuple[Array, Array | None]]

# If one point contributes this fraction of the variance, unsampled regions may contribute far more,
# so the interval is unbounded. With few points that is usual, so the threshold is higher.
_DOMINANT_FRACTION = 0.2
_MAX_SQUARED_Z_SCORE = 100
_MIN_COUNT_FOR_DOMINANCE = 30


class Sampling(NamedTuple):
    sampler: Sampler
    num_samples: int
    num_replicates: int
    chunk_size: int


class _RunningMoments(NamedTuple):
    """Running sums over the points.

    Attributes:
        exponent: The next three fields are in units of 2 ** exponent, near the largest value.
        offset: An approximation of the mean.
        sums: The sums of the first three powers of (value - offset).
        compensation: The rounding error of the sums (Kahan summation).
        surrogate: A zero-valued surrogate with the gradient of the sum of the values.
        min_value: The minimum value of f.
        max_value: The maximum value of f.
    """

    exponent: Array
    offset: Array
    sums: Array
    compensation: Array
    surrogate: Array
    min_value: Array
    max_value: Array

    def rescale(self, exponent: Array) -> "_RunningMoments":
        """Returns the same sums in units of 2 ** `exponent`, which must not be smaller."""
        dtype = self.offset.dtype
        ratio = make_power_of_two(
            jnp.maximum(self.exponent - exponent, jnp.finfo(dtype).minexp), dtype
        )
        powers = jnp.stack([ratio, ratio**2, ratio**3], -1)
        scaled = self.offset * ratio, self.sums * powers, self.compensation * powers
        return _RunningMoments(exponent, *scaled, self.surrogate, self.min_value, self.max_value)


def estimate_integral(
    key: Array, evaluate: Evaluate, box: Box, sampling: Sampling, counts_hits: bool
) -> tuple[Estimate, Array, Array]:
    """Estimates the volume of `box` times the mean of f, or times the fraction of hits.

    Returns:
        The estimate, and the minimum and maximum values of f.
    """
    sampler, dtype, key = sampling.sampler, box.a.dtype, as_threefry_key(key)
    total = group_size(sampler, sampling.num_samples, sampling.num_replicates)
    if sampler.independent:
        total = sampling.num_samples
    chunk_count, size = compute_chunk_layout(total, sampling.chunk_size)
    # Independent points beyond a sampler's 32-bit counter use further keys.
    set_size = min(total, MAX_DRAWS) if sampler.independent else total
    chunks_per_set = chunk_count if set_size == total else set_size // size
    last_size = total - (chunk_count - 1) * size

    def accumulate_moments(key: Array) -> _RunningMoments:
        def step(moments: _RunningMoments, index: Array) -> tuple[_RunningMoments, None]:
            set_key = jax.random.fold_in(key, index // chunks_per_set)
            start, shape = index % chunks_per_set * size, (box.a.size,)
            uniform = sampler(set_key, set_size, shape, start=start, count=size, dtype=dtype)
            return _add_chunk(moments, chunk_count, last_size, index, *evaluate(uniform)), None

        zero, zeros = np.zeros((), dtype), np.zeros(3, dtype)
        exponent = np.int32(0 if counts_hits else jnp.finfo(dtype).minexp)
        initial = exponent, zero, zeros, zeros, zero, zero + np.inf, zero - np.inf
        return scan_chunks(step, _RunningMoments(*map(jnp.asarray, initial)), chunk_count)[0]

    if sampler.independent:
        moments = accumulate_moments(key)
    else:
        moments = map_indices(
            lambda replicate: accumulate_moments(jax.random.fold_in(key, replicate)),
            sampling.num_replicates,
            max(1, sampling.chunk_size // size),
        )
    estimate = _compute_estimate(moments, box, total, sampler.independent, counts_hits)
    return estimate, moments.min_value.min(), moments.max_value.max()


@functools.partial(jax.jit, static_argnums=(1, 2))
def _add_chunk(
    moments: _RunningMoments,
    chunk_count: int,
    last_size: int,
    chunk_index: Array,
    raw_values: Array,
    hits: Array | None,
) -> _RunningMoments:
    dtype = moments.offset.dtype
    size = jnp.where(chunk_index == chunk_count - 1, last_size, len(raw_values))
    mask = jnp.arange(len(raw_values)) < size
    values = stop_gradient(raw_values).astype(dtype)
    min_value = jnp.minimum(moments.min_value, values.min())
    max_value = jnp.maximum(moments.max_value, values.max())
    moments = moments._replace(min_value=min_value, max_value=max_value)
    if hits is None:
        exponent = get_exponent(jnp.maximum(-min_value, max_value)).astype(moments.exponent.dtype)
        total = moments.surrogate + jnp.where(mask, raw_values, 0).sum().astype(dtype)
        moments = moments.rescale(jnp.maximum(moments.exponent, exponent))
        moments = moments._replace(surrogate=replace_gradient(jnp.zeros_like(total), total))
        values = values * make_power_of_two(-moments.exponent, dtype)
        head = values[:256]
        head_mean = jnp.clip(head.mean(), head.min(), head.max())  # Exact for a constant.
        offset = jnp.where(chunk_index == 0, zero_non_finite(head_mean), moments.offset)
        shifted = jnp.where(mask, values - offset, 0)
        powers = [(shifted**power).sum() for power in (1, 2, 3)]
    else:
        # Deviations of hits take two values, so one count gives all their powers.
        count = (mask & hits).astype(dtype).sum()
        offset = jnp.where(chunk_index == 0, count / size, moments.offset)
        powers = [count * (1 - offset) ** n + (size - count) * (-offset) ** n for n in (1, 2, 3)]
    increments = jnp.stack(powers) - moments.compensation
    sums = moments.sums + increments
    compensation = jnp.where(jnp.isfinite(sums), (sums - moments.sums) - increments, 0)
    return moments._replace(offset=offset, sums=sums, compensation=compensation)


@functools.partial(jax.jit, static_argnums=(2, 3, 4))
def _compute_estimate(
    moments: _RunningMoments, box: Box, total: int, independent: bool, counts_hits: bool
) -> Estimate:
    """Merges the replicates' `moments`, each of `total` points. Independent points have one."""
    exponent, count = moments.exponent, total * moments.exponent.size
    if not independent:
        moments = moments.rescale(exponent := exponent.max())
    first, second, third = (moments.sums / float(total)).T
    point_moments = jnp.maximum(second - first**2, 0), third - first * (3 * second - 2 * first**2)
    if independent:
        mean, group_count, group_moments = moments.offset + first, total, point_moments
    else:
        shift, deviations = center_values(moments.offset - moments.offset[0] + first)
        mean, group_count = moments.offset[0] + shift, len(first)
        group_moments = compute_central_moments(deviations)
        point_moments = point_moments[0].mean() + group_moments[0], point_moments[1].mean()

    volume = box.volume
    unit = volume._replace(exponent=volume.exponent + exponent)
    value = unit.multiply(mean) + volume.multiply(moments.surrogate.mean() / float(total))
    estimate = Estimate(value, num_evals=count, dof=group_count - 1)
    if group_count == 1:
        return estimate
    stderr, skew = compute_stderr_and_skew(*group_moments, group_count)
    margin = compute_margin(mean, stderr, *point_moments, count)
    margin += box.relative_spacing * jnp.sqrt(point_moments[0])
    if not counts_hits and count >= _MIN_COUNT_FOR_DOMINANCE:
        extrema = jnp.stack([moments.min_value.min(), moments.max_value.max()])
        max_deviation = jnp.abs(extrema * make_power_of_two(-exponent, extrema.dtype) - mean).max()
        fraction = min(0.9, max(_DOMINANT_FRACTION, _MAX_SQUARED_Z_SCORE / count))
        is_dominated = max_deviation**2 > fraction * float(count) * point_moments[0]
        # If all values are 0, every point may have missed a peak.
        margin = jnp.where(is_dominated | (extrema == 0).all(), jnp.inf, margin)
    stderr, margin = (jnp.abs(stop_gradient(unit.multiply(x))) for x in (stderr, margin))
    margin = jnp.nan_to_num(margin, posinf=jnp.inf)  # An empty box has no error.
    return dataclasses.replace(estimate, stderr=stderr, skew=skew, margin=margin)
