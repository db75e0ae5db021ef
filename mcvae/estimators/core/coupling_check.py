"""Verifies at run time that the examples are independent, if the jaxpr does not prove it.

The draws of a random half of the examples are resampled; the other half's values must not change.
"""

import functools
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.lax import stop_gradient

from mcvae._core.chunking import is_under_jit
from mcvae._core.numerics import PyTree, Shape, as_float, expand_like
from mcvae.distributions import Distribution
from mcvae.jaxpr_analysis import Trace, iterate_equations
from mcvae.jaxpr_analysis.rules import CALLBACKS
from mcvae.samplers import iid

# The tolerance has two terms. The first is relative to the largest value, in units of machine
# epsilon. The second is relative to the largest change, and is divided by sqrt(batch size), since
# the effects of many examples add up in the bias but partly cancel in a single change.
_ROUNDING_TOLERANCE = 64
_COUPLING_TOLERANCE = 1e-3
_MIN_EAGER_SAMPLE_COUNT = 64  # Draws times examples times trials.


def detect_coupling(
    keys: tuple[Array, Array],
    function: Callable[[PyTree], Array],
    trace: Trace | None,
    q: Distribution,
    z: PyTree,
    values: Array,
    draw_count: int,
) -> Array:
    """Returns whether resampling half of the examples changes `function` for the other half.

    Args:
        keys: The PRNG keys of the new draws and of the choice of half. If all of an estimator's
            draws share the first key, `q` is sampled only once.
        function: Maps a draw to an array with the batch axes of `q`.
        trace: The trace of `function`, or None.
        q: The distribution of `z`.
        z: A draw, or its first layers. It may have additional leading axes.
        values: `function(z)`.
        draw_count: The number of draws at which the estimator runs this check.
    """
    leading_rank = jax.tree.leaves(z)[0].ndim - jax.tree.leaves(q.get_draw_spec())[0].ndim
    shape = jnp.shape(values)[leading_rank:]
    if shape[: len(q.batch_shape)] != q.batch_shape:
        return jnp.asarray(False)  # The caller rejects this shape.

    def run_trial(draw_key: Array, mask_key: Array) -> Array:
        new_z, is_retained = _replace_half(draw_key, mask_key, q, z)
        mask = jnp.expand_dims(is_retained, range(is_retained.ndim, len(shape)))
        return _detect_change(values, function(new_z), mask, _get_epsilon(trace))

    trial_count = _count_trials(trace, draw_count * math.prod(q.batch_shape))
    if trial_count == 1:
        return run_trial(*keys)
    return jax.vmap(run_trial)(*(jax.random.split(key, trial_count) for key in keys)).any()


def _replace_half(
    draw_key: Array, mask_key: Array, q: Distribution, z: PyTree
) -> tuple[PyTree, Array]:
    """Resamples a random half of the examples of `z`, a draw of `q`.

    The half depends on `mask_key` and on the bits of `z`, so calls that share a key under vmap
    still choose different halves.

    Returns:
        The new draw, with no gradient, and a mask of shape `q.batch_shape` that is True for the
        examples whose draws are unchanged.
    """
    arrays, structure = jax.tree.flatten(stop_gradient(z))
    for array in arrays:
        mask_key = jax.random.fold_in(mask_key, _compute_checksum(array))
    noise_key, draw_key = jax.random.split(draw_key)
    spec = q.get_noise_spec()
    uniform = iid(noise_key, 1, spec.shape, dtype=spec.dtype)[0]
    # Of an antithetic pair of draws, one nearly always differs from z.
    pair = jax.vmap(lambda key, uniform: q.build_path(key, uniform).z)(
        jax.random.split(draw_key), jnp.stack([uniform, 1 - uniform])
    )
    candidates = jax.tree.leaves(stop_gradient(pair))[: len(arrays)]
    arrays, is_retained = _mix_draws(mask_key, arrays, candidates, q.batch_shape)
    return jax.tree.unflatten(structure, arrays), is_retained


@functools.partial(jax.jit, static_argnums=3)
def _mix_draws(
    key: Array, arrays: list[Array], candidates: list[Array], batch_shape: Shape
) -> tuple[list[Array], Array]:
    """Replaces a random half of the examples in `arrays` by the farther of two `candidates`."""
    distances = sum(
        jnp.abs(as_float(x) - _get_first_draw(array, x.ndim - 1)[None])
        .reshape(2, *batch_shape, -1)
        .sum(-1)
        for x, array in zip(candidates, arrays, strict=True)
    )
    use_first = jnp.greater_equal(*jnp.asarray(distances))
    example_count = math.prod(batch_shape)
    ranks = jax.random.permutation(key, example_count).reshape(batch_shape)
    is_retained = ranks < example_count // 2

    def replace(array: Array, candidate: Array) -> Array:
        first, second = candidate.astype(array.dtype)
        return _select_by_example(is_retained, array, _select_by_example(use_first, first, second))

    return list(map(replace, arrays, candidates)), is_retained


@functools.partial(jax.jit, static_argnums=3)
def _detect_change(before: Array, after: Array, is_retained: Array, epsilon: float) -> Array:
    """Returns whether a value of a retained example changed by more than the rounding error.

    Args:
        before: The values at the original draw.
        after: The values at the draw that `_replace_half` returned.
        is_retained: The mask from `_replace_half`, which broadcasts to the values.
        epsilon: The machine epsilon of the least precise float type in the computation.
    """
    before, after = as_float(stop_gradient(before)), as_float(stop_gradient(after))
    is_finite = jnp.isfinite(before) & jnp.isfinite(after)
    before, after = jnp.where(is_finite, before, 0), jnp.where(is_finite, after, 0)
    change, magnitude = jnp.abs(after - before), jnp.maximum(jnp.abs(before), jnp.abs(after))
    magnitude_rtol = max(_ROUNDING_TOLERANCE * float(np.finfo(np.float32).eps), epsilon)
    change_rtol = max(_COUPLING_TOLERANCE / math.sqrt(is_retained.size), 4 * epsilon)
    tolerance = magnitude_rtol * magnitude.max() + change_rtol * change.max()
    return (jax.lax.broadcast_to_rank(is_retained, change.ndim) & (change > tolerance)).any()


def _get_epsilon(trace: Trace | None) -> float:
    """Returns the machine epsilon of the least precise float type that `trace` computes in."""
    outputs = (x for eqn in iterate_equations(trace.jaxpr) for x in eqn.outvars) if trace else ()
    dtypes = {x.aval.dtype for x in outputs if isinstance(x.aval, jax.core.ShapedArray)}
    return max(
        (float(jnp.finfo(x).eps) for x in dtypes if jnp.issubdtype(x, jnp.floating)), default=0.0
    )


def _count_trials(trace: Trace | None, sample_count: int) -> int:
    """Returns the number of trials. A small eager call may never repeat, so it gets several."""
    if trace is None or is_under_jit():
        return 1
    if any(x.primitive.name in CALLBACKS or x.effects for x in iterate_equations(trace.jaxpr)):
        return 1
    return max(1, _MIN_EAGER_SAMPLE_COUNT // sample_count)


def _select_by_example(mask: Array, if_true: Array, if_false: Array) -> Array:
    """Selects per example. `if_false` is one draw, and the result has `if_true`'s sharding."""
    mask = jax.lax.broadcast_to_rank(expand_like(mask, if_false), if_true.ndim)
    zeros = jnp.zeros_like(if_true)
    return jnp.where(
        mask | (zeros != 0), if_true, zeros + jax.lax.broadcast_to_rank(if_false, zeros.ndim)
    )


def _get_first_draw(array: Array, rank: int) -> Array:
    return array[(0,) * (array.ndim - rank)]


@jax.jit
def _compute_checksum(array: Array) -> Array:
    bits = jax.lax.bitcast_convert_type(array.astype(jnp.float32), jnp.uint32).ravel()
    weights = 2 * jnp.arange(bits.size, dtype=jnp.uint32) + 1
    # Small integers differ mostly in their exponent, so the shift copies it to the low bits.
    return ((bits ^ (bits >> 23)) * weights**3).sum(dtype=jnp.uint32)
