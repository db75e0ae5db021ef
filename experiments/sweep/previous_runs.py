"""Reads the runs that previous commands left in a sweep directory. Its tables include them."""

import dataclasses
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from mcvae.runs import Settings
from mcvae.runs.lifecycle import Job
from mcvae.runs.provenance import trust
from mcvae.runs.provenance.inputs import MCVAE_INPUT, InputsChangedError
from mcvae.runs.storage.directory import RunDirectory

from ..cli import flags, jobs, messages
from . import plan, results


class PreviousRun(NamedTuple):
    """A run with a `job` if the current command could have produced it, and else an `error`."""

    workdir: Path
    label: plan.Label
    job: Job | None
    error: str
    is_outdated: bool

    def read_outcome(self, errors: Mapping[Path, str]) -> results.Outcome:
        if self.job:
            return results.read_outcome(self.job, self.label, errors)
        return results.Outcome(self.workdir, None, self.label, "stale", self.error, {})


def read_runs(command: flags.Command, sweep: plan.Sweep) -> list[PreviousRun]:
    """Returns the runs in `sweep.workdir` that are not in `sweep`, checked against the inputs."""
    planned_paths = {job.workdir for job in sweep.jobs}
    paths = [path.parent for path in sorted(sweep.workdir.glob("*/config.json"))]
    return [_read_run(path, command, sweep) for path in paths if path not in planned_paths]


def get_outdated_jobs(runs: Sequence[PreviousRun]) -> list[Job]:
    """Returns jobs that evaluate `runs` again after a change to mcvae or an allowed change."""
    return [run.job.with_changes_allowed() for run in runs if run.job and run.is_outdated]


def _read_run(path: Path, command: flags.Command, sweep: plan.Sweep) -> PreviousRun:
    label, swept, message = dict[str, str](), sweep.identity.swept, ""
    try:
        saved: Any = RunDirectory(path).read_config()
        settings = {"experiment": saved["experiment"], **saved["settings"]}
        texts = {flags.get_flag_name(n): flags.format_flag_value(x) for n, x in settings.items()}
        saved_label = {name: texts[name] for name in swept if name in texts}
        label = plan.parse_directory_name(path.name, swept) or saved_label
        lengths = {name: texts[name] for name in plan.LENGTH_FLAGS if name in texts}
        trust_code = Settings.parse("trust_code", command.flag_texts.get("trust_code", "false"))
        trust.check_code_names(label, saved, path, trust_code)
        job = jobs.validate_job(
            Job(*jobs.parse_config(command.flag_texts | label | lengths, path), path)
        )
        is_outdated = _is_outdated(job)
    except Exception as error:
        if messages.is_bug(error):
            raise
        job, message, is_outdated = None, messages.format_error(error), False
    label = {name: label.get(name, "") for name in sweep.labels[0]}
    return PreviousRun(path, label, job, message, is_outdated)


def _is_outdated(job: Job) -> bool:
    strict_config = dataclasses.replace(job.config, allow_changes=False)
    try:
        dataclasses.replace(job, config=strict_config).get_cached_summary()
    except InputsChangedError as error:
        if error.changed != [MCVAE_INPUT] and not job.config.allow_changes:
            raise
        return True
    return False
