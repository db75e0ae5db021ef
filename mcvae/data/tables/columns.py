"""Describes a table's columns: their kinds, and the scaling that a model needs."""

import dataclasses
from collections.abc import Sequence
from typing import Any, Self

import numpy as np

from mcvae._core.errors import UsageError

CLASS_KINDS = ("binary", "categorical", "constant")
FEATURE_KINDS = ("real", "positive", "count", *CLASS_KINDS)
UNMODELED_KINDS = ("id", "date", "text", "label", "carried")

_STEPS_PER_SPREAD = 100
_KNEES = (0.03, 0.3, 1, 3)  # In standard deviations.
_WARP_PENALTY = 0.5  # In nats per cell. A warp hides linear relations, so it is for long tails.


@dataclasses.dataclass(frozen=True)
class Column:
    """One column of a table.

    A model takes (value - shift) / scale. If that cannot be negative, it is first warped, which is
    like a logarithm below `knee` and changes nothing far above it.

    Attributes:
        name: As in the header, or its position from 1.
        kind: One of `FEATURE_KINDS`, or of `UNMODELED_KINDS`, which the model ignores.
        levels: The classes of a binary, categorical or constant column.
        stepped: Whether its values lie on a grid from 0: a count, or a positive column with zeros.
        shift, scale, knee: As above.
        center, width: The mean and standard deviation of the warped values.
        spread: The standard deviation before the warp.
        index: Its position in the table.
        bounds: The minimum and maximum of a numeric column.
        decimals: The number of decimal places of its values, if that is at most 12.
        dtype: Its dtype in pandas, NumPy or Arrow. For a pandas Categorical, that of `categories`.
        categories, ordered: Those of a pandas Categorical.
        has_header: Whether `name` was in the data, and not generated from the column's index.
        has_integer_name: Whether `name` was an integer in the data.
        missing_markers: The strings that a text file used for its missing cells.
    """

    name: str
    kind: str
    levels: tuple[Any, ...] = ()
    stepped: bool = False
    shift: float = 0.0
    scale: float = 1.0
    knee: float = 0.0
    center: float = 0.0
    width: float = 1.0
    spread: float = 1.0
    index: int = 0
    bounds: tuple[float, ...] = ()
    decimals: int | None = None
    dtype: str = ""
    categories: tuple[Any, ...] = ()
    ordered: bool = False
    has_header: bool = False
    has_integer_name: bool = False
    missing_markers: tuple[str, ...] = ()

    @classmethod
    def from_json(cls, attributes: dict[str, Any]) -> Self:
        """Returns the column with those `attributes`, whose tuples JSON stores as lists."""
        values: Any = {n: tuple(x) if isinstance(x, list) else x for n, x in attributes.items()}
        return cls(**values)

    @property
    def is_numeric(self) -> bool:
        """Whether its cells are stored as themselves, and not as the index of their level."""
        if any(isinstance(level, str) for level in self.levels):
            return False
        return len(np.unique(np.array(self.levels, np.float32))) == len(self.levels)

    @property
    def codes(self) -> np.ndarray:
        """The number that is stored for each level."""
        return np.array(self.levels if self.is_numeric else range(len(self.levels)), np.float32)

    def constrain_estimates(self, values: np.ndarray) -> np.ndarray:
        """Returns `values` clipped to `bounds` in a column of integers. Others may extrapolate."""
        return values.clip(self.bounds[0], self.bounds[1]) if self.decimals == 0 else values

    def constrain_samples(self, values: np.ndarray) -> np.ndarray:
        """Returns `values` rounded to `decimals`, and reflected into `bounds`.

        Clipping would put a point mass on each bound.
        """
        if not self.bounds:
            return values
        margin = 0 if self.decimals is None else 10.0**-self.decimals / 2
        low, high = self.bounds[0] - margin, self.bounds[1] + margin
        values = np.where(values > high, 2 * high - values, values)
        values = np.where(values < low, 2 * low - values, values)
        values = values if self.decimals is None else values.round(self.decimals) + 0.0
        return values.clip(self.bounds[0], self.bounds[1])

    def fit_scaling(self, values: np.ndarray) -> Self:
        """Returns the column with its scaling and warp fitted to the training `values`."""
        if self.kind in CLASS_KINDS:
            return self
        values = values[~np.isnan(values)].astype(np.float64)
        values = values if len(values) else np.ones(1)
        spread = float(values.std()) or 1.0
        if self.kind == "real":
            return dataclasses.replace(self, shift=float(values.mean()), scale=spread)
        scale = 1.0 if self.kind == "count" else spread / (_STEPS_PER_SPREAD if self.stepped else 1)
        x, spread = values / scale + self.stepped / 2, spread / scale
        nonzero_x = x[values > 0] if (values > 0).any() else x

        def score_knee(knee: float) -> float:
            """Returns the log likelihood of a Gaussian on the warped values, minus any penalty."""
            log_slope = -np.log(-np.expm1(-nonzero_x / knee)).mean()
            penalty = _WARP_PENALTY * (knee > spread * _KNEES[0])
            return log_slope - np.log(_warp_values(nonzero_x, knee).std() + 1e-3 * knee) - penalty

        knee = max((spread * factor for factor in _KNEES), key=score_knee)
        center, width = (
            float(_warp_values(x, knee).mean()),
            float(_warp_values(x, knee).std()) or 1.0,
        )
        return dataclasses.replace(
            self, scale=scale, knee=knee, center=center, width=width, spread=spread
        )


def get_feature_columns(columns: Sequence[Column]) -> list[Column]:
    """Returns the `columns` that are the model's features, in the model's order."""
    return [column for column in columns if column.kind in FEATURE_KINDS]


def format_columns(columns: Sequence[Column], max_names: int = 12) -> str:
    """Returns a line per kind, with the names of up to `max_names` of its `columns`."""
    lines = []
    for kind in (*FEATURE_KINDS, *UNMODELED_KINDS):
        if names := [column.name or "(unnamed)" for column in columns if column.kind == kind]:
            suffix = f", and {len(names) - max_names:,} more" * (len(names) > max_names)
            role = " (not modeled)" * (kind in UNMODELED_KINDS)
            lines.append(f"  {kind}{role}: {', '.join(names[:max_names])}{suffix}")
    if markers := format_missing_markers(columns):
        lines.append(f"  read as missing: {markers}")
    return "\n".join(lines)


def format_missing_markers(columns: Sequence[Column]) -> str:
    """Returns the `missing_markers` of all `columns`, separated by commas."""
    markers = {marker for column in columns for marker in column.missing_markers}
    return ", ".join(map(repr, sorted(markers - {""})))


def _warp_values(x: np.ndarray, knee: float) -> np.ndarray:
    return x + knee * np.log(-np.expm1(-x / knee))


def find_column_name(names: Sequence[str], name: str) -> str:
    """Returns `name` if it is in `names`, or else its only match in another letter case."""
    matches = [name] if name in names else [n for n in names if n.casefold() == name.casefold()]
    if len(matches) != 1:
        choices = ", ".join(names[:30]) + (", ..." if len(names) > 30 else "")
        raise UsageError(f"{len(matches) or 'no'} columns are named {name!r} among: {choices}")
    return matches[0]
