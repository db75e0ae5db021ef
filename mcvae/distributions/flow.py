"""A normalizing flow with a Gaussian base."""

from typing import Protocol

import jax.numpy as jnp
from jax import Array
from jax.lax import stop_gradient

from mcvae._core.errors import UsageTypeError
from mcvae.distributions.base import Leaf, PartSpec
from mcvae.distributions.normal import Normal


class FlowLayer(Protocol):
    """An invertible map of each example's latent vector. It must be a pytree of its parameters."""

    def forward(self, x: Array) -> tuple[Array, Array]:
        """Returns (y, log |det dy/dx|) for `x`. The second has one number per example."""

    def inverse(self, y: Array) -> Array:
        """Returns the x that `forward` maps to `y`."""


class Flow(Leaf):
    """A diagonal Gaussian, transformed by invertible layers.

    Sampling computes log q in the forward pass. Only `log_prob` of a given z needs the inverses.

    Args:
        base: The Gaussian.
        *layers: The `FlowLayer` objects, in the order of application.
    """

    reparameterizable = True
    array_fields = ("base", "layers")

    def __init__(self, base: Normal, *layers: FlowLayer) -> None:
        if not isinstance(base, Normal):
            raise UsageTypeError(f"`base` must be an mcvae.Normal, got {type(base).__name__}")
        self.base, self.layers = base, layers

    def get_layout(self) -> tuple[PartSpec, ...]:
        return (self.base.get_layout()[0]._replace(kind="reparameterized"),)

    @property
    def center(self) -> Array:
        """The image of the base's mean."""
        return self._apply_layers(self.base.loc)[0]

    @property
    def is_valid(self) -> Array:
        return self.base.is_valid

    def log_density(self, z: Array) -> Array:
        x = jnp.broadcast_to(z, jnp.broadcast_shapes(jnp.shape(z), self.base.loc.shape))
        for layer in reversed(self.layers):
            x = layer.inverse(x)
        return self.base.log_density(x) - self._apply_layers(x)[1]

    def map_noise(self, key: Array, uniform: Array, reparameterize: bool) -> tuple[Array, Array]:
        x, log_prob = self.base.map_noise(key, uniform, True)
        z, log_det = self._apply_layers(x)
        if reparameterize:
            return z, log_prob - log_det
        return stop_gradient(z), self.log_density(stop_gradient(z))

    def make_placeholder(self) -> Array:
        return self.base.make_placeholder()

    def _apply_layers(self, x: Array) -> tuple[Array, Array]:
        total_log_det = jnp.zeros(x.shape[:-1], x.dtype)
        for layer in self.layers:
            x, log_det = layer.forward(x)
            total_log_det += jnp.broadcast_to(log_det, total_log_det.shape)
        return x, total_log_det
