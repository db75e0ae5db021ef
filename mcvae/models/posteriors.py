"""Heads that map an encoder's outputs to a posterior over continuous latents."""

import math
from typing import NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from mcvae._core.numerics import softplus
from mcvae.distributions import Distribution, Flow, Normal

_FLOW_LAYER_COUNT = 2
_INITIAL_GATE_LOGIT = 2.0  # Each layer starts close to the identity.


class Shear(NamedTuple):
    """y = loc + x + lower x. `lower` is strictly lower triangular, so the determinant is 1."""

    loc: Array
    lower: Array

    def forward(self, x: Array) -> tuple[Array, Array]:
        return self.loc + x + (self.lower * x[..., None, :]).sum(-1), jnp.zeros(x.shape[:-1])

    def inverse(self, y: Array) -> Array:
        lower = jnp.broadcast_to(self.lower, (*y.shape, y.shape[-1]))
        solve = jax.scipy.linalg.solve_triangular
        return solve(lower, (y - self.loc)[..., None], lower=True, unit_diagonal=True)[..., 0]


class InverseAutoregressive(NamedTuple):
    """y = gate x + (1 - gate) target, as in Kingma and others (2016).

    A variable's gate and target come from the variables before it, through one hidden layer.

    Attributes:
        context: Each example's input to the hidden units.
        hidden: Weights from the variables to those units.
        output: Weights from those units to the targets and the gates' logits.
        bias: The biases of the targets and logits.
        order: Each variable's index in the autoregressive order.
    """

    context: Array
    hidden: Array
    output: Array
    bias: Array
    order: Array

    def forward(self, x: Array) -> tuple[Array, Array]:
        target, logit = self._compute_gates(x)
        return target + jax.nn.sigmoid(logit) * (x - target), -softplus(-logit).sum(-1)

    def inverse(self, y: Array) -> Array:
        def invert_variable(x: Array, index: Array) -> tuple[Array, None]:
            target, logit = self._compute_gates(x)
            inverted = target + (y - target) / jax.nn.sigmoid(logit)
            return jnp.where(self.order == index, inverted, x), None

        return jax.lax.scan(invert_variable, jnp.zeros_like(y), jnp.arange(y.shape[-1]))[0]

    def _compute_gates(self, x: Array) -> list[Array]:
        # A hidden unit of degree d depends on the first d variables, and is an input to the others.
        degrees = jnp.arange(self.hidden.shape[1]) % len(self.order)
        mask = self.order[:, None] < degrees[None]
        units = nn.elu(self.context + x @ (self.hidden * mask))
        return jnp.split(units @ (self.output * jnp.tile(~mask.T, 2)) + self.bias, 2, -1)


class DiagonalHead(nn.Module):
    """Independent Gaussians. Every head maps `num_inputs` values per example to a posterior."""

    latent_size: int

    @property
    def num_inputs(self) -> int:
        return 2 * self.latent_size

    def __call__(self, outputs: Array) -> Distribution:
        return self._make_normal(outputs)

    @nn.nowrap
    def _make_normal(self, outputs: Array) -> Normal:
        loc, raw_scale = jnp.split(outputs[:, : 2 * self.latent_size], 2, -1)
        return Normal(loc, softplus(raw_scale) + 1e-6)


class FullCovarianceHead(DiagonalHead):
    """A Gaussian with any covariance, as a shear of a diagonal one."""

    @property
    def num_inputs(self) -> int:
        return self.latent_size * (2 + self.latent_size)

    def __call__(self, outputs: Array) -> Distribution:
        size, q = self.latent_size, self._make_normal(outputs)
        lower = jnp.tril(outputs[:, 2 * size :].reshape(-1, size, size), -1) / math.sqrt(size)
        return Flow(Normal(jnp.zeros_like(q.loc), q.scale), Shear(q.loc, lower))


class FlowHead(DiagonalHead):
    """An inverse autoregressive flow on a diagonal Gaussian. Its layers alternate their order."""

    @property
    def width(self) -> int:
        return max(32, 8 * self.latent_size)

    @property
    def num_inputs(self) -> int:
        return 2 * self.latent_size + self.width

    @nn.compact
    def __call__(self, outputs: Array) -> Distribution:
        size, initializers = self.latent_size, nn.initializers
        bias_init = initializers.constant(np.repeat([0, _INITIAL_GATE_LOGIT], size))
        layers = [
            InverseAutoregressive(
                outputs[:, 2 * size :],
                self.param(f"hidden_{index}", initializers.lecun_normal(), (size, self.width)),
                self.param(f"output_{index}", initializers.normal(0.01), (self.width, 2 * size)),
                self.param(f"bias_{index}", bias_init, (2 * size,)),
                jnp.arange(size)[:: (-1) ** index],
            )
            for index in range(_FLOW_LAYER_COUNT)
        ]
        return Flow(self._make_normal(outputs), *layers)


POSTERIORS = {"diagonal": DiagonalHead, "full": FullCovarianceHead, "flow": FlowHead}
