import os
import shutil
import subprocess
import tempfile
from pathlib import Path

import pytest
from cli_helpers import (
    make_small_run_flags,
    read_summary,
    snapshot_files,
    start_cli_process,
    wait_for_exit,
    wait_until,
)
from helpers import ROOT

from mcvae.runs.storage import checkpoints

CAN_RUN_SLURM = shutil.which("slurmctld") and os.geteuid() == 0
pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not CAN_RUN_SLURM, reason="needs Slurm's daemons, and root"),
]


@pytest.fixture
def prefix():
    """A command prefix that enters the network namespace of a private, one-node Slurm cluster."""
    with tempfile.TemporaryDirectory() as directory:
        unshare = "unshare", "--net", "--pid", "--mount-proc", "--kill-child"
        command = [*unshare, "sh", Path(__file__).with_name("slurm_node.sh"), directory]
        with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT) as node:
            try:
                wait_until(Path(directory, "ready").exists, node)
                nsenter = "nsenter", f"--net=/proc/{node.pid}/ns/net"
                yield [*nsenter, "env", f"SLURM_CONF={directory}/slurm.conf"]
            finally:
                node.kill()


def run_command(prefix, command):
    return subprocess.check_output([*prefix, *command.split()], text=True)


def test_array_survives_a_killed_task_and_a_time_limit(prefix, digits, tmp_path):
    flags = *make_small_run_flags(digits), "--estimator=rloo", "--steps=500", "--sweep=seed=0,1"
    flags += "--checkpoint_seconds=0", "--executor=slurm", f"--workdir={tmp_path}"
    process = start_cli_process(*flags, "--slurm_partition=absent", prefix=prefix)
    assert "Slurm rejected" in wait_for_exit(process, 1)

    process = start_cli_process(
        *flags, "--slurm_partition=main", prefix=prefix, cwd=tmp_path.parent
    )
    wait_until(lambda: checkpoints.list_saved_steps(tmp_path / "seed=0"), process)
    array_id = next(tmp_path.glob("slurm/*_0_0_log.out")).name.partition("_")[0]
    run_command(prefix, f"scancel --signal=KILL {array_id}_0")
    wait_until(lambda: checkpoints.list_saved_steps(tmp_path / "seed=1"), process)
    run_command(prefix, f"scancel --signal=USR2 {array_id}_1")
    wait_until(lambda: "PENDING" in run_command(prefix, "squeue --noheader --format=%T"), process)
    # By default, Slurm delays a requeued task by two minutes.
    run_command(prefix, f"scontrol update JobId={array_id}_1 StartTime=now")
    assert f"seed=0: Slurm task {array_id}_0 ended early" in wait_for_exit(process, 1)
    assert read_summary(tmp_path / "seed=1")["steps"] == 500

    finished_files = snapshot_files(tmp_path / "seed=1")
    assert "2 of 2 runs finished" in wait_for_exit(start_cli_process(*flags, prefix=prefix))
    assert snapshot_files(tmp_path / "seed=1") == finished_files


def test_long_sweep_uses_several_arrays_and_does_not_requeue_without_progress(prefix, tmp_path):
    flags = "--experiment=user_code:DEVICES", "--sweep=side=200,1,1.1", "--executor=slurm"
    process = start_cli_process(*flags, f"--workdir={tmp_path}", prefix=prefix, cwd=ROOT / "tests")
    wait_until((tmp_path / "side=200/started").exists, process)
    run_command(prefix, "scancel --signal=USR2 1_0")
    output = wait_for_exit(process, 1)
    assert output.count("Submitted Slurm job") == 2 and "2 of 3 runs finished" in output
    assert "raise --slurm_minutes" in (tmp_path / "slurm/1_0_0_log.err").read_text()
    assert read_summary(tmp_path / "side=1.1")["cores"] == 1
