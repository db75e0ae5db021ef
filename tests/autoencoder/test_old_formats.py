"""Runs and pickles that earlier releases wrote."""

import pickle
import sys

import numpy as np
import pandas as pd
import pytest
from cli_helpers import run_cli
from helpers import KEY, ROOT

import mcvae

FIXTURES = ROOT / "tests/fixtures"
FORMAT_2_RUN, FORMAT_2_ROWS = FIXTURES / "format_2", FIXTURES / "format_2_data.csv"

pytestmark = pytest.mark.filterwarnings("ignore:mcvae has changed")


def build_format_2_pickle(directory):
    """Returns the pickle that format 2 wrote for an `Autoencoder` of the run in `directory`."""
    paths = (path for path in directory.rglob("*") if path.is_file())
    files = {str(path.relative_to(directory)): path.read_bytes() for path in paths}
    state = pickle.dumps({"_settings": {"latent_size": 2}, "_files": files}, protocol=3)
    class_reference = pickle.GLOBAL + b"mcvae.inference.autoencoder\nAutoencoder\n"
    instance = class_reference + pickle.EMPTY_TUPLE + pickle.NEWOBJ
    return instance + state.removesuffix(pickle.STOP) + pickle.BUILD + pickle.STOP


def test_format_2_pickle_gives_the_same_embeddings(monkeypatch):
    for name in ("mcvae.inference", "mcvae.inference.autoencoder"):  # As in a new process.
        monkeypatch.delitem(sys.modules, name, raising=False)
    model = pickle.loads(build_format_2_pickle(FORMAT_2_RUN))
    assert type(model) is mcvae.Autoencoder
    assert model.get_params() == {"random_state": None, "latent_size": 2}
    expected = np.load(FIXTURES / "format_2_outputs.npz")["embeddings"]
    np.testing.assert_allclose(model.transform(FORMAT_2_ROWS), expected, atol=1e-5)


@pytest.mark.slow
def test_apply_gives_the_same_scores_for_a_format_2_run(tmp_path):
    flags = f"--checkpoint={FORMAT_2_RUN}", f"--dataset={FORMAT_2_ROWS}", f"--workdir={tmp_path}"
    assert run_cli("--experiment=apply", "--num_generated=0", *flags) == 0
    scores = pd.read_csv(tmp_path / "scores.csv")["log_likelihood"]
    expected = np.load(FIXTURES / "format_2_outputs.npz")["scores"]
    np.testing.assert_allclose(scores, expected, atol=1e-4)


@pytest.mark.slow
def test_format_1_run_takes_raw_rows_and_a_new_missing_cell():
    with pytest.warns(mcvae.RunWarning, match="mcvae has changed"):
        model = mcvae.Autoencoder.load(FIXTURES / "format_1")
    rows = pd.read_csv(FIXTURES / "format_1_data.csv").to_numpy(float).copy()
    observed = np.asarray(model.run_.objective.model.observe(KEY, rows))
    assert np.abs(np.nanmean(observed, 0)).max() < 0.3 < np.nanstd(observed, 0).min() < 1.3
    rows[0, 0] = np.nan
    assert np.isfinite(model.transform(rows)).all() and np.isfinite(model.impute(rows)).all()
