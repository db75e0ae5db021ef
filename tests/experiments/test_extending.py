"""Runs each example of docs/guides/extending.md through the command line."""

import csv

import numpy as np
import pytest
from cli_helpers import read_metrics, read_state, read_summary, run_cli
from helpers import ROOT, assert_trees_equal

from experiments.report import averages
from mcvae import runs
from mcvae.runs.setup import TrainingSetup

VAE_FLAGS = "--experiment=vae", "--hidden=8", "--latent_size=2"
EXAMPLE_FLAGS = {
    "model": [
        "--experiment=vae",
        "--model=examples.equinox_model:EquinoxVAE",
        "--model_options=width=8,latents=2",
    ],
    "semi_supervised": [
        "--experiment=vae",
        "--model=examples.semi_supervised:M2",
        "--model_options=width=8,latents=2",
        "--objective=examples.semi_supervised:with_classifier",
        "--estimator=local_expectation",
        "--labeled=40",
    ],
    "likelihood": [*VAE_FLAGS, "--likelihood=examples.own_likelihood:ZeroInflatedPoisson"],
    "objective": [*VAE_FLAGS, "--objective=examples.own_objective:decorrelated"],
    "experiment": ["--experiment=examples.own_experiment:EXPERIMENT", "--brightness=0.3"],
}
FLAT_MODEL_SOURCE = """
import user_code

class Model(user_code.Linear):
    def reconstruct(self, params, z):
        return z @ params["down"]

    def squared_error(self, params, x, z):
        return ((x - self.reconstruct(params, z)) ** 2).mean(-1)

    def observe(self, key, batch):
        return super().observe(key, batch) / 255
"""


def make_example_flags(name, digits):
    flags = *EXAMPLE_FLAGS[name], f"--dataset={digits}", "--batch_size=16", "--log_every=20"
    return flags if name == "objective" else (*flags, "--validation_fraction=0")


@pytest.fixture(scope="module")
def train_example(digits, tmp_path_factory):
    """A function that trains an example for 30 steps, resumes it to 60, and returns its workdir."""
    root = tmp_path_factory.mktemp("examples")

    def train(name):
        flags = *make_example_flags(name, digits), f"--workdir={root / name}"
        for steps in () if (root / name).exists() else (30, 60):
            assert run_cli(*flags, f"--steps={steps}") == 0
        return root / name

    return train


@pytest.mark.slow
@pytest.mark.parametrize("name", EXAMPLE_FLAGS)
def test_example_trains_resumes_sweeps_and_evaluates(
    name, train_example, digits, tmp_path, monkeypatch, request
):
    monkeypatch.chdir(ROOT)
    if name != "experiment":  # Only a user's config class is imported when a job is unpickled.
        request.getfixturevalue("thread_workers")
    sweep, evaluation, resumed = tmp_path / "sweep", tmp_path / "evaluation", train_example(name)
    sweep_flags = "--sweep=seed=0,1", "--workers=1", "--pack=1", "--steps=60", f"--workdir={sweep}"
    assert run_cli(*make_example_flags(name, digits), *sweep_flags) == 0
    uninterrupted, summary = sweep / "seed=0", read_summary(resumed)
    assert_trees_equal(read_state(resumed), read_state(uninterrupted))
    assert read_metrics(resumed) == read_metrics(uninterrupted)
    first_elbo, *_, last_elbo = (row["test_elbo"]["value"] for row in read_metrics(resumed))
    assert first_elbo < last_elbo

    rows = list(csv.DictReader((sweep / "results.csv").read_text().splitlines()))
    assert float(rows[0]["test_elbo"]) == summary["test_elbo"]["value"]
    assert rows[1]["test_elbo"] != rows[0]["test_elbo"]
    user_metrics = {"semi_supervised": "test_accuracy", "experiment": "posterior_scale"}
    assert user_metrics.get(name, "calls_of_f") in (sweep / "results.md").read_text()
    assert (sweep / "training.png").exists()

    flags = "--experiment=evaluate", f"--checkpoint={resumed}", f"--workdir={evaluation}"
    flags += "--eval_particles=25", "--refined_particles=4", "--ais_temperatures=5"
    assert run_cli(*flags) == 0
    for metric in ("test_elbo", "test_nll"):
        assert read_summary(evaluation)[metric] == summary[metric]
    if name == "experiment":
        assert runs.open_run(resumed).statistics.mean.max() < 0.3


@pytest.mark.slow
@pytest.mark.parametrize(
    "flags",
    [
        ["--experiment=compare", "--estimators=rloo,local_expectation", "--num_repeats=8"],
        ["--experiment=batch_size", "--batch_sizes=4,8", "--sample_sizes=1", "--num_repeats=8"],
        ["--experiment=sample_size", "--sample_sizes=4", "--draws=64", "--rtol=0.5"],
    ],
    ids=lambda flags: flags[0].partition("=")[2],
)
def test_study_needs_only_the_required_model_methods(flags, train_example, tmp_path, monkeypatch):
    monkeypatch.chdir(ROOT)
    checkpoint = train_example("semi_supervised")
    assert run_cli(*flags, f"--checkpoint={checkpoint}", f"--workdir={tmp_path}") == 0
    assert "the model M2 after 60 steps" in read_summary(tmp_path)["answer"]


@pytest.mark.slow
def test_optional_model_methods_add_report_sections(digits, tmp_path, monkeypatch):
    (tmp_path / "flat_model.py").write_text(FLAT_MODEL_SOURCE)
    monkeypatch.syspath_prepend(tmp_path)
    run = tmp_path / "run"
    flags = "--model=flat_model:Model", f"--dataset={digits}", "--steps=4", "--eval_particles=0"
    assert run_cli("--experiment=vae", *flags, "--validation_fraction=0", f"--workdir={run}") == 0
    assert (run / "one_image.png").exists()
    saved = runs.open_run(run)
    setup = TrainingSetup(saved.config)
    x = setup.model.observe(None, setup.train)
    assert averages.build_sections(setup, saved.state.params, x, saved.metrics)


def test_user_study_has_flags_help_and_a_default_workdir(empty_cwd, tmp_path, capsys):
    assert run_cli("--experiment=user_code:SQUARE", "--help") == 0
    assert "--side=1.0" in capsys.readouterr().out
    assert run_cli("--experiment=user_code:SQUARE", "--side=-1") == 1
    assert "--side must be above 0" in capsys.readouterr().err
    assert run_cli("--experiment=user_code:SQUARE", "--side=3") == 0
    (workdir,) = tmp_path.glob("runs/user_code_SQUARE-*")
    assert read_summary(workdir)["area"] == 9


@pytest.mark.slow
def test_conditional_run_does_not_resume_with_changed_labels(digits, tmp_path, capsys):
    arrays, path = dict(np.load(digits)), tmp_path / "digits.npz"
    flags = *VAE_FLAGS, f"--dataset={path}", "--conditional", f"--workdir={tmp_path / 'run'}"
    flags += "--eval_particles=0", "--validation_fraction=0"
    for expected_status, steps in ((0, 2), (1, 4)):
        np.savez(path, **arrays)
        assert run_cli(*flags, f"--steps={steps}") == expected_status
        arrays["train_labels"] = arrays["train_labels"][::-1]
    assert "has changed" in capsys.readouterr().err
