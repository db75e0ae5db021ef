"""The interface of Bernoulli and Categorical, so that one estimator can serve both."""

import abc
from typing import Self

import jax.numpy as jnp
from jax import Array
from jax.lax import stop_gradient
from jax.typing import ArrayLike

from mcvae.distributions.base import Family, PartSpec

MAX_LOGIT = 1e30  # Replaces infinity, whose product with 0 is NaN.


class Discrete(Family):
    """Independent variables with finitely many classes, parameterized by logits."""

    array_fields = ("logits",)
    logits: Array

    @property
    def probs(self) -> Array:
        return self.mean

    def get_layout(self) -> tuple[PartSpec, ...]:
        return (super().get_layout()[0]._replace(num_classes=self.num_classes),)

    def log_density(self, z: ArrayLike) -> Array:
        z, q = self._align_ranks(z)
        total = q.variable_log_probs(z).sum(-1)
        return total - jnp.where(stop_gradient(total) <= -MAX_LOGIT, jnp.inf, 0)

    def multiply_covariance(self, vector: Array) -> Array:
        return self.multiply_covariance_under(self.mean, vector)

    def replace_logits(self, logits: Array) -> Self:
        return type(self)(logits)  # type: ignore[call-arg]

    def relaxed(self, perturbed: Array, temperature: ArrayLike) -> Array:
        """Returns the relaxed draw for the logits `perturbed` at `temperature`."""
        # An infinite logit would make the derivative with respect to `temperature` NaN.
        return self.replace_logits(jnp.clip(perturbed, -1e6, 1e6) / temperature).probs

    def variable_sum(self, x: Array) -> Array:
        """Sums `x`, which is shaped like a draw, to one number per variable."""
        return x.sum(tuple(range(1 - self.event_ndim, 0)))

    @property
    @abc.abstractmethod
    def num_classes(self) -> int:
        """The number of values that each variable can take."""

    @abc.abstractmethod
    def variable_log_probs(self, z: Array) -> Array:
        """Returns the log probability of each variable of `z`: (..., variables). Linear in `z`."""

    @abc.abstractmethod
    def encode(self, classes: Array) -> Array:
        """Returns the draw for `classes`, which has one class index per variable."""

    @abc.abstractmethod
    def get_alternatives(self, z: Array) -> Array:
        """Returns the classes that `z` does not take, as num_classes - 1 draws on a new axis 0."""

    @abc.abstractmethod
    def multiply_covariance_under(self, probs: Array, vector: Array) -> Array:
        """Returns Cov[z] under `probs`, which equals d probs / d logits, times `vector`."""

    @abc.abstractmethod
    def sample_conditional_noise(self, key: Array, z: Array) -> Array:
        """Returns the noise of `sample_perturbed_logits(key, z)`, without the logits."""

    @abc.abstractmethod
    def sample_perturbed_logits(self, key: Array, z: Array) -> Array:
        """Returns logits plus reparameterized Gumbel or logistic noise, given the outcome `z`."""
