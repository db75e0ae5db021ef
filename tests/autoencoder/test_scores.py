"""Scores are biased neither by training on a row nor by the choice of units."""

import jax
import numpy as np
import pytest
from scipy import stats

import mcvae

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::mcvae.RunWarning")]


def draw_rows(row_count, column_count):
    rng = np.random.default_rng(0)
    signal = rng.normal(size=(row_count, 2)) @ rng.normal(size=(2, column_count))
    return signal + rng.normal(size=signal.shape)


def test_duplicated_training_rows_score_like_new_rows():
    first, second = np.split(draw_rows(200, 31), 2)
    settings = {"steps": 300, "hidden": 64, "weight_decay": 0.0, "patience": None}

    def compute_gap(train_rows, new_rows):
        model = mcvae.Autoencoder(**settings, eval_particles=0).fit(train_rows.repeat(2, 0))
        scores = [model.score_samples(x, num_particles=50) for x in (train_rows, new_rows)]
        return mcvae.average(scores[0] - scores[1])

    gaps = compute_gap(first, second), compute_gap(second, first)  # The halves differ by chance.
    assert abs(gaps[0].value + gaps[1].value) < 3 * np.hypot(gaps[0].stderr, gaps[1].stderr) < 7


def test_units_change_neither_the_ranking_nor_the_compiled_programs():
    x = draw_rows(300, 4)
    x[:, 0] = np.exp(x[:, 0] / 4)
    x[::3, 0] = x[1::3, 1] = np.nan
    compilation_counts, scores = [], []

    def record_compilation(event, duration, **_):
        compilation_counts[-1] += event.endswith("backend_compile_duration")

    jax.monitoring.register_event_duration_secs_listener(record_compilation)
    try:
        for scale in (1, 1e15, 1e-12):
            compilation_counts.append(0)
            rows = x * [scale, scale, 1, 1]
            model = mcvae.Autoencoder(steps=300, hidden=12, eval_particles=0).fit(rows)
            model.impute(rows)
            scores.append(model.score_samples(rows) + 2 * np.log(scale))
    finally:
        jax.monitoring.unregister_event_duration_listener(record_compilation)
    assert compilation_counts[0] > 0 and compilation_counts[1:] == [0, 0]
    for rescaled in scores[1:]:
        assert stats.spearmanr(rescaled, scores[0]).statistic > 0.97
        assert np.abs(rescaled - scores[0]).mean() < 0.3
