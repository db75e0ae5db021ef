"""The `track_variance` setting."""

import dataclasses

import jax
import numpy as np
import pandas as pd
import pytest
from cli_helpers import make_small_run_flags, read_metrics, read_state, read_summary, run_cli
from helpers import KEY, assert_trees_equal
from user_code import Linear

import mcvae
from mcvae import runs, training
from mcvae.training.variance import VarianceMeter


@pytest.mark.slow
def test_variance_tracking_does_not_affect_training(digits, tmp_path):
    flag = "--track_variance=own,reinforce,disarm,double_cv"
    for directory, flags in (("untracked", ()), ("tracked", (flag,))):
        assert (
            run_cli(
                *make_small_run_flags(digits),
                "--steps=50",
                f"--workdir={tmp_path / directory}",
                *flags,
            )
            == 0
        )
    assert_trees_equal(read_state(tmp_path / "untracked"), read_state(tmp_path / "tracked"))
    for untracked_row, tracked_row in zip(
        *(read_metrics(tmp_path / f) for f in ("untracked", "tracked")), strict=True
    ):
        assert untracked_row.items() < tracked_row.items()
    saved = runs.open_run(tmp_path / "tracked")
    table = pd.DataFrame(saved.records())
    assert (table.variance_reinforce > 10 * table.variance_double_cv).all()
    assert (table.variance_nvil_stderr > 0).all() and (table.dtypes != "object").all()
    assert read_summary(tmp_path / "tracked")["calls_of_f_disarm"] == 2
    assert (tmp_path / "tracked/variance.png").exists()
    for result in (saved, saved.state, saved.config, saved.objective, saved.statistics):
        assert len(repr(result)) < 400 and "\n" not in repr(result)


def test_variance_meter_matches_the_exact_variance():
    # With all parameters 0, each of two log scales has the gradient 1 - noise^2, of variance 2.
    model, examples = Linear(), np.zeros((5, 3), np.float32)
    objective, optimizer = mcvae.objectives.ELBO(model, mcvae.iwae, 1, 1), training.adam(1e-3)
    state = jax.jit(lambda key: training.init_state(objective, optimizer, key, examples))(KEY)
    params = jax.tree.map(np.zeros_like, state.params)
    meter = VarianceMeter(objective, examples, 4, True)
    variances = [
        meter(dataclasses.replace(state, params=params), seed).value for seed in range(400)
    ]
    mean = mcvae.average(variances)
    assert abs(mean.value - 2 * 2 / 4) < 4 * mean.stderr < 0.08
