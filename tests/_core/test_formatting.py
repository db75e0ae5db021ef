"""Results have a short repr, and convert to data frames."""

import math

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from helpers import KEY

import mcvae
from mcvae import diagnostics

SCALARS = (bool, int, float, str)


def make_row(bias, p_value):
    groups = {"encoder": mcvae.average([1.0, 3.0]), "decoder": mcvae.average([4.0, 8.0])}
    return diagnostics.Row(groups, mcvae.average([5.0, 11.0]), bias, p_value, 2, 0.25, 0.5)


def run_ais(example_count):
    q = mcvae.Normal(jnp.zeros((example_count, 1)), 1.0)
    return mcvae.ais(KEY, lambda z: q.log_prob(z) - jnp.arange(example_count), q, 2, 3, 1)


def test_comparison_has_one_record_per_estimator():
    comparison = diagnostics.Comparison(rloo=make_row(0.01, 0.5), st=make_row(0.125, 1e-6))
    frame = pd.DataFrame(comparison.records()).set_index("estimator")
    assert list(frame.index) == ["rloo", "st"]
    assert list(frame["biased"]) == [False, True]
    assert frame.loc["st"].to_dict() == pytest.approx(
        {
            "variance_encoder": 2,
            "variance_encoder_stderr": 1,
            "variance_decoder": 6,
            "variance_decoder_stderr": 2,
            "total": 8,
            "total_stderr": 3,
            "bias": 0.125,
            "p_value": 1e-6,
            "num_evals": 2,
            "seconds": 0.25,
            "bias_limit": 0.5,
            "biased": True,
            "variance_time": 2,
        }
    )


@pytest.mark.slow
def test_measured_comparison_records_contain_python_scalars():
    def make_problem(logits):
        return jnp.sum, mcvae.Bernoulli(logits)

    comparison = diagnostics.compare(KEY, [mcvae.rloo], make_problem, jnp.zeros(2), num_repeats=16)
    (record,) = comparison.records()
    assert record["variance_params"] == comparison["rloo"].total.value
    assert all(type(x) in SCALARS for x in record.values())


def test_comparison_repr_is_an_aligned_table():
    comparison = diagnostics.Comparison(rloo=make_row(math.nan, math.nan), st=make_row(0.125, 1e-6))
    header, first, second = repr(comparison).splitlines()
    assert header.index("bias") == first.index("not tested") == second.index("12.5%")
    assert str(comparison) == repr(comparison)
    assert repr(diagnostics.Comparison()).startswith("estimator")


def test_weight_check_has_one_record_per_example():
    log_weights = np.zeros((2, 100, 3))
    log_weights[1, 0, 0] = 50
    records = diagnostics.check_weights(log_weights, axis=1).records()
    assert all(type(x) in SCALARS for record in records for x in record.values())
    frame = pd.DataFrame(records)
    assert list(frame["example"][~frame["reliable"]]) == [3]
    assert list(frame["effective_samples"]) == pytest.approx([100, 100, 100, 1, 100, 100])
    assert len(diagnostics.check_weights(np.zeros(100)).records()) == 1


def test_weight_check_repr_is_a_summary():
    log_weights = np.zeros((100, 500))
    log_weights[0, :100] = 50
    text = repr(diagnostics.check_weights(log_weights))
    assert text.startswith("WeightCheck of 500 examples\n")
    assert "mean 80.2, from 1 to 100" in text
    assert "400 of 500" in text
    assert len(text) < 300


@pytest.mark.slow
def test_ais_result_has_summary_repr_and_records():
    result = jax.jit(run_ais, static_argnums=0)(201)
    assert "mean -100, from -200 to " in repr(result)
    assert len(repr(result)) < 200
    frame = pd.DataFrame(result.records())
    np.testing.assert_allclose(frame["log_likelihood"], -frame["example"], atol=1e-3)


def test_ais_repr_accepts_tracers():
    texts = []
    jax.eval_shape(lambda: texts.append(repr(run_ais(3))))
    assert texts[0].startswith("Annealed of 3 examples\n")


@pytest.mark.parametrize(
    ("result", "text"),
    [
        (make_row(0.125, 1e-6), "Row(total=8.0 +/- 3.0, bias=12.5%, num_evals=2, seconds=0.25)"),
        (
            diagnostics.Split(mcvae.average([1.0, 3.0]), mcvae.average([4.0, 8.0]), 4),
            "Split(between=2.0 +/- 1.0, within=6.0 +/- 2.0, num_samples=4)",
        ),
        (
            diagnostics.Plan(24, 1, 1 / 3, 2 / 3),
            "Plan(batch_size=24, num_samples=1, variance=0.333, seconds=0.667)",
        ),
    ],
    ids=["row", "split", "plan"],
)
def test_scalar_result_repr_is_one_line(result, text):
    assert repr(result) == text


def test_estimate_until_repr_abbreviates_arrays():
    result = diagnostics.estimate_until(KEY, lambda key: jax.random.normal(key, (200,)), atol=1.0)
    assert "converged=True" in repr(result)
    assert len(repr(result)) < 200
