"""The train step."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from mcvae._core.numerics import as_threefry_key
from mcvae.data import Batch
from mcvae.models import Params
from mcvae.objectives.protocol import ObjectiveFunction, Variables, evaluate_objective


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class TrainState:
    """The complete state of a training run.

    Attributes:
        step: The number of steps taken.
        key: The run's constant PRNG key, into which each step folds its index.
        params: The model's parameters.
        controls: The parameters of the estimator's baselines and control variates.
        estimator_state: The state that the estimator carries between steps.
        opt_state: The optimizer's state.
        other_folds: With `cross_fit`, the states of the models that omit fold 1, 2 and so on.
    """

    step: Array
    key: Array
    params: Params
    controls: dict[str, Any]
    estimator_state: Any
    opt_state: Any
    other_folds: tuple["TrainState", ...] = ()

    def __repr__(self) -> str:
        sizes = {
            name: sum(np.size(x) for x in jax.tree.leaves(group))
            for name, group in {**self.params, **self.controls}.items()
        }
        groups = ", ".join(f"{name} {size:,}" for name, size in sizes.items() if size)
        return f"<TrainState at step {self.step}: {groups}>"

    def split_folds(self) -> list["TrainState"]:
        """Returns the state of each fold's model, this one first."""
        return [dataclasses.replace(self, other_folds=()), *self.other_folds]

    @staticmethod
    def join_folds(states: Sequence["TrainState"]) -> "TrainState":
        """Returns the state whose `split_folds` gives `states`."""
        return dataclasses.replace(states[0], other_folds=tuple(states[1:]))

    @property
    def variables(self) -> Variables:
        """The `Variables` that an objective takes."""
        return Variables(self.params, self.controls, self.estimator_state)


TrainStep = Callable[[TrainState, Batch], tuple[TrainState, Any]]


def init_state(
    objective: ObjectiveFunction,
    optimizer: optax.GradientTransformation,
    key: Array,
    batch: Batch | None = None,
) -> TrainState:
    """Initializes a training run.

    Args:
        objective: The objective to maximize.
        optimizer: Any Optax optimizer.
        key: The PRNG key of the initial parameters and of every later draw.
        batch: Stored examples, for their shapes. A `VAE` needs none.

    Returns:
        The state at step 0.
    """
    init_key, train_key = jax.random.split(as_threefry_key(key))
    params, controls, state = objective.init(init_key, None, batch)
    if jnp.issubdtype(train_key.dtype, jax.dtypes.prng_key):
        train_key = jax.random.key_data(train_key)
    opt_state = optimizer.init({"params": params, "controls": controls})
    return TrainState(jnp.zeros((), jnp.int32), train_key, params, controls, state, opt_state)


def make_train_step(
    objective: ObjectiveFunction, optimizer: optax.GradientTransformation, metrics: bool = False
) -> TrainStep:
    """Creates the pure function that takes one step on a batch of stored examples.

    Args:
        objective: The objective to maximize. Its `control_loss` is minimized jointly.
        optimizer: Any Optax optimizer.
        metrics: Whether the step returns a dict of every metric, with the objective as
            "objective", and not the objective alone.

    Returns:
        (state, batch) -> (the next state, the batch's mean objective or metrics).
    """

    def train_step(state: TrainState, batch: Batch) -> tuple[TrainState, Any]:
        step_key = jax.random.fold_in(as_threefry_key(state.key), state.step)
        data_key, draw_key = jax.random.split(step_key)
        x = objective.model.observe(data_key, batch)

        def compute_loss(trainable: dict[str, Any]) -> tuple[Array, tuple[dict[str, Array], Any]]:
            variables = Variables(**trainable, estimator_state=state.estimator_state)
            out, means = evaluate_objective(objective, variables, draw_key, x, state.step)
            return out.control_loss - means["objective"], (means, out.state)

        trainable = {"params": state.params, "controls": state.controls}
        gradients, (means, next_state) = jax.grad(compute_loss, has_aux=True)(trainable)
        updates, opt_state = optimizer.update(gradients, state.opt_state, trainable)
        changes: Any = optax.apply_updates(trainable, updates)
        if state.estimator_state is not None:
            changes["estimator_state"] = next_state
        state = dataclasses.replace(state, step=state.step + 1, opt_state=opt_state, **changes)
        return state, means if metrics else means["objective"]

    return train_step
