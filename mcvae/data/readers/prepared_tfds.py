"""Reads image data sets that tensorflow-datasets has already prepared."""

import contextlib
import os
import re
import struct
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from mcvae._core.errors import UsageError
from mcvae.data.arrays import check_size
from mcvae.data.readers.array_files import Splits, read_arrays


def find_directory(name: str, data_dir: Path) -> Path | None:
    """Returns the directory of the version in `name`, or else of the latest, if it is prepared."""
    base, _, version = name.partition(":")
    if base.startswith((".", "/", "~")) or not re.fullmatch(r"[\d.*]*", version):
        return None
    paths = [path.parent for path in (data_dir / base).glob(f"{version or '*'}/dataset_info.json")]
    return max(paths, key=lambda path: [p.zfill(9) for p in path.name.split(".")], default=None)


def read_splits(name: str, data_dir: Path, need_labels: bool = False) -> Splits | None:
    """Reads the train split and any test split, or returns None if `name` is not prepared."""
    if (directory := find_directory(name, data_dir)) is None:
        return None
    cache = directory / "mcvae_images.npz"
    if cache.is_file() and ((cached := read_arrays(cache)).labels or not need_labels):
        return cached

    import tensorflow_datasets as tfds

    builder = tfds.builder_from_directory(directory)
    info, formats = builder.info, tfds.core.FileFormat
    if info.file_format not in (formats.ARRAY_RECORD, formats.TFRECORD, None):
        raise UsageError(f"{directory} is {info.file_format.value}, not tfrecord or array_record")
    if "image" not in info.features or None in info.features["image"].shape:
        raise UsageError(f"{name} has no feature 'image' of fixed size")
    if "train" not in info.splits:
        raise UsageError(f"{name} has no train split")
    split_names = [split for split in ("train", "test") if split in info.splits]
    example_count = sum(info.splits[split].num_examples for split in split_names)
    check_size(name, example_count * int(np.prod(info.features["image"].shape)))
    if info.file_format == formats.ARRAY_RECORD:
        decoded = [list(builder.as_data_source(split)) for split in split_names]
    else:
        decoded = [_read_tfrecords(info.splits[split], info.features) for split in split_names]
    features = [feature for feature in ("image", "label") if feature in info.features]
    splits = Splits(*([np.stack([row[f] for row in rows]) for rows in decoded] for f in features))
    names = ("x_train", "x_test", "y_train", "y_test") if len(split_names) == 2 else ("x", "y")
    arrays: dict[str, Any] = dict(zip(names, [*splits.examples, *splits.labels], strict=False))
    # Decoding takes seconds, so the arrays are cached if the directory is writable.
    with contextlib.suppress(OSError), tempfile.TemporaryDirectory(dir=directory) as staging:
        np.savez(Path(staging, cache.name), **arrays)
        os.replace(Path(staging, cache.name), cache)
    return splits


def _read_tfrecords(split: Any, features: Any) -> list[dict[str, Any]]:
    """Returns the examples of `split`. tensorflow-datasets would need TensorFlow to read them."""
    records = [record for path in split.filepaths for record in _iterate_records(Path(path))]
    if len(records) != split.num_examples:
        raise UsageError(
            f"{Path(split.filepaths[0]).parent} is corrupt: {split.name} has {len(records):,} of "
            f"its {split.num_examples:,} examples"
        )
    return [features.deserialize_example_np(record) for record in records]


def _iterate_records(path: Path) -> Iterator[bytes]:
    """Yields each complete record: an 8-byte length, a 4-byte checksum, content, a checksum."""
    content, start = path.read_bytes(), 0
    while start + 12 <= len(content):
        (length,) = struct.unpack_from("<Q", content, start)
        if (end := start + 12 + length) + 4 > len(content):
            return
        yield content[start + 12 : end]
        start = end + 4
