import csv
import os
import signal

import numpy as np
import psutil
import pytest
from cli_helpers import (
    make_small_run_flags,
    read_state,
    read_summary,
    run_cli,
    snapshot_files,
    start_cli_process,
    wait_for_exit,
    wait_until,
)
from helpers import assert_trees_close

from mcvae.runs.storage import checkpoints

pytestmark = pytest.mark.slow


def read_results(directory):
    return list(csv.DictReader((directory / "results.csv").read_text().splitlines()))


def test_sweep_survives_failures_and_resumes_only_unfinished_runs(
    digits, thread_workers, tmp_path, capsys
):
    sweep, single_run = tmp_path / "sweep", tmp_path / "single"
    killed_run, finished_run = (sweep / f"learning_rate=1e-2,seed={seed}" for seed in (0, 1))
    run_flags = *make_small_run_flags(digits), "--steps=200", "--estimator=rloo"
    flags = *run_flags, "--sweep=learning_rate=1e-2,1e38", "--sweep=seed=0,1", f"--workdir={sweep}"
    process = start_cli_process(*flags, "--workers=1", "--checkpoint_seconds=0")
    wait_until(lambda: checkpoints.list_saved_steps(killed_run), process)
    children = psutil.Process(process.pid).children()
    (worker,) = (child for child in children if "spawn_main" in str(child.cmdline()))
    worker.kill()
    assert "its process ended with status -9" in wait_for_exit(process, 1)
    statuses = [row["status"] for row in read_results(sweep)]
    assert statuses == ["failed", "finished", "diverged", "diverged"]

    finished_files = snapshot_files(finished_run)
    assert run_cli(*flags) == 1
    assert f"4 runs in {sweep}, 1 to do" in capsys.readouterr().out
    assert snapshot_files(finished_run) == finished_files
    elbos = [float(row["test_elbo"]) for row in read_results(sweep)[:2]]
    cells = (sweep / "results.md").read_text().splitlines()[2].split(" | ")
    mean, stderr = map(float, cells[2].split(" \u00b1 "))
    assert (mean, stderr) == pytest.approx((np.mean(elbos), np.ptp(elbos) / 2), abs=stderr / 2)
    assert "seed 0 diverged, seed 1 diverged" in (sweep / "results.tex").read_text()
    assert (sweep / "curves.png").exists()

    assert run_cli(*run_flags, "--learning_rate=1e-2", f"--workdir={single_run}") == 0
    assert_trees_close(read_state(killed_run), read_state(single_run), 1e-4)
    expected_elbo = read_summary(single_run)["test_elbo"]
    assert read_summary(killed_run)["test_elbo"] == pytest.approx(expected_elbo)


@pytest.mark.parametrize(
    ("send_signal", "signal_number"),
    [(os.kill, signal.SIGTERM), (os.killpg, signal.SIGINT)],
    ids=["sigterm_to_parent", "sigint_to_group"],
)
def test_signal_checkpoints_and_stops_every_worker(send_signal, signal_number, digits, tmp_path):
    flags = *make_small_run_flags(digits), "--estimator=rloo", "--steps=1000000"
    flags += "--sweep=seed=0,1,2", "--workers=2", f"--workdir={tmp_path}"
    process = start_cli_process(*flags, start_new_session=True)
    wait_until(
        lambda: sum(path.stat().st_size > 0 for path in tmp_path.glob("*/metrics.jsonl")) == 2,
        process,
    )
    children = psutil.Process(process.pid).children()
    send_signal(process.pid, signal_number)
    wait_for_exit(process, 128 + signal_number)
    _, remaining_children = psutil.wait_procs(children, 5)
    assert all(child.status() == psutil.STATUS_ZOMBIE for child in remaining_children)
    workdirs = list(tmp_path.glob("seed=*"))
    assert len(workdirs) == 2 and all(map(checkpoints.list_saved_steps, workdirs))
