"""Samples until a tolerance holds, without losing the interval's coverage."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from mcvae._core.errors import UsageError
from mcvae._core.estimate import Estimate, compute_critical_value
from mcvae._core.numerics import as_real_array, as_threefry_key, validate_positive_int

# Kurtosis divided by the number of draws is roughly the fraction of the variance that comes from
# the largest few draws. It falls towards 0 only if the variance is finite.
_DRAWS_PER_KURTOSIS = 100
_SAFETY_FACTOR = 1.2

_DrawFunction = Callable[[Array], ArrayLike | Estimate]


class Until(NamedTuple):
    """The result of `estimate_until`.

    Attributes:
        estimate: The last stage's estimate.
        converged: Whether it satisfies the tolerance.
        num_samples: The number of draws, over all stages.
    """

    estimate: Estimate
    converged: bool
    num_samples: int


def estimate_until(
    key: Array,
    draw: Callable[[Array], ArrayLike | Estimate],
    atol: float = 0.0,
    rtol: float = 0.0,
    level: float = 0.95,
    max_samples: int = 2**22,
    *,
    min_samples: int = 1024,
) -> Until:
    """Averages draw(key) until the interval's half-width is below `atol + rtol |value|`.

    Each stage only plans the size of the next, with a margin, and the answer comes from the
    fresh draws of the last. Stopping as soon as a running interval looks narrow would favor
    runs that have not yet sampled their rare values. A component whose draws are all equal, or
    whose variance comes from a few of them, has not converged.

    Args:
        key: The PRNG key.
        draw: One independent, unbiased value: an array or an `Estimate`. It is vmapped over
            keys; jit it for speed.
        atol: The absolute tolerance.
        rtol: The tolerance as a fraction of the value.
        level: The interval's level.
        max_samples: The maximum number of draws, over all stages.
        min_samples: The first stage's size. Increase it if events rarer than 1 in 200 matter.

    Returns:
        The last stage's estimate, whether it satisfies the tolerance, and the number of draws.

    >>> out = estimate_until(jax.random.key(0), jax.random.uniform, atol=0.005)
    >>> out.converged, round(float(out.estimate.value), 1)
    (True, 0.5)
    """
    if min(atol, rtol) < 0 or not atol + rtol > 0:
        raise UsageError(f"atol and rtol must be >= 0 and not both 0, got {atol=} and {rtol=}")
    if validate_positive_int("max_samples", max_samples) < 4:
        raise UsageError(f"max_samples must be at least 4, got {max_samples}")
    count = max(2, min(validate_positive_int("min_samples", min_samples), max_samples // 2))
    key, is_planned, chunk_size, pooled = as_threefry_key(key), False, count, None
    while True:
        used_count = pooled.sample_count if pooled else 0
        stage = _run_stage(jax.random.fold_in(key, used_count), draw, count, chunk_size, pooled)
        pooled = stage.merge(pooled)
        estimate = stage.compute_estimate()
        low, high = estimate.interval(level)
        half_width = np.maximum(high - estimate.value, estimate.value - low)
        tolerance = atol + rtol * np.abs(estimate.value)
        # An outlier in a previous stage still counts, even if this stage drew none.
        kurtosis = np.maximum(stage.compute_kurtosis(), pooled.compute_kurtosis())
        min_count = _DRAWS_PER_KURTOSIS * float(np.max(kurtosis))
        converged = bool(np.all(half_width < tolerance)) and count >= min_count
        remaining_count = max_samples - pooled.sample_count
        is_finite = np.isfinite(np.asarray(estimate.value)).all()
        if (converged and is_planned) or remaining_count < 2 or not is_finite:
            return Until(estimate, converged, pooled.sample_count)

        # The plan allows for the stage's error in the deviation and in the mean.
        min_tolerance = atol + rtol * np.maximum(np.abs(estimate.value) - half_width, 0)
        is_planned = 4 * count >= min_count and bool(np.all(min_tolerance > tolerance / 2))
        next_count = 4.0 * count
        if is_planned:
            deviation = np.sqrt(stage.compute_moments()[1]) * (1 + np.sqrt(kurtosis / count))
            next_count = float(
                np.max((compute_critical_value(level) * deviation / min_tolerance) ** 2)
            )
            next_count = max(_SAFETY_FACTOR * next_count, 2 * min_count, min_samples)
        count = math.ceil(next_count) if 2 * next_count <= remaining_count else remaining_count


class _PowerSums(NamedTuple):
    """The sums of the first four powers of (draw - offset), and the draws' machine epsilon."""

    sample_count: int
    offset: np.ndarray
    powers: np.ndarray
    epsilon: float

    def merge(self, other: "_PowerSums | None") -> "_PowerSums":
        if other is None:
            return self
        sample_count = self.sample_count + other.sample_count
        return self._replace(sample_count=sample_count, powers=self.powers + other.powers)

    def compute_moments(self) -> tuple[Any, ...]:
        """Returns the mean, and the second to fourth central moments."""
        m1, m2, m3, m4 = self.powers / self.sample_count
        third, fourth = m3 - 3 * m1 * m2 + 2 * m1**3, m4 - 4 * m1 * m3 + 6 * m1**2 * m2 - 3 * m1**4
        return self.offset + m1, np.maximum(m2 - m1**2, 0), third, fourth

    def compute_kurtosis(self) -> np.ndarray:
        """Returns the kurtosis, or infinity if all draws were equal and so show no rarer values."""
        _, variance, _, fourth = self.compute_moments()
        return np.where(variance > 0, fourth / np.where(variance > 0, variance, 1) ** 2, np.inf)

    def compute_estimate(self) -> Estimate:
        (mean, variance, third, _), count = self.compute_moments(), self.sample_count
        fields: dict[str, Any] = {
            "stderr": np.sqrt(variance / (count - 1)),
            "skew": third / np.where(variance > 0, variance, 1) ** 1.5 / math.sqrt(count),
            "margin": np.where(variance > 0, self.epsilon * np.abs(mean), np.inf),
        }
        return Estimate(mean, **fields, num_evals=count, dof=count - 1)


def _sample_chunk(key: Array, start: ArrayLike, draw: _DrawFunction, chunk_size: int) -> Any:
    return jax.vmap(draw)(jax.random.split(jax.random.fold_in(key, start), chunk_size))


# A `draw` that is already jitted uses this, since an eager vmap takes longer than a cheap chunk.
_sample_compiled_chunk = jax.jit(_sample_chunk, static_argnums=(2, 3))


def _run_stage(
    key: Array, draw: _DrawFunction, count: int, chunk_size: int, previous_sums: _PowerSums | None
) -> _PowerSums:
    sample_chunk = _sample_compiled_chunk if isinstance(draw, jax.stages.Wrapped) else _sample_chunk
    sums = None
    while (sample_count := sums.sample_count if sums else 0) < count:
        out = sample_chunk(key, np.uint32(sample_count), draw, chunk_size)
        samples = out.value if isinstance(out, Estimate) else out
        values = np.asarray(as_real_array(samples))[: count - sample_count]
        epsilon, values = float(np.finfo(values.dtype).eps), values.astype(np.float64)
        offset = reference.offset if (reference := sums or previous_sums) else np.median(values, 0)
        shifted, square = values - offset, np.square(values - offset)
        powers = np.stack([x.sum(0) for x in (shifted, square, square * shifted, square**2)])
        sums = _PowerSums(len(values), offset, powers, epsilon).merge(sums)
    assert sums is not None
    return sums
