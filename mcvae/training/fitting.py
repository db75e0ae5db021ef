"""Training in memory, without a run directory."""

import dataclasses

import jax
import numpy as np
import optax

from mcvae._core.numerics import make_seed_key, validate_positive_int
from mcvae.data import Dataset
from mcvae.data.batches import Batch, take_examples
from mcvae.models import check_model
from mcvae.models.optional_methods import prepare_examples
from mcvae.models.protocol import get_stored_examples
from mcvae.objectives.protocol import ObjectiveFunction, replace_model
from mcvae.training.devices import Devices
from mcvae.training.loop import Loop
from mcvae.training.optimizers import adam
from mcvae.training.step import TrainState, init_state


@dataclasses.dataclass(frozen=True, eq=False)
class Fitted:
    """The result of `fit`.

    Attributes:
        state: The last `TrainState`.
        metrics: Each of the objective's metrics at each step.
        seconds: The time spent in steps, excluding compilation.
    """

    state: TrainState
    metrics: dict[str, np.ndarray]
    seconds: float

    def __repr__(self) -> str:
        return (
            f"<Fitted: {len(self.history):,} steps in {self.seconds:.3g} s, "
            f"last objective {self.history[-1]:.5g}>"
        )

    @property
    def history(self) -> np.ndarray:
        """The objective at each step."""
        return self.metrics["objective"]

    def records(self) -> list[dict[str, float]]:
        """Returns a flat dict of the metrics for each step, for `pandas.DataFrame`."""
        rows = zip(*(values.tolist() for values in self.metrics.values()), strict=True)
        return [
            {"step": step, **dict(zip(self.metrics, row, strict=True))}
            for step, row in enumerate(rows, 1)
        ]


def fit(
    objective: ObjectiveFunction,
    data: Batch | Dataset,
    steps: int,
    batch_size: int = 128,
    optimizer: optax.GradientTransformation | None = None,
    seed: int = 0,
) -> Fitted:
    """Trains a model, and writes nothing to disk.

    Args:
        objective: The objective to maximize.
        data: A `Dataset`, or the training examples: an array, or a pytree of them.
        steps: The number of optimizer steps.
        batch_size: Examples per step.
        optimizer: Any Optax optimizer. By default, Adam at 1e-3.
        seed: The seed of all random numbers.

    Returns:
        The last state, and the metrics of every step.

    Raises:
        Diverged: If the objective or the parameters stop being finite.
    """
    if isinstance(data, Dataset):
        data = get_stored_examples(objective.model, data, with_labels=False)[0]
    model, examples = prepare_examples(objective.model, data)
    objective, optimizer = replace_model(objective, model), optimizer or adam(1e-3)
    check_model(model, examples)
    loop = Loop(objective, optimizer, examples, batch_size, Devices())
    initialize = jax.jit(lambda key, batch: init_state(objective, optimizer, key, batch))
    state = initialize(make_seed_key(seed), take_examples(examples, slice(1)))
    parts, seconds = [], 0.0
    for block in loop.iterate_blocks([state], [seed], validate_positive_int("steps", steps)):
        if error := block.find_divergence(0):
            raise error
        parts.append(block.metrics)
        seconds += block.seconds
    metrics = {name: np.concatenate([part[name][0] for part in parts]) for name in parts[0]}
    return Fitted(block.get_state(0), metrics, seconds)
