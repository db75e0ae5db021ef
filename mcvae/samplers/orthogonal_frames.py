"""Points whose normal quantiles are antithetic pairs along orthogonal directions."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.special import ndtr, ndtri
from jax.typing import DTypeLike

from mcvae._core.numerics import Shape, clip_to_open_interval, expand_like
from mcvae.samplers.base import Sampler
from mcvae.samplers.bits import sample_stratified, sample_uniform

_MAX_NORMAL_QUANTILE = 8.5  # Bounds the normal quantile of any float64 uniform number.


@Sampler
def orthogonal(key: Array, draws: Array, total: int, shape: Shape, dtype: DTypeLike) -> Array:
    """Generates antithetic pairs along the axes of random rotations, with stratified radii.

    One rotation of d dimensions yields 2d points, so a multiple of 2d points is best.
    """
    *examples, dimensions = shape
    rotation_key, radius_key = jax.random.split(key)
    pairs, num_pairs = draws // 2, (total + 1) // 2
    width = min(dimensions, num_pairs)

    num_frames = min(-(-num_pairs // width), len(draws) // (2 * width) + 2)
    first_frame = pairs[0] // width
    frames = first_frame + jnp.arange(num_frames, dtype=jnp.uint32)
    axes = _make_random_axes(ndtri(sample_uniform(rotation_key, frames, (width, *shape), dtype)))
    directions = axes.reshape(-1, *shape)[pairs - first_frame * width]

    quantiles = sample_stratified(radius_key, pairs, num_pairs, (*examples, 1), dtype)
    radii = _compute_chi_quantile(clip_to_open_interval(quantiles), dimensions)
    return ndtr(jnp.where(expand_like(draws % 2 == 1, radii), -radii, radii) * directions)


def _make_random_axes(noise: Array) -> Array:
    """Returns uniformly random axes from normal `noise` shaped (frames, axes, ..., dimensions).

    Uses a product of Householder reflections (Stewart, 1980) instead of QR, because jaxlib's
    batched QR can deadlock on CPU when two run concurrently.
    """
    x = jnp.triu(jnp.moveaxis(noise, 1, -2))
    m, n = x.shape[-2:]
    signs = jnp.where(x < 0, -1, 1) * jnp.broadcast_to(jnp.eye(m, n, dtype=x.dtype), x.shape)
    normals = x + signs * jnp.linalg.norm(x, axis=-1, keepdims=True)
    normals /= jnp.linalg.norm(normals, axis=-1, keepdims=True)

    def reflect(axes: Array, normal: Array) -> tuple[Array, None]:
        projection = jnp.einsum("...ad,...d->...a", axes, normal, precision="highest")
        return axes - 2 * projection[..., None] * normal[..., None, :], None

    axes = jax.lax.scan(reflect, -signs, jnp.moveaxis(normals, -2, 0), reverse=True)[0]
    return jnp.moveaxis(axes, -2, 1)


def _compute_chi_quantile(uniform: Array, dimensions: int) -> Array:
    """Returns the chi distribution's quantile at `uniform`, by Clenshaw's recurrence."""
    x = ndtri(uniform) / _MAX_NORMAL_QUANTILE
    constant, *coefficients = _fit_log_chi_series(dimensions)
    current = previous = jnp.zeros_like(x)
    for coefficient in reversed(coefficients):
        current, previous = coefficient + 2 * x * current - previous, current
    return jnp.exp(constant + x * current - previous)


@functools.cache
def _fit_log_chi_series(dimensions: int) -> list[float]:
    """Returns Chebyshev coefficients of the log chi quantile, smooth in the normal quantile."""
    from scipy import special

    def compute_log_quantile(x: Any) -> Any:
        tail = special.ndtr(-np.abs(x) * _MAX_NORMAL_QUANTILE)
        lower = special.gammaincinv(dimensions / 2, tail)
        return np.log(2 * np.where(x < 0, lower, special.gammainccinv(dimensions / 2, tail))) / 2

    return np.polynomial.chebyshev.chebinterpolate(compute_log_quantile, 48).tolist()
