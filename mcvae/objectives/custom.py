"""A user-defined objective, written as one function of a standard objective."""

import dataclasses
import functools
from typing import Protocol

from jax import Array
from jax.typing import ArrayLike

from mcvae.data import Batch
from mcvae.models import Model, Params
from mcvae.objectives.protocol import ObjectiveFunction, Result, Variables, replace_model


class ObjectiveRule(Protocol):
    """A function that `CustomObjective` and the setting `objective` take."""

    def __call__(
        self,
        elbo: ObjectiveFunction,
        variables: Variables,
        key: Array,
        x: Batch,
        step: ArrayLike | None,
        /,
    ) -> Result:
        """Returns an objective's result. It may call `elbo`, or use only `elbo.model`."""


@dataclasses.dataclass(frozen=True, eq=False)
class CustomObjective:
    """Trains the model of `elbo`, with its controls and state, on the result of `rule`.

    Attributes:
        elbo: A standard objective.
        rule: (elbo, variables, key, x, step) -> an `Estimate`, or that and a dict of metrics.
        model: If not None, replaces the model of `elbo`.
    """

    elbo: ObjectiveFunction
    rule: ObjectiveRule
    model: Model = None  # type: ignore[assignment]

    def __post_init__(self) -> None:
        if self.model is not None:
            object.__setattr__(self, "elbo", replace_model(self.elbo, self.model))
        object.__setattr__(self, "model", self.elbo.model)

    def __repr__(self) -> str:
        rule = self.rule.func if isinstance(self.rule, functools.partial) else self.rule
        return f"CustomObjective({self.elbo!r}, {getattr(rule, '__name__', rule)})"

    def init(
        self, key: Array, params: Params | None = None, batch: Batch | None = None
    ) -> Variables:
        """Returns the initial variables of `elbo`."""
        return self.elbo.init(key, params, batch)

    def __call__(
        self, variables: Variables, key: Array, x: Batch, step: ArrayLike | None = None
    ) -> Result:
        """Returns the result of `rule`."""
        return self.rule(self.elbo, variables, key, x, step)
