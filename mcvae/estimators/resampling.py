"""Selects a few terms of a sum, with weights that make their sum an unbiased estimate of it."""

import jax
import jax.numpy as jnp
from jax import Array

from mcvae.samplers import iid

_MAX_CAPPING_ROUNDS = 8


def resample_systematic(key: Array, sizes: Array, count: int) -> tuple[Array, Array]:
    """Selects terms at `count` evenly spaced points on the cumulative sum of `sizes`.

    Args:
        key: The PRNG key for each example's first point.
        sizes: Non-negative, shaped (*examples, terms). Selection is proportional to size.
        count: The number of selections. A large term may be selected more than once.

    Returns:
        (indices, weights), both shaped (count, *examples). A weight is 1 over the expected number
        of selections of its term, or 0 if that term's size is 0.
    """
    cumsum = jnp.cumsum(sizes, -1)
    total, steps = cumsum[..., -1], jnp.arange(count).reshape(-1, *(1,) * (sizes.ndim - 1))
    points = (steps + iid(key, 1, total.shape, dtype=sizes.dtype)) * (total / count)[None]
    indices = jnp.minimum((cumsum[None] <= points[..., None]).sum(-1), sizes.shape[-1] - 1)
    selected_sizes = gather_terms(sizes, indices)
    return indices, jnp.where(selected_sizes > 0, (total / count)[None] / selected_sizes, 0)


def cap_sizes(sizes: Array, count: int) -> Array:
    """Clips the largest `sizes`, so that `count` systematic selections take each of them once.

    The freed selections go to the other terms, which reduces the variance.
    """
    cap = sizes.sum(-1, keepdims=True) / count
    for _ in range(min(count - 1, _MAX_CAPPING_ROUNDS)):
        is_capped = sizes >= cap
        uncapped_sum = jnp.where(is_capped, 0, sizes).sum(-1, keepdims=True)
        free_count = jnp.maximum(count - is_capped.sum(-1, keepdims=True), 1)
        cap = jnp.where(uncapped_sum > 0, uncapped_sum / free_count, cap)
    return jnp.minimum(sizes, cap)


def gather_terms(terms: Array, indices: Array) -> Array:
    """Returns the entries of `terms`, (*examples, terms), at `indices`, (count, *examples)."""
    values = jnp.take_along_axis(terms, jnp.moveaxis(indices, 0, -1), -1, mode="promise_in_bounds")
    return jnp.moveaxis(values, -1, 0)


def scatter_terms(values: Array, indices: Array, size: int) -> Array:
    """Adds `values` at `indices` into `size` zeros per example: the transpose of `gather_terms`."""
    mask = jax.nn.one_hot(indices, size, dtype=bool)
    return jnp.where(mask, values[..., None], 0).sum(0)
