"""Loads a data set by name or path."""

import dataclasses
import functools
import os
from collections.abc import Mapping, Sequence
from importlib import resources
from pathlib import Path
from typing import Any

from mcvae._core.errors import UsageError
from mcvae._core.paths import to_local_path
from mcvae.data import sources
from mcvae.data.dataset import Dataset, from_arrays
from mcvae.data.labels import LabelError
from mcvae.data.readers import array_files, mnist_files, prepared_tfds
from mcvae.data.readers.array_files import Splits
from mcvae.data.readers.options import ReadOptions
from mcvae.data.tables.columns import Column, get_feature_columns

BENCHMARKS = ("mnist_small", *mnist_files.IMAGE_FILES)


def load(
    name: Any = "mnist_small",
    data_dir: str | os.PathLike[str] | None = None,
    *,
    columns: Sequence[str] = (),
    drop_columns: Sequence[str] = (),
    decimal: str | None = None,
    label_column: str | None = None,
    header: bool | None = None,
    column_types: Mapping[str, str] | None = None,
    detect_columns: bool = False,
    image_shape: Sequence[int] = (),
    missing_values: Sequence[str | float] = (),
    need_labels: bool = False,
    test_fraction: float = 0.2,
    split_seed: int = 0,
) -> Dataset:
    """Loads a data set, with any class labels that are stored with its examples.

    Args:
        name: `mnist_small`, a tensorflow-datasets image set, a .npy, .npz, idx, CSV or Parquet
            file, a directory of images, a DataFrame, or an array.
        data_dir: The directory of a named data set.
        columns: The columns of a table to use; all by default.
        drop_columns: The columns to exclude.
        decimal: A table's decimal mark, if it is ambiguous.
        label_column: The column of a table that holds its labels.
        header: Whether a table's first row names its columns, if that is ambiguous.
        column_types: The kinds of some columns, by name.
        detect_columns: Whether to infer the kinds of the other columns. If not, they are real.
        image_shape: (height, width) or (height, width, channels), for rows of pixels or to resize
            the images of a directory.
        missing_values: The markers of a missing cell. They replace a text file's default markers.
        need_labels: Whether to download a named data set's labels if they are absent, and to raise
            an error for labels that are not classes. Otherwise such data has no labels.
        test_fraction: The fraction held out of data with no test set.
        split_seed: The seed of that split.

    Returns:
        The `Dataset`.

    >>> print(load())
    mnist_small (5,000 training and 1,000 test examples of 28x28x1)
    """
    options = ReadOptions(
        columns=columns,
        drop_columns=drop_columns,
        decimal=decimal,
        label_column=label_column,
        header=header,
        column_types=column_types or {},
        detect_columns=detect_columns,
        image_shape=image_shape,
        missing_values=list(map(str, missing_values)),
    )
    if not isinstance(name, str | os.PathLike):
        name, source = "the data", sources.read_source(name, options)
    elif is_user_data(name := os.fspath(name), data_dir):
        source = sources.read_source(name, options)
    else:
        source = _read_named_dataset(name, data_dir, need_labels)
    splits, schema = _convert_to_splits(name, source, options)
    names = () if isinstance(source, Splits) else tuple(c.name for c in get_feature_columns(schema))
    build_dataset = functools.partial(
        from_arrays, name=name, columns=names, test_fraction=test_fraction, seed=split_seed
    )
    y_train, y_test, *_ = *splits.labels, None, None
    try:
        dataset = build_dataset(*splits.examples, train_labels=y_train, test_labels=y_test)
    except LabelError:  # An array named y may hold the targets of a regression.
        if need_labels or label_column:
            raise
        dataset = build_dataset(*splits.examples)
    return dataclasses.replace(dataset, schema=schema)


def is_user_data(name: str, data_dir: str | os.PathLike[str] | None = None) -> bool:
    """Returns whether `name` is a user's file or directory, and not a data set in `data_dir`."""
    if name in BENCHMARKS or prepared_tfds.find_directory(name, _get_data_directory(data_dir)):
        return False
    has_data_suffix = array_files.is_table_file(name) or array_files.is_array_file(name)
    return has_data_suffix or os.path.exists(os.path.expanduser(name))


def _convert_to_splits(
    name: str, source: Any, options: ReadOptions
) -> tuple[Splits, tuple[Column, ...]]:
    schema: tuple[Column, ...] = ()
    if not isinstance(splits := source, Splits):
        try:
            splits, schema = sources.encode_table(source, options)
        except UsageError as error:
            raise UsageError(f"cannot read {name}: {error}") from error
    elif options.columns or options.drop_columns or options.decimal or options.label_column:
        raise UsageError(
            f"`columns`, `drop_columns`, `label_column` and `decimal` are for tables, not {name}"
        )
    elif options.detect_columns and splits.examples[0].ndim == 2 and not options.image_shape:
        schema = sources.infer_array_schema(splits, options)
    if options.image_shape and not os.path.isdir(os.path.expanduser(name)):
        images = [sources.as_images(x, options.image_shape) for x in splits.examples]
        splits = splits._replace(examples=images)
    return splits, schema


def _get_data_directory(data_dir: str | os.PathLike[str] | None) -> Path:
    return Path(data_dir or os.environ.get("TFDS_DATA_DIR", "~/tensorflow_datasets")).expanduser()


def _read_named_dataset(name: str, data_dir: Any, need_labels: bool) -> Splits:
    if name == "mnist_small":
        if data_dir is not None:
            raise UsageError("mnist_small is bundled and takes no `data_dir`; use `dataset=mnist`")
        with resources.as_file(resources.files(__package__) / "mnist_small.npz") as path:
            return array_files.read_arrays(path)
    directory = to_local_path(_get_data_directory(data_dir))
    if data_dir is not None and not directory.is_dir():
        raise FileNotFoundError(f"`data_dir={data_dir}` is not a directory")
    if name in mnist_files.IMAGE_FILES:
        return (
            mnist_files.read_splits(name, directory, need_labels)
            or prepared_tfds.read_splits(name, directory, need_labels)
            or mnist_files.download_splits(name, directory, need_labels)
        )
    if splits := prepared_tfds.read_splits(name, directory, need_labels):
        return splits
    raise UsageError(
        f"no data set {name!r} is prepared in {directory}, and there is no such path; use "
        f"{', '.join(BENCHMARKS)}, {sources.FORMATS}"
    )
