"""Formats tables as CSV, Markdown and LaTeX, escaping the text of each cell."""

import csv
import io
import re
from collections.abc import Sequence
from typing import Any

type Rows = Sequence[Sequence[Any]]

_LATEX_ESCAPES = {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    **{character: "\\" + character for character in "&%$#_{}"},
}


def format_csv(rows: Rows) -> str:
    import pyarrow as pa  # Imported here, since it would slow the start of every command.

    from mcvae.data.tables.csv_writer import escape_formulas

    strings = [cell for row in rows for cell in row if isinstance(cell, str)]
    escapes = dict(zip(strings, escape_formulas(pa.array(strings)).to_pylist(), strict=True))
    writer = csv.writer(buffer := io.StringIO())
    writer.writerows([escapes[x] if isinstance(x, str) else x for x in row] for row in rows)
    return buffer.getvalue()


def format_markdown(rows: Rows) -> str:
    def escape_cell(cell: Any) -> str:
        return re.sub(r"[\\`*\[\]<>|&$~]|\b_|_\b", r"\\\g<0>", " ".join(str(cell).split()))

    header, *body = (f"| {' | '.join(map(escape_cell, row))} |" for row in rows)
    lines = [header, "|---" * len(rows[0]) + "|", *body, ""]
    return "\n".join(lines).replace(" +/- ", " \u00b1 ")


def format_latex(rows: Rows) -> str:
    def escape_cell(cell: Any) -> str:
        text = " ".join(str(cell).split()).translate(str.maketrans(_LATEX_ESCAPES))
        text = re.sub(r"^-(?=\d)", "$-$", re.sub(r"^[\[*]", r"{}\g<0>", text))
        return text.replace(" +/- ", r" $\pm$ ")

    header, *body = (" & ".join(map(escape_cell, row)) + r" \\" for row in rows)
    begin = rf"\begin{{tabular}}{{l{'r' * (len(rows[0]) - 1)}}}"
    return "\n".join([begin, r"\hline", header, r"\hline", *body, r"\hline", r"\end{tabular}", ""])
