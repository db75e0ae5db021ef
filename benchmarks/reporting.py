"""Prints results as Markdown tables."""

import numpy as np


def format_number(value):
    """Formats `value` with three significant digits."""
    return f"{float(f'{value:.3g}'):,g}"


def format_range(values):
    """Formats `values` as "median (minimum to maximum)"."""
    median, low, high = (format_number(reduce(values)) for reduce in (np.median, np.min, np.max))
    return f"{median} ({low} to {high})"


def print_row(*cells):
    """Prints a table row. A cell that is not a string is replaced by its median."""
    texts = [cell if isinstance(cell, str) else format_number(np.median(cell)) for cell in cells]
    print(f"| {' | '.join(texts)} |", flush=True)


def print_header(*titles):
    print()
    print_row(*titles)
    print("|" + "---|" * len(titles))
