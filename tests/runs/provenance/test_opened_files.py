"""The files that the user's code opens count as inputs."""

import importlib.util
import json
import os
import shutil
import sys

import numpy as np
import pytest
from cli_helpers import read_summary, run_cli

import mcvae
from mcvae import runs
from mcvae._core import file_audit
from mcvae.runs.provenance import opened_files
from mcvae.runs.storage.directory import RunDirectory

STUDY = """
import concurrent.futures, functools, inspect, json, pathlib
import numpy as np
import mcvae

HERE = pathlib.Path(__file__).parent

@mcvae.runs.with_defaults()
class Config(mcvae.runs.Settings):
    pass

def read(name="height.txt"):
    with open(name) as file:
        return json.load(file)

read_once = functools.cache(read)
{}

def run(config, workdir):
    return mcvae.runs.Report("", "", summary={{"height": float({})}})

STUDY = mcvae.runs.Study("", Config, run)
"""
FLAGS = ("--experiment=study:STUDY",)


@pytest.fixture
def write_study(write_module):
    def write_source(expression, statement=""):
        write_module("study.py", STUDY.format(statement, expression))

    write_module("height.txt", "1")
    return write_source


@pytest.mark.parametrize(
    ("expression", "statement"),
    [
        ("read()", ""),
        ("HEIGHT", "HEIGHT = np.loadtxt(HERE / 'height.txt')"),
        ("concurrent.futures.ThreadPoolExecutor().submit(read).result()", ""),
    ],
)
def test_only_changed_content_starts_a_new_run(
    expression, statement, write_study, write_module, tmp_path, capsys
):
    write_study(expression, statement)
    assert run_cli(*FLAGS) == 0
    (first,) = tmp_path.glob("runs/*")
    write_module("height.txt", "1")
    assert run_cli(*FLAGS) == 0
    assert "already finished" in capsys.readouterr().out

    write_module("height.txt", "2")
    assert run_cli(*FLAGS, f"--workdir={first}") == 1
    assert "height.txt has changed" in capsys.readouterr().err
    assert run_cli(*FLAGS) == 0
    assert [read_summary(path)["height"] for path in sorted(tmp_path.glob("runs/*"))] == [1, 2]


def test_file_may_move_with_its_module(write_study, tmp_path, monkeypatch, capsys):
    write_study("read(HERE / 'height.txt')")
    assert run_cli(*FLAGS, "--workdir=run") == 0
    (tmp_path / "moved").mkdir()
    for name in ("study.py", "height.txt", "run"):
        shutil.move(name, "moved")
    monkeypatch.chdir("moved")
    monkeypatch.syspath_prepend(tmp_path / "moved")
    del sys.modules["study"]
    assert run_cli(*FLAGS, "--workdir=run") == 0
    assert "already finished" in capsys.readouterr().out
    (tmp_path / "moved/height.txt").write_text("2")
    assert run_cli(*FLAGS, "--workdir=run") == 1


def test_outputs_and_library_files_are_not_recorded(write_study, tmp_path):
    statement = """
def use_files(workdir):
    np.save("scratch.npy", 1), np.load("scratch.npy"), read(workdir / "config.json")
    inspect.getsource(read), mcvae.data.load(), __import__("unrelated".lower())
    pathlib.Path(np.__file__).read_text(), mcvae._core.numerics.jnp.arange(3).sum()
    with open("/dev/urandom", "rb"):
        return read()
"""
    (tmp_path / "unrelated.py").touch()
    write_study("use_files(workdir)", statement)
    (tmp_path / "analysis.json").write_text("0")
    __import__("study").read("analysis.json")
    assert run_cli(*FLAGS, "--workdir=run") == 0
    assert list(RunDirectory("run").read_config()["opened_files"]) == ["height.txt"]


@pytest.mark.parametrize(
    ("expression", "expected"), [("read_once()", "height.txt"), ("read(f'{config.seed}')", "1")]
)
def test_previous_read_is_recorded_only_if_it_may_be_cached(
    expression, expected, write_study, tmp_path
):
    write_study(expression)
    for seed in "01":
        (tmp_path / seed).write_text(seed)
        assert run_cli(*FLAGS, f"--seed={seed}", f"--workdir=run{seed}") == 0
    assert list(RunDirectory("run1").read_config()["opened_files"]) == [expected]


def test_file_edited_after_import_is_not_recorded_as_read(write_study, tmp_path):
    write_study("HEIGHT", "HEIGHT = read()")
    __import__("study")
    (tmp_path / "height.txt").write_text("22")
    assert run_cli(*FLAGS) == 0
    del sys.modules["study"]
    assert run_cli(*FLAGS) == 0
    assert [read_summary(path)["height"] for path in sorted(tmp_path.glob("runs/*"))] == [1, 22]


def test_edit_during_a_run_keeps_the_digest_as_read(write_study, write_module):
    write_study("__import__('os').system('echo 22 > height.txt') + HEIGHT", "HEIGHT = read()")
    assert run_cli(*FLAGS, "--workdir=run") == 0
    assert run_cli(*FLAGS, "--workdir=run") == 1
    write_module("height.txt", "1")
    assert run_cli(*FLAGS, "--workdir=run") == 0


def test_recorded_paths_cause_no_special_or_unbounded_read(write_study, tmp_path, capsys):
    write_study("read()")
    assert run_cli(*FLAGS, "--workdir=run") == 0
    os.mkfifo("pipe")
    with open("sparse", "wb") as file:
        file.truncate(opened_files.MAX_UNTRUSTED_BYTES + 1)
    record = json.loads((tmp_path / "run/config.json").read_text())
    record["opened_files"] = {name: ["0", None] for name in ("pipe", "/dev/zero", "sparse")}
    RunDirectory("run").write_json("config.json", record)
    assert run_cli(*FLAGS, "--workdir=run") == 1
    assert "the file /dev/zero and the file sparse have changed" in capsys.readouterr().err
    assert str(tmp_path / "sparse") not in [path for path, _ in opened_files._digests]


@pytest.mark.slow
def test_open_checks_model_files_without_the_data(write_module, tmp_path):
    source = """
import numpy as np
import mcvae

@mcvae.runs.with_defaults(hidden=(), latent_size=(1,), batch_size=4, steps=1, eval_particles=0)
class Config(mcvae.runs.TrainConfig):
    def load_data(self):
        return mcvae.data.from_arrays(np.load("rows.npy"))

    def build_model(self, statistics):
        np.load("prior.npy")
        return super().build_model(statistics)
"""
    write_module("configs.py", source)
    np.save("rows.npy", np.random.default_rng(0).random((20, 2)))
    np.save("prior.npy", 1)
    runs.train(__import__("configs").Config(), "run", show_progress=False)
    (tmp_path / "rows.npy").unlink()
    runs.load_run("run")
    np.save("prior.npy", 2)
    for open_function in (runs.load_run, runs.open_run):
        with pytest.raises(mcvae.UsageError, match=r"^the file prior\.npy has changed"):
            open_function("run")


@pytest.mark.parametrize("name", file_audit._INTERNAL_READERS)
def test_internal_reader_module_exists(name):
    assert importlib.util.find_spec(name) is not None
