"""The importance density of `integrate(adaptive=True)`: a mixture on the unit cube.

Points are shaped (dimensions, count). Uniform inputs have one more row, the last, which selects the
component. Rescaling another coordinate to select it would misalign Sobol points with the bins.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from mcvae._core.numerics import clip_to_open_interval
from mcvae.integration.peaks import Peaks
from mcvae.integration.vegas import Grid

BatchIntegrand = Callable[[Array], Array]  # From rows of the unit cube to (points, f's entries).


class Draws(NamedTuple):
    """Points, the density that they were drawn from, and the grid bin of each coordinate."""

    points: Array
    densities: Array
    bins: Array


class Proposal(NamedTuple):
    """A mixture of a VEGAS grid, the uniform density, and one component per peak.

    Attributes:
        grid: The component for the part of f that the peaks do not fit.
        peaks: The active ones divide the remaining probability equally.
        grid_fraction: The probability of the grid.
        uniform_fraction: The probability of the uniform component.
        integrals: A preliminary estimate of the mean of each entry of f.
    """

    grid: Grid
    peaks: Peaks
    grid_fraction: Array
    uniform_fraction: Array
    integrals: Array

    def compute_weighted_values(self, f: BatchIntegrand, uniform: Array) -> Array:
        """Maps rows of `uniform` to the mixture. Returns values with the mean of `f`."""
        is_uniform = self.uniform_fraction == 1
        points, densities = jax.lax.switch(
            jnp.where(is_uniform, 0, jnp.where(self.grid_fraction == 1, 1, 2)),
            (
                lambda x: (x[:-1], jnp.ones_like(x[0])),
                lambda x: self.sample_grid(x)[:2],
                lambda x: self.sample_mixture(x)[:2],
            ),
            uniform.T,
        )
        # The control variate 1 / density - 1 has mean 0. With this coefficient it cancels the
        # uniform component's variance if the others are proportional to f (Owen and Zhou, 2000).
        odds = jnp.where(is_uniform, 0, self.uniform_fraction / (1 - self.uniform_fraction))
        inverses = 1 / densities[:, None]
        return f(points.T) * inverses + (odds * self.integrals)[None] * (inverses - 1)

    def sample_grid(self, uniform: Array) -> Draws:
        """Maps uniform points to the grid alone."""
        points, bins = self.grid.transform_points(uniform[:-1])
        return Draws(clip_to_open_interval(points), self.grid.compute_density(bins), bins)

    def sample_mixture(self, uniform: Array) -> Draws:
        """Maps uniform points to the mixture."""
        selector, active_mask = uniform[-1], self.peaks.active_mask
        points = self.sample_grid(uniform).points
        points = jnp.where(selector[None] < self.grid_fraction, points, uniform[:-1])

        def add_peaks() -> tuple[Array, Array]:
            start = self.grid_fraction + self.uniform_fraction
            fractions = (1 - start) * active_mask / active_mask.sum().astype(start.dtype)
            indices = jnp.full(len(selector), -1)
            for index, offset in enumerate(jnp.cumsum(fractions) - fractions):
                selected = active_mask[index] & (selector >= start + offset)
                indices = jnp.where(selected, index, indices)
            peak_points = clip_to_open_interval(self.peaks.transform_points(uniform[:-1], indices))
            mixed_points = jnp.where(indices[None] >= 0, peak_points, points)
            return mixed_points, self.peaks.compute_density(mixed_points, fractions)

        points, densities = jax.lax.cond(
            active_mask.any(), add_peaks, lambda: (points, jnp.zeros_like(selector))
        )
        bins = self.grid.find_bins(points)
        densities += self.grid_fraction * self.grid.compute_density(bins) + self.uniform_fraction
        return Draws(points, densities, bins)

    def bound_density(self, min_density: float) -> "Proposal":
        """Adds a uniform component of `min_density`, unless the grid already exceeds it."""
        is_bounded = self.grid_fraction * self.grid.compute_min_density() >= min_density
        return self.mix_uniform(jnp.where(is_bounded, 0, min_density))

    def mix_uniform(self, fraction: Array) -> "Proposal":
        """Moves `fraction` of the probability of every component to the uniform one."""
        fraction = fraction.astype(self.grid_fraction.dtype)
        return self._replace(
            grid_fraction=(1 - fraction) * self.grid_fraction,
            uniform_fraction=(1 - fraction) * self.uniform_fraction + fraction,
        )
