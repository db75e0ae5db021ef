"""The `Sampler` interface."""

import dataclasses
import functools
import inspect
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from mcvae._core.errors import UsageError, UsageTypeError
from mcvae._core.numerics import (
    Shape,
    as_threefry_key,
    clip_to_open_interval,
    validate_positive_int,
)

MAX_DRAWS = 2**31
_USAGE = "Pass it as `sampler=`, or call it with `(key, num_samples, shape)`; see `Sampler`."

_PointFn = Callable[[Array, Array, int, Shape, DTypeLike], Array]


@dataclasses.dataclass(frozen=True)
class Sampler:
    """Generates point sets in the open unit cube.

    Attributes:
        points: Maps `(key, draws, total, shape, dtype)` to an array `(len(draws), *shape)`: the
            points at the consecutive indices `draws` of the set of `total` that `key` determines.
        independent: Whether the points of a set are independent of each other.
    """

    points: _PointFn
    independent: bool = False

    def __post_init__(self) -> None:
        docstring = f"{inspect.getdoc(self.points) or ''}\n\n{_USAGE}"  # For help(sampler).
        object.__setattr__(self, "__doc__", docstring)

    @property
    def name(self) -> str:
        """The sampler's key in `SAMPLERS`."""
        return self.points.__name__

    def __repr__(self) -> str:
        return f"<sampler {self.name}>"

    def __call__(
        self,
        key: Array,
        num_samples: int,
        shape: Shape,
        *,
        start: ArrayLike = 0,
        count: int | None = None,
        dtype: DTypeLike = float,
    ) -> Array:
        """Generates a set of points, or a contiguous slice of it.

        Args:
            key: The PRNG key that determines the set.
            num_samples: The number of points in the set.
            shape: The shape of one point. The last axis is the cube's dimension. Leading axes are
                examples, each randomized independently.
            start: The index of the first point to return.
            count: The number of points to return; `num_samples` by default. Indices past the end
                of the set repeat its last point.
            dtype: A floating-point dtype, which is promoted to at least float32.

        Returns:
            Numbers in (0, 1), shaped `(count, *shape)`.
        """
        total = validate_positive_int("num_samples", num_samples)
        if total > MAX_DRAWS:
            raise UsageError(f"num_samples must be at most 2**31, got {total}; use num_replicates")
        dtype = jax.dtypes.canonicalize_dtype(jnp.promote_types(jnp.dtype(dtype), jnp.float32))
        key = as_threefry_key(key)
        return _generate(self.points, key, start, count or total, total, tuple(shape), dtype)


@functools.partial(jax.jit, static_argnums=(0, 3, 4, 5, 6))
def _generate(
    fn: _PointFn, key: Array, start: Array, count: int, total: int, shape: Shape, dtype: DTypeLike
) -> Array:
    indices = jnp.asarray(start).astype(jnp.uint32) + jnp.arange(count, dtype=jnp.uint32)
    return clip_to_open_interval(fn(key, jnp.minimum(indices, total - 1), total, shape, dtype))


def group_size(sampler: Sampler, num_samples: int, num_replicates: int) -> int:
    """Returns the size of a replicate, and checks that the draws divide evenly into replicates.

    Args:
        sampler: Must be a `Sampler`.
        num_samples: The total number of draws.
        num_replicates: The number of independent groups.

    Returns:
        The number of draws in each replicate.
    """
    if not isinstance(sampler, Sampler):
        raise UsageTypeError(f"sampler must be one of mcvae.samplers, got {sampler!r}")
    total = validate_positive_int("num_samples", num_samples)
    size, remainder = divmod(total, validate_positive_int("num_replicates", num_replicates))
    if remainder:
        raise UsageError(f"num_replicates={num_replicates} must divide num_samples={num_samples}")
    return size
