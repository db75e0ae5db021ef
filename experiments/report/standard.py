"""The standard report of a training run. Its sections depend on the model's optional methods."""

from typing import Any

from mcvae import figure, flat_record
from mcvae.runs import FinishedRun, Report, Section

from . import examples, page, plots, table_fit
from .plots import COLORS, plot_metric


def build_report(run: FinishedRun) -> Report:
    sections = [
        *(table_fit.build_sections(run) or examples.build_example_sections(run)),
        *examples.build_latent_sections(run),
        _build_curves_section(run),
        *_build_variance_sections(run),
        _build_metrics_section(run.summary),
    ]
    title = f"{type(run.model).__name__} on {run.config.dataset}"
    return Report(title, _format_answer(run), sections)


def _format_answer(run: FinishedRun) -> str:
    dataset, summary = run.dataset.reserved or run.dataset, run.summary
    split, steps = dataset.split, summary.get("best_step", summary["steps"])
    parts, notes = [], []
    if f"{split}_mse" in summary:
        unit = "cell" if dataset.is_table else "pixel"
        parts.append(f"squared error {figure(summary[f'{split}_mse'])} per {unit}")
    parts.append(f"ELBO {figure(elbo := summary[f'{split}_elbo'])} nats")
    if f"{split}_nll" in summary:
        parts.append(
            f"NLL at most {figure(summary[f'{split}_nll'])} (an upper bound from "
            f"{run.config.eval_particles:,} particles)"
        )
    standard_names = [f"{split}_{name}" for name in ("elbo", "nll", "mse", "kl")]
    other_names = [n for n in summary if n.startswith(f"{split}_") and n not in standard_names]
    parts += [f"{name.removeprefix(f'{split}_')} {figure(summary[name])}" for name in other_names]
    if flat_record({"elbo": elbo})["elbo"] > 0:
        notes.append("The ELBO may be positive, because a density can exceed 1.")
    if "best_step" in summary:
        notes.append(f"That step was the best of {summary['last_step']:,} on validation data.")
    result = (
        f"After {steps:,} steps of {run.config.estimator} on {dataset.name}, at "
        f"{summary['ms_per_step']:.3g} ms per step: {split} {', '.join(parts)}. "
        f"Errors are standard errors over the {len(dataset.test):,} {split} examples."
    )
    return " ".join([result, *notes, *summary.get("cautions", ())])


def _build_curves_section(run: FinishedRun) -> Section:
    split, rows = run.dataset.split, run.metrics
    excluded_names = {"nll", "objective", "reconstruction", "control_loss", "elbo"}
    labels = {"mse": "squared error", "kl": "KL (nats)"}
    parts = [name.partition("_") for name in (rows[-1] if rows else ())]
    names = [n for prefix, _, n in parts if prefix in ("train", split) and n not in excluded_names]
    names = list(dict.fromkeys(names))[:3]
    chart, (objective_ax, *axes) = plots.create_panels(1 + len(names), 2.8)
    plot_metric(objective_ax, rows, "train_objective", label="training objective", color=COLORS[1])
    plot_metric(objective_ax, rows, f"{split}_elbo", label=f"{split} ELBO", color=COLORS[0])
    objective_ax.set(ylabel="nats")
    objective_ax.legend(frameon=False)
    for ax, name in zip(axes, names, strict=True):
        plot_metric(ax, rows, f"train_{name}", color=COLORS[1])
        plot_metric(ax, rows, f"{split}_{name}", color=COLORS[0])
        ax.set(ylabel=plots.escape_math(labels.get(name, name)))
    text = (
        f"Orange is the training set and blue the {split} set. Bands are two standard errors: over "
        f"the steps since the last point for training, and over examples for {split}. The {split} "
        "ELBO is the true one, with hard draws, regardless of the training objective."
    )
    return Section("curves", "Curves", text, chart)


def _build_variance_sections(run: FinishedRun) -> list[Section]:
    names = [name.removeprefix("variance_") for name in run.summary if name.startswith("variance_")]
    if not names:
        return []
    chart, (objective_ax, variance_ax) = plots.create_panels(2, 3.2)
    plot_metric(objective_ax, run.metrics, "train_objective", color="black")
    objective_ax.set(ylabel="training objective (nats)")
    for name in names:
        label = f"{plots.escape_math(name)} (calls of f: {run.summary[f'calls_of_f_{name}']})"
        plot_metric(variance_ax, run.metrics, f"variance_{name}", label=label)
    variance_ax.set(ylabel="gradient variance", yscale="log")
    variance_ax.legend(frameon=False, fontsize=8)
    text = (
        "The variance of the encoder's gradient on a batch due to latent draws, summed over its "
        f"parameters. Every estimator is measured at the parameters that {run.config.estimator} "
        "reached, without affecting the run. Bands are two standard errors over pairs of gradients."
    )
    return [Section("variance", "Gradient variance", text, chart)]


def _build_metrics_section(summary: dict[str, Any]) -> Section:
    text = (
        "The NLL is an upper bound that tightens with more particles. It is loose where one weight "
        "is over half of the sum. An active unit's posterior mean has a variance above 0.01."
    )
    table = page.build_metrics_table({n: x for n, x in summary.items() if n != "cautions"})
    return Section("metrics", "Metrics", text, table=table)
