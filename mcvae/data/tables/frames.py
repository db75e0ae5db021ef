"""Converts DataFrames, arrays and Arrow tables to Arrow columns, and back to their original dtypes.

The metadata of each Arrow field holds the attributes of `Column` that its Arrow type lacks.
"""

import contextlib
import json
from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from mcvae._core.errors import UsageError
from mcvae.data.arrays import is_null_object
from mcvae.data.tables.cells import cast_cells, get_cells, normalize_cells
from mcvae.data.tables.columns import Column
from mcvae.data.tables.missing_values import mask_markers


def as_table(data: Any, missing_values: Sequence[str] = ()) -> pa.Table:
    """Returns `data` as a table with unique column names. An Arrow table keeps its types.

    Args:
        data: A DataFrame, an Arrow table or a two-dimensional array, which may be masked.
        missing_values: Values to replace with null.
    """
    if isinstance(data, np.ndarray):
        names: list[Any] = [str(index + 1) for index in range(data.shape[1])]
        columns = list(map(_convert_values, data.T))
        attributes = [{"dtype": data.dtype.name}] * len(names)
    elif hasattr(data, "iloc"):
        names, pairs = list(data.columns), [_convert_series(x) for _, x in data.items()]
        columns, attributes = [cells for cells, _ in pairs], [values for _, values in pairs]
    else:
        table = pa.table(data)
        names, columns = table.column_names, [x.combine_chunks() for x in table.columns]
        attributes = [{"dtype": str(cells.type), "has_header": True} for cells in columns]
    columns = [mask_markers(cells, missing_values) for cells in columns]
    return build_table(list(map(str, names)), columns, attributes)


def build_table(
    names: Sequence[str], columns: Sequence[pa.Array], attributes: Sequence[dict[str, Any]]
) -> pa.Table:
    """Returns a table of `columns` under unique `names`, with `attributes` as field metadata."""
    fields = [
        pa.field(name, cells.type, metadata={"column": json.dumps(attributes[i] | {"index": i})})
        for i, (name, cells) in enumerate(zip(make_names_unique(names), columns, strict=True))
    ]
    return pa.table(list(columns), schema=pa.schema(fields))


def build_column(table: pa.Table, name: str, kind: str) -> Column:
    """Returns a `Column` of that `kind`, with the attributes that `table` stores for `name`."""
    attributes = json.loads(table.field(name).metadata[b"column"])
    return Column.from_json({"name": name, "kind": kind, **attributes})


def make_names_unique(names: Sequence[str]) -> list[str]:
    """Returns `names` with a suffix on repeats, as in pandas. Only the first may be empty."""
    names = [name or (str(index + 1) if index else "") for index, name in enumerate(names)]
    reserved_names, suffixes, unique_names = set(names), dict[str, int](), []
    for name in names:
        candidate = name
        while name in suffixes and candidate in reserved_names:
            suffixes[name] += 1
            candidate = f"{name}.{suffixes[name]}"
        suffixes.setdefault(name, 0)
        reserved_names.add(candidate)
        unique_names.append(candidate)
    return unique_names


def fill_series(series: Any, is_missing: np.ndarray, values: pa.Array) -> Any:
    """Returns a copy of a pandas `series` with `values`, in order, where `is_missing` is true."""
    dtype, items = series.dtype, values.to_pylist()
    series = _densify(series).copy()
    if dtype.kind == "O":  # Levels other than numbers were converted to strings.
        originals = dtype.categories if hasattr(series, "cat") else series.dropna()
        items_by_text = {str(item): item for item in originals}
        items = [items_by_text.get(str(item), item) for item in items]
    if hasattr(series, "cat"):
        series = series.cat.add_categories(sorted(set(items) - set(dtype.categories)))
    try:
        series.iloc[is_missing] = np.array(items, dtype) if isinstance(dtype, np.dtype) else items
    except (TypeError, ValueError):  # Such as strings in a column that holds only NaN.
        series = series.astype(object)
        series.iloc[is_missing] = items
    return series.astype(dtype) if hasattr(dtype, "fill_value") else series


def restore_frame(table: pa.Table, columns: Sequence[Column]) -> Any:
    """Returns `table` as a DataFrame with the names and dtypes that `columns` recorded."""
    import pandas as pd

    frame = {}
    for column, (_, series) in zip(columns, table.to_pandas().items(), strict=True):
        if column.categories:
            categories: Any = list(column.categories)
            indices = {category: index for index, category in enumerate(categories)}
            codes = series.map(indices | {str(x): index for x, index in indices.items()})
            if column.dtype.startswith(("interval[float", "interval[int")):
                bounds = [tuple(map(float, text[1:-1].split(","))) for text in categories]
                categories = pd.IntervalIndex.from_tuples(bounds, dtype=column.dtype)
            elif not column.dtype.startswith("interval"):
                categories = pd.Index(categories, dtype=column.dtype)
            series = pd.Categorical.from_codes(codes, categories, column.ordered)
        elif column.dtype:
            with contextlib.suppress(TypeError, NotImplementedError):  # pandas cannot parse it.
                series = series.astype(column.dtype)
        frame[int(column.name) if column.has_integer_name else column.name] = series
    return pd.DataFrame(frame)


def restore_table(table: pa.Table, columns: Sequence[Column]) -> pa.Table:
    """Returns `table` with the Arrow types that `columns` recorded, if they have an alias."""
    for index, column in enumerate(columns):
        try:
            cells = cast_cells(get_cells(table, column.name), pa.type_for_alias(column.dtype))
        except ValueError:
            continue
        table = table.set_column(index, column.name, cells)
    return table


def _densify(series: Any) -> Any:
    return series.sparse.to_dense() if hasattr(series.dtype, "fill_value") else series


def _convert_series(series: Any) -> tuple[pa.Array, dict[str, Any]]:
    """Returns the cells of a pandas `series`, and the `Column` attributes of its dtype."""
    series = _densify(series)
    has_integer_name = isinstance(series.name, int | np.integer)
    attributes: dict[str, Any] = {"has_header": True, "has_integer_name": has_integer_name}
    if not hasattr(series, "cat"):
        return _convert_values(series), attributes | {"dtype": str(series.dtype)}
    codes, categories = series.cat.codes.to_numpy(), series.cat.categories
    items = [x if isinstance(x, int | float) else str(x) for x in categories.tolist()]
    dictionary = _convert_values(np.array(items, object))
    attributes |= {"dtype": str(categories.dtype), "categories": items}
    attributes["ordered"] = bool(series.cat.ordered)
    return pa.DictionaryArray.from_arrays(pa.array(codes, mask=codes < 0), dictionary), attributes


def _convert_values(values: Any) -> pa.Array:
    if values.dtype.kind == "c":
        raise UsageError(f"Complex data not supported; a column has dtype {values.dtype}")
    try:
        cells = pa.array(values, from_pandas=True)
    except (pa.ArrowException, TypeError, OverflowError):  # Objects of several types.
        cells = pa.array([None if is_null_object(x) else str(x) for x in values], pa.string())
    return normalize_cells(cells.combine_chunks() if isinstance(cells, pa.ChunkedArray) else cells)
