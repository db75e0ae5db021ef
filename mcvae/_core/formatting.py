"""Formats results as text, and as rows of a table."""

from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax.typing import ArrayLike

from mcvae._core.estimate import Estimate

_ARRAY_TYPES = jax.Array | np.ndarray | np.generic


def figure(value: Any, error_digits: int = 2) -> str:
    """Formats a number, or an estimate to the digits that its error supports.

    Args:
        value: A number, a scalar `Estimate`, or a dict of "value" and "stderr".
        error_digits: The significant digits of the error.

    Returns:
        Text such as "1.234 +/- 0.056".
    """
    if isinstance(value, Estimate):
        value = {"value": value.value, "stderr": value.stderr}
    if not isinstance(value, dict):
        return f"{value:.4g}" if isinstance(value, float) else str(value)
    if not value["stderr"] or not np.isfinite(value["stderr"]):
        return "none" if value["value"] is None else f"{value['value']:.6g}"
    digits = max(0, error_digits - 1 - int(np.floor(np.log10(value["stderr"]))))
    return f"{value['value']:.{digits}f} +/- {value['stderr']:.{digits}f}"


def format_table(rows: Sequence[Sequence[str]]) -> str:
    """Formats `rows` of cells as a table with left-aligned columns."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def format_per_example(name: str, fields: Mapping[str, object]) -> str:
    """Returns the repr of class `name`, with a summary line for each per-example field."""
    lines = format_table([[f"  {field}", _summarize_array(x)] for field, x in fields.items()])
    first = next(iter(fields.values()))
    count = first.size if isinstance(first, _ARRAY_TYPES | jax.ShapeDtypeStruct) else None
    examples = "" if count is None else f" of {count:,} example{'' if count == 1 else 's'}"
    return f"{name}{examples}\n{lines}"


def make_per_example_records(fields: Mapping[str, ArrayLike]) -> list[dict[str, Any]]:
    """Returns one flat dict of `fields` per example, with its row-major index under "example"."""
    columns = [np.ravel(np.asarray(x)) for x in fields.values()]
    return [
        flat_record({"example": index, **dict(zip(fields, row, strict=True))})
        for index, row in enumerate(zip(*columns, strict=True))
    ]


def _summarize_array(x: object) -> str:
    """Formats `x` as its only entry, its count of true entries, or its mean and range."""
    if isinstance(x, jax.core.Tracer) or not isinstance(x, _ARRAY_TYPES):
        return repr(x)
    values = np.ravel(np.asarray(x))
    if values.size == 0:
        return "none"
    if values.size == 1:
        return figure(values.item())
    if values.dtype == bool:
        return f"{values.sum():,} of {values.size:,}"
    with np.errstate(invalid="ignore"):
        return f"mean {values.mean():.4g}, from {values.min():.4g} to {values.max():.4g}"


def flat_record(metrics: Mapping[Any, Any]) -> dict[str, Any]:
    """Flattens a result into one row of a table.

    Args:
        metrics: Numbers, text, estimates, and mappings of those.

    Returns:
        A dict in which an estimate under `name` has become `name` and `name_stderr`, a mapping's
        entries are named `outer_inner`, and arrays are Python numbers or lists.

    >>> flat_record({"step": 5, "test": {"elbo": Estimate(np.float32(-9), np.float32(0.5))}})
    {'step': 5, 'test_elbo': -9.0, 'test_elbo_stderr': 0.5}
    """
    record: dict[str, Any] = {}
    for name, value in metrics.items():
        if isinstance(value, Estimate):
            value = {"value": value.value, "stderr": value.stderr}
        if not isinstance(value, Mapping):
            record[str(name)] = np.asarray(value).tolist() if hasattr(value, "shape") else value
        elif value.keys() == {"value", "stderr"}:  # The JSON form of an estimate.
            record |= flat_record({name: value["value"], f"{name}_stderr": value["stderr"]})
        else:
            record |= flat_record({f"{name}_{inner}": x for inner, x in value.items()})
    return record
