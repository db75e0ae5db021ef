"""Exercises every dependency. `make test-lowest` runs it on their oldest supported releases."""

import importlib

import numpy as np
import pytest
from cli_helpers import read_state, read_summary, run_cli

pytestmark = pytest.mark.slow


def test_table_run_trains_resumes_and_reports(tmp_path):
    table, workdir = tmp_path / "table.csv", tmp_path / "run"
    rows = np.random.default_rng(0).normal(size=(60, 3))
    np.savetxt(table, rows, delimiter=",", header="a,b,c", comments="")
    flags = (
        "--experiment=vae",
        f"--dataset={table}",
        "--hidden=4",
        "--schedule=constant",
        "--nocross_fit",
    )
    options = "--optimizer=muon", "--weight_decay=0.1", "--tensorboard", f"--workdir={workdir}"
    for steps in (2, 4):
        assert run_cli(*flags, *options, f"--steps={steps}") == 0
    assert read_state(workdir).step == read_summary(workdir)["steps"] == 4
    assert "data:image/png" in (workdir / "report.html").read_text()


def test_lazily_imported_libraries_load():
    assert importlib.import_module("submitit").SlurmExecutor
    assert importlib.import_module("tensorflow_datasets").builder_cls("mnist").url_infos
