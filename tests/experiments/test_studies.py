import html

import pytest
from cli_helpers import read_summary, run_cli

from mcvae import training

pytestmark = pytest.mark.slow


def train_checkpoint(digits, workdir, **settings):
    """Trains a small model, and returns the --checkpoint flag that names it."""
    settings |= {"latent_size": (4,), "batch_size": 16, "steps": 600, "learning_rate": 0.01}
    training.train(training.TrainConfig(dataset=digits, eval_particles=0, **settings), workdir)
    return f"--checkpoint={workdir}"


@pytest.fixture(scope="module")
def bernoulli_checkpoint(digits, tmp_path_factory):
    settings = {"latent": "bernoulli", "likelihood": "bernoulli", "estimator": "nvil"}
    return train_checkpoint(digits, tmp_path_factory.mktemp("bernoulli"), hidden=(), **settings)


def run_study(name, workdir, *flags):
    """Returns the study's summary, after checking that its report starts with the answer."""
    assert run_cli(f"--experiment={name}", f"--workdir={workdir}", *flags) == 0
    summary, page = read_summary(workdir), html.unescape((workdir / "report.html").read_text())
    assert summary["answer"][:20] in page.partition("<h2>")[0]
    return summary


def test_compare_on_the_toy_problem_flags_only_the_biased_estimator(tmp_path):
    expected = {"user_code:bare": False, "straight_through": True, "vimco": False}
    rows = run_study("compare", tmp_path, f"--estimators={','.join(expected)}")["estimators"]
    assert {name: row["biased"] for name, row in rows.items()} == expected


def test_compare_on_a_checkpoint_measures_variance_reduction(bernoulli_checkpoint, tmp_path):
    flags = bernoulli_checkpoint, "--estimators=reinforce,nvil,double_cv"
    rows = run_study("compare", tmp_path, *flags)["estimators"]
    variances = {name: row["variance"]["encoder"]["value"] for name, row in rows.items()}
    assert variances["reinforce"] > 5 * max(variances["nvil"], variances["double_cv"])
    assert not any(row["biased"] for row in rows.values())


def test_batch_size_predicts_the_measured_variances(bernoulli_checkpoint, tmp_path):
    flags = "--estimator=rloo", "--batch_sizes=4,32", "--sample_sizes=2,6", "--num_repeats=3000"
    summary = run_study("batch_size", tmp_path, bernoulli_checkpoint, *flags, "--budget_ms=1000")
    assert summary["largest_prediction_error"] < 0.15
    two_draws, six_draws = summary["splits"]["2"], summary["splits"]["6"]
    assert two_draws["encoder"]["latent_share"] > 2 * two_draws["loss"]["latent_share"]
    assert two_draws["encoder"]["within"]["value"] > six_draws["encoder"]["within"]["value"]
    assert (tmp_path / "averages.png").exists()


def test_analytic_approaches_the_ppca_optimum(digits, bernoulli_checkpoint, tmp_path):
    flags = "--num_latents=2", "--hidden_units=6", "--decoder_steps=1500"
    summary = run_study("analytic", tmp_path, bernoulli_checkpoint, *flags)
    assert -1e-3 < summary["ppca_gap"] < 0.1
    data = training.TrainConfig(dataset=digits).load_data()
    constant_mse = ((data.test / 255 - data.describe().mean) ** 2).mean()
    assert all(fit["mse"]["value"] < 0.97 * constant_mse for fit in summary["decoders"].values())
    variances = {name: row["total"]["value"] for name, row in summary["estimators"].items()}
    assert variances["taylor"] < variances["nvil"]


def test_sample_size_needs_fewer_draws_with_sobol(digits, tmp_path):
    checkpoint = train_checkpoint(digits, tmp_path / "run", hidden=(16,))
    flags = checkpoint, "--sample_sizes=64", "--num_images=8", "--rtol=0.02"
    summary = run_study("sample_size", tmp_path / "study", *flags)
    assert summary["samplers"]["sobol"]["64"]["gain"]["value"] > 5
    assert summary["draws_needed"]["sobol"] < summary["draws_needed"]["iid"] / 5
    assert all(gains["64"]["coverage"]["value"] > 0.85 for gains in summary["samplers"].values())
    for name, size in summary["draws_needed"].items():
        last_trial = summary["draws_tried"][name][-1]
        assert last_trial["size"] == size
        assert last_trial["within"] > 0.95 * last_trial["estimates"]


def test_evaluate_trains_a_small_model_and_bounds_its_likelihood(digits, tmp_path):
    flags = f"--dataset={digits}", "--steps=20", "--eval_particles=100", "--ais_examples=8"
    summary = run_study("evaluate", tmp_path, *flags, "--ais_temperatures=30", "--ais_leapfrog=3")
    assert -summary["test_nll"]["value"] > summary["test_elbo"]["value"]
    assert summary["test_nll_refined"]["value"] < summary["test_nll"]["value"]
    assert summary["answer"].count("at most") == 2
    assert -3 * summary["bdmc_gap"]["stderr"] < summary["bdmc_gap"]["value"] < 1
