"""The variance of an objective's gradient at fixed parameters."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from mcvae._core.estimate import Estimate, average
from mcvae._core.numerics import make_seed_key
from mcvae.data.batches import Batch, count_examples, take_examples
from mcvae.diagnostics.candidates import Candidate
from mcvae.models import Params
from mcvae.objectives.protocol import ObjectiveFunction, Variables, evaluate_objective
from mcvae.training.step import TrainState

WARMUP_STEPS = 300
_MAX_EXAMPLES = 10_000


class VarianceMeter:
    """Measures the variance of an objective's gradient on a batch that is due to its draws.

    The variance is summed over the groups of parameters whose names begin with "encoder", or over
    all if there are none. Each of `pair_count` batches gives two gradients, and half their squared
    distance is an unbiased estimate of it.

    Args:
        objective: The objective whose estimator is measured.
        examples: Stored examples, from which the batches are drawn.
        batch_size: Examples per batch.
        has_controls: Whether the measured states hold the controls and state of `objective`. If
            not, new ones are first trained at the fixed parameters.
        pair_count: The number of batches.
        warmup_steps: The number of steps that train new controls and state.
    """

    def __init__(
        self,
        objective: ObjectiveFunction,
        examples: Batch,
        batch_size: int,
        has_controls: bool,
        pair_count: int = 16,
        warmup_steps: int = WARMUP_STEPS,
    ) -> None:
        self._objective, self._batch_size, self._has_controls = objective, batch_size, has_controls
        self._pair_count, self._warmup_steps = pair_count, warmup_steps
        stride = 1 + count_examples(examples) // _MAX_EXAMPLES
        self._examples = take_examples(examples, slice(None, None, stride))
        self._measure = jax.jit(self._sample_pairs)

    def __call__(self, state: TrainState, seed: int = 0) -> Estimate:
        """Returns the variance at `state`, with its standard error over pairs."""
        key = jax.random.fold_in(make_seed_key(seed), state.step)
        return average(np.asarray(self._measure(state.variables, state.step, key, self._examples)))

    def _sample_pairs(
        self, variables: Variables, step: Array, key: Array, examples: Batch
    ) -> Array:
        objective, params = self._objective, variables.params
        init_key, warmup_key, key = jax.random.split(key, 3)

        def sample_batch(key: Array) -> Batch:
            rows_key, key = jax.random.split(key)
            rows = jax.random.randint(rows_key, (self._batch_size,), 0, count_examples(examples))
            return objective.model.observe(key, take_examples(examples, rows))

        def estimate(params: Params, controls: Any, state: Any, key: Array) -> Estimate:
            batch_key, key = jax.random.split(key)
            variables = Variables(params, controls, state)
            return evaluate_objective(objective, variables, key, sample_batch(batch_key), step)[0]

        if not self._has_controls:
            _, controls, state = objective.init(init_key, params, take_examples(examples, slice(1)))
            candidate = Candidate(estimate, controls, state)
            candidate = candidate.warmed_up(warmup_key, params, self._warmup_steps)
            variables = Variables(params, candidate.controls, candidate.state)
        measured = {n: group for n, group in params.items() if n.startswith("encoder")} or params

        def compute_distance(key: Array) -> Array:
            batch_key, *draw_keys = jax.random.split(key, 3)
            x = sample_batch(batch_key)

            def compute_mean(measured: Params, key: Array) -> Array:
                updated = variables._replace(params={**params, **measured})
                return evaluate_objective(objective, updated, key, x, step)[1]["objective"]

            pair = jax.lax.map(lambda k: jax.grad(compute_mean)(measured, k), jnp.stack(draw_keys))
            return optax.tree.sum(jax.tree.map(lambda g: jnp.square(g[0] - g[1]), pair)) / 2

        return jax.lax.map(compute_distance, jax.random.split(key, self._pair_count))
