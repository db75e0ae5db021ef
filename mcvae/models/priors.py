"""Priors over the top layer of latents.

A prior is a Linen module. It takes `like`, a posterior whose shapes it must match, and returns the
distribution of one example's latents. If it has a parameter `encode`, it also receives the encoder,
as a function from inputs to a `Normal`.
"""

from collections.abc import Callable

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from mcvae._core.errors import UsageError
from mcvae._core.numerics import softplus
from mcvae.distributions import (
    CONTINUOUS,
    Discrete,
    Distribution,
    Joint,
    Leaf,
    Normal,
    NormalMixture,
)


class StandardPrior(nn.Module):
    """A standard normal for continuous latents, and learned logits for discrete ones."""

    @nn.compact
    def __call__(self, like: Distribution) -> Distribution:
        if isinstance(like, Joint):
            return Joint({name: StandardPrior(name=name)(q) for name, q in like.parts.items()})
        if isinstance(like, Discrete):
            return like.replace_logits(
                self.param("logits", nn.initializers.zeros, like.event_shape)
            )
        return Normal(jnp.zeros(_get_latent_size("the standard prior", like)), 1.0)


class MixturePrior(nn.Module):
    """A mixture of diagonal Gaussians, with learned weights, means and scales."""

    num_components: int

    @nn.compact
    def __call__(self, like: Distribution) -> Distribution:
        shape = self.num_components, _get_latent_size("a mixture prior", like)
        loc = self.param("loc", nn.initializers.normal(0.5), shape)
        raw_scale = self.param("raw_scale", nn.initializers.constant(0.5), shape)
        logits = self.param("logits", nn.initializers.zeros, shape[:1])
        return NormalMixture(logits, Normal(loc, softplus(raw_scale) + 1e-6))


class VampPrior(nn.Module):
    """The mean of the posteriors of learned pseudo-inputs (Tomczak and Welling, 2018).

    Attributes:
        num_components: The number of pseudo-inputs.
        data_mean: The encoder's mean input, near which they are initialized.
    """

    num_components: int
    data_mean: ArrayLike

    @nn.compact
    def __call__(self, like: Distribution, encode: Callable[[Array], Normal]) -> Distribution:
        _get_latent_size("VampPrior", like)
        shape = self.num_components, *jnp.shape(self.data_mean)
        offsets = self.param("pseudo_inputs", nn.initializers.normal(0.1), shape)
        inputs = jnp.broadcast_to(self.data_mean, shape) + offsets
        return NormalMixture(jnp.zeros(self.num_components), encode(inputs))


PRIORS = {"standard": StandardPrior, "mixture": MixturePrior, "vamp": VampPrior}


def _get_latent_size(prior_name: str, like: Distribution) -> int:
    spec = like.get_draw_spec() if isinstance(like, Leaf) else None
    if not (
        isinstance(spec, jax.ShapeDtypeStruct)
        and spec.ndim == 2
        and like.get_layout()[0].kind in CONTINUOUS
    ):
        raise UsageError(
            f"{prior_name} does not support a {type(like).__name__} posterior, which is not one "
            "vector of continuous latents; choose another `prior`"
        )
    return spec.shape[1]
