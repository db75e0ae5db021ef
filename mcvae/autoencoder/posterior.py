"""Estimates expectations under a model's true posterior by importance sampling from its encoder."""

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from mcvae._core.errors import UsageError
from mcvae._core.numerics import as_threefry_key, make_seed_key, validate_positive_int
from mcvae.autoencoder.rows import Rows
from mcvae.autoencoder.units import UnitConverter
from mcvae.data import Batch
from mcvae.data.batches import (
    get_features,
    get_labels,
    make_batch,
    map_padded_batches,
    take_examples,
)
from mcvae.data.folds import hash_rows
from mcvae.data.tables.columns import Column
from mcvae.models import VAE, Params, log_joint
from mcvae.models.optional_methods import OptionalMethods, get_optional_method
from mcvae.runs import SavedRun
from mcvae.training.devices import Devices
from mcvae.training.evaluation import get_centers

MAX_PARTICLES = 10**5
TRAINING_ROWS_WARNING = (
    "the model was trained on some of these rows, which raises their scores; train it with "
    "`cross_fit` to score each row by a model that was trained without it"
)

_TOTAL_PARTICLES = 10**7  # By default: 1,000 for up to 10,000 rows, and then fewer, down to 32.
_BATCH_CELLS = 2**20  # Rows times particles times features.
_MAX_PREDICTIVE_DRAWS = 400
_MAX_SCORED_ROWS = 256  # In one batch.
# The true penalty is infinite. A finite one keeps such rows comparable, and mean scores finite.
_IMPOSSIBLE_CELL_NATS = 100.0


class ImputedBatch(NamedTuple):
    """The model's predictions for the cells of some rows, in the user's units.

    Attributes:
        indices: The indices of the rows.
        estimate: Each cell's posterior mean, or its most probable class: (rows, features).
        draws: Draws from its predictive distribution: (draws, rows, features).
        imputations: The first few `draws`, constrained as samples are.
    """

    indices: np.ndarray
    estimate: np.ndarray
    draws: np.ndarray
    imputations: np.ndarray


class Posterior:
    """Embeds, scores, imputes and generates rows with the model of `run`, in bounded memory.

    `format_2.build_posterior` constructs one for a run of any format.
    """

    _counts_missing = True  # As for `UnitConverter.compute_log_jacobian`.

    def __init__(self, run: SavedRun) -> None:
        self.run, self._model, units = run, run.objective.model, None
        if separate_units := get_optional_method(self._model, OptionalMethods.separate_units):
            self._model, units = separate_units(run.statistics)
        self._converter = UnitConverter(run.objective.model, run.statistics, units)
        self._feature_count = math.prod(run.statistics.shape)
        devices = Devices(Devices().device_list[:1])
        self._params = devices.put([state.params for state in run.state.split_folds()])
        self._jit_embed = devices.jit(self._embed_batch)
        self._jit_score = devices.jit(self._score_batch, static_count=1)
        self._jit_impute = devices.jit(self._impute_batch, static_count=2)
        self._jit_estimate = devices.jit(self._estimate_cells)
        self._jit_simulate = devices.jit(self._simulate_batch, static_count=1)

    def embed(self, rows: Rows) -> np.ndarray:
        """Returns the mean of q(z | x) for each of the `rows`: probabilities, if z is a class."""
        max_size = 1 + _BATCH_CELLS // max(self._feature_count, 64)
        size = min(max_size, 1 << (len(rows) - 1).bit_length())

        def embed_batch(indices: np.ndarray, batch: Batch) -> Array:
            return self._jit_embed(self._params[0], batch)

        batches = self._map_batches(embed_batch, rows, np.full(len(rows), True), size)
        return np.concatenate([z for _, z in batches])

    def score(
        self, rows: Rows, count: int | None, seed: int, on_batch: Callable[[int], object] = int
    ) -> tuple[np.ndarray, np.ndarray]:
        """Returns each row's log likelihood, and its standard error over particles.

        Args:
            rows: Each is scored by the model that was trained without its fold.
            count: The number of particles per row, or None for the default.
            seed: The seed of the particles, which depend on a row's values and not on its index.
            on_batch: Called with the number of rows in each finished batch.
        """
        count, hashes = _resolve_particle_count(count, len(rows)), self.hash_rows(rows)
        scores, stderrs = np.empty((2, len(rows)))
        folds = self._assign_folds(hashes)
        size = self._compute_batch_size(count, self._get_max_scored_rows(folds))

        def score_batch(params: Params, indices: np.ndarray, batch: Batch) -> tuple[Array, Array]:
            keys = self._make_score_keys(seed, hashes, indices)
            return self._jit_score(count, params, keys, batch)

        for fold, params in enumerate(self._params):
            score_fold, in_fold = functools.partial(score_batch, params), folds == fold
            for indices, outputs in self._map_batches(score_fold, rows, in_fold, size):
                scores[indices], stderrs[indices] = outputs
                on_batch(len(indices))
        scores += self._converter.compute_log_jacobian(rows.x, self._counts_missing)
        return scores - rows.impossible_counts * _IMPOSSIBLE_CELL_NATS, stderrs

    def hash_rows(self, rows: Rows) -> np.ndarray:
        """Returns the hash that each of the `rows` would have had in training."""
        x, converter = rows.x, self._converter
        is_scaled = converter.infer_pixel_scale(x) != converter.infer_pixel_scale()
        return hash_rows(np.round(x * 255) if is_scaled else x, self.run.statistics.fold_seed)

    def impute(
        self,
        rows: Rows,
        particle_count: int | None,
        seed: int,
        draw_count: int | None = None,
        imputation_count: int = 0,
    ) -> Iterator[ImputedBatch]:
        """Yields the predictions for the `rows` that have a missing cell, in order."""
        if not (is_incomplete := (rows.x != rows.x).reshape(len(rows), -1).any(1)).any():
            return
        self._require_vae("impute cells")
        particle_count = _resolve_particle_count(particle_count, len(rows))
        if draw_count is None:
            draw_count = min(particle_count, _MAX_PREDICTIVE_DRAWS)
        draw_count, fold_count = max(draw_count, imputation_count), len(self._params)
        counts = [math.ceil(count / fold_count) for count in (particle_count, draw_count)]

        def impute_batch(indices: np.ndarray, batch: Batch) -> tuple[Array, np.ndarray]:
            outputs = [
                self._jit_impute(*counts, params, make_batch_key(seed, indices, fold), batch)
                for fold, params in enumerate(self._params)
            ]
            means, draws = zip(*outputs, strict=True)
            # The folds' models alternate, so that the first few draws come from several.
            shape = len(indices), fold_count * counts[1], self._feature_count
            return self._jit_estimate(self._params[0], means), np.stack(draws, 2).reshape(shape)

        size = self._compute_batch_size(max(counts), is_incomplete.sum())
        convert, scale = self._converter.to_user_units, self._converter.infer_pixel_scale(rows.x)
        for indices, outputs in self._map_batches(impute_batch, rows, is_incomplete, size):
            estimate, draws = outputs[0], outputs[1].swapaxes(0, 1)[:draw_count]
            yield ImputedBatch(
                indices,
                convert(estimate, scale, Column.constrain_estimates),
                convert(draws, scale, Column.constrain_estimates),
                convert(draws[:imputation_count], scale, Column.constrain_samples),
            )

    def simulate(self, count: int, fold: int, seed: int) -> tuple[np.ndarray, np.ndarray | None]:
        """Returns `count` examples from the model of `fold`, and any class indices it generates."""
        batch = jax.device_get(self._jit_simulate(count, self._params[fold], np.int32(seed)))
        x, scale = get_features(batch), self._converter.infer_pixel_scale()
        flat = self._converter.to_user_units(x.reshape(count, -1), scale, Column.constrain_samples)
        x = flat.reshape(x.shape)
        return x.round().astype(np.uint8) if self._converter.has_pixels else x, get_labels(batch)

    def _require_vae(self, action: str) -> VAE:
        if self._converter.units is None:
            raise UsageError(f"only a VAE can {action}, and this is a {type(self._model).__name__}")
        return cast(VAE, self._model)

    def _compute_batch_size(self, particle_count: int, row_count: int) -> int:
        """Returns a power of 2, so that few sizes are compiled."""
        max_size = max(1, _BATCH_CELLS // (particle_count * max(self._feature_count, 32)))
        return min(1 << (max_size.bit_length() - 1), 1 << int(row_count - 1).bit_length())

    def _assign_folds(self, hashes: np.ndarray) -> np.ndarray:
        return hashes % len(self._params)

    def _get_max_scored_rows(self, folds: np.ndarray) -> int:
        return _MAX_SCORED_ROWS

    def _make_score_keys(self, seed: int, hashes: np.ndarray, indices: np.ndarray) -> np.ndarray:
        return np.stack([np.full(len(indices), seed), hashes[indices]], 1).astype(np.uint32)

    def _map_batches(
        self, function: Callable[..., Any], rows: Rows, mask: np.ndarray, size: int
    ) -> Iterator[tuple[np.ndarray, Any]]:
        """Yields (indices, function(indices, batch)) for the `rows` in `mask`, padded to `size`."""
        pixel_scale = self._converter.infer_pixel_scale(rows.x)

        def apply_function(padded_indices: np.ndarray) -> Any:
            x = self._converter.to_model_input(rows.x[padded_indices], pixel_scale)
            labels = None if rows.label is None else rows.label[padded_indices]
            return function(padded_indices, make_batch(x, labels))

        return map_padded_batches(apply_function, np.flatnonzero(mask), size)

    def _draw_particles(self, count: int, params: Params, key: Array, x: Batch) -> tuple[Any, Any]:
        """Returns `count` draws of z from q(z | x), and their log importance weights."""
        z, log_q = self._model.posterior(params, x).sample_and_log_prob(key, count)
        log_weights = jax.vmap(lambda z: log_joint(self._model, params, x, z))(z) - log_q
        return z, jnp.where(jnp.isnan(log_weights), -jnp.inf, log_weights)

    def _draw_log_weights(self, count: int, params: Params, key: Array, batch: Batch) -> Array:
        key, x = as_threefry_key(key), self._model.observe(make_seed_key(0), batch)
        return self._draw_particles(count, params, key, x)[1]

    def _map_log_weights(self, count: int, params: Params, keys: Array, batch: Batch) -> Array:
        """Returns log weights as (particles, rows), with one of the `keys` for each row."""
        draw_for_row = functools.partial(self._draw_log_weights, count, params)
        return jax.vmap(draw_for_row)(keys, take_examples(batch, np.s_[:, None]))[..., 0].T

    def _embed_batch(self, params: Params, batch: Batch) -> Array:
        x = self._model.observe(make_seed_key(0), batch)
        if not (means := get_centers(self._model.posterior(params, x))):
            raise UsageError("the model's posterior has no mean to embed rows with")
        return jnp.hstack([mean.reshape(len(mean), -1) for mean in means])

    def _score_batch(self, count: int, params: Params, keys: Array, batch: Batch) -> Any:
        log_weights = self._map_log_weights(count, params, keys, batch)
        variance = jnp.square(jax.nn.softmax(log_weights, 0)).sum(0) - 1 / count
        return jax.nn.logsumexp(log_weights, 0) - math.log(count), jnp.sqrt(variance.clip(0))

    def _impute_batch(
        self, particle_count: int, draw_count: int, params: Params, key: Array, batch: Batch
    ) -> tuple[Array, Array]:
        """Returns each row's posterior `expectations`, and draws as (rows, draws, features)."""
        model, x = cast(VAE, self._model), self._model.observe(make_seed_key(0), batch)
        key, resampling_key, noise_key = jax.random.split(as_threefry_key(key), 3)
        z, log_weights = self._draw_particles(particle_count, params, key, x)
        outputs = jax.vmap(lambda z: model.decode(params, z, model.label_of(x)))(z)
        weights = jax.nn.softmax(log_weights, 0)
        means = jax.vmap(lambda y: model.apply_likelihood(params, "expectations", y))(outputs)
        mean = (weights[..., None] * means).sum(0)
        if not draw_count:
            return mean, jnp.zeros((len(mean), 0, self._feature_count))

        def resample(key: Array, weights: Array, outputs: Array) -> Array:
            return outputs[jax.random.choice(key, particle_count, (draw_count,), p=weights)]

        keys = jax.random.split(resampling_key, len(mean))
        resampled = jax.lax.collapse(jax.vmap(resample, (0, 1, 1))(keys, weights, outputs), 0, 2)
        values = model.apply_likelihood(params, "sample", noise_key, resampled)
        return mean, values.reshape(len(mean), draw_count, -1)

    def _estimate_cells(self, params: Params, fold_means: Sequence[Array]) -> Array:
        mean = jnp.stack(fold_means).mean(0)
        return cast(VAE, self._model).apply_likelihood(params, "best_guess", mean)

    def _simulate_batch(self, count: int, params: Params, seed: Array) -> Batch:
        model = self._require_vae("draw examples")
        if (simulate := get_optional_method(model, OptionalMethods.simulate)) is None:
            raise UsageError(f"{type(model).__name__} overrides a density, so it needs `simulate`")
        return simulate(params, make_seed_key(seed), count)[0]


def make_batch_key(seed: int, indices: np.ndarray, *stream: int) -> np.ndarray:
    """Returns the key data of the batch of rows at `indices`."""
    return np.random.SeedSequence([seed, int(indices[0]), *stream]).generate_state(2)


def compute_interval(
    batch: ImputedBatch, rows: Rows, level: float
) -> tuple[np.ndarray, np.ndarray]:
    """Returns each missing number's central predictive interval, and each category's estimate."""
    if not 0 < level < 1:
        raise UsageError(f"`level` must be between 0 and 1, got {level}")
    mask = np.isnan(rows.x[batch.indices]).reshape(batch.estimate.shape)
    mask &= np.array([not column.levels for column in rows.features] or True)
    low, high = batch.estimate.copy(), batch.estimate.copy()
    # With Weibull's positions, a further draw falls inside with probability `level`.
    quantiles = (1 - level) / 2, (1 + level) / 2
    low[mask], high[mask] = np.quantile(batch.draws[:, mask], quantiles, 0, method="weibull")
    return low, high


def _resolve_particle_count(count: int | None, row_count: int) -> int:
    if count is not None and validate_positive_int("num_particles", count) > MAX_PARTICLES:
        raise UsageError(f"`num_particles` must be at most {MAX_PARTICLES:,}, got {count:,}")
    return count or min(max(_TOTAL_PARTICLES // row_count, 32), 1000)
