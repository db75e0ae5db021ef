import functools

import jax
import jax.numpy as jnp
import pytest
from helpers import KEY

import mcvae
from mcvae import diagnostics


def is_close(estimate, exact):
    return abs(estimate.value - exact) < 4.5 * estimate.stderr < 0.2 * exact


def make_cubic_problem(params):
    return lambda z: (params["scale"] * (1 + z) ** 3).sum(-1), mcvae.Bernoulli(params["logits"])


def test_compare_matches_analytic_variance_and_bias():
    params = {"logits": jnp.zeros(1), "scale": jnp.ones(1)}
    estimators = {
        "reinforce": mcvae.reinforce,
        "st": mcvae.straight_through,
        "nvil": functools.partial(mcvae.nvil, decay=0.99),
        "exact": mcvae.exact,
    }
    rows = diagnostics.compare(KEY, estimators, make_cubic_problem, params, 1, num_repeats=200_000)
    # f is 1 or 8. The score is -1/2 or 1/2, and f' / 4 is 3/4 or 3, against a true 7/4.
    assert is_close(rows["reinforce"].variance["logits"], 2.25**2)
    assert is_close(rows["reinforce"].variance["scale"], 3.5**2)
    assert rows["nvil"].variance["logits"].value < 0.05
    assert [name for name, row in rows.items() if row.biased] == ["st"]
    assert rows["st"].bias == pytest.approx(1.875 / 1.75 - 1, abs=0.01)
    assert (rows["exact"].num_evals, rows["exact"].total.value) == (2, 0)
    assert "variance: logits" in str(rows)


@pytest.mark.slow
def test_bias_test_keeps_significance_level_with_many_parameters():
    def estimate_noisily(params, controls, state, key):
        return mcvae.Estimate(params @ (1 + 5 * jax.random.normal(key, params.shape)))

    candidate = diagnostics.Candidate(estimate_noisily)
    shifted = diagnostics.Candidate(
        lambda params, *arguments: jax.tree.map(
            lambda x: x + 0.5 * params.sum(), estimate_noisily(params, *arguments)
        )
    )
    rows = diagnostics.compare_candidates(
        KEY,
        {**dict.fromkeys("abc", candidate), "shifted": shifted},
        candidate,
        jnp.zeros(5000),
        200,
    )
    assert [name for name, row in rows.items() if row.p_value < 0.01] == ["shifted"]
    assert rows["shifted"].bias == pytest.approx(0.5, abs=0.1)


def test_compare_refuses_mixed_objectives():
    with pytest.raises(ValueError, match="one objective"):
        diagnostics.compare(KEY, [mcvae.rloo, mcvae.vimco], make_cubic_problem, {})
