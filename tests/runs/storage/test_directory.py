"""The paths and the runs that a run directory accepts."""

import dataclasses
from pathlib import Path

import pytest
from cli_helpers import (
    run_cli,
)

import mcvae
from mcvae import runs, training
from mcvae.runs.storage.directory import RunDirectory


@pytest.mark.parametrize("url", ["gs://bucket/run", Path("s3://bucket/run"), "file:///tmp/run"])
def test_url_is_rejected_before_anything_is_written(
    url, finished_run, tmp_path, monkeypatch, capsys
):
    monkeypatch.chdir(tmp_path)
    for function in (
        lambda path: runs.train(runs.TrainConfig(), path),
        runs.open_run,
        mcvae.Autoencoder.load,
        mcvae.Autoencoder.load(finished_run).save,
        lambda path: mcvae.data.load(f"{path}.csv"),
        lambda path: mcvae.data.load("mnist", path),
    ):
        with pytest.raises(mcvae.UsageError, match="is a URL"):
            function(url)
    for flags in (
        ("--experiment=hit_or_miss", f"--workdir={url}"),
        ("--experiment=hit_or_miss", f"--workdir={url}", "--sweep=seed=0,1"),
        ("--experiment=evaluate", f"--checkpoint={url}"),
    ):
        assert run_cli(*flags) == 1
        assert "is a URL" in capsys.readouterr().err
    assert not list(tmp_path.iterdir())


def test_local_path_may_contain_a_colon():
    for name in ("runs/gs:/run", "run:1", "12:30/run"):
        with pytest.raises(FileNotFoundError, match="not a run directory"):
            runs.open_run(name)


def test_cosine_schedule_is_not_extendable(tmp_path):
    config = training.TrainConfig(schedule="cosine")
    with RunDirectory(tmp_path) as directory:
        directory.initialize_run("train", config, "cpu")
    with pytest.raises(FileExistsError, match="constant schedule"):
        directory.check_compatible("train", dataclasses.replace(config, steps=9000))
