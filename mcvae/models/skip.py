"""Dense networks with a linear skip connection, for tables, whose structure is often linear."""

from typing import Any

import flax.linen as nn
from jax import Array

from mcvae.models.dense import MLP, MLPDecoder, MLPEncoder, flatten_batch


class SkipMLP(MLP):
    """An `MLP` plus a linear map from its inputs to its outputs."""

    @nn.compact
    def __call__(self, x: Any) -> Array:
        initializer = nn.initializers.variance_scaling(0.1, "fan_in", "normal")
        skip = nn.Dense(self.outputs, use_bias=False, kernel_init=initializer, name="skip")
        return super().__call__(x) + skip(flatten_batch(x))


class SkipEncoder(MLPEncoder):
    """An `MLPEncoder` on a `SkipMLP`."""

    network = SkipMLP


class SkipDecoder(MLPDecoder):
    """An `MLPDecoder` on a `SkipMLP`."""

    network = SkipMLP
