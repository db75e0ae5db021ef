"""Estimates the area under a curve from the fraction of random points that fall below it."""

import dataclasses
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np

import mcvae
from mcvae import figure
from mcvae._core.errors import UsageError
from mcvae._core.settings import resolve_name
from mcvae.runs import Report, Section, Settings, Study, setting
from mcvae.samplers import SAMPLERS

from .report import page, plots
from .support.integrands import INTEGRANDS, Integrand

_RUN_COUNT = 32
_PLOTTED_RUN_COUNT = 6
_MAX_TRACE_POINTS = 2**16
_MAX_EXPLORER_POINTS = 3000


@dataclasses.dataclass(frozen=True)
class Config(Settings):
    integrand: str = setting("bumps", f"{', '.join(INTEGRANDS)}, or package.module:function.")
    a: float | None = setting(None, "The lower limit. Your own function needs a, b and c.")
    b: float | None = setting(None, "The upper limit.")
    c: float | None = setting(None, "The rectangle's height, at least the maximum of f.", above=0)
    num_samples: int = setting(100_000, "The number of points.", least=1, most=10**13)
    sampler: str = setting("iid", "A name, or package.module:name.")
    num_replicates: int = setting(
        8, "Independent groups of a correlated sampler, for the error bar.", least=1, most=10**6
    )


def resolve_problem(config: Config) -> tuple[Integrand, Any]:
    """Returns the validated integrand and sampler of `config`."""
    integrand = resolve_name("integrand", config.integrand, INTEGRANDS)
    bounds = {name: value for name in "abc" if (value := getattr(config, name)) is not None}
    if not isinstance(integrand, Integrand):
        if len(bounds) < 3:
            raise UsageError(f"--integrand={config.integrand} needs --a, --b and --c")
        integrand = Integrand(integrand, **bounds)
    integrand, sampler = (
        integrand._replace(**bounds),
        resolve_name("sampler", config.sampler, SAMPLERS),
    )
    mcvae.samplers.group_size(sampler, config.num_samples, _count_replicates(config, sampler))
    try:
        mcvae.hit_or_miss(jax.random.key(0), *integrand, _MAX_TRACE_POINTS)
    except jax.errors.JAXTypeError as error:
        raise UsageError(f"--integrand={config.integrand} must use jax.numpy") from error
    return integrand, sampler


def run_study(config: Config, directory: Path) -> Report:
    from scipy.integrate import quad

    integrand, sampler = resolve_problem(config)
    key, trace_key = jax.random.split(jax.random.key(config.seed))
    count, replicates = config.num_samples, _count_replicates(config, sampler)
    area = mcvae.hit_or_miss(key, *integrand, count, sampler, num_replicates=replicates)
    f, a, b = jax.jit(integrand.f), integrand.a, integrand.b
    true_area = quad(lambda x: float(f(x)), a, b, limit=200, epsrel=1e-6, full_output=True)[0]
    traces = _sample_traces(trace_key, integrand, sampler, min(max(count, 16), _MAX_TRACE_POINTS))

    answer = f"{count:,} {sampler.name} points estimate the area under {config.integrand} as "
    answer += figure(area)
    summary: dict[str, Any] = {"integral": area, "true_area": true_area, "stderr_over": "draws"}
    if area.stderr is not None:
        summary["interval"] = low, high = area.interval()
        answer += f" (standard error over draws; 95% interval {low:.6g} to {high:.6g})"
    sections = [
        _build_explorer_section(traces, integrand, true_area, sampler.independent),
        _build_rectangle_section(traces, integrand),
        _build_convergence_section(traces, true_area),
    ]
    return Report("Hit or miss", f"{answer}. Quadrature gives {true_area:.6g}.", sections, summary)


def _count_replicates(config: Config, sampler: Any) -> int:
    return 1 if getattr(sampler, "independent", True) else config.num_replicates


class _Traces(NamedTuple):
    """Separate runs for the plots. `points` and `curve` are scaled to the unit square."""

    points: np.ndarray
    hits: np.ndarray
    curve: np.ndarray
    box_area: Any

    def estimate_areas(self, counts: np.ndarray) -> np.ndarray:
        """Returns each run's estimate after each of `counts` points."""
        return self.box_area * self.hits.cumsum(1)[:, counts - 1] / counts

    def compute_intervals(self, counts: np.ndarray) -> np.ndarray:
        """Returns `Estimate.interval` for independent points, with shape (2, runs, counts)."""
        intervals = [
            mcvae.Estimate(areas, ceiling=self.box_area, num_evals=int(count)).interval()
            for areas, count in zip(self.estimate_areas(counts).T, counts, strict=True)
        ]
        return np.moveaxis(np.array(intervals), 0, -1)


def _sample_traces(key: jax.Array, integrand: Integrand, sampler: Any, count: int) -> _Traces:
    f, a, b, c = integrand
    scaled_f = jax.jit(jax.vmap(lambda x: f(a + (b - a) * x) / c))
    points = np.asarray(sampler(key, count, (_RUN_COUNT, 2))).swapaxes(0, 1)
    hits = points[..., 1] <= np.asarray(scaled_f(points[..., 0].ravel())).reshape(_RUN_COUNT, count)
    return _Traces(points, hits, np.nan_to_num(scaled_f(np.linspace(0, 1, 400))), c * (b - a))


def _make_geometric_counts(max_count: int, length: int) -> np.ndarray:
    return np.unique(np.geomspace(4, max_count, length).round().astype(int))


def _build_explorer_section(
    traces: _Traces, integrand: Integrand, true_area: float, is_independent: bool
) -> Section:
    max_count = min(_MAX_EXPLORER_POINTS, traces.hits.shape[1])
    counts, runs = _make_geometric_counts(max_count, 60), []
    low, high = traces.compute_intervals(counts)
    for run in range(_PLOTTED_RUN_COUNT):
        x, y = traces.points[run, :max_count].T.astype(float).round(3).tolist()
        runs.append({"x": x, "y": y, "hit": traces.hits[run, :max_count].astype(int).tolist()})
        if is_independent:
            runs[-1] |= {"low": low[run].tolist(), "high": high[run].tolist()}
    data = {
        "counts": counts.tolist(),
        "runs": runs,
        "curve": traces.curve.tolist(),
        "boxArea": traces.box_area,
        "bounds": [float(bound) for bound in integrand[1:]],
        "trueArea": true_area,
    }
    text = "The estimate is the rectangle's area times the fraction of points under the curve."
    return Section("explorer", "Try it", text, markup=page.render_markup("points.html", data=data))


def _build_rectangle_section(traces: _Traces, integrand: Integrand) -> Section:
    _, a, b, c = integrand
    chart, (ax,) = plots.create_panels()
    points, hits = traces.points[0, :1000] * (b - a, c) + (a, 0), traces.hits[0, :1000]
    for mask, label in ((hits, "hits"), (~hits, "misses")):
        ax.scatter(*points[mask].T, s=7, label=f"{mask.sum()} {label}")
    ax.plot(np.linspace(a, b, len(traces.curve)), c * traces.curve, color="black")
    ax.set(xlim=(a, b), ylim=(0, c), xlabel="x", ylabel="y")
    ax.spines[:].set_visible(True)
    chart.legend(loc="outside right upper", frameon=False)
    text = f"The first {len(hits):,} points of one run."
    return Section("rectangle", "The rectangle", text, chart)


def _build_convergence_section(traces: _Traces, true_area: float) -> Section:
    counts = _make_geometric_counts(traces.hits.shape[1], 120)
    areas = traces.estimate_areas(counts)
    probability = min(max(true_area / traces.box_area, 0), 1)
    expected_rmse = traces.box_area * np.sqrt(probability * (1 - probability) / counts)
    chart, (runs_ax, error_ax) = plots.create_panels(2)
    low, high = true_area - 1.96 * expected_rmse, true_area + 1.96 * expected_rmse
    runs_ax.fill_between(counts, low, high, color="#e3e3e3", label="95% of independent runs")
    runs_ax.plot(counts, areas[:_PLOTTED_RUN_COUNT].T, linewidth=1)
    runs_ax.axhline(true_area, color="black", linestyle="--", linewidth=1, label="true area")
    runs_ax.set(ylabel="estimate")
    mse = mcvae.average(np.square(areas - true_area))
    rmse = np.sqrt(mse.value)
    rmse_stderr = mse.stderr / np.maximum(2 * rmse, 1e-30)
    plots.plot_band(error_ax, counts, rmse, rmse_stderr, label="measured")
    label = r"independent points: $1/\sqrt{n}$"
    error_ax.plot(counts, expected_rmse, "k--", linewidth=1, label=label)
    error_ax.set(yscale="log" if rmse.any() else "linear", ylabel="root mean square error")
    for ax in (runs_ax, error_ax):
        ax.set(xscale="log", xlabel="points, n")
        ax.legend(frameon=False)
    text = (
        f"Left: the running estimates of {_PLOTTED_RUN_COUNT} runs. Right: the error over "
        f"{_RUN_COUNT} runs, with two standard errors. With independent points, four times as many "
        "halve the error."
    )
    return Section("convergence", "Convergence", text, chart)


_DESCRIPTION = "Estimate the area under a curve with random points."
EXPERIMENT = Study(_DESCRIPTION, Config, run_study, resolve_problem)
