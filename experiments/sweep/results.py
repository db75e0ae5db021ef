"""Writes a sweep's results: one row per run, means over seeds, and curves."""

import dataclasses
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import mcvae
from mcvae import figure
from mcvae._core.errors import UsageError, emit_run_warning
from mcvae.runs import Report, Section
from mcvae.runs.lifecycle import Job
from mcvae.runs.provenance.inputs import SCALING_INPUT
from mcvae.runs.storage.checksummed_files import CorruptFileError
from mcvae.runs.storage.directory import RunDirectory
from mcvae.training import Diverged

from ..cli import jobs, messages
from ..cli.registry import EXPERIMENTS
from ..report import page
from . import curves, tables
from .plan import LENGTH_FLAGS, Label, Sweep

_MIN_RELIABLE_SEEDS = 5  # With fewer, a standard error is itself uncertain by 40% or more.
_MAX_FLAGS_IN_TITLE = 3

_PRIMARY_METRICS = re.compile(
    r"integral|(test|validation)_(?!kl$).*|ais_nll|train_objective|variance_.*|calls_of_f|ms_per_step"
)
# For a user's experiment, every metric except these is primary too.
_SECONDARY_METRICS = re.compile(
    r"steps|epochs|best_step|last_step|diverged_at|(test|validation)_kl|active_units|eval_particles"
    r"|train_seconds|median_effective_samples|share_with_dominant_weight|calls_of_f_.*"
)


class Outcome(NamedTuple):
    """The result of one run. `error` is empty if it finished."""

    workdir: Path
    job: Job | None
    label: Label
    status: str
    error: str
    summary: dict[str, Any]


type _Groups = Mapping[tuple[str, ...], Sequence[Outcome]]  # By the values of the swept flags.


def read_outcome(job: Job, label: Label, errors: Mapping[Path, str]) -> Outcome:
    """Returns the outcome of `job`. `errors` has the executor's message for each failed job."""
    message = errors.get(job.workdir, "it did not finish")
    try:
        summary = job.get_cached_summary() or {"status": "failed"}
    except UsageError as error:  # Its data or code was edited while the sweep ran.
        summary, message = {"status": "stale"}, messages.format_error(error)
    if (status := summary["status"]) == "diverged":
        message = messages.format_error(Diverged(summary["diverged_at"]))
    message = "" if status == "finished" else message
    return Outcome(job.workdir, job, label, status, message, summary)


def write_results(directory: RunDirectory, sweep: Sweep, outcomes: Sequence[Outcome]) -> str:
    """Writes the tables and the report to `directory`, and returns the text to print."""
    outcomes = _add_lengths_to_labels(outcomes)
    swept = [name for name in outcomes[0].label if name != "seed"]
    groups = _group_over_seeds(outcomes, swept)
    names = (n for o in outcomes for n in o.summary if n not in o.label and _collect_values([o], n))
    metrics = list(dict.fromkeys(names))
    primary = [name for name in metrics if _PRIMARY_METRICS.fullmatch(name)]
    if any(outcome.job.experiment not in EXPERIMENTS for outcome in outcomes if outcome.job):
        primary = [n for n in metrics if n in primary or not _SECONDARY_METRICS.fullmatch(n)]
    header = [*swept, "seeds", *primary, "failed"]
    rows = [[*key[: len(swept)], *_summarize_group(groups[key], primary)] for key in groups]

    caption = "Mean and standard error over seeds."
    caption += _format_seed_note({row[len(swept)] for row in rows})
    nll_note = " Each NLL is an upper bound." * any("_nll" in name for name in primary)
    markdown = tables.format_markdown([header, *rows]) + f"\n{caption}{nll_note}\n"
    directory.write("results.csv", tables.format_csv(_build_run_table(outcomes, metrics)))
    directory.write("results.md", markdown)
    latex = tables.format_latex([header, *rows])
    directory.write("results.tex", f"% {caption}{nll_note}\n{latex}")
    text = f"{caption} Only finished runs are included.{nll_note}"
    header = [page.format_label(name) if name in primary else name for name in header]
    sections = [Section("results", "Results", text, table=[header, *rows])]
    sections += curves.build_sections(_read_histories(swept, groups))
    if failures := [[outcome.workdir.name, outcome.error] for outcome in outcomes if outcome.error]:
        sections.append(Section("failed", "Failed runs", "", table=[["run", "cause"], *failures]))
    datasets = ", ".join(sorted({o.summary["dataset"] for o in outcomes if "dataset" in o.summary}))
    answer = f"{len(outcomes) - len(failures)} of {len(outcomes)} runs finished"
    answer += f"{datasets and f' on {datasets}'}.{_describe_best_group(swept, groups)}"
    flag_list = ", ".join(swept) if len(swept) <= _MAX_FLAGS_IN_TITLE else f"{len(swept)} settings"
    title = f"A sweep over {flag_list or 'seeds'}"
    page.write_page(Report(title, answer, sections), directory, sweep.identity.fixed)
    return f"{answer}\n\n{markdown}"


def _add_lengths_to_labels(outcomes: Sequence[Outcome]) -> Sequence[Outcome]:
    """Returns `outcomes` with their lengths in their labels, if previous commands used others."""
    lengths: list[dict[str, int]] = [o.job.config.length() if o.job else {} for o in outcomes]
    for name in LENGTH_FLAGS:
        values = [str(length.get(name, "")) for length in lengths]
        if name not in outcomes[0].label and len(set(values) - {""}) > 1:
            pairs = zip(outcomes, values, strict=True)
            outcomes = [outcome._replace(label=outcome.label | {name: x}) for outcome, x in pairs]
    return outcomes


def _group_over_seeds(outcomes: Sequence[Outcome], swept: Sequence[str]) -> _Groups:
    """Groups the runs that differ only in their seed. 1e-2 and 0.01 are one value, counted once."""
    keys: dict[Any, tuple[str, ...]] = {}
    groups: dict[tuple[str, ...], dict[Any, Outcome]] = {}
    for outcome in outcomes:
        key, seed = tuple(outcome.label[name] for name in swept), object()
        if job := outcome.job:
            settings = job.experiment, dataclasses.replace(job.config, seed=0)
            if settings not in keys and key in keys.values():  # An older mcvae had other defaults.
                key = (*key, str(len(keys)))
            key, seed = keys.setdefault(settings, key), job.config.seed
        groups.setdefault(key, {})[seed] = outcome
    return {key: list(group.values()) for key, group in groups.items()}


def _describe_best_group(swept: Sequence[str], groups: _Groups) -> str:
    """Returns a sentence that names the best group on validation data. Test data is never used."""
    groups = {key: runs for key in groups if (runs := [o for o in groups[key] if not o.error])}
    finished_jobs = [outcome.job for group in groups.values() for outcome in group if outcome.job]
    data_identities = {
        (*map(job.inputs.get, ("data", SCALING_INPUT)), vars(job.config).get("likelihood"))
        for job in finished_jobs
    }
    # Metrics of different data, or in different units, cannot be compared.
    if len(groups) < 2 or len(data_identities) != 1:
        return ""
    for name, sign in (("validation_nll", 1), ("validation_elbo", -1)):
        values = {key: _collect_values(group, name) for key, group in groups.items()}
        if all(len(values[key]) == len(groups[key]) for key in groups):
            best = min(values, key=lambda key: sign * sum(values[key]) / len(values[key]))
            label = _format_label(swept, best) or "the one with no flag"
            return f" By {name}, the best is {label}."
    return ""


def _format_label(swept: Sequence[str], key: Sequence[str]) -> str:
    return ", ".join(f"{flag}={value}" for flag, value in zip(swept, key, strict=False) if value)


def _format_seed_note(seed_counts: set[Any]) -> str:
    """Returns a note with the Student's t factor for each small count in `seed_counts`."""
    from scipy.special import stdtrit

    counts = [count for count in range(2, _MIN_RELIABLE_SEEDS) if count in seed_counts]
    factors = ", ".join(f"{stdtrit(count - 1, 0.975):.1f} for {count} seeds" for count in counts)
    note = f" For a 95% interval, multiply the error by {factors}." if factors else ""
    return note + " One seed gives no standard error." * (1 in seed_counts)


def _get_number(entry: Any) -> Any:
    """Returns the value of a summary `entry` that is a number or an estimate, and else None."""
    value = entry.get("value") if isinstance(entry, dict) else entry
    return value if isinstance(value, int | float) else None


def _collect_values(outcomes: Sequence[Outcome], metric: str) -> list[float]:
    return [x for o in outcomes if (x := _get_number(o.summary.get(metric))) is not None]


def _build_run_table(outcomes: Sequence[Outcome], metrics: list[str]) -> list[list[Any]]:
    estimate_names = {n for o in outcomes for n, x in o.summary.items() if isinstance(x, dict)}
    rows = []
    for outcome in outcomes:
        row: dict[str, Any] = {**outcome.label, "status": outcome.status}
        for name in metrics:
            row[name] = _get_number(entry := outcome.summary.get(name))
            if name in estimate_names:
                row[f"{name}_stderr"] = entry and entry["stderr"]
        row["stderr_over"] = outcome.summary.get("stderr_over")
        rows.append(row | {"folder": outcome.workdir.name, "error": outcome.error})
    return [list(rows[0]), *(list(row.values()) for row in rows)]


def _summarize_group(group: Sequence[Outcome], metrics: Sequence[str]) -> list[Any]:
    """Returns the number of finished runs, the mean of each of `metrics`, and the failures."""
    finished_runs = [outcome for outcome in group if not outcome.error]
    means = [_format_mean(_collect_values(finished_runs, m), len(finished_runs)) for m in metrics]
    failures = ", ".join(f"{_format_run_name(o)} {o.status}" for o in group if o.error)
    return [len(finished_runs), *means, failures]


def _format_mean(values: Sequence[float], seed_count: int) -> str:
    if not values:
        return ""
    text = figure(mcvae.average(values), 1 if len(values) < _MIN_RELIABLE_SEEDS else 2)
    return text if len(values) == seed_count else f"{text} (of {len(values)})"


def _format_run_name(outcome: Outcome) -> str:
    return f"seed {outcome.job.config.seed}" if outcome.job else outcome.workdir.name


def _read_histories(swept: Sequence[str], groups: _Groups) -> dict[str, list[curves.History]]:
    histories: dict[str, list[curves.History]] = {}
    for key, group in groups.items():
        label = _format_label(swept, key) or "all seeds"
        for run in group:
            if run.job and jobs.is_training(run.job) and not run.error:
                try:
                    if rows := RunDirectory(run.workdir).read_metrics():
                        history = curves.History(rows, run.summary.get("calls_of_f", float("nan")))
                        histories.setdefault(label, []).append(history)
                except CorruptFileError as error:  # The report is still written, without this run.
                    emit_run_warning(str(error))
    return histories
