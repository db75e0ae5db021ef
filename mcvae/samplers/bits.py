"""Counter-based random numbers, indexed by (draw, position) so that chunks need no state."""

import functools
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import DTypeLike

from mcvae._core.numerics import Shape, as_threefry_key

_ROTATIONS = ((13, 15, 26, 6), (17, 29, 16, 24))
_SHUFFLE_ROUNDS = 16
# For these output sizes only, recomputing the hash at each use is faster than materializing it.
_RECOMPUTE_SIZES = range(2**7, 2**13)
_MIN_VECTOR_WIDTH = 16


def hash_threefry(key_data: Array, left: Array, right: Array) -> tuple[Array, Array]:
    """Applies Threefry-2x32, unrolled: JAX's CPU version is a loop, which XLA cannot fuse."""
    keys = (key_data[0], key_data[1], key_data[0] ^ key_data[1] ^ jnp.uint32(0x1BD11BDA))
    left, right = jnp.broadcast_arrays(left + keys[0], right + keys[1])
    # lax's functions trace several times faster than the operators, and there are 115 of them.
    for block in range(1, 6):
        for shift in _ROTATIONS[(block - 1) % 2]:
            left = lax.add(left, right)
            high = lax.shift_left(right, np.uint32(shift))
            low = lax.shift_right_logical(right, np.uint32(32 - shift))
            right = lax.bitwise_xor(lax.bitwise_or(high, low), left)
        left = lax.add(left, keys[block % 3])
        right = lax.add(lax.add(right, keys[(block + 1) % 3]), np.uint32(block))
    return left, right


def sample_words(key: Array, draws: Array, shape: Shape) -> tuple[Array, Array]:
    """Returns two independent uint32 arrays of shape `(len(draws), *shape)`."""
    positions = jnp.arange(math.prod(shape), dtype=jnp.uint32)
    key_data = jax.random.key_data(as_threefry_key(key))
    left, right = hash_threefry(key_data, draws[:, None], positions[None])
    return left.reshape(len(draws), *shape), right.reshape(len(draws), *shape)


def to_uniform(bits: Array, dtype: DTypeLike) -> Array:
    """Maps `bits` to midpoints of equal bins of (0, 1), so 1 - u is exact and never 0 or 1."""
    if jnp.finfo(dtype).nmant >= 32:
        return (bits.astype(dtype) + 0.5) * 2.0**-32
    return ((bits >> 9).astype(jnp.int32).astype(dtype) + 0.5) * 2.0**-23


def sample_uniform(key: Array, draws: Array, shape: Shape, dtype: DTypeLike) -> Array:
    """Returns independent uniform numbers of shape `(len(draws), *shape)`."""
    width = math.prod(shape)
    # XLA on CPU vectorizes only the last axis, so the layout is transposed if that one is short.
    is_narrow = width < min(len(draws), _MIN_VECTOR_WIDTH)

    def generate() -> Array:
        positions = jnp.arange(width, dtype=jnp.uint32)
        counters = (
            (draws[None], positions[:, None]) if is_narrow else (draws[:, None], positions[None])
        )
        key_data = jax.random.key_data(as_threefry_key(key))
        return to_uniform(hash_threefry(key_data, *counters)[0], dtype)

    values = generate() if len(draws) * width in _RECOMPUTE_SIZES else _materialize(generate)
    return (values.T if is_narrow else values).reshape(len(draws), *shape)


def _materialize(compute: Callable[[], Array]) -> Array:
    """Evaluates `compute()` once. On CPU, XLA would otherwise fuse a copy into each consumer."""

    def compute_in_cond() -> Array:
        return lax.cond(lax.optimization_barrier(True), compute, lambda: jnp.zeros_like(compute()))

    return lax.platform_dependent(cpu=compute_in_cond, default=compute)


@functools.partial(jax.jit, static_argnums=1)
def sample_uniform_16bit(key: Array, shape: Shape) -> Array:
    """Returns 16-bit uniform numbers, four per hash, which suffice to binarize 8-bit pixels."""
    *rows, width = shape
    words = sample_words(key, jnp.zeros(1, jnp.uint32), (*rows, -(-width // 4)))
    joined_words = jnp.concatenate(words, -1)[0]
    halves = jnp.concatenate([joined_words >> 16, joined_words & 0xFFFF], -1)[..., :width]
    return (halves.astype(jnp.int32).astype(jnp.float32) + 0.5) * 2.0**-16


def sample_stratified(
    key: Array, draws: Array, total: int, shape: Shape, dtype: DTypeLike
) -> Array:
    """Returns uniform numbers that, per position in `shape`, fill `total` shuffled strata."""
    order_key, jitter_key = jax.random.split(key)
    strata = _shuffle_indices(order_key, draws, total, shape).astype(dtype)
    return (strata + sample_uniform(jitter_key, draws, shape, dtype)) / float(total)


def _shuffle_indices(key: Array, draws: Array, total: int, shape: Shape) -> Array:
    """Permutes `draws` by a swap-or-not shuffle (Hoang, Morris and Rogaway, 2012)."""
    shift, seed = sample_words(key, jnp.zeros(1, jnp.uint32), shape)
    size = jnp.uint32(total)

    def reflect(pivot: Array, index: Array) -> Array:
        return jnp.where(pivot >= index, pivot - index, pivot + (size - index))

    def swap_or_not(round_index: Array, index: Array) -> Array:
        salt = _mix_bits(seed + round_index.astype(jnp.uint32) * jnp.uint32(0x9E3779B9))
        partner = reflect(salt % size, index)
        return jnp.where(_mix_bits(jnp.maximum(index, partner) ^ salt) >> 31 == 1, partner, index)

    index = jnp.broadcast_to(draws.reshape(-1, *(1,) * len(shape)), (len(draws), *shape))
    index = lax.fori_loop(0, _SHUFFLE_ROUNDS, swap_or_not, index)
    # An independent last reflection makes each draw uniform, however well the rounds mixed.
    return reflect(shift % size, index)


def _mix_bits(x: Array) -> Array:
    """Applies MurmurHash3's finalizer to `x`."""
    x = (x ^ (x >> 16)) * jnp.uint32(0x85EBCA6B)
    x = (x ^ (x >> 13)) * jnp.uint32(0xC2B2AE35)
    return x ^ (x >> 16)
