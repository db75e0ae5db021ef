"""Guards that raise, at trace time or at run time, instead of returning a wrong derivative."""

import contextlib
import functools
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.custom_derivatives import SymbolicZero
from jax.extend.core import Primitive
from jax.interpreters import batching, mlir
from jax.lax import stop_gradient

from mcvae._core.errors import UsageError, UsageTypeError


class AssumptionError(UsageError):
    """`f` or `q` violates an assumption of the method, so the result would be wrong."""


def make_derivative_guard(message: str) -> Callable[[Array], Array]:
    """Returns an identity function that raises TypeError(message) when differentiated."""

    def raise_error(primals: Any, tangents: Any) -> Any:
        raise UsageTypeError(message)

    identity = jax.custom_jvp(lambda x: x)
    identity.defjvp(raise_error)
    return identity


def make_second_derivative_guard(message: str) -> Callable[[Array], Array]:
    """Returns an identity function that raises TypeError(message) when differentiated twice."""
    guard, identity = make_derivative_guard(message), jax.custom_jvp(lambda x: x)
    identity.defjvp(lambda primals, tangents: (guard(primals[0]), tangents[0]))
    return identity


def forbid_derivative_in(arrays: Sequence[Any], value: Array, message: str) -> Array:
    """Returns `value`, and raises AssumptionError(message) if any of `arrays` is differentiated."""
    tracers = [x for x in arrays if isinstance(x, jax.core.Tracer)]

    def raise_error(values: Sequence[Array], is_differentiated: Sequence[bool]) -> Array:
        raise AssumptionError(message)

    return verify_derivative_in(tracers, value, raise_error) if tracers else value


def forbid_derivative_if(condition: Array, value: Array, message: str) -> Array:
    """Returns `value`, whose derivative calls `raise_error_if(condition, message)`."""
    return verify_derivative_in(
        [value, condition], value, lambda values, _: raise_error_if(values[1], message)
    )


def verify_derivative_in(
    arrays: Sequence[Array],
    value: Array,
    verify: Callable[[Sequence[Array], Sequence[bool]], Array],
) -> Array:
    """Returns `value`, whose derivative is verified if any of `arrays` is differentiated.

    Args:
        arrays: The arrays that `verify` reads.
        value: The array to return.
        verify: Maps the values of `arrays`, and whether each is differentiated, to the result of
            `raise_error_if`. It must not close over a tracer.
    """

    def differentiate(primals: Any, tangents: Any) -> Any:
        tangent, *array_tangents = tangents
        if any(is_differentiated := list(map(has_nonzero_tangent, array_tangents))):
            factor = verify(stop_gradient(primals[1:]), is_differentiated)
            if has_nonzero_tangent(tangent):
                tangent = tangent * factor.astype(tangent.dtype)
        return apply_guard(*primals), tangent

    apply_guard = jax.custom_jvp(lambda value, *_: value)
    apply_guard.defjvp(differentiate, symbolic_zeros=True)
    return apply_guard(value, *arrays)


def has_nonzero_tangent(tangent: Any) -> bool:
    """Returns whether `tangent`, in a `custom_jvp` with symbolic zeros, may be nonzero."""
    return not isinstance(tangent, SymbolicZero) and jnp.issubdtype(tangent.dtype, jnp.inexact)


def raise_error_if(condition: Array, message: str) -> Array:
    """Raises AssumptionError(message) if any entry of `condition` is true, under jit and vmap too.

    Compiled code wraps the error in a `JaxRuntimeError`, which `unwrap_runtime_errors` undoes.

    Returns:
        The scalar 1. Multiply a result by it, or the compiler removes the check as dead code. It
        is NaN on a platform that ignores errors raised in callbacks.
    """
    condition = jnp.any(condition)
    if axis_names := jax.sharding.get_abstract_mesh().manual_axes:  # Inside shard_map.
        condition = jax.lax.psum(condition.astype(jnp.int32), axis_names) > 0
    return _raise_if_p.bind(condition, message=message)


@contextlib.contextmanager
def unwrap_runtime_errors() -> Iterator[None]:
    """Converts the runtime error of a compiled `raise_error_if` back to an AssumptionError."""
    try:
        yield
    except (jax.errors.JaxRuntimeError, ValueError) as error:
        if match := re.search(rf"\b{AssumptionError.__name__}: (.*)", str(error)):
            raise AssumptionError(match[1]) from None
        raise


def _raise_on_host(condition: Any, message: str) -> Array:
    if condition:
        raise AssumptionError(message)
    return jnp.ones((), jnp.float32)


def _call_host_if(condition: Array, message: str) -> Array:
    """Calls the host only if `condition` holds. All devices raise, or the others would block."""

    def call_host() -> Any:
        callback: Any = functools.partial(_raise_on_host, message=message)
        jax.debug.callback(callback, condition, partitioned=True)
        return np.float32(np.nan)

    return jax.lax.cond(condition, call_host, lambda: np.float32(1))


# A primitive, because vmap turns a `cond` into a `select`, which would always call the host.
_raise_if_p = Primitive("mcvae_refuse_if")
_raise_if_p.def_impl(_raise_on_host)
_raise_if_p.def_abstract_eval(lambda x, message: x.update(dtype=np.dtype(np.float32)))
batching.primitive_batchers[_raise_if_p] = lambda args, _, message: (
    _raise_if_p.bind(args[0].any(), message=message),
    None,
)
mlir.register_lowering(_raise_if_p, mlir.lower_fun(_call_host_if, multiple_results=False))
