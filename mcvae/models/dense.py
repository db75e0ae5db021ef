"""Fully connected encoders and decoders. With no hidden layer they are linear."""

import functools
import math
from typing import Any, ClassVar

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array

from mcvae._core.errors import UsageError
from mcvae._core.numerics import Shape, as_float
from mcvae.distributions import Bernoulli, Categorical, Distribution
from mcvae.models.posteriors import POSTERIORS
from mcvae.models.product import multiply_matrices

ACTIVATIONS = {
    "relu": nn.relu,
    "leaky_relu": lambda x: nn.leaky_relu(x, 0.3),
    "tanh": nn.tanh,
    "silu": nn.silu,
    "gelu": nn.gelu,
    "cos": jnp.cos,
    "square": jnp.square,
}
LATENTS = ("gaussian", "bernoulli", "categorical")


def flatten_batch(x: Any) -> Array:
    """Concatenates the arrays of the pytree `x` into one row per example."""
    return jnp.concatenate([leaf.reshape(len(leaf), -1) for leaf in jax.tree.leaves(x)], -1)


class MLP(nn.Module):
    """Dense layers on flattened examples. `output_bias` is the initial bias of the last layer."""

    hidden: Shape
    outputs: int
    activation: str = "relu"
    dtype: Any = None
    output_bias: Any = 0.0

    @nn.compact
    def __call__(self, x: Any) -> Array:
        x = flatten_batch(x)
        dense = functools.partial(
            nn.Dense,
            kernel_init=nn.initializers.glorot_uniform(),
            dot_general=lambda x, kernel, *_, **__: multiply_matrices(x, kernel, self.dtype),
        )
        for index, width in enumerate(self.hidden):
            x = ACTIVATIONS[self.activation](dense(width, name=f"hidden_{index}")(x))
        bias = nn.initializers.constant(jnp.ravel(self.output_bias))
        return as_float(dense(self.outputs, bias_init=bias, name="output")(x))


class MLPEncoder(nn.Module):
    """Maps examples, and any one-hot labels, to a distribution over latents.

    Attributes:
        latent: One of `LATENTS`.
        latent_size: The number of latent variables.
        num_classes: The number of classes of each categorical variable.
        hidden: The widths of the hidden layers.
        activation: One of `ACTIVATIONS`.
        data_mean: Subtracted from each example.
        dtype: The dtype to which matrix products round their inputs, or None.
        posterior: For Gaussian latents, one of `POSTERIORS`.
    """

    network: ClassVar[type[MLP]] = MLP

    latent: str
    latent_size: int
    num_classes: int
    hidden: Shape
    activation: str
    data_mean: Any
    dtype: Any
    posterior: str = "diagonal"

    @nn.compact
    def __call__(self, x: Array, label: Array | None = None) -> Distribution:
        def apply_mlp(size: int) -> Array:
            mlp = self.network(self.hidden, size, self.activation, self.dtype, name="mlp")
            return mlp((flatten_batch(x) - jnp.ravel(self.data_mean)[None], label))

        if self.latent == "gaussian":
            head = POSTERIORS[self.posterior](self.latent_size, name="posterior")
            return head(apply_mlp(head.num_inputs))
        if self.posterior != "diagonal":
            raise UsageError(
                f"`posterior={self.posterior}` needs Gaussian latents, not {self.latent}"
            )
        if self.latent == "bernoulli":
            return Bernoulli(apply_mlp(self.latent_size))
        shape = self.latent_size, {"categorical": self.num_classes}[self.latent]
        return Categorical(apply_mlp(math.prod(shape)).reshape(len(x), *shape))


class MLPDecoder(nn.Module):
    """Maps draws, and any one-hot labels, to flat outputs.

    Attributes:
        data_shape: The shape of one example's outputs.
        hidden, activation, dtype: As for `MLPEncoder`.
        output_bias: The initial bias of the last layer.
    """

    network: ClassVar[type[MLP]] = MLP

    data_shape: Shape
    hidden: Shape
    activation: str
    output_bias: Any
    dtype: Any

    @nn.compact
    def __call__(self, z: Any, label: Array | None = None) -> Array:
        size = math.prod(self.data_shape)
        mlp = self.network(
            self.hidden, size, self.activation, self.dtype, self.output_bias, name="mlp"
        )
        return mlp((z, label))

    @nn.nowrap
    def layers(self, params: Any) -> list[tuple[Array, Array]]:
        """Returns the (weight, bias) of each layer in `params`, with the output layer last."""
        names = [*(f"hidden_{index}" for index in range(len(self.hidden))), "output"]
        return [(params["mlp"][name]["kernel"], params["mlp"][name]["bias"]) for name in names]
