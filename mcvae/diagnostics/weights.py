"""Checks whether importance weights are reliable."""

import math
from typing import Any, NamedTuple

import numpy as np
from jax.typing import ArrayLike

from mcvae._core.formatting import format_per_example, make_per_example_records

_MIN_PARTICLES = 25
_MIN_EFFECTIVE_SAMPLES = 10


class WeightCheck(NamedTuple):
    """The result of `check_weights`. Each field has one entry per example.

    Attributes:
        effective_samples: (sum w)^2 / sum w^2.
        largest_weight: The largest weight's fraction of the sum.
        pareto_k: The shape of the weights' upper tail; NaN below 25 particles. Above 0.5 their
            variance is infinite, and above 0.7 their mean converges too slowly to be of use.
        reliable: Whether the tail is light enough for this many particles, and at least 10 of
            them are effective.
    """

    effective_samples: np.ndarray
    largest_weight: np.ndarray
    pareto_k: np.ndarray
    reliable: np.ndarray

    def __repr__(self) -> str:
        return format_per_example("WeightCheck", self._asdict())

    def records(self) -> list[dict[str, Any]]:
        """Returns the result in a form that `pandas.DataFrame` accepts.

        Returns:
            One dict of Python scalars per example, with each field and the index "example".
            Several axes of examples are flattened in row-major order.
        """
        return make_per_example_records(self._asdict())


def check_weights(log_weights: ArrayLike, axis: int = 0) -> WeightCheck:
    """Checks whether a few large importance weights dominate the others.

    The tail fit and its limit follow Vehtari et al., "Pareto Smoothed Importance Sampling", 2024.

    Args:
        log_weights: Log importance weights, which need not be normalized.
        axis: The axis of the particles. For `Estimate.log_weights` it is 1.

    Returns:
        A `WeightCheck`, whose fields have the shape of the other axes.

    >>> print(check_weights(np.zeros(100)).effective_samples)
    100.0
    """
    log_weights = np.moveaxis(np.asarray(log_weights, np.float64), axis, -1)
    weights = np.exp(log_weights - log_weights.max(-1, keepdims=True))
    total, count = weights.sum(-1), weights.shape[-1]
    effective = total**2 / np.square(weights).sum(-1)
    if count < _MIN_PARTICLES:
        k = np.full(total.shape, np.nan)
        return WeightCheck(effective, 1 / total, k, np.zeros(total.shape, bool))
    k = _fit_tail_shape(weights)
    is_light = k < min(0.7, 1 - 1 / math.log10(count))
    return WeightCheck(effective, 1 / total, k, is_light & (effective >= _MIN_EFFECTIVE_SAMPLES))


def _fit_tail_shape(weights: np.ndarray) -> np.ndarray:
    """Fits a generalized Pareto law to the largest `weights` (Zhang and Stephens, 2009)."""
    count = weights.shape[-1]
    tail_size = int(min(count / 5, 3 * math.sqrt(count)))
    top = np.sort(weights, -1)[..., -tail_size - 1 :]
    excess = top[..., 1:] - top[..., :1]
    is_bounded = excess[..., -1] == 0
    excess = excess / np.where(is_bounded, 1, excess[..., -1])[..., None]
    upper_excess = np.where(excess > 0, excess, 1)[..., int(tail_size / 4 + 0.5) - 1 :]
    quartile = np.maximum(upper_excess.min(-1, keepdims=True), 1e-300)
    grid_size = 30 + int(math.sqrt(tail_size))
    grid = 1 + (1 - np.sqrt(grid_size / (np.arange(grid_size) + 0.5))) / (3 * quartile)

    def compute_shape(theta: np.ndarray) -> np.ndarray:
        return np.log1p(-theta[..., None] * excess).mean(-1)

    with np.errstate(divide="ignore", invalid="ignore"):
        shapes = np.stack([compute_shape(theta) for theta in np.moveaxis(grid, -1, 0)], -1)
        log_likelihood = tail_size * (np.log(-grid / shapes) - shapes - 1)
        posterior = np.exp(log_likelihood - log_likelihood.max(-1, keepdims=True))
        k = compute_shape((grid * posterior).sum(-1) / posterior.sum(-1))
    # The prior is at 0.5, and has the weight of ten observations.
    return np.where(is_bounded, -np.inf, (tail_size * k + 5) / (tail_size + 10))
