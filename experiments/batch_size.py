"""Measures how the batch size B and the number of draws K affect the gradient's variance."""

import dataclasses
import functools
import itertools
from pathlib import Path
from typing import Any

import jax
import numpy as np

from mcvae import diagnostics, figure, training
from mcvae._core.errors import UsageError
from mcvae.data.batches import count_examples, take_examples
from mcvae.objectives.protocol import ObjectiveFunction, evaluate_objective
from mcvae.runs import Report, Section, Study, setting
from mcvae.runs.config.objective import resolve_estimator
from mcvae.runs.setup import TrainingSetup
from mcvae.training.loop import Loop

from .report import averages, plots
from .support import trained_model
from .support.trained_model import TrainedModelConfig, compute_input_digests

_POPULATION_SIZE = 10_000


@dataclasses.dataclass(frozen=True)
class Config(TrainedModelConfig):
    estimator: str | None = setting(None, "The estimator to measure; by default the run's.")
    batch_sizes: tuple[int, ...] = setting((16, 64, 256), "The values of B.", least=1)
    sample_sizes: tuple[int, ...] = setting(
        (), "The values of K; by default 1, 2 and 8 times the estimator's minimum.", least=1
    )
    budget_ms: float | None = setting(
        None, "Time per step; by default that of the median B at the smallest K.", above=0
    )
    num_repeats: int = setting(200, "Repeats of each measurement.", least=8, most=10**6)


def resolve_sample_sizes(config: Config) -> list[int]:
    """Validates `config`, and returns the values of K."""
    if len(set(config.batch_sizes)) < 2:
        raise UsageError("--batch_sizes needs two or more distinct values, to fit a step's cost")
    counts = sorted(set(config.sample_sizes))
    check_count = functools.partial(trained_model.check_config, config, estimator=config.estimator)
    setup = check_count(count=min(counts, default=None))
    if (estimator := resolve_estimator(setup.config)) is None:
        raise UsageError("closed_form has no latent draws to measure; name another --estimator")
    if max(config.batch_sizes) > len(setup.dataset.train):
        raise UsageError(f"--batch_sizes exceeds the {len(setup.dataset.train)} training examples")
    if counts:
        check_count(count=counts[-1])
    return counts or [k * estimator.declaration.min_samples for k in (1, 2, 8)]


def run_study(config: Config, directory: Path) -> Report:
    counts, sizes = resolve_sample_sizes(config), sorted(set(config.batch_sizes))
    trained = trained_model.load_model(config, directory)
    data, params = trained.observe_examples(_POPULATION_SIZE), trained.params
    objectives = {count: trained.build_objective(config.estimator, count) for count in counts}
    split_key, grid_key = jax.random.split(jax.random.key(config.seed))

    def sample_batch(size: int, key: jax.Array) -> Any:
        return take_examples(data, jax.random.randint(key, (size,), 0, count_examples(data)))

    warmed = trained.build_candidate(config.estimator, counts[0], lambda key: sample_batch(64, key))
    controls_and_state = jax.device_put((warmed.controls, warmed.state))

    def make_estimate(count: int) -> Any:
        return lambda params, key, x: evaluate_objective(
            objectives[count], training.Variables(params, *controls_and_state), key, x, None
        )[0]

    def make_candidate(size: int, count: int) -> diagnostics.Candidate:
        def estimate(params: Any, controls: Any, state: Any, key: jax.Array) -> Any:
            batch_key, key = jax.random.split(key)
            return make_estimate(count)(params, key, sample_batch(size, batch_key))

        return diagnostics.Candidate(estimate)

    splits = {
        k: diagnostics.variance_split(
            split_key, make_estimate(k), params, data, k, num_repeats=config.num_repeats
        )
        for k in counts
    }
    grid = list(itertools.product(sizes, counts))
    candidates = {str(cell): make_candidate(*cell) for cell in grid}
    rows = diagnostics.compare_candidates(grid_key, candidates, None, params, config.num_repeats)
    costs = {(b, k): _measure_step_seconds(trained.setup, objectives[k], b) for b, k in grid}
    # With timing noise a smaller B can be slower than the median, and it must fit the budget too.
    default_budget = max(costs[b, counts[0]] for b in sizes[: len(sizes) // 2 + 1])
    budget = config.budget_ms / 1e3 if config.budget_ms else default_budget
    plans = diagnostics.recommend({k: splits[k]["gradient"] for k in counts}, costs, budget)

    cells: list[dict[str, Any]] = [
        {
            "batch_size": b,
            "num_samples": k,
            "predicted": splits[k]["gradient"].variance(b),
            "measured": rows[str((b, k))].total,
            "ms": 1e3 * costs[b, k],
        }
        for b, k in grid
    ]
    max_error = max(abs(cell["predicted"] / cell["measured"].value - 1) for cell in cells)
    first_splits, estimator = splits[counts[0]], config.estimator or trained.saved.config.estimator
    group = "encoder" if "encoder" in first_splits else "gradient"
    answer = (
        f"For {1e3 * budget:.3g} ms per step with {estimator}, use B={plans[0].batch_size} "
        f"examples with K={plans[0].num_samples} draws each. At K={counts[0]}, latent draws cause "
        f"{first_splits['loss'].latent_share:.0%} of the loss's variance and "
        f"{first_splits[group].latent_share:.0%} of the "
        f"{'encoder ' * (group == 'encoder')}gradient's, on {trained}."
    )
    summary = {
        "recommended": plans[0]._asdict(),
        "splits": {
            k: {group: vars(s) | {"latent_share": s.latent_share} for group, s in splits[k].items()}
            for k in counts
        },
        "grid": cells,
        "largest_prediction_error": max_error,
    }
    sections = [_build_plans_section(plans), _build_splits_section(splits)]
    sections.append(_build_grid_section(cells, max_error))
    sections += averages.build_sections(trained.setup, params, data, trained.saved.metrics)
    return Report("What batch size?", answer, sections, summary)


def _measure_step_seconds(setup: TrainingSetup, objective: ObjectiveFunction, size: int) -> float:
    """Returns the time per training step at batch size `size`, in the fastest of several blocks."""
    optimizer = training.adam(1e-4)
    loop = Loop(objective, optimizer, setup.train, size, setup.devices)
    init_state = jax.jit(lambda x: training.init_state(objective, optimizer, jax.random.key(0), x))
    blocks = loop.iterate_blocks(
        [init_state(take_examples(setup.train, slice(1)))], [0], steps=60, interval=10
    )
    return min(block.seconds / (block.stop - block.start) for block in blocks)


def _build_plans_section(plans: list[diagnostics.Plan]) -> Section:
    table: list[list[Any]] = [["K", "B", "gradient variance", "ms"]]
    for p in plans:
        table.append([p.num_samples, p.batch_size, f"{p.variance:.4g}", f"{1e3 * p.seconds:.3g}"])
    text = "For each K, the largest B within the time budget, ranked by the gradient's variance."
    return Section("plans", "Options within the time budget", text, table=table)


def _build_splits_section(splits: dict[int, dict[str, diagnostics.Split]]) -> Section:
    header = ["", "K", "between examples", "within an example", "fraction from draws"]
    rows = [
        [group, count, figure(split.between), figure(split.within), f"{split.latent_share:.1%}"]
        for count, splits_by_group in splits.items()
        for group, split in splits_by_group.items()
    ]
    text = (
        "Var = (between + within / K) / B, with standard errors over repeats. Each K is measured "
        "separately: for a leave-one-out estimator or a bound, within depends on K. Between "
        "includes binarization."
    )
    return Section("splits", "Variance decomposition", text, table=[header, *rows])


def _build_grid_section(cells: list[dict[str, Any]], max_error: float) -> Section:
    chart, axes = plots.create_panels(2, sharey=True)
    counts = sorted({cell["num_samples"] for cell in cells})
    for count, color in zip(counts, itertools.cycle(plots.COLORS)):
        series = [cell for cell in cells if cell["num_samples"] == count]
        values, errors = np.array([(c["measured"].value, c["measured"].stderr) for c in series]).T
        for ax, x_name in zip(axes, ("batch_size", "ms"), strict=True):
            x = [cell[x_name] for cell in series]
            ax.plot(x, [cell["predicted"] for cell in series], color=color, label=f"K={count}")
            ax.errorbar(x, values, 2 * errors, fmt="o", color=color, markersize=4)
    axes[0].set(xscale="log", yscale="log", xlabel="batch size, B", ylabel="gradient variance")
    axes[1].set(xscale="log", xlabel="ms per step")
    sizes = sorted({cell["batch_size"] for cell in cells})
    axes[0].set_xticks(sizes, map(str, sizes))
    axes[0].tick_params(axis="x", which="minor", bottom=False, labelbottom=False)
    axes[1].tick_params(axis="x", which="minor", labelsize=7)
    axes[0].legend(frameon=False)
    text = (
        "Lines are predicted; dots are measured on new batches, with two standard errors over "
        f"repeats. The largest relative difference is {max_error:.1%}."
    )
    return Section("grid", "Predicted and measured variance", text, chart)


_DESCRIPTION = "Decompose the gradient's variance, and recommend a batch size and K."
EXPERIMENT = Study(_DESCRIPTION, Config, run_study, resolve_sample_sizes, compute_input_digests)
