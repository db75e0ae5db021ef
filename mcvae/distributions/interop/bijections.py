"""A NumPyro or Distrax distribution as a base distribution followed by bijections.

The decomposition lets log q be computed in the forward pass. Inverting a saturated tanh or sigmoid
would give infinity, or a different point from the one that was drawn.
"""

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from mcvae._core.numerics import Shape
from mcvae.distributions.interop.introspection import RESHAPES, is_library_class, is_numpyro

_TRANSFORMED = ("TransformedDistribution", "Transformed")  # In NumPyro, and in Distrax.
_NUMPYRO_AFFINE = ("AffineTransform", "LowerCholeskyAffine", "IdentityTransform")


class Bijection(NamedTuple):
    """One layer of a flow. `forward(x)` returns y, and log |dy/dx| without the event axes."""

    forward: Callable[[Array], tuple[Array, Array]]
    inverse: Callable[[Array], Array]
    is_affine: bool


def decompose_transformed(dist: Any) -> tuple[Any, list[Bijection]]:
    """Returns the base distribution of `dist`, and its layers in the order of application."""
    name = next((name for name in _TRANSFORMED + RESHAPES if is_library_class(dist, name)), None)
    if name is None:
        return dist, []
    inner = dist.base_dist if is_numpyro(dist) else dist.distribution
    base, layers = decompose_transformed(inner)
    if name == "TransformedDistribution":
        return base, [*layers, *(x for part in dist.transforms for x in _flatten_transform(part))]
    if name == "Transformed":
        if (shape := _get_base_shape(dist, inner, base)) != base.batch_shape:
            base = ExpandedBase(base, shape)
        return base, [*layers, *_flatten_bijector(dist.bijector)]
    if name == "ExpandedDistribution" and layers:
        base = base.expand(_get_base_shape(dist, inner, base))
    return (base, layers) if layers else (dist, [])


def _get_base_shape(outer: Any, inner: Any, base: Any) -> Shape:
    """Returns the batch shape that `base` of `inner` needs for independent draws of `outer`."""
    return (*outer.batch_shape, *base.batch_shape[len(inner.batch_shape) :])


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class ExpandedBase:
    """Samples a Distrax base per bijector. Distrax repeats one draw, contrary to its density."""

    distribution: Any
    batch_shape: Shape = dataclasses.field(metadata={"static": True})

    @property
    def event_shape(self) -> Shape:
        return self.distribution.event_shape

    def log_prob(self, value: Array) -> Array:
        return self.distribution.log_prob(value)

    def sample(self, seed: Array, sample_shape: Sequence[int] = ()) -> Array:
        batch_shape, shape = self.distribution.batch_shape, (*sample_shape, *self.batch_shape)
        padded_shape = (1,) * (len(shape) - len(batch_shape)) + batch_shape
        axes = [axis for axis, size in enumerate(padded_shape) if size == 1]
        sizes = [shape[axis] for axis in axes]
        draws = self.distribution.sample(seed=seed, sample_shape=sizes)
        event_shape = draws.shape[len(sizes) + len(batch_shape) :]
        draws = draws.reshape(*sizes, *(size for size in padded_shape if size != 1), *event_shape)
        return jnp.moveaxis(draws, range(len(axes)), axes)


def _flatten_transform(transform: Any) -> Iterator[Bijection]:
    def forward(x: Array) -> tuple[Array, Array]:
        y, intermediates = transform.call_with_intermediates(x)
        log_det = transform.log_abs_det_jacobian(x, y, intermediates)
        return y, jnp.broadcast_to(log_det, y.shape[: y.ndim - transform.codomain.event_dim])

    name = type(transform).__name__
    if name in ("ComposeTransform", "IndependentTransform"):
        for part in transform.parts if name == "ComposeTransform" else [transform.base_transform]:
            yield from _flatten_transform(part)
    else:
        yield Bijection(forward, lambda y: transform.inv(y), name in _NUMPYRO_AFFINE)


def _flatten_bijector(bijector: Any) -> Iterator[Bijection]:
    def forward(x: Array) -> tuple[Array, Array]:
        y, log_det = bijector.forward_and_log_det(x)
        return y, jnp.broadcast_to(log_det, y.shape[: y.ndim - bijector.event_ndims_out])

    name = type(bijector).__name__
    if name in ("Chain", "Block"):
        for part in reversed(bijector.bijectors) if name == "Chain" else [bijector.bijector]:
            yield from _flatten_bijector(part)
    else:
        yield Bijection(forward, bijector.inverse, bijector.is_constant_jacobian)
