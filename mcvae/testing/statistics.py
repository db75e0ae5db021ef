"""Compares a mean with an exact answer, with enough draws to detect a small bias."""

from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np
from jax import Array

from mcvae._core.estimate import average

_MAX_Z_SCORE = 4.5
_MIN_DETECTED_BIAS = 0.05
_ROUNDING_TOLERANCE = 2e-4
_BLOCK_SIZE = 2**12
_MAX_BLOCKS = 1024


def make_block_keys(seed: int) -> Array:
    """Returns the keys of one block of draws."""
    return jax.random.split(jax.random.key(seed), _BLOCK_SIZE)


def assert_unbiased(sample: Callable[[Array], Mapping[str, Any]], exact: Mapping[str, Any]) -> None:
    """Asserts that the mean of the draws of `sample` matches each vector in `exact`.

    `sample(keys)` returns one draw of each vector per key, on a first axis. Blocks are drawn until
    a bias of 5% would be 9 standard errors. Then the error of every entry, and the error along the
    exact vector, must be within 4.5 standard errors.
    """
    expected = {name: np.ravel(np.asarray(x, np.float64)) for name, x in exact.items()}
    norms = {name: np.linalg.norm(vector) for name, vector in expected.items()}
    error_sums = {name: np.zeros(vector.size + 1) for name, vector in expected.items()}
    variance_sums = dict(error_sums)
    for block_count in range(1, _MAX_BLOCKS + 1):
        draws, noisy_names = sample(make_block_keys(block_count)), []
        for name, vector in expected.items():
            errors = np.asarray(draws[name], np.float64).reshape(-1, vector.size) - vector
            if not np.isfinite(errors).all():
                raise AssertionError(f"the {name} is not finite")
            mean: Any = average(np.column_stack([errors, errors @ vector / norms[name]]))
            error_sums[name] = error_sums[name] + mean.value
            variance_sums[name] = variance_sums[name] + mean.stderr**2
            projected_stderr = np.sqrt(variance_sums[name][-1]) / block_count
            if 2 * _MAX_Z_SCORE * projected_stderr > _MIN_DETECTED_BIAS * norms[name]:
                noisy_names.append(name)
        if not noisy_names:
            break
    for name, vector in expected.items():
        bias, stderr = error_sums[name] / block_count, np.sqrt(variance_sums[name]) / block_count
        if (np.abs(bias) > _MAX_Z_SCORE * stderr + _ROUNDING_TOLERANCE * norms[name]).any():
            raise AssertionError(
                f"the {name} is biased: its mean is {(vector + bias[:-1]).round(4)} "
                f"+/- {stderr[:-1].round(4)}, and the exact one is {vector.round(4)}"
            )
    if noisy_names:
        raise AssertionError(
            f"the {noisy_names[0]} is too noisy to rule out a bias of {_MIN_DETECTED_BIAS:.0%}"
        )
