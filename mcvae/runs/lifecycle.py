"""The lifecycle of a run: lock its directory, do the remaining work, and write its summary last."""

import contextlib
import dataclasses
import os
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np

from mcvae._core.errors import UsageError
from mcvae.data.tables import columns
from mcvae.runs.config.data import DatasetReader, InMemorySource
from mcvae.runs.config.training import TrainConfig
from mcvae.runs.experiment import FinishedRun
from mcvae.runs.provenance import inputs
from mcvae.runs.provenance.inputs import Inputs
from mcvae.runs.setup import TrainingSetup
from mcvae.runs.storage import migrations
from mcvae.runs.storage.directory import RunDirectory
from mcvae.runs.trainer import Run, train_runs
from mcvae.training.devices import Devices
from mcvae.training.loop import Diverged

Summary = dict[str, Any]


@dataclasses.dataclass(frozen=True)
class Job:
    """A run of `experiment` in `workdir`. `inputs` holds the digests of its data and code."""

    experiment: str
    config: Any
    workdir: Path
    inputs: Inputs = dataclasses.field(default_factory=dict, compare=False)

    def get_cached_summary(self) -> Summary | None:
        """Returns the summary if the job is finished. Raises if `workdir` holds another run."""
        directory = RunDirectory(self.workdir)
        directory.check_compatible(self.experiment, self.config)
        return directory.get_cached_summary(self.config, self.inputs)

    def with_changes_allowed(self) -> "Job":
        """Returns a copy with `allow_changes`, which resumes even if its inputs have changed."""
        config = dataclasses.replace(self.config, allow_changes=True)
        return dataclasses.replace(self, config=config)


class PendingJob(NamedTuple):
    """An unfinished job and its locked run directory, which is None on all hosts but the first."""

    job: Job
    directory: RunDirectory | None


JobRunner = Callable[[Sequence[PendingJob]], Iterator[Summary]]


def execute_jobs(jobs: Sequence[Job], runner: JobRunner, devices: Devices) -> None:
    """Locks the directories of `jobs`, and writes the summaries that `runner` yields for them."""
    with contextlib.ExitStack() as locks:
        pending_jobs = [pending for job in jobs if (pending := _lock_job(job, locks, devices))]
        for (_, directory), summary in zip(pending_jobs, runner(pending_jobs), strict=True):
            if directory is not None:
                directory.update_config()
                directory.write_json("summary.json", summary)


def make_training_runner(
    setup: TrainingSetup,
    verbose: bool,
    report: Callable[[FinishedRun, RunDirectory], Summary] = lambda run, directory: {},
) -> JobRunner:
    """Returns a runner that trains jobs with `setup`. `report` may add entries to each summary."""

    def run_jobs(pending_jobs: Sequence[PendingJob]) -> Iterator[Summary]:
        runs = [Run(setup, job.config, directory) for job, directory in pending_jobs]
        for run, (job, _) in zip(runs, pending_jobs, strict=True) if verbose else ():
            suffix = f", resuming at step {run.step}" if run.step else ""
            print(f"{job.experiment} on {setup.dataset}, on {setup.devices}{suffix}", flush=True)
        if verbose and pending_jobs and setup.dataset.is_table and setup.statistics.schema:
            print("Its columns, which column_types can override:")
            print(columns.format_columns(setup.statistics.schema), flush=True)
        train_runs(runs, verbose)
        for run in runs:
            setup.check_signals()
            summary = run.compute_summary()
            if run.directory is not None and not run.divergence:
                summary = summary | report(run.to_finished_run(summary), run.directory)
            yield summary

    return run_jobs


def raise_if_diverged(summary: Summary) -> None:
    """Raises `Diverged` if `summary` is that of a diverged run."""
    if summary["status"] == "diverged":
        raise Diverged(summary["diverged_at"])


def train(
    config: TrainConfig,
    workdir: str | os.PathLike[str],
    show_progress: bool = True,
    *,
    data: Any = None,
) -> Summary:
    """Trains or resumes a run, without writing a report.

    Args:
        config: The run's settings.
        workdir: The run directory.
        show_progress: Whether to print progress.
        data: An array or a table in memory, used instead of the config's `dataset`.

    Returns:
        The content of summary.json.

    Raises:
        Diverged: If the objective or the parameters become non-finite.
        UsageError: If the run's data or code has changed, unless `config.allow_changes` is set.
    """
    if data is not None:
        config = dataclasses.replace(config, dataset=InMemorySource.classify(data).value)
    return read_and_train(config, DatasetReader(data), workdir, show_progress)


def read_and_train(
    config: TrainConfig, reader: DatasetReader, workdir: str | os.PathLike[str], show_progress: bool
) -> Summary:
    """Implements `train`, with the data that `reader` loads."""
    if (record := RunDirectory(workdir).read_config()) is None:
        config.check_settings_used()
    else:
        config = migrations.inherit_fold_assignment(config, record)
    setup = TrainingSetup(config, dataset=reader.load(config))
    setup.validate()
    digests = inputs.compute_run_digests("train", config, setup.inputs)
    job = Job("train", config, Path(workdir).expanduser(), digests)
    execute_jobs([job], make_training_runner(setup, show_progress), setup.devices)
    raise_if_diverged(summary := RunDirectory(workdir).read_json("summary.json"))
    return summary


def _lock_job(job: Job, locks: contextlib.ExitStack, devices: Devices) -> PendingJob | None:
    """Locks the directory of `job` on the first host. Returns None if `job` is finished."""
    rejected, finished, unfinished = range(3)
    if jax.process_index():
        if (status := devices.broadcast_from_first_host(np.int32(rejected))) == rejected:
            raise UsageError("the first process rejected the run; see its message")
        return PendingJob(job, None) if status == unfinished else None
    status = rejected
    try:
        directory = locks.enter_context(RunDirectory(job.workdir))
        has_work = directory.initialize_run(job.experiment, job.config, str(devices), job.inputs)
        status = unfinished if has_work else finished
    finally:
        devices.broadcast_from_first_host(np.int32(status))
    return PendingJob(job, directory) if status == unfinished else None
