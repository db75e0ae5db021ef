"""A likelihood for a table, with a model for each kind of column.

| Column | Model |
|---|---|
| real | Student's t, which limits the influence of an outlier |
| positive | The same, after the column's warp |
| count, or positive with zeros | A warped logistic variable, rounded down to the column's grid |
| binary, categorical, constant | A softmax over its levels |
"""

import functools
import math
from collections.abc import Sequence
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from mcvae._core.errors import UsageError
from mcvae._core.numerics import Shape, clip_to_open_interval, softplus
from mcvae.data import DataStatistics
from mcvae.data.tables.columns import CLASS_KINDS, Column, get_feature_columns
from mcvae.models.likelihoods import Likelihood

_DF = 10.0  # Degrees of freedom of Student's t.
_LOG_T_NORMALIZER = math.lgamma((_DF + 1) / 2) - math.lgamma(_DF / 2) - math.log(_DF * math.pi) / 2
_MIN_SCALE = 0.02
_LOGISTIC_STD = math.pi / math.sqrt(3)
_TAIL_WEIGHT = 1e-6  # The weight of a heavy-tailed component for counts, independent of z.
_MAX_INPUT = 6.0
_MAX_LOGIT = 30.0
_NODES, _WEIGHTS = np.polynomial.hermite_e.hermegauss(5)


class _NumericColumns:
    """The numeric `columns` at `indices`, with each constant as a (1, columns) array."""

    def __init__(self, columns: Sequence[Column], indices: list[int]) -> None:
        def get_row(field: str) -> np.ndarray:
            return np.array([[getattr(columns[i], field) for i in indices]], np.float32)

        self.indices = np.array(indices, int)
        self.center, self.width, knee = map(get_row, ("center", "width", "knee"))
        self.is_warped = knee > 0
        self.knee = np.where(self.is_warped, knee, 1)

    def warp(self, x: Array) -> tuple[Array, Array]:
        """Returns `x` warped and standardized, and the log derivative of that map."""
        if not self.is_warped.any():
            return x, jnp.zeros_like(x)
        log_factor = jnp.log(-jnp.expm1(-jnp.maximum(x / self.knee, 1e-30)))
        log_factor = jnp.where(self.is_warped, log_factor, 0)
        y = (x + self.knee * log_factor - self.center) / self.width
        return y, -log_factor - np.log(self.width)

    def unwarp(self, y: Array) -> Array:
        y = y * self.width + self.center
        return jnp.where(self.is_warped, self.knee * softplus(y / self.knee), y)


class _Layout:
    """The order of the decoder's outputs: smooth columns, stepped columns, class levels."""

    def __init__(self, columns: Sequence[Column]) -> None:
        numeric = [i for i, column in enumerate(columns) if column.kind not in CLASS_KINDS]
        self.smooth = _NumericColumns(columns, [i for i in numeric if not columns[i].stepped])
        self.stepped = _NumericColumns(columns, [i for i in numeric if columns[i].stepped])
        self.classes = np.array([i for i, c in enumerate(columns) if c.kind in CLASS_KINDS], int)
        sizes = np.array([len(columns[i].levels) for i in self.classes], int)
        self.level_column = np.repeat(np.arange(len(sizes)), sizes)
        self.codes = np.concatenate([[], *(columns[i].codes for i in self.classes)], dtype="f")
        self.membership = (self.level_column[:, None] == np.arange(len(sizes))).astype(np.float32)
        # One row of level indices per column, padded with its last index.
        offsets = np.minimum(np.arange(sizes.max(initial=1)), sizes[:, None] - 1)
        self.padded_levels = (np.cumsum(sizes) - sizes)[:, None] + offsets
        self.boundaries = len(self.smooth.indices), len(numeric)
        self.order = np.argsort([*self.smooth.indices, *self.stepped.indices, *self.classes])

    def split(self, outputs: Array) -> list[Array]:
        return jnp.split(outputs, self.boundaries, -1)

    def encode_levels(self, x: Array) -> Array:
        return x[:, self.classes[self.level_column]] == self.codes[None]

    def sum_levels(self, per_level: Array) -> Array:
        return jnp.matmul(per_level, self.membership, precision="highest")

    def join(self, smooth: Array, stepped: Array, level_scores: Array) -> Array:
        """Returns the features in table order, with each class column at its top-scoring level."""
        top_levels = level_scores[:, self.padded_levels].argmax(-1) + self.padded_levels[None, :, 0]
        classes = jnp.asarray(self.codes)[top_levels] if len(self.codes) else level_scores
        return jnp.hstack([smooth, stepped, classes])[:, self.order]


_get_layout = functools.lru_cache(maxsize=16)(_Layout)


class ColumnsLikelihood(Likelihood):
    """Models each column of a table according to its kind. NaN marks a missing cell.

    Attributes:
        columns: The table's features, from its `DataStatistics`.
    """

    pixels = False
    standardized = True
    needs_column_types = True

    columns: tuple[Column, ...]

    def __call__(self, outputs: Array, x: Array) -> Array:
        return jnp.hstack(self._compute_terms(outputs, x))[:, _get_layout(self.columns).order]

    def total(self, outputs: Array, x: Array) -> Array:
        return sum((terms.sum(-1) for terms in self._compute_terms(outputs, x)), jnp.zeros(len(x)))

    @nn.compact
    def scales(self) -> list[Array]:
        """Returns the learned scales of the smooth columns and of the stepped columns."""
        layout = _get_layout(self.columns)
        shape = (layout.boundaries[1] or 1,)
        log_scale = self.param("log_scale", nn.initializers.constant(-0.3), shape)
        smooth, stepped, _ = layout.split(jnp.exp(log_scale)[None] + _MIN_SCALE)
        return [smooth, stepped / _LOGISTIC_STD]

    def expectations(self, outputs: Array) -> Array:
        layout = _get_layout(self.columns)
        (smooth, stepped, logits), scales = layout.split(outputs), self.scales()

        def compute_mean(columns: _NumericColumns, loc: Array, std: Array, offset: float) -> Array:
            if not columns.is_warped.any():
                return loc
            values = (columns.unwarp(loc + node * std) - offset for node in _NODES)
            clipped = (jnp.maximum(x, 0) if offset else x for x in values)
            terms = (w * x for w, x in zip(_WEIGHTS / _WEIGHTS.sum(), clipped, strict=True))
            return sum(terms, jnp.zeros_like(loc))

        odds = jnp.exp(logits.clip(-_MAX_LOGIT, _MAX_LOGIT))
        smooth = compute_mean(layout.smooth, smooth, scales[0] * math.sqrt(_DF / (_DF - 2)), 0)
        stepped = compute_mean(layout.stepped, stepped, scales[1] * _LOGISTIC_STD, 0.5)
        return jnp.hstack([smooth, stepped, odds / layout.sum_levels(odds)[:, layout.level_column]])

    def best_guess(self, expectations: Array) -> Array:
        layout = _get_layout(self.columns)
        return layout.join(*layout.split(expectations))

    def mean(self, outputs: Array) -> Array:
        return self.best_guess(self.expectations(outputs))

    def sample(self, key: Array, outputs: Array) -> Array:
        layout = _get_layout(self.columns)
        (smooth, stepped, logits), scales = layout.split(outputs), self.scales()
        uniforms, angle_uniforms = clip_to_open_interval(
            jax.random.uniform(key, (2, *outputs.shape))
        )
        (u, v, w), angle = layout.split(uniforms), 2 * math.pi * layout.split(angle_uniforms)[0]
        t = jnp.sqrt(_DF * jnp.expm1(-2 / _DF * jnp.log(u))) * jnp.cos(angle)  # Bailey's method.
        return layout.join(
            layout.smooth.unwarp(smooth + scales[0] * t),
            jnp.floor(layout.stepped.unwarp(stepped + scales[1] * jax.scipy.special.logit(v))),
            logits.clip(-_MAX_LOGIT, _MAX_LOGIT) - jnp.log(-jnp.log(w)),
        )

    def encoder_input(self, x: Any) -> Array:
        layout, x = _get_layout(self.columns), jnp.asarray(x)
        smooth = layout.smooth.warp(x[:, layout.smooth.indices])[0]
        stepped = layout.stepped.warp(x[:, layout.stepped.indices] + 0.5)[0]
        numbers = jnp.hstack([smooth, stepped]).clip(-_MAX_INPUT, _MAX_INPUT)
        return jnp.hstack([jnp.nan_to_num(numbers), jnp.isnan(numbers), layout.encode_levels(x)])

    def outputs_for(self, mean: np.ndarray) -> np.ndarray:
        layout = _get_layout(self.columns)
        return np.zeros(layout.boundaries[1] + len(layout.codes), np.float32)

    def squared_errors(self, outputs: Array, x: Array) -> Array:
        std = np.array([[column.spread for column in self.columns]], np.float32)
        is_class = np.array([[column.kind in CLASS_KINDS for column in self.columns]])
        error = (x - self.mean(outputs)) / std
        return jnp.where(is_class, error != 0, jnp.square(error))

    def sum_observed(self, outputs: Array, x: Array) -> Array:
        return self.total(outputs, x)

    def encode_incomplete(self, x: Array) -> Array:
        return self.encoder_input(x)

    def encode_mean(self, mean: np.ndarray) -> np.ndarray:
        return np.zeros(jax.eval_shape(self.encoder_input, mean[None]).shape[1:], np.float32)

    def reshape_outputs(self, outputs: Array, data_shape: Shape) -> Array:
        return outputs.reshape(len(outputs), -1)

    def is_elementwise(self) -> bool:
        return False

    def adapt_schema(self, schema: tuple[Column, ...]) -> tuple[Column, ...]:
        return schema

    def is_robust_to_outliers(self) -> bool:
        return True

    @classmethod
    def scale_statistics(cls, statistics: DataStatistics) -> DataStatistics:
        if not (statistics.is_table and get_feature_columns(statistics.schema)):
            raise UsageError("`likelihood=columns` needs a table, loaded with `detect_columns`")
        return statistics.standardized(by_kind=True)

    def _compute_terms(self, outputs: Array, x: Array) -> list[Array]:
        """Returns the log likelihood of each cell, in the order of `outputs`; 0 if missing."""
        layout = _get_layout(self.columns)
        observed, filled = ~jnp.isnan(x), jnp.nan_to_num(x, nan=1)
        (smooth, stepped, logits), scales = layout.split(outputs), self.scales()

        y, log_slope = layout.smooth.warp(filled[:, layout.smooth.indices])
        error = ((y - smooth) * (1 / scales[0])).clip(-1e15, 1e15)
        log_t = -(_DF + 1) / 2 * jnp.log(1 + jnp.square(error) * (1 / _DF))
        smooth_terms = log_t + (_LOG_T_NORMALIZER + log_slope - jnp.log(scales[0]))

        counts = filled[:, layout.stepped.indices]
        stepped_terms = _compute_log_mass(layout.stepped, counts, stepped, scales[1])

        logits, one_hot = logits.clip(-_MAX_LOGIT, _MAX_LOGIT), layout.encode_levels(x)
        class_terms = layout.sum_levels(logits * one_hot)
        class_terms -= jnp.log(layout.sum_levels(jnp.exp(logits)))
        return [
            jnp.where(observed[:, layout.smooth.indices], smooth_terms, 0),
            jnp.where(observed[:, layout.stepped.indices], stepped_terms, 0),
            jnp.where(layout.sum_levels(one_hot * 1.0) > 0, class_terms, 0),
        ]


def _compute_log_mass(columns: _NumericColumns, count: Array, loc: Array, scale: Array) -> Array:
    """Returns the log probability that the warped logistic variable is in [count, count + 1)."""
    upper = (columns.warp(count + 1)[0] - loc) * (1 / scale)
    # The warped width of the step, computed without cancellation. It is unbounded at count 0.
    ratio = -np.expm1(-1 / columns.knee) / jnp.expm1(jnp.maximum(count, 1e-6) / columns.knee)
    log_factor = jnp.log1p(ratio)
    step = jnp.where(count > 0, (1 + columns.knee * log_factor) / columns.width, 1e3) / scale
    # sigmoid(a) - sigmoid(b) = sigmoid(a) sigmoid(-b) (1 - exp(b - a)).
    tails = (1 + jnp.exp(jnp.minimum(-upper, 40))) * (1 + jnp.exp(jnp.minimum(upper - step, 40)))
    mass = -jnp.expm1(-step) * (1 - _TAIL_WEIGHT) / tails
    return jnp.log(mass + _TAIL_WEIGHT / (count + 1) / (count + 2))
