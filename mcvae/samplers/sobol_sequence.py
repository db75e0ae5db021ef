"""Sobol points with a nested scramble."""

import functools
from importlib import resources
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import DTypeLike

from mcvae._core.errors import UsageError
from mcvae._core.numerics import Shape
from mcvae.samplers.base import Sampler
from mcvae.samplers.bits import sample_words, to_uniform

_MAX_DIMENSIONS = 4096
_ROW_SIZE = 256


@Sampler
def sobol(key: Array, draws: Array, total: int, shape: Shape, dtype: DTypeLike) -> Array:
    """Generates the first n points of a scrambled Sobol sequence. Best if n is a power of two."""
    compute_digits = _compute_digits_by_rows if len(draws) >= 8 * _ROW_SIZE else _compute_digits
    digits = compute_digits(draws, total, shape[-1])
    addends, factors = sample_words(key, jnp.arange(2, dtype=jnp.uint32), shape)
    example_axes = (1,) * (len(shape) - 1)
    # XLA on CPU vectorizes only the last axis, so the longer axis goes last.
    draws_last = len(draws) > shape[-1]
    if draws_last:
        digits, axis = digits.reshape(*example_axes, *digits.shape), -1
    else:
        digits, axis = digits.T.reshape(len(draws), *example_axes, -1), 0
    addends, factors = (jnp.expand_dims(x, -1 if draws_last else 1) for x in (addends, factors))

    # Sums and products carry only upwards, so on reversed bits each digit is flipped by a
    # random function of the digits before it: Owen's scramble as a hash (Burley, 2020).
    def scramble(digits: Array, words: tuple[Array, ...]) -> tuple[Array, None]:
        addend, factor, even_factor = words
        digits = (digits + addend) * (factor | 1)
        return digits ^ (digits * even_factor), None

    digits = jnp.broadcast_arrays(digits ^ (digits * jnp.uint32(0x3D20ADEA)), addends[0])[0]
    even_factors = jnp.uint32([0x05526C56, 0x53A22864])
    digits = jax.lax.scan(scramble, digits, (addends, factors, even_factors))[0]
    return jnp.moveaxis(to_uniform(_reverse_bits(digits), dtype), axis, 0)


def _compute_digits(draws: Array, total: int, dimensions: int) -> Array:
    """Returns bit-reversed unscrambled points, (dimensions, draws), by 4 index bits per pass."""
    pass_count = max(2, -(-(total - 1).bit_length() // 4))
    directions = _reverse_bits(compute_direction_numbers(dimensions, 4 * pass_count))

    def xor_directions(carry: tuple[Array, Array], rows: Array) -> tuple[Any, None]:
        digits, shift = carry
        for bit, row in enumerate(rows):
            digits ^= row[:, None] & -((draws >> (shift + bit)) & 1)[None]
        return (digits, shift + 4), None

    initial = jnp.zeros((dimensions, len(draws)), jnp.uint32), jnp.uint32(0)
    return jax.lax.scan(xor_directions, initial, directions.reshape(pass_count, 4, dimensions))[0][
        0
    ]


def _compute_digits_by_rows(draws: Array, total: int, dimensions: int) -> Array:
    """Computes `_compute_digits` for many consecutive `draws`, in rows of `_ROW_SIZE`.

    A point is the XOR of the points of its row's first index and of its column's index.
    """
    columns = draws[0] % _ROW_SIZE + jnp.arange(_ROW_SIZE, dtype=jnp.uint32)
    rows = draws[0] // _ROW_SIZE + jnp.arange(-(-len(draws) // _ROW_SIZE) + 1, dtype=jnp.uint32)
    indices = jnp.concatenate([draws[-1:], columns % _ROW_SIZE, rows * _ROW_SIZE])
    last, low, high = jnp.split(_compute_digits(indices, total, dimensions), [1, 1 + _ROW_SIZE], 1)
    has_carry = (columns >= _ROW_SIZE)[None, None]
    digits = low[:, None] ^ jnp.where(has_carry, high[:, 1:, None], high[:, :-1, None])
    digits = digits.reshape(dimensions, -1)[:, : len(draws)]
    return jnp.where((draws == draws[-1])[None], last, digits)


@functools.cache
def compute_direction_numbers(dimensions: int, bits: int) -> np.ndarray:
    """Returns Joe and Kuo's direction numbers as 32-bit fractions, shaped (bits, dimensions)."""
    if dimensions > _MAX_DIMENSIONS:
        raise UsageError(
            f"sobol has at most {_MAX_DIMENSIONS} dimensions, got {dimensions}; use latin_hypercube"
        )
    with (resources.files(__package__) / "joe_kuo.npz").open("rb") as file:
        table = dict(np.load(file))
    columns = [[1] * bits]
    for dimension in range(1, dimensions):
        polynomial = int(table["polynomials"][dimension])
        degree = polynomial.bit_length() - 1
        numbers = table["initial"][dimension, :degree].tolist()
        while len(numbers) < bits:
            number = numbers[-degree]
            for lag in range(1, degree + 1):
                number ^= ((polynomial >> (degree - lag)) & 1) * (numbers[-lag] << lag)
            numbers.append(number)
        columns.append(numbers[:bits])
    return (np.array(columns).T << np.arange(31, 31 - bits, -1)[:, None]).astype(np.uint32)


def _reverse_bits(x: Any) -> Any:
    for shift, mask in ((1, 0x55555555), (2, 0x33333333), (4, 0x0F0F0F0F), (8, 0x00FF00FF)):
        x = ((x >> shift) & mask) | ((x & mask) << shift)
    return (x >> 16) | (x << 16)
