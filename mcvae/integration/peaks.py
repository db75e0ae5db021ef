"""Finds the separate peaks of an integrand on the unit cube, and fits a density to each.

Points are shaped (dimensions, count), because XLA on CPU vectorizes only the last axis.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

MAX_PEAKS = 8

_MAX_POOL_SIZE = 1024  # The search compares all pairs of this many points.
_POOL_CHUNK_SIZE = 32
_MIN_POINTS_PER_PEAK = 4
# A peak beyond MAX_PEAKS is ignored if a higher point is among about this many nearest ones.
_OVERFLOW_COUNT = 30

_INITIAL_SCALE = 0.5  # In units of the radius of a ball that holds one uniform point.
_MIN_SCALE = 1e-5
_WIDE_SCALE = 0.05
_SCALE_PER_DEVIATION = 1.2
_MERGE_DISTANCE = 2.5  # In scales.


class Peaks(NamedTuple):
    """One density per peak: a product of Student's t (2 degrees of freedom), truncated to the cube.

    On each axis it is proportional to (1 + z ** 2) ** -1.5, where z = (x - center) / scale.

    Attributes:
        centers: Shaped (dimensions, MAX_PEAKS).
        scales: Shaped (dimensions, MAX_PEAKS).
        active_mask: Which of the MAX_PEAKS columns are in use.
    """

    centers: Array
    scales: Array
    active_mask: Array

    @classmethod
    def create_empty(cls, dimensions: int, dtype: Any) -> "Peaks":
        """Returns peaks of which none is active."""
        midpoints = jnp.full((dimensions, MAX_PEAKS), 0.5, dtype)
        return cls(midpoints, midpoints, jnp.zeros(MAX_PEAKS, bool))

    def transform_points(self, uniform: Array, indices: Array) -> Array:
        """Maps each uniform point to a point with the density of its peak in `indices`."""
        centers, scales, lower, upper = (
            jnp.take(x, indices, 1, mode="clip")
            for x in (self.centers, self.scales, *self._compute_limits())
        )
        levels = lower + (upper - lower) * uniform
        return centers + scales * levels * jax.lax.rsqrt((1 - levels) * (1 + levels))

    def compute_density(self, points: Array, fractions: Array) -> Array:
        """Returns the sum over peaks of `fractions` times their density, at each point."""
        lower, upper = self._compute_limits()

        def multiply_axis(densities: Array, axis: tuple[Array, ...]) -> tuple[Array, None]:
            x, centers, inverse_scales, normalizers = axis
            z = (x[None] - centers[:, None]) * inverse_scales[:, None]
            return densities * (normalizers[:, None] * jax.lax.rsqrt(1 + z * z) ** 3), None

        axes = points, self.centers, 1 / self.scales, 1 / (self.scales * (upper - lower))
        initial = jnp.broadcast_to(fractions[:, None], (MAX_PEAKS, points.shape[1]))
        return jax.lax.scan(multiply_axis, initial, axes)[0].sum(0)

    def assign_points(self, points: Array) -> Array:
        """Returns a mask, (MAX_PEAKS, count), of the points nearest to each active center."""
        distances = _compute_squared_distances(self.centers, points)
        nearest = jnp.where(self.active_mask[:, None], distances, jnp.inf).argmin(0)
        return nearest[None] == jnp.arange(MAX_PEAKS)[:, None]

    def fit_points(self, points: Array, weights: Array, effective_counts: Array) -> "Peaks":
        """Moves each peak towards the mean and the mean absolute deviation of its points.

        Args:
            points: Shaped (dimensions, count).
            weights: Shaped (MAX_PEAKS, count). A row sums to 1, or is 0.
            effective_counts: The effective sample size of each row. The step increases with it.
        """
        step = (effective_counts / (effective_counts + 1))[None]
        means = (points[:, None] * weights[None]).sum(2)
        centers = self.centers + step * (means - self.centers)
        deviations = (jnp.abs(points[:, None] - centers[..., None]) * weights[None]).sum(2)
        scales = self.scales + step * (_SCALE_PER_DEVIATION * deviations - self.scales)
        return self._replace(centers=centers, scales=jnp.maximum(scales, _MIN_SCALE))

    def merge_duplicates(self) -> "Peaks":
        """Deactivates each peak whose center is within a few scales of an earlier one's."""
        scales = jnp.minimum(self.scales[:, None], self.scales[..., None])
        distances = jnp.square((self.centers[:, None] - self.centers[..., None]) / scales).sum(0)
        duplicates = jnp.triu((distances < _MERGE_DISTANCE**2) & self.active_mask[:, None], 1)
        return self._replace(active_mask=self.active_mask & ~duplicates.any(0))

    def has_wide_peak(self) -> Array:
        """Returns whether the geometric mean of an active peak's scales exceeds _WIDE_SCALE."""
        return (self.active_mask & (jnp.log(self.scales).mean(0) > math.log(_WIDE_SCALE))).any()

    def _compute_limits(self) -> tuple[Array, Array]:
        """Returns 2 F - 1 at x = 0 and x = 1, where F is the untruncated distribution function."""
        lower, upper = ((x - self.centers) / self.scales for x in (0, 1))
        return lower * jax.lax.rsqrt(1 + lower**2), upper * jax.lax.rsqrt(1 + upper**2)


def select_highest(points: Array, log_magnitudes: Array) -> tuple[Array, Array]:
    """Returns up to _MAX_POOL_SIZE of the highest points and their values, in decreasing order."""
    count = min(len(log_magnitudes), _MAX_POOL_SIZE)
    log_magnitudes, indices = jax.lax.top_k(log_magnitudes, count)
    return points[:, indices], log_magnitudes


def find_peaks(
    compute_log_magnitudes: Callable[[Array], Array],
    points: Array,
    log_magnitudes: Array,
    uniform_count: int,
    probe_count: int,
) -> tuple[Peaks, Array]:
    """Starts a peak at each point that a valley separates from the nearest higher point.

    This is the hill-valley test (Ursem, 1999) with three probes per segment. It depends only on the
    order of the values, so it detects a peak of which only the far tail was sampled.

    Args:
        compute_log_magnitudes: Returns log |f| at points.
        points: The highest of the uniform points, in decreasing order.
        log_magnitudes: log |f| at `points`.
        uniform_count: The number of uniform points that `points` were selected from.
        probe_count: The maximum number of evaluations of f. They test the most isolated points.

    Returns:
        The peaks, of which the first is always active, and whether there were over MAX_PEAKS.
    """
    dimensions, ranks = len(points), jnp.arange(len(log_magnitudes))
    ball_log_volume = dimensions / 2 * math.log(math.pi) - math.lgamma(dimensions / 2 + 1)

    def compute_radius(point_count: int) -> float:
        return math.exp((math.log(point_count / uniform_count) - ball_log_volume) / dimensions)

    def compute_distances_to_higher(rank: Array) -> Array:
        distances = _compute_squared_distances(points[:, rank, None], points)[0]
        return jnp.where(ranks < rank, distances, jnp.inf)

    separations = jax.lax.map(
        lambda rank: compute_distances_to_higher(rank).min(), ranks, batch_size=_POOL_CHUNK_SIZE
    )
    separations = jnp.where((log_magnitudes > -jnp.inf) | (ranks == 0), separations, 0)
    separations, indices = jax.lax.top_k(jnp.sqrt(separations), probe_count // 3)
    neighbor_indices = jax.vmap(compute_distances_to_higher)(indices).argmin(1)
    candidates, neighbors = points[:, indices], points[:, neighbor_indices]
    probes = jnp.hstack([candidates + t * (neighbors - candidates) for t in (0.25, 0.5, 0.75)])
    interior = compute_log_magnitudes(probes).reshape(3, -1)
    profiles = jnp.vstack([log_magnitudes[indices], interior, log_magnitudes[neighbor_indices]])
    # A valley is a probe below an earlier value on its segment, and below a later one.
    envelopes = jnp.minimum(jax.lax.cummax(profiles), jax.lax.cummax(profiles, reverse=True))
    peak_mask = (profiles < envelopes).any(0) | (indices == 0)
    separations, indices = jax.lax.top_k(jnp.where(peak_mask, separations, 0), MAX_PEAKS + 1)
    centers = candidates[:, indices[:-1]]
    scales = jnp.full_like(centers, _INITIAL_SCALE * compute_radius(1))
    overflow = separations[-1] > compute_radius(_OVERFLOW_COUNT)
    return Peaks(centers, scales, separations[:-1] > 0), overflow


def is_undersampled(peaks: Peaks, points: Array, log_magnitudes: Array) -> Array:
    """Returns whether so few of `points` detected a peak that a similar one may be undetected."""
    point_counts = (peaks.assign_points(points) & (log_magnitudes > -jnp.inf)[None]).sum(1)
    return (peaks.active_mask & (point_counts < _MIN_POINTS_PER_PEAK)).any()


def _compute_squared_distances(rows: Array, columns: Array) -> Array:
    """Returns the matrix of squared distances between two sets of points."""

    def add_axis(total: Array, axis: tuple[Array, Array]) -> tuple[Array, None]:
        return total + jnp.square(axis[0][:, None] - axis[1][None]), None

    zeros = jnp.zeros((rows.shape[1], columns.shape[1]), rows.dtype)
    return jax.lax.scan(add_axis, zeros, (rows, columns))[0]
