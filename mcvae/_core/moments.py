"""Computes the mean of draws and its error, without overflow or underflow at any scale."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.lax import stop_gradient
from jax.typing import DTypeLike

from mcvae._core.numerics import center_values, replace_gradient

_RULE_OF_THREE = 3  # After n equal draws, another value may still have probability 3 / n.


class DrawSummary(NamedTuple):
    """The fields of an `Estimate` that describe its draws."""

    value: Array
    stderr: Array | None = None
    skew: Array | None = None
    margin: Array | None = None


def summarize_draws(values: Array, num_groups: int) -> DrawSummary:
    """Averages `values` over axis 0, which holds `num_groups` contiguous independent groups.

    The error is computed from the group means.
    """
    if len(values) == 1:
        return DrawSummary(values[0])
    summary = _compute_summary(stop_gradient(values), num_groups)
    return summary._replace(value=replace_gradient(summary.value, values.mean(0)))


@functools.partial(jax.jit, static_argnums=1)
def _compute_summary(values: Array, num_groups: int) -> DrawSummary:
    scale = make_power_of_two(get_exponent(jnp.abs(values).max(0)), values.dtype)
    mean, deviations = center_values(values / scale[None])
    if num_groups == 1:
        return DrawSummary(mean * scale)
    group_moments = draw_moments = compute_central_moments(deviations)
    if num_groups < len(values):
        groups = deviations.reshape(num_groups, -1, *values.shape[1:])
        group_moments = compute_central_moments(center_values(groups.mean(1))[1])
    stderr, skew = compute_stderr_and_skew(*group_moments, num_groups)
    margin = compute_margin(mean, stderr, *draw_moments, len(values))
    return DrawSummary(mean * scale, stderr * scale, skew, margin * scale)


def get_exponent(x: Array) -> Array:
    """Returns e = floor(log2 |x|), clipped so that 2**e and 2**-e are normal floats."""
    finfo = jnp.finfo(x.dtype)
    bits = lax.bitcast_convert_type(lax.abs(x), f"int{finfo.bits}")
    return jnp.clip((bits >> finfo.nmant) + (finfo.minexp - 1), finfo.minexp, -finfo.minexp)


def make_power_of_two(exponent: Array, dtype: DTypeLike) -> Array:
    """Returns `2 ** exponent` exactly, as a scale that keeps squared data in range."""
    finfo = jnp.finfo(dtype)
    biased = (exponent + (1 - finfo.minexp)).astype(f"int{finfo.bits}")
    return lax.bitcast_convert_type(biased << finfo.nmant, dtype)


def compute_central_moments(deviations: Array) -> tuple[Array, Array]:
    """Returns the second and third moments of `deviations` over axis 0."""
    squares = deviations * deviations
    return squares.mean(0), (squares * deviations).mean(0)


def compute_stderr_and_skew(second: Array, third: Array, count: int) -> tuple[Array, Array]:
    """Returns the standard error and skewness of a mean of `count` draws, from their moments."""
    stderr = jnp.sqrt(second / float(count - 1))
    std = jnp.where(stderr > 0, stderr, 1) * count**0.5
    return stderr, third / std / std / std / count**0.5


def compute_margin(mean: Array, stderr: Array, second: Array, third: Array, count: int) -> Array:
    """Returns the error that `stderr` omits: rounding, and unobserved values if all groups tie.

    Args:
        mean: The mean of the draws.
        stderr: Its standard error. Groups of stratified draws can tie, which makes it zero.
        second: The variance of the draws.
        third: Their third central moment.
        count: The number of draws.
    """
    std = jnp.sqrt(second)
    # Ties come from a step function. Two values with these moments differ by at most `step`.
    step = jnp.where(second > 0, 2 * std + jnp.abs(third) / second, jnp.inf)
    tie_margin = jnp.where(stderr == 0, step * (_RULE_OF_THREE / count), 0)
    return jnp.finfo(mean.dtype).eps * (jnp.abs(mean) + std) + tie_margin
