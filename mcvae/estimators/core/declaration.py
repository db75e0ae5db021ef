"""The `@estimator` decorator, which declares what an estimator supports and validates calls."""

import dataclasses
import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, overload

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from mcvae._core.derivative_guards import make_second_derivative_guard
from mcvae._core.errors import UsageError, UsageTypeError
from mcvae._core.estimate import Estimate
from mcvae._core.jaxlib_check import check_jaxlib
from mcvae._core.numerics import PyTree, validate_positive_int
from mcvae.distributions import CONTINUOUS, DISCRETE, Distribution
from mcvae.estimators.core.function_checks import CheckedFunction, Function, FunctionRequirements
from mcvae.samplers import Sampler

ALL_LATENTS = (*CONTINUOUS, *DISCRETE, "scored")
STRUCTURES_WITHOUT_SCAN = ("joint", "chain", "mixed")
STRUCTURES_WITH_SCAN = (*STRUCTURES_WITHOUT_SCAN, "scan")

_CHOICES = {
    "objective": ("expectation", "elbo", "bound"),
    "latents": ALL_LATENTS,
    "structures": STRUCTURES_WITH_SCAN,
    "inputs": ("baseline", "layers", "curvature"),
}


class _Alternatives(NamedTuple):
    """The estimators of the same objective that an error message suggests, by cause."""

    continuous_q: str
    any_q: str
    single_draw: str
    correlated_sampler: str


_ON_ELBO = "on f(z) = log_joint(z) - q.log_prob(z)"
_ALTERNATIVES = {
    "expectation": _Alternatives(
        "pathwise", "rloo or nvil", "nvil", "iid, or an estimator such as pathwise or nvil"
    ),
    "elbo": _Alternatives(
        "stl", f"rloo or nvil {_ON_ELBO}", f"nvil {_ON_ELBO}", f"iid, or nvil {_ON_ELBO}"
    ),
    "bound": _Alternatives("iwae or dreg", "vimco or ovis", f"nvil {_ON_ELBO}", "iid"),
}


@dataclasses.dataclass(frozen=True)
class Declaration:
    """The properties of an estimator that the trainer, diagnostics and contract suite read.

    Attributes:
        objective: "expectation" is E_q[f]. "elbo" is E_q[log_joint - log q]. "bound" is the
            importance-weighted bound, and takes `num_particles`.
        biased: Whether the gradient is biased for `objective`.
        latents: Any of "normal", "bernoulli", "categorical" and, for wrapped distributions,
            "reparameterized" and "scored".
        structures: Any of "joint", "chain", "scan" and "mixed". "mixed" lets the first two contain
            reparameterized parts in addition to those in `latents`.
        min_samples: The minimum number of draws, or of particles for a bound.
        independent_draws: Whether to reject correlated samplers.
        second_order: Whether second derivatives are correct. If not, they raise an error.
        init_state: Maps q to the initial `state=`.
        init_control: Maps (key, q) to the initial `control_params=`.
        inputs: Additional inputs from the trainer: "baseline", a learned C(x); "layers", f, the
            baseline and the state split by the layers of a Chain; "curvature", the diagonal of
            f's Hessian.
        independent_examples: Whether to reject an f that couples the examples. It may be False
            only if the estimator's entire gradient flows through f.
    """

    objective: str = "expectation"
    biased: bool = False
    latents: Sequence[str] = ALL_LATENTS
    structures: Sequence[str] = ()
    min_samples: int = 1
    independent_draws: bool = False
    second_order: bool = False
    init_state: Callable[[Distribution], PyTree] | None = None
    init_control: Callable[[Array, Distribution], PyTree] | None = None
    inputs: Sequence[str] = ()
    independent_examples: bool = True

    def __post_init__(self) -> None:
        for name, choices in _CHOICES.items():
            value = getattr(self, name)
            values = (value,) if isinstance(value, str) else tuple(value)
            if not set(values) <= set(choices):
                raise UsageError(f"{name} must be among {', '.join(choices)}; got {value!r}")
            if name != "objective":
                object.__setattr__(self, name, values)

    @property
    def count_name(self) -> str:
        """The name of the estimator's fourth argument."""
        return "num_particles" if self.objective == "bound" else "num_samples"

    def find_unsupported_feature(self, q: Distribution) -> str | None:
        """Returns the feature of `q` that is not supported, such as "a Chain", or None."""
        if structures := q.get_structures() - set(self.structures):
            return f"a {min(structures).capitalize()}"
        kinds = {part.kind for part in q.get_layout()}
        unsupported_kinds = kinds - set(self.latents)
        if "mixed" in self.structures and unsupported_kinds != kinds:
            unsupported_kinds -= set(CONTINUOUS)
        return f"{' or '.join(sorted(unsupported_kinds))} latents" if unsupported_kinds else None


class Estimator[**P]:
    """A function (key, f, q, num_samples, ...) -> Estimate that validates each call.

    Args:
        function: The implementation.
        declaration: Its objective, and the inputs that it supports.
    """

    __name__: str

    def __init__(self, function: Callable[P, Estimate], declaration: Declaration) -> None:
        functools.update_wrapper(self, function)
        self.declaration = declaration
        self._function = function
        self._signature = inspect.signature(function)
        self._first_order_guard = create_first_order_guard(self.__name__)
        if len(self._signature.parameters) < 4:
            raise UsageTypeError(
                f"{self.__name__} must take (key, f, q, {declaration.count_name}), "
                f"got {self._signature}"
            )

    def __repr__(self) -> str:
        return f"<estimator {self.__name__}>"

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> Estimate:
        call = self._signature.bind(*args, **kwargs)
        call.apply_defaults()
        (_, key), (f_name, f), (_, q), (_, count) = list(call.arguments.items())[:4]
        check_jaxlib()
        sampler: Any = call.arguments.get("sampler", kwargs.get("sampler"))
        self.validate_call(q, count, sampler)
        call.arguments[f_name] = self._wrap_function(f, q, key)
        _validate_state(call.arguments.get("state"))
        estimate = self._function(*call.args, **call.kwargs)
        if self.declaration.second_order:
            return estimate
        return dataclasses.replace(estimate, value=self._first_order_guard(estimate.value))

    def _wrap_function(self, f: Function | Sequence[Function], q: Distribution, key: Array) -> Any:
        if isinstance(f, list | tuple):
            return [self._wrap_function(term, q, key) for term in f]
        if not callable(f):
            raise UsageTypeError(f"f must be a function of a draw, got {type(f).__name__}")
        objective = self.declaration.objective
        alternative = _ALTERNATIVES[objective].any_q
        requirements = FunctionRequirements(
            self.__name__, objective, alternative, self.declaration.independent_examples
        )
        return CheckedFunction(f, q, key, requirements)

    def validate_call(self, q: Distribution, count: int, sampler: Sampler | None = None) -> None:
        """Raises a `UsageError` that suggests an alternative if the declaration excludes a call.

        Args:
            q: The distribution.
            count: The number of draws, or of particles for a bound.
            sampler: The sampler, if the call passes one.
        """
        name, declaration = self.__name__, self.declaration
        alternatives = _ALTERNATIVES[declaration.objective]
        if not isinstance(q, Distribution):
            raise UsageTypeError(
                f"q must be an mcvae distribution, got {type(q).__name__}; "
                "mcvae.wrap adapts NumPyro and Distrax ones"
            )
        if feature := declaration.find_unsupported_feature(q):
            suggestion = _suggest_alternative(declaration, q)
            raise UsageError(f"{name} cannot handle {feature}; use {suggestion}")
        if validate_positive_int(declaration.count_name, count) < declaration.min_samples:
            raise UsageError(
                f"{name} needs {declaration.count_name} >= {declaration.min_samples} to leave one "
                f"draw out, got {count}; for one draw use {alternatives.single_draw}"
            )
        if (
            declaration.independent_draws
            and isinstance(sampler, Sampler)
            and not sampler.independent
        ):
            raise UsageError(
                f"{name} needs independent draws, and sampler={sampler.name} correlates them; "
                f"use {alternatives.correlated_sampler}"
            )


# The diagnostics and the contract suite accept an estimator, or one with options bound to it.
type EstimatorLike = Estimator[...] | functools.partial[Estimate]


def unwrap_partial(estimator: EstimatorLike) -> Callable[..., Estimate]:
    """Returns `estimator.func` if `estimator` is a `functools.partial`, or else `estimator`."""
    return estimator.func if isinstance(estimator, functools.partial) else estimator


def get_estimator_name(estimator: EstimatorLike) -> str:
    """Returns the name of `estimator`, which may be wrapped in a `functools.partial`."""
    return unwrap_partial(estimator).__name__


@overload
def estimator[**P](function: Callable[P, Estimate], /) -> Estimator[P]: ...
@overload
def estimator[**P](**fields: Any) -> Callable[[Callable[P, Estimate]], Estimator[P]]: ...
def estimator(function: Callable[..., Estimate] | None = None, /, **fields: Any) -> Any:
    """Declares a function to be an estimator. Use it as `@estimator` or `@estimator(...)`.

    Args:
        function: Maps (key, f, q, num_samples, ...) to an `Estimate`.
        **fields: Fields of `Declaration`, such as `biased=True`.

    Returns:
        An `Estimator`, or a decorator that returns one.
    """
    declare = functools.partial(Estimator, declaration=Declaration(**fields))
    return declare if function is None else declare(function)


def _suggest_alternative(declaration: Declaration, q: Distribution) -> str:
    kinds, alternatives = (
        {part.kind for part in q.get_layout()},
        _ALTERNATIVES[declaration.objective],
    )
    suggestion = alternatives.continuous_q if kinds <= set(CONTINUOUS) else alternatives.any_q
    builtin_kinds = {"reparameterized": {"normal"}, "scored": set(DISCRETE)}
    latents = set(declaration.latents)
    if families := {x for kind in kinds - latents for x in builtin_kinds.get(kind, ())} & latents:
        names = " or ".join(f"mcvae.{family.capitalize()}" for family in sorted(families))
        return f"{suggestion}, or {names} in place of a wrapped one"
    return suggestion


def create_first_order_guard(name: str) -> Callable[[Array], Array]:
    """Returns an identity function whose second derivative raises an error that cites `name`."""
    return make_second_derivative_guard(
        f"{name} gives first derivatives only; for second ones use pathwise, reinforce, nvil, "
        "rloo or exact"
    )


def _validate_state(state: PyTree) -> None:
    for path, leaf in jax.tree.leaves_with_path(state):
        is_concrete = isinstance(leaf, Array | np.ndarray) and not isinstance(leaf, jax.core.Tracer)
        if is_concrete and jnp.issubdtype(leaf.dtype, jnp.floating) and np.isnan(leaf).any():
            raise UsageError(f"state{jax.tree_util.keystr(path)} has NaN; restart from state=None")
