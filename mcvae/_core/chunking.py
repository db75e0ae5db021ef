"""Chunked loops that bound peak memory, also under `jax.grad`."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from mcvae._core.numerics import validate_positive_int

# Outside jit, a scan is compiled at every call, so a Python loop is faster for few steps.
_MAX_EAGER_STEPS = 64


def is_under_jit() -> bool:
    """Returns whether operations are being staged for compilation instead of run eagerly."""
    return isinstance(jnp.add(0, 0), jax.core.Tracer)


def compute_chunk_layout(total: int, chunk_size: int | None) -> tuple[int, int]:
    """Returns (count, size) of the equal chunks that cover `total` items with minimal padding."""
    if chunk_size is None:
        return 1, total
    count = -(-total // validate_positive_int("chunk_size", chunk_size))
    return count, -(-total // count)


def scan_chunks(
    step: Callable[[Any, Array], tuple[Any, Any]], carry: Any, count: int
) -> tuple[Any, Any]:
    """Scans `step(carry, index)` over `range(count)`, with each step rematerialized."""
    if count > 1 and (is_under_jit() or count > _MAX_EAGER_STEPS):
        indices = jnp.arange(count, dtype=jnp.uint32)
        return jax.lax.scan(jax.checkpoint(step, prevent_cse=False), carry, indices)
    if count > 1:
        step = jax.checkpoint(step)
    outputs = []
    for index in range(count):
        carry, output = step(carry, jnp.uint32(index))
        outputs.append(output)
    return carry, jax.tree.map(lambda *rows: jnp.stack(rows), *outputs)


def map_indices(fn: Callable[[Array], Any], total: int, chunk_size: int | None) -> Any:
    """Stacks `fn(index)` over `range(total)`, vmapping at most `chunk_size` indices at a time."""
    count, size = compute_chunk_layout(total, chunk_size)

    def step(_: None, chunk_index: Array) -> tuple[None, Any]:
        indices = chunk_index.astype(jnp.int32) * size + jnp.arange(size, dtype=jnp.int32)
        return None, jax.vmap(fn)(jnp.minimum(indices, total - 1))

    _, outputs = scan_chunks(step, None, count)
    return jax.tree.map(lambda x: x.reshape(count * size, *x.shape[2:])[:total], outputs)
