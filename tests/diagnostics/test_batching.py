import numpy as np
import pytest
from helpers import KEY

import mcvae
from mcvae import diagnostics


def is_close(estimate, exact):
    return abs(estimate.value - exact) < 4.5 * estimate.stderr < 0.2 * exact


@pytest.mark.parametrize("count", [pytest.param(1, marks=pytest.mark.slow), 4])
def test_variance_split_matches_a_closed_form(count):
    data = np.linspace(-1, 1, 11)

    def objective(params, key, x):
        q = mcvae.Normal(params["mean"] * x[:, None], 2.0)
        return mcvae.pathwise(key, lambda z: params["gain"] * z[:, 0], q, count)

    splits = diagnostics.variance_split(
        KEY, objective, {"mean": 3.0, "gain": 0.5}, data, count, num_repeats=10_000
    )
    assert is_close(splits["loss"].between, 1.5**2 * data.var())
    assert is_close(splits["loss"].within, 1.0)
    assert is_close(splits["gain"].between, 9 * data.var())
    assert is_close(splits["gain"].within, 4.0)
    assert is_close(splits["mean"].between, 0.25 * data.var())
    assert splits["mean"].latent_share == 0
    assert splits["gradient"].variance(10) == pytest.approx(
        (9.25 * data.var() + 4 / count) / 10, rel=0.05
    )


def test_recommend_adds_draws_only_if_they_reduce_variance():
    def get_best_plan(within):
        splits = {
            k: diagnostics.Split(mcvae.Estimate(1.0), mcvae.Estimate(within), k) for k in (1, 8)
        }
        costs = {(b, k): 10 + b * (4 + k) for b in (4, 32) for k in splits}
        return diagnostics.recommend(splits, costs, 131)[0][:2]

    assert (get_best_plan(0.1), get_best_plan(100.0)) == ((24, 1), (10, 8))
