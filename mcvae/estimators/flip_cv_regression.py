"""flip_cv's state: running regressions of the error in its approximation of each flip's delta.

A table has a cell for each (variable, drawn class, new class). A cell regresses that error, y, on
the approximation's linear term, x. It stores exponentially decayed sums of 1, x, y, x^2, xy, y^2.
"""

import math
from collections.abc import Hashable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from mcvae._core.numerics import zero_non_finite
from mcvae.distributions.base import PartSpec

_MAX_PAIRED_CLASSES = 32
_FLIPS_PER_CELL = 30  # The decay is set so that an average cell holds about this many flips.
_MAX_DECAY_STEPS = 1000  # The maximum time constant of the decay, since f changes in training.
# The weight, in flips, of the table-wide prior on a cell's offset, slope and error.
_PRIOR_FLIPS = (0.1, 5.0, 0.1)
_MIN_SCALE = 0.02  # A floor on a cell's relative error, so any flip can be selected.


class Fit(NamedTuple):
    """For each cell: y is about offset + slope x, with an error in proportion to `scale`."""

    offset: Array
    slope: Array
    scale: Array


def init_tables(part: PartSpec) -> tuple[Array, ...]:
    """Returns zeroed tables for `part`. With many classes, drawn and new class get one each."""
    class_count = part.num_classes
    shapes = [(2, 1)] if part.kind == "bernoulli" else [(class_count, class_count)]
    if class_count > _MAX_PAIRED_CLASSES:
        shapes = [(class_count, 1), (1, class_count)]
    return tuple(jnp.zeros((part.num_variables, *shape, 6), part.dtype) for shape in shapes)


def fit_table(table: Array) -> Fit:
    """Solves least squares in each cell of `table`, with shrinkage towards the table-wide fit."""
    count, x, y, xx, xy, yy = jnp.moveaxis(table, -1, 0)
    offset_prior, slope_prior, scale_prior = _PRIOR_FLIPS

    def shrink(sums: Array, prior_flips: float) -> Array:
        prior_mean = zero_non_finite(sums.sum() / count.sum())
        return (sums + prior_flips * prior_mean) / (count + prior_flips)

    mean_x, mean_y = zero_non_finite(x / count), zero_non_finite(y / count)
    variance = shrink(jnp.maximum(xx - x * mean_x, 0), slope_prior)
    slope = jnp.clip(zero_non_finite(shrink(xy - x * mean_y, slope_prior) / variance), -1, 1)
    residuals = y - slope * x
    offset = shrink(residuals, offset_prior)
    squares = yy - slope * (2 * xy - slope * xx) - offset * (2 * residuals - offset * count)
    squares = jnp.maximum(squares, 0)
    error_ratio = zero_non_finite(shrink(squares, scale_prior) / (squares.sum() / count.sum()))
    return Fit(offset, slope, jnp.sqrt(error_ratio + _MIN_SCALE**2))


def update_table(
    table: Array, cells: tuple[Array, ...], x: Array, y: Array, axis_name: Hashable | None
) -> Array:
    """Decays `table`, and adds the flips at `cells`, except where `x` or `y` is not finite."""
    terms = jnp.stack([jnp.ones_like(x), x, y, x * x, x * y, y * y], -1).astype(table.dtype)
    terms = jnp.where(jnp.isfinite(terms).all(-1, keepdims=True), terms, 0)
    cells = tuple(index % size for index, size in zip(cells, table.shape, strict=False))
    zeros, flip_count = jnp.zeros_like(table), x.size
    sharding = jax.typeof(zeros).sharding
    sums = zeros.at[cells].add(terms, mode="promise_in_bounds", out_sharding=sharding)
    if axis_name is not None:
        sums, flip_count = jax.lax.psum(sums, axis_name), flip_count * jax.lax.axis_size(axis_name)
    rate = max(flip_count / (_FLIPS_PER_CELL * math.prod(table.shape[:-1])), 1 / _MAX_DECAY_STEPS)
    return zero_non_finite(math.exp(-rate) * table + sums)
