"""Compiles each distinct program once per process, whichever objects it was traced from."""

import functools
import hashlib
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import ClosedJaxpr, jaxpr_as_fun

from mcvae._core.jax_internals import has_hidden_inputs

_MAX_EXECUTABLES = 32
_executables: dict[Any, jax.stages.Compiled] = {}  # In order of last use.


class CompiledFunction(NamedTuple):
    """An executable, with the constants that it takes before its flattened arguments."""

    executable: jax.stages.Compiled
    constants: list[jax.Array]
    output_tree: Any

    def __call__(self, *arguments: Any) -> Any:
        outputs = self.executable(self.constants, *map(jax.tree.leaves, arguments))
        return jax.tree.unflatten(self.output_tree, outputs)


def compile_function(
    function: Callable[..., Any],
    arguments: Sequence[Any],
    put: Callable[[Any], Any],
    donate_first: bool = False,
    **options: Any,
) -> CompiledFunction:
    """Compiles `function`, or reuses an executable with the same StableHLO.

    The float arrays that `function` closes over become arguments. Models that differ only in the
    statistics of their data therefore share an executable.

    Args:
        function: A function of pytrees of arrays.
        arguments: Example arguments, for their shapes and shardings.
        put: Copies those float arrays to the devices.
        donate_first: Whether the buffers of the first argument are donated.
        **options: Keyword arguments of `jax.jit`, with `out_shardings`.

    Returns:
        The compiled function.
    """
    closed, output_shapes = jax.make_jaxpr(function, return_shape=True)(*arguments)
    hoisted = {i: x for i, x in enumerate(closed.consts) if _is_float_array(x)}

    def evaluate(constants: list[Any], *leaves: list[Any]) -> list[Any]:
        consts = dict(enumerate(closed.consts)) | dict(zip(hoisted, constants, strict=True))
        jaxpr = ClosedJaxpr(closed.jaxpr, list(consts.values()))
        return jaxpr_as_fun(jaxpr)(*jax.tree.leaves(leaves))

    unwrapped = function.func if isinstance(function, functools.partial) else function
    evaluate.__name__ = unwrapped.__name__  # For logs and profiles.
    constants = put(list(hoisted.values()))
    # Without `keep_unused`, the text would not show which of the arguments are used.
    jitted = jax.jit(evaluate, donate_argnums=(1,) * donate_first, keep_unused=True, **options)
    lowered = jitted.lower(constants, *map(jax.tree.leaves, arguments))
    text = lowered.as_text()
    digest = hashlib.sha256(text.encode()).digest()
    key = digest, lowered.in_tree, repr(options), options["out_shardings"]
    executable = _executables.pop(key, None) or lowered.compile()
    if not (closed.effects or has_hidden_inputs(text)):
        _executables[key] = executable
    if len(_executables) > _MAX_EXECUTABLES:
        del _executables[next(iter(_executables))]
    return CompiledFunction(executable, constants, jax.tree.structure(output_shapes))


def trace_function(function: Callable[..., Any], *arguments: Any) -> tuple[Callable[..., Any], Any]:
    """Traces `function` on `arguments`. Returns a function that replays it, and its output shapes.

    Unlike a nested `jax.jit`, it exposes its constants to `compile_function`.
    """
    closed, output_shapes = jax.make_jaxpr(function, return_shape=True)(*arguments)

    def replay(*arguments: Any) -> Any:
        outputs = jaxpr_as_fun(closed)(*jax.tree.leaves(arguments))
        return jax.tree.unflatten(jax.tree.structure(output_shapes), outputs)

    return replay, output_shapes


def _is_float_array(value: Any) -> bool:
    return isinstance(value, np.ndarray | jax.Array) and jnp.issubdtype(value.dtype, jnp.floating)
