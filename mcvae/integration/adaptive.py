"""Learns the importance density of `integrate(adaptive=True)`.

Uniform points come first, and locate the peaks of f. Rounds of points from the mixture then fit it.
Points are shaped (dimensions, count), and values of f are shaped (entries, count).
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.lax import stop_gradient
from jax.typing import ArrayLike

from mcvae._core.chunking import compute_chunk_layout
from mcvae._core.errors import UsageError
from mcvae._core.numerics import validate_positive_int, zero_non_finite
from mcvae.integration.peaks import Peaks, find_peaks, is_undersampled, select_highest
from mcvae.integration.proposal import BatchIntegrand, Draws, Proposal
from mcvae.integration.running_moments import Sampling
from mcvae.integration.vegas import Grid
from mcvae.samplers import sobol

_MIN_SAMPLES = 1024
_MIN_REPLICATES = 10
_MAX_PROBES = 192
_MAX_ROUNDS = 8
_MIN_ROUND_SIZE = 64

_MIN_DENSITY = 1 / 16  # The defensive fraction of the joint space.
_MIN_GRID_FRACTION = 1 / 8
_MIN_GAIN = 2  # The variance reduction below which a low-variance f is sampled uniformly.

# Thresholds on the effective sample size of the uniform points.
_PEAKED_FRACTION = 0.05  # Below this fraction of their number, f is searched for peaks.
_RESOLVED_COUNT = 30  # Above this count, a failed search does not make the interval unbounded.
# Beside a wide peak, the interval is bounded only if one half as wide would have this count.
_MIN_HALF_WIDTH_COUNT = 0.75
_MAX_REQUIRED_COUNT = 48

# Tempering: the powers to try, and the effective sample size that a fit requires.
_POWERS = np.array([1, 0.5, 0.25, 0.12, 0.06, 0.03, 0.01])
_GRID_EFFECTIVE_FRACTION = 0.1
_PEAK_EFFECTIVE_FRACTION = 0.15
_PEAK_EFFECTIVE_COUNT = 4
_CONVERGED_POWER = 0.25


class Schedule(NamedTuple):
    """The numbers of evaluations of f in each stage of learning."""

    uniform_count: int
    probe_count: int
    round_count: int
    round_size: int

    @property
    def num_samples(self) -> int:
        return self.uniform_count + self.probe_count + self.round_count * self.round_size


def split_budget(sampling: Sampling, max_stored_points: int) -> tuple[Schedule, Sampling]:
    """Splits the points between learning and the estimate.

    A quarter locate the peaks and an eighth fit the mixture. Learning keeps the values of the first
    group in memory, so it uses fewer if they would exceed `max_stored_points`.
    """
    total = validate_positive_int("num_samples", sampling.num_samples)
    if total < _MIN_SAMPLES:
        raise UsageError(f"adaptive=True needs num_samples >= {_MIN_SAMPLES}, got {total}")
    search_count = min(total // 4, max(max_stored_points, _MIN_SAMPLES // 4))
    probe_count = min(search_count // 24 * 3, _MAX_PROBES)
    round_size = _round_down_to_power_of_two(max(search_count // 2 // _MAX_ROUNDS, _MIN_ROUND_SIZE))
    round_count = min(search_count // 2 // round_size, _MAX_ROUNDS)
    schedule = Schedule(search_count - probe_count, probe_count, round_count, round_size)

    remaining_count, replicate_count = total - schedule.num_samples, sampling.num_replicates
    if sampling.sampler.independent:
        return schedule, sampling._replace(num_samples=remaining_count, num_replicates=1)
    if replicate_count == 1:
        replicate_size = _round_down_to_power_of_two(remaining_count // _MIN_REPLICATES)
        replicate_count = remaining_count // replicate_size
    else:
        replicate_size = remaining_count // validate_positive_int("num_replicates", replicate_count)
    return schedule, sampling._replace(
        num_samples=replicate_count * replicate_size, num_replicates=replicate_count
    )


def learn_proposal(
    key: Array, f: BatchIntegrand, dimensions: int, dtype: Any, schedule: Schedule, chunk_size: int
) -> tuple[Proposal, Array]:
    """Learns a mixture that resembles |f|, with no gradient.

    Returns:
        The mixture, and whether it may omit a peak. If so, the standard error is unreliable.
    """
    evaluate = functools.partial(_evaluate_in_chunks, f, chunk_size)
    uniform_count, probe_count, round_count, round_size = schedule
    # Each run of 2 ** n Sobol points is as uniform as the first, so one set serves all stages.
    uniform = sobol(key, round_count * round_size + uniform_count, (dimensions + 1,), dtype=dtype).T
    rounds = uniform[:, :-uniform_count].reshape(-1, round_count, round_size).swapaxes(0, 1)
    points = uniform[:-1, -uniform_count:]
    values = evaluate(points)
    log_magnitudes = _compute_log_magnitudes(values, values)
    effective_count = _compute_effective_count(jnp.exp(log_magnitudes))
    grid = Grid.create_uniform(dimensions, dtype)
    grid = _fit_grid(grid, grid.transform_points(points)[1], log_magnitudes)
    zero, integrals = jnp.zeros((), dtype), jnp.zeros(len(values), dtype)
    initial = Proposal(grid, Peaks.create_empty(dimensions, dtype), zero + 1, zero, integrals)

    def learn_without_peaks() -> tuple[Proposal, Array]:
        run_round = functools.partial(_run_grid_round, evaluate)
        proposal, variances = jax.lax.scan(run_round, initial, rounds)
        # A grid makes f less smooth, which for Sobol points outweighs a small variance reduction.
        has_low_variance = effective_count > uniform_count / 2
        has_low_gain = _compute_relative_variance(values) < _MIN_GAIN * variances[-1]
        return proposal.mix_uniform(has_low_variance & has_low_gain), jnp.array(False)

    def evaluate_log_magnitudes(points: Array) -> Array:
        return _compute_log_magnitudes(evaluate(points), values)

    def learn_with_peaks() -> tuple[Proposal, Array]:
        pool = select_highest(points, log_magnitudes)
        peaks, overflow = find_peaks(evaluate_log_magnitudes, *pool, uniform_count, probe_count)
        proposal = initial._replace(peaks=peaks, grid_fraction=zero + _MIN_GRID_FRACTION)
        run_round = functools.partial(_run_mixture_round, evaluate)
        proposal, converged = jax.lax.scan(run_round, proposal, rounds)
        has_failed = overflow | ~converged[-1] | is_undersampled(proposal.peaks, *pool)
        # The tails of a wide peak mask those of a narrow one, so only a point on it detects it.
        min_count = min(_MIN_HALF_WIDTH_COUNT * 2**dimensions, _MAX_REQUIRED_COUNT)
        may_mask_peak = proposal.peaks.has_wide_peak() & (effective_count < min_count)
        return proposal, may_mask_peak | (has_failed & (effective_count < _RESOLVED_COUNT))

    is_peaked = effective_count < _PEAKED_FRACTION * uniform_count
    proposal, is_unreliable = jax.lax.cond(is_peaked, learn_with_peaks, learn_without_peaks)
    return proposal.bound_density(_MIN_DENSITY), is_unreliable


def _evaluate_in_chunks(f: BatchIntegrand, chunk_size: int, points: Array) -> Array:
    """Returns the values of f in chunks of `chunk_size`, with 0 for any that are not finite."""
    dimensions, count = points.shape
    chunk_count, size = compute_chunk_layout(count, chunk_size)
    rows = jnp.pad(points.T, ((0, chunk_count * size - count), (0, 0)), mode="edge")
    values = stop_gradient(jax.lax.map(f, rows.reshape(chunk_count, size, dimensions)))
    return zero_non_finite(values.reshape(chunk_count * size, -1)[:count].astype(points.dtype)).T


def _run_grid_round(
    evaluate: Callable[[Array], Array], proposal: Proposal, uniform: Array
) -> tuple[Proposal, Array]:
    """Refits `proposal`, which has no peaks. Also returns its relative variance before the fit."""
    draws = proposal.sample_grid(uniform)
    ratios = zero_non_finite(evaluate(draws.points) / draws.densities[None])
    grid = _fit_grid(proposal.grid, draws.bins, _compute_log_magnitudes(ratios, ratios))
    proposal = proposal._replace(grid=grid, integrals=zero_non_finite(ratios.mean(1)))
    return proposal, _compute_relative_variance(ratios)


def _run_mixture_round(
    evaluate: Callable[[Array], Array], proposal: Proposal, uniform: Array
) -> tuple[Proposal, Array]:
    """Refits `proposal`, which has peaks. Also returns whether all of them have converged."""
    draws = proposal.sample_mixture(uniform)
    ratios = zero_non_finite(evaluate(draws.points) / draws.densities[None])
    log_weights = _compute_log_magnitudes(ratios, ratios)
    peaks, converged = _fit_peaks(proposal.peaks, draws.points, log_weights)
    return proposal._replace(
        grid=_fit_grid(proposal.grid, draws.bins, log_weights),
        peaks=peaks,
        grid_fraction=_fit_grid_fraction(proposal, draws, log_weights),
        integrals=zero_non_finite(ratios.mean(1)),
    ), converged


def _fit_grid(grid: Grid, bins: Array, log_weights: Array) -> Grid:
    weights, count, _ = _temper_weights(log_weights, _GRID_EFFECTIVE_FRACTION * len(log_weights))
    return grid.fit_points(bins, weights, count)


def _fit_grid_fraction(proposal: Proposal, draws: Draws, log_weights: Array) -> Array:
    """Returns the grid's fraction after one step of expectation maximization."""
    weights, *_ = _temper_weights(log_weights, _GRID_EFFECTIVE_FRACTION * len(log_weights))
    grid_densities = proposal.grid_fraction * proposal.grid.compute_density(draws.bins)
    fraction = zero_non_finite((weights * grid_densities / draws.densities).sum())
    return jnp.clip(fraction, _MIN_GRID_FRACTION, 1 - _MIN_GRID_FRACTION)


def _fit_peaks(peaks: Peaks, points: Array, log_weights: Array) -> tuple[Peaks, Array]:
    """Returns the refitted peaks, and whether all could be fitted with little tempering.

    Each is fitted to its nearest points alone, so a higher peak cannot attract its component.
    """
    masks = peaks.assign_points(points)
    min_counts = jnp.maximum(_PEAK_EFFECTIVE_FRACTION * masks.sum(1), _PEAK_EFFECTIVE_COUNT)
    weights, counts, powers = jax.vmap(_temper_weights)(
        jnp.where(masks, log_weights[None], -jnp.inf), min_counts
    )
    peaks = peaks.fit_points(points, weights, counts).merge_duplicates()
    return peaks, (~peaks.active_mask | (powers >= _CONVERGED_POWER)).all()


def _temper_weights(log_weights: Array, min_count: ArrayLike) -> tuple[Array, Array, Array]:
    """Raises the weights to the highest power that gives an effective sample size of `min_count`.

    Otherwise a fit would collapse onto the one point that is nearest to a narrow peak.

    Returns:
        The normalized weights, their effective sample size, and the power.
    """
    powers = jnp.asarray(_POWERS, log_weights.dtype)
    weights = jnp.exp(powers[:, None] * (log_weights - zero_non_finite(log_weights.max()))[None])
    counts = _compute_effective_count(weights)
    index = (counts >= min_count).at[-1].set(True).argmax()
    return weights[index] / jnp.maximum(weights[index].sum(), 1), counts[index], powers[index]


def _compute_effective_count(weights: Array) -> Array:
    """Returns the effective sample size of each row of weights, whose maximum is 1 or 0."""
    return weights.sum(-1) ** 2 / jnp.maximum(jnp.square(weights).sum(-1), 1)


def _compute_log_magnitudes(values: Array, reference: Array) -> Array:
    """Returns the maximum over entries of log |values|, relative to the highest in `reference`."""
    log_scales = zero_non_finite(jnp.log(jnp.abs(reference).max(1, keepdims=True)))
    return (jnp.log(jnp.abs(values)) - log_scales).max(0)


def _compute_relative_variance(values: Array) -> Array:
    """Returns the variance over the squared mean magnitude. Each entry is rescaled first."""
    values /= jnp.maximum(jnp.abs(values).max(1, keepdims=True), jnp.finfo(values.dtype).tiny)
    return values.var(1).sum() / jnp.square(jnp.abs(values).mean(1)).sum()


def _round_down_to_power_of_two(count: int) -> int:
    return 1 << (count.bit_length() - 1)
