"""Report sections on how well a model fits each column of a table."""

from typing import Any

import jax
import numpy as np

from mcvae.data.batches import get_features, take_examples
from mcvae.data.tables.columns import Column, get_feature_columns
from mcvae.models import VAE
from mcvae.models.optional_methods import OptionalMethods, get_optional_method
from mcvae.runs import FinishedRun, Section

from . import plots

_MAX_ROWS = 2000
_MAX_PLOTTED_COLUMNS = 24
_MAX_LISTED_COLUMNS = 100
_MAX_LEVELS = 8
_PLOTS_PER_ROW = 4


def build_sections(run: FinishedRun) -> list[Section]:
    """Returns the sections for a table and a `VAE`. The units of other models are unknown."""
    if not (run.dataset.is_table and isinstance(model := run.model, VAE)):
        return []
    if (simulate := get_optional_method(model, OptionalMethods.simulate)) is None:
        return []
    x = take_examples(run.held_out, slice(_MAX_ROWS))

    def reconstruct_and_sample(params: Any, x: Any) -> Any:
        posterior_key, key = jax.random.split(jax.random.key(run.config.seed))
        z = model.posterior(params, x).sample(posterior_key)
        means = model.reconstruct(params, z, model.label_of(x))
        return means, simulate(params, key, _MAX_ROWS)[0]

    try:
        outputs = jax.device_get(jax.jit(reconstruct_and_sample)(run.params, x))
    except NotImplementedError:  # A user's likelihood need not implement `sample`.
        return []
    # The shift may have been removed from the run's model, so the units come from the statistics.
    shift, scale = (run.statistics.shift, run.statistics.scale) if model.scaling else (0, 1)
    data, means, samples = (get_features(b) * np.float64(scale) + shift for b in (x, *outputs))
    columns = get_feature_columns(model.adapt_schema(run.statistics.schema))
    names = run.statistics.columns or map(str, range(1, 1 + data.shape[1]))
    columns = columns or [Column(name, "real") for name in names]
    return [_tabulate_errors(run, columns, data, means), _plot_histograms(columns, data, samples)]


def _tabulate_errors(
    run: FinishedRun, columns: list[Column], data: np.ndarray, reconstructions: np.ndarray
) -> Section:
    table: list[list[str]] = [["column", "type", "missing", "error", "error of a constant"]]
    for index, column in enumerate(columns[:_MAX_LISTED_COLUMNS]):
        is_observed, errors = ~np.isnan(data[:, index]), ["", ""]
        cells, predictions = data[is_observed, index], reconstructions[is_observed, index]
        if len(cells) and column.levels:
            mode_rate = np.unique(cells, return_counts=True)[1].max() / len(cells)
            errors = [f"{np.mean(cells != predictions):.0%} wrong", f"{1 - mode_rate:.0%} wrong"]
        elif len(cells):
            rmse = np.sqrt(np.mean(np.square(cells - predictions)))
            errors = [f"{rmse:.3g}", f"{cells.std():.3g}"]
        table.append([column.name, column.kind, f"{1 - is_observed.mean():.0%}", *errors])
    excluded = [c for c in run.statistics.schema if not get_feature_columns([c])]
    names = [f"{c.name or 'the first'} ({c.kind})" for c in excluded[:_MAX_LISTED_COLUMNS]]
    text = (
        f"Each {run.dataset.split} row is reconstructed from one draw of its latents. The error is "
        "the root mean square, in the column's units, or the fraction of wrong classes. A column "
        "whose error is near that of a constant is not explained by the latents."
    )
    text += f" Not modeled: {', '.join(names)}." if names else ""
    return Section("columns", "Fit by column", text, table=table)


def _plot_histograms(columns: list[Column], data: np.ndarray, samples: np.ndarray) -> Section:
    row_count = -(-min(len(columns), _MAX_PLOTTED_COLUMNS) // _PLOTS_PER_ROW)
    chart, axes = plots.create_panels(_PLOTS_PER_ROW, 1.6, rows=row_count)
    for ax, column, cells, draws in zip(axes, columns, data.T, samples.T, strict=False):
        cells = cells[~np.isnan(cells)]
        ax.set(yticks=[])
        ax.set_title(plots.escape_math(column.name[:28]), fontsize=9)
        ax.tick_params(labelsize=7)
        if column.levels:
            rates = [(x[:, None] == column.codes).sum(0) / max(len(x), 1) for x in (cells, draws)]
            indices = np.sort(np.argsort(-rates[1])[:_MAX_LEVELS])
            for rate, offset in zip(rates, (-0.2, 0.2), strict=True):
                ax.bar(np.arange(len(indices)) + offset, rate[indices], 0.4)
            names = [
                plots.escape_math(f"{column.levels[i]}".removesuffix(".0")[:9]) for i in indices
            ]
            ax.set_xticks(range(len(indices)), names, rotation=40 * (len(indices) > 3))
        elif len(cells):
            low, high = np.quantile(np.concatenate([cells, draws]), (0.005, 0.995))
            bins = np.linspace(low, high + 1e-9, 16)
            if column.kind == "count" and high - low < 20:
                bins = np.arange(int(low) - 0.5, high + 1)
            styles: Any = {"alpha": 0.6}, {"histtype": "step", "linewidth": 1.5}
            for values, style in zip((cells, draws), styles, strict=True):
                ax.hist(values, bins, weights=np.full(len(values), 1 / len(values)), **style)
    for ax in axes[len(columns) :]:
        ax.set_visible(False)
    text = "Blue is the held-out rows, and orange is rows sampled from the model."
    return Section("samples", "Real and sampled values", text, chart)
