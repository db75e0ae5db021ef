import jax
import numpy as np
import pytest

from experiments.sweep import local


@pytest.fixture
def empty_cwd(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def thread_workers(monkeypatch):
    """Runs a local sweep's jobs in threads, as on an accelerator, to avoid starting processes."""
    monkeypatch.setattr(local, "_ProcessWorker", lambda *_: local._DeviceWorker(jax.devices()[0]))


@pytest.fixture(scope="session")
def noise_csv(tmp_path_factory):
    """The path of a table of noise, with an id column and one outlier in its test set."""
    rows = np.random.default_rng(0).normal(size=(60, 12))
    rows[:, 0], rows[:, 1] = np.arange(60) + 1, 0
    rows[np.random.default_rng(0).permutation(60)[0], 1] = 2209
    path = tmp_path_factory.mktemp("data") / "noise.csv"
    np.savetxt(path, rows, "%.5g", ",", header=",".join(["id", "flat", *"abcdefghij"]), comments="")
    return str(path)
