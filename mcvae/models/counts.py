"""Likelihoods of counts. The decoder's outputs are the logs of their means."""

import math

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from mcvae._core.errors import UsageError
from mcvae.data import Dataset
from mcvae.models.likelihoods import Likelihood

_STIRLING_THRESHOLD = 8


class PoissonLikelihood(Likelihood):
    """Counts whose variance equals their mean. The encoder's input is log(1 + count)."""

    pixels = False

    def __call__(self, outputs: Array, x: Array) -> Array:
        return _log_poisson(x, outputs)

    def mean(self, outputs: Array) -> Array:
        return jnp.exp(outputs)

    def outputs_for(self, mean: np.ndarray) -> np.ndarray:
        return np.log(np.maximum(mean, 1e-3))

    def encoder_input(self, x: Array) -> Array:
        return jnp.log1p(x)

    def check_data(self, dataset: Dataset) -> None:
        for x in (dataset.train, dataset.test):
            if (invalid := (x < 0) | (np.floor(x) < x)).any():
                raise UsageError(
                    f"the data contains {x[invalid][0]:g}, but this likelihood needs counts: "
                    "non-negative integers"
                )

    def sample(self, key: Array, outputs: Array) -> Array:
        return jax.random.poisson(key, self.mean(outputs)).astype(outputs.dtype)


class NegativeBinomialLikelihood(PoissonLikelihood):
    """Counts with the variance mean + mean^2 / r, where each feature learns its own r."""

    def __call__(self, outputs: Array, x: Array) -> Array:
        # The pmf as a ratio of Poisson terms, in which no large logs cancel (Loader, 2000).
        log_r = self.log_concentration(x.shape[-1])[None]
        r = jnp.exp(log_r)
        log_total = jnp.log(r + x)
        shift = log_total - jnp.logaddexp(log_r, outputs)
        numerator = _log_poisson(r, log_r + shift) + _log_poisson(x, outputs + shift)
        return numerator - _log_poisson_at_mean(r + x) + (log_r - log_total)

    @nn.compact
    def log_concentration(self, features: int) -> Array:
        """Returns log r, a vector of length `features`."""
        return self.param("log_r", nn.initializers.ones, (features,))

    def sample(self, key: Array, outputs: Array) -> Array:
        gamma_key, key = jax.random.split(key)
        log_r = self.log_concentration(outputs.shape[-1])[None]
        log_gamma = jax.random.loggamma(gamma_key, jnp.exp(log_r), outputs.shape)
        return super().sample(key, outputs + log_gamma - log_r)


def _log_poisson(count: Array, log_rate: Array) -> Array:
    """Returns count log(rate) - rate - log(count!), accurately even for counts in the millions."""
    is_positive = count > 0
    safe_count = jnp.where(is_positive, count, 1)
    log_ratio = log_rate - jnp.log(safe_count)
    excess = jnp.expm1(log_ratio)
    log_pmf = safe_count * (log_ratio - excess) + _log_poisson_at_mean(safe_count)
    return jnp.where(is_positive, log_pmf, -1 - excess)


def _log_poisson_at_mean(count: Array) -> Array:
    """Returns n log n - n - log(n!) for n = `count`, by Stirling's series if n is large."""
    small, large = jnp.minimum(count, 2 * _STIRLING_THRESHOLD), jnp.maximum(count, 1)
    series = -jnp.log(2 * math.pi * large) / 2 - (1 - 1 / (30 * large**2)) / (12 * large)
    direct = small * jnp.log(small) - small - jax.lax.lgamma(small + 1)
    return jnp.where(count < _STIRLING_THRESHOLD, direct, series)
