"""Evaluates f with each part of a draw replaced in turn, in a jaxpr of linear size."""

import itertools
from collections.abc import Callable, Mapping
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array
from jax.lax import stop_gradient

from mcvae._core.chunking import map_indices
from mcvae.distributions import Part
from mcvae.estimators.core.draws import Draw

VARIABLE_CHUNK_SIZE = 32
# Up to this many parts, each traces its own copy of f, which skips the work that precedes it.
MAX_UNROLLED_PARTS = 3


class Replacements(NamedTuple):
    """The values `create(0)` to `create(size - 1)` of one part."""

    size: int
    create: Callable[[Array], Array]


def evaluate_replacements(
    draw: Draw, replacements: Mapping[int, Replacements | Array]
) -> dict[int, Array]:
    """Evaluates f with one part of `draw` replaced, for many values of many parts.

    Later parts of a Chain are resampled given the new value, from the same noise.

    Args:
        draw: The draw.
        replacements: Maps the index of a part to its new values, or to a single new value.

    Returns:
        For each index, f with no gradient: shape `(size, *batch)`, or `batch` for a single value.
    """
    if len(replacements) <= MAX_UNROLLED_PARTS:
        return {index: _evaluate_part(draw, index, x) for index, x in replacements.items()}
    sizes = [x.size if isinstance(x, Replacements) else 1 for x in replacements.values()]
    starts = dict(zip(replacements, itertools.accumulate(sizes, initial=0), strict=False))

    def evaluate_replacement(flat_index: Array) -> Array:
        def edit(index: int, part: Part) -> Array:
            if index not in replacements:
                return part.z
            offset, values = flat_index - starts[index], replacements[index]
            if not isinstance(values, Replacements):
                return jnp.where(offset == 0, values, part.z)
            clipped_offset = jnp.clip(offset, 0, values.size - 1)
            return jnp.where(offset == clipped_offset, values.create(clipped_offset), part.z)

        return stop_gradient(draw.f(draw.edited(edit).z))

    results = map_indices(evaluate_replacement, sum(sizes), VARIABLE_CHUNK_SIZE)
    return {
        index: results[start : start + x.size] if isinstance(x, Replacements) else results[start]
        for (index, x), start in zip(replacements.items(), starts.values(), strict=True)
    }


def _evaluate_part(draw: Draw, index: int, values: Replacements | Array) -> Array:
    def evaluate_with(z: Array) -> Array:
        return stop_gradient(draw.f(draw.edited(lambda i, part: z if i == index else part.z).z))

    if not isinstance(values, Replacements):
        return evaluate_with(values)
    return map_indices(lambda i: evaluate_with(values.create(i)), values.size, VARIABLE_CHUNK_SIZE)
