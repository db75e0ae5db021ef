"""Plots a sweep's metrics against steps, time and calls of f."""

import textwrap
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

import mcvae
from mcvae.runs import Section

from ..report import plots

_X_LABELS = ("step", "seconds in train steps", "calls of f per example")
_LEGEND_WIDTH = 120  # Characters.
_LEGEND_LINE_INCHES, _MAX_LEGEND_LINES = 0.18, 100


class History(NamedTuple):
    """A finished run's rows of metrics, and its calls of f per example and step."""

    rows: list[dict[str, Any]]
    calls_of_f: float


type _Groups = Mapping[str, Sequence[History]]


def build_sections(groups: _Groups) -> list[Section]:
    """Plots `groups`, which maps each label to the runs that differ only in their seed."""
    if not groups:
        return []
    names = {name for runs in groups.values() for name in runs[0].rows[-1]}
    split = "validation" if "validation_elbo" in names else "test"
    text = "A call of f decodes one draw, so the third panel compares equal budgets."
    sections = [
        _build_section("curves", "Held-out ELBO", text, groups, f"{split}_elbo"),
        _build_section("training", "Training objective", "", groups, "train_objective"),
    ]
    if any(name.startswith("variance_") for name in names):
        text = "The encoder gradient's variance due to latent draws, summed over its parameters."
        sections.append(_build_section("variance", "Gradient variance", text, groups, ""))
    return sections


def _build_section(name: str, heading: str, text: str, groups: _Groups, suffix: str) -> Section:
    """Plots the metric whose name ends in `suffix` or, if that is empty, each tracked variance."""
    chart, axes = plots.create_panels(len(_X_LABELS), 3.5, sharey=True)
    lines = {}
    for label, runs in groups.items():
        names = runs[0].rows[-1]
        metrics = [
            n for n in names if (n.endswith(suffix) if suffix else n.startswith("variance_"))
        ]
        for metric in metrics:
            estimator = metric.removeprefix("variance_")
            is_ambiguous = not suffix and (len(metrics) > 1 or estimator not in label)
            lines[f"{estimator} along {label}" if is_ambiguous else label] = runs, metric
    for index, (label, (runs, metric)) in enumerate(lines.items()):
        common_steps = set.intersection(*({row["step"] for row in run.rows} for run in runs))
        logs = [[row for row in run.rows if row["step"] in common_steps] for run in runs]
        mean = mcvae.average(np.array([[r[metric]["value"] for r in log] for log in logs], float))
        errors = np.zeros_like(mean.value) if mean.stderr is None else mean.stderr
        steps = np.array([row["step"] for row in logs[0]])
        seconds = np.mean([[row["seconds"] for row in log] for log in logs], 0)
        label = plots.escape_math(textwrap.fill(label, _LEGEND_WIDTH))
        linestyle = ("-", "--", ":")[index // len(plots.COLORS) % 3]
        for ax, x in zip(axes, (steps, seconds, steps * runs[0].calls_of_f), strict=True):
            plots.plot_band(ax, x, mean.value, errors, label=label, linestyle=linestyle)
    for ax, label in zip(axes, _X_LABELS, strict=True):
        ax.set(xlabel=label)
        ax.locator_params(axis="x", nbins=4)
    axes[0].set(ylabel=heading + " (nats)" * bool(suffix), yscale="linear" if suffix else "log")
    handles, labels = axes[0].get_legend_handles_labels()
    ncols = max(1, min(3, _LEGEND_WIDTH // max(map(len, labels), default=1)))
    chart.legend(
        handles, labels, loc="outside lower center", ncols=ncols, frameon=False, fontsize=8
    )
    line_count = min(sum(label.count("\n") + 1 for label in labels) / ncols, _MAX_LEGEND_LINES)
    chart.set_figheight(chart.get_figheight() + _LEGEND_LINE_INCHES * line_count)
    text += " Bands are two standard errors over seeds."
    return Section(name, heading, text.strip(), chart)
