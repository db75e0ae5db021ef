import numpy as np

from experiments.support.draws_needed import format_recommendation, run_trials


def test_only_a_tested_and_sufficient_size_is_recommended():
    rng = np.random.default_rng(0)

    def meets_tolerance(size):  # The error drops only at a complete orthogonal frame of 40 draws.
        return np.abs(rng.normal(size=2048)) < (1.37 if size < 40 else 3)

    results = [(t.size, t.is_sufficient) for t in run_trials(meets_tolerance, 22, 8192, 40)]
    assert results == [(28, False), (35, False), (40, True)]
    assert not any(trial.is_sufficient for trial in run_trials(meets_tolerance, 22, 39, 40))
    assert "more draws than were tried" in format_recommendation({"iid": None}, 39)
