"""Arithmetic on log importance weights, with particles on axis 0, in memory linear in them."""

import math

import jax
import jax.numpy as jnp
from jax import Array
from jax.lax import stop_gradient

from mcvae._core.numerics import zero_non_finite


def log_mean_exp(log_weights: Array) -> Array:
    """Returns the log of the mean weight. If all weights are 0 it is -inf, with a zero gradient."""
    shift = zero_non_finite(stop_gradient(log_weights).max(0))
    total = jnp.exp(log_weights - shift[None]).sum(0)
    is_zero = stop_gradient(total) == 0
    log_total = shift + jnp.log(total + is_zero)
    return log_total - jnp.where(is_zero, jnp.inf, math.log(len(log_weights)))


def normalize_weights(log_weights: Array) -> Array:
    """Returns weights v_k that sum to 1, or are 0 where all weights are, with no gradient."""
    return jnp.where(jnp.isneginf(log_weights), 0, jax.nn.softmax(stop_gradient(log_weights), 0))


def compute_vimco_signals(log_weights: Array) -> Array:
    """Returns the bound minus the bound with each weight set to the others' geometric mean."""
    shifted, shift = _subtract_max(log_weights)
    is_zero = jnp.isneginf(shifted)
    finite_logs = jnp.where(is_zero, 0, shifted)
    log_means = (finite_logs.sum(0, keepdims=True) - finite_logs) / (len(finite_logs) - 1)
    log_means = jnp.where(is_zero.sum(0, keepdims=True) > is_zero, -jnp.inf, log_means)
    return _subtract_baselines(shifted, shift, jnp.logaddexp(_logsumexp_others(shifted), log_means))


def compute_ovis_signals(log_weights: Array) -> Array:
    """Returns the bound minus the bound with each weight set to zero: -log(1 - v_k)."""
    shifted, shift = _subtract_max(log_weights)
    return _subtract_baselines(shifted, shift, _logsumexp_others(shifted))


def compute_sampled_ovis_signals(log_weights: Array, auxiliary: Array) -> Array:
    """Returns the bound minus the mean of (bound - v_k) with weight k set to each `auxiliary`."""
    shifted, shift = _subtract_max(log_weights)
    others = _logsumexp_others(shifted)[None]
    replacements = (stop_gradient(auxiliary) - shift)[:, None]
    totals = jnp.logaddexp(others, replacements)
    return _subtract_baselines(shifted, shift, (totals - jnp.exp(replacements - totals)).mean(0))


def _subtract_max(log_weights: Array) -> tuple[Array, Array]:
    log_weights = stop_gradient(log_weights)
    shift = log_weights.max(0, keepdims=True)
    return log_weights - shift, shift


def _logsumexp_others(shifted: Array) -> Array:
    """Returns, for each weight, the log of the sum of the other weights."""
    is_max = jax.nn.one_hot(shifted.argmax(0), len(shifted), dtype=bool, axis=0)
    weights = jnp.exp(shifted)
    # Subtracting the maximum from the total would cancel catastrophically, so it has its own sum.
    without_max = jax.nn.logsumexp(jnp.where(is_max, -jnp.inf, shifted), 0, keepdims=True)
    return jnp.where(is_max, without_max, jnp.log(weights.sum(0, keepdims=True) - weights))


def _subtract_baselines(shifted: Array, shift: Array, baselines: Array) -> Array:
    """Returns the bound minus each particle's baseline. `baselines` is relative to `shift`."""
    # Where the other weights are all zero the baseline is a constant, which keeps it unbiased.
    baselines = jnp.where(jnp.isfinite(baselines), baselines, -shift)
    is_zero = jnp.isneginf(shift)
    return jnp.where(is_zero, 0, jax.nn.logsumexp(shifted, 0, keepdims=True) - baselines)
