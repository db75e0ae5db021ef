"""Independent binary latents."""

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from mcvae._core.numerics import clip_to_open_interval, softplus
from mcvae.distributions.discrete import MAX_LOGIT, Discrete
from mcvae.samplers import iid


class Bernoulli(Discrete):
    """Independent variables with values 0.0 and 1.0. The last axis is one latent vector.

    >>> print(Bernoulli(jnp.array([-100.0, 100.0])).sample(jax.random.key(0)))
    [0. 1.]
    """

    kind = "bernoulli"

    def __init__(self, logits: ArrayLike) -> None:
        self.logits = self._validate_parameter(logits, "variables")

    @property
    def mean(self) -> Array:
        return jax.nn.sigmoid(self.logits)

    @property
    def num_classes(self) -> int:
        return 2

    @property
    def finite_logits(self) -> Array:
        return jnp.clip(self.logits, -MAX_LOGIT, MAX_LOGIT)

    def quantile(self, uniform: Array) -> Array:
        return (clip_to_open_interval(uniform) < self.mean).astype(self.logits.dtype)

    def variable_log_probs(self, z: Array) -> Array:
        logits = self.finite_logits
        return z * logits - softplus(logits)

    def encode(self, classes: Array) -> Array:
        return classes.astype(self.logits.dtype)

    def get_alternatives(self, z: Array) -> Array:
        return 1 - z[None]

    def multiply_covariance_under(self, probs: Array, vector: Array) -> Array:
        return probs * (1 - probs) * vector

    def sample_perturbed_logits(self, key: Array, z: Array) -> Array:
        sign = 2 * z - 1
        return sign * softplus(_sample_logistic(key, z) + softplus(sign * self.finite_logits))

    def sample_conditional_noise(self, key: Array, z: Array) -> Array:
        log_odds = (1 - 2 * z) * self.finite_logits  # Of the class that was not drawn.
        return (2 * z - 1) * jnp.logaddexp(log_odds, _sample_logistic(key, z) + softplus(log_odds))


def _sample_logistic(key: Array, z: Array) -> Array:
    uniform = iid(key, 1, z.shape, dtype=z.dtype)[0]
    return jnp.log(uniform) - jnp.log1p(-uniform)
