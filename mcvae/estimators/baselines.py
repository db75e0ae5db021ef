"""NVIL's learned baseline and moving average, which other score-function estimators reuse."""

import dataclasses
from collections.abc import Hashable

import jax
import jax.numpy as jnp
from jax import Array
from jax.lax import stop_gradient
from jax.typing import ArrayLike

from mcvae._core.errors import UsageError
from mcvae._core.numerics import Shape, as_float, validate_range


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class NVILState:
    """Debiased moving averages of the learning signal over earlier batches.

    Attributes:
        mean: The moving average c, which is subtracted from the signal.
        variance: The mean square of the centered signal.
        weight: 1 - decay ** batches, the debiasing factor.
    """

    mean: Array
    variance: Array
    weight: Array


def nvil_init(shape: int | Shape = ()) -> NVILState:
    """Returns NVIL's initial state.

    Args:
        shape: The shape of the moving average: the number of layers, if each has a learning signal.

    Returns:
        An `NVILState` of zeros.
    """
    return NVILState(jnp.zeros(shape), jnp.zeros(shape), jnp.zeros(shape))


def broadcast_baseline(baseline: ArrayLike | None, shape: Shape) -> Array:
    """Broadcasts `baseline` to `shape`, and raises `UsageError` if that is impossible."""
    baseline = as_float(0.0 if baseline is None else baseline)
    size_pairs = zip(reversed(baseline.shape), reversed(shape), strict=False)
    if baseline.ndim > len(shape) or any(size not in (1, target) for size, target in size_pairs):
        raise UsageError(f"baseline of shape {baseline.shape} does not broadcast to {shape}")
    return jnp.broadcast_to(baseline, shape)


def center_signal(
    values: Array,
    baseline: ArrayLike | None,
    state: NVILState | None,
    decay: float = 0.8,
    normalize: bool = False,
    axis_name: Hashable | None = None,
    axes: Shape | None = None,
) -> tuple[Array, Array, NVILState]:
    """Returns the signal f - C(x) - c, its square as the baseline's cost, and the updated state.

    f is `values`, C(x) is `baseline`, and c is `state.mean`, an average over `axes`. c uses only
    earlier batches, since including the current one would bias the gradient towards zero.
    """
    decay = validate_range(decay, (decay >= 0) & (decay < 1), "decay must lie in [0, 1)")
    axes = tuple(range(values.ndim)) if axes is None else axes
    c_shape = tuple(size for axis, size in enumerate(values.shape) if axis not in axes)
    state = stop_gradient(nvil_init() if state is None else state)
    if state.mean.shape not in ((), c_shape):
        raise UsageError(f"state has shape {state.mean.shape}, expected () or {c_shape}")

    def expand(statistic: Array) -> Array:
        return jnp.expand_dims(jnp.broadcast_to(statistic, c_shape), axes)

    def average(x: Array) -> Array:
        return x.mean(axes) if axis_name is None else jax.lax.pmean(x.mean(axes), axis_name)

    error = stop_gradient(values) - broadcast_baseline(baseline, values.shape) - expand(state.mean)
    signal = stop_gradient(error)
    # Non-finite signals are excluded from the averages and the cost, which all examples share.
    is_finite = jnp.isfinite(signal)
    finite_fraction = jnp.maximum(average(is_finite.astype(signal.dtype)), 1e-30)

    def average_finite(x: Array) -> Array:
        return average(jnp.where(is_finite, x, 0)) / finite_fraction

    weight = decay * state.weight + (1 - decay)
    rate, shift = (1 - decay) / weight, average_finite(signal)
    # The first batch has no c yet, so its variance is taken about its own mean.
    square = average_finite(jnp.square(signal - expand(jnp.where(state.weight == 0, shift, 0))))
    fields = state.mean + rate * shift, state.variance + rate * (square - state.variance), weight
    new_state = NVILState(*(jnp.broadcast_to(x, c_shape).astype(state.mean.dtype) for x in fields))
    if normalize:
        signal = signal / jnp.maximum(1, jnp.sqrt(expand(state.variance)))
    return signal, jnp.square(jnp.where(is_finite, error, 0)), new_state
