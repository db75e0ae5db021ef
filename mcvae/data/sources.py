"""Reads a user's file, directory or in-memory data as a table or as arrays."""

import dataclasses
import math
import os
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from mcvae._core.errors import UsageError
from mcvae._core.paths import to_local_path
from mcvae.data.arrays import check_size, fill_masked, needs_float64
from mcvae.data.readers import array_files
from mcvae.data.readers.array_files import Splits
from mcvae.data.readers.options import ReadOptions
from mcvae.data.tables.columns import UNMODELED_KINDS, Column, find_column_name, get_feature_columns

if TYPE_CHECKING:
    import pyarrow as pa

FORMATS = "a .csv, .tsv, .txt, .data, .parquet, .npy, .npz or idx file, or a directory of images"


def read_source(data: Any, options: ReadOptions) -> "pa.Table | Splits":
    """Reads `data`: a path, DataFrame, Arrow table or array. Only a table imports pyarrow."""
    if isinstance(data, str | os.PathLike):
        path = to_local_path(data)
        if path.is_dir():
            from mcvae.data.readers.images import read_images

            return read_images(path, options.image_shape)
        if array_files.is_array_file(path.name):
            splits = array_files.read_arrays(path)
            return splits._replace(examples=[_mask_array(x, options) for x in splits.examples])
        if not array_files.is_table_file(path.name):
            raise UsageError(f"cannot read {path}: data must be {FORMATS}")
        from mcvae.data.readers.table_files import read_parquet, read_text_table

        is_parquet = array_files.is_parquet_file(path.name)
        return read_parquet(path, options) if is_parquet else read_text_table(path, options)
    if not hasattr(data, "columns"):
        data = as_array(data)
        if data.dtype.kind == "c":
            raise UsageError(f"Complex data not supported; the data has dtype {data.dtype}")
        if data.ndim < 2:
            raise UsageError(
                f"the data has shape {data.shape}, but needs one example per row. Reshape your "
                "data with x.reshape(1, -1) for one row, or x.reshape(-1, 1) for one column"
            )
        if data.dtype.kind in "buif" or data.ndim != 2:
            return Splits([_mask_array(data, options)])
    from mcvae.data.tables.frames import as_table

    return as_table(data, options.missing_values)


def as_array(data: Any) -> np.ndarray:
    """Returns `data` as a dense array. A mask is kept, and so are numbers among strings."""
    if hasattr(data, "toarray"):
        check_size("the sparse matrix, as dense float32,", 4 * math.prod(data.shape))
        return data.toarray()
    try:
        array = data if np.ma.isMaskedArray(data) else np.asarray(data)
    except ValueError as error:
        raise UsageError(f"the rows differ in length: {error}") from None
    return np.array(data, object) if array.dtype.kind in "SU" else array


def encode_table(table: "pa.Table", options: ReadOptions) -> tuple[Splits, tuple[Column, ...]]:
    """Returns the modeled columns of `table` as numbers, with any labels, and its schema."""
    from mcvae.data.tables import cells, encoding

    names = table.column_names
    kinds = dict.fromkeys(names, None if options.detect_columns else "real")
    if selected := [find_column_name(names, name) for name in options.columns]:
        kinds = {name: kinds[name] for name in selected}
        kinds |= {name: "carried" for name in names if name not in selected}
    elif "" in kinds:
        kinds[""] = "id"
    kinds |= {find_column_name(names, name): kind for name, kind in options.column_types.items()}
    kinds |= {find_column_name(names, name): "carried" for name in options.drop_columns}
    label = options.label_column and find_column_name(names, options.label_column)
    if not label and options.image_shape and len(names) == 1 + math.prod(options.image_shape):
        label = next((n for n in names if n.casefold() in ("label", "class", "target")), names[0])
    kinds |= {label: "label"} if label else {}

    schema = [encoding.infer_column(table, n, kind, not selected) for n, kind in kinds.items()]
    if not (features := get_feature_columns(schema)):
        raise UsageError("no column is left to model; see `column_types`")
    arrays = (encoding.encode_cells(c, cells.get_cells(table, c.name))[0] for c in features)
    x = np.stack([a if needs_float64(a[:, None]) else a.astype(np.float32) for a in arrays], 1)
    label = label or next((column.name for column in schema if column.kind == "label"), None)
    labels = [cells.as_strings(cells.get_cells(table, label))] if label else []
    return Splits([x], labels), tuple(schema)


def infer_array_schema(splits: Splits, options: ReadOptions) -> tuple[Column, ...]:
    """Returns the columns of `splits`, a numeric table with no names. All are modeled."""
    from mcvae.data.tables import encoding, frames

    names = [str(index + 1) for index in range(splits.examples[0].shape[1])]
    kinds = {find_column_name(names, name): kind for name, kind in options.column_types.items()}
    schema = []
    for index, name in enumerate(names):
        values = np.concatenate([x[:, index : index + 1] for x in splits.examples])
        table = frames.as_table(values).rename_columns([name])
        column = encoding.infer_column(table, name, kinds.get(name), detect_role=False)
        column = dataclasses.replace(column, levels=tuple(map(float, column.levels)))
        if column.kind in UNMODELED_KINDS and name in kinds:
            raise UsageError(f"an array's columns are all modeled; remove {column.kind} {name}")
        if column.kind in UNMODELED_KINDS or not column.is_numeric:
            column = encoding.infer_column(table, name, "real")
        schema.append(dataclasses.replace(column, index=index))
    return tuple(schema)


def as_images(x: np.ndarray, shape: Sequence[int]) -> np.ndarray:
    """Returns the rows of `x` as images of `shape`. Integers from 0 to 255 become uint8."""
    if math.prod(x.shape[1:]) != math.prod(shape):
        raise UsageError(f"`image_shape` is {tuple(shape)}, but an example has shape {x.shape[1:]}")
    with np.errstate(invalid="ignore"):
        pixels = x.astype(np.uint8)
    return (pixels if (pixels == x).all() else x).reshape(len(x), *shape)


def _mask_array(x: np.ndarray, options: ReadOptions) -> np.ndarray:
    """Returns `x` with NaN for masked cells and for `options.missing_values`."""
    if options.missing_values:
        from mcvae.data.tables.missing_values import find_numeric_markers

        x = np.ma.masked_array(x, find_numeric_markers(np.asarray(x), options.missing_values))
    return fill_masked(x)
