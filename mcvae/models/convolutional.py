"""A small convolutional encoder and decoder for images of any size."""

from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array

from mcvae._core.errors import UsageError
from mcvae._core.numerics import Shape, as_float
from mcvae.distributions import Distribution
from mcvae.models.dense import ACTIVATIONS, MLP, MLPEncoder
from mcvae.models.product import multiply_matrices


class ConvEncoder(nn.Module):
    """Convolutions of stride 2, then the dense layers `hidden`. Fields are as for `MLPEncoder`."""

    latent: str
    latent_size: int
    num_classes: int
    hidden: Shape
    activation: str
    data_mean: Any
    dtype: Any
    channels: Shape = (16, 32)
    posterior: str = "diagonal"

    @nn.compact
    def __call__(self, x: Array, label: Array | None = None) -> Distribution:
        _validate_image_shape(x.shape[1:])
        x = x - jnp.broadcast_to(self.data_mean, x.shape)
        for width in self.channels:
            x = ACTIVATIONS[self.activation](_make_conv(width, 4, 2, self.dtype)(x))
        head_fields = self.latent, self.latent_size, self.num_classes, self.hidden, self.activation
        return MLPEncoder(*head_fields, 0.0, self.dtype, self.posterior, name="head")(x, label)


class ConvDecoder(nn.Module):
    """Dense layers, then convolutions that each double the size by sub-pixel shuffling."""

    data_shape: Shape
    hidden: Shape
    activation: str
    output_bias: Any
    dtype: Any
    channels: Shape = (32, 16)

    @nn.compact
    def __call__(self, z: Any, label: Array | None = None) -> Array:
        height, width, color_count = _validate_image_shape(self.data_shape)
        rows, columns = (-(-side // 2 ** len(self.channels)) for side in (height, width))
        size = rows * columns * self.channels[0]
        x = MLP(self.hidden, size, self.activation, self.dtype)((z, label))
        x = x.reshape(len(x), rows, columns, -1)
        for channels in (*self.channels[1:], color_count):
            x = _make_conv(4 * channels, 3, 1, self.dtype)(ACTIVATIONS[self.activation](x))
            x = x.reshape(len(x), rows, columns, 2, 2, channels).swapaxes(2, 3)
            rows, columns = 2 * rows, 2 * columns
            x = x.reshape(len(x), rows, columns, channels)
        bias = self.param("bias", nn.initializers.constant(self.output_bias), self.data_shape)
        return as_float(x[:, :height, :width]) + bias[None]


def _make_conv(channels: int, size: int, stride: int, dtype: Any) -> nn.Conv:
    """Returns a convolution computed as a product of patches, several times faster on CPU."""

    def convolve(x: Array, kernel: Array, *_: Any, **__: Any) -> Array:
        pads = jax.lax.padtype_to_pads(x.shape[1:3], (size, size), (stride, stride), "SAME")
        x = jnp.pad(x, ((0, 0), *pads, (0, 0)))
        rows, columns = (side - size + 1 for side in x.shape[1:3])
        slices = [
            jax.lax.slice(
                x, (0, i, j, 0), (len(x), i + rows, j + columns, x.shape[3]), (1, stride, stride, 1)
            )
            for i in range(size)
            for j in range(size)
        ]
        patches = jnp.concatenate(slices, -1)
        outputs = multiply_matrices(
            jax.lax.collapse(patches, 0, 3), jax.lax.collapse(kernel, 0, 3), dtype
        )
        return outputs.reshape(*patches.shape[:3], channels)

    return nn.Conv(channels, (size, size), stride, conv_general_dilated=convolve)


def _validate_image_shape(shape: Shape) -> Shape:
    if len(shape) != 3:
        raise UsageError(f"convolutions need images (height, width, channels), got shape {shape}")
    return shape
