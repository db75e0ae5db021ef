"""Classifies equations by origin: inside `unchecked`, or in a numerical library.

Numerical libraries switch between approximations of one continuous function. Their comparisons
look like jumps, and no rule can prove that the branches meet.
"""

import dataclasses
import os
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.extend.core import JaxprEqn

from mcvae._core import jax_internals
from mcvae._core.jax_internals import JAX_DIRECTORY, NUMERICAL_MODULES
from mcvae.jaxpr_analysis.dataflow import get_body, iterate_equations
from mcvae.jaxpr_analysis.rules import CALLS, CUSTOM_DERIVATIVES

_SCOPE = "mcvae_unchecked"
_MCVAE_DIRECTORY = os.path.dirname(os.path.dirname(__file__)) + os.sep

# JAX's functions that are continuous, and whose derivative rules are exact.
_CONTINUOUS_FUNCTIONS = frozenset(
    """betaln det hypot inv log1mexp log_ndtr log_softmax logaddexp logaddexp2 logit logsumexp
    logsumexp_impl ndtr ndtri relu relu6 sinc soft_sign softmax softmax_deprecated solve squareplus
    triangular xlog1py xlogy""".split()  # noqa: SIM905
)
# JAX's functions that are continuous for their usual arguments only.
_NUMERICAL_FUNCTIONS = frozenset({"interp"})
_DENSITY_PACKAGES = tuple(
    os.path.join(os.sep, *name.split("/"), "")
    for name in ("numpyro/distributions", "distrax/_src", "tensorflow_probability")
)


@dataclasses.dataclass(frozen=True)
class Unchecked:
    """A function whose equations are traced under a name scope that `is_unchecked` recognizes."""

    function: Callable[..., Any]

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        with jax.named_scope(_SCOPE):
            return self.function(*args, **kwargs)


def unchecked(f: Callable[..., Any]) -> Unchecked:
    """Disables the checks of a function.

    If passed to an estimator or to `integrate`, neither `f` nor q's links are proved or verified.
    If called inside a checked function, such as a decoder or a NumPyro model, `f` counts as
    continuous, with the derivative that JAX computes for it.

    Args:
        f: A function that is valid although the checks reject it, or whose bias you accept.

    Returns:
        A callable that forwards its arguments to `f`.
    """
    return Unchecked(f)


def is_unchecked(eqn: JaxprEqn) -> bool:
    """Returns whether `eqn` was traced inside a function that `unchecked` wraps."""
    return _SCOPE in jax_internals.get_scope_names(eqn)


def is_continuous_call(eqn: JaxprEqn) -> bool:
    """Returns whether the call `eqn` applies one of `_CONTINUOUS_FUNCTIONS`."""
    return len(eqn.outvars) == 1 and _get_jax_function_name(eqn) in _CONTINUOUS_FUNCTIONS


def has_exact_derivative(eqn: JaxprEqn) -> bool:
    """Returns whether the custom derivative rule of `eqn` is one of mcvae's."""
    return _get_callee_path(eqn).startswith(_MCVAE_DIRECTORY)


def is_library_numerics(equations: Sequence[JaxprEqn]) -> bool:
    """Returns whether a jump in the last of the nested `equations` may be spurious.

    That holds in special functions, linear algebra, library densities and iterative solvers with
    custom derivative rules. Such a jump is neither reported nor proved absent.
    """
    return any(_is_numerical_call(eqn) or _has_numerical_call_site(eqn) for eqn in equations)


def _is_numerical_call(eqn: JaxprEqn) -> bool:
    name = eqn.primitive.name
    return name in CALLS and (
        _get_callee_path(eqn).startswith(NUMERICAL_MODULES)
        or _get_jax_function_name(eqn) in _NUMERICAL_FUNCTIONS
        or (name in CUSTOM_DERIVATIVES and _has_while_loop(eqn))
    )


def _has_numerical_call_site(eqn: JaxprEqn) -> bool:
    """Inspects the library calls below the user's code. A library's sample or mode does jump."""
    is_density = False
    for path, function_name in jax_internals.get_call_sites(eqn):
        if path.startswith(NUMERICAL_MODULES):
            return True
        if any(package in path for package in _DENSITY_PACKAGES):
            if function_name.rpartition(".")[2].lstrip("_r").startswith(("sample", "mode")):
                return False
            is_density = True
        elif not path.startswith(JAX_DIRECTORY):
            break
    return is_density


def _has_while_loop(eqn: JaxprEqn) -> bool:
    return any(inner.primitive.name == "while" for inner in iterate_equations(get_body(eqn)))


def _get_callee_path(eqn: JaxprEqn) -> str:
    return jax_internals.get_source_function(get_body(eqn))[0]


def _get_jax_function_name(eqn: JaxprEqn) -> str | None:
    path, name = jax_internals.get_source_function(get_body(eqn))
    return name.lstrip("_") if path.startswith(JAX_DIRECTORY) else None
