"""Operations on the cells of one column, as an Arrow array."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc


def get_cells(table: pa.Table, name: str) -> pa.Array:
    """Returns `normalize_cells` of column `name` of `table`."""
    chunks = table[name]
    return normalize_cells(chunks.chunk(0) if chunks.num_chunks == 1 else chunks.combine_chunks())


def normalize_cells(cells: pa.Array) -> pa.Array:
    """Returns `cells` as numbers, booleans, dates, strings or a dictionary, with null for NaN."""
    dtype = cells.type
    if pa.types.is_dictionary(dtype):
        return pa.DictionaryArray.from_arrays(cells.indices, normalize_cells(cells.dictionary))
    if pa.types.is_floating(dtype):
        cells = cells.cast(pa.float32()) if dtype == pa.float16() else cells
        return pc.if_else(pc.is_nan(cells), None, cells) if pc.is_nan(cells).true_count else cells
    if pa.types.is_integer(dtype) or pa.types.is_temporal(dtype) or pa.types.is_boolean(dtype):
        return cells
    if pa.types.is_decimal(dtype) or pa.types.is_null(dtype):
        return cells.cast(pa.float64())
    try:
        return cells.cast(pa.string())
    except pa.ArrowException:  # Lists, bytes and extension types.
        return pa.array([None if x is None else str(x) for x in cells.to_pylist()], pa.string())


def decode_dictionary(cells: pa.Array) -> pa.Array:
    """Returns the values of `cells` without dictionary encoding."""
    return cells.dictionary_decode() if pa.types.is_dictionary(cells.type) else cells


def is_numeric(cells: pa.Array) -> bool:
    return pa.types.is_floating(cells.type) or pa.types.is_integer(cells.type)


def as_strings(cells: pa.Array) -> np.ndarray:
    """Returns `cells` as strings with "" for null, as `encode_labels` takes them."""
    return cells.cast("string").fill_null("").to_numpy(zero_copy_only=False)


def format_first_cell(name: str, cells: pa.Array, mask: np.ndarray) -> str:
    """Returns the value and position, in column `name`, of the cell at the argmax of `mask`."""
    row = int(mask.argmax())
    return f"{cells[row].as_py()!r} in row {row + 1} of column {name!r}"


def cast_cells(cells: pa.Array, arrow_type: pa.DataType) -> pa.Array:
    """Returns generated `cells` as `arrow_type`, rounded for an integer type.

    A type that cannot hold them is not applied: null, or a number for cells of text.
    """
    if pa.types.is_dictionary(arrow_type):
        return cast_cells(cells, arrow_type.value_type)
    if pa.types.is_integer(arrow_type) and pa.types.is_floating(cells.type):
        cells = pc.round(cells)
    try:
        return cells.cast(arrow_type)
    except (pa.ArrowInvalid, pa.ArrowNotImplementedError):
        return cells


def fill_cells(cells: pa.Array, is_missing: np.ndarray, values: pa.Array) -> pa.Array:
    """Returns `cells` with `values`, in order, where `is_missing` is true."""
    original_type = cells.type
    if not pa.types.is_decimal(cells.type):  # A decimal would lose digits as a float.
        cells = normalize_cells(cells)
    values = cast_cells(values, cells.type)
    if pa.types.is_dictionary(cells.type):
        levels = pa.concat_arrays([cells.dictionary.cast(values.type), values]).unique()
        indices = fill_cells(cells.indices, is_missing, pc.index_in(values, levels))
        levels = cast_cells(levels, original_type)
        return pa.DictionaryArray.from_arrays(indices, levels, ordered=original_type.ordered)
    positions = np.where(is_missing, len(cells) + is_missing.cumsum() - 1, np.arange(len(cells)))
    combined = pa.concat_arrays([cells.cast(values.type), values])
    return cast_cells(combined.take(positions), original_type)
