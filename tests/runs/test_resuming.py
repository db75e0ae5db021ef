"""Resuming a run after it is extended, stopped or killed."""

import json
import signal
import subprocess

import pytest
from cli_helpers import (
    make_small_run_flags,
    read_metrics,
    read_state,
    read_summary,
    run_cli,
    snapshot_files,
    start_cli_process,
    wait_for_exit,
    wait_until,
)
from helpers import assert_trees_equal

from mcvae.runs.storage import checkpoints
from mcvae.runs.trainer import Run
from mcvae.training.devices import Devices

pytestmark = pytest.mark.slow
STEPS = 300


@pytest.fixture(scope="module")
def uninterrupted_run(digits, tmp_path_factory):
    directory = tmp_path_factory.mktemp("uninterrupted")
    assert run_cli(*make_small_run_flags(digits), f"--steps={STEPS}", f"--workdir={directory}") == 0
    return directory


def assert_same_run(directory, uninterrupted_run):
    assert_trees_equal(read_state(directory), read_state(uninterrupted_run))
    assert read_metrics(directory) == read_metrics(uninterrupted_run)
    assert read_summary(directory)["test_nll"] == read_summary(uninterrupted_run)["test_nll"]


def test_run_writes_config_metrics_summary_and_report(uninterrupted_run):
    config = json.loads((uninterrupted_run / "config.json").read_text())
    assert (config["format_version"], config["device"], config["settings"]["estimator"]) == (
        3,
        str(Devices()),
        "nvil",
    )
    assert [row["step"] for row in read_metrics(uninterrupted_run)] == list(
        range(25, STEPS + 1, 25)
    )
    summary = read_summary(uninterrupted_run)
    assert (
        summary["test_elbo"]["value"] < -summary["test_nll"]["value"] < 0 < summary["ms_per_step"]
    )
    raw_variance, centered_variance, _ = (
        estimate["value"] for estimate in summary["gradient_variance"].values()
    )
    assert raw_variance > 3 * centered_variance
    assert (
        (uninterrupted_run / "report.html").read_text().count("data:image/png")
        == len(list(uninterrupted_run.glob("*.png")))
        == 5
    )


def test_extended_run_is_bit_exact(digits, uninterrupted_run, tmp_path):
    for steps in (110, STEPS):
        assert (
            run_cli(*make_small_run_flags(digits), f"--steps={steps}", f"--workdir={tmp_path}") == 0
        )
    assert_same_run(tmp_path, uninterrupted_run)


def test_killed_and_terminated_run_resumes_bit_exact(digits, uninterrupted_run, tmp_path, capsys):
    flags = *make_small_run_flags(digits), f"--steps={STEPS}", f"--workdir={tmp_path}"
    process = start_cli_process(*flags, "--checkpoint_seconds=0")
    wait_until(
        lambda: checkpoints.list_saved_steps(tmp_path) and list(tmp_path.glob("checkpoints/*tmp*")),
        process,
    )
    process.send_signal(signal.SIGSTOP)
    assert run_cli(*flags) == 1
    assert "in use by another process" in capsys.readouterr().err
    process.kill()
    wait_for_exit(process, -signal.SIGKILL)
    with (tmp_path / "metrics.jsonl").open("a") as file:
        file.write('{"step": 299}\n{"step": 3')

    last_step = checkpoints.list_saved_steps(tmp_path)[-1]
    process = start_cli_process(*flags, "--checkpoint_seconds=0")
    wait_until(lambda: checkpoints.list_saved_steps(tmp_path)[-1] > last_step, process)
    process.terminate()
    assert "Stopped" in wait_for_exit(process, 128 + signal.SIGTERM)
    assert run_cli(*flags) == 0
    assert_same_run(tmp_path, uninterrupted_run)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_signal_saves_a_checkpoint(number, digits, tmp_path, monkeypatch):
    log_metrics = Run.log_metrics
    monkeypatch.setattr(
        Run, "log_metrics", lambda run: (signal.raise_signal(number), log_metrics(run))[1]
    )
    assert run_cli(*make_small_run_flags(digits), f"--workdir={tmp_path}") == 128 + number
    assert 25 <= read_state(tmp_path).step <= 50


@pytest.mark.parametrize(
    ("flags", "status", "message"),
    [
        ([], 0, "already finished"),
        (["--seed=1"], 1, "seed=0, not 1"),
        (["--steps=10"], 1, "steps=300, not 10"),
        (["--experiment=vae"], 1, "experiment=nvil"),
        (["--sweep=seed=0,1"], 1, "experiment=nvil"),
    ],
)
def test_existing_run_is_never_overwritten(
    flags, status, message, digits, uninterrupted_run, capsys
):
    before = snapshot_files(uninterrupted_run)
    assert (
        run_cli(
            *make_small_run_flags(digits),
            f"--steps={STEPS}",
            f"--workdir={uninterrupted_run}",
            *flags,
        )
        == status
    )
    assert message in "".join(capsys.readouterr())
    assert snapshot_files(uninterrupted_run) == before


def test_full_disk_preserves_the_last_checkpoint(digits, uninterrupted_run, tmp_path):
    disk = tmp_path / "disk"
    disk.mkdir()
    if subprocess.run(
        ["unshare", "-rm", "mount", "-t", "tmpfs", "none", disk], capture_output=True
    ).returncode:
        pytest.skip("this user cannot mount a small disk")
    script = """
        mount -t tmpfs -o size=4m none "$0" && cp -r "$1" "$0/run"
        head -c 40k /dev/zero > "$0/spare"; cat /dev/zero > "$0/filler" 2> /dev/null; rm "$0/spare"
        shift; "$@"; status=$?
        cp -r "$0/run" "$0/../after"; exit $status
    """
    flags = *make_small_run_flags(digits), f"--steps={STEPS + 25}", f"--workdir={disk / 'run'}"
    output = wait_for_exit(
        start_cli_process(
            *flags,
            prefix=["unshare", "-rm", "sh", "-c", script, disk, uninterrupted_run],
        ),
        1,
    )
    assert "could not save step 325" in output
    assert "No space left on device" in output
    assert_trees_equal(read_state(tmp_path / "after"), read_state(uninterrupted_run))
