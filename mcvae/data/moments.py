"""Computes each feature's mean and standard deviation, and clips held-out outliers."""

from typing import Any, NamedTuple

import numpy as np

_CHUNK_CELLS = 2**22
_OUTLIER_MARGIN = 20  # Standard deviations beyond the training range.


class Outlier(NamedTuple):
    feature: int
    value: float
    train_min: float
    train_max: float


def compute_moments(x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns the float64 mean and standard deviation over axis 0, ignoring NaN, with no copy."""
    chunk_rows = max(1, _CHUNK_CELLS // x[0].size)
    chunks = [x[start : start + chunk_rows] for start in range(0, len(x), chunk_rows)]
    count = np.maximum(sum((chunk == chunk).sum(0) for chunk in chunks), 1)
    mean: Any = sum(np.nansum(chunk, 0, np.float64) for chunk in chunks) / count
    sum_of_squares: Any = sum(np.nansum(np.square(chunk - mean), 0) for chunk in chunks)
    return mean, np.sqrt(sum_of_squares / count)


def is_far_from_zero(mean: np.ndarray, std: np.ndarray) -> bool:
    """Returns whether float32 would keep under three digits of some feature's variation."""
    return bool(np.any(np.abs(mean) > 1e4 * std))


def clip_outliers(
    train: np.ndarray, rows: np.ndarray, std: np.ndarray
) -> tuple[np.ndarray, list[Outlier]]:
    """Returns `rows` with outliers clipped to the range of `train`, and each feature's first."""
    low, high = np.fmin.reduce(train), np.fmax.reduce(train)
    is_outlier = (rows < low - _OUTLIER_MARGIN * std) | (rows > high + _OUTLIER_MARGIN * std)
    outliers = [
        Outlier(int(i), float(rows[is_outlier[:, i].argmax(), i]), float(low[i]), float(high[i]))
        for i in np.flatnonzero(is_outlier.any(0))
    ]
    return np.where(is_outlier, rows.clip(low, high), rows) if outliers else rows, outliers
