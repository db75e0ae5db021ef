"""A product in which zero times NaN or infinity is zero, in the backward pass too.

An example that is masked out of the loss has a zero cotangent. An ordinary product with its NaN
learning signal would propagate the NaN to every parameter that it shares with the other examples.
It is a primitive because JAX cannot transpose a function that branches on its linear argument.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir
from jax.lax import stop_gradient

_mul_p = Primitive("mcvae_strong_zero_mul")


def multiply_strong_zero(x: Array, coefficient: Array) -> Array:
    """Returns `x * stop_gradient(coefficient)`, except that it is zero wherever `x` is zero."""
    return _mul_p.bind(*_promote_types(x, stop_gradient(coefficient)))


def _promote_types(x: Array, y: Array) -> tuple[Array, Array]:
    """Returns `x` and `y` with a common shape, dtype and sharding."""
    if jax.typeof(x) == jax.typeof(y):
        return x, y
    zeros = jnp.zeros_like(x + y)
    return x + zeros, y + zeros


def _multiply(x: Array, coefficient: Array) -> Array:
    return jnp.where(x == 0, x, x * coefficient)


def _transpose(cotangent: Any, _: Any, coefficient: Array) -> tuple[Array, None]:
    return _mul_p.bind(ad.instantiate_zeros(cotangent), coefficient), None


def _batch(operands: Any, batch_axes: Any) -> tuple[Array, int]:
    if batch_axes[0] == batch_axes[1]:
        return _mul_p.bind(*operands), batch_axes[0]
    return _mul_p.bind(*_promote_types(*jax.vmap(lambda *xs: xs, tuple(batch_axes))(*operands))), 0


_mul_p.def_impl(_multiply)
_mul_p.def_abstract_eval(lambda x, _: x)
ad.defjvp(_mul_p, lambda tangent, _, coefficient: _mul_p.bind(tangent, coefficient), None)
ad.primitive_transposes[_mul_p] = _transpose
batching.primitive_batchers[_mul_p] = _batch
mlir.register_lowering(_mul_p, mlir.lower_fun(_multiply, multiple_results=False))
