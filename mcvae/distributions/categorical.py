"""Independent one-hot latents."""

import jax
import jax.numpy as jnp
from jax import Array
from jax.lax import stop_gradient
from jax.typing import ArrayLike

from mcvae._core.numerics import clip_to_open_interval
from mcvae.distributions.discrete import MAX_LOGIT, Discrete
from mcvae.samplers import iid


class Categorical(Discrete):
    """One-hot variables. The last two axes are (variables, classes); a -inf logit masks a class.

    >>> print(Categorical(jnp.array([[-jnp.inf, 0.0, -jnp.inf]])).sample(jax.random.key(0)))
    [[0. 1. 0.]]
    """

    kind = "categorical"
    event_ndim = 2

    def __init__(self, logits: ArrayLike) -> None:
        self.logits = self._validate_parameter(logits, "variables, classes")

    @property
    def mean(self) -> Array:
        return jax.nn.softmax(self._clipped_logits)

    @property
    def log_probs(self) -> Array:
        """The log probability of each class, which is -inf for a masked class."""
        return jax.nn.log_softmax(self._clipped_logits)

    @property
    def is_valid(self) -> Array:
        return super().is_valid & (self.logits > -jnp.inf).any(-1).all(-1)

    @property
    def _clipped_logits(self) -> Array:
        return jnp.where(self.logits > MAX_LOGIT, MAX_LOGIT, self.logits)

    @property
    def num_classes(self) -> int:
        return self.logits.shape[-1]

    def quantile(self, uniform: Array) -> Array:
        probs = self.mean
        # Zeroed so that rounding error in the sum cannot select a masked class.
        cumulative = jnp.where(probs > 0, jnp.cumsum(probs, -1), 0)
        target = clip_to_open_interval(uniform)[..., None] * cumulative.max(-1, keepdims=True)
        return self.encode(jnp.argmax(cumulative >= target, -1))

    def log_density(self, z: ArrayLike) -> Array:
        z, q = self._align_ranks(z)
        # One reduction over both axes is faster than one reduction per variable.
        return _sum_selected(*(jax.lax.collapse(x, x.ndim - 2) for x in (z, q.log_probs)))

    def variable_log_probs(self, z: Array) -> Array:
        return _sum_selected(z, self.log_probs)

    def encode(self, classes: Array) -> Array:
        return jax.nn.one_hot(classes, self.num_classes, dtype=self.logits.dtype)

    def get_alternatives(self, z: Array) -> Array:
        shift_classes = jax.vmap(lambda k: self.encode((jnp.argmax(z, -1) + k) % self.num_classes))
        return shift_classes(jnp.arange(1, self.num_classes))

    def multiply_covariance_under(self, probs: Array, vector: Array) -> Array:
        return probs * (vector - (probs * vector).sum(-1, keepdims=True))

    def sample_perturbed_logits(self, key: Array, z: Array) -> Array:
        exponential = -jnp.log(iid(key, 1, z.shape, dtype=z.dtype)[0])
        maximum = -jnp.log((z * exponential).sum(-1, keepdims=True))
        is_masked = jnp.isneginf(self.logits)
        log_probs = jnp.where(is_masked, 0, self.log_probs)
        truncated_gumbel = -jnp.logaddexp(jnp.log(exponential) - log_probs, -maximum)
        return jnp.where(is_masked, -jnp.inf, jnp.where(z > 0, maximum, truncated_gumbel))

    def sample_conditional_noise(self, key: Array, z: Array) -> Array:
        exponential = -jnp.log(iid(key, 1, z.shape, dtype=z.dtype)[0])
        minimum = (z * exponential).sum(-1, keepdims=True)
        return -jnp.log((1 - z) * exponential + self.probs * minimum)


@jax.jit
def _sum_selected(z: Array, log_probs: Array) -> Array:
    """Returns the sum of `z * log_probs` over the last axis, where 0 times -inf is 0."""
    is_masked = log_probs <= -MAX_LOGIT  # A logit of +inf masks all other classes.
    total = (z * jnp.where(is_masked, 0, log_probs)).sum(-1)
    return jnp.where((stop_gradient(z) * is_masked).sum(-1) > 0, -jnp.inf, total)
