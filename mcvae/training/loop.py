"""The training loop: many steps in each compiled call, with the data on the device."""

import functools
import itertools
import time
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from mcvae._core.errors import UsageError
from mcvae._core.numerics import validate_positive_int
from mcvae.data.batches import Batch, count_examples, take_examples
from mcvae.objectives import ObjectiveFunction
from mcvae.training.compilation import trace_function
from mcvae.training.devices import Devices
from mcvae.training.step import TrainState, make_train_step

MAX_BLOCK_STEPS = 256
_BLOCK_SECONDS = 1.0  # Signals are handled only between blocks.


class Diverged(ArithmeticError):
    """The objective or the parameters stopped being finite, at `step`."""

    def __init__(self, step: int) -> None:
        super().__init__(step)
        self.step = step

    def __str__(self) -> str:
        return f"training diverged at step {self.step}; try a lower `learning_rate`"


class Block(NamedTuple):
    """The result of one compiled call, for each of the loop's runs.

    Attributes:
        states: The runs' stacked states after the call. Their buffers are donated to the next call.
        start, stop: The number of steps taken before the call, and after it.
        metrics: Each metric at each step, as (runs, steps).
        seconds: The duration of the call.
        fold_count: The number of consecutive `states` that belong to each run.
    """

    states: TrainState
    start: int
    stop: int
    metrics: dict[str, np.ndarray]
    seconds: float
    fold_count: int = 1

    def get_state(self, run: int) -> TrainState:
        """Returns the state of the run with index `run`, copied to the host."""
        states = jax.tree.map(np.asarray, self.states)
        indices = range(run * self.fold_count, (run + 1) * self.fold_count)
        return TrainState.join_folds(
            [jax.tree.map(np.array, take_examples(states, i)) for i in indices]
        )

    def find_divergence(self, run: int) -> Diverged | None:
        """Returns the error if the run with index `run` became non-finite, or else None."""
        finite = np.isfinite(self.metrics["objective"][run])
        return None if finite.all() else Diverged(self.start + int(finite.argmin()) + 1)


class Loop:
    """Advances one run, or several under vmap.

    The number of steps is an argument of the executable, so one compilation serves the whole run,
    and the result is bitwise independent of the block boundaries.

    Given `folds`, the fold of each example, a run has one state for each fold, which is trained on
    the examples outside that fold. The metrics are those of its first state.
    """

    def __init__(
        self,
        objective: ObjectiveFunction,
        optimizer: optax.GradientTransformation,
        examples: Batch,
        batch_size: int,
        devices: Devices,
        folds: np.ndarray | None = None,
        fold_count: int = 1,
    ) -> None:
        self._size, self._batch_size, self._devices = count_examples(examples), batch_size, devices
        check_batch_size(batch_size, self._size)
        self._step = make_train_step(objective, optimizer, metrics=True)
        self._subsets = [np.arange(self._size, dtype=np.int32)]
        if folds is not None:  # A subset that is smaller than a batch is repeated.
            subsets = (np.flatnonzero(folds != fold) for fold in range(fold_count))
            self._subsets = [np.resize(subset, max(len(subset), batch_size)) for subset in subsets]
        leaves, self._structure = jax.tree.flatten(examples)
        self._shapes = [leaf.shape[1:] for leaf in leaves]
        self._rows = devices.put([leaf.reshape(self._size, -1) for leaf in leaves])
        self._executables: dict[int, Any] = {}

    def iterate_blocks(
        self,
        states: Sequence[TrainState],
        seeds: Sequence[int],
        steps: int,
        interval: int = MAX_BLOCK_STEPS,
    ) -> Iterator[Block]:
        """Compiles the loop, and returns a lazy iterator that trains one block per item.

        Args:
            states: One for each run, all at the same step.
            seeds: The seed of each run's order of examples.
            steps: The step to end at.
            interval: A block ends at each multiple of this step count, or after about a second.
        """

        def generate_blocks(stacked: TrainState, start: int) -> Iterator[Block]:
            count = 1
            while start < steps:
                count = min(count, steps - start, interval - start % interval)
                yield (block := self.train_block(stacked, seeds, start, count))
                stacked, start = block.states, block.stop
                limit = min(MAX_BLOCK_STEPS, 1 + count * _BLOCK_SECONDS // max(block.seconds, 1e-9))
                count = int(self._devices.broadcast_from_first_host(np.int32(limit)))

        return generate_blocks(self.prepare_states(states), int(states[0].step))

    def prepare_states(self, states: Sequence[TrainState]) -> TrainState:
        """Stacks the runs' `states` on the devices, and compiles the loop for that many runs."""
        models = [model for state in states for model in state.split_folds()]
        stacked = self._devices.put(jax.tree.map(lambda *leaves: np.stack(leaves), *models))
        if (run_count := len(states)) not in self._executables:
            inputs = stacked, self._rows, *self._make_inputs([0] * run_count, 0, 1)
            executable = self._devices.compile(self._run_block, *inputs, donate_first=True)
            self._executables[run_count] = executable
        return stacked

    def train_block(
        self, states: TrainState, seeds: Sequence[int], start: int, count: int
    ) -> Block:
        """Takes `count` steps, at most `MAX_BLOCK_STEPS`, in one call. Donates `states`."""
        start_time, executable = time.monotonic(), self._executables[len(seeds)]
        states, history = executable(states, self._rows, *self._make_inputs(seeds, start, count))
        shape = len(seeds), len(self._subsets), count
        by_fold = {name: np.asarray(x)[:count].T.reshape(shape) for name, x in history.items()}
        metrics = {name: values[:, 0] for name, values in by_fold.items()}
        is_finite = np.isfinite(by_fold["objective"]).all(1)
        metrics["objective"] = np.where(is_finite, metrics["objective"], np.nan)
        seconds = time.monotonic() - start_time
        return Block(states, start, start + count, metrics, seconds, len(self._subsets))

    def _make_inputs(self, seeds: Sequence[int], start: int, count: int) -> tuple[Array, Array]:
        indices = np.zeros(
            (MAX_BLOCK_STEPS, len(seeds) * len(self._subsets), self._batch_size), np.int32
        )
        for model, (seed, subset) in enumerate(itertools.product(seeds, self._subsets)):
            positions = get_batch_indices(seed, len(subset), self._batch_size, start, count)
            indices[:count, model] = subset[positions]
        return self._devices.put((indices, np.int32(count)))

    def _run_block(self, states: TrainState, rows: Any, indices: Array, count: Array) -> Any:
        """Takes `count` steps. A run's last metrics are NaN if its parameters are not finite."""

        def take_step(state: TrainState, row_ids: Array) -> tuple[TrainState, dict[str, Array]]:
            row_ids = self._devices.shard(row_ids)
            leaves = [
                table.at[row_ids].get(mode="promise_in_bounds").reshape(len(row_ids), *shape)
                for table, shape in zip(rows, self._shapes, strict=True)
            ]
            return self._step(state, jax.tree.unflatten(self._structure, leaves))

        run_count = len(states.step)
        # Batched products are slower on CPU even for a batch of one, so one run is not vmapped.
        step_all = take_step if run_count == 1 else jax.vmap(take_step)
        if run_count == 1:
            states, indices = jax.tree.map(lambda x: x[0], states), indices[:, 0]
        step_all, (_, names) = trace_function(step_all, states, indices[0])

        def body(index: Array, carry: Any) -> Any:
            states, metrics = step_all(carry[0], indices[index])
            row = jnp.stack([metrics[name].reshape(run_count) for name in names])
            return states, carry[1].at[index].set(row.astype(carry[1].dtype))

        zeros = jnp.zeros((MAX_BLOCK_STEPS, len(names), run_count))
        states, table = jax.lax.fori_loop(0, count, body, (states, zeros))
        if run_count == 1:
            states = jax.tree.map(lambda x: x[None], states)
        leaves = jax.tree.leaves(states.params)
        finite = [jnp.isfinite(x).reshape(run_count, -1).all(1) for x in leaves]
        table = table.at[count - 1].multiply(jnp.where(jnp.stack(finite).all(0), 1, jnp.nan)[None])
        return states, {name: table[:, index] for index, name in enumerate(names)}


def get_batch_indices(seed: int, size: int, batch_size: int, start: int, count: int) -> np.ndarray:
    """Returns the example indices of `count` steps from `start`. An epoch drops its remainder."""
    steps_per_epoch = size // batch_size
    blocks = []
    for epoch in range(start // steps_per_epoch, (start + count - 1) // steps_per_epoch + 1):
        order = _get_permutation(seed, epoch, size)
        batches = order[: steps_per_epoch * batch_size].reshape(-1, batch_size)
        first = start - epoch * steps_per_epoch
        blocks.append(batches[max(first, 0) : first + count])
    return np.concatenate(blocks)


@functools.lru_cache(maxsize=64)
def _get_permutation(seed: int, epoch: int, size: int) -> np.ndarray:
    return np.random.default_rng([seed, epoch]).permutation(size).astype(np.int32)


def check_batch_size(batch_size: int, example_count: int) -> None:
    """Raises `UsageError` unless `batch_size` is from 1 to `example_count`."""
    if validate_positive_int("batch_size", batch_size) > example_count:
        raise UsageError(f"`batch_size={batch_size}` exceeds the {example_count} training examples")
