"""Coverage of 95% intervals on random mixtures of two to four peaks on the unit cube.

Run it as `python -m benchmarks.peak_mixtures`. A case is a profile, a range of widths, a dimension
and a number of points. Each trial integrates a new mixture, whose exact integral is 1. The
baseline is `adaptive=False`.
"""

import argparse
import functools
import itertools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from scipy import special

import mcvae
from benchmarks.reporting import print_header, print_row

PROFILES = ("gaussian", "cauchy", "compact")
LAYOUTS = ("random", "diagonal")
WIDTH_RANGES = ((0.02, 0.02), (0.05, 0.05), (0.1, 0.1), (0.02, 0.1))
MAX_PEAKS = 4
SUPPORT_RADIUS = 3  # Of a compact peak, in widths.


class Mixture(NamedTuple):
    """`profile` indexes PROFILES. The other fields have a row per peak; unused heights are 0."""

    profile: np.ndarray
    centers: np.ndarray
    widths: np.ndarray
    heights: np.ndarray


def evaluate_mixture(mixture, x):
    """Returns the mixture's value at one point."""
    profiles = (
        lambda squares: jnp.exp(-sum(squares) / 2),
        lambda squares: jax.lax.rsqrt(1 + sum(squares)) ** (len(x) + 1),
        lambda squares: functools.reduce(
            jnp.multiply,
            (jnp.maximum(1 - square / SUPPORT_RADIUS**2, 0) ** 2 for square in squares),
        ),
    )
    squares = [jnp.square((x[i] - mixture.centers[:, i]) / mixture.widths) for i in range(len(x))]
    return (mixture.heights * jax.lax.switch(mixture.profile, profiles, squares)).sum()


def integrate_peak(profile, center, width):
    """Returns the integral over the unit cube of a peak of height 1."""
    limits, dimensions = np.stack([-center, 1 - center]) / width, len(center)
    if profile == "compact":
        t = np.clip(limits / SUPPORT_RADIUS, -1, 1)
        return np.prod(np.diff(t - 2 * t**3 / 3 + t**5 / 5, axis=0) * SUPPORT_RADIUS * width)
    if profile == "gaussian":
        return np.prod(np.diff(special.ndtr(limits), axis=0) * np.sqrt(2 * np.pi) * width)
    # A multivariate Cauchy variable is a normal one divided by an independent half-normal one.
    divisors = (np.arange(2000) + 0.5) / 250
    probabilities = np.diff(special.ndtr(limits[..., None] * divisors), axis=0)[0].prod(0)
    mass = (probabilities * np.sqrt(2 / np.pi) * np.exp(-(divisors**2) / 2)).sum() / 250
    exponent = (dimensions + 1) / 2
    return mass * width**dimensions * np.pi**exponent / special.gamma(exponent)


def sample_mixture(rng, dimensions, profile, width_range, layout):
    """Returns a mixture whose integral is 1. Its peaks' masses differ by a factor of up to 4."""
    peak_count = rng.integers(2, MAX_PEAKS + 1)
    centers = rng.uniform(0.1, 0.9, (MAX_PEAKS, dimensions))
    if layout == "diagonal":
        positions = np.resize(np.linspace(0.2, 0.8, peak_count), MAX_PEAKS)
        centers[:] = (positions + rng.uniform(-0.05, 0.05, MAX_PEAKS))[:, None]
    widths = np.exp(rng.uniform(*np.log(width_range), MAX_PEAKS))
    masses = rng.uniform(1, 4, MAX_PEAKS) * (np.arange(MAX_PEAKS) < peak_count)
    volumes = [integrate_peak(profile, *peak) for peak in zip(centers, widths, strict=True)]
    return Mixture(PROFILES.index(profile), centers, widths, masses / masses.sum() / volumes)


@functools.partial(jax.jit, static_argnums=(2, 3))
def integrate_mixture(seed, mixture, num_samples, adaptive):
    """Returns the estimate and the limits of its 95% interval."""
    dimensions = mixture.centers.shape[1]
    f = functools.partial(evaluate_mixture, mixture)
    a, b = np.zeros(dimensions), np.ones(dimensions)
    estimate = mcvae.integrate(jax.random.key(seed), f, a, b, num_samples, adaptive=adaptive)
    return jnp.stack([estimate.value, *estimate.interval()])


def run_trials(seed, trial_count, profile, width_range, dimensions, num_samples, adaptive):
    """Integrates `trial_count` mixtures, whose layouts alternate.

    Returns:
        Three rows with a column per trial: the error, whether the interval covers the exact
        integral, and whether it is unbounded.
    """
    rng, trials = np.random.default_rng(seed), []
    for layout in itertools.islice(itertools.cycle(LAYOUTS), trial_count):
        mixture = sample_mixture(rng, dimensions, profile, width_range, layout)
        trials.append(integrate_mixture(rng.integers(2**31), mixture, num_samples, adaptive))
    values, low, high = np.array(jax.device_get(trials), np.float64).T
    return np.stack([values - 1, (low <= 1) & (high >= 1), np.isinf(high)])


def format_metrics(cases):
    """Returns the table's cells for a list of results of `run_trials`."""
    errors, covered, unbounded = np.hstack(cases)
    rms_error, median_error = np.sqrt(np.square(errors).mean()), np.median(np.abs(errors))
    fractions = f"{covered.mean():.0%}", f"{unbounded.mean():.0%}"
    return *fractions, f"{rms_error:.2g}", f"{median_error:.2g}"


def main():
    parser = argparse.ArgumentParser("python -m benchmarks.peak_mixtures", description=__doc__)
    parser.add_argument("--seed", type=int, default=7)
    parser.add_argument("--trials", type=int, default=50, help="per case")
    parser.add_argument("--dimensions", type=int, nargs="+", default=[2, 3, 4, 5, 6])
    parser.add_argument("--points", type=int, nargs="+", default=[4096, 16384, 65536, 262144])
    arguments = parser.parse_args()
    sizes = list(itertools.product(arguments.dimensions, arguments.points))

    metrics = "Covered", "Unbounded", "RMS error", "Median error"
    baseline_titles = (f"{name}, baseline" for name in metrics)
    print_header("Peaks", "Width", *metrics, *baseline_titles, "Under 90%")
    all_adaptive, all_baseline = [], []
    for index, shape in enumerate(itertools.product(PROFILES, WIDTH_RANGES)):
        adaptive, baseline = (
            [
                run_trials(
                    [arguments.seed, index, *size], arguments.trials, *shape, *size, is_adaptive
                )
                for size in sizes
            ]
            for is_adaptive in (True, False)
        )
        failures = [
            f"{dimensions}-D at {count}: {case[1].mean():.0%} ({baseline_case[1].mean():.0%})"
            for (dimensions, count), case, baseline_case in zip(
                sizes, adaptive, baseline, strict=True
            )
            if case[1].mean() < 0.9
        ]
        widths = " to ".join(map(str, sorted(set(shape[1]))))
        cells = *format_metrics(adaptive), *format_metrics(baseline)
        print_row(shape[0], widths, *cells, "; ".join(failures))
        all_adaptive += adaptive
        all_baseline += baseline
    print_row("all", "", *format_metrics(all_adaptive), *format_metrics(all_baseline), "")


if __name__ == "__main__":
    main()
