"""Generates examples, with their labels, in the types and ranges of the training data."""

import dataclasses
import math
from typing import Any

import numpy as np
import pyarrow as pa

from mcvae._core.errors import UsageError
from mcvae._core.numerics import validate_positive_int
from mcvae.autoencoder.posterior import Posterior
from mcvae.autoencoder.rows import decode_examples
from mcvae.data.labels import encode_labels
from mcvae.data.tables.cells import as_strings
from mcvae.data.tables.columns import Column, get_feature_columns
from mcvae.data.tables.frames import restore_frame, restore_table
from mcvae.runs import SavedRun
from mcvae.runs.config.data import InMemorySource

_CHUNK_CELLS = 2**20
_MAX_CHUNK_ROWS = 4096
_MAX_DRAWS_PER_ROW = 1000


def draw_examples(
    posterior: Posterior, count: int, seed: int, label: object = None
) -> tuple[np.ndarray, np.ndarray | None]:
    """Returns examples in the user's units, and their class indices if the model generates them.

    Args:
        posterior: The examples are drawn from the mixture of its folds' models.
        count: The number of examples.
        seed: The seed of the draws.
        label: If not None, the label of every example. Other draws are rejected.
    """
    run, count = posterior.run, validate_positive_int("count", count)
    statistics, label_model = run.statistics, run.statistics.label_model
    acceptance, columns = np.ones(len(statistics.classes)), get_feature_columns(statistics.schema)
    if label is not None:
        acceptance = 1.0 * (np.arange(len(acceptance)) == _find_class(run, label))
    elif label_model and run.config.conditional:  # The model generates each class equally often.
        acceptance = np.divide(label_model.frequencies, max(label_model.frequencies))
    chunk_size = math.ceil(count / run.config.folds) if label is None else _MAX_CHUNK_ROWS
    chunk_size = min(chunk_size, _MAX_CHUNK_ROWS, 1 + _CHUNK_CELLS // statistics.mean.size)
    chunk_size += -chunk_size % len(acceptance) if run.config.conditional else 0
    rng, chunks, row_count = np.random.default_rng(seed), list[Any](), 0
    while row_count < count:
        if len(chunks) * chunk_size > _MAX_DRAWS_PER_ROW * (row_count + 1000):
            raise UsageError(f"`label={label!r}` is too rare; train with `conditional=True`")
        fold, chunk_seed = len(chunks) % run.config.folds, int(rng.integers(2**31))
        x, classes = posterior.simulate(chunk_size, fold, chunk_seed)
        if classes is None and label_model:
            classes = rng.multinomial(1, label_model.predict_probabilities(x, columns)).argmax(1)
        if classes is not None:
            is_accepted = rng.random(chunk_size) < acceptance[classes]
            x, classes = x[is_accepted], classes[is_accepted]
        chunks.append((x, classes))
        row_count += len(x)
    examples, class_indices = zip(*chunks, strict=True)
    x = np.concatenate(examples)[:count]
    return x, None if classes is None else np.concatenate(class_indices)[:count]


def build_sample_table(
    run: SavedRun, x: np.ndarray, classes: np.ndarray | None
) -> tuple[pa.Table, list[Column]]:
    """Returns the results `x` and `classes` of `draw_examples` as a table, and its columns."""
    table = decode_examples(run, x)
    columns = get_feature_columns(run.statistics.schema)
    columns = columns or [Column(name, "real") for name in table.column_names]
    if classes is not None:
        column, values = _get_label_column(run)
        if column.name in table.column_names:
            column = dataclasses.replace(column, name=column.name + "_")
        table, columns = table.append_column(column.name, values.take(classes)), [*columns, column]
    columns = sorted(columns, key=lambda column: column.index)
    return restore_table(table.select([column.name for column in columns]), columns), columns


def format_samples(run: SavedRun, x: np.ndarray, classes: np.ndarray | None) -> Any:
    """Returns the results `x` and `classes` of `draw_examples` in the training data's type."""
    if not (statistics := run.statistics).is_table:
        return x
    if not statistics.columns:
        dtype = statistics.schema and statistics.schema[0].dtype
        return x.astype(dtype) if dtype else x
    table, columns = build_sample_table(run, x, classes)
    if run.config.dataset == InMemorySource.ARRAY:
        return np.column_stack([np.array(cells.to_pylist(), object) for cells in table.columns])
    is_frame = run.config.dataset == InMemorySource.DATA_FRAME
    return restore_frame(table, columns) if is_frame else table


def _get_label_column(run: SavedRun) -> tuple[Column, pa.Array]:
    """Returns the label's column, and its value for each class index."""
    classes, schema = run.statistics.classes, run.statistics.schema
    name = (run.config.label_column or "").casefold()
    candidates = (c for c in schema if c.kind == "label" and name in ("", c.name.casefold()))
    column = next(candidates, Column("label", "label", index=len(schema)))
    if not column.levels:
        return column, pa.array(classes)
    levels = pa.array(column.levels)
    (class_indices,), _ = encode_labels([as_strings(levels)])
    return column, levels.take([class_indices.tolist().index(n) for n in range(len(classes))])


def _find_class(run: SavedRun, label: object) -> int:
    if not (run.config.conditional or run.statistics.label_model):
        raise UsageError("`label` needs a model trained with `conditional=True` or a label column")
    names = [str(x).removesuffix(".0") for x in _get_label_column(run)[1].to_pylist()]
    if (name := str(label).removesuffix(".0")) not in names:
        raise UsageError(f"`label` must be one of {', '.join(names[:30])}; got {label!r}")
    return names.index(name)
