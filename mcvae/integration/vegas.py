"""VEGAS (Lepage, 1978): a density on the unit cube that is a product of one histogram per axis.

Each axis is divided into bins of equal probability, which narrow where the weighted points are.
Points are shaped (dimensions, count), because XLA on CPU vectorizes only the last axis.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

_BIN_COUNT = 64
_AXIS_UNIFORM_FRACTION = 0.1  # Keeps the bins of each axis from becoming empty or very wide.
_BANDWIDTH = 0.35


class Grid(NamedTuple):
    """The edges of the bins, from 0 to 1: (dimensions, bins + 1)."""

    edges: Array

    @classmethod
    def create_uniform(cls, dimensions: int, dtype: Any) -> "Grid":
        """Returns the grid whose density is 1 everywhere."""
        return cls(jnp.tile(jnp.linspace(0, 1, _BIN_COUNT + 1, dtype=dtype), (dimensions, 1)))

    def transform_points(self, uniform: Array) -> tuple[Array, Array]:
        """Maps uniform points to points with this density. Also returns their bins."""
        scaled = uniform * _BIN_COUNT
        floor = jnp.floor(scaled)
        bins = floor.astype(jnp.int32) + self._get_first_bins()
        starts, widths = (_gather(x, bins) for x in (self.edges[:, :-1], jnp.diff(self.edges)))
        return starts + widths * (scaled - floor), bins

    def compute_density(self, bins: Array) -> Array:
        """Returns the density at each point, given the bins of its coordinates."""
        return 1 / _gather(jnp.diff(self.edges) * _BIN_COUNT, bins).prod(0)

    def compute_min_density(self) -> Array:
        """Returns the minimum of the density over the cube."""
        return 1 / (jnp.diff(self.edges).max(1) * _BIN_COUNT).prod()

    def fit_points(self, bins: Array, weights: Array, effective_count: Array) -> "Grid":
        """Returns the grid whose bins hold equal sums of `weights`, after smoothing.

        The smoothing bandwidth decreases with `effective_count`, the effective sample size.
        """
        edges = self.edges
        histogram = jnp.zeros(len(edges) * _BIN_COUNT, edges.dtype).at[bins]
        masses = histogram.add(weights[None], mode="promise_in_bounds").reshape(-1, _BIN_COUNT)
        midpoints = ((np.arange(_BIN_COUNT) + 0.5) / _BIN_COUNT).astype(edges.dtype)
        bandwidth = _BANDWIDTH * jnp.maximum(effective_count, 1) ** (-1 / 3)
        kernel = jnp.exp(-jnp.square(midpoints - midpoints[:, None]) / (2 * bandwidth**2))
        masses = jnp.matmul(masses, kernel / kernel.sum(0, keepdims=True), precision="highest")
        masses = jnp.where(effective_count > 0, masses / masses.sum(1)[:, None], 1 / _BIN_COUNT)
        masses = (1 - _AXIS_UNIFORM_FRACTION) * masses + _AXIS_UNIFORM_FRACTION * jnp.diff(edges)
        cumulative = jnp.pad(jnp.cumsum(masses, 1), ((0, 0), (1, 0)))
        quantiles = np.linspace(0, 1, _BIN_COUNT + 1, dtype=edges.dtype)
        edges = jax.vmap(jnp.interp, (None, 0, 0))(quantiles, cumulative, edges)
        return Grid(edges.at[:, 0].set(0).at[:, -1].set(1))

    def _get_first_bins(self) -> np.ndarray:
        """Returns the index of each axis's first bin. Bins are numbered through all axes."""
        return _BIN_COUNT * np.arange(len(self.edges), dtype=np.int32)[:, None]

    def find_bins(self, points: Array) -> Array:
        """Returns the bin of each coordinate. On CPU this is faster than a binary search."""

        def count_edges(bins: Array, edges: Array) -> tuple[Array, None]:
            return sum((edge[:, None] <= points for edge in edges), bins), None

        first_bins = jnp.broadcast_to(self._get_first_bins(), points.shape)
        inner_edges = self.edges[:, 1:-1].T.reshape(3, -1, len(points))
        return jax.lax.scan(count_edges, first_bins, inner_edges)[0]


def _gather(table: Array, bins: Array) -> Array:
    return table.ravel().at[bins].get(mode="promise_in_bounds", wrap_negative_indices=False)
