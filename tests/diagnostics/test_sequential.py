import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import KEY

from mcvae import diagnostics


@pytest.mark.slow
@pytest.mark.optimized
@pytest.mark.parametrize(
    ("draw", "exact", "tolerance"),
    [
        (lambda key: 1.0 * jax.random.bernoulli(key, 0.01), 0.01, {"atol": 0.01}),
        (lambda key: 1.0 * jax.random.bernoulli(key, 0.01), 0.01, {"rtol": 0.5}),
        (lambda key: jnp.exp(jax.random.normal(key)), np.exp(0.5), {"rtol": 0.1}),
    ],
    ids=["rare-loose", "rare-relative", "lognormal"],
)
def test_estimate_until_has_nominal_coverage(draw, exact, tolerance):
    draw, covered = jax.jit(draw), []
    atol, rtol = tolerance.get("atol", 0), tolerance.get("rtol", 0)
    for key in jax.random.split(KEY, 1000):
        result = diagnostics.estimate_until(key, draw, **tolerance)
        low, high = result.estimate.interval()
        assert result.converged
        assert (high - low) / 2 <= atol + rtol * result.estimate.value
        covered.append(low <= exact <= high)
    assert 0.93 <= np.mean(covered) <= 0.97


def test_estimate_until_reports_non_convergence():
    result = diagnostics.estimate_until(KEY, jax.random.normal, atol=1e-4, max_samples=5000)
    assert (result.converged, result.num_samples) == (False, 5000)
    constant = diagnostics.estimate_until(KEY, lambda key: 0.0, rtol=0.1, max_samples=5000)
    assert (constant.converged, constant.num_samples) == (False, 5000)
