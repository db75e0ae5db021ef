"""Expands --sweep and --sweep_file into jobs."""

import dataclasses
import hashlib
import itertools
import math
import re
import shlex
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from mcvae._core.errors import UsageError
from mcvae._core.settings import Settings, setting
from mcvae.runs.lifecycle import Job

from ..cli import flags, jobs
from ..support.trained_model import TrainedModelConfig

LENGTH_FLAGS = ("steps", "epochs")
_MAX_RUNS = 10_000

type Label = dict[str, str]  # The text of each swept flag in one run.


@dataclasses.dataclass(frozen=True)
class SweepIdentity(Settings):
    """What all commands that use one sweep directory must share. Swept values may differ."""

    swept: tuple[str, ...] = setting((), "The flags that vary.")
    fixed: Any = setting(None, "The settings that all runs share.")

    @classmethod
    def without_paths(cls, values: Mapping[str, Any]) -> dict[str, Any]:
        return {**values, "fixed": TrainedModelConfig.without_paths(values["fixed"] or {})}


@dataclasses.dataclass(frozen=True)
class Sweep:
    """The `jobs` of a sweep, with one of `labels` for each."""

    workdir: Path
    identity: SweepIdentity
    jobs: list[Job]
    labels: list[Label]

    def with_workdir(self, workdir: Path) -> "Sweep":
        jobs = [dataclasses.replace(job, workdir=workdir / job.workdir.name) for job in self.jobs]
        return dataclasses.replace(self, workdir=workdir, jobs=jobs)


def make_sweep(command: flags.Command) -> Sweep:
    """Returns the sweep of `command`, with the working directory as its `workdir`."""
    axes = [*_read_file_axes(command), *map(_parse_grid_axis, command.sweeps)]
    names = [name for axis in axes for name in dict.fromkeys(itertools.chain(*axis))]
    if duplicates := [name for name in names if names.count(name) > 1]:
        raise UsageError(f"--{duplicates[0]} is swept twice")
    if "platform" in names:
        raise UsageError("--platform cannot be swept; start one sweep for each platform")
    if "trust_code" in names:  # Otherwise a previous run's config.json could supply its value.
        raise UsageError("--trust_code cannot be swept; give it on the command line")
    if (count := math.prod(map(len, axes))) > _MAX_RUNS:
        raise UsageError(f"the sweep has {count:,} runs, above the limit of {_MAX_RUNS:,}")
    labels = [dict(itertools.chain(*map(dict.items, point))) for point in itertools.product(*axes)]
    workdir, jobs_by_run = command.launch.workdir, dict[Any, Job]()
    for label in labels:
        name = format_directory_name(label)
        run = jobs.parse_config(command.flag_texts | label, workdir and Path(workdir, name))
        if run in jobs_by_run:
            raise UsageError(f"{jobs_by_run[run].workdir} and {name} are the same run")
        jobs_by_run[run] = Job(*run, Path(name))

    experiment, config = next(iter(jobs_by_run))
    settings = config.identity() | {n: getattr(config, n) for n in config.paths(vars(config))}
    values = {"experiment": experiment} | {flags.get_flag_name(n): x for n, x in settings.items()}
    variable_names = (*names, *LENGTH_FLAGS)
    fixed = {n: values[n] for n in command.flag_texts if n in values and n not in variable_names}
    identity = SweepIdentity(swept=tuple(sorted(names)), fixed=fixed)
    labels = [{name: label.get(name, "") for name in names} for label in labels]
    return Sweep(Path(), identity, list(jobs_by_run.values()), labels)


def format_directory_name(label: Label) -> str:
    """Returns the name of the run directory of `label`. An escaped name ends in a hash."""
    text = ",".join(f"{name}={value}" for name, value in sorted(label.items())) or "run"
    name = re.sub(r"[^\w=,.+-]", "_", text, flags=re.ASCII)[:120]
    return name if name == text else f"{name}-{hashlib.sha256(text.encode()).hexdigest()[:8]}"


def parse_directory_name(name: str, swept_flags: Sequence[str]) -> Label | None:
    """Inverts `format_directory_name`. Returns None if `name` was truncated or escaped."""
    if not swept_flags or re.search(r"-[0-9a-f]{8}$", name):
        return None
    _, *parts = re.split(f"(?:^|,)({'|'.join(map(re.escape, swept_flags))})=", name)
    label = dict(zip(parts[::2], parts[1::2], strict=True))
    return label if format_directory_name(label) == name else None


def _parse_grid_axis(text: str) -> list[Label]:
    name, _, values = text.partition("=")
    if not values:
        raise UsageError(f"--sweep takes name=a,b,c, got {text!r}")
    return [{name.strip(): value.strip()} for value in values.split(",")]


def _read_file_axes(command: flags.Command) -> list[list[Label]]:
    """Returns one axis with a label per line of --sweep_file, or no axis without that flag."""
    if (path := command.launch.sweep_file) is None:
        return []
    experiments = [command.flag_texts["experiment"]] if "experiment" in command.flag_texts else []
    lines, labels = Path(path).expanduser().read_text("utf-8-sig", "replace").splitlines(), []
    for line_number, line in enumerate(lines, 1):
        try:
            line_command = flags.parse_command(shlex.split(line, comments=True), experiments)
            if line_command.sweeps or line_command.launch != flags.LaunchOptions():
                raise UsageError("only the experiment's settings can vary between runs")
        except ValueError as error:
            raise UsageError(f"{path}, line {line_number}: {error}") from error
        if line_command.flag_texts:
            labels.append(line_command.flag_texts)
    if not labels:
        raise UsageError(f"{path} lists no runs")
    return [labels]
