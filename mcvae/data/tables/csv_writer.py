"""Writes CSV in which a spreadsheet runs no text as a formula."""

import io
from collections.abc import Mapping
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from mcvae.data.tables.cells import decode_dictionary, get_cells


def escape_formulas(cells: pa.Array) -> pa.Array:
    """Returns `cells` with an apostrophe before each string that could be a formula."""
    cells = decode_dictionary(cells)
    if not pa.types.is_string(cells.type):
        return cells
    is_formula = pc.and_not(
        pc.match_substring_regex(cells, r"^[=+\-@\t\r]"),
        pc.match_substring_regex(cells, r"^[-+]?[\d.]+([eE][-+]?\d+)?$"),
    )
    return pc.if_else(is_formula, pc.binary_join_element_wise("'", cells, ""), cells)


def format_csv(columns: Mapping[str, Any], header: bool) -> bytes:
    """Returns `columns` as escaped CSV, with their names in the first row if `header` is true."""
    names = escape_formulas(pa.array(list(columns), pa.string())).to_pylist()
    table, buffer = pa.table(dict(columns)), io.BytesIO()
    escaped = [escape_formulas(get_cells(table, name)) for name in table.column_names]
    pa.csv.write_csv(pa.table(escaped, names), buffer, pa.csv.WriteOptions(include_header=header))
    return buffer.getvalue()
