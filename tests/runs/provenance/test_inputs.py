"""A result is reused only while its data, code and checkpoint are unchanged."""

import csv
import json
import os
import shutil

import numpy as np
import pytest
from cli_helpers import make_small_run_flags, read_summary, run_cli, snapshot_files

import mcvae
from experiments.cli import flags as flags_module
from experiments.sweep import plan
from mcvae import runs
from mcvae.runs.provenance import inputs, sources

INTEGRAL_FLAGS = (
    "--experiment=hit_or_miss",
    "--integrand=curve:f",
    "--a=0",
    "--b=1",
    "--c=1",
    "--num_samples=999",
)
DECODER = """
import flax.linen as nn

class Decoder(nn.Module):
    @nn.compact
    def __call__(self, z):
        return {} * nn.Dense(49)(z)
"""
EVALUATE_FLAGS = (
    "--experiment=evaluate",
    "--eval_particles=4",
    "--refined_particles=0",
    "--ais_examples=0",
)


@pytest.fixture
def simulate_upgrade(monkeypatch):
    def patch_digest():
        for module in (inputs, sources):
            monkeypatch.setattr(module, "compute_mcvae_digest", lambda: "newer")

    return patch_digest


@pytest.mark.slow
def test_edited_import_starts_a_new_run(write_module, tmp_path, capsys):
    write_module(
        "curve.py", "def f(x):\n    from lib import scale\n    return scale.HEIGHT + 0 * x\n"
    )
    write_module("lib/scale.py", "HEIGHT = 0.25")
    assert run_cli(*INTEGRAL_FLAGS) == 0
    (first,) = tmp_path.glob("runs/*")
    before = snapshot_files(first)

    write_module("lib/scale.py", "HEIGHT = 0.75")
    assert run_cli(*INTEGRAL_FLAGS, f"--workdir={first}") == 1
    assert "the module lib.scale has changed" in (error := capsys.readouterr().err)
    assert "--allow_changes" in error
    assert run_cli(*INTEGRAL_FLAGS) == 0
    (second,) = set(tmp_path.glob("runs/*")) - {first}
    assert read_summary(second)["integral"]["value"] == pytest.approx(0.75, abs=0.06)
    assert snapshot_files(first) == before
    assert run_cli(*INTEGRAL_FLAGS, f"--workdir={first}", "--allow_changes") == 0
    assert read_summary(first)["integral"] == read_summary(second)["integral"]


@pytest.mark.slow
def test_edited_decoder_rejects_old_weights(write_module, fast_flags, capsys):
    flags = *fast_flags, "--decoder=user_decoder:Decoder", "--workdir=run"
    write_module("user_decoder.py", DECODER.format("(z @ z)"))
    with pytest.raises(TypeError, match="dot_general") as error:
        run_cli(*flags, "--steps=5")
    assert "user_decoder.py" in [
        frame.path.name for frame in error.traceback if hasattr(frame.path, "name")
    ]

    write_module("user_decoder.py", DECODER.format(1))
    assert run_cli(*flags, "--steps=5") == 0
    write_module("user_decoder.py", DECODER.format(3))
    for command in ((*EVALUATE_FLAGS, "--checkpoint=run"), (*flags, "--steps=10")):
        assert run_cli(*command) == 1
        assert "the module user_decoder has changed" in capsys.readouterr().err
    with pytest.raises(mcvae.UsageError, match="allow_changes"):
        runs.load_run("run")
    with pytest.warns(mcvae.RunWarning, match="user_decoder has changed"):
        runs.load_run("run", allow_changes=True)


@pytest.mark.slow
def test_changed_checkpoint_invalidates_the_evaluation(fast_flags, run_copy, tmp_path, capsys):
    flags = *EVALUATE_FLAGS, f"--checkpoint={run_copy}", f"--workdir={tmp_path / 'ev'}"
    (run_copy / "checkpoints/20").rename(run_copy / "later")
    assert run_cli(*flags) == run_cli(*flags) == 0
    assert "already finished" in capsys.readouterr().out
    (run_copy / "later").rename(run_copy / "checkpoints/20")
    assert run_cli(*flags) == 1
    assert "the checkpoint has changed" in capsys.readouterr().err
    assert run_cli(*flags, "--allow_changes") == 0
    assert "after 20 steps" in read_summary(tmp_path / "ev")["answer"]


@pytest.mark.slow
def test_data_is_identified_by_content_not_path(fast_flags, digits, tmp_path, monkeypatch, capsys):
    (origin := tmp_path / "home").mkdir()
    monkeypatch.chdir(origin)
    np.save("x.npy", images := np.load(digits)["train"])
    assert run_cli(*fast_flags, "--steps=5", "--dataset=x.npy") == 0
    (directory,) = origin.glob("runs/*")
    os.utime("x.npy", (0, 0))
    shutil.copy("x.npy", tmp_path / "copy.npy")
    for name in ("x.npy", "../copy.npy"):
        assert run_cli(*fast_flags, "--steps=5", f"--dataset={name}") == 0
        assert "already finished" in capsys.readouterr().out

    monkeypatch.chdir(tmp_path)
    evaluate = *EVALUATE_FLAGS, f"--checkpoint={directory}", "--dry_run"
    assert run_cli(*evaluate) == 0
    (origin / "x.npy").unlink()
    np.save("other.npy", images[1:])
    assert run_cli(*evaluate, "--dataset=copy.npy") == 0
    for command, message in [
        (evaluate, "Name a copy with --dataset"),
        ((*evaluate, "--dataset=other.npy", "--allow_changes"), "is other data"),
        (
            (*fast_flags, "--steps=9", "--dataset=other.npy", f"--workdir={directory}"),
            "data has changed",
        ),
    ]:
        assert run_cli(*command) == 1
        assert message in capsys.readouterr().err


def test_upgrade_invalidates_the_result_but_opens_and_resumes(
    fast_flags, run_copy, simulate_upgrade, capsys
):
    simulate_upgrade()
    assert run_cli(*fast_flags, "--steps=20", f"--workdir={run_copy}") == 1
    assert "mcvae has changed" in capsys.readouterr().err
    with pytest.warns(mcvae.RunWarning, match="mcvae has changed"):
        runs.open_run(run_copy)
    assert run_cli(*fast_flags, "--steps=25", f"--workdir={run_copy}") == 0
    assert "warning: mcvae has changed" in capsys.readouterr().err
    (change,) = json.loads((run_copy / "config.json").read_text())["changes"]
    assert (change["step"], change["changed"]) == (20, ["mcvae"])


def test_upgrade_starts_a_new_default_directory(write_module, simulate_upgrade, tmp_path):
    flags = "--experiment=user_code:SQUARE", "--side=2"
    assert run_cli(*flags) == 0
    simulate_upgrade()
    assert run_cli(*flags) == run_cli(*flags) == 0
    first, second = sorted(tmp_path.glob("runs/*"))
    assert second.name == f"{first.name}-2"


@pytest.mark.slow
def test_sweep_tables_include_previous_runs(write_module, tmp_path):
    study = """
import mcvae
@mcvae.runs.with_defaults()
class Config(mcvae.runs.Settings):
    pass
def run(config, workdir):
    return mcvae.runs.Report("", "", summary={{"y": {} * config.seed}})
STUDY = mcvae.runs.Study("", Config, run)
"""

    def run_sweep(seeds):
        flags = (
            "--experiment=user_study:STUDY",
            f"--sweep=seed={seeds}",
            "--workers=1",
            "--workdir=all",
        )
        assert run_cli(*flags) == 0
        rows = csv.DictReader((tmp_path / "all/results.csv").read_text().splitlines())
        return [(row["status"], row["y"]) for row in rows], (
            tmp_path / "all/results.md"
        ).read_text()

    write_module("user_study.py", study.format(1.0))
    _, table = run_sweep("0,1")
    assert "| 2 | 0.5 \u00b1 0.5 |" in table and "12.7 for 2 seeds" in table
    rows, table = run_sweep("2")
    assert rows == [("finished", "0.0"), ("finished", "1.0"), ("finished", "2.0")]
    assert "| 3 | 1.0 \u00b1 0.6 |" in table
    write_module("user_study.py", study.format(2.0))
    assert run_sweep("3")[0] == [("stale", "")] * 3 + [("finished", "6.0")]


def test_sweep_identity_ignores_the_data_path(digits):
    identity = plan.make_sweep(
        flags_module.parse_command([*make_small_run_flags(digits), "--sweep=seed=0"])
    ).identity
    recorded = {"swept": ["seed"], "fixed": identity.fixed | {"dataset": "elsewhere.npz"}}
    assert identity.without_paths(recorded)["fixed"] == identity.identity()["fixed"]
