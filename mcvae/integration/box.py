"""The region of integration, represented exactly where floats would round or overflow."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.lax import stop_gradient
from jax.typing import ArrayLike

from mcvae._core.errors import UsageError
from mcvae._core.jaxlib_check import check_jaxlib
from mcvae._core.moments import get_exponent, make_power_of_two
from mcvae._core.numerics import as_float

_MAX_ROUNDING_FRACTION = 0.01  # Of the width. Above it, f gets only a few distinct points.
_FACTOR_CHUNK_SIZE = 64  # The product of this many numbers between 1 and 2 fits in float32.


class ScaledFloat(NamedTuple):
    """The number mantissa x 2 ** exponent."""

    mantissa: Array
    exponent: Array

    @jax.jit
    def multiply(self, x: ArrayLike) -> Array:
        """Returns the product with `x` as a float, with no intermediate overflow or underflow."""
        dtype = self.mantissa.dtype
        max_exponent = -3 * jnp.finfo(dtype).minexp - 2
        exponent = jnp.clip(self.exponent, -max_exponent, max_exponent)
        exponents = exponent // 3, exponent - exponent // 3 * 2
        factor, last_factor = (make_power_of_two(e, dtype) for e in exponents)
        return self.mantissa * x * factor * factor * last_factor


class Box(NamedTuple):
    """Two opposite corners, and b - a as it was before they were rounded."""

    a: Array
    b: Array
    width: Array

    @classmethod
    def from_corners(cls, a: ArrayLike, b: ArrayLike) -> "Box":
        """Validates the corners `a` and `b`, which are numbers or vectors, and returns the box."""
        check_jaxlib()
        low, high = as_float(a), as_float(b)
        if max(low.ndim, high.ndim) > 1 or (low.ndim == high.ndim and low.shape != high.shape):
            raise UsageError(
                f"a and b must be numbers or vectors of one shape, got {low.shape} and {high.shape}"
            )
        dtype = jnp.result_type(low, high, float)
        low, high = (x.astype(dtype) for x in jnp.broadcast_arrays(low, high))
        host_a, host_b = corners = _get_host_value(a), _get_host_value(b)
        if any(x is not None and not (np.abs(x) <= np.finfo(dtype).max).all() for x in corners):
            raise UsageError(f"a and b must be finite in {dtype}, got a={a} and b={b}")
        a_error, b_error = (0.0 if x is None else x - x.astype(dtype) for x in corners)
        width_error = b_error - a_error
        width = np.inf if host_a is None or host_b is None else host_b - host_a
        if (np.abs(width_error) > _MAX_ROUNDING_FRACTION * np.abs(width)).any():
            raise UsageError(
                f"{dtype} has too few numbers between a={a} and b={b}; shift x so that the "
                "bounds lie nearer 0, or set jax_enable_x64"
            )
        return cls(low, high, high - low + np.broadcast_to(width_error, low.shape).astype(dtype))

    @jax.jit
    def transform_points(self, uniform: Array) -> Array:
        """Maps rows of `uniform` to points. None is on the boundary, where f may be infinite."""
        a, b, width = stop_gradient(self)
        uniform, middle = uniform.reshape(len(uniform), *a.shape), a + width / 2
        limits = jnp.nextafter(a, middle), jnp.nextafter(b, middle)
        points = self.a[None] + self.width[None] * uniform
        clipped_points = jnp.clip(points, jnp.minimum(*limits)[None], jnp.maximum(*limits)[None])
        return stop_gradient(clipped_points) + (points - stop_gradient(points))

    @property
    def volume(self) -> ScaledFloat:
        """The product of the widths, which may lie far outside the range of floats."""
        factors, exponent = self.width.ravel(), jnp.zeros((), int)
        while True:
            exponents = get_exponent(stop_gradient(factors))
            factors = factors / make_power_of_two(exponents, factors.dtype)
            exponent = exponent + exponents.sum()
            if len(factors) <= _FACTOR_CHUNK_SIZE:
                return ScaledFloat(factors.prod(), exponent)
            factors = jnp.pad(factors, (0, -len(factors) % _FACTOR_CHUNK_SIZE), constant_values=1)
            factors = factors.reshape(-1, _FACTOR_CHUNK_SIZE).prod(1)

    @property
    def relative_spacing(self) -> Array:
        """The spacing of floats as a fraction of the width, summed over the dimensions."""
        a, b, width = map(jnp.abs, stop_gradient(self))
        spacing = jnp.finfo(a.dtype).eps * jnp.maximum(a, b)
        return jnp.where(spacing < width, spacing / width, 1).sum()


def _get_host_value(x: Any) -> np.ndarray | None:
    """Returns `x` in float64, or None if it is traced."""
    is_traced = any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(x))
    return None if is_traced else np.asarray(x, np.float64)
