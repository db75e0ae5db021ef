"""Validates a sweep, executes its pending jobs, and writes the results."""

import contextlib
import dataclasses
import itertools
import math
import sys
from pathlib import Path

from mcvae._core.errors import UsageError
from mcvae.runs import signals
from mcvae.runs.lifecycle import Job
from mcvae.runs.provenance.inputs import MCVAE_INPUT, InputsChangedError
from mcvae.runs.storage.directory import RunDirectory, find_reusable_directory
from mcvae.training import memory

from ..cli import flags, jobs, messages, process
from . import local, plan, previous_runs, results, slurm


def run_sweep(command: flags.Command) -> None:
    """Runs the sweep of `command`, and exits with status 1 if any of its runs fails."""
    launch, sweep = command.launch, plan.make_sweep(command)
    if launch.coordinator:
        raise UsageError("--coordinator distributes one run; for a sweep use --executor=slurm")
    uses_slurm = launch.executor == "slurm"
    # A login node has no accelerator, so each task checks its platform and memory.
    process.configure_jax("cpu" if uses_slurm else sweep.jobs[0].config.platform, launch.cache)
    task_bytes = math.inf if launch.slurm_gpus else (launch.slurm_memory_gb or math.inf) * 2**30
    with memory.override_limit(task_bytes) if uses_slurm else contextlib.nullcontext():
        sweep = _assign_workdir(_validate_sweep(sweep), launch.workdir)
        directory = RunDirectory(sweep.workdir)
        directory.check_compatible("sweep", sweep.identity)
        previous = previous_runs.read_runs(command, sweep)
    pending = _find_pending_jobs(sweep.jobs) + previous_runs.get_outdated_jobs(previous)

    print(f"{len(sweep.jobs)} runs in {sweep.workdir}, {len(pending)} to do", flush=True)
    if launch.dry_run:
        pending_paths = {job.workdir for job in pending}
        for job in sweep.jobs:
            print(f"  {job.workdir.name}: {'to do' if job.workdir in pending_paths else 'done'}")
        return
    with directory:
        directory.initialize_run("sweep", sweep.identity, launch.executor)
        execute_jobs = slurm.execute_jobs if uses_slurm else local.execute_jobs
        errors = execute_jobs(pending, launch, sweep.workdir) if pending else {}
        signals.raise_if_signaled()
        pairs = zip(sweep.jobs, sweep.labels, strict=True)
        outcomes = [results.read_outcome(job, label, errors) for job, label in pairs]
        previous_outcomes = [run.read_outcome(errors) for run in previous]
        print(results.write_results(directory, sweep, previous_outcomes + outcomes))
    print(f"Report: {sweep.workdir / 'report.html'}")
    if failures := [outcome for outcome in outcomes if outcome.error]:
        for outcome in failures:
            print(f"error: {outcome.workdir.name}: {outcome.error}", file=sys.stderr)
        raise SystemExit(1)


def _validate_sweep(sweep: plan.Sweep) -> plan.Sweep:
    """Returns `sweep` with validated jobs. Those that share a cached setup are consecutive."""
    validated_jobs = {}
    for job in itertools.chain(*jobs.group_by_setup(sweep.jobs)):
        try:
            validated_jobs[job] = jobs.validate_job(job)
        except Exception as error:
            if messages.is_bug(error):
                raise
            message = f"{job.workdir.name}: {messages.format_error(error)}"
            if "has no option" in str(error) and "estimator" in sweep.identity.swept:
                message += ". To give each estimator its own options, use --sweep_file"
            raise UsageError(message) from error
    return dataclasses.replace(sweep, jobs=[validated_jobs[job] for job in sweep.jobs])


def _assign_workdir(sweep: plan.Sweep, workdir: str | None) -> plan.Sweep:
    if workdir:
        return sweep.with_workdir(Path(workdir).expanduser())
    path = jobs.compute_default_path(sweep.jobs, "-sweep")
    path = find_reusable_directory(path, lambda p: _find_pending_jobs(sweep.with_workdir(p).jobs))
    return sweep.with_workdir(path)


def _find_pending_jobs(planned_jobs: list[Job]) -> list[Job]:
    """Returns the jobs with work left.

    If mcvae has changed, an unfinished sweep resumes and its finished runs are evaluated again.
    """
    unfinished_jobs, errors = [], {}
    for job in planned_jobs:
        try:
            unfinished_jobs += [job] if job.get_cached_summary() is None else []
        except InputsChangedError as error:
            if error.changed != [MCVAE_INPUT]:
                raise
            errors[job] = error
    if errors and not unfinished_jobs:
        raise next(iter(errors.values()))
    return unfinished_jobs + [job.with_changes_allowed() for job in errors]
