"""Independent Gaussian latents."""

import math

import jax
import jax.numpy as jnp
from jax import Array
from jax.lax import stop_gradient
from jax.typing import ArrayLike

from mcvae._core.numerics import as_float, clip_to_open_interval, keep_gradient_only
from mcvae.distributions.base import Family


class Normal(Family):
    """A Gaussian with a diagonal covariance. The last axis is one latent vector.

    Where `scale` is negative, both parameters and their gradients become NaN.

    >>> q = Normal(jnp.zeros((3, 2)), 1.0)
    >>> q.log_prob(q.sample(jax.random.key(0), 5)).shape
    (5, 3)
    """

    kind = "normal"
    reparameterizable = True
    array_fields = ("loc", "scale")

    def __init__(self, loc: ArrayLike, scale: ArrayLike) -> None:
        loc, scale = jnp.broadcast_arrays(as_float(loc), as_float(scale))
        factor = jnp.where(scale >= 0, 1, jnp.nan).astype(jnp.result_type(loc, scale))
        self.loc, self.scale = self._validate_parameter(loc * factor, "variables"), scale * factor

    @property
    def mean(self) -> Array:
        return self.loc

    def multiply_covariance(self, vector: Array) -> Array:
        return jnp.square(self.scale) * vector

    def log_density(self, z: ArrayLike) -> Array:
        z, q = self._align_ranks(z)
        return q._compute_log_density((z - q.loc) / q.scale)

    def quantile(self, uniform: Array) -> Array:
        return self.loc + self.scale * self._to_standard_normal(uniform)

    def map_noise(self, key: Array, uniform: Array, reparameterize: bool) -> tuple[Array, Array]:
        noise = self._to_standard_normal(uniform)
        z = self.loc + self.scale * noise
        if reparameterize:
            return z, self._compute_log_density(noise)
        # (z - loc) / scale at a fixed z, without a subtraction that cancels for a tiny scale.
        noise = (
            noise
            - (keep_gradient_only(self.loc) + keep_gradient_only(self.scale) * noise) / self.scale
        )
        return stop_gradient(z), self._compute_log_density(noise)

    def _to_standard_normal(self, uniform: Array) -> Array:
        noise = math.sqrt(2) * jax.lax.erf_inv(2 * clip_to_open_interval(uniform) - 1)
        return noise.astype(self.loc.dtype)

    def _compute_log_density(self, noise: Array) -> Array:
        return -(jnp.square(noise) / 2 + jnp.log(self.scale) + math.log(2 * math.pi) / 2).sum(-1)
