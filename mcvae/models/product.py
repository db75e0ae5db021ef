"""The matrix product of a dense layer, in the layouts that XLA multiplies fastest.

It is a primitive so that vmap folds draws into rows before differentiation, and so that the
backward products also use bfloat16. Unlike a custom_vjp, it supports forward-mode derivatives.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

_product_p = Primitive("mcvae_product")


class _Options(NamedTuple):
    """The dtype to round to, the axes to contract, and JAX's matmul precision."""

    dtype: Any
    axes: tuple[int, int]
    precision: str


def multiply_matrices(left: Array, right: Array, dtype: Any = None) -> Array:
    """Returns `left @ right`. The operands are rounded to `dtype`, and the sums are not."""
    # Read now: by the time of lowering, a `with jax.default_matmul_precision` block has ended.
    precision = jax.default_matmul_precision.value or "default"
    return _bind(left, right, _Options(dtype or jnp.result_type(left, right), (1, 0), precision))


def _bind(left: Array, right: Array, options: _Options) -> Array:
    sum_dtype = jnp.result_type(left, right)
    meshes = [jax.typeof(x).sharding.mesh for x in (left, right)]
    # If the types carry shardings, only JAX's dot_general can tell which sums cross devices.
    has_sharded_types = any(mesh.explicit_axes or mesh.manual_axes for mesh in meshes)
    multiply: Any = _multiply if has_sharded_types else _product_p.bind
    return multiply(left.astype(sum_dtype), right.astype(sum_dtype), options=options)


def _multiply(left: Array, right: Array, options: _Options, sum_dtype: Any = None) -> Array:
    dtype, axes, precision = options
    rounded, sum_dtype = (left.astype(dtype), right.astype(dtype)), sum_dtype or left.dtype
    return jnp.tensordot(*rounded, axes, precision=precision, preferred_element_type=sum_dtype)


def _multiply_on_cpu(left: Array, right: Array, options: _Options) -> Array:
    """Makes `left` row-major, without which XLA on CPU falls back to float32."""
    if options.dtype == left.dtype or options.axes[0] == 1:
        return _multiply(left, right, options)
    rows = jax.lax.optimization_barrier(left.astype(options.dtype).T.ravel()).reshape(left.T.shape)
    return _multiply(rows, right, options._replace(axes=(1, options.axes[1])), left.dtype)


def _evaluate_abstract(left: Any, right: Any, options: _Options) -> Any:
    shape = left.shape[1 - options.axes[0]], right.shape[1 - options.axes[1]]
    return left.update(shape=shape, weak_type=False)


def _transpose(cotangent: Any, left: Any, right: Any, options: _Options) -> tuple[Any, Any]:
    cotangent = ad.instantiate_zeros(cotangent)
    free_axes = 1 - options.axes[0], 1 - options.axes[1]
    if ad.is_undefined_primal(left):
        result = _bind(cotangent, right, options._replace(axes=(1, free_axes[1])))
        return result.T if free_axes[0] else result, None
    result = _bind(left, cotangent, options._replace(axes=(free_axes[0], 0)))
    return None, result if free_axes[1] else result.T


def _batch(operands: Any, batch_axes: Any, options: _Options) -> tuple[Array, int]:
    if batch_axes[1] is not None or options.axes[0] == 0:
        multiply = functools.partial(_multiply, options=options)
        return jax.vmap(multiply, tuple(batch_axes))(*operands), 0
    left = jnp.moveaxis(operands[0], batch_axes[0], 0)
    rows = _bind(jax.lax.collapse(left, 0, 2), operands[1], options)
    return rows.reshape(*left.shape[:2], rows.shape[1]), 0


_product_p.def_impl(_multiply)
_product_p.def_abstract_eval(_evaluate_abstract)
ad.defjvp(
    _product_p,
    lambda tangent, left, right, options: _bind(tangent, right, options),
    lambda tangent, left, right, options: _bind(left, tangent, options),
)
ad.primitive_transposes[_product_p] = _transpose
batching.primitive_batchers[_product_p] = _batch
mlir.register_lowering(_product_p, mlir.lower_fun(_multiply, multiple_results=False))
mlir.register_lowering(_product_p, mlir.lower_fun(_multiply_on_cpu, multiple_results=False), "cpu")
