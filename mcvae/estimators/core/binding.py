"""Binds an estimator to its options, and initializes its state and control parameters."""

import dataclasses
import functools
import inspect
from collections.abc import Mapping, Sequence
from typing import Any

from jax import Array

from mcvae._core.errors import UsageTypeError
from mcvae._core.estimate import Estimate
from mcvae.distributions import Distribution
from mcvae.estimators.core.declaration import Declaration, Estimator, EstimatorLike, unwrap_partial
from mcvae.estimators.core.draws import DrawOptions
from mcvae.estimators.core.function_checks import Function

DEFAULT_PARTICLE_COUNT = 5


def declaration_of(estimator: EstimatorLike) -> Declaration:
    """Returns what an estimator declares.

    Args:
        estimator: A declared estimator, or a `functools.partial` of one.

    Returns:
        Its `Declaration`.
    """
    if not isinstance(unwrapped := unwrap_partial(estimator), Estimator):
        raise UsageTypeError(f"{estimator!r} must be declared with @mcvae.estimator(...)")
    return unwrapped.declaration


def get_default_count(declaration: Declaration) -> int:
    """Returns the default `num_particles` of a bound, or else the default `num_samples`."""
    count = DEFAULT_PARTICLE_COUNT if declaration.objective == "bound" else 1
    return max(count, declaration.min_samples)


@dataclasses.dataclass(frozen=True, eq=False)
class Binding:
    """Calls any declared estimator through one interface.

    Attributes:
        estimator: A declared estimator, or a `functools.partial` of one.
        options: Its keyword arguments, counts included. Those of a partial take precedence.
    """

    estimator: EstimatorLike
    options: Mapping[str, Any] = dataclasses.field(default_factory=dict)

    @property
    def declaration(self) -> Declaration:
        return declaration_of(self.estimator)

    @property
    def arguments(self) -> dict[str, Any]:
        """The keyword arguments of every call."""
        count = {self.declaration.count_name: get_default_count(self.declaration)}
        keywords = self.estimator.keywords if isinstance(self.estimator, functools.partial) else {}
        return {**count, **self.options, **keywords}

    def get_option_names(self) -> list[str]:
        """Returns the names of the estimator's parameters that follow its count."""
        parameters = list(inspect.signature(unwrap_partial(self.estimator)).parameters.values())[4:]
        names = [x.name for x in parameters if x.kind is not x.VAR_KEYWORD]
        return names if len(names) == len(parameters) else [*names, *DrawOptions.__annotations__]

    def init(self, key: Array, q: Distribution) -> tuple[Any, Any]:
        """Returns the initial (control parameters, state) for `q`. Either may be None."""
        init_control, init_state = self.declaration.init_control, self.declaration.init_state
        control_params = self.arguments.get("control_params")
        if init_control and control_params is None and "control" not in self.arguments:
            control_params = init_control(key, q)
        return control_params, self.arguments.get("state", init_state(q) if init_state else None)

    def __call__(
        self, key: Array, f: Function | Sequence[Function], q: Distribution, **inputs: Any
    ) -> Estimate:
        """Calls the estimator with those of `inputs`, such as `state`, that are not None."""
        overrides = {name: value for name, value in inputs.items() if value is not None}
        return self.estimator(key, f, q, **self.arguments | overrides)
