"""Hit-or-miss for the area under x squared. NumPy and SciPy run in chunks; mcvae is under jit."""

import functools
import itertools
import math

import jax
import jax.numpy as jnp
import numpy as np
from scipy.stats import qmc

import mcvae
from benchmarks.reporting import format_range, print_header, print_row
from benchmarks.timing import time_interleaved
from mcvae.samplers import iid, sobol

EXACT_AREA, TARGET_ERROR, CHUNK_SIZE = 1 / 3, 1e-4, 2**16
RNG = np.random.default_rng(0)


def compute_hit_fraction(sample_points, count):
    hit_count = 0
    for start in range(0, count, CHUNK_SIZE):
        x, y = sample_points(min(CHUNK_SIZE, count - start))
        hit_count += np.count_nonzero(y <= x * x)
    return hit_count / count


def estimate_with_numpy(count):
    return compute_hit_fraction(lambda n: RNG.random((2, n), np.float32), count)


def estimate_with_scipy(count):
    engine = qmc.Sobol(2, rng=RNG)
    return compute_hit_fraction(lambda n: engine.random(n).T, count)


def create_mcvae_estimator(sampler):
    seeds = itertools.count()

    @functools.partial(jax.jit, static_argnums=1)
    def estimate(seed, count):
        return mcvae.hit_or_miss(jax.random.key(seed), jnp.square, 0, 1, 1, count, sampler).value

    return lambda count: float(estimate(next(seeds), count))


def find_point_count(estimate):
    """Returns the first power of two whose RMS error over 400 runs is within TARGET_ERROR."""
    for count in (2**power for power in itertools.count(14)):
        if np.mean([(estimate(count) - EXACT_AREA) ** 2 for _ in range(400)]) <= TARGET_ERROR**2:
            return count


def compare_times(name, estimate, mcvae_count, peer_name, peer, peer_count):
    methods = {"mcvae": (estimate, mcvae_count), peer_name: (peer, peer_count)}
    max_calls = math.ceil(2**21 / min(mcvae_count, peer_count))
    call_counts = {
        method: min(max_calls, math.ceil(2**23 / count)) for method, (_, count) in methods.items()
    }
    calls = {m: functools.partial(repeat_estimate, *methods[m], call_counts[m]) for m in methods}
    times = time_interleaved(calls)
    mcvae_ms, peer_ms = (times[method] * 1e3 / call_counts[method] for method in methods)
    print_row(name, mcvae_ms, peer_name, peer_ms, format_range(peer_ms / mcvae_ms))


def repeat_estimate(estimate, count, call_count):
    return [estimate(count) for _ in range(call_count)]


def run_benchmark(data_dir):
    print_header("Workload", "mcvae, ms", "Peer", "ms", "Gain")
    iid_estimate, sobol_estimate = create_mcvae_estimator(iid), create_mcvae_estimator(sobol)
    for count in (2**14, 2**24):
        iid_label, sobol_label = f"{count:,} independent points", f"{count:,} Sobol points"
        compare_times(iid_label, iid_estimate, count, "NumPy", estimate_with_numpy, count)
        compare_times(sobol_label, sobol_estimate, count, "SciPy", estimate_with_scipy, count)
    mcvae_count = find_point_count(sobol_estimate)
    for name, peer, count in (
        ("NumPy", estimate_with_numpy, math.ceil(EXACT_AREA * (1 - EXACT_AREA) / TARGET_ERROR**2)),
        ("SciPy", estimate_with_scipy, find_point_count(estimate_with_scipy)),
    ):
        label = f"an error of {TARGET_ERROR}: {mcvae_count:,} Sobol points against {count:,}"
        compare_times(label, sobol_estimate, mcvae_count, name, peer, count)
