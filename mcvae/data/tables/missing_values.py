"""Replaces the markers of missing cells with null."""

import contextlib
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from mcvae.data.tables import numbers
from mcvae.data.tables.cells import decode_dictionary, is_numeric

# These are missing in every column of a text file.
MARKERS = frozenset({"?", "N/A", "n/a", "#N/A", "NaN", "nan", "NULL", "null"})
# These are missing among numbers, in any letter case, but may be values in a text column.
NUMERIC_MARKERS = frozenset({*map(str.lower, MARKERS), "na", "<na>", "none", "-", "."})


def infer_markers(
    columns: Mapping[str, pa.Array], model_levels: Mapping[str, Collection[Any]]
) -> dict[str, set[str]]:
    """Returns the markers of missing cells in each column of a text file.

    A text column has those of `MARKERS` and those that a numeric column uses.

    Args:
        columns: The cells of each column, as strings.
        model_levels: A trained model's levels, by casefolded name. A level is never a marker.
    """
    candidates, numeric_names, numeric_markers = {}, set(), pa.array(NUMERIC_MARKERS)
    for name, cells in columns.items():
        is_candidate = pc.is_in(pc.ascii_lower(cells), numeric_markers)
        candidates[name] = set(cells.filter(is_candidate).unique().to_pylist())
        if candidates[name] - MARKERS:
            values = cells.filter(pc.invert(is_candidate)).drop_null()
            if len(values) and numbers.is_number(values).all():
                numeric_names.add(name)
    common_markers = MARKERS.union(*(candidates[name] for name in numeric_names))
    for name, markers in candidates.items():
        markers.difference_update(model_levels.get(name.casefold(), markers - common_markers))
    return candidates


def mask_markers(cells: pa.Array, markers: Collection[str]) -> pa.Array:
    """Returns `cells` with null for each of `markers`. Numbers are compared by value."""
    if not markers:
        return cells
    if pa.types.is_string(cells.type):
        return pc.if_else(pc.is_in(cells, pa.array(markers)), None, cells)
    if is_numeric(values := decode_dictionary(cells)):
        is_marker = find_numeric_markers(values.to_numpy(zero_copy_only=False), markers)
    elif pa.types.is_nested(values.type):
        return cells
    else:
        is_marker = np.asarray(pc.is_in(values.cast(pa.string()), pa.array(markers)))
    return cells.take(pa.array(np.arange(len(cells)), mask=is_marker))


def find_numeric_markers(values: np.ndarray, markers: Collection[str]) -> np.ndarray:
    """Returns a mask of the `values` that equal one of `markers`."""
    is_marker = np.zeros(values.shape, bool)
    for marker in markers:
        with contextlib.suppress(ValueError):  # The marker is not a number.
            is_marker |= values == float(marker)
    return is_marker
