"""The built-in integrands of the hit-or-miss experiment."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp


class Integrand(NamedTuple):
    """A function with 0 <= `f` <= `c` on [`a`, `b`]."""

    f: Callable[[Any], Any]
    a: float
    b: float
    c: float


INTEGRANDS = {
    "bumps": Integrand(lambda x: jnp.sin(x) ** 2 + x / 6 + 0.25, 0.0, 6.0, 2.5),
    "sine": Integrand(lambda x: jnp.abs(jnp.sin(x)), 0.0, math.pi, 1.0),
    "quarter_circle": Integrand(lambda x: jnp.sqrt(1 - x**2), 0.0, 1.0, 1.0),
    "gaussian": Integrand(lambda x: jnp.exp(-(x**2) / 2), -3.0, 3.0, 1.0),
    "square": Integrand(lambda x: x**2, 0.0, 1.0, 1.0),
}
