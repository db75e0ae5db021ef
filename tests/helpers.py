"""Shared by the tests."""

from pathlib import Path

import jax
import numpy as np
import pytest

ROOT = Path(__file__).parent.parent
SHARED = ROOT.parent / "shared"
KEY = jax.random.key(0)

requires_shared_data = pytest.mark.skipif(not SHARED.is_dir(), reason="../shared is absent")


def map_over_keys(function, count, seed=0):
    """function(key) for independent keys."""
    return jax.device_get(
        jax.jit(jax.vmap(function))(jax.random.split(jax.random.key(seed), count))
    )


def assert_mean(draws, exact, precision=None):
    """The mean lies within 4.5 standard errors of `exact`, and they are at most `precision`."""
    draws = np.asarray(draws, np.float64)
    stderr = draws.std(0, ddof=1) / len(draws) ** 0.5
    precision = 0.005 * np.abs(exact).max() if precision is None else precision
    assert np.all(stderr <= precision), f"too few draws: the standard error is {stderr}"
    assert np.all(np.abs(draws.mean(0) - exact) <= 4.5 * stderr + 1e-5), (draws.mean(0), exact)


def assert_trees_equal(left, right):
    jax.tree.map(np.testing.assert_array_equal, left, right)


def assert_trees_close(left, right, tolerance=1e-5):
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, tolerance, tolerance), left, right)
