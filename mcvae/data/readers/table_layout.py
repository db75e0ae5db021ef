"""Finds the separator, the header and the first row of data in a table's first lines."""

import csv
import re
import statistics
from typing import NamedTuple

import numpy as np

from mcvae._core.errors import UsageError
from mcvae.data.tables.missing_values import NUMERIC_MARKERS

_SEPARATORS = "\t;|, "  # In order of priority. A comma may also be a decimal mark.
_NUMERIC = re.compile(r"[-+\u2212]?[\d.,][\d.,'\s]*(e[-+]?\d+)?", re.IGNORECASE)
_COMMENT = re.compile(r"^#\s+")  # As np.savetxt writes before a header.


class TableLayout(NamedTuple):
    """The layout of a text file. `names` has one entry per column, "" if the header has none."""

    separator: str
    names: list[str]
    data_start: int  # The number of lines before the first example.
    has_header: bool


def find_layout(lines: list[str], header: bool | None = None) -> TableLayout:
    """Returns the layout of `lines`. `header` is whether a header follows any title, if known."""
    csv.field_size_limit(max(csv.field_size_limit(), *map(len, lines), 0))
    lines = [_COMMENT.sub("", line) for line in lines]
    separator, width = _find_separator(lines)
    rows = _parse_rows(lines, separator)
    start = next((i for i, (row, _) in enumerate(rows) if not _is_title(row, width)), None)
    if start is None:
        raise UsageError("it has no rows")
    first_row, line_number = rows[start]
    body = [row for row, _ in rows[start + 1 :] if len(row) == width]
    if _is_header(first_row, body) if header is None else header:
        return TableLayout(separator, first_row, line_number, True)
    if start and header is None:
        raise UsageError(
            f"line {rows[start - 1][1]} does not name the {width} columns of line {line_number}; "
            "give every column a name, or remove the line"
        )
    names = [str(index + 1) for index in range(width)]
    return TableLayout(separator, names, line_number - 1 if start else 0, False)


def _parse_rows(lines: list[str], separator: str) -> list[tuple[list[str], int]]:
    """Returns each nonempty row's cells and last line number. A run of spaces is one separator."""
    lines = [line.strip() + "\n" for line in lines] if separator == " " else lines
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=separator == " ")
    rows = ([cell.strip() for cell in row] for row in reader)
    return [(row, reader.line_num) for row in rows if any(row)]


def _find_separator(lines: list[str]) -> tuple[str, int]:
    """Returns the separator of `lines`, and the number of columns."""
    for separator in _SEPARATORS:
        widths = [len(row) for row, _ in _parse_rows(lines, separator)]
        if widths and (width := statistics.mode(widths[len(widths) // 2 :])) > 1:
            return separator, width
    return ",", 1


def _is_title(row: list[str], width: int) -> bool:
    """Returns whether `row` is text that is not `width` wide, or is padded with empty cells."""
    if len(row) != width:
        return any(map(_is_text, row))
    return width > 1 and _is_text(row[0]) and not any(row[1:])


def _is_header(row: list[str], body: list[list[str]]) -> bool:
    """Returns whether `row` has text above numbers, or ordered numbers unlike those of `body`."""
    numeric_columns, has_repeated_text = [], False
    for cell, *body_cells in zip(row, *body, strict=True):
        values = [float(text) for text in map(_normalize_number, body_cells) if text]
        if _is_text(cell) and len(values) > sum(map(_is_text, body_cells)):
            return True
        has_repeated_text |= _is_text(cell) and cell in body_cells
        if _normalize_number(cell) and values:
            numeric_columns.append((float(_normalize_number(cell)), np.array(values)))
    if has_repeated_text:
        return False
    if len(numeric_columns) < 2:
        return not any(map(_normalize_number, row)) and any(map(_is_text, row))
    start, steps = numeric_columns[0][0], np.diff([first for first, _ in numeric_columns])
    is_monotonic, is_consecutive = (steps > 0).all() or (steps < 0).all(), (steps == 1).all()
    atypical_fraction = np.mean([_is_atypical(first, values) for first, values in numeric_columns])
    is_out_of_range = any(not x.min() <= first <= x.max() for first, x in numeric_columns)
    is_numbering = is_consecutive and start in (0, 1)
    if is_consecutive and (atypical_fraction == 1 or 1900 <= start <= 2100) and not is_numbering:
        return True
    is_index = is_numbering and is_out_of_range and row[0] != "1"
    if len(numeric_columns) > 2 and ((is_monotonic and atypical_fraction > 0.5) or is_index):
        return True
    if is_numbering or (atypical_fraction == 1 and len(body) >= 10):
        raise UsageError(
            f"its first row, {', '.join(row[:5])}, may be column names or data; pass "
            "`header=True` or `header=False`"
        )
    return False


def _is_atypical(first: float, values: np.ndarray) -> bool:
    """Returns whether `first` is far outside `values`, or is an integer and none of them is."""
    is_distant = max(values.min() - first, first - values.max()) > np.ptp(values)
    return is_distant or (first % 1 == 0 and len(values) >= 10 and bool((values % 1 != 0).all()))


def _normalize_number(cell: str) -> str:
    """Returns `cell` in the syntax of `float`, or "" if it is not a number without grouping."""
    cell = cell.replace(",", ".").replace("\u2212", "-")
    return cell if re.fullmatch(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?", cell) else ""


def _is_text(cell: str) -> bool:
    return cell.lower() not in ("", *NUMERIC_MARKERS) and not _NUMERIC.fullmatch(cell)
