"""Estimators that take arrays of values at existing samples, with tfsnippet's signatures."""

from collections.abc import Hashable

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike
from numpy.lib.array_utils import normalize_axis_tuple

from mcvae._core.errors import UsageError
from mcvae._core.moments import summarize_draws
from mcvae._core.numerics import Axes, Shape, as_float, as_real_array
from mcvae.distributions import score_terms
from mcvae.estimators.baselines import NVILState, center_signal
from mcvae.estimators.core.surrogates import gradient_term, score_term
from mcvae.estimators.core.weights import compute_vimco_signals, log_mean_exp


def sgvb_estimator(
    values: ArrayLike, axis: Axes = None, keepdims: bool = False, name: str | None = None
) -> Array:
    """Averages reparameterized `values` over their sampling axes.

    Args:
        values: f(z), where z carries a gradient.
        axis: The sampling axes. None by default.
        keepdims: Keeps those axes, with length 1.
        name: The name of the enclosing `jax.named_scope`.

    Returns:
        The mean, whose gradient is the pathwise one.
    """
    with jax.named_scope(name or "sgvb_estimator"):
        values = as_float(values)
        axes = _parse_axes(axis, values)
        mean = summarize_draws(_merge_axes(values, axes), 1).value
        return jnp.expand_dims(mean, axes) if keepdims else mean


def iwae_estimator(
    log_values: ArrayLike, axis: Axes, keepdims: bool = False, name: str | None = None
) -> Array:
    """Computes the importance-weighted bound, log mean exp, of reparameterized `log_values`.

    Args:
        log_values: log p(x, z) - log q(z), where z carries a gradient.
        axis: The axes that hold the particles.
        keepdims: Keeps those axes, with length 1.
        name: The name of the enclosing `jax.named_scope`.

    Returns:
        The bound, whose gradient is the pathwise one.

    >>> print(f"{iwae_estimator(jnp.array([0.0, 1.0, 2.0]), 0):.5f}")
    1.30899
    """
    with jax.named_scope(name or "iwae_estimator"):
        log_values = as_float(log_values)
        axes = _parse_particle_axes(axis, log_values)
        bound = log_mean_exp(_merge_axes(log_values, axes))
        return jnp.expand_dims(bound, axes) if keepdims else bound


def vimco_estimator(
    log_values: ArrayLike,
    latent_log_joint: ArrayLike,
    axis: Axes,
    keepdims: bool = False,
    name: str | None = None,
) -> Array:
    """Computes the importance-weighted bound with VIMCO's gradient, as `mcvae.vimco` defines it.

    Args:
        log_values: log p(x, z) - log q(z), at fixed z.
        latent_log_joint: log q(z), with the same shape. If z came from mcvae and carries a
            gradient, that gradient is used in place of the score.
        axis: The axes that hold the particles.
        keepdims: Keeps those axes, with length 1.
        name: The name of the enclosing `jax.named_scope`.

    Returns:
        The bound.
    """
    with jax.named_scope(name or "vimco_estimator"):
        log_values, log_q = _validate_inputs(log_values, latent_log_joint)
        axes = _parse_particle_axes(axis, log_values)
        log_values, log_q = _merge_axes(log_values, axes), _merge_axes(log_q, axes)
        if len(log_values) < 2:
            raise UsageError("vimco_estimator needs 2 or more particles on `axis`, got 1")
        scores = gradient_term(log_q, compute_vimco_signals(log_values), log_q).sum(0)
        bound = log_mean_exp(log_values) + scores
        return jnp.expand_dims(bound, axes) if keepdims else bound


def nvil_estimator(
    values: ArrayLike,
    latent_log_joint: ArrayLike,
    baseline: ArrayLike | None = None,
    center_by_moving_average: bool = True,
    decay: float = 0.8,
    axis: Axes = None,
    keepdims: bool = False,
    batch_axis: Axes = None,
    name: str | None = None,
    *,
    state: NVILState | None = None,
    normalize: bool = False,
    axis_name: Hashable | None = None,
) -> tuple[Array, Array | None, NVILState | None]:
    """Computes NVIL's surrogate and its baseline's cost, as `mcvae.nvil` defines them.

    Args:
        values: f(z).
        latent_log_joint: log q(z), with the same shape. If z came from mcvae and carries a
            gradient, that gradient is used in place of the score.
        baseline: C(x). It may broadcast up to `values`. Without it `baseline_cost` is None.
        center_by_moving_average: Whether to subtract c. If not, `state` is returned unchanged.
        decay: The moving average's decay.
        axis: Sampling axes, averaged in both outputs and in c. None by default.
        keepdims: Keeps the sampling axes, with length 1.
        batch_axis: The other axes that c is averaged over; all by default. c has the shape of the
            remaining axes.
        name: The name of the enclosing `jax.named_scope`.
        state: The moving average. None initializes it.
        normalize: Divides the learning signal by max(1, its running standard deviation).
        axis_name: Pools the moving average over an axis of vmap or shard_map.

    Returns:
        (surrogate, baseline_cost, state). The surrogate is the mean of `values`, with NVIL's
        gradient. Minimizing `baseline_cost` trains the baseline.
    """
    with jax.named_scope(name or "nvil_estimator"):
        values, log_q = _validate_inputs(values, latent_log_joint)
        axes = _parse_axes(axis, values)
        c_axes = None if batch_axis is None else tuple({*axes, *_parse_axes(batch_axis, values)})
        if normalize and not center_by_moving_average:
            raise UsageError("normalize=True requires center_by_moving_average=True")
        old_state = state if center_by_moving_average else None
        signal, cost, new_state = center_signal(
            values, baseline, old_state, decay, normalize, axis_name, c_axes
        )
        return (
            sgvb_estimator(values + score_term(values, log_q, signal), axes, keepdims),
            None if baseline is None else sgvb_estimator(cost, axes, keepdims),
            new_state if center_by_moving_average else state,
        )


def _parse_axes(axis: Axes, x: Array) -> Shape:
    return () if axis is None else tuple(sorted(normalize_axis_tuple(axis, x.ndim)))


def _parse_particle_axes(axis: Axes, x: Array) -> Shape:
    if not (axes := _parse_axes(axis, x)):
        raise UsageError(f"a bound needs `axis`, the axes that hold the particles; got {axis}")
    return axes


def _validate_inputs(values: ArrayLike, log_q: ArrayLike) -> tuple[Array, Array]:
    values, log_q = as_real_array(values), as_float(score_terms.extract_score(log_q))
    if values.shape != log_q.shape:
        raise UsageError(f"values have shape {values.shape}, but latent_log_joint {log_q.shape}")
    return values, log_q


def _merge_axes(x: Array, axes: Shape) -> Array:
    """Merges `axes` of `x` into one leading axis, of length 1 if `axes` is empty."""
    count = len(axes)
    return jax.lax.collapse(jnp.moveaxis(x, axes, range(count)), 0, count) if axes else x[None]
