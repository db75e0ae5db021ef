"""Opens a finished or stopped run, without its data and on any device."""

import dataclasses
import inspect
import os
from pathlib import Path
from typing import Any

import jax

from mcvae._core.errors import UsageError, emit_run_warning
from mcvae._core.formatting import flat_record
from mcvae._core.numerics import make_seed_key
from mcvae._core.settings import resolve_name
from mcvae.data import DataStatistics
from mcvae.models import Model, Params
from mcvae.models.protocol import uses_labels
from mcvae.objectives import ObjectiveFunction
from mcvae.runs.config.training import TrainConfig
from mcvae.runs.provenance import inputs, opened_files, sources, trust
from mcvae.runs.storage import checkpoints, migrations
from mcvae.runs.storage.directory import RunDirectory
from mcvae.training.step import TrainState, init_state


@dataclasses.dataclass(frozen=True, eq=False)
class SavedRun:
    """The content of a run directory.

    Attributes:
        config: Its settings.
        statistics: The statistics of its data.
        objective: Its objective, which holds its model.
        state: Its last checkpoint or, with `patience`, the best on validation data.
        metrics: The rows of metrics.jsonl.
    """

    config: TrainConfig
    statistics: DataStatistics
    objective: ObjectiveFunction
    state: TrainState
    metrics: list[dict[str, Any]]

    def __repr__(self) -> str:
        return f"<SavedRun at step {self.state.step}: {self.config!r}>"

    def records(self) -> list[dict[str, Any]]:
        """Returns a flat dict for each row of metrics, for `pandas.DataFrame`."""
        return [flat_record(row) for row in self.metrics]


def open_run(
    workdir: str | os.PathLike[str],
    config_class: type[TrainConfig] | None = None,
    allow_changes: bool = False,
    *,
    trust_code: bool = False,
) -> SavedRun:
    """Opens a run, and builds its model.

    Args:
        workdir: The run directory.
        config_class: The run's subclass of `TrainConfig`, if that cannot be imported by its name.
            Passing it is consent for that class and its defaults only.
        allow_changes: Whether to open it although its user code has changed since training.
        trust_code: Whether to import and run the code that the run's settings name, although this
            user account did not sign the run. Built-in names need no consent.

    Returns:
        The `SavedRun`, at its last valid checkpoint.
    """
    directory = RunDirectory(workdir)
    run = _restore_run(directory, config_class, allow_changes, trust_code)
    rows = directory.read_metrics_checked(int(run.state.step), run.config.log_every)
    return dataclasses.replace(run, metrics=rows)


def load_run(
    workdir: str | os.PathLike[str],
    config_class: type[TrainConfig] | None = None,
    allow_changes: bool = False,
    *,
    trust_code: bool = False,
) -> tuple[Model, Params]:
    """Loads a trained model.

    Args:
        workdir, config_class, allow_changes, trust_code: As for `open_run`.

    Returns:
        (model, params) from the last valid checkpoint.
    """
    run = _restore_run(RunDirectory(workdir), config_class, allow_changes, trust_code)
    return run.objective.model, run.state.params


def compute_checkpoint_digests(run: SavedRun) -> inputs.Inputs:
    """Returns the digests of the state and settings of `run`, and of the user's code in it."""
    arrays = checkpoints.flatten_state(run.state)
    checksum = checkpoints.compute_checksum(arrays, run.config.identity())
    return {"checkpoint": f"{checksum:08x}", **inputs.compute_code_digests(run.config)}


def _restore_run(
    directory: RunDirectory,
    config_class: type[TrainConfig] | None,
    allow_changes: bool,
    trust_code: bool,
) -> SavedRun:
    record = directory.read_config()
    if record is None or not checkpoints.list_saved_steps(directory.path):
        raise FileNotFoundError(f"{directory.path} is not a run directory with a checkpoint")
    needed_consent = _check_code(directory, record, config_class, allow_changes, trust_code)
    config_class = config_class or _import_config_class(record)
    # A config that has `trust_code` is not signed if it is trained again.
    settings = record["settings"] | {"allow_changes": False, "trust_code": needed_consent}
    for name in (*config_class.paths(settings), "data_dir"):
        settings[name] = settings[name] and _locate_path(settings[name], record, directory.path)
    config = config_class.from_resolved(settings)
    if (data := directory.read_json("data.json")) is None:
        raise FileNotFoundError(f"{directory.path} has no data.json")
    statistics = migrations.migrate_statistics(data)
    objective = config.objective(statistics)
    optimizer = config.build_optimizer(config.learning_rate, config.num_steps(statistics))
    example = statistics.blank_batch(config.conditional or uses_labels(objective.model))
    shapes = jax.eval_shape(
        lambda x: init_state(objective, optimizer, make_seed_key(0), x), example
    )
    template = TrainState.join_folds([shapes] * config.folds)
    restored = checkpoints.restore_checkpoint(directory.path, template)
    assert restored is not None
    if files := record.get("opened_files"):
        # Checks only the files that building the model has opened, so that no data is needed.
        digests = inputs.compute_code_digests(config)
        names = opened_files.find_changed_files(files, digests, 0, only_opened=True)
        _report_changes(directory, [f"file {name}" for name in names], allow_changes)
    return SavedRun(config, statistics, objective, restored.best_state or restored.state, [])


def _locate_path(name: str, record: dict[str, Any], directory: Path) -> str:
    """Resolves `name` against the run's working directory, or else an ancestor of `directory`."""
    roots = [*filter(None, [record.get("started_in")]), *directory.resolve().parents]
    paths = (Path(root, Path(name).expanduser()) for root in roots)
    match = next((path for path in paths if os.path.exists(path)), None)
    return name if match is None or match.resolve() == Path(name).resolve() else str(match)


def _check_code(
    directory: RunDirectory,
    record: dict[str, Any],
    config_class: type[TrainConfig] | None,
    allow_changes: bool,
    trust_code: bool,
) -> bool:
    """Rejects untrusted or changed code before importing it. Returns whether consent was needed."""
    class_name = config_class.class_name() if config_class else record.get("config_class")
    settings = record["settings"] | {"config_class": class_name}
    class_defaults = {f.name: f.default for f in dataclasses.fields(config_class or TrainConfig)}
    class_defaults["config_class"] = config_class and class_name
    saved_overrides = {
        name: value
        for name, value in settings.items()
        if (tuple(value) if isinstance(value, list) else value) != class_defaults.get(name)
    }
    needed_consent = trust.check_code_names(saved_overrides, record, directory.path, trust_code)
    digests = sources.compute_user_digests(trust.find_code_names(settings))
    digests[inputs.MCVAE_INPUT] = sources.compute_mcvae_digest()
    changed = inputs.find_changed_inputs(directory.read_inputs(), digests)
    _report_changes(directory, changed, allow_changes)
    return needed_consent


def _report_changes(directory: RunDirectory, changed: list[str], allow_changes: bool) -> None:
    if (
        user_inputs := [name for name in changed if name != inputs.MCVAE_INPUT]
    ) and not allow_changes:
        raise inputs.InputsChangedError(
            f"{inputs.format_changes(user_inputs)} since {directory.path} was trained; to use its "
            "weights anyway, add `allow_changes=True`",
            user_inputs,
        )
    if changed:
        emit_run_warning(f"{inputs.format_changes(changed)} since {directory.path} was trained")


def _import_config_class(record: dict[str, Any]) -> type[TrainConfig]:
    if (name := record.get("config_class")) is None:
        return TrainConfig
    try:
        config_class = resolve_name("config_class", name, {})
    except UsageError as error:
        raise UsageError(
            f"the run's settings are a {name}, which cannot be imported here; put its module on "
            "the path, or pass the class to open_run"
        ) from error
    if not (inspect.isclass(config_class) and issubclass(config_class, TrainConfig)):
        raise UsageError(f"{name} must be a subclass of TrainConfig")
    return config_class
