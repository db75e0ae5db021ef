import contextlib
import json
import shutil
import signal
from pathlib import Path

import numpy as np
import pytest
from cli_helpers import make_small_run_flags, read_summary, run_cli
from helpers import ROOT

from experiments.cli import jobs
from experiments.cli.flags import format_flag_value, get_flag_name
from mcvae.runs.provenance import inputs
from mcvae.runs.setup import TrainingSetup
from mcvae.runs.storage.directory import RunDirectory

pytestmark = pytest.mark.usefixtures("empty_cwd")

RENAMED_RUN = Path("runs/nvil-renamed")


def parse_vae_config(workdir=None, **flag_texts):
    return jobs.parse_config({"experiment": "vae", **flag_texts}, workdir)[1]


def write_format_1_config(directory, **settings):
    record = {"format_version": 1, "experiment": "vae", "settings": settings}
    (directory / "config.json").write_text(json.dumps(record))


def test_digit_defaults_apply_only_to_new_runs_on_the_bundled_digits(tmp_path):
    assert parse_vae_config().hidden == (256, 256)
    assert parse_vae_config(dataset="mnist").hidden == (400,)
    assert parse_vae_config(likelihood="bernoulli").hidden == (400,)
    write_format_1_config(tmp_path, hidden=[400])
    assert parse_vae_config(tmp_path).hidden == (400,)


def test_data_defaults_are_overridden_by_flags_and_by_a_saved_run(noise_csv, digits, tmp_path):
    config = parse_vae_config()
    assert (config.likelihood, config.patience) == ("mse", None)
    config = parse_vae_config(dataset=digits)
    assert (config.likelihood, config.patience) == ("mse", 10)
    config = parse_vae_config(dataset=noise_csv, latent_size="3", num_samples="2")
    assert (config.likelihood, config.estimator) == ("columns", "pathwise")
    assert config.latent_size == (3,)
    TrainingSetup(config).validate()
    write_format_1_config(tmp_path, likelihood="mse")
    config = parse_vae_config(tmp_path, dataset=noise_csv)
    assert (config.likelihood, config.patience, config.detect_columns) == ("mse", None, False)


@pytest.fixture(scope="module")
def flags(digits):
    return *make_small_run_flags(digits), "--estimator=rloo", "--steps=200"


@pytest.fixture(scope="module")
def stopped_run(flags, tmp_path_factory):
    """The default run directory of a run that received SIGTERM at its first row of metrics."""
    append_metrics, cwd = RunDirectory.append_metrics, tmp_path_factory.mktemp("stopped")

    def append_and_signal(directory, row):
        append_metrics(directory, row)
        signal.raise_signal(signal.SIGTERM)

    with pytest.MonkeyPatch.context() as patch, contextlib.chdir(cwd):
        patch.setattr(RunDirectory, "append_metrics", append_and_signal)
        assert run_cli(*flags) == 128 + signal.SIGTERM
    (path,) = cwd.glob("runs/*")
    return path


@pytest.fixture
def find_workdir(capsys):
    """A function from flags to the run directory that they would use."""

    def run_dry(*flags):
        capsys.readouterr()
        assert run_cli(*flags, "--dry_run") == 0
        output, errors = capsys.readouterr()
        assert not errors
        return Path(output.split()[-1])

    return run_dry


def test_renamed_run_is_resumed_and_then_reused(flags, stopped_run, find_workdir, capsys):
    shutil.copytree(stopped_run, RENAMED_RUN)
    assert run_cli(*flags) == 0
    assert "resuming at step" in capsys.readouterr().out
    assert list(Path("runs").iterdir()) == [RENAMED_RUN]
    assert read_summary(RENAMED_RUN)["steps"] == 200
    assert run_cli(*flags) == 0
    assert f"{RENAMED_RUN} is already finished" in capsys.readouterr().out


def test_renamed_run_is_selected_by_a_newer_mcvae(flags, stopped_run, find_workdir, monkeypatch):
    shutil.copytree(stopped_run, RENAMED_RUN)
    monkeypatch.setattr(inputs, "compute_mcvae_digest", lambda: "newer")
    assert find_workdir(*flags) == RENAMED_RUN


def test_hashed_directory_takes_precedence(flags, stopped_run, find_workdir):
    for name in ("nvil-0", stopped_run.name):
        shutil.copytree(stopped_run, Path("runs", name))
    assert find_workdir(*flags).name == stopped_run.name


@pytest.mark.parametrize("flag", ["--seed=1", "--steps=100", "--steps=300", "--dataset=other.npz"])
def test_different_run_is_not_resumed(flag, flags, stopped_run, digits, find_workdir):
    shutil.copytree(stopped_run, RENAMED_RUN)
    arrays = dict(np.load(digits))
    np.savez("other.npz", **arrays | {"train": arrays["train"][::-1]})
    assert not find_workdir(*flags, flag, "--allow_changes").exists()


def test_unreadable_directories_are_skipped_silently(flags, stopped_run, find_workdir):
    shutil.copytree(stopped_run, RENAMED_RUN)
    for index, text in enumerate(["{", "{}", '{"format_version": 2}', '{"format_version": 99}']):
        Path(f"runs/nvil-{index}").mkdir()
        Path(f"runs/nvil-{index}/config.json").write_text(text)
    Path("runs/nvil-empty").mkdir()
    Path("runs/nvil-file").touch()
    assert find_workdir(*flags) == RENAMED_RUN


def test_cross_fitted_run_of_format_2_is_selected(find_workdir):
    fixtures, workdir = ROOT / "tests/fixtures", Path("runs/vae-old")
    shutil.copy(fixtures / "format_2_data.csv", ".")
    shutil.copytree(fixtures / "format_2", workdir, ignore=shutil.ignore_patterns("summary.json"))
    record = json.loads((workdir / "config.json").read_text())
    RunDirectory(workdir).write_json("config.json", record | {"experiment": "vae"})
    settings = {name: x for name, x in record["settings"].items() if x is not None}
    flags = [f"--{get_flag_name(name)}={format_flag_value(x)}" for name, x in settings.items()]
    assert find_workdir("--experiment=vae", *flags) == workdir
