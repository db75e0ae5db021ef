"""Infers the kind of each column of a table, and converts its cells to numbers and back."""

import dataclasses
import re
import unicodedata

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from mcvae._core.errors import UsageError
from mcvae.data.tables import numbers
from mcvae.data.tables.cells import decode_dictionary, format_first_cell, get_cells, is_numeric
from mcvae.data.tables.columns import CLASS_KINDS, FEATURE_KINDS, UNMODELED_KINDS, Column
from mcvae.data.tables.frames import build_column
from mcvae.data.tables.missing_values import NUMERIC_MARKERS

MAX_LEVELS = 1000

_MAX_INFERRED_LEVELS = 100
_MAX_COUNT = 10**6
_MAX_DECIMALS = 12
_MAX_POSITIVE_OFFSET = 100  # In standard deviations. A column further from 0 is real.
_ID = re.compile(
    r"(?i:(^|[\W_])(id|uuid|guid)($|[\W_])|^(index|rownames|unnamed: 0|__index_level_\d+__|)$)"
    r"|[a-z]I[dD]$"
)
_SERIAL = re.compile(r"(^|[\W_])(no|nr|number|code|key|case)\.?$", re.IGNORECASE)
_LABEL = re.compile(r"labels?|class|target", re.IGNORECASE)
# A number with a currency, a unit, a comparison sign, or the parentheses of accounting.
_FORMATTED_NUMBER = r"^[-+(<>~\p{Sc} ]*\d[\d.,]*[-)%\p{Sc} ]*( \pL{1,4})?$"
_DATE = r"^(\d{1,4}[-/.]\d\d?[-/.]\d{1,4}|\d{4}-\d\d$|\d\d?[- ][A-Za-z]{3,9}[- ]\d{2,4})"


def infer_column(
    table: pa.Table, name: str, kind: str | None = None, detect_role: bool = True
) -> Column:
    """Returns the description of one column, before `Column.fit_scaling`.

    Args:
        table: A table from `as_table` or `read_text_table`.
        name: The column's name.
        kind: Its kind. If None, its type, cells and name decide.
        detect_role: Whether it may be inferred to be an id or a label.
    """
    if kind not in (None, *(kinds := FEATURE_KINDS + UNMODELED_KINDS)):
        raise UsageError(f"the type of {name!r} must be one of {', '.join(kinds)}; got {kind!r}")
    cells = get_cells(table, name)
    distinct = _find_distinct(cells) if kind in (None, "label", *CLASS_KINDS) else cells
    kind = kind or (_infer_role(name, cells, distinct) if detect_role else None)
    kind = kind or _infer_kind(name, cells, distinct)
    column = build_column(table, name, kind)
    if kind in UNMODELED_KINDS and (kind != "label" or len(distinct) > MAX_LEVELS):
        # The categories of an unmodeled column may identify rows, so they are not stored.
        return dataclasses.replace(column, categories=())
    if not column.dtype:  # It is from a text file, whose numeric levels are stored as floats.
        column = dataclasses.replace(column, dtype=str(cells.type))
        distinct = distinct.cast(pa.float64(), safe=False) if is_numeric(distinct) else distinct
    if kind in (*CLASS_KINDS, "label"):
        if len(distinct) > (2 if kind in ("binary", "constant") else MAX_LEVELS):
            raise UsageError(f"column {name!r} has {len(distinct):,} values, too many to be {kind}")
        return dataclasses.replace(column, levels=tuple(_as_levels(distinct)))
    values = as_floats(name, cells)
    if kind != "real" and (invalid := (values < 0) | ((kind == "count") & (values % 1 > 0))).any():
        raise UsageError(f"{format_first_cell(name, cells, invalid)} is not {kind}")
    values = values[~np.isnan(values)]
    return dataclasses.replace(
        column,
        stepped=kind == "count" or (kind == "positive" and 0 in values),
        bounds=(float(values.min()), float(values.max())) if len(values) else (),
        decimals=_count_decimals(values, np.float32 if cells.type == pa.float32() else np.float64),
        categories=(),
    )


def encode_cells(column: Column, cells: pa.Array) -> tuple[np.ndarray, np.ndarray]:
    """Returns `cells` as numbers, and a mask of those that `column` excludes, which are NaN."""
    if column.kind not in CLASS_KINDS:
        values = as_floats(column.name, cells)
        minimum = {"real": -np.inf, "positive": 0 if column.stepped else 1e-300}.get(column.kind, 0)
        return np.where(values < minimum, np.nan, values), values < minimum
    by_level = dict(zip(column.levels, column.codes, strict=True))
    by_spelling = {_normalize_level(level): code for level, code in by_level.items()}
    encoded = decode_dictionary(cells).dictionary_encode()
    levels = _as_levels(encoded.dictionary)
    codes = [by_level.get(x, by_spelling.get(_normalize_level(x), np.nan)) for x in levels]
    values = np.array([*codes, np.nan])[np.asarray(encoded.indices.fill_null(len(levels)))]
    return values, np.isnan(values) & np.asarray(cells.is_valid())


def decode_cells(column: Column, values: np.ndarray) -> pa.Array:
    """Returns the cells of `column` that `values` encode."""
    if column.kind not in CLASS_KINDS:
        return pa.array(values.astype(np.float64), from_pandas=True)
    order = np.argsort(column.codes)
    indices = order[np.searchsorted(column.codes[order], np.nan_to_num(values, nan=-np.inf))]
    return pa.array(column.levels).take(pa.array(indices, mask=np.isnan(values)))


def as_floats(name: str, cells: pa.Array) -> np.ndarray:
    """Returns `cells` as floats, with NaN for null. Dates, text and infinity are errors."""
    if pa.types.is_temporal((cells := decode_dictionary(cells)).type):
        raise UsageError(f"column {name!r} holds dates, not numbers; use `drop_columns`")
    if pa.types.is_string(cells.type):
        if (parsed := numbers.parse_numbers(name, cells)) is None:
            is_text = ~numbers.is_number(cells)
            is_marker = np.asarray(pc.is_in(pc.utf8_lower(cells), pa.array(NUMERIC_MARKERS)))
            cell = format_first_cell(name, cells, is_text * (2 - is_marker))
            raise UsageError(
                f"{cell} is not a number; correct it, or use `missing_values`, `column_types` or "
                "`drop_columns`"
            )
        cells = parsed
    values = cells.cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False)
    if np.isinf(values).any():
        raise UsageError(f"{format_first_cell(name, cells, np.isinf(values))} is infinite")
    return values


def _count_decimals(values: np.ndarray, dtype: type[np.floating]) -> int | None:
    """Returns the fewest decimal places that reproduce `values` in `dtype`."""
    for decimals in range(_MAX_DECIMALS + 1 if len(values) else 0):
        if all(np.array_equal(dtype(x.round(decimals)), x) for x in (values[:100], values)):
            return decimals
    return None


def _find_distinct(cells: pa.Array) -> pa.Array:
    """Returns the values that occur: in a dictionary's order, or else sorted.

    Yes and yes are one value, but codes of a letter or two, such as Aa and AA, are not.
    """
    if pa.types.is_dictionary(cells.type):
        return cells.dictionary.take(cells.indices.drop_null().unique().sort())
    distinct = pc.unique(cells.drop_null())
    if pa.types.is_string(cells.type) and len(distinct) <= 2 * MAX_LEVELS:
        spellings = sorted(distinct.to_pylist(), reverse=True)
        levels = {
            _normalize_level(x) if len(x) > 2 or x.lower() == "no" else x: x for x in spellings
        }
        distinct = pa.array(list(levels.values()), pa.string())
    return distinct.sort() if len(distinct) <= MAX_LEVELS else distinct


def _infer_role(name: str, cells: pa.Array, distinct: pa.Array) -> str | None:
    """Returns "id" or "label" if column `name` is one, or None if it is a measurement."""
    is_discrete = not pa.types.is_floating(cells.type) or not (np.asarray(distinct) % 1).any()
    is_unique = len(distinct) == len(cells) >= 10
    if is_discrete and _LABEL.fullmatch(name) and 1 < len(distinct) <= _MAX_INFERRED_LEVELS:
        return "label"
    if pa.types.is_dictionary(cells.type):
        return "id" if is_unique else None
    has_id_name = _ID.search(name) or (is_unique and _SERIAL.search(name))
    if is_discrete and len(distinct) > 2 and has_id_name:
        return "id"
    if is_discrete and is_unique and is_numeric(cells):
        values = np.asarray(cells)
        return "id" if values[0] in (0, 1) and (np.diff(values) == 1).all() else None
    return None


def _infer_kind(name: str, cells: pa.Array, distinct: pa.Array) -> str:
    if not len(distinct):
        return "carried"
    if pa.types.is_temporal(cells.type):
        return "date"
    if pa.types.is_dictionary(cells.type) and len(distinct) > MAX_LEVELS:
        return "text"
    if pa.types.is_string(cells.type):
        if np.mean(pc.match_substring_regex(distinct, _DATE)) > 0.9:
            return "date"
        is_number = numbers.is_number(distinct)
        # A column of numbers with a few other cells is real, so that `as_floats` names those.
        if is_number.sum() > 10 and is_number.mean() > 0.8 and not is_number.all():
            return "real"
        if len(distinct) > max(2, min(_MAX_INFERRED_LEVELS, len(cells) // 2)):
            if not is_number.all():
                is_formatted = pc.match_substring_regex(distinct, _FORMATTED_NUMBER)
                return "real" if np.mean(is_formatted) > 0.9 else "text"
            cells = numbers.infer_numbers(
                name, cells, numbers.infer_decimal_mark({name: cells}, ",")
            )
            if not is_numeric(cells):
                return "text"
    if len(distinct) <= 2:
        return "binary" if len(distinct) == 2 else "constant"
    if not is_numeric(cells):
        return "categorical"
    values = as_floats(name, cells)
    minimum, maximum = np.nanmin(values), np.nanmax(values)
    if minimum >= 0 and maximum <= _MAX_COUNT and not (values % 1 > 0).any():
        return "count"
    return "positive" if 0 <= minimum < _MAX_POSITIVE_OFFSET * np.nanstd(values) else "real"


def _as_levels(distinct: pa.Array) -> list[str | float]:
    is_temporal = pa.types.is_temporal(distinct.type)
    return (distinct.cast(pa.string()) if is_temporal else distinct).to_pylist()


def _normalize_level(level: str | float) -> str:
    """Returns a string that is equal for Male and male, and for 3, 3.0 and "3"."""
    return unicodedata.normalize("NFKC", str(level)).casefold().removesuffix(".0")
