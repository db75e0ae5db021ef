"""absl flags, derived from the experiments' configs."""

import dataclasses
import difflib
import os
import re
import textwrap
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from absl import flags

from mcvae import ESTIMATORS
from mcvae._core.errors import UsageError
from mcvae._core.paths import to_local_path
from mcvae._core.settings import Settings, setting
from mcvae.runs import Training
from mcvae.samplers import SAMPLERS

from .registry import EXPERIMENTS, find_experiment


@dataclasses.dataclass(frozen=True)
class LaunchOptions(Settings):
    """The flags that control where and how a command runs. They never change a result."""

    workdir: str | None = setting(
        None, "The run directory. By default, one under runs/ named by a hash of the settings."
    )
    sweep_file: str | None = setting(None, "A file with the flags of one run on each line.")
    dry_run: bool = setting(False, "Validate and list the runs without starting them.")
    executor: str = setting("local", "Where a sweep runs.", choices=("local", "slurm"))
    workers: int | None = setting(
        None, "Concurrent workers. By default, one per core or per accelerator.", least=1
    )
    pack: int = setting(64, "Maximum runs vmapped into one program on an accelerator.", least=1)
    slurm_partition: str | None = setting(None, "The Slurm partition.")
    slurm_minutes: int = setting(240, "Task time limit; tasks save and requeue before it.", least=2)
    slurm_gpus: int = setting(0, "GPUs per task.", least=0)
    slurm_cpus: int = setting(1, "Cores per task.", least=1)
    slurm_memory_gb: int | None = setting(None, "Memory per task.", least=1)
    coordinator: str | None = setting(None, "host:port of the first of several processes, or auto.")
    num_processes: int | None = setting(None, "Processes that join the coordinator.", least=1)
    process_id: int | None = setting(None, "The index of this process among them.", least=0)
    cache: bool = setting(True, "Cache compiled programs in ~/.cache/mcvae.")
    traceback: bool = setting(False, "Print the traceback of an error.")
    version: bool = setting(False, "Print mcvae's version and exit.")

    def __post_init__(self) -> None:
        super().__post_init__()
        to_local_path(self.workdir or "")  # Rejects a URL before any data is loaded.


_BASE_SETTINGS = {field.name for field in dataclasses.fields(Settings)}
_LAUNCH_FIELDS = {
    f.name: f for f in dataclasses.fields(LaunchOptions) if f.name not in _BASE_SETTINGS
}
# A config's `objective` is a method, so the setting has a longer name than its flag.
_FLAG_NAMES = {"custom_objective": "objective"}
_DATA_DEFAULTS_HELP = (
    "Some defaults depend on the data if you supply it. A run's report lists all of its settings."
)
_SWEEP_HELP = "name=a,b,c runs each value. Repeat it for a grid."
_REGISTRIES: dict[str, Iterable[str]] = {"estimator": ESTIMATORS, "sampler": SAMPLERS}
_FLAGFILES = {path.stem: path for path in sorted(Path(__file__).parents[1].glob("configs/*.flags"))}


@dataclasses.dataclass(frozen=True)
class Command:
    """A parsed command line. `flag_texts` maps each experiment flag that it sets to its text."""

    flag_texts: dict[str, str]
    launch: LaunchOptions
    sweeps: list[str]
    help: bool


def get_flag_name(setting_name: str) -> str:
    return _FLAG_NAMES.get(setting_name, setting_name)


def format_flag_value(value: Any) -> str:
    """Returns the flag text that parses to the setting `value`."""
    if isinstance(value, tuple | list):
        return ",".join(map(str, value))
    return "" if value is None else str(value)


def replace_settings_with_flags(message: str) -> str:
    """Returns `message` with each setting in backticks written as its flag."""
    return re.sub(r"`(\w+)(=[^`]*)?`", lambda m: f"--{get_flag_name(m[1])}{m[2] or ''}", message)


def suggest_flag(flag: str, valid_flags: Iterable[str]) -> str:
    """Returns an error suffix that names the closest of `valid_flags`, or "" if none is close."""
    matches = difflib.get_close_matches(flag, list(valid_flags), 1, 0.75)
    return "".join(f"; did you mean --{name}?" for name in matches)


def parse_command(arguments: Sequence[str], experiments: Sequence[str] = ()) -> Command:
    """Parses the flags of built-in experiments, of those in `arguments`, and of `experiments`."""
    arguments = list(map(_resolve_bundled_flagfile, arguments))
    names = [*experiments, *_find_user_experiments(arguments), *EXPERIMENTS]
    configs = [find_experiment(name).config for name in names]
    fields = {get_flag_name(f.name): f for c in reversed(configs) for f in dataclasses.fields(c)}
    if reserved := sorted(set(fields) & {"experiment", "sweep", "help", *_LAUNCH_FIELDS}):
        raise UsageError(f"--{reserved[0]} is a flag of every experiment; rename your setting")
    values = _define_common_flags()
    for name, field in (fields | _LAUNCH_FIELDS).items():
        is_bool = field.type in (bool, "bool", bool | None)
        define_flag: Any = flags.DEFINE_bool if is_bool else flags.DEFINE_string
        define_flag(name, None, field.metadata.get("help", ""), flag_values=values)
    flags.DEFINE_bool("help", False, "List the flags.", short_name="h", flag_values=values)
    if positional := _parse_arguments(values, arguments):
        raise UsageError(f"unexpected argument {positional[0]!r}; flags are written --name=value")

    def get_texts(names: Iterable[str]) -> dict[str, str]:
        return {name: str(values[name].value) for name in names if values[name].present}

    options = {n: LaunchOptions.parse(n, text) for n, text in get_texts(_LAUNCH_FIELDS).items()}
    launch = LaunchOptions(**options)
    return Command(get_texts(["experiment", *fields]), launch, values.sweep, values.help)


def _define_common_flags() -> flags.FlagValues:
    values = flags.FlagValues()
    flags.DEFINE_string("experiment", "", "The experiment to run.", flag_values=values)
    flags.DEFINE_multi_string("sweep", [], _SWEEP_HELP, flag_values=values)
    return values


def _parse_arguments(values: flags.FlagValues, arguments: list[str], **options: bool) -> list[str]:
    """Parses `arguments` into `values`, and returns those that remain."""
    try:
        return values(["mcvae", *arguments], **options)[1:]
    except flags.UnrecognizedFlagError as error:
        name = error.flagname
        raise UsageError(f"there is no flag --{name}{suggest_flag(name, values)}") from None
    except (flags.Error, UnicodeDecodeError) as error:
        raise UsageError(error) from None


def _resolve_bundled_flagfile(argument: str) -> str:
    """Replaces NAME in --flagfile=NAME with a bundled file's path, unless NAME is a file."""
    flag, _, name = argument.partition("=")
    path = _FLAGFILES.get(name.removesuffix(".flags"))
    is_bundled = flag == "--flagfile" and path and not os.path.isfile(name)
    return f"{flag}={path}" if is_bundled else argument


def _find_user_experiments(arguments: list[str]) -> list[str]:
    """Returns each package.module:name in --experiment, or in a sweep over it."""
    _parse_arguments(values := _define_common_flags(), arguments, known_only=True)
    swept = [text.partition("=")[2] for text in values.sweep if text.startswith("experiment=")]
    names = ",".join([values.experiment, *swept]).split(",")
    return [name.strip() for name in names if ":" in name]


def format_help(name: str | None) -> str:
    """Returns the help of experiment `name`, or the list of experiments if it names none."""
    if name is None or not (name in EXPERIMENTS or ":" in name):
        lines = [f"  {n:12} {experiment.description}" for n, experiment in EXPERIMENTS.items()]
        header = "Run with --experiment=NAME, and add --help for its flags."
        footer = (
            "package.module:name runs your own experiment. --flagfile=NAME takes a file of flags, "
            f"or a bundled one: {', '.join(_FLAGFILES)}."
        )
        return "\n".join([header, "", *lines, "", textwrap.fill(footer, 96)])
    experiment = find_experiment(name)
    note = _describe_data_defaults(experiment) if isinstance(experiment, Training) else ""
    specific = map(_describe_flag, dataclasses.fields(experiment.config))
    common = [f"  --sweep=\n      {_SWEEP_HELP}", *map(_describe_flag, _LAUNCH_FIELDS.values())]
    lines = [experiment.description, note, *specific, "", "For every experiment:", *common]
    return "\n".join(lines)


def _describe_data_defaults(experiment: Training) -> str:
    defaults = experiment.config.defaults_for_digits
    text = " ".join(f"--{get_flag_name(n)}={format_flag_value(x)}" for n, x in defaults.items())
    digits_help = f"On the bundled digits the defaults are {text}. " if defaults else ""
    return textwrap.fill(digits_help + _DATA_DEFAULTS_HELP, 96) + "\n"


def _describe_flag(field: dataclasses.Field[Any]) -> str:
    choices = field.metadata.get("choices")
    text = field.metadata.get("help", "") + (f" One of: {' '.join(choices)}" if choices else "")
    if names := _REGISTRIES.get(field.name.removesuffix("s")):
        text += f" Built-in names: {' '.join(names)}"
    usage = f"  --{get_flag_name(field.name)}={format_flag_value(field.default)}\n"
    return usage + textwrap.indent(textwrap.fill(text, 90), " " * 6)
