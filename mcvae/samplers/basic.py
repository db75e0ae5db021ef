"""Independent, antithetic and stratified points."""

import functools

import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from mcvae._core.numerics import Shape, expand_like
from mcvae.samplers.base import Sampler
from mcvae.samplers.bits import sample_stratified, sample_uniform


@functools.partial(Sampler, independent=True)
def iid(key: Array, draws: Array, total: int, shape: Shape, dtype: DTypeLike) -> Array:
    """Generates independent points."""
    return sample_uniform(key, draws, shape, dtype)


@Sampler
def antithetic(key: Array, draws: Array, total: int, shape: Shape, dtype: DTypeLike) -> Array:
    """Generates pairs u and 1 - u. If the number of points is odd, the last one is unpaired."""
    points = sample_uniform(key, draws // 2, shape, dtype)
    return jnp.where(expand_like(draws % 2 == 1, points), 1 - points, points)


@Sampler
def latin_hypercube(key: Array, draws: Array, total: int, shape: Shape, dtype: DTypeLike) -> Array:
    """Generates n points, with one in each of n equal strata of every dimension."""
    return sample_stratified(key, draws, total, shape, dtype)
