"""Run directories of formats 1 and 2, from tests/fixtures."""

import dataclasses
import json
import pickle
import shutil

import numpy as np
import pytest
from cli_helpers import (
    read_metrics,
    read_state,
    read_summary,
)
from helpers import ROOT, assert_trees_close, assert_trees_equal

import mcvae
from mcvae import runs, training
from mcvae.runs.config.objective import resolve_estimator
from mcvae.runs.storage import checkpoints
from mcvae.runs.storage.directory import RunDirectory

pytestmark = pytest.mark.filterwarnings("ignore:mcvae .* changed since")

FIXTURES = ROOT / "tests/fixtures"


def flatten_as_format_1(state):
    arrays = checkpoints.flatten_state(state)
    assert (
        arrays.pop("opt_state.count") == arrays.pop("opt_state.inner_state.2.count") == state.step
    )
    arrays["opt_state.rate"] = arrays.pop("opt_state.hyperparams.learning_rate")
    return {
        n.replace("opt_state.inner_state.0.", "opt_state.moments."): x for n, x in arrays.items()
    }


@pytest.mark.slow
def test_format_1_opens_unchanged_and_resumes(tmp_path):
    directory = shutil.copytree(FIXTURES / "format_1", tmp_path / "run")
    expected = np.load(FIXTURES / "format_1_state.npz")
    saved = training.open_run(directory)
    assert_trees_equal(flatten_as_format_1(saved.state), dict(expected))
    model, params = training.load_run(directory)
    table = FIXTURES / "format_1_data.csv"
    config = dataclasses.replace(saved.config, dataset=str(table))
    metrics = training.Evaluator(model, config.load_data().test).elbo(params, config.seed, 5)
    assert_trees_close(metrics["elbo"].value, read_summary(directory)["test_elbo"]["value"], 1e-3)
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(table.parent)
        assert (
            training.train(dataclasses.replace(saved.config, steps=30), directory, False)["steps"]
            == 30
        )
    assert read_metrics(directory)[:2] == read_metrics(FIXTURES / "format_1")


@pytest.mark.slow
def test_format_1_rebar_gains_a_zero_baseline(tmp_path, monkeypatch):
    directory = shutil.copytree(FIXTURES / "format_1_rebar", tmp_path / "run")
    expected = np.load(FIXTURES / "format_1_rebar_state.npz")
    saved = training.open_run(directory)
    arrays = flatten_as_format_1(saved.state)
    assert_trees_equal({name: arrays.pop(name) for name in expected}, dict(expected))
    assert arrays and not any(x.any() for x in arrays.values())
    monkeypatch.chdir(FIXTURES)
    assert (
        training.train(dataclasses.replace(saved.config, steps=30), directory, False)["steps"] == 30
    )
    assert training.open_run(directory).state.controls["baseline_1"]["output"]["kernel"].any()
    assert read_metrics(directory)[:2] == read_metrics(FIXTURES / "format_1_rebar")


def test_format_1_unmerged_store_opens(tmp_path):
    directory = shutil.copytree(FIXTURES / "format_1", tmp_path / "run[1]")
    (directory / "checkpoints/20/manifest.ocdbt").unlink()
    shutil.rmtree(directory / "checkpoints/20/d")
    assert_trees_equal(read_state(directory), read_state(FIXTURES / "format_1"))


@pytest.mark.parametrize("module", ["score", "removed_module"])
def test_format_2_estimator_opens_under_its_old_module_name(module, tmp_path):
    directory = shutil.copytree(FIXTURES / "format_2", tmp_path / "run")
    record = json.loads((directory / "config.json").read_text())
    record["settings"] |= {"estimator": f"mcvae.estimators.{module}:rloo", "num_samples": 2}
    RunDirectory(directory).write_json("config.json", record)
    assert resolve_estimator(runs.open_run(directory).config) is mcvae.rloo


def test_newer_format_is_rejected(run_copy):
    RunDirectory(run_copy).write("config.json", json.dumps({"format_version": 4}))
    with pytest.raises(mcvae.UsageError, match="format version 4"):
        runs.load_run(run_copy)


def load_expected_outputs():
    """Returns what the release that wrote format 2 computed."""
    return dict(np.load(FIXTURES / "format_2_outputs.npz"))


@pytest.mark.slow
def test_format_2_outputs_match_and_copies_omit_row_checksums(tmp_path):
    model, expected = mcvae.Autoencoder.load(FIXTURES / "format_2"), load_expected_outputs()
    rows, new_rows = FIXTURES / "format_2_data.csv", FIXTURES / "format_2_new_rows.csv"
    np.testing.assert_allclose(model.transform(rows), expected["embeddings"], atol=1e-5)
    np.testing.assert_allclose(model.score_samples(rows), expected["scores"], atol=1e-4)
    with pytest.warns(mcvae.RunWarning, match="omits format 2's row checksums"):
        model.save(tmp_path / "copy")
    checksums = json.loads((FIXTURES / "format_2/data.json").read_text())["row_checksums"]
    pickled = pickle.dumps(model)
    for content in (pickled, (tmp_path / "copy/data.json").read_bytes()):
        assert not any(str(checksum).encode() in content for checksum in checksums)
    for copy in (mcvae.Autoencoder.load(tmp_path / "copy"), pickle.loads(pickled)):
        np.testing.assert_allclose(copy.score_samples(new_rows), expected["new_scores"], atol=1e-4)


@pytest.mark.slow
def test_format_2_resumes_with_index_folds(tmp_path):
    shutil.copytree(FIXTURES / "format_2", tmp_path / "run")
    before = runs.open_run(tmp_path / "run")
    changes = {"dataset": FIXTURES / "format_2_data.csv", "fold_assignment": "content"}
    config = dataclasses.replace(before.config, steps=80, **changes)
    before.config.check_settings_used()  # As the command line does when it resumes.
    runs.train(config, tmp_path / "run", show_progress=False)
    after = runs.open_run(tmp_path / "run")
    assert [state.step for state in after.state.split_folds()] == [80] * 3
    assert after.statistics.row_checksums == before.statistics.row_checksums
    with pytest.raises(mcvae.UsageError, match="only resumes a run of format 2"):
        runs.train(dataclasses.replace(config, fold_assignment="index"), tmp_path / "new")
