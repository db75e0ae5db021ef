"""Converts examples and densities between a user's units and a model's."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from mcvae.data import DataStatistics
from mcvae.data.tables.columns import Column, get_feature_columns
from mcvae.models.preprocessing import FeatureUnits


class UnitConverter(NamedTuple):
    """The scaling of a run's `model`. `units` is None for a model that is not a VAE."""

    model: Any
    statistics: DataStatistics
    units: FeatureUnits | None

    @property
    def has_pixels(self) -> bool:
        """Whether features are pixels. The dtype does not show it: missing pixels need floats."""
        return self.units is not None and self.units.are_pixels

    def infer_pixel_scale(self, x: np.ndarray | None = None) -> int:
        """Returns the value of white in the user's units, which is 1 if `x` is already scaled."""
        if not self.has_pixels or self.statistics.from_bits:
            return 1
        return 1 if x is not None and 0 < np.fmax.reduce(x, None) <= 1 else 255

    def to_model_input(self, x: np.ndarray, pixel_scale: int) -> np.ndarray:
        """Shifts `x` and scales its pixels on the host, since a device would round it first."""
        if self.units is None:
            return x
        return ((x - self.units.shift) / pixel_scale).astype(np.float32)

    def to_user_units(
        self, x: np.ndarray, pixel_scale: int, constrain: Callable[[Column, np.ndarray], np.ndarray]
    ) -> np.ndarray:
        """Converts flat examples `x`, and applies `constrain` to each column of a table."""
        examples = x.reshape(*x.shape[:-1], *self.statistics.shape)
        values = self.model.in_own_units(examples).reshape(x.shape)
        values = values.clip(0, 1) * pixel_scale if self.has_pixels else values
        columns = get_feature_columns(self.statistics.schema) if self.statistics.is_table else ()
        for index, column in enumerate(columns):
            values[..., index] = constrain(column, values[..., index])
        return values

    def compute_log_jacobian(self, x: np.ndarray, counts_missing: bool) -> np.ndarray | float:
        """Returns the term that converts each log density of `x` to the user's units.

        If `counts_missing`, a missing number contributes a density of 1 / its column's standard
        deviation, so that a change of units adds the same constant to every row.
        """
        if self.units is None or self.units.scale is None:
            return 0.0
        is_observed = (x == x).reshape(len(x), -1)
        log_scale = np.broadcast_to(np.log(self.units.scale), x.shape[1:]).ravel()
        log_std = (log_scale + np.log(self.units.std)) * counts_missing
        return np.einsum("nf,f->n", is_observed, log_std - log_scale) - log_std.sum()
