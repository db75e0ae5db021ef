"""Models of an example given the decoder's outputs. Both have shape (examples, features)."""

import math
from typing import Any, ClassVar

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from mcvae._core.errors import UsageError
from mcvae._core.numerics import Shape, softplus
from mcvae.data import Dataset, DataStatistics
from mcvae.data.tables.columns import FEATURE_KINDS, Column, get_feature_columns
from mcvae.samplers.bits import sample_uniform_16bit

_MIN_SCALE = 1e-3  # A feature that never varies would otherwise have an unbounded density.


class Likelihood(nn.Module):
    """A model of each feature. A subclass needs `__call__` and `mean`, and may have parameters.

    Attributes:
        outputs_per_feature: With more than 1, the outputs have a third axis of this size.
        pixels: Whether uint8 data is gray levels, which are scaled to [0, 1].
        standardized: Whether the model first scales its data to mean 0 and variance 1.
        needs_column_types: Whether a table is loaded with `detect_columns`.
    """

    outputs_per_feature: ClassVar[int] = 1
    pixels: ClassVar[bool] = True
    standardized: ClassVar[bool] = False
    needs_column_types: ClassVar[bool] = False

    def __call__(self, outputs: Array, x: Array) -> Array:
        """Returns the log likelihood of each feature of `x`, given the decoder's `outputs`."""
        raise NotImplementedError(f"{type(self).__name__} needs a method __call__(outputs, x)")

    def mean(self, outputs: Array) -> Array:
        """Returns the mean of each feature, given the decoder's `outputs`."""
        raise NotImplementedError(f"{type(self).__name__} needs a method mean(outputs)")

    def sample(self, key: Array, outputs: Array) -> Array:
        """Returns a draw of each feature, given the decoder's `outputs`."""
        raise NotImplementedError(f"{type(self).__name__} needs a method sample(key, outputs)")

    def expectations(self, outputs: Array) -> Array:
        """Returns the statistics of `outputs` that imputation averages over draws of z."""
        return self.mean(outputs)

    def best_guess(self, expectations: Array) -> Array:
        """Returns the imputed value of each feature, given the averaged `expectations`."""
        return expectations

    def squared_errors(self, outputs: Array, x: Array) -> Array:
        """Returns the squared difference between each feature of `x` and its mean."""
        return jnp.square(x - self.mean(outputs))

    def observe(self, key: Array, x: Array) -> Array:
        """Returns the examples `x` in the form in which the likelihood evaluates them."""
        return x

    def encoder_input(self, x: Array) -> Array:
        """Returns the encoder's input for the observed examples `x`."""
        return x

    def outputs_for(self, mean: np.ndarray) -> np.ndarray:
        """Returns the outputs that predict the example `mean`: the decoder's initial bias."""
        count = self.outputs_per_feature
        return np.zeros(mean.shape if count == 1 else (*mean.shape, count), np.float32)

    def check_data(self, dataset: Dataset) -> None:
        """Raises `mcvae.UsageError` if `dataset` has values outside the likelihood's support."""

    def total(self, outputs: Array, x: Array) -> Array:
        """Returns the log likelihood of each example of `x`: the sum of the terms of `__call__`."""
        terms = self(outputs, x)
        if terms.shape != x.shape:
            raise UsageError(
                f"{type(self).__name__} must return one number per feature, shape {x.shape}, but "
                f"returned shape {terms.shape}"
            )
        return terms.sum(-1)

    # The defaults of the remaining methods suit any likelihood of independent scalar features.

    def sum_observed(self, outputs: Array, x: Array) -> Array:
        """Returns `total` over the features of `x` that are not NaN."""
        return jnp.where(jnp.isnan(x), 0, self(outputs, jnp.nan_to_num(x))).sum(-1)

    def encode_incomplete(self, x: Array) -> Array:
        """Returns `encoder_input` of examples `x` in which NaN marks a missing feature."""
        return self.encoder_input(jnp.nan_to_num(x))

    def encode_mean(self, mean: Any) -> np.ndarray:
        """Returns the offset that centers the encoder's input, given the `mean` example."""
        return np.asarray(self.encoder_input(mean))

    def reshape_outputs(self, outputs: Array, data_shape: Shape) -> Array:
        """Returns the decoder's `outputs` for `data_shape` in the layout that `__call__` takes."""
        count, shape = self.outputs_per_feature, tuple(data_shape)
        expected = (math.prod(shape),) if count == 1 else (math.prod(shape), count)
        packed = (*shape[:-1], shape[-1] * count)
        layouts = expected, packed, (math.prod(expected),), (*shape, *expected[1:])
        if outputs.shape[1:] not in layouts:
            raise UsageError(
                f"the decoder returned shape {outputs.shape[1:]} for an example of {data_shape}"
                + f" with {count} outputs per feature" * (count > 1)
            )
        return outputs.reshape(len(outputs), *expected)

    def is_elementwise(self) -> bool:
        """Returns whether output i is the only one on which feature i depends."""
        return self.outputs_per_feature == 1

    def adapt_schema(self, schema: tuple[Column, ...]) -> tuple[Column, ...]:
        """Returns the columns of `schema` with the types that are modeled: numbers are real."""
        return tuple(
            Column(c.name, "real", index=c.index) if c.kind in FEATURE_KINDS and c.is_numeric else c
            for c in schema
        )

    def is_robust_to_outliers(self) -> bool:
        """Returns whether held-out cells far outside the training range need no clipping."""
        return False

    @classmethod
    def convert_dataset(cls, dataset: Dataset, is_scaled: bool) -> Dataset:
        """Returns `dataset` with uint8 as pixels, unless `is_scaled` or `pixels` says otherwise."""
        if is_scaled:
            return dataset.as_stored()
        return dataset if cls.pixels else dataset.as_numbers()

    @classmethod
    def scale_statistics(cls, statistics: DataStatistics) -> DataStatistics:
        """Returns `statistics` with this likelihood's scaling, or refuses their columns."""
        if names := [c.name for c in get_feature_columns(statistics.schema) if not c.is_numeric]:
            raise UsageError(
                f"column {names[0]!r} is not a number; use `likelihood=columns` or `drop_columns`"
            )
        return statistics.standardized() if cls.standardized else statistics


class _UnitInterval(Likelihood):
    """For data in [0, 1], whose mean is the sigmoid of the outputs."""

    def mean(self, outputs: Array) -> Array:
        return jax.nn.sigmoid(outputs)

    def outputs_for(self, mean: np.ndarray) -> np.ndarray:
        mean = np.clip(mean, 1e-3, 1 - 1e-3)
        return np.log(mean) - np.log1p(-mean)

    def check_data(self, dataset: Dataset) -> None:
        minimum, maximum = dataset.value_range()
        if minimum < 0 or maximum > 1:
            raise UsageError(
                f"the data ranges from {minimum:g} to {maximum:g}, but this likelihood needs "
                "[0, 1]: save pixels as uint8, divide them by 255, or use the gaussian likelihood"
            )


class BernoulliLikelihood(_UnitInterval):
    """Binary features with the outputs as logits. Gray levels are binarized anew at each use."""

    def __call__(self, outputs: Array, x: Array) -> Array:
        return x * outputs - softplus(outputs)

    def observe(self, key: Array, x: Array) -> Array:
        return jnp.where(jnp.isnan(x), x, sample_uniform_16bit(key, x.shape) < x)

    def sample(self, key: Array, outputs: Array) -> Array:
        return self.observe(key, self.mean(outputs))


class _Gaussian(Likelihood):
    def __call__(self, outputs: Array, x: Array) -> Array:
        scale = self.get_scale(x.shape[-1])[None]
        error = (x - self.mean(outputs)) * (1 / scale)
        return -jnp.square(error) / 2 - (jnp.log(scale) + math.log(2 * math.pi) / 2)

    def sample(self, key: Array, outputs: Array) -> Array:
        noise = jax.random.normal(key, outputs.shape, outputs.dtype)
        return self.mean(outputs) + self.get_scale(outputs.shape[-1])[None] * noise

    def get_scale(self, features: int) -> Array:
        raise NotImplementedError


class SquaredError(_UnitInterval, _Gaussian):
    """A Gaussian with mean sigmoid(outputs) and a fixed `scale`: squared error as a density."""

    scale: float = 0.25

    def get_scale(self, features: int) -> Array:
        return jnp.full(features, self.scale)


class GaussianLikelihood(_Gaussian):
    """A Gaussian whose mean is the outputs, with one learned scale or one for each feature."""

    standardized = True

    per_feature: bool = False
    initial_scale: float = 1.0

    @nn.compact
    def get_scale(self, features: int) -> Array:
        initializer = nn.initializers.constant(math.log(max(self.initial_scale, _MIN_SCALE)))
        log_scale = self.param("log_scale", initializer, (features if self.per_feature else 1,))
        return jnp.broadcast_to(jnp.exp(log_scale) + _MIN_SCALE, (features,))

    def mean(self, outputs: Array) -> Array:
        return outputs

    def outputs_for(self, mean: np.ndarray) -> np.ndarray:
        return mean
