"""`check_gradient` detects the bias of an f that violates an estimator's assumptions."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import KEY
from scipy.stats import norm

import mcvae
from mcvae.diagnostics import check_gradient

pytestmark = pytest.mark.slow

LOC = np.float32([[0.3, 1.0], [-0.8, 0.5]])


def create_step_problem(params):
    """Returns an unchecked quadratic f with a step at 0, and q."""
    # The height is an input, not a constant, so that all heights share one compilation.
    height = jax.lax.stop_gradient(params["height"])
    f = mcvae.unchecked(lambda z: (params["w"] * z**2 + height * (z > 0)).sum(-1))
    return f, mcvae.Normal(params["loc"], 1.0)


def check_step_problem(estimator, height):
    params = {"w": np.float32(1), "loc": LOC, "height": np.float32(height)}
    return check_gradient(KEY, estimator, create_step_problem, params)


@pytest.mark.parametrize("estimator", [mcvae.pathwise, mcvae.stl, mcvae.dreg])
def test_step_in_differentiable_f_is_reported_as_bias(estimator):
    result = check_step_problem(estimator, 1.0)
    assert result.verdict == "biased"
    assert str(result).startswith(f"{estimator.__name__} is biased on this f, by ")
    assert check_step_problem(estimator, 0.0).passed


def test_measured_bias_matches_exact_value():
    bias = 0.5 * norm.pdf(LOC)
    expected = np.linalg.norm(bias) / np.linalg.norm(2 * LOC + bias)
    assert check_step_problem(mcvae.pathwise, 0.5).row.bias == pytest.approx(expected, 0.1)


def test_unbiased_estimator_has_small_bias_limit():
    result = check_step_problem(mcvae.rloo, 0.5)
    assert result.passed and 0 < result.row.bias_limit < 0.05


@pytest.mark.parametrize(
    ("wrap", "verdict"), [(lambda f: f, "refused"), (mcvae.unchecked, "biased")]
)
def test_coupling_inside_callback_is_detected(wrap, verdict):
    def f(z):
        return jax.pure_callback(lambda z: z[..., ::-1, 0], z[:, 0], z, vmap_method="expand_dims")

    def create_problem(logits):
        return wrap(f), mcvae.Bernoulli(logits)

    result = check_gradient(KEY, mcvae.rloo, create_problem, jnp.zeros((2, 1)), num_repeats=400)
    assert result.verdict == verdict


@pytest.mark.parametrize(
    ("f", "verdict"),
    [
        (lambda z: z[0] > 0, "refused"),
        (lambda z: jnp.sqrt(z[0]), "not finite"),
        (lambda z: (z[0] - 0.3) ** 2, "inconclusive"),
    ],
)
def test_failed_comparison_reports_its_cause(f, verdict):
    def create_problem(loc):
        return f, mcvae.Normal(loc, 1.0)

    result = check_gradient(KEY, mcvae.pathwise, create_problem, jnp.array([0.3]), num_repeats=1000)
    assert result.verdict == verdict and not result
