"""Measures how many latent draws each sampler needs to meet an error tolerance."""

import dataclasses
import functools
import itertools
import math
import time
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np

import mcvae
from mcvae import diagnostics, figure
from mcvae._core.errors import UsageError
from mcvae.data.batches import count_examples, take_examples
from mcvae.models import Model
from mcvae.models.optional_methods import OptionalMethods, get_optional_method
from mcvae.models.protocol import log_joint
from mcvae.runs import Report, Section, Study, setting
from mcvae.samplers import SAMPLERS

from .report import plots
from .support import draws_needed, trained_model
from .support.trained_model import TrainedModel, compute_input_digests

_REPLICATE_COUNT = 8
_MAX_GROUPS = 64
_ROW_CHUNK_SIZE = 4096
_PARTICLE_COUNT = 1000


@dataclasses.dataclass(frozen=True)
class Config(trained_model.TrainedModelConfig):
    sample_sizes: tuple[int, ...] = setting(
        (4, 8, 40, 256, 1024), "The values of K.", least=2, most=10**6
    )
    num_images: int = setting(16, "Held-out examples to measure on.", least=2)
    draws: int = setting(
        2**13, "The maximum K, and draws per example for each sampler and K.", least=1, most=10**8
    )
    rtol: float = setting(
        0.01, "The target 95% error of one example's loss, relative to the mean loss.", above=0
    )


class _Measurement(NamedTuple):
    """One sampler at one K. `variance` is the mean over examples, in squared mean losses."""

    variance: mcvae.Estimate
    seconds: float
    is_covered: np.ndarray  # Whether each 95% interval contains the reference value.


type _Measurements = dict[str, dict[int, _Measurement]]  # By sampler, and then by K.


def run_study(config: Config, directory: Path) -> Report:
    trained = trained_model.load_model(config, directory)
    x = trained.observe_examples(config.num_images, held_out=True)
    sizes, keys = sorted(set(config.sample_sizes)), jax.random.split(jax.random.key(config.seed), 5)
    key, reference_key, sequential_key, weight_key, trial_key = keys
    # A distribution that generates its noise internally supports only independent draws.
    takes_noise = all(
        part.num_variables for part in trained.compute_example_posterior().get_layout()
    )
    samplers = {name: s for name, s in SAMPLERS.items() if takes_noise or s.independent}
    best = samplers.get("sobol", mcvae.samplers.iid)
    reference = _repeat_losses(reference_key, trained, x, [best], 16 * sizes[-1], 4)[0][0].mean(0)
    mean_loss = np.abs(reference).mean()
    measurements: _Measurements = {name: {} for name in samplers}
    for size in sizes:
        group_count = max(1, min(_MAX_GROUPS, config.draws // (size * _REPLICATE_COUNT)))
        size_key, repeats = jax.random.fold_in(key, size), group_count * _REPLICATE_COUNT
        results = _repeat_losses(size_key, trained, x, samplers.values(), size, repeats)
        for name, losses, seconds in zip(samplers, *results, strict=True):
            low, high = mcvae.average(losses.reshape(_REPLICATE_COUNT, group_count, -1)).interval()
            variance = mcvae.average(np.square((losses - reference) / mean_loss).mean(1))
            is_covered = np.asarray((low <= reference) & (reference <= high)).ravel()
            measurements[name][size] = _Measurement(variance, seconds, is_covered)

    # The mean of K independent draws has variance v / K, so every K gives an estimate of v.
    variances = [k * m.variance.value for k, m in measurements["iid"].items()]
    weights = [m.variance.num_evals for m in measurements["iid"].values()]
    draw_variance = float(np.average(variances, weights=weights))
    target_variance = (config.rtol / 1.96) ** 2
    predictions = {name: _predict_size(measurements[name], target_variance) for name in samplers}
    predictions["iid"] = math.ceil(draw_variance / target_variance)
    dimensions = trained.model.posterior(trained.params, x).get_noise_spec().shape[-1]
    multiples = {"sobol": None, "antithetic": 2, "orthogonal": 2 * dimensions}

    def meets_tolerance(name: str, size: int) -> np.ndarray:
        key = jax.random.fold_in(jax.random.fold_in(trial_key, list(SAMPLERS).index(name)), size)
        repeats = math.ceil(draws_needed.ESTIMATES_PER_TRIAL / count_examples(x))
        losses = _repeat_losses(key, trained, x, [SAMPLERS[name]], size, repeats)[0][0]
        return np.abs(losses - reference) <= config.rtol * mean_loss

    trials = {
        name: draws_needed.run_trials(
            functools.partial(meets_tolerance, name), size, config.draws, multiples.get(name, 1)
        )
        for name, size in predictions.items()
    }
    required_sizes = {n: next((t.size for t in trials[n] if t.is_sufficient), None) for n in trials}
    answer = (
        f"To estimate an example's reconstruction loss to {100 * config.rtol:g}% of the mean loss "
        f"with probability 95%, {draws_needed.format_recommendation(required_sizes, config.draws)}"
        f", on {trained}."
    )
    summary: dict[str, Any] = {
        "draws_needed": required_sizes,
        "draws_tried": {name: [trial._asdict() for trial in trials[name]] for name in trials},
    }
    sections = [draws_needed.build_section(trials), _plot_errors(measurements, draw_variance)]
    for name, (metrics, section) in (
        ("samplers", _compute_gains(measurements, draw_variance)),
        ("until", _estimate_sequentially(sequential_key, trained, x, reference[0], config.rtol)),
        ("weights", _check_weights(weight_key, trained, x)),
    ):
        summary[name] = metrics
        sections.append(section)
    return Report("How many samples?", answer, sections, summary)


def _estimate_loss(model: Model, params: Any, x: Any, key: Any, count: int, sampler: Any) -> Any:
    """Returns each example's reconstruction loss, averaged over `count` draws from `sampler`."""

    def f(z: Any) -> Any:
        if squared_error := get_optional_method(model, OptionalMethods.squared_error):
            return squared_error(params, x, z)
        return -model.log_likelihood(params, x, z)

    q, chunk_size = model.posterior(params, x), max(1, _ROW_CHUNK_SIZE // count_examples(x))
    return mcvae.reinforce(key, f, q, count, sampler=sampler, chunk_size=chunk_size).value


def _repeat_losses(
    key: jax.Array, trained: TrainedModel, x: Any, samplers: Any, count: int, repeats: int
) -> tuple[np.ndarray, np.ndarray]:
    """Returns losses as (samplers, repeats, examples), and median times of interleaved calls."""
    params, estimate_loss = trained.params, functools.partial(_estimate_loss, trained.model)
    functions = [
        jax.jit(functools.partial(estimate_loss, count=count, sampler=s)) for s in samplers
    ]
    shape = len(functions), repeats
    losses, seconds = np.zeros((*shape, count_examples(x))), np.zeros(shape)
    keys = np.asarray(jax.random.bits(key, (*shape, 2), np.uint32))
    for repeat, index in itertools.product(range(repeats), range(len(functions))):
        start_time = time.perf_counter()
        losses[index, repeat] = functions[index](params, x, keys[index, repeat])
        seconds[index, repeat] = time.perf_counter() - start_time
    return losses, np.median(seconds, 1)


def _predict_size(by_size: dict[int, _Measurement], target_variance: float) -> int:
    """Returns the K for `target_variance`: interpolated on log scales, extrapolated as 1 / K."""
    log_sizes, log_target = np.log(list(by_size)), math.log(target_variance)
    variances = [max(float(m.variance.value), 1e-300) for m in by_size.values()]
    log_variances = np.minimum.accumulate(np.log(variances))
    extrapolation = np.clip(log_target, log_variances[-1], log_variances[0]) - log_target
    return math.ceil(math.exp(np.interp(-log_target, -log_variances, log_sizes) + extrapolation))


def _plot_errors(measurements: _Measurements, draw_variance: float) -> Section:
    chart, (error_ax, coverage_ax) = plots.create_panels(2, 3.6, width_ratios=(3, 2))
    sizes, y = np.array(list(measurements["iid"])), -np.arange(len(measurements))
    for index, (name, by_size) in enumerate(measurements.items()):
        mse, stderr = np.array([(m.variance.value, m.variance.stderr) for m in by_size.values()]).T
        plots.plot_band(error_ax, sizes, 100 * mse**0.5, 50 * stderr / mse**0.5, label=name)
        coverage: Any = mcvae.average(np.concatenate([m.is_covered for m in by_size.values()]))
        coverage_ax.errorbar(100 * coverage.value, y[index], xerr=200 * coverage.stderr, fmt="o")
    expected_errors = 100 * np.sqrt(draw_variance / sizes)
    error_ax.plot(sizes, expected_errors, "k--", linewidth=1, label=r"$1/\sqrt{K}$")
    error_ax.set(xscale="log", xlabel="draws, K")
    error_ax.set(yscale="log", ylabel="root mean square error (% of the mean loss)")
    error_ax.legend(frameon=False)
    coverage_ax.axvline(95, color="black", linestyle="--", linewidth=1)
    coverage_ax.set(xlabel="95% interval coverage (%)", yticks=y, yticklabels=list(measurements))
    text = (
        "The error of one example's reconstruction loss, against a much longer run. Each "
        f"interval comes from {_REPLICATE_COUNT} independent replicates of K draws; coverage is "
        "pooled over K. Bands and bars are two standard errors over repeats."
    )
    return Section("errors", "Error against K", text, chart)


def _compute_gains(measurements: _Measurements, draw_variance: float) -> tuple[Any, Section]:
    gains: dict[str, Any] = {name: {} for name in measurements}
    rows = [["sampler", "K", "variance gain", "variance x time gain", "interval coverage"]]
    for name, by_size in measurements.items():
        for size, (variance, seconds, is_covered) in by_size.items():
            ratio = draw_variance / size / variance.value
            error = ratio * variance.stderr / variance.value  # type: ignore[operator]
            speedup = measurements["iid"][size].seconds / seconds
            gain, coverage = mcvae.Estimate(ratio, error), mcvae.average(is_covered)
            timed_gain = mcvae.Estimate(ratio * speedup, error * speedup)
            gains[name][size] = {"gain": gain, "timed_gain": timed_gain, "coverage": coverage}
            coverage_text = f"{is_covered.sum()} of {is_covered.size}"
            rows.append([name, str(size), figure(gain), figure(timed_gain), coverage_text])
    text = "The variance of independent draws over each sampler's. Errors are over repeats."
    return gains, Section("gains", "Variance reduction by sampler", text, table=rows)


def _estimate_sequentially(
    key: jax.Array, trained: TrainedModel, x: Any, reference: float, rtol: float
) -> tuple[Any, Section]:
    model, params, iid = trained.model, trained.params, mcvae.samplers.iid
    draw = jax.jit(
        lambda key: _estimate_loss(model, params, take_examples(x, slice(1)), key, 1, iid)[0]
    )
    result = diagnostics.estimate_until(key, draw, rtol=rtol, max_samples=2**18)
    text = (
        f"On the first example, estimate_until {'met' if result.converged else 'did not meet'} the "
        f"tolerance in {result.num_samples:,} independent draws, including its pilot run: "
        f"{figure(result.estimate)} (standard error over draws). The reference is {reference:.5g}."
    )
    return result._asdict(), Section("until", "Sequential stopping", text)


def _check_weights(key: jax.Array, trained: TrainedModel, x: Any) -> tuple[Any, Section]:
    def compute_log_weights(params: Any) -> Any:
        q = trained.model.posterior(params, x)
        f = functools.partial(log_joint, trained.model, params, x)
        return mcvae.vimco(key, f, q, _PARTICLE_COUNT, chunk_size=50).log_weights

    result = diagnostics.check_weights(jax.jit(compute_log_weights)(trained.params)[0])
    chart, (ax,) = plots.create_panels(height=2.8)
    colors = np.where(result.reliable, *plots.COLORS[:2])
    ax.scatter(result.effective_samples, result.pareto_k, c=colors)
    ax.set(xlim=(0, None), xlabel=f"effective samples of {_PARTICLE_COUNT:,}", ylabel="Pareto k")
    text = (
        f"The results above do not apply to importance weights. Of {count_examples(x)} examples, "
        f"{result.reliable.sum()} have reliable weights (blue). In the others, a few weights "
        "dominate: the bound on log p(x) is valid but loose, and the sample variance of the "
        "weights understates its error."
    )
    return result._asdict(), Section("weights", "Importance weights", text, chart)


def check_config(config: Config) -> None:
    if not config.sample_sizes:
        raise UsageError("--sample_sizes needs at least one K")
    trained_model.check_config(config)


_DESCRIPTION = "Measure how many latent draws each sampler needs."
EXPERIMENT = Study(_DESCRIPTION, Config, run_study, check_config, compute_input_digests)
