"""The only module that reads the attributes of JAX's tracers, which are not public.

JAX has no public way to ask which traced values an array was computed from.
"""

import functools
from collections.abc import Container, Iterator
from typing import Any

import jax
import numpy as np
from jax.core import Tracer


def has_tangent(x: Any) -> bool:
    """Returns whether `x` is being differentiated by a transformation that is already active."""
    return any(hasattr(tracer, "tangent") for tracer in _unwrap_tracers(x))


def get_node(x: Any) -> Tracer:
    """Returns the innermost tracer of `x`, which is its node in the jaxpr being built, if any."""
    return list(_unwrap_tracers(x))[-1]


def find_ancestors(x: Any, node_ids: Container[int]) -> Iterator[int]:
    """Yields the ids in `node_ids` of the nearest nodes through which `x` has a derivative."""
    stack, visited = [get_node(x)], set()
    while stack and node_ids:
        if id(node := stack.pop()) in node_ids:
            yield id(node)
        elif (equation := getattr(node, "parent", None)) and id(equation) not in visited:
            visited.add(id(equation))
            if equation.primitive.name != "stop_gradient":
                stack += equation.in_tracers


@functools.cache
def verify_tracers() -> None:
    """Raises RuntimeError unless the functions above give the correct result on a known trace."""

    def probe(x: Any) -> Any:
        y = jax.lax.neg(x)
        if not (has_tangent(y) and any(find_ancestors(y, {id(get_node(x))}))):
            raise RuntimeError(
                f"the tracers of JAX {jax.__version__} lack `tangent`, `val` or `parent`, which "
                "nvil_estimator and vimco_estimator need; use mcvae.nvil or mcvae.vimco"
            )
        return y

    jax.eval_shape(jax.grad(lambda x: jax.vmap(probe)(x).sum()), np.ones(1, np.float32))


def _unwrap_tracers(x: Any) -> Iterator[Tracer]:
    """Yields `x` and the tracers in it: that of grad holds a tangent, and that of vmap a batch."""
    while isinstance(x, Tracer):
        yield x
        x = getattr(x, "tangent", getattr(x, "val", None))
