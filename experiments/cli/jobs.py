"""Builds jobs from flags, chooses their run directories, and executes them."""

import contextlib
import dataclasses
import functools
import re
import warnings
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import jax

from mcvae._core.errors import UsageError, UsageTypeError
from mcvae.runs import FinishedRun, Report, Study, TrainConfig, Training, defaults, lifecycle
from mcvae.runs.lifecycle import Job, PendingJob, Summary
from mcvae.runs.provenance import inputs
from mcvae.runs.provenance.sources import compute_digest
from mcvae.runs.setup import get_setup_key
from mcvae.runs.storage import migrations
from mcvae.runs.storage.directory import RunDirectory, find_reusable_directory, to_json
from mcvae.training.devices import Devices

from ..report import page, standard
from ..support import cache
from . import flags
from .registry import find_experiment


def is_training(job: Job) -> bool:
    return isinstance(find_experiment(job.experiment), Training)


def parse_config(
    flag_texts: Mapping[str, str], workdir: str | Path | None = None
) -> tuple[str, Any]:
    """Returns (experiment, config) for `flag_texts`. A run in `workdir` keeps its data defaults."""
    texts = dict(flag_texts)
    experiment = texts.pop("experiment", "")
    config_class = find_experiment(experiment).config
    names = {flags.get_flag_name(f.name): f.name for f in dataclasses.fields(config_class)}
    for flag in texts:
        if flag not in names:
            suggestion = flags.suggest_flag(flag, names)
            raise UsageError(f"--experiment={experiment} does not use --{flag}{suggestion}")
    overrides = {names[flag]: config_class.parse(names[flag], x) for flag, x in texts.items()}
    if issubclass(config_class, TrainConfig):
        data_summary = cache.summarize_data(config_class, overrides)
        overrides = defaults.apply_data_defaults(config_class, overrides, data_summary, workdir)
    return experiment, config_class(**overrides)


def validate_job(job: Job) -> Job:
    """Raises the errors that running `job` would raise for bad input, and adds its `inputs`."""
    if isinstance(experiment := find_experiment(job.experiment), Study):
        experiment.check(job.config)
    else:
        job.config.check_settings_used()
    return _add_input_digests(job, jax.devices())


def assign_default_workdir(job: Job) -> Job:
    """Returns `job` with a `workdir` under runs/ that is new or already holds this run."""
    path = compute_default_path([job])
    if not path.exists():
        # The hash changes when a release adds a setting, so the run may be under another name.
        for candidate in sorted(path.parent.glob(f"{path.name.rpartition('-')[0]}-*")):
            # Any error means that the directory is unreadable or holds another run.
            with contextlib.suppress(Exception), warnings.catch_warnings(action="ignore"):
                if resumed := _match_run(dataclasses.replace(job, workdir=candidate)):
                    return resumed
    path = find_reusable_directory(
        path, lambda p: dataclasses.replace(job, workdir=p).get_cached_summary()
    )
    return dataclasses.replace(job, workdir=path)


def compute_default_path(jobs: Sequence[Job], suffix: str = "") -> Path:
    """Returns a path under runs/ named by a hash of the settings and the inputs except mcvae."""
    content = [
        [job.experiment, job.config.identity(), {**job.inputs, inputs.MCVAE_INPUT: None}]
        for job in jobs
    ]
    stem = re.sub(r"[^\w.-]", "_", jobs[0].experiment, flags=re.ASCII)
    return Path("runs", f"{stem}{suffix}-{compute_digest(to_json(content))[:8]}")


def group_by_setup(jobs: Sequence[Job]) -> list[list[Job]]:
    """Groups the `jobs` that share a `TrainingSetup`, and so can run as one vmapped program."""
    groups: dict[Any, list[Job]] = {}
    for job in jobs:
        key = (job.experiment, get_setup_key(job.config)) if is_training(job) else job
        groups.setdefault(key, []).append(job)
    return list(groups.values())


def execute_jobs(jobs: Sequence[Job], devices: Sequence[Any], verbose: bool) -> None:
    """Runs or resumes `jobs`, which are one job or one group from `group_by_setup`."""
    experiment = find_experiment(jobs[0].experiment)
    # A worker may start long after the command did, and must record the inputs that it loads.
    jobs = [_add_input_digests(job, devices) for job in jobs]
    if isinstance(experiment, Study):
        work: lifecycle.JobRunner = functools.partial(_run_studies, experiment)
    else:
        setup = cache.build_setup(get_setup_key(jobs[0].config), tuple(devices))
        work = lifecycle.make_training_runner(
            setup, verbose, functools.partial(_report_training, experiment)
        )
    lifecycle.execute_jobs(jobs, work, Devices(devices))


def _match_run(job: Job) -> Job | None:
    """Returns the job that resumes `job.workdir`, if that holds the same run."""
    directory = RunDirectory(job.workdir)
    saved: Any = directory.read_config()
    config = migrations.inherit_fold_assignment(job.config, saved)
    directory.check_compatible(job.experiment, config)
    if not config.length().items() <= saved["settings"].items():  # A shorter run is compatible.
        return None
    job = _add_input_digests(dataclasses.replace(job, config=config), jax.devices())
    if set(inputs.find_changed_inputs(directory.read_inputs(), job.inputs)) - {inputs.MCVAE_INPUT}:
        return None
    # This raises an error for a result that an older mcvae finished.
    directory.get_cached_summary(dataclasses.replace(config, allow_changes=False), job.inputs)
    return job


def _add_input_digests(job: Job, devices: Sequence[Any]) -> Job:
    if isinstance(experiment := find_experiment(job.experiment), Study):
        data_digests = experiment.inputs(job.config)
    else:
        data_digests = cache.build_setup(get_setup_key(job.config), tuple(devices)).inputs
    digests = inputs.compute_run_digests(job.experiment, job.config, data_digests)
    return dataclasses.replace(job, inputs=digests)


def _run_studies(study: Study, pending_jobs: Sequence[PendingJob]) -> Iterator[Summary]:
    for job, directory in pending_jobs:
        assert directory is not None
        report = study.run(job.config, job.workdir)
        yield {"status": "finished", **_write_report(report, directory, job.config)}


def _report_training(experiment: Training, run: FinishedRun, directory: RunDirectory) -> Summary:
    return _write_report(experiment.report(run, standard.build_report(run)), directory, run.config)


def _write_report(report: Report, directory: RunDirectory, config: Any) -> Summary:
    """Writes `report` to `directory`, and returns its entries for summary.json."""
    if not isinstance(report, Report):
        raise UsageTypeError(f"an experiment must return an mcvae.runs.Report, got {report!r}")
    settings = {flags.get_flag_name(name): value for name, value in config.resolved().items()}
    page.write_page(report, directory, settings)
    return {"answer": report.answer, **report.summary}
