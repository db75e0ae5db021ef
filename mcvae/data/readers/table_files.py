"""Reads delimited text and Parquet files as Arrow tables."""

import csv
import functools
import io
import itertools
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from mcvae._core.errors import UsageError
from mcvae.data.arrays import check_size
from mcvae.data.readers.options import ReadOptions
from mcvae.data.readers.table_layout import TableLayout, find_layout
from mcvae.data.tables import numbers
from mcvae.data.tables.columns import get_feature_columns
from mcvae.data.tables.frames import as_table, build_table, make_names_unique
from mcvae.data.tables.missing_values import infer_markers, mask_markers

MAX_TEXT_BYTES = 2**30

_HEAD_LINE_COUNT = 200
_SUMMARY = re.compile(
    r"((grand|sub) ?)?(total|sum|mean|average|avg|median|std|stdev|sd|min|max|count)s?:?", re.I
)


def read_text_table(path: Path, options: ReadOptions) -> pa.Table:
    """Returns the delimited text in `path`, which may be gzipped, with null for a missing cell.

    Only the columns that `options` selects are parsed as numbers. The others stay text.
    """
    check_size(path, path.stat().st_size, MAX_TEXT_BYTES)
    try:
        columns, layout = _read_columns(path, options.header)
        markers = {name: set(options.missing_values) for name in columns}
        if not options.missing_values:
            matches_schema = layout.has_header or len(options.schema) == len(columns)
            features = get_feature_columns(options.schema) if matches_schema else ()
            markers = infer_markers(columns, {c.name.casefold(): c.levels for c in features})
        for name in columns:
            columns[name] = mask_markers(columns[name], markers[name])
        selected = options.select_names(list(columns))
        _check_single_header({name: columns[name][:_HEAD_LINE_COUNT] for name in selected})
        decimal = options.decimal or numbers.infer_decimal_mark(
            {name: columns[name] for name in selected}, layout.separator
        )
        for name in selected:  # One at a time, so that each frees its text.
            columns[name] = numbers.infer_numbers(name, columns[name], decimal)
            columns[name] = mask_markers(columns[name], options.missing_values)
        pa.default_memory_pool().release_unused()
    except UnicodeDecodeError:
        raise UsageError(f"cannot read {path}: save it as UTF-8") from None
    except (ValueError, csv.Error, OSError) as error:
        raise UsageError(f"cannot read {path}: {error}") from error
    attributes = [
        {"has_header": layout.has_header, "missing_markers": sorted(markers[name])}
        for name in columns
    ]
    return build_table(list(columns), list(columns.values()), attributes)


def read_parquet(path: Path, options: ReadOptions) -> pa.Table:
    """Returns the Parquet file `path`, with null for each of `options.missing_values`."""
    from pyarrow import parquet

    try:
        with path.open("rb") as file:
            reader = parquet.ParquetFile(file)
            check_size("as float32, it", 4 * reader.metadata.num_rows * reader.metadata.num_columns)
            return as_table(reader.read(), options.missing_values)
    except (pa.ArrowException, ValueError) as error:
        raise UsageError(f"cannot read {path}: {error}") from error


def _read_columns(path: Path, header: bool | None) -> tuple[dict[str, pa.Array], TableLayout]:
    """Returns each column as trimmed strings, null where empty, without the empty rows."""
    source: Any = path
    if path.suffix.lower() == ".gz":
        with pa.input_stream(path, "gzip") as file:
            content = b"".join(itertools.islice(iter(lambda: file.read(2**24), b""), 65))
        check_size("unzipped, it", len(content), MAX_TEXT_BYTES)
        source = pa.py_buffer(content)
    with io.TextIOWrapper(pa.input_stream(source, None), "utf-8-sig", newline="") as lines:
        head_lines = list(itertools.islice(lines, _HEAD_LINE_COUNT))
        layout = find_layout(head_lines, header)
        if layout.separator == " ":  # Arrow cannot merge runs of spaces.
            rows = (" ".join(line.split()) + "\n" for line in itertools.chain(head_lines, lines))
            source = pa.py_buffer("".join(rows).encode())
    with pa.input_stream(source, None) as stream:
        has_quotes = any(b'"' in chunk for chunk in iter(lambda: stream.read(2**20), b""))
    keys = [str(index) for index in range(len(layout.names))]
    blank_characters = f' "{layout.separator}'
    cells = pa.csv.read_csv(
        pa.input_stream(source, None),
        pa.csv.ReadOptions(
            column_names=keys, skip_rows=layout.data_start, use_threads=False, block_size=2**24
        ),
        pa.csv.ParseOptions(
            delimiter=layout.separator,
            newlines_in_values=True,
            invalid_row_handler=lambda row: "error" if row.text.strip(blank_characters) else "skip",
        ),
        pa.csv.ConvertOptions(column_types=dict.fromkeys(keys, pa.string())),
    ).columns
    for index in range(len(cells)):
        if has_quotes:
            _check_quotes(cells[index], layout)
        text = pc.utf8_trim_whitespace(cells[index].combine_chunks())
        cells[index] = pc.if_else(pc.equal(text, ""), None, text)
        pa.default_memory_pool().release_unused()
    if (has_value := functools.reduce(pc.or_, map(pc.is_valid, cells))).false_count:
        for index in range(len(cells)):
            cells[index] = cells[index].filter(has_value)
    if not len(cells[0]):
        raise UsageError("it has no rows")
    last_cell = cells[0][-1].as_py() or ""
    if _SUMMARY.fullmatch(last_cell) and pc.equal(cells[0], last_cell).true_count == 1:
        raise UsageError(f"its last row is a {last_cell.lower()}, not an example; remove it")
    # A trailing separator leaves a column with no name and no cells.
    indices = [i for i, name in enumerate(layout.names) if name or cells[i].is_valid().true_count]
    names = make_names_unique([layout.names[i] for i in indices])
    return dict(zip(names, (cells[i] for i in indices), strict=True)), layout


def _check_quotes(cells: pa.ChunkedArray, layout: TableLayout) -> None:
    """Raises an error if every multi-line cell of `cells` has a row's separators per line."""
    is_multiline = pc.match_substring_regex(cells, r"[\r\n]\s*\S")
    texts, separator_count = cells.filter(is_multiline).to_pylist(), len(layout.names) - 1
    if texts and all(
        text.count(layout.separator) >= separator_count * len(re.findall(r"[\r\n]\s*\S", text))
        and not any(line.count(layout.separator) > separator_count for line in text.splitlines())
        for text in texts
    ):
        raise UsageError(
            f'a quote (") in row {pc.index(is_multiline, True).as_py() + 1}, before '
            f"{texts[0][:20]!r}, joins several rows into one cell; remove it or double it inside "
            "a quoted cell"
        )


def _check_single_header(columns: Mapping[str, pa.Array]) -> None:
    """Raises an error if the first row has no number, and has text above a numeric column."""
    first_row = pa.array([cells[0].as_py() for cells in columns.values()], pa.string())
    is_text = ~numbers.is_number(first_row)
    headings = [
        cells[0].as_py()
        for cells in itertools.compress(columns.values(), is_text)
        if cells[1:].is_valid().true_count > 2 and numbers.is_number(cells[1:]).all()
    ]
    if headings and first_row.filter(~is_text).null_count == (~is_text).sum():
        raise UsageError(
            f"row 1 ({', '.join(headings[:5])}) has text above numbers, like a second "
            "header row; keep one row of column names"
        )
