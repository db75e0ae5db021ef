"""Parses numbers in columns of text, with either decimal mark. Ambiguous text is an error."""

import contextlib
from collections.abc import Mapping

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from mcvae._core.errors import UsageError
from mcvae.data.tables.cells import format_first_cell

# As a number, a code would lose its leading zeros or its last digits.
_CODE = r"^(0\d+|\d{16,})$"


def infer_decimal_mark(columns: Mapping[str, pa.Array], separator: str) -> str:
    """Returns the decimal mark that an unambiguous cell of a numeric one of `columns` uses."""
    # With no other evidence, 1,234 is ambiguous, and so does 1.234 between semicolons.
    ambiguous_marks = "[.,]" if separator == ";" else ","
    names = (name for name, text in columns.items() if _match_pattern(text, ambiguous_marks).any())
    if (name := next((name for name in names if is_number(columns[name]).all()), None)) is None:
        return "."
    for text in columns.values():
        fits_point, fits_comma = _match_number(text, "."), _match_number(text, ",")
        if (fits_point | fits_comma).all() and not (fits_point & fits_comma).all():
            return "." if (fits_point & ~fits_comma).any() else ","
    cell = format_first_cell(name, columns[name], _match_pattern(columns[name], ambiguous_marks))
    raise UsageError(f"{cell} has an ambiguous decimal mark; pass `decimal=.` or `decimal=,`")


def infer_numbers(name: str, text: pa.Array, decimal: str = ".") -> pa.Array:
    """Returns column `name` as int64 or float64 if all of `text` is numbers, or else unchanged."""
    if _match_pattern(text, _CODE).any() or (values := parse_numbers(name, text, decimal)) is None:
        return text
    try:
        integers = values.cast(pa.int64())
    except pa.ArrowInvalid:
        return values
    is_float = values.null_count == len(values) or _match_pattern(text, f"[{decimal}eE]").any()
    return values if is_float else integers


def parse_numbers(name: str, text: pa.Array, decimal: str = ".") -> pa.Array | None:
    """Returns column `name` as float64, or None if a cell of `text` is not a number."""
    if decimal == ".":
        with contextlib.suppress(pa.ArrowInvalid):
            values = pc.cast(text, pa.float64())
            return pc.if_else(pc.is_nan(values), None, values)
    if not is_number(text).all():
        return None
    if not (is_valid := _match_number(text, decimal)).all():
        cell = format_first_cell(name, text, ~is_valid)
        raise UsageError(f"{cell} is not a number with the decimal mark {decimal!r}")
    for old, new in ((rf"^\+|{_get_grouping_pattern(decimal)}", ""), (",", "."), ("\u2212", "-")):
        text = pc.replace_substring_regex(text, old, new)
    return pc.cast(text, pa.float64())


def is_number(text: pa.Array) -> np.ndarray:
    """Returns a mask of the cells of `text` that are missing, or numbers under either mark."""
    return _match_number(text, ".") | _match_number(text, ",")


def _match_pattern(text: pa.Array, pattern: str, if_missing: bool = False) -> np.ndarray:
    return np.asarray(pc.match_substring_regex(text, pattern).fill_null(if_missing))


def _get_grouping_pattern(decimal: str) -> str:
    return f"[{'.,'.replace(decimal, '')}' \u00a0\u202f\u2019]"


def _match_number(text: pa.Array, decimal: str) -> np.ndarray:
    integer = rf"(\d+|[1-9]\d?\d?({_get_grouping_pattern(decimal)}\d\d\d)+)"
    number = rf"[-+\x{{2212}}]?({integer}([{decimal}]\d*)?|[{decimal}]\d+)(e[-+]?\d+)?"
    return _match_pattern(text, f"(?i)^{number}$", if_missing=True)
