"""Opening a run imports no code without a signature or consent."""

import concurrent.futures
import json
import os
import pickle
import shutil
import sys

import numpy as np
import pytest
from cli_helpers import (
    run_cli,
)

import mcvae
from experiments.cli.flags import parse_command
from experiments.sweep import plan
from mcvae import runs, training
from mcvae.runs.provenance import trust
from mcvae.runs.storage.directory import RunDirectory

USER_MODULE = """
import mcvae

@mcvae.runs.with_defaults()
class Config(mcvae.runs.TrainConfig):
    pass

@mcvae.runs.with_defaults(estimator="user_module:estimator")
class EstimatorConfig(mcvae.runs.TrainConfig):
    pass

estimator = mcvae.rloo
STUDY = mcvae.runs.Study("", mcvae.runs.Settings, lambda config, path: mcvae.runs.Report("", ""))
class Likelihood(mcvae.models.GaussianLikelihood):
    pass
"""


@pytest.fixture(autouse=True)
def user_module(write_module):
    write_module("user_module.py", USER_MODULE)


def edit_config(directory, sign=False, **changes):
    record = json.loads((directory / "config.json").read_text())
    for name, value in changes.items():
        (record if name in record else record["settings"])[name] = value
    if sign:
        record["signature"] = trust.compute_signature(record)
    RunDirectory(directory).write_json("config.json", record)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *((name, "user_module:x") for name in ("config_class", "model", "encoder", "decoder")),
        *((name, "user_module:x") for name in ("prior", "likelihood", "estimator", "sampler")),
        ("custom_objective", "user_module.submodule:x"),
        ("track_variance", ["own", "user_module:estimator"]),
        ("model_options", ["block=user_module:x"]),
        ("model", "mcvae.runs.storage.directory:os.system"),
        ("model", "mcvae._core.settings:resolve"),
    ],
)
def test_unsigned_code_is_rejected_before_import(run_copy, name, value):
    edit_config(run_copy, trust_code=True, **{name: value})
    code_name = (value[-1] if isinstance(value, list) else value).removeprefix("block=")
    for open_function in (runs.open_run, runs.load_run, mcvae.Autoencoder.load):
        with pytest.raises(mcvae.UsageError, match=f"{code_name}.*trust_code"):
            open_function(run_copy)
    assert "user_module" not in sys.modules


@pytest.mark.parametrize("value", ["user_module:", "user_module:1", "user_module: x"])
def test_malformed_name_imports_nothing(run_copy, value):
    edit_config(run_copy, estimator=value)
    with pytest.raises(mcvae.UsageError, match=r"must be package\.module:name"):
        runs.open_run(run_copy)
    assert "user_module" not in sys.modules


def test_builtin_names_and_data_need_no_consent(run_copy):
    edit_config(run_copy, estimator="mcvae:rloo", drop_columns=["user_module:x"])
    assert runs.open_run(run_copy).config.estimator == "mcvae:rloo"


def test_signature_is_valid_for_one_account_and_content(run_copy, tmp_path, monkeypatch):
    assert trust.is_signed(RunDirectory(run_copy).read_config())
    edit_config(run_copy, sign=True, config_class="user_module:Config")
    assert type(runs.open_run(run_copy).config).__name__ == "Config"
    with monkeypatch.context() as patch:
        patch.setenv("XDG_DATA_HOME", str(tmp_path / "other_account"))
        with pytest.raises(mcvae.UsageError, match="trust_code"):
            runs.open_run(run_copy)
    edit_config(run_copy, seed=1)
    (run_copy / ".checksums").unlink()
    with pytest.raises(mcvae.UsageError, match="trust_code"), pytest.warns(mcvae.RunWarning):
        runs.open_run(run_copy)


def test_signed_run_does_not_import_a_changed_module(run_copy):
    edit_config(
        run_copy, sign=True, config_class="user_module:Config", inputs={"module user_module": ""}
    )
    with pytest.raises(mcvae.UsageError, match="module user_module has changed"):
        runs.open_run(run_copy)
    assert "user_module" not in sys.modules


def test_config_class_is_consent_for_that_class_only(run_copy):
    import user_module

    edit_config(run_copy, config_class="absent:Config", estimator="user_module:estimator")
    assert runs.open_run(run_copy, user_module.EstimatorConfig).state.step == 20
    with pytest.raises(mcvae.UsageError, match="code user_module:estimator, and"):
        runs.open_run(run_copy, user_module.Config)


def test_consent_never_creates_a_signature(run_copy, tmp_path):
    edit_config(run_copy, estimator="user_module:estimator")
    model = pickle.loads(pickle.dumps(mcvae.Autoencoder.load(run_copy, trust_code=True)))
    model.save(tmp_path / "saved")
    with pytest.raises(mcvae.UsageError, match="trust_code"):
        mcvae.Autoencoder.load(tmp_path / "saved")
    with RunDirectory(tmp_path / "retrained") as directory:
        directory.initialize_run("train", model.run_.config, "cpu")
    assert not trust.is_signed(directory.read_config())


@pytest.mark.parametrize("experiment", ["evaluate", "apply"])
def test_checkpoint_flag_needs_consent(run_copy, experiment, capsys):
    edit_config(run_copy, config_class="user_module:Config")
    flags = f"--experiment={experiment}", f"--checkpoint={run_copy}", "--dry_run"
    assert run_cli(*flags) == 1
    assert "--trust_code" in capsys.readouterr().err
    assert "user_module" not in sys.modules
    assert run_cli(*flags, "--trust_code") == 0


def test_resume_imports_no_code_from_an_unsigned_workdir(run_copy, tmp_path, capsys):
    np.save(tmp_path / "table.npy", np.random.default_rng(0).normal(size=(40, 3)))
    edit_config(run_copy, likelihood="user_module:Likelihood")
    assert run_cli("--experiment=vae", "--dataset=table.npy", f"--workdir={run_copy}") == 1
    assert "user_module:Likelihood, and is not signed" in capsys.readouterr().err
    assert "user_module" not in sys.modules


def test_sweep_imports_no_code_from_an_unsigned_run(run_copy, tmp_path):
    flags = "--sweep=experiment=hit_or_miss", "--workdir=sweep", "--dry_run"
    with RunDirectory(tmp_path / "sweep") as directory:
        directory.initialize_run("sweep", plan.make_sweep(parse_command(flags)).identity, "local")
    edit_config(
        shutil.copytree(run_copy, tmp_path / "sweep/copied"), experiment="user_module:STUDY"
    )
    assert run_cli(*flags) == 0
    assert "user_module" not in sys.modules
    assert run_cli(*flags, "--trust_code") == 0
    assert "user_module" in sys.modules


def test_key_is_private_and_created_once(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path / "data"))
    with concurrent.futures.ThreadPoolExecutor(8) as pool:
        (signature,) = set(pool.map(trust.compute_signature, [{}] * 8))
    (key_path,) = (tmp_path / "data/mcvae").iterdir()
    assert key_path.stat().st_mode & 0o777 == 0o600
    key_path.chmod(0o644)
    assert not trust.is_signed({"signature": signature})


def test_runs_without_a_key_file_are_trusted_only_in_process(monkeypatch):
    monkeypatch.setenv("XDG_DATA_HOME", os.devnull)
    record = {"signature": trust.compute_signature({})}
    assert trust.is_signed(record)
    monkeypatch.setattr(trust, "_PROCESS_KEY", b"another process")
    assert not trust.is_signed(record)


def test_load_never_calls_a_function_named_as_decoder(finished_run, tmp_path):
    directory = shutil.copytree(finished_run, tmp_path / "run")
    config = json.loads((directory / "config.json").read_text())
    config["settings"]["decoder"] = "builtins:print"
    RunDirectory(directory).write_json("config.json", config)
    with pytest.raises(ValueError, match="must be a Flax Linen module"):
        training.load_run(directory, trust_code=True)
