"""The class structure and the private attributes of NumPyro and Distrax distributions."""

import functools
from collections.abc import Iterator
from typing import Any

import jax.numpy as jnp
from jax import Array

RESHAPES = ("Independent", "ExpandedDistribution")  # Wrappers that only change shapes.


def is_numpyro(dist: Any) -> bool:
    return hasattr(dist, "has_rsample")


def is_library_class(dist: Any, name: str) -> bool:
    """Returns whether `dist` inherits its sampler and density from the library class `name`."""
    for cls in type(dist).__mro__:
        if cls.__name__ == name:
            return cls.__module__.startswith(("numpyro.", "distrax."))
        if vars(cls).keys() & {"sample", "log_prob", "_sample_n"}:
            break
    return False


def iterate_components(dist: Any) -> Iterator[Any]:
    """Yields `dist` and, recursively, the distributions that it contains."""
    yield dist
    for value in vars(dist).values():
        for child in value if isinstance(value, list | tuple) else [value]:
            if hasattr(child, "batch_shape") and hasattr(child, "log_prob"):
                yield from iterate_components(child)


def strip_reshapes(dist: Any) -> Any:
    """Returns the distribution inside NumPyro's `to_event` and `expand`."""
    while type(dist).__name__ in RESHAPES and is_numpyro(dist):
        dist = dist.base_dist
    return dist


def split_mask(dist: Any) -> tuple[Any, Array | None]:
    """Returns NumPyro's `dist` without its masks, and their conjunction, or None if it has none."""
    base, masks = dist, []
    while type(base).__name__ in ("MaskedDistribution", "ExpandedDistribution"):
        if type(base).__name__ == "MaskedDistribution":
            masks.append(base._mask)  # NumPyro has no public accessor.
        base = base.base_dist
    if not masks:
        return dist, None
    return base.expand(dist.batch_shape), functools.reduce(jnp.logical_and, masks)
