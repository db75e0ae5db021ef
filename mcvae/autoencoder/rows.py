"""Converts new examples to a model's input, and imputed values back to the examples' type."""

import dataclasses
import math
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from mcvae._core.errors import UsageError, emit_run_warning
from mcvae.data import sources
from mcvae.data.arrays import as_channels_last, check_no_infinity
from mcvae.data.batches import get_features, get_labels
from mcvae.data.labels import UNLABELED
from mcvae.data.moments import is_far_from_zero
from mcvae.data.readers.array_files import Splits, is_table_file
from mcvae.data.readers.images import list_image_files, match_bit_depth
from mcvae.data.readers.options import ReadOptions
from mcvae.data.tables import encoding
from mcvae.data.tables.cells import as_strings, cast_cells, fill_cells, format_first_cell, get_cells
from mcvae.data.tables.columns import Column, find_column_name, get_feature_columns
from mcvae.data.tables.frames import as_table, fill_series
from mcvae.models import Likelihood
from mcvae.models.optional_methods import OptionalMethods, get_optional_method
from mcvae.models.protocol import uses_labels
from mcvae.runs import SavedRun


@dataclasses.dataclass(frozen=True)
class Rows:
    """Examples that were passed to a trained model.

    Attributes:
        data: The object that the user passed.
        x: The features in the dtype and shape of the run's data, with NaN for a missing cell.
        label: The class indices, if the model takes labels.
        table: All columns, if the examples are a table, or the file names of images.
        features: The model's feature columns, under their names in `table`.
        impossible_counts: The number of cells per row outside the model's support. They are NaN.
        classes: The class indices, if the examples have labels.
        id_names: The columns of `table` that identify rows.
    """

    data: Any
    x: np.ndarray
    label: np.ndarray | None = None
    table: pa.Table | None = None
    features: tuple[Column, ...] = ()
    impossible_counts: Any = 0
    classes: np.ndarray | None = None
    id_names: tuple[str, ...] = ()

    def __len__(self) -> int:
        return len(self.x)

    @property
    def ids(self) -> dict[str, pa.Array]:
        """The cells of each column in `id_names`."""
        return {name: get_cells(self.table, name) for name in self.id_names}

    def get_missing_mask(self, row_slice: slice) -> np.ndarray:
        """Returns a mask, as (rows, features), of the cells in `row_slice` that had no value."""
        if self.table is None or not self.features:
            return np.isnan(self.x[row_slice]).reshape(row_slice.stop - row_slice.start, -1)
        table = self.table[row_slice]
        return np.stack([get_cells(table, column.name).is_null() for column in self.features], 1)

    def fill_table(self, values: np.ndarray, start: int = 0) -> pa.Table:
        """Returns the rows of `table` from index `start`, with missing cells from `values`."""
        assert self.table is not None
        table = self.table.slice(start, len(values))
        columns = table.columns
        for index, is_missing, cells in self._decode_missing(table, values):
            columns[index] = fill_cells(columns[index].combine_chunks(), is_missing, cells)
        return pa.table(columns, table.column_names)

    def fill_missing(self, values: np.ndarray) -> Any:
        """Returns `data` with its missing cells from `values`. A table file gives a `pa.Table`."""
        examples = get_features(self.data)
        if hasattr(examples, "iloc"):
            frame = examples.copy()
            for index, is_missing, cells in self._decode_missing(self.table, values):
                frame.isetitem(index, fill_series(frame.iloc[:, index], is_missing, cells))
            return frame
        if hasattr(examples, "columns") or (_is_path(examples) and is_table_file(str(examples))):
            return self.fill_table(values)
        if _is_path(examples) and self.features:
            return np.column_stack(self.fill_table(values).columns)
        array = (self.x if _is_path(examples) else sources.as_array(examples)).copy()
        if self.features:
            for index, is_missing, cells in self._decode_missing(self.table, values):
                array[is_missing, index] = _round_like(np.array(cells.to_pylist(), object), array)
        else:
            is_channels_first = array.ndim == 4 and array.shape != self.x.shape
            view = np.moveaxis(array, 1, 3) if is_channels_first else array
            is_missing = np.isnan(self.x)
            view[is_missing.reshape(view.shape)] = _round_like(values[is_missing], array)
        return type(examples)(array) if hasattr(examples, "toarray") else array

    def _decode_missing(
        self, table: pa.Table, values: np.ndarray
    ) -> Iterator[tuple[int, np.ndarray, pa.Array]]:
        """Yields each incomplete feature's index in `table`, missing mask and imputed cells."""
        for column, imputed in zip(self.features, values.reshape(len(values), -1).T, strict=True):
            if (cells := get_cells(table, column.name)).null_count:
                is_missing = np.asarray(cells.is_null())
                imputed = imputed[is_missing]
                if pa.types.is_string(cells.type) and column.decimals is not None:
                    imputed = imputed.round(column.decimals)
                decoded = encoding.decode_cells(column, imputed)
                has_type = cells.null_count < len(cells) or not pa.types.is_floating(cells.type)
                decoded = cast_cells(decoded, cells.type) if has_type else decoded
                yield table.schema.get_field_index(column.name), is_missing, decoded


def read_rows(run: SavedRun, data: Any) -> Rows:
    """Reads `data` for `run`: a path, DataFrame or array, or {"x": that, "label": labels}."""
    config, statistics = run.config, run.statistics
    names = [column.name for column in statistics.schema]
    is_named = any(column.has_header for column in statistics.schema)
    is_named |= names != [str(index + 1) for index in range(len(names))]
    examples = get_features(data)
    options = ReadOptions(
        # The other columns stay text, so that their cells are written back unchanged.
        columns=[column.name for column in get_feature_columns(statistics.schema) if is_named],
        decimal=config.decimal,
        header=is_named or None,
        image_shape=() if statistics.is_table else statistics.shape,
        missing_values=list(map(str, config.missing_values)),
        schema=statistics.schema,
    )
    source = sources.read_source(examples, options)
    if isinstance(source, Splits):
        rows = _convert_arrays(run, data, source)
        labels = np.concatenate(source.labels) if source.labels else None
    else:
        has_names = _is_path(examples) or hasattr(examples, "columns")
        by_name = has_names and (is_named or sorted(names) == sorted(source.column_names))
        rows = _convert_table(run, data, source, by_position=not by_name)
        label_names = {c.name.casefold() for c in statistics.schema if c.kind == "label"}
        matches = (name for name in source.column_names if name.casefold() in label_names)
        labels = next((as_strings(get_cells(source, name)) for name in matches), None)
    if not len(rows):
        raise UsageError("there are no rows")
    labels = labels if examples is data else get_labels(data)
    if labels is not None and len(labels) == len(rows) and statistics.classes:
        indices = {name: index for index, name in enumerate(statistics.classes)}
        classes = [indices.get(str(y).removesuffix(".0"), UNLABELED) for y in np.ravel(labels)]
        rows = dataclasses.replace(rows, classes=np.array(classes, np.int32))
    if not needs_labels(run):
        return rows
    if rows.classes is None:
        raise UsageError('the model needs a label column, or rows as {"x": ..., "label": ...}')
    return dataclasses.replace(rows, label=rows.classes)


def needs_labels(run: SavedRun) -> bool:
    """Returns whether the model of `run` takes a label with each example."""
    return run.config.conditional or uses_labels(run.objective.model)


def decode_examples(run: SavedRun, x: np.ndarray) -> pa.Table:
    """Returns examples `x`, in the user's units, as a table with the feature columns of `run`."""
    flat, features = x.reshape(len(x), -1), get_feature_columns(_get_schema(run))
    if not features:
        return as_table(flat)
    columns = list(map(encoding.decode_cells, features, flat.T))
    return pa.table(columns, [column.name for column in features])


def _get_schema(run: SavedRun) -> tuple[Column, ...]:
    """Returns the columns of `run`. For any likelihood but `columns`, all numbers are real."""
    adapt_schema = get_optional_method(run.objective.model, OptionalMethods.adapt_schema)
    return (adapt_schema or Likelihood().adapt_schema)(run.statistics.schema)


def _is_path(data: Any) -> bool:
    return isinstance(data, str | os.PathLike)


def _convert_table(run: SavedRun, data: Any, table: pa.Table, by_position: bool) -> Rows:
    names, size = table.column_names, math.prod(run.statistics.shape)
    schema = _get_schema(run) or tuple(Column(str(n + 1), "real") for n in range(size))
    features = get_feature_columns(schema)
    if by_position:
        layout = sorted(schema if len(names) == len(schema) else features, key=lambda c: c.index)
        if len(names) != len(layout):
            raise UsageError(
                f"X has {len(names)} features, but Autoencoder is expecting {len(schema)} features "
                "as input"
            )
        table_names = dict(zip((column.name for column in layout), names, strict=True))
    else:
        table_names = {column.name: find_column_name(names, column.name) for column in features}
    features = [dataclasses.replace(column, name=table_names[column.name]) for column in features]
    x, impossible_counts = _encode_features(run, table, features)
    # A column that is not in the schema may be an id too.
    non_ids = {column.name.casefold() for column in schema if column.kind not in ("id", "date")}
    feature_names = {column.name for column in features}
    ids = tuple(n for n in names if n not in feature_names and n.casefold() not in non_ids)
    return Rows(data, x, None, table, tuple(features), impossible_counts, id_names=ids)


def _encode_features(run: SavedRun, table: pa.Table, features: list[Column]) -> tuple[Any, Any]:
    """Returns the `features` of `table` as numbers, and the count of impossible cells per row."""
    use_float64 = is_far_from_zero(run.statistics.shift, run.statistics.scale)
    columns, impossible_counts = [], np.zeros(len(table), np.int32)
    for column in features:
        cells = get_cells(table, column.name)
        values, is_impossible = encoding.encode_cells(column, cells)
        if count := is_impossible.sum():
            emit_run_warning(
                f"{format_first_cell(column.name, cells, is_impossible)} is impossible under the "
                f"model; {count:,} such cells are treated as missing, and lower their rows' scores"
            )
        columns.append(values if use_float64 else values.astype(np.float32))
        impossible_counts += is_impossible
    return _match_stored_format(run, np.stack(columns, 1)), impossible_counts


def _convert_arrays(run: SavedRun, data: Any, source: Splits) -> Rows:
    x, statistics = np.concatenate(source.examples), run.statistics
    if x.dtype.kind not in "buif":
        raise UsageError(f"the rows must hold real numbers, got {x.dtype}")
    if x.ndim == 2 and statistics.is_table:
        # Categories are numbers here, and are checked like those of any table.
        return _convert_table(run, data, as_table(x), by_position=True)
    check_no_infinity("the data", x)
    path = get_features(data)
    if not (_is_path(path) and Path(path).expanduser().is_dir()):
        return Rows(data, _match_stored_format(run, as_channels_last(x)))
    names = pa.table({"file": list(map(str, list_image_files(Path(path).expanduser())))})
    likelihood = getattr(run.objective.model, "likelihood", None)
    x = match_bit_depth(x, statistics, as_counts=not getattr(likelihood, "pixels", True))
    return Rows(data, x, table=names, id_names=("file",))


def _match_stored_format(run: SavedRun, x: np.ndarray) -> np.ndarray:
    shape = run.statistics.shape
    if x.shape[1:] not in (shape, (math.prod(shape),)):
        raise UsageError(f"the model takes examples of shape {shape} on axis 0; got {x.shape}")
    if run.statistics.dtype != "uint8" and x.dtype.kind != "f":
        x = x.astype(np.float64)
    elif run.config.model and run.statistics.dtype == "uint8":  # A user's model takes uint8.
        if not np.isin(x, np.arange(256)).all():
            raise UsageError("the model was trained on integers from 0 to 255, and takes no other")
        x = x.astype(np.uint8)
    return x.reshape(len(x), *shape)


def _round_like(values: np.ndarray, array: np.ndarray) -> np.ndarray:
    return values.astype(float).round() if array.dtype.kind in "biu" else values
