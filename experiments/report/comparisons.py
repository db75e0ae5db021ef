"""Converts a comparison of estimators to a report section and to summary entries."""

from functools import partial
from operator import mul
from typing import Any

import jax

from mcvae.diagnostics import Comparison
from mcvae.runs import Section

from . import plots


def build_section(name: str, heading: str, text: str, comparison: Comparison) -> Section:
    rows = dict(sorted(comparison.items(), key=lambda item: item[1].variance_time))
    chart, (variance_ax, cost_ax) = plots.create_panels(2, 1.0 + 0.24 * len(rows), sharey=True)
    colors = [plots.COLORS[row.biased] for row in rows.values()]
    variances = {estimator: row.total for estimator, row in rows.items()}
    costs = {n: jax.tree.map(partial(mul, 1e3 * row.seconds), row.total) for n, row in rows.items()}
    plots.plot_estimates(variance_ax, variances, "gradient variance", colors)
    plots.plot_estimates(cost_ax, costs, "variance x ms", colors)
    legend = (
        " Rows are ranked by variance times milliseconds, which is proportional to the time needed "
        "for a given error. Orange marks a bias detected at p < 0.001, shown as a fraction of the "
        "gradient's norm in the group where it is most significant. Errors are over repeats; bars "
        "are two standard errors."
    )
    # The column that ranks the rows comes first, so that a narrow window never hides it.
    table = [[first, last, *middle] for first, *middle, last in Comparison(rows).table()]
    return Section(name, heading, text + legend, chart, table)


def to_summary(comparison: Comparison) -> dict[str, Any]:
    return {name: vars(row) | {"biased": row.biased} for name, row in comparison.items()}
