"""Time to a relative error of 1e-3, compared with vegas and SciPy.

Each method's point count is the first power of two whose RMS error over 20 runs meets that target.
mcvae is under jit, and compilation is excluded. The peers get vectorized NumPy integrands.
"""

import functools
import itertools
import time

import jax
import jax.numpy as jnp
import numpy as np
import vegas
from scipy.integrate import qmc_quad
from scipy.stats import qmc

import mcvae
from benchmarks.genz import CASES, create_integrand
from benchmarks.reporting import print_header

TARGET_ERROR, RUN_COUNT, COVERAGE_RUN_COUNT = 1e-3, 20, 400
MAX_SECONDS = 0.5


@functools.cache
def jit_integrator(f, dimensions, count):
    def estimate(seed):
        key, bounds = jax.random.key(seed), (np.zeros(dimensions), np.ones(dimensions))
        return mcvae.integrate(key, lambda x: f(jnp, x), *bounds, count, adaptive=True)

    return jax.jit(estimate)


def integrate_with_mcvae(f, dimensions, count, seed):
    return float(jit_integrator(f, dimensions, count)(seed).value)


def integrate_with_vegas(f, dimensions, count, seed):
    """Follows the vegas tutorial: five iterations to adapt, then five for the estimate."""
    batch = vegas.lbatchintegrand(lambda x: f(np, x))
    integrator = vegas.Integrator(
        [[0, 1]] * dimensions, ran_array_generator=np.random.default_rng(seed).random
    )
    integrator(batch, nitn=5, neval=count // 10)
    return integrator(batch, nitn=5, neval=count // 10).mean


def integrate_with_scipy(f, dimensions, count, seed):
    bounds, points = (np.zeros(dimensions), np.ones(dimensions)), qmc.Sobol(dimensions, rng=seed)
    return qmc_quad(lambda x: f(np, x.T), *bounds, n_points=count // 8, qrng=points).integral


MIN_POINTS = {integrate_with_mcvae: 1024, integrate_with_vegas: 512, integrate_with_scipy: 128}


def measure_cost(method, f, exact, dimensions):
    """Returns (point count, median seconds) at TARGET_ERROR; inf seconds beyond MAX_SECONDS."""
    for count in (MIN_POINTS[method] << n for n in itertools.count()):
        integrate, squared_error, times = functools.partial(method, f, dimensions, count), 0.0, []
        integrate(RUN_COUNT)
        for seed in range(RUN_COUNT):
            start = time.perf_counter()
            squared_error += (integrate(seed) / exact - 1) ** 2
            times.append(time.perf_counter() - start)
            if squared_error > RUN_COUNT * TARGET_ERROR**2:
                break
        else:
            return count, np.median(times)
        if min(times) > MAX_SECONDS:
            return count, np.inf


def run_benchmark():
    metrics = "Gain", "Covered", "Unbounded"
    print_header("Integrand", "Points", "mcvae, ms", "vegas", "SciPy", *metrics)
    gains = []
    for family, dimensions in CASES:
        f, exact = create_integrand(family, dimensions)
        costs = [measure_cost(method, f, exact, dimensions) for method in MIN_POINTS]
        counts, seconds = zip(*costs, strict=True)
        integrate = jit_integrator(f, dimensions, counts[0])
        estimates = (integrate(RUN_COUNT + n) for n in range(COVERAGE_RUN_COUNT))
        low, high = np.array([jax.device_get(estimate).interval() for estimate in estimates]).T
        gains.append(min(seconds[1:]) / seconds[0])
        times = " | ".join(f"{1e3 * duration:.3g}" for duration in seconds)
        print(
            f"| {family}, {dimensions} | {counts[0]:,} | {times} | {gains[-1]:.1f} | "
            f"{np.mean((low <= exact) & (exact <= high)):.0%} | {np.isinf(high).mean():.0%} |",
            flush=True,
        )
    print(f"Geometric mean of the gains: {np.exp(np.log(gains).mean()):.2f}")
