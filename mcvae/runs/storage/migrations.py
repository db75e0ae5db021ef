"""Format versions, and every conversion from an older format to the current one.

A `record` is the content of a config.json.
"""

import dataclasses
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from mcvae._core.errors import UsageError, emit_run_warning
from mcvae._core.settings import Settings
from mcvae.data import DataStatistics
from mcvae.estimators import ESTIMATORS
from mcvae.runs.config.training import TrainConfig
from mcvae.runs.provenance import inputs
from mcvae.runs.storage.checksummed_files import CHECKSUMS

FORMAT_VERSION = 3

_MUON_MOMENTUM = ".muon.inner_state.0.mu."
_OTHER_FOLD = re.compile(r"other_folds\.(\d+)\.(.*)")
_REBAR_ADDITIONS = re.compile(r"^estimator_state\.|\bcontrols\.baseline_1\.")


def migrate_config(record: dict[str, Any], directory: Path) -> dict[str, Any]:
    """Checks the version of `record`, read from `directory`, and migrates its settings."""
    if (version := record.get("format_version")) not in range(1, FORMAT_VERSION + 1):
        raise UsageError(
            f"{directory} has format version {version}, "
            f"and this mcvae reads versions 1 to {FORMAT_VERSION}"
        )
    if version != 1 and not (directory / CHECKSUMS).exists():  # Format 1 has no checksums.
        emit_run_warning(f"{directory} has no {CHECKSUMS}, so its files are not verified")
    if version == FORMAT_VERSION or "settings" not in record:
        return record
    settings = {name: _migrate_code_name(value) for name, value in record["settings"].items()}
    if settings.get("cross_fit"):
        settings["fold_assignment"] = "index"
    return record | {"settings": settings}


def migrate_statistics(data: dict[str, Any]) -> DataStatistics:
    """Parses `data`, the content of a data.json, and adds the fields that older formats lack."""
    schema = data.get("schema") or [{"name": n, "kind": "real"} for n in data.get("columns", ())]
    return DataStatistics.from_json({"format_version": 2, **data, "schema": schema})


def migrate_inputs(record: dict[str, Any], read_json: Callable[[str], Any]) -> inputs.Inputs:
    """Returns the input digests of `record`. For format 1 they come from its data.json."""
    if "inputs" in record:
        return record["inputs"]
    digests = {inputs.MCVAE_INPUT: "format 1"}
    if (data := read_json("data.json")) is not None:
        digests |= inputs.compute_data_digests(migrate_statistics(data))
        if np.any(data["shift"]):  # Its checksum was of the standardized examples.
            del digests["data"]
    return digests


def check_new_run(config: Settings) -> None:
    """Raises `UsageError` if `config`, for a new run, asks for the behavior of an older format."""
    if _has_index_folds(config):
        raise UsageError("`fold_assignment=index` only resumes a run of format 2")


def inherit_fold_assignment(config: TrainConfig, record: dict[str, Any]) -> TrainConfig:
    """Returns `config` with the `fold_assignment` of `record`, the run that it resumes."""
    assignment = record["settings"].get("fold_assignment")
    return dataclasses.replace(config, fold_assignment=assignment) if assignment else config


def has_legacy_statistics(config: TrainConfig, directory: Path) -> bool:
    """Returns whether to preserve data.json in `directory`: format 2's only record of its folds."""
    return _has_index_folds(config) and (directory / "data.json").exists()


def get_legacy_folds(config: TrainConfig, row_count: int) -> np.ndarray | None:
    """Returns the fold of each training row if `config` resumes format 2, or else None."""
    return assign_index_folds(row_count, config.folds) if _has_index_folds(config) else None


def assign_index_folds(row_count: int, fold_count: int) -> np.ndarray:
    """Returns format 2's fold of each training row. Its validation rows were fold 0."""
    return 1 + np.arange(row_count) % (fold_count - 1)


def migrate_arrays(
    arrays: dict[str, Any], version: int, template: dict[str, Any]
) -> dict[str, Any]:
    """Returns the `arrays` of a checkpoint of format `version`, in the current format.

    No stored number changes. `template` holds the arrays, or only the shapes, of a new run with
    the same settings.
    """
    if "opt_state.rate" in arrays:
        # The same moments and rate, where Optax's inject_hyperparams and chain keep them.
        arrays = {
            re.sub(r"^opt_state\.moments\.", "opt_state.inner_state.0.", n): x
            for n, x in arrays.items()
        }
        arrays["opt_state.hyperparams.learning_rate"] = arrays.pop("opt_state.rate")
        arrays["opt_state.count"] = arrays["opt_state.inner_state.2.count"] = arrays["step"]
    if version < 3:
        arrays = _unstack_folds(arrays, template)
    for name in [n for n in arrays if _MUON_MOMENTUM in n and n not in template]:
        # Muon updated matrices that are not weights. Adam gets their momentum, and its square.
        momentum = arrays.pop(name)
        arrays[name.replace(_MUON_MOMENTUM, ".adam.inner_state.0.mu.")] = momentum
        arrays[name.replace(_MUON_MOMENTUM, ".adam.inner_state.0.nu.")] = np.square(momentum)
    if version < 2 and "controls.control.log_temperature" in arrays:
        # rebar had no baseline or moving average. They start at 0, which is the same estimator.
        names = filter(_REBAR_ADDITIONS.search, template)
        arrays = {name: _initialize_baseline(name, template[name]) for name in names} | arrays
    return arrays


def migrate_progress(progress: dict[str, Any]) -> dict[str, Any]:
    """Returns `progress` in the current format. Format 1's "since_row" had only the objective."""
    values = progress["since_row"]
    values = {"objective": values} if isinstance(values, list) else values
    return {**progress, "seconds": progress["seconds"], "since_row": values}


def _has_index_folds(config: Settings) -> bool:
    return isinstance(config, TrainConfig) and config.fold_assignment == "index"


def _migrate_code_name(value: Any) -> Any:
    """Returns the setting `value`, with a built-in estimator's current module."""
    match = re.fullmatch(r"mcvae\.estimators\.\w+:(\w+)", str(value))
    if match is None or match[1] not in ESTIMATORS:
        return value
    return f"{ESTIMATORS[match[1]].__module__}:{match[1]}"


def _unstack_folds(arrays: dict[str, Any], template: dict[str, Any]) -> dict[str, Any]:
    """Unstacks the other folds' parameters, which format 2 stored in the first fold's controls."""
    unstacked = {name: x for name, x in arrays.items() if "controls.other_folds." not in name}
    for name, index, suffix in (m.group(0, 1, 2) for m in map(_OTHER_FOLD.match, template) if m):
        source = re.sub(r"\bparams\.", "controls.other_folds.", suffix, count=1)
        if source not in arrays:  # Muon left the stacked matrices to Adam.
            source = source.replace(_MUON_MOMENTUM, ".adam.inner_state.0.mu.")
        if source in arrays:
            unstacked[name] = arrays[source] if source == suffix else arrays[source][int(index)]
    return unstacked


def _initialize_baseline(name: str, initial: Any) -> np.ndarray:
    """Returns zeros, except for a hidden layer, which needs its `initial` weights to learn."""
    if ".hidden_" in name and isinstance(initial, np.ndarray):
        return initial
    return np.zeros(initial.shape, initial.dtype)
