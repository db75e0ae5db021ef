"""Generates the uniform noise of an estimator's draws, one chunk at a time."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from mcvae._core.chunking import compute_chunk_layout
from mcvae.samplers import Sampler, group_size


class Chunk(NamedTuple):
    """For each draw of a chunk: its index, False if it is padding, and its uniform noise."""

    indices: Array
    mask: Array
    uniform: Array


class ChunkedNoise:
    """Arranges the draws in a table with one row per replicate, and tiles it with chunks.

    A tile is part of one row, or several full rows. Independent draws are all in one row. All
    tiles have the same shape, so the last ones may be padded.

    Args:
        key: The PRNG key of the noise.
        spec: The shape and dtype of one draw's noise.
        sampler: Generates the noise of each row.
        num_samples: The number of draws.
        num_replicates: The number of rows, if `sampler` correlates its draws.
        chunk_size: The maximum number of draws in a tile.
    """

    def __init__(
        self,
        key: Array,
        spec: jax.ShapeDtypeStruct,
        sampler: Sampler,
        num_samples: int,
        num_replicates: int,
        chunk_size: int | None,
    ) -> None:
        replicate_size = group_size(sampler, num_samples, num_replicates)
        self.row_count = 1 if sampler.independent else num_replicates
        self._column_count = num_samples if sampler.independent else replicate_size
        self._tile_column_count, self._tile_width = compute_chunk_layout(
            self._column_count, chunk_size
        )
        max_rows = None if chunk_size is None else max(1, chunk_size // self._column_count)
        self._tile_row_count, self._tile_height = compute_chunk_layout(self.row_count, max_rows)
        self.chunk_count = self._tile_row_count * self._tile_column_count
        self._spec, self._sampler = spec, sampler
        self._row_keys = jax.random.split(key, self.row_count)

    def get_chunk(self, index: Array) -> Chunk:
        """Returns tile `index`, in row-major order."""
        return self._single_chunk if self.chunk_count == 1 else self._create_tile(index)

    def remove_padding(self, x: Array) -> Array:
        """Reshapes `x` from (chunks, draws per chunk, ...) to (draws, ...)."""
        if self.chunk_count == 1:
            return x[0]
        padded_rows = self._tile_row_count * self._tile_height
        padded_columns = self._tile_column_count * self._tile_width
        table = x.reshape(padded_rows, padded_columns, *x.shape[2:])
        return jax.lax.collapse(table[: self.row_count, : self._column_count], 0, 2)

    @functools.cached_property
    def _single_chunk(self) -> Chunk:
        """The only chunk. It is cached so that jit can merge repeated passes over the draws."""
        return self._create_tile(jnp.uint32(0))

    def _create_tile(self, index: Array) -> Chunk:
        first_row = (index // self._tile_column_count) * self._tile_height
        first_column = (index % self._tile_column_count) * self._tile_width
        rows = first_row + jnp.arange(self._tile_height, dtype=jnp.uint32)
        columns = first_column + jnp.arange(self._tile_width, dtype=jnp.uint32)

        def create_row(row: Array) -> Chunk:
            uniform = self._sampler(
                self._row_keys[jnp.minimum(row, self.row_count - 1)],  # Pads with the last row.
                self._column_count,
                self._spec.shape,
                start=first_column,
                count=self._tile_width,
                dtype=self._spec.dtype,
            )
            mask = (columns < self._column_count) & (row < self.row_count)
            return Chunk(row * self._column_count + columns, mask, uniform)

        if self._tile_height == 1:
            return create_row(rows[0])
        return Chunk(*(jax.lax.collapse(x, 0, 2) for x in jax.vmap(create_row)(rows)))
