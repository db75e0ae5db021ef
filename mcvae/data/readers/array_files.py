"""Reads arrays from .npy, .npz and idx files, and recognizes file types by name."""

import contextlib
import gzip
import math
import re
import struct
import zipfile
import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from mcvae._core.errors import UsageError
from mcvae.data.arrays import check_size

_IDX_TYPES = {8: "u1", 9: "i1", 11: ">i2", 12: ">i4", 13: ">f4", 14: ">f8"}
_READ_ERRORS = (
    EOFError,
    zlib.error,
    gzip.BadGzipFile,
    zipfile.BadZipFile,
    struct.error,
    ValueError,
)


class Splits(NamedTuple):
    """The arrays of a source: [examples] or [train, test], and any labels of each."""

    examples: Sequence[np.ndarray]
    labels: Sequence[np.ndarray] = ()


def is_table_file(name: str) -> bool:
    is_text = name.lower().removesuffix(".gz").endswith((".csv", ".tsv", ".txt", ".data", ".dat"))
    return is_text or is_parquet_file(name)


def is_parquet_file(name: str) -> bool:
    return name.lower().endswith((".parquet", ".pq"))


def is_array_file(name: str) -> bool:
    return bool(re.search(r"(\.npy|\.npz|(\.idx\d?|idx\d-\w+)(\.gz)?)$", name.lower()))


def read_arrays(path: Path) -> Splits:
    """Reads one array of examples from `path` and, from an .npz file, any test set and labels."""
    if path.suffix.lower() not in (".npy", ".npz"):
        return Splits([read_idx(path)])
    try:
        content = np.load(path, mmap_mode="r")
        if isinstance(content, np.ndarray):
            check_size("it", content.nbytes)
            return Splits([np.array(content)])
        with content:
            names, label_names = _select_array_names(content.files)
            sizes = (content.zip.getinfo(f"{name}.npy").file_size for name in names + label_names)
            check_size("it", sum(sizes))
            splits = Splits([content[name] for name in names])
            with contextlib.suppress(ValueError):  # Pickled objects are not read as labels.
                splits = splits._replace(labels=[content[name] for name in label_names])
            return splits
    except _READ_ERRORS as error:
        cause = "it is not an array of numbers" if "pickle" in str(error) else error
        raise UsageError(f"cannot read {path}: {cause}") from error


def read_idx(path: Path) -> np.ndarray:
    """Reads `path` in MNIST's idx format, which is gzipped if the name ends in .gz."""
    try:
        with (gzip.open if path.suffix.lower() == ".gz" else open)(path, "rb") as file:
            zero, type_code, rank = struct.unpack(">HBB", file.read(4))
            if zero or type_code not in _IDX_TYPES:
                raise UsageError("it has no idx header")
            shape = struct.unpack(f">{rank}I", file.read(4 * rank))
            dtype = np.dtype(_IDX_TYPES[type_code])
            size = math.prod(shape) * dtype.itemsize
            check_size("it", size)
            content = file.read(size + 1)
        if len(content) != size:
            raise UsageError(f"its length does not match its shape {shape}")
        return np.frombuffer(content, dtype).reshape(shape)
    except _READ_ERRORS as error:
        raise UsageError(f"cannot read {path}: {error}") from error


def _select_array_names(names: list[str]) -> tuple[list[str], list[str]]:
    """Returns which of the `names` in an .npz file are examples, and which are labels."""
    by_lowercase = {name.lower(): name for name in names}

    def find_names(*candidates: Sequence[str]) -> list[str]:
        matches = (group for group in candidates if set(group) <= set(by_lowercase))
        return [by_lowercase[name] for name in next(matches, ())]

    if examples := find_names(("train", "test"), ("x_train", "x_test")):
        return examples, find_names(("train_labels", "test_labels"), ("y_train", "y_test"))
    if examples := find_names(("x",), ("images",)):
        return examples, find_names(("y",), ("labels",))
    if len(names) != 1:
        raise UsageError(
            f"it holds {names}; save one array, or name them train and test, x_train and x_test, "
            "x, or images"
        )
    return names, []
