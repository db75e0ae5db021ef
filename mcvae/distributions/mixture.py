"""A mixture of Gaussians, for use as a prior."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from mcvae.distributions.custom import CustomDistribution
from mcvae.distributions.normal import Normal


class NormalMixture(CustomDistribution):
    """A mixture of diagonal Gaussians, shared by all examples."""

    logits: Array  # The mixture weights before the softmax: (components,).
    components: Normal  # With parameters of shape (components, variables).

    def draw(self, key: Array) -> Array:
        choice_key, noise_key = jax.random.split(key)
        index = jax.random.categorical(choice_key, self.logits)
        return Normal(self.components.loc[index], self.components.scale[index]).sample(noise_key)

    def log_density(self, z: Array) -> Array:
        loc, scale = self.components.loc, self.components.scale
        offsets = jax.nn.log_softmax(self.logits) - jnp.log(math.sqrt(2 * math.pi) * scale).sum(-1)
        distances = _compute_distances(z, loc, scale)
        return jax.nn.logsumexp(jnp.broadcast_to(offsets, distances.shape) - distances / 2, -1)


@jax.custom_jvp
def _compute_distances(z: Array, loc: Array, scale: Array) -> Array:
    """Returns the squared Mahalanobis distance from `z` to each component: (..., components)."""
    loc, inverse = (jax.lax.broadcast_to_rank(x, z.ndim + 1) for x in (loc, 1 / scale))
    return jnp.square((z[..., None, :] - loc) * inverse).sum(-1)


@_compute_distances.defjvp
def _compute_distances_jvp(primals: Any, tangents: Any) -> tuple[Array, Array]:
    """Uses matrix products instead of an array of shape (examples, components, variables)."""
    (z, loc, scale), (d_z, d_loc, d_scale) = primals, tangents
    dot = functools.partial(jnp.einsum, "...v,cv->...c", precision="highest")
    precision = scale**-2
    d_shift = dot(z * d_z, precision) - dot(d_z, loc * precision) - dot(z, d_loc * precision)
    d_shift += jnp.broadcast_to((loc * d_loc * precision).sum(-1), d_shift.shape)

    # Expanding this square too would cause catastrophic cancellation for a small scale. With the
    # example axes last, XLA reduces over them without materializing the array.
    def append_axes(x: Array) -> Array:
        return x.reshape(x.shape + (1,) * (z.ndim - 1))

    noise = (jnp.moveaxis(z, -1, 0)[None] - append_axes(loc)) * append_axes(1 / scale)
    d_width = jnp.moveaxis((jnp.square(noise) * append_axes(d_scale / scale)).sum(1), 0, -1)
    return _compute_distances(*primals), 2 * (d_shift - d_width)
