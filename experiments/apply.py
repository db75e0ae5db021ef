"""Applies a trained model to a file: embeds, imputes and scores its rows, and samples new ones."""

import contextlib
import dataclasses
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

import mcvae
from mcvae import figure
from mcvae._core.errors import UsageError, emit_run_warning
from mcvae.runs import Report, SavedRun, Section, Settings, Study, setting
from mcvae.runs.progress import Progress
from mcvae.runs.provenance.inputs import Inputs, compute_path_digest
from mcvae.runs.saved import compute_checkpoint_digests
from mcvae.runs.storage.directory import RunDirectory

from .report import latents, plots
from .support import cache

if TYPE_CHECKING:  # These modules load pyarrow, which would slow the start of every command.
    from mcvae.autoencoder.posterior import Posterior
    from mcvae.autoencoder.rows import Rows

_CELL_CHUNK_SIZE = 2**19
_MAX_LISTED_ROWS = 10

type _Chunk = Mapping[str, Any]  # Consecutive rows of a table, as columns by name.


@dataclasses.dataclass(frozen=True)
class Config(Settings):
    checkpoint: str | None = setting(None, "A run directory.", is_path=bool)
    dataset: str | None = setting(
        None, "A file or a directory of images; by default the run's data.", is_path=bool
    )
    num_particles: int | None = setting(
        None,
        "Draws of z per row; by default 1,000, or fewer above 10,000 rows.",
        least=1,
        most=10**5,
    )
    level: float = setting(0.9, "The probability of an imputed cell's interval.", above=0, below=1)
    num_imputations: int = setting(
        0, "Also write this many copies, imputed with independent draws.", least=0, most=100
    )
    num_generated: int = setting(1000, "Rows of samples.csv; 0 skips it.", least=0, most=10**7)
    label: str | None = setting(None, "The label of every row of samples.csv.")


def run_study(config: Config, workdir: Path) -> Report:
    from mcvae.autoencoder.format_2 import build_posterior
    from mcvae.autoencoder.posterior import TRAINING_ROWS_WARNING
    from mcvae.autoencoder.rows import read_rows

    saved, path, directory = _open_run(config), _get_data_path(config), RunDirectory(workdir)
    rows, posterior = read_rows(saved, path), build_posterior(saved)
    if not saved.config.cross_fit and path == saved.config.dataset:
        emit_run_warning(TRAINING_ROWS_WARNING)
    embeddings = posterior.embed(rows)
    columns = {f"z{number}": z for number, z in enumerate(embeddings.T, 1)}
    _write_csv(directory, "latents.csv", _iterate_with_ids(rows, columns))
    with contextlib.closing(Progress(0, len(rows), True, "scored")) as progress:
        scores, errors = posterior.score(
            rows, config.num_particles, config.seed, progress.advance_and_log
        )
    columns = {"log_likelihood": scores, "stderr": errors}
    _write_csv(directory, "scores.csv", _iterate_with_ids(rows, columns))
    sections = [
        _build_scores_section(rows, scores, errors),
        latents.build_section(embeddings, rows.classes, saved.statistics.classes),
    ]
    file_names = ["latents.csv", "scores.csv"]
    empty_count = int((rows.x != rows.x).sum() - np.sum(rows.impossible_counts))
    if isinstance(saved.objective.model, mcvae.models.VAE):  # These use its likelihood's outputs.
        file_names += _write_imputations(config, directory, rows, posterior)
        if config.num_generated:
            _write_csv(directory, "samples.csv", _iterate_samples(config, posterior))
            file_names.append("samples.csv")
    mean = mcvae.average(scores)
    answer = (
        f"{len(rows):,} rows have a mean log likelihood of at least {figure(mean)} nats (standard "
        f"error over rows), and {empty_count:,} empty cells. Wrote {', '.join(file_names)} in "
        f"{workdir}."
    )
    summary = {"log_likelihood": mean, "rows": len(rows), "empty_cells": empty_count}
    return Report(f"A trained model on {Path(path).name}", answer, sections, summary)


def _open_run(config: Config) -> SavedRun:
    if config.checkpoint is None:
        raise UsageError("--experiment=apply needs --checkpoint=RUN")
    return cache.open_run(config.checkpoint, config)


def _get_data_path(config: Config) -> str:
    if not Path(path := config.dataset or _open_run(config).config.dataset).expanduser().exists():
        raise UsageError(f"there is no file or directory {path}; name one with --dataset")
    return path


def _compute_input_digests(config: Config) -> Inputs:
    data_digest = compute_path_digest(_get_data_path(config))
    return {"data": data_digest, **compute_checkpoint_digests(_open_run(config))}


def _write_imputations(
    config: Config, directory: RunDirectory, rows: "Rows", posterior: "Posterior"
) -> list[str]:
    """Writes the imputed table, its intervals and any sampled imputations. Returns the names."""
    from mcvae.autoencoder.posterior import compute_interval

    # To bound memory, only the values of the missing cells are stored, in row-major order.
    missing_mask = (rows.x != rows.x).reshape(len(rows), -1)
    buffers: list[list[np.ndarray]] = [[np.empty(0)] for _ in range(3 + config.num_imputations)]
    incomplete_count = int(missing_mask.any(1).sum())
    with contextlib.closing(Progress(0, incomplete_count, True, "imputed")) as progress:
        for chunk in posterior.impute(
            rows, config.num_particles, config.seed, imputation_count=config.num_imputations
        ):
            outputs = (
                chunk.estimate,
                *compute_interval(chunk, rows, config.level),
                *chunk.imputations,
            )
            for buffer, values in zip(buffers, outputs, strict=True):
                buffer.append(values[missing_mask[chunk.indices]])
            progress.advance_and_log(len(chunk.indices))
    imputed, low, high, *draws = (np.concatenate(buffers.pop(0)) for _ in range(len(buffers)))
    tables = {"imputed.csv": imputed} | {f"imputed_{n}.csv": x for n, x in enumerate(draws, 1)}
    for name, values in tables.items():
        _write_csv(directory, name, _iterate_imputed(_open_run(config), rows, missing_mask, values))
    intervals = _iterate_intervals(rows, missing_mask, value=imputed, low=low, high=high)
    _write_csv(directory, "intervals.csv", intervals)
    return [*tables, "intervals.csv"]


def _iterate_imputed(
    saved: SavedRun, rows: "Rows", missing_mask: np.ndarray, values: np.ndarray
) -> Iterator[_Chunk]:
    """Yields `rows` with `values` in the cells of `missing_mask`."""
    from mcvae.autoencoder.rows import decode_examples

    offset = 0
    for chunk in _split_rows(len(rows), missing_mask.shape[1]):
        x = rows.x[chunk].reshape(missing_mask[chunk].shape).astype(np.float64)
        x[missing_mask[chunk]] = values[offset : (offset := offset + missing_mask[chunk].sum())]
        if rows.features and rows.table is not None:
            yield _get_columns(rows.fill_table(x, chunk.start))
        else:
            yield _get_ids(rows, chunk) | _get_columns(decode_examples(saved, x))


def _iterate_intervals(rows: "Rows", missing_mask: np.ndarray, **values: Any) -> Iterator[_Chunk]:
    """Yields a row for each imputed numeric cell. `values` has an entry per missing cell."""
    width = missing_mask.shape[1]
    names = np.array([c.name for c in rows.features] or np.arange(1, width + 1), object)
    is_numeric, offset = np.array([not c.levels for c in rows.features] or [True] * width), 0
    for chunk in _split_rows(len(rows), width):
        row, feature = np.nonzero(missing_mask[chunk])
        cells = slice(offset, offset := offset + len(row))
        mask = is_numeric[feature] & rows.get_missing_mask(chunk)[row, feature]
        columns = {"column": names[feature[mask]].astype(str)}
        columns |= {name: x[cells][mask] for name, x in values.items()}
        yield _merge_columns(_get_ids(rows, chunk.start + row[mask]), columns)


def _iterate_samples(config: Config, posterior: "Posterior") -> Iterator[_Chunk]:
    from mcvae.autoencoder.sampling import build_sample_table, draw_examples

    saved = _open_run(config)
    for chunk in _split_rows(config.num_generated, saved.statistics.mean.size):
        count, seed = chunk.stop - chunk.start, config.seed + chunk.start
        table, _ = build_sample_table(saved, *draw_examples(posterior, count, seed, config.label))
        yield _get_columns(table)


def _iterate_with_ids(rows: "Rows", columns: Mapping[str, np.ndarray]) -> Iterator[_Chunk]:
    for chunk in _split_rows(len(rows), len(columns)):
        yield _merge_columns(_get_ids(rows, chunk), {name: x[chunk] for name, x in columns.items()})


def _split_rows(row_count: int, column_count: int) -> list[slice]:
    size = max(1, _CELL_CHUNK_SIZE // column_count)
    return [slice(start, min(start + size, row_count)) for start in range(0, row_count, size)]


def _get_columns(table: Any) -> dict[str, Any]:
    return dict(zip(table.column_names, table.columns, strict=True))


def _get_ids(rows: "Rows", indices: slice | np.ndarray) -> dict[str, Any]:
    """Returns the id and label columns at `indices`, or row numbers from 1 if there are none."""
    indices = np.arange(indices.start, indices.stop) if isinstance(indices, slice) else indices
    return {name: cells.take(indices) for name, cells in rows.ids.items()} or {"row": indices + 1}


def _merge_columns(first: _Chunk, second: _Chunk) -> _Chunk:
    """Returns the columns of both. A name of `second` that is in `first` gets an underscore."""
    return {**first, **{name + "_" * (name in first): x for name, x in second.items()}}


def _write_csv(directory: RunDirectory, name: str, chunks: Iterable[_Chunk]) -> None:
    from mcvae.data.tables.csv_writer import format_csv

    directory.write(name, (format_csv(chunk, header=i == 0) for i, chunk in enumerate(chunks)))


def _build_scores_section(rows: "Rows", scores: np.ndarray, errors: np.ndarray) -> Section:
    chart, (ax,) = plots.create_panels(height=2.4)
    ax.hist(np.clip(scores, *np.quantile(scores, (0.005, 1), method="lower")), 50)
    ax.set(xlabel="log likelihood (nats)", ylabel="rows")
    indices = np.argsort(scores)[:_MAX_LISTED_ROWS]
    ids = _get_ids(rows, indices)
    table = [[*ids, "score"]]
    for rank, index in enumerate(indices):
        score = figure({"value": scores[index], "stderr": errors[index]})
        table.append([*(str(cells[rank]) for cells in ids.values()), score])
    text = (
        "A score is the log probability of a row. Missing cells are integrated out. "
        "The table lists the lowest scores, with standard errors over particles."
    )
    return Section("scores", "The least likely rows", text, chart, table)


_DESCRIPTION = "Embed, impute and score a file's rows with a trained model."
EXPERIMENT = Study(_DESCRIPTION, Config, run_study, _get_data_path, _compute_input_digests)
