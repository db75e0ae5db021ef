"""Data, setups and runs that a command loads once. Files may change, so `main` clears them."""

import dataclasses
import functools
from collections.abc import Mapping
from typing import Any

from mcvae import runs
from mcvae.data import Dataset
from mcvae.runs import DataConfig, SavedRun, Settings, TrainConfig, defaults
from mcvae.runs.config.data import DatasetReader, overrides_load_data
from mcvae.runs.setup import TrainingSetup
from mcvae.training.devices import Devices

_reader = DatasetReader()
_open_run = functools.lru_cache(maxsize=2)(runs.open_run)
_load_dataset = functools.lru_cache(maxsize=2)(_reader.load)
_summaries: dict[Any, defaults.DataSummary | None] = {}


def open_run(workdir: str, config: Settings) -> SavedRun:
    """Returns the run in `workdir`, opened with `allow_changes` and `trust_code` of `config`."""
    return _open_run(workdir, None, config.allow_changes, trust_code=config.trust_code)


@functools.lru_cache(maxsize=8)
def build_setup(config: TrainConfig, devices: tuple[Any, ...]) -> TrainingSetup:
    """Returns the validated setup of `config` on `devices`."""
    setup = TrainingSetup(config, Devices(devices), load_dataset(config))
    setup.validate()
    return setup


def summarize_data(
    config_class: type[TrainConfig], overrides: Mapping[str, Any]
) -> defaults.DataSummary | None:
    """Returns `defaults.summarize_user_data`, which runs once for each distinct source."""
    names = (field.name for field in dataclasses.fields(DataConfig) if field.name != "seed")
    if (key := (config_class, *map(overrides.get, names))) not in _summaries:
        _summaries[key] = defaults.summarize_user_data(config_class, overrides, _reader)
    return _summaries[key]


def load_dataset(config: TrainConfig) -> Dataset:
    """Returns the data of `config`, shared by configs that agree on what `load_data` reads."""
    if not overrides_load_data(type(config)):
        settings: Any = vars(DataConfig.from_dict(vars(config))) | {"seed": 0}
        names = "likelihood", "model", "cross_fit", "fold_assignment"
        config = TrainConfig(**settings, **{name: getattr(config, name) for name in names})
    return _load_dataset(config)


def clear_caches() -> None:
    for function in (_open_run, build_setup, _load_dataset):
        function.cache_clear()
    _summaries.clear()
    _reader.clear()
