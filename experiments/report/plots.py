"""Plotting functions that several reports use."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from mcvae import Estimate

# Okabe and Ito's colors, which readers with color blindness can distinguish.
COLORS = ("#0072b2", "#e69f00", "#009e73", "#cc79a7", "#d55e00", "#56b4e9", "#000000", "#999999")


def create_panels(
    columns: int = 1, height: float = 3.2, width: float = 9.0, rows: int = 1, **options: Any
) -> tuple[Any, Any]:
    """Returns a figure and its axes, row by row. `height` is that of one row, in inches."""
    from matplotlib.figure import Figure  # Slow to import, and not needed until training ends.

    chart = Figure(figsize=(width, rows * height), layout="constrained")
    axes = chart.subplots(rows, columns, squeeze=False, **options).ravel()
    for ax in axes:
        ax.set_prop_cycle(color=COLORS)
        ax.spines[["top", "right"]].set_visible(False)
    return chart, axes


def get_colors(count: int) -> Sequence[Any]:
    """Returns `count` colors, which are distinct for a `count` of up to 20."""
    from matplotlib import colormaps

    if count < len(COLORS):
        return COLORS[:count]
    return list(map(colormaps["tab10" if count <= 10 else "tab20"], range(count)))


def escape_math(text: object) -> str:
    """Escapes `text` so that matplotlib does not parse it as mathtext."""
    return str(text).replace("$", r"\$")


def plot_band(ax: Any, x: Any, values: Any, errors: Any, **style: Any) -> None:
    """Plots `values` as a line, with a band of twice the standard `errors` on each side."""
    values, errors = np.array(values, float), np.array(errors, float)
    (line,) = ax.plot(x, values, marker="o" if len(values) < 12 else None, markersize=3, **style)
    low, high = values - 2 * errors, values + 2 * errors
    ax.fill_between(x, low, high, color=line.get_color(), alpha=0.2, linewidth=0)


def plot_metric(ax: Any, metrics: Sequence[Mapping[str, Any]], name: str, **style: Any) -> None:
    """Plots the metric `name` against the step, from the rows `metrics` of metrics.jsonl."""
    rows = [row for row in metrics if name in row]
    values, errors = ([row[name][field] for row in rows] for field in ("value", "stderr"))
    plot_band(ax, [row["step"] for row in rows], values, errors, **style)
    ax.set(xlabel="step")
    ax.locator_params(axis="x", nbins=4)


def plot_estimates(
    ax: Any, estimates: Mapping[str, Estimate], label: str, colors: Any = COLORS[0]
) -> None:
    """Plots `estimates` from top to bottom, on a log scale, with bars of two standard errors."""
    values = np.array([float(estimate.value) for estimate in estimates.values()])
    errors = np.array([float(0 if e.stderr is None else e.stderr) for e in estimates.values()])
    x, y = np.where(values > 0, values, np.nan), -np.arange(len(values))
    ax.errorbar(x, y, xerr=np.minimum(2 * np.abs(errors), 0.9 * x), fmt="none", color="#555")
    ax.scatter(x, y, c=colors, zorder=3)
    names = [escape_math(name) for name in estimates]
    ax.set(xlabel=label, yticks=y, yticklabels=names, ylim=(0.4 - len(values), 0.6))
    if (values > 0).any():
        ax.set_xscale("log")
        ax.tick_params(axis="x", which="minor", labelbottom=False)
        low, high = np.log10(np.nanmin(x)), np.log10(np.nanmax(x))
        ax.set_xlim(10 ** np.floor(low - 0.05), 10 ** np.ceil(high + 0.05))
    ax.grid(color="#e5e5e5")


def is_image(shape: Sequence[int]) -> bool:
    return len(shape) == 3 and shape[-1] in (1, 3)


def show_images(
    ax: Any, rows: Any, labels: Sequence[str] = (), captions: Sequence[str] = ()
) -> None:
    """Tiles `rows`, images in [0, 1] with shape (rows, columns, height, width, channels)."""
    rows = np.pad(np.clip(rows, 0, 1), ((0, 0), (0, 0), (1, 1), (1, 1), (0, 0)), constant_values=1)
    row_count, column_count, height, width, channel_count = rows.shape
    image = rows.swapaxes(1, 2).reshape(row_count * height, column_count * width, channel_count)
    ax.imshow(image, cmap="gray", vmin=0, vmax=1, interpolation="nearest")
    ax.set_yticks((np.arange(len(labels)) + 0.5) * height, labels)
    ax.set_xticks((np.arange(len(captions)) + 0.5) * width, captions)
    ax.tick_params(length=0)
    ax.spines[:].set_visible(False)
