import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import KEY, assert_mean

from mcvae.data.tables.columns import Column
from mcvae.models import ColumnsLikelihood

WARP = {"knee": 2.0, "center": 1.0, "width": 1.5}
GRIDS = {
    Column("", "real"): np.linspace(-30, 30, 6001),
    Column("", "positive", **WARP): np.geomspace(1e-9, 60, 6001),
    Column("", "count", stepped=True, **WARP): np.arange(60.0),
    Column("", "categorical", (3.0, 5.0, 8.0)): np.array([3.0, 5.0, 8.0]),
}


@pytest.mark.parametrize("column", GRIDS, ids=lambda column: column.kind)
def test_density_draws_and_mean_agree(column):
    likelihood, grid = ColumnsLikelihood((column,)), GRIDS[column]
    outputs = np.float32([[0.4, -1.0, 1.2][: len(column.levels) or 1]])

    @jax.jit
    def evaluate_likelihood(outputs, x):
        bound = likelihood.bind(likelihood.init(KEY, outputs, x[:1]))
        log_p = bound.total(outputs.repeat(len(x), 0), x)
        return jnp.exp(log_p), bound.sample(KEY, outputs.repeat(200_000, 0)), bound.mean(outputs)

    results = evaluate_likelihood(outputs, np.float32([*grid, np.nan])[:, None])
    density, draws, mean = map(np.ravel, jax.device_get(results))
    assert density[-1] == 1
    is_smooth = not (column.stepped or column.levels)
    mass = density[:-1] * (np.gradient(grid) if is_smooth else 1)
    assert mass.sum() == pytest.approx(1, abs=1e-3)
    assert_mean(np.stack([draws, draws**2], 1), np.array([mass @ grid, mass @ grid**2]), 0.2)
    assert mean[0] == (8 if column.levels else pytest.approx(mass @ grid, abs=0.03))


def test_outlier_has_bounded_log_likelihood_and_finite_gradient():
    likelihood, x = ColumnsLikelihood(tuple(GRIDS)[:3]), np.full((1, 3), 2209.0, np.float32)
    params = {"params": {"log_scale": np.full(3, -9.0, np.float32)}}
    differentiate = jax.value_and_grad(
        lambda outputs, x: likelihood.apply(params, outputs, x).sum()
    )
    value, gradient = jax.device_get(jax.jit(differentiate)(0 * x, x))
    assert value > -300 and np.isfinite(gradient).all()
