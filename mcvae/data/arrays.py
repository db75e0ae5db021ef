"""Validates the size, dtype, missing cells and axis order of arrays of examples."""

from typing import Any

import numpy as np

from mcvae._core.errors import UsageError

MAX_BYTES = 2**32


def needs_float64(x: np.ndarray) -> bool:
    """Returns whether a column of `x` varies too little, relative to its magnitude, for float32."""
    if x.ndim != 2 or x.dtype.itemsize < 4 or x.dtype == np.float32:
        return False
    minimum, maximum = (ufunc.reduce(x).astype(np.float64) for ufunc in (np.fmin, np.fmax))
    return bool(((maximum > minimum) & (maximum * (1 - 1e-5 * np.sign(maximum)) < minimum)).any())


def check_size(name: object, size: int, limit: int = MAX_BYTES) -> None:
    """Raises a `UsageError` that names `name` if `size` exceeds `limit`, both in bytes."""
    if size > limit:
        raise UsageError(f"{name} takes {size / 2**30:.1f} GiB; the limit is {limit >> 30} GiB")


def check_no_infinity(name: str, x: np.ndarray) -> None:
    """Raises a `UsageError` that names `name` and the first row of `x` with an infinite value."""
    if (is_infinite := np.isinf(x)).any():
        raise UsageError(f"{name} has an infinite value in row {is_infinite.nonzero()[0][0] + 1}")


def fill_masked(x: Any) -> np.ndarray:
    """Returns `x` as an unmasked array, with NaN for any masked cell."""
    return np.where(x.mask, np.nan, x.data) if np.ma.is_masked(x) else np.asarray(x)


def is_null_object(value: Any) -> bool:
    """Returns whether `value` is None, NaN, NA, NaT or masked, without importing pandas."""
    return not isinstance(value, str) and str(value) in ("None", "nan", "<NA>", "NaT", "--")


def validate_examples(name: str, examples: Any, use_float64: bool = False) -> np.ndarray:
    """Returns `examples` as uint8 or floats, with channels last. Errors call them `name`."""
    x = fill_masked(examples)
    if x.dtype.kind not in "buif":
        raise UsageError(f"{name} must hold real numbers, got {x.dtype}")
    if x.size == 0:
        no_features = f"0 feature(s) (shape={x.shape}) while a minimum of 1 is required."
        raise UsageError(f"{name} has {no_features if len(x) else 'no rows'}")
    if not 2 <= x.ndim <= 4:
        raise UsageError(f"{name} must be a table or a stack of images, got shape {x.shape}")
    if x.dtype.kind == "b" or x.dtype == np.uint8:
        return as_channels_last(x.astype(np.uint8, copy=False))
    check_size(f"{name}, as float32,", 4 * x.size)
    x = x.astype(np.float64 if use_float64 or needs_float64(x) else np.float32, copy=False)
    check_no_infinity(name, x)
    return as_channels_last(x)


def as_channels_last(x: np.ndarray) -> np.ndarray:
    """Returns images `x` with a last channel axis, which is added or moved from PyTorch's order."""
    if x.ndim == 4 and x.shape[1] in (1, 3) and x.shape[3] > 4:
        x = np.moveaxis(x, 1, 3)
    return np.ascontiguousarray(x[..., None] if x.ndim == 3 else x)
