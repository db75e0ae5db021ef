"""The diagonal of f's Hessian, as a caller supplies it."""

from typing import Protocol

import jax
import jax.numpy as jnp
from jax.lax import stop_gradient

from mcvae._core.errors import UsageError
from mcvae._core.numerics import PyTree


class Curvature(Protocol):
    """The type of the `curvature` argument of `taylor` and `flip_cv`."""

    def __call__(self, z: PyTree, /) -> PyTree:
        """Returns the diagonal of f's Hessian at the draw `z`, shaped like `z`."""


def evaluate_curvature(curvature: Curvature, z: PyTree) -> PyTree:
    """Returns `curvature(z)` with no gradient. Raises `UsageError` unless it is shaped like `z`."""
    diagonal = curvature(stop_gradient(z))
    expected, actual = jax.tree.map(jnp.shape, z), jax.tree.map(jnp.shape, diagonal)
    if actual != expected:
        raise UsageError(f"curvature must return shape {expected}, got {actual}")
    return stop_gradient(diagonal)
