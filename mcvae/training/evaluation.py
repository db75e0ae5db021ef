"""Metrics on held-out data. They use hard draws, and their errors are over examples."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from mcvae._core.chunking import compute_chunk_layout
from mcvae._core.errors import UsageError
from mcvae._core.estimate import Estimate, average
from mcvae._core.formatting import figure
from mcvae._core.numerics import as_threefry_key, make_seed_key, validate_positive_int
from mcvae.data.batches import Batch, count_examples, map_padded_batches, take_examples
from mcvae.distributions import Distribution, Leaf, Normal
from mcvae.models import Model, Params, log_joint
from mcvae.models.checks import check_methods
from mcvae.models.optional_methods import OptionalMethods, get_optional_method, prepare_examples
from mcvae.training.devices import Devices
from mcvae.training.laplace import fit_laplace_proposal

_ROW_CHUNK_SIZE = 1000  # Examples times particles, on each device.
_PARTICLE_CHUNK_SIZE = 50
_MIN_ACTIVE_VARIANCE = 0.01


def map_batches(
    function: Callable[[int, Batch], Any], examples: Batch, batch_size: int, pad: bool = False
) -> Any:
    """Concatenates `function(batch_index, batch)` over equal batches, without the padding.

    A batch has `batch_size` of the `examples` if `pad` is true, and otherwise at most that many.
    """
    total = count_examples(examples)
    size = batch_size if pad else compute_chunk_layout(total, batch_size)[1]
    batches = map_padded_batches(
        lambda rows: function(int(rows[0]) // size, take_examples(examples, rows)),
        np.arange(total),
        size,
    )
    return jax.tree.map(lambda *parts: np.concatenate(parts), *(output for _, output in batches))


@dataclasses.dataclass(frozen=True)
class ImportanceSampling:
    """The result of importance sampling, with one number per example in each field.

    Attributes:
        log_likelihood: A lower bound on log p(x).
        effective_samples: The number of equal weights that would be as informative.
        largest_weight: The largest weight as a fraction of the sum.
    """

    log_likelihood: np.ndarray
    effective_samples: np.ndarray
    largest_weight: np.ndarray

    def __repr__(self) -> str:
        count = len(self.log_likelihood)
        return f"<ImportanceSampling of {count:,} examples: NLL at most {figure(self.nll)}>"

    @property
    def nll(self) -> Estimate:
        """An upper bound on the mean negative log likelihood, with its error over examples."""
        return average(-self.log_likelihood)

    def weight_metrics(self) -> dict[str, float]:
        """Returns the median effective samples, and the fraction with a weight above 1/2."""
        return {
            "median_effective_samples": float(np.median(self.effective_samples)),
            "share_with_dominant_weight": float((self.largest_weight > 0.5).mean()),
        }

    def records(self) -> list[dict[str, float]]:
        """Returns a flat dict for each example, for `pandas.DataFrame`."""
        rows = zip(*(values.tolist() for values in vars(self).values()), strict=True)
        return [dict(zip(vars(self), row, strict=True)) for row in rows]


class Evaluator:
    """Evaluates parameters on every example. Binarization is fixed, so runs are comparable.

    Args:
        model: Any `Model`.
        examples: Stored examples: an array, or a pytree of them.
        devices: The devices to run on; by default all.
        batch_size: If given, batches are padded to at most this size, so that the compiled
            programs do not depend on the number of examples.

    Attributes:
        examples: The examples as the model observes them.
    """

    def __init__(
        self,
        model: Model,
        examples: Batch,
        devices: Devices | None = None,
        batch_size: int | None = None,
    ) -> None:
        check_methods(model)
        self._model, stored = prepare_examples(model, examples)
        self._devices, self._batch_size = devices or Devices(), batch_size
        if batch_size is None:
            self.examples = jax.device_get(
                jax.jit(lambda x: model.observe(make_seed_key(0), x))(stored)
            )
        else:
            observe = self._devices.jit(lambda seed, x: model.observe(make_seed_key(seed), x))
            self.examples = map_batches(observe, stored, batch_size, pad=True)
        self._compiled_elbo = self._devices.jit(self._compute_elbo)
        self._compiled_weights = self._devices.jit(self._compute_weights, static_count=2)

    def elbo(self, params: Params, seed: int = 0, num_samples: int = 1) -> dict[str, Any]:
        """Estimates the true ELBO, regardless of the training objective.

        Args:
            params: The model's parameters.
            seed: The seed of the draws.
            num_samples: Draws per example.

        Returns:
            An `Estimate` of "elbo" and of "kl". If the model supports them, also "mse" per
            feature, each entry of its `metrics`, and the count of "active_units".
        """
        passes = [
            self._map_examples(self._compiled_elbo, params, (seed, draw), _ROW_CHUNK_SIZE)
            for draw in range(validate_positive_int("num_samples", num_samples))
        ]
        values, means = zip(*passes, strict=True)
        metrics: dict[str, Any] = {"elbo": None}  # Listed first.
        for name in values[0]:
            metrics[name] = average(np.mean([draw[name] for draw in values], 0))
        if means[0]:
            variances = np.concatenate([center.var(0).sum(-1) for center in means[0]])
            metrics["active_units"] = int((variances > _MIN_ACTIVE_VARIANCE).sum())
        return metrics

    def importance_sampling(
        self,
        params: Params,
        num_particles: int,
        seed: int = 0,
        proposal: str = "encoder",
        before_batch: Callable[[], object] = lambda: None,
    ) -> ImportanceSampling:
        """Computes log mean p(x, z) / q(z), in memory independent of `num_particles`.

        Args:
            params: The model's parameters.
            num_particles: Draws of z for each example.
            seed: The seed of the draws.
            proposal: "encoder" draws from q(z | x), as papers do. "laplace" fits a full Gaussian
                to each example's posterior, which gives a tighter bound from far fewer particles.
                It needs one layer of Gaussian latents.
            before_batch: Called before each batch of examples. It may raise, to stop early.

        Returns:
            For each example, a lower bound on log p(x), and so an upper bound on the NLL.
        """
        count = validate_positive_int("num_particles", num_particles)
        row_count = compute_chunk_layout(count, _PARTICLE_CHUNK_SIZE)[1]
        if proposal not in ("encoder", "laplace"):
            raise UsageError(f'proposal must be "encoder" or "laplace", got {proposal!r}')
        if proposal == "laplace":
            q = jax.eval_shape(
                lambda x: self._model.posterior(params, x), take_examples(self.examples, [0])
            )
            if not isinstance(q, Normal):
                raise UsageError(
                    f"laplace needs one layer of diagonal Gaussian latents, not {type(q).__name__}"
                )
            row_count = max(_PARTICLE_CHUNK_SIZE, q.num_variables)  # A Jacobian row per latent.

        def compute_weights(*inputs: Any) -> Any:
            before_batch()
            return self._compiled_weights(num_particles, proposal, *inputs)

        batch_size = max(1, _ROW_CHUNK_SIZE * len(self._devices.device_list) // row_count)
        fields = self._map_examples(compute_weights, params, (seed, 2**31), batch_size)
        return ImportanceSampling(*fields)

    def _map_examples(
        self, function: Any, params: Params, stream: tuple[int, int], batch_size: int
    ) -> Any:
        params = self._devices.put(params)

        def run_batch(index: int, x: Batch) -> Any:
            key = np.random.SeedSequence([*stream, index]).generate_state(2)
            return function(params, key, x)

        batch_size = min(batch_size, self._batch_size or batch_size)
        return map_batches(run_batch, self.examples, batch_size, pad=bool(self._batch_size))

    def _compute_elbo(
        self, params: Params, key: Array, x: Batch
    ) -> tuple[dict[str, Array], list[Array]]:
        model, x = self._model, self._devices.shard(x)
        q = model.posterior(params, x)
        z, log_q = q.sample_and_log_prob(key)
        kl = log_q - model.log_prior(params, x, z)
        values = {"elbo": model.log_likelihood(params, x, z) - kl, "kl": kl}
        if squared_error := get_optional_method(model, OptionalMethods.squared_error):
            values["mse"] = squared_error(params, x, z)
        get_metrics = get_optional_method(model, OptionalMethods.metrics)
        for name, value in (get_metrics(params, x) if get_metrics else {}).items():
            if name in values or jnp.shape(value) != kl.shape:
                raise UsageError(f"the metric {name!r} needs a new name and one number per example")
            values[name] = value
        return values, get_centers(q)

    def _compute_weights(
        self, count: int, proposal: str, params: Params, key: Array, x: Batch
    ) -> tuple[Array, ...]:
        q: Any = self._model.posterior(params, x)
        if proposal == "laplace":
            fit_key, key = jax.random.split(as_threefry_key(key))
            q = fit_laplace_proposal(self._model, params, fit_key, x, q)
        chunk_count, size = compute_chunk_layout(count, _PARTICLE_CHUNK_SIZE)

        def add_chunk(chunk: Array, carry: Any) -> Any:
            max_log, total, squares = carry
            chunk_key = jax.random.fold_in(as_threefry_key(key), chunk)
            z, log_q = self._devices.shard(q.sample_and_log_prob(chunk_key, size))
            log_weights = jax.vmap(lambda z: log_joint(self._model, params, x, z))(z) - log_q
            is_valid = chunk * size + jnp.arange(size) < count
            log_weights = jnp.where(is_valid[:, None], log_weights, -jnp.inf)
            new_max = jnp.maximum(max_log, log_weights.max(0))
            rescale, weights = jnp.exp(max_log - new_max), jnp.exp(log_weights - new_max[None])
            total = total * rescale + weights.sum(0)
            return new_max, total, squares * rescale**2 + jnp.square(weights).sum(0)

        zeros = jnp.zeros(count_examples(x))
        carry = zeros + jnp.finfo(zeros.dtype).min, zeros, zeros
        max_log, total, squares = jax.lax.fori_loop(0, chunk_count, add_chunk, carry)
        return max_log + jnp.log(total / count), total**2 / squares, 1 / total


def get_centers(q: Distribution) -> list[Array]:
    """Returns each part's center as (examples, variables, classes), or [] if one has none."""
    parts: list[Any] = []

    def visit(leaf: Leaf) -> Array:
        if (center := leaf.center) is None:
            parts.append(None)
            return leaf.make_placeholder()
        parts.append(center.reshape(len(center), leaf.num_variables, -1))
        return center

    q.map_leaves(visit)
    return [] if any(part is None for part in parts) else parts
