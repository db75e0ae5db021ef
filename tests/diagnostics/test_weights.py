import numpy as np
import pytest
from scipy import stats

from mcvae import diagnostics


@pytest.mark.parametrize("shape", [0.2, 1.0])
def test_check_weights_recovers_pareto_shape(shape):
    weights = stats.genpareto.rvs(shape, size=(10_000, 100), random_state=0)
    check = diagnostics.check_weights(np.log(weights) - 500)
    assert check.pareto_k.mean() == pytest.approx(shape, abs=0.04)
    assert check.reliable.mean() == pytest.approx(float(shape < 0.7), abs=0.03)


def test_one_dominant_weight_is_unreliable():
    check = diagnostics.check_weights(np.append(np.random.default_rng(0).normal(0, 0.1, 999), 20))
    assert check.effective_samples == pytest.approx(1, abs=1e-3)
    assert not check.reliable
    assert diagnostics.check_weights(np.zeros(1000)).reliable
