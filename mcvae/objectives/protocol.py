"""The interface of an objective, as the trainer uses it."""

import dataclasses
from collections.abc import Mapping
from typing import Any, NamedTuple, Protocol

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from mcvae._core.errors import UsageError, UsageTypeError
from mcvae._core.estimate import Estimate
from mcvae.data import Batch
from mcvae.models import Model, Params

Metrics = Mapping[str, Array]
Result = Estimate | tuple[Estimate, Metrics]


class Variables(NamedTuple):
    """The model's parameters, the estimator's learned controls, and its running state."""

    params: Params
    controls: dict[str, Any]
    estimator_state: Any


class ObjectiveFunction(Protocol):
    """A function to maximize over a model's parameters."""

    @property
    def model(self) -> Model:
        """The model that it trains."""

    def init(
        self, key: Array, params: Params | None = None, batch: Batch | None = None
    ) -> Variables:
        """Returns initial variables, with `params` if given. `batch` gives the data's shapes."""

    def __call__(
        self, variables: Variables, key: Array, x: Batch, step: ArrayLike | None = None
    ) -> Result:
        """Estimates the objective of each observed example in `x`, after `step` train steps.

        Returns an `Estimate`, or that and a dict of metrics. Those metrics are logged, as are any
        in the estimate's `aux`.
        """


def evaluate_objective(
    objective: ObjectiveFunction, variables: Variables, key: Array, x: Batch, step: ArrayLike | None
) -> tuple[Estimate, dict[str, Array]]:
    """Returns the validated estimate of `objective`, and the batch means of it and its metrics."""
    result = objective(variables, key, x, step)
    out, extra_metrics = result if isinstance(result, tuple) else (result, {})
    if not isinstance(out, Estimate):
        raise UsageTypeError(f"an objective must return an Estimate, got {type(out).__name__}")
    if variables.estimator_state is not None and out.state is None:
        raise UsageError(
            "the objective dropped its estimator's state; change the estimator's result with "
            "dataclasses.replace, which also keeps its control_loss"
        )
    aux = out.aux if isinstance(out.aux, Mapping) else {}
    metrics = {**aux, **extra_metrics, "objective": out.value}
    if variables.controls:
        metrics["control_loss"] = out.control_loss
    return out, {name: jnp.mean(value, dtype=float) for name, value in metrics.items()}


def replace_model(objective: Any, model: Model) -> ObjectiveFunction:
    """Returns `objective` with `model`. Only a dataclass can have its model replaced."""
    return objective if model is objective.model else dataclasses.replace(objective, model=model)
