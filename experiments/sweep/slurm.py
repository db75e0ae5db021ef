"""Runs a sweep as a Slurm job array, with one task per run."""

import itertools
import re
import shlex
import shutil
import signal
import subprocess
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax

import mcvae
from mcvae._core.errors import UsageError
from mcvae.runs import signals
from mcvae.runs.lifecycle import Job
from mcvae.runs.storage import checkpoints

from ..cli import flags, messages, process
from .local import Errors, try_execute_pack

_POLL_SECONDS = 2
_TERMINAL_STATES = re.compile(
    "BOOT_FAIL|CANCELLED|COMPLETED|DEADLINE|FAILED|NODE_FAIL|OUT_OF_MEMORY|PREEMPTED|TIMEOUT"
)


def execute_jobs(jobs: Sequence[Job], launch: flags.LaunchOptions, workdir: Path) -> Errors:
    """Submits `jobs`, waits for them, and returns the error to report for each that fails."""
    try:
        import submitit
    except ImportError:
        raise UsageError("--executor=slurm needs the slurm extra: pip install submitit") from None
    if not shutil.which("sbatch"):
        raise FileNotFoundError("--executor=slurm needs Slurm's sbatch on the PATH")
    import_root = Path(mcvae.__file__).parent.parent  # For a clone that is not installed.
    executor = submitit.SlurmExecutor(workdir / "slurm", max_num_timeout=1000)
    executor.update_parameters(
        job_name="mcvae",
        partition=launch.slurm_partition,
        time=launch.slurm_minutes,
        cpus_per_task=launch.slurm_cpus,
        gres=f"gpu:{launch.slurm_gpus}" if launch.slurm_gpus else None,
        mem=f"{launch.slurm_memory_gb}G" if launch.slurm_memory_gb else None,
        array_parallelism=launch.workers or len(jobs),
        signal_delay_s=60,
        setup=[
            f"export PYTHONPATH={shlex.quote(str(import_root))}${{PYTHONPATH:+:$PYTHONPATH}}",
            # Since Slurm 22.05, srun does not inherit --cpus-per-task.
            f"export SRUN_CPUS_PER_TASK={launch.slurm_cpus}",
        ],
    )
    runner = _TaskRunner("gpu" if launch.slurm_gpus else None, launch.cache)
    tasks, array_ids = [], list[str]()
    with signals.defer_signals():
        for batch in itertools.batched(jobs, _query_max_array_size()):
            parameters: dict[str, Any] = {"requeue": True}
            if array_ids and launch.workers:  # The limit is per array, so arrays run in sequence.
                parameters["dependency"] = f"afterany:{array_ids[-1]}"
            executor.update_parameters(additional_parameters=parameters)
            try:
                tasks += executor.map_array(runner, batch)
            except submitit.core.utils.FailedJobError as error:
                _cancel_arrays(array_ids)
                cause = str(error).strip().partition("\n")[0]
                raise OSError(f"Slurm rejected the sweep: {cause}") from error
            array_ids.append(array_id := tasks[-1].job_id.partition("_")[0])
            print(f"Submitted Slurm job {array_id}; logs are in {workdir / 'slurm'}", flush=True)
        _wait_for_arrays(array_ids)
    return {
        job.workdir: f"Slurm task {task.job_id} ended early; see {task.paths.stderr}"
        for job, task in zip(jobs, tasks, strict=True)
    }


def _query_max_array_size() -> int:
    """Returns the maximum number of tasks per array: the cluster's limit, or Slurm's default."""
    result = subprocess.run(["scontrol", "show", "config"], capture_output=True, text=True)
    limits = re.findall(r"(?:MaxArraySize\s*=\s*|max_array_tasks=)(\d+)", result.stdout)
    return max(1, min(map(int, limits), default=1001))


def _wait_for_arrays(array_ids: list[str]) -> None:
    for array_id in array_ids:
        while _is_active(array_id):
            deadline = time.monotonic() + _POLL_SECONDS
            while time.monotonic() < deadline and not signals.get_received_signal():
                time.sleep(0.05)
            if signals.get_received_signal():
                _cancel_arrays(array_ids)
                time.sleep(_POLL_SECONDS)


def _cancel_arrays(array_ids: list[str]) -> None:
    if array_ids:
        subprocess.run(["scancel", "--quiet", *array_ids], check=False)


def _is_active(array_id: str) -> bool:
    """Queries squeue, since without an accounting database submitit cannot see a killed task."""
    command = ["squeue", "--noheader", "--states=all", "--format=%T", f"--jobs={array_id}"]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    if result.returncode:  # Slurm purges a job some time after it ends. Other errors are transient.
        return "Invalid job id" not in result.stderr and not signals.get_received_signal()
    return not all(map(_TERMINAL_STATES.fullmatch, result.stdout.split()))


class _TaskRunner:
    """Runs one job in a Slurm task. submitit calls `checkpoint` to requeue it."""

    def __init__(self, platform: str | None, use_cache: bool) -> None:
        self._platform, self._use_cache = platform, use_cache

    def __call__(self, job: Job) -> None:
        initial_steps = _list_saved_steps(job.workdir)
        try:
            with signals.handle_signals(signal.SIGUSR2), messages.shorten_warnings():
                process.configure_jax(job.config.platform or self._platform, self._use_cache)
                error = try_execute_pack([job], jax.devices())
        except signals.SignalExit as stop:
            if stop.signal != signal.SIGUSR2:
                raise
            # The time limit is near. Without a new checkpoint, a requeued task would repeat this.
            if _list_saved_steps(job.workdir) != initial_steps:
                signal.raise_signal(signal.SIGUSR2)  # submitit's handler now requeues the task.
                raise
            error = "the time limit expired before a new checkpoint; raise --slurm_minutes"
        if error:
            raise SystemExit(f"error: {error}")

    def checkpoint(self, job: Job) -> Any:
        import submitit

        return submitit.helpers.DelayedSubmission(self, job)


def _list_saved_steps(workdir: Path) -> dict[Path, list[int]]:
    """Returns the checkpoint steps of `workdir`, and of any model that a study trains in it."""
    paths = workdir, *workdir.glob("model*")
    return {path: steps for path in paths if (steps := checkpoints.list_saved_steps(path))}
