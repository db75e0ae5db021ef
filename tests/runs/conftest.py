import shutil
import sys

import pytest
from cli_helpers import make_small_run_flags, read_state, run_cli


@pytest.fixture(scope="session")
def fast_flags(digits):
    """The flags of a run that is fast to compile."""
    return [
        *make_small_run_flags(digits),
        "--estimator=rloo",
        "--eval_particles=0",
        "--log_every=5",
    ]


@pytest.fixture(scope="session")
def finished_run(fast_flags, tmp_path_factory):
    """A run of 20 steps, with checkpoints at 10 and 20. Tests must not modify it."""
    directory = tmp_path_factory.mktemp("finished")
    for steps in (10, 20):
        assert run_cli(*fast_flags, f"--steps={steps}", f"--workdir={directory}") == 0
    return directory


@pytest.fixture(scope="session")
def finished_state(finished_run):
    """The last state of `finished_run`."""
    return read_state(finished_run)


@pytest.fixture
def run_copy(finished_run, tmp_path):
    """A copy of `finished_run` that a test may modify."""
    return shutil.copytree(finished_run, tmp_path / "run")


@pytest.fixture
def write_module(tmp_path, monkeypatch):
    """Writes a module in the working directory, and unloads the modules imported from there."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)

    def unload_modules():
        for name, module in list(sys.modules.items()):
            if str(getattr(module, "__spec__", "")).count(str(tmp_path)):
                del sys.modules[name]
        sys.path_importer_cache.pop(str(tmp_path), None)

    def write_source(name, text):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
        unload_modules()

    yield write_source
    unload_modules()
