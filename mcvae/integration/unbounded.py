"""A change of variables that maps infinite bounds to 0 and 1."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from mcvae._core.numerics import as_float


class Substitution(NamedTuple):
    """x = origin + up t / (1 - t) - down (1 - t) / t, for t from 0 to 1, where x is unbounded.

    Its tails fall as 1 / x^2, so an f that falls at least as fast stays bounded.

    Attributes:
        a, b: The bounds of t. Where both of x's are finite, t is x.
        origin, up, down: See the formula. `up` and `down` are 1 where that end is infinite, else 0.
    """

    a: Any
    b: Any
    origin: Array
    up: Array
    down: Array

    @classmethod
    def from_bounds(cls, a: ArrayLike, b: ArrayLike) -> "Substitution | None":
        """Returns the substitution, or None if `a` and `b` are concrete and finite."""
        is_traced = any(isinstance(x, jax.core.Tracer) for x in jax.tree.leaves((a, b)))
        # On the host, finite bounds keep the float64 precision that `Box` validates.
        xp: Any = jnp if is_traced else np
        a, b = (as_float(x) if is_traced else xp.asarray(x, np.float64) for x in (a, b))
        shapes_differ = xp.ndim(a) and xp.ndim(b) and xp.shape(a) != xp.shape(b)
        if shapes_differ or not (is_traced or xp.isinf(a).any() or xp.isinf(b).any()):
            return None  # `Box` raises the error for different shapes.
        a, b = xp.broadcast_arrays(a, b)
        low, high = xp.minimum(a, b), xp.maximum(a, b)
        up, down = high == np.inf, low == -np.inf
        origin = xp.where(xp.isinf(a), xp.where(xp.isinf(b), 0, b), a)
        limits = (xp.where(up | down, first > second, first) for first, second in ((a, b), (b, a)))
        return cls(*limits, *map(as_float, (origin, up, down)))

    def transform_point(self, t: Array) -> tuple[Array, Array]:
        """Returns x and the log of the Jacobian determinant at the point `t`."""
        is_unbounded = self.up + self.down > 0
        safe_t = jnp.where(is_unbounded, t, 0.5)
        upper_term, lower_term = self.up / (1 - safe_t), self.down / safe_t
        x = self.origin + upper_term * safe_t - lower_term * (1 - safe_t)
        slope = jnp.where(is_unbounded, upper_term / (1 - safe_t) + lower_term / safe_t, 1)
        return jnp.where(is_unbounded, x, t), jnp.log(slope).sum()
