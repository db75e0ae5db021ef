"""Data-dependent defaults for the settings that the user did not pass.

A run records them like other settings. Named benchmarks get none, so their protocol is unchanged.
"""

import dataclasses
import math
import os
import re
from collections.abc import Mapping, Set
from typing import Any, NamedTuple

import numpy as np

from mcvae.data import Dataset
from mcvae.data.folds import has_chance_duplicates
from mcvae.data.loading import is_user_data
from mcvae.data.readers import array_files
from mcvae.data.tables.columns import get_feature_columns
from mcvae.runs.config.data import DatasetReader, build_source_config, overrides_load_data
from mcvae.runs.config.training import TrainConfig
from mcvae.runs.provenance import trust
from mcvae.runs.storage.directory import RunDirectory

_MAX_CROSS_FIT_ROWS = 20_000
_MAX_VALIDATION_ROWS = 5000
_MAX_CROSS_FIT_COLUMNS = 300
_MIN_MIXTURE_ROWS = 500  # With fewer rows, a mixture prior imputes no better.
_PIXEL_NAME = re.compile(r"(pixel|px)[_ ]?\d+|\d+x\d+", re.IGNORECASE)
# With any of these, the user has chosen how the gradient is estimated.
_ESTIMATOR_SETTINGS = {
    *("estimator", "estimator_options", "latent", "num_samples", "sampler", "free_bits"),
    "custom_objective",
}
_MODULE_SETTINGS = {"encoder", "decoder"}
_MODEL_SETTINGS = {"model", "likelihood", "latent", *_MODULE_SETTINGS}


class DataSummary(NamedTuple):
    """The properties of the data that the defaults depend on. `row_count` excludes the test set."""

    row_count: int
    shape: tuple[int, ...]
    image_shape: tuple[int, ...]
    has_names: bool
    has_chance_duplicates: bool
    has_high_bit_depth: bool = False

    def is_table(self, fixed: Set[str]) -> bool:
        """Returns whether to model columns. Pixels are images unless `fixed` has "likelihood"."""
        return len(self.shape) == 1 and (not self.image_shape or "likelihood" in fixed)


def summarize_dataset(dataset: Dataset, path: str) -> DataSummary:
    """Returns the summary of `dataset`, which was read from `path`."""
    names = [column.name for column in get_feature_columns(dataset.schema)]
    side = math.isqrt(len(names))
    has_pixel_names = side >= 8 and side**2 == len(names) and all(map(_PIXEL_NAME.fullmatch, names))
    return DataSummary(
        len(dataset.train),
        dataset.train.shape[1:],
        (side, side) if has_pixel_names else (),
        bool(dataset.columns),
        has_chance_duplicates(dataset.train[:_MAX_CROSS_FIT_ROWS]),
        os.path.isdir(os.path.expanduser(path))
        and not all(0 <= bound <= 1 for bound in dataset.value_range()),
    )


def summarize_user_data(
    config_class: type[TrainConfig], overrides: Mapping[str, Any], reader: DatasetReader
) -> DataSummary | None:
    """Reads the data that `overrides` names with `reader`, and returns its summary.

    The result is None for a named dataset, and if `config_class` overrides `load_data`.
    """
    if overrides.get("dataset") is None or overrides_load_data(config_class):
        return None
    config = build_source_config(_get_settings(config_class, overrides))
    if reader.source is None and not is_user_data(config.dataset, config.data_dir):
        return None
    is_array = isinstance(reader.source, np.ndarray) and reader.source.dtype.kind in "buif"
    has_columns = not (config.image_shape or is_array or array_files.is_array_file(config.dataset))
    dataset = reader.read(dataclasses.replace(config, detect_columns=has_columns))
    return summarize_dataset(dataset, config.dataset)


def _get_settings(config_class: type[TrainConfig], overrides: Mapping[str, Any]) -> dict[str, Any]:
    names = (field.name for field in dataclasses.fields(TrainConfig))
    return {name: overrides.get(name, getattr(config_class, name)) for name in names}


def apply_data_defaults(
    config_class: type[TrainConfig],
    overrides: Mapping[str, Any],
    summary: DataSummary | None,
    workdir: str | os.PathLike[str] | None = None,
) -> dict[str, Any]:
    """Returns `overrides` plus defaults for the data. An existing `workdir` keeps its values."""
    # A subclass's defaults count as overrides.
    fields = dataclasses.fields(TrainConfig)
    fixed = {f.name for f in fields if getattr(config_class, f.name) != f.default} | set(overrides)
    values = _get_settings(config_class, overrides)
    candidates: Mapping[str, Any] = {}
    if summary:
        candidates = _choose_defaults(summary, fixed, values)
    elif values["dataset"] == TrainConfig.dataset and not fixed & _MODEL_SETTINGS:
        candidates = config_class.defaults_for_digits
    defaults = {name: x for name, x in candidates.items() if name not in fixed}
    record = RunDirectory(workdir).read_config() if defaults and workdir else None
    if record and record["experiment"] != "sweep":
        defaults = {name: x for name, x in record["settings"].items() if name in defaults}
        trust.check_code_names(defaults, record, workdir, overrides.get("trust_code", False))
    return {**defaults, **overrides}


def is_cross_fit_suitable(summary: DataSummary, fixed: Set[str], max_features: int) -> bool:
    """Returns whether the data is small enough to cross-fit, and no `fixed` setting conflicts."""
    conflicts = {"cross_fit", "validation", "validation_fraction", "model", *_ESTIMATOR_SETTINGS}
    is_small = summary.row_count <= _MAX_CROSS_FIT_ROWS and math.prod(summary.shape) <= max_features
    return is_small and not summary.has_chance_duplicates and not fixed & conflicts


def _choose_defaults(
    summary: DataSummary, fixed: set[str], values: Mapping[str, Any]
) -> dict[str, Any]:
    is_table, total_rows = summary.is_table(fixed), summary.row_count
    defaults: dict[str, Any] = {
        "image_shape": summary.image_shape if "likelihood" not in fixed else (),
        "detect_columns": is_table and summary.has_names,
        "fold_assignment": "content",  # Listed so that an existing run keeps its own value.
    }
    if summary.has_high_bit_depth and "model" not in fixed:
        defaults["likelihood"] = "gaussian"
    is_standard = not fixed & {*_ESTIMATOR_SETTINGS, "model"}
    fraction = values["validation_fraction"]
    if not fixed & {"validation", "validation_fraction"}:
        defaults["cross_fit"] = values["cross_fit"] or (
            is_table and is_cross_fit_suitable(summary, fixed, _MAX_CROSS_FIT_COLUMNS)
        )
        fraction = 0.2 if defaults["cross_fit"] else min(0.1, _MAX_VALIDATION_ROWS / total_rows)
        defaults["validation_fraction"] = fraction
    if fraction or values["validation"]:
        defaults["patience"] = 10
    validation_rows = max(2, round(fraction * total_rows)) if fraction > 0 else 0
    row_count = max(1, total_rows - values["validation"] - validation_rows)
    defaults["batch_size"] = min(values["batch_size"], row_count)
    has_other_likelihood = "likelihood" in fixed and values["likelihood"] != "columns"
    if not is_table or "model" in fixed or has_other_likelihood:
        return defaults

    batch_size = min(row_count, 64 if row_count <= _MAX_CROSS_FIT_ROWS else 256)
    defaults |= {"likelihood": "columns", "batch_size": batch_size, "hide_cells": 0.1}
    defaults |= {"learning_rate": 0.012, "schedule": "cosine", "weight_decay": 0.1}
    if "epochs" in fixed:
        steps = int((values["epochs"] or 0) * row_count) // batch_size
    else:
        defaults["steps"] = max(1200, min(row_count, 2000), 3 * row_count // batch_size)
        steps = values["steps"] if "steps" in fixed else defaults["steps"]
        defaults["log_every"] = max(100, steps // 20)
    if not fixed & _MODULE_SETTINGS:
        width = 64 if summary.shape[0] <= 32 and row_count <= _MAX_CROSS_FIT_ROWS else 128
        defaults |= {"encoder": "skip", "decoder": "skip", "activation": "gelu"}
        defaults["hidden"] = (width, width)
        defaults["latent_size"] = (min(summary.shape[0], 16),)
    if is_standard:
        defaults |= {"estimator": "iwae", "num_particles": 4, "kl_warmup": min(500, steps // 4)}
    if is_standard and total_rows >= _MIN_MIXTURE_ROWS and not fixed & {"prior", *_MODULE_SETTINGS}:
        defaults |= {"prior": "mixture", "num_components": 10}
    return defaults
