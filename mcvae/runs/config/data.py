"""The settings that select and split a run's data, and the functions that read it."""

import dataclasses
import enum
from collections.abc import Mapping
from typing import Any

from mcvae import data
from mcvae._core.errors import UsageError
from mcvae._core.settings import Settings, setting
from mcvae.data.loading import BENCHMARKS


class InMemorySource(enum.StrEnum):
    """What config.json records as the `dataset` of a run whose data was passed in memory."""

    DATA_FRAME = "(a DataFrame)"
    TABLE = "(a table)"
    ARRAY = "(an array)"

    @classmethod
    def classify(cls, data: Any) -> "InMemorySource":
        """Returns the member for the type of `data`."""
        if hasattr(data, "iloc"):
            return cls.DATA_FRAME
        return cls.TABLE if hasattr(data, "columns") else cls.ARRAY


def is_path(dataset: str) -> bool:
    """Returns whether `dataset` is identified by its content rather than by a benchmark's name."""
    return dataset not in BENCHMARKS


@dataclasses.dataclass(frozen=True)
class DataConfig(Settings):
    """The settings that select and split the data."""

    dataset: str = setting(
        "mnist_small",
        "mnist_small, a tensorflow-datasets name, a file, or a directory of images.",
        is_path=is_path,
    )
    data_dir: str | None = setting(None, "The directory of a named dataset.", affects_result=False)
    columns: tuple[str, ...] = setting((), "The columns of a CSV file to use; all by default.")
    drop_columns: tuple[str, ...] = setting((), "The columns of a CSV file to exclude.")
    label_column: str | None = setting(None, "The column of a CSV file that holds its labels.")
    decimal: str | None = setting(
        None, "A CSV file's decimal mark, if ambiguous.", choices=(".", ",")
    )
    header: bool | None = setting(None, "Whether a CSV file's first row names its columns.")
    missing_values: tuple[str, ...] = setting(
        (), "The markers of a missing cell, as in NA,-200. They replace the default markers."
    )
    detect_columns: bool = setting(False, "Infer each column's type; IDs and text pass through.")
    column_types: tuple[str, ...] = setting(
        (), "Overrides of the inferred types, as in age=real,zip=categorical,ref=id."
    )
    image_shape: tuple[int, ...] = setting(
        (), "Height, width and optional channels, to reshape rows or to resize images.", least=1
    )
    test_fraction: float = setting(
        0.2, "The fraction held out of data that has no test set.", least=0, below=1
    )
    validation_fraction: float = setting(
        0.0, "The fraction of the non-test data held out for validation.", least=0, most=0.5
    )
    split_seed: int = setting(0, "The seed of these splits, independent of --seed.", least=0)
    validation: int = setting(
        0, "Evaluate on this many held-out training examples instead of the test set.", least=0
    )
    conditional: bool = setting(False, "Condition the model on each example's label.")
    labeled: int | None = setting(
        None, "Keep only this many training labels, for semi-supervised learning.", least=0
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.validation == 1:
            raise UsageError("`validation` needs at least 2 examples for an error bar, got 1")
        if self.validation and self.validation_fraction:
            raise UsageError("give `validation` or `validation_fraction`, not both")
        if len(self.image_shape) not in (0, 2, 3):
            raise UsageError(f"`image_shape` is height,width[,channels], got {self.image_shape}")
        if invalid := [text for text in self.column_types if "=" not in text]:
            raise UsageError(f"`column_types` takes name=type, got {invalid[0]!r}")

    def load_data(self) -> data.Dataset:
        """Returns the dataset in its original units. The model does any scaling."""
        return self.prepare_dataset(read_dataset(self.get_source_config()))

    def get_source_config(self) -> "DataConfig":
        """Returns the settings that `read_dataset` uses, with defaults for all others."""
        return build_source_config(vars(self))

    def prepare_dataset(self, dataset: data.Dataset) -> data.Dataset:
        """Returns the result of `read_dataset` with its validation split and hidden labels."""
        if self.validation:
            dataset = dataset.for_validation(self.validation)
        if self.validation_fraction:
            dataset = self._split_validation(dataset)
        if self.labeled is not None:
            dataset = dataset.partly_labeled(self.labeled, self.split_seed)
        return dataset

    def _split_validation(self, dataset: data.Dataset) -> data.Dataset:
        return dataset.with_validation(self.validation_fraction, self.split_seed)


def build_source_config(settings: Mapping[str, Any]) -> DataConfig:
    """Returns a config of those `settings` that affect `read_dataset`, for use as a cache key."""
    unused_names = {"validation", "validation_fraction", "labeled"}
    unused_names |= {field.name for field in dataclasses.fields(Settings)}
    source_settings = {name: value for name, value in settings.items() if name not in unused_names}
    needs_labels = settings["conditional"] or settings["labeled"] is not None
    return DataConfig.from_dict(source_settings | {"conditional": needs_labels})


def read_dataset(config: DataConfig, source: Any = None) -> data.Dataset:
    """Reads the dataset that the source config `config` names, or else the in-memory `source`."""
    if source is None and config.dataset in InMemorySource:
        raise FileNotFoundError(f"it was {config.dataset.strip('()')} in memory")
    column_types = (text.rpartition("=") for text in config.column_types)
    return data.load(
        config.dataset if source is None else source,
        config.data_dir,
        header=config.header,
        missing_values=config.missing_values,
        column_types={name.strip(): kind.strip(' "').lower() for name, _, kind in column_types},
        detect_columns=config.detect_columns,
        image_shape=config.image_shape,
        columns=config.columns,
        drop_columns=config.drop_columns,
        decimal=config.decimal,
        label_column=config.label_column,
        need_labels=config.conditional,
        test_fraction=config.test_fraction,
        split_seed=config.split_seed,
    )


class DatasetReader:
    """Reads data once for both the choice of defaults and training.

    Args:
        source: An array or table in memory, in place of the config's `dataset`.
    """

    def __init__(self, source: Any = None) -> None:
        self.source = source
        self._datasets: dict[DataConfig, data.Dataset] = {}

    def read(self, source_config: DataConfig) -> data.Dataset:
        """Returns `read_dataset` of `source_config`, and caches it for the next call."""
        if source_config not in self._datasets:
            self.clear()
            self._datasets[source_config] = read_dataset(source_config, self.source)
        return self._datasets[source_config]

    def clear(self) -> None:
        """Clears the cache of `read`."""
        self._datasets.clear()

    def load(self, config: DataConfig) -> data.Dataset:
        """Returns `config.load_data()`, and clears the cache of `read`."""
        if overrides_load_data(type(config)):
            if self.source is not None:
                raise UsageError(f"{type(config).__name__} overrides load_data; pass no `data`")
            return config.load_data()
        self.read(source_config := config.get_source_config())
        return config.prepare_dataset(self._datasets.pop(source_config))


def overrides_load_data(config_class: type[DataConfig]) -> bool:
    """Returns whether `config_class` is a user's subclass that loads its own data."""
    return config_class.load_data is not DataConfig.load_data
