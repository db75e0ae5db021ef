"""Numerical utilities for distributions and estimators."""

import functools
import operator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.lax import stop_gradient
from jax.typing import ArrayLike

from mcvae._core.errors import UsageError, UsageTypeError

Axes = int | tuple[int, ...] | list[int] | None
Shape = tuple[int, ...]
type PyTree = Any  # Arrays in any nesting of containers, which no type can express.

_THREEFRY = "threefry2x32"


def as_float(x: ArrayLike) -> Array:
    """Returns `x` as a floating-point array of at least float32 precision."""
    x = jnp.asarray(x)
    return x.astype(jnp.promote_types(jnp.result_type(x.dtype, float), jnp.float32))


def validate_positive_int(name: str, value: Any) -> int:
    """Returns `value` as a static positive int, or raises an error naming parameter `name`."""
    if isinstance(value, jax.core.Tracer):
        raise UsageTypeError(f"{name} sets a shape, so it must be static under jit")
    if isinstance(value, bool) or not hasattr(value, "__index__") or value < 1:
        raise UsageError(f"{name} must be a positive integer, got {value!r}")
    return operator.index(value)


def clip_to_open_interval(uniform: Array) -> Array:
    """Clips `uniform` to exclude 0 and 1, where inverse CDFs are infinite."""
    margin = jnp.finfo(uniform.dtype).epsneg
    return jnp.clip(uniform, margin, 1 - margin)


def expand_like[Shaped: (Array, np.ndarray)](x: Shaped, like: Array | np.ndarray) -> Shaped:
    """Appends axes of length 1 to `x` until it has the rank of `like`."""
    return x.reshape(x.shape + (1,) * (like.ndim - x.ndim))


@jax.custom_jvp
def softplus(x: Array) -> Array:
    """Returns log(1 + exp(x)). Faster than `jax.nn.softplus`, and smooth at 0 to every order."""
    return jnp.maximum(x, 0) + jnp.log1p(jnp.exp(-jnp.abs(x)))


softplus.defjvps(lambda dx, _, x: dx * jax.nn.sigmoid(x))


def keep_gradient_only(x: Array) -> Array:
    """Returns zeros with the derivatives of `x` where `x` is finite. NaN propagates."""
    finite = _zero_where(jnp.isinf(stop_gradient(x)), x)
    return finite - stop_gradient(finite)


def _zero_where(condition: Array, x: Array) -> Array:
    """Returns `jnp.where(condition, 0, x)`, but is faster to trace under grad."""
    return jax.lax.select(condition, jax.lax.full_like(x, 0), x)


@jax.custom_jvp
def replace_gradient(value: Array, surrogate: Array) -> Array:
    """Returns `value` with the derivatives of `surrogate`, whose own value may overflow."""
    return jax.lax.select(True, value, surrogate)  # Under vmap, batched if either is.


replace_gradient.defjvp(lambda primals, tangents: (replace_gradient(*primals), tangents[1]))


def zero_non_finite(x: Array) -> Array:
    """Returns `x` with its infinite and NaN entries replaced by zero."""
    return _zero_where(~jnp.isfinite(stop_gradient(x)), x)


def mask_with_nan(valid: ArrayLike, x: ArrayLike) -> Array:
    """Returns `x` where `valid` is true. Elsewhere the value and its derivative are NaN."""
    return jnp.multiply(x, jnp.where(valid, 1, jnp.nan))


def validate_range(value: Any, valid: Any, message: str) -> Any:
    """Returns `value` if `valid`; otherwise raises `message`, or returns NaN if traced."""
    if isinstance(valid, jax.core.Tracer):
        return mask_with_nan(valid, value)
    if not valid:
        raise UsageError(f"{message}, got {value}")
    return value


def as_real_array(x: ArrayLike) -> Array:
    """Returns `x`, a result of the user's f, as floats. Raises if it is complex."""
    if jnp.iscomplexobj(x := as_float(x)):
        raise UsageError(f"f returned {x.dtype}; estimate its real and imaginary parts separately")
    return x


def as_threefry_key(key: Array) -> Array:
    """Converts `key` to Threefry. Other PRNGs give different draws under vmap, so per chunking."""
    if jnp.issubdtype(key.dtype, jax.dtypes.prng_key):
        if jax.random.key_impl(key) == _THREEFRY:
            return key
        key = jax.random.key_data(key)
    elif key.shape == (2,) and jax.default_prng_impl.value == _THREEFRY:
        return key
    base_key = jax.random.wrap_key_data(key[:2], impl=_THREEFRY)
    return functools.reduce(jax.random.fold_in, key[2:], base_key)


def make_seed_key(seed: ArrayLike) -> Array:
    """Returns the Threefry key of `seed`, regardless of JAX's default PRNG implementation."""
    return jax.random.key(seed, impl=_THREEFRY)


def center_values(values: Array) -> tuple[Array, Array]:
    """Returns the mean of `values` over axis 0 and the deviations, accurate at large offsets."""
    if len(values) == 1:
        return values[0], jnp.zeros_like(values)
    offset = zero_non_finite(stop_gradient(values[0]))
    shifted = values - offset[None]
    mean = shifted.mean(0)
    return offset + mean, shifted - mean[None]
