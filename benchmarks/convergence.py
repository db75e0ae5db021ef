"""Seconds to the test ELBO that the best of NVIL, RLOO and DisARM in plain JAX reaches in a budget.

Each model has one core. Budgets are converted to step counts with interleaved step timings, so
drift in the machine's speed favors no method. Each run's cosine schedule ends at its last step.
"""

import functools
import math
import multiprocessing
import os
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from typing import NamedTuple

import jax
import numpy as np

from benchmarks.peers.plain_jax import ScannedFlax
from benchmarks.reporting import format_number, format_range, print_header, print_row
from benchmarks.timing import time_interleaved, tune_learning_rate
from benchmarks.workloads import CATEGORICAL, NONLINEAR, Mcvae, Workload, load_dataset
from mcvae.runs.setup import TrainingSetup

SEEDS_BY_BUDGET = {10: (0, 1, 2), 60: (0, 1, 2), 300: (0,)}
MODELS = {"200 bits, nonlinear": NONLINEAR, "20 x 10 classes": CATEGORICAL}
# Data and sizes that were not used to tune flip_cv.
FASHION_MODELS = {
    "Fashion, 64 bits, 784-400, batch 64": replace(
        NONLINEAR, hidden=(400,), latent_size=(64,), batch_size=64
    ),
    "Fashion, 32 x 4 classes, 784-300-100": replace(
        CATEGORICAL, hidden=(300, 100), latent_size=(32,), num_classes=4
    ),
}
FLIP_COUNTS = {"bernoulli": 2, "categorical": 4}
INITIAL_RATE = 4e-3
BLOCK_SIZE = 25
# In nats: a peer further behind the best in the first budget is dropped.
MAX_ELBO_GAP = 1.0


class Method(NamedTuple):
    trainer: type
    estimator: str


PEERS = [Method(ScannedFlax, name) for name in ("nvil", "rloo", "disarm")]
MCVAE_METHODS = [Method(Mcvae, "flip_cv"), Method(Mcvae, "reinmax")]


class ModelBenchmark:
    """Trains one model with each method, and evaluates all with the same evaluator."""

    def __init__(self, config, dataset):
        self.config, self.dataset = replace(config, schedule="cosine"), dataset
        self.evaluator = TrainingSetup(config, dataset=dataset).evaluator
        self.get_setup = functools.lru_cache(4)(functools.partial(TrainingSetup, dataset=dataset))
        self.get_elbo = functools.cache(self._train_and_evaluate)
        self.rates = {method: {} for method in PEERS + MCVAE_METHODS}
        trainers = {method: self._create_trainer(method, 10**6, 1e-3, 0) for method in self.rates}
        calls = {method: functools.partial(t.advance, BLOCK_SIZE) for method, t in trainers.items()}
        times = time_interleaved(calls, 25)
        self.step_seconds = {method: np.median(t) / BLOCK_SIZE for method, t in times.items()}

    def _create_trainer(self, method, steps, rate, seed):
        config = replace(self.config, estimator=method.estimator, num_samples=None, steps=steps)
        if method.estimator == "flip_cv":
            config = replace(config, estimator_options=(f"num_flips={FLIP_COUNTS[config.latent]}",))
        run_config = replace(config, learning_rate=rate, seed=seed)
        return method.trainer(Workload(run_config, self.dataset, self.get_setup(config)))

    def _train_and_evaluate(self, method, seconds, rate, seed):
        block_count = round(seconds / self.step_seconds[method] / BLOCK_SIZE)
        trainer = self._create_trainer(method, block_count * BLOCK_SIZE, rate, seed)
        try:
            for _ in range(block_count):
                trainer.advance(BLOCK_SIZE)
            elbo = float(self.evaluator.elbo(trainer.get_params())["elbo"].value)
        except ArithmeticError:
            elbo = -math.inf
        label = f"{method.estimator}, {block_count * BLOCK_SIZE} steps at {rate:g}, seed {seed}"
        print(f"{self.config.latent} {self.config.hidden}, {label}: {elbo:.2f}", file=sys.stderr)
        return elbo

    def get_rate(self, method, seconds):
        """Returns the rate tuned for `seconds`, or extrapolates it from the nearest duration."""
        tuned_rates = self.rates[method] or {min(SEEDS_BY_BUDGET): INITIAL_RATE}
        nearest = min(tuned_rates, key=lambda other: abs(math.log(other / seconds)))
        return tuned_rates[nearest] * 2 ** round(0.55 * math.log2(nearest / seconds))

    def tune_rate(self, method, seconds):
        """Finds a rate that is better than half and twice itself on seed 0; returns its ELBO."""
        elbo = functools.partial(self.get_elbo, method, seconds)
        rate = tune_learning_rate(lambda rate: elbo(rate, 0), self.get_rate(method, seconds))
        self.rates[method][seconds] = rate
        return elbo(rate, 0)

    def find_times_to_target(self, method, target, budget, seeds):
        """Halves or doubles `budget / 4` until two runs bracket `target`, and interpolates.

        The shorter run's rate is tuned. The longer run only has to exceed `target`, so its rate
        may be extrapolated.

        Returns:
            The shorter run's rate, and the time for each of `seeds`. If `target` is not reached in
            `budget / 2`, the rate for that duration and None.
        """
        short_time = budget / 4
        while self.tune_rate(method, short_time) > target:
            short_time /= 2
        rate, long_time = self.get_rate(method, short_time), 2 * short_time
        untuned_elbo = self.get_elbo(method, long_time, self.get_rate(method, long_time), 0)
        if untuned_elbo < target and self.tune_rate(method, long_time) < target:
            return self.get_rate(method, long_time), None
        short_elbos, long_elbos = (
            np.array([self.get_elbo(method, t, self.get_rate(method, t), seed) for seed in seeds])
            for t in (short_time, long_time)
        )
        return rate, short_time * 2 ** ((target - short_elbos) / (long_elbos - short_elbos))


def benchmark_model(name, config, data, budgets):
    benchmark, peers = ModelBenchmark(config, load_dataset(*data)), PEERS
    steps = (f"{method.estimator} {1e3 * t:.2f}" for method, t in benchmark.step_seconds.items())
    timing = f"{name}, ms per step: {', '.join(steps)}"
    print(timing, file=sys.stderr)
    for budget in budgets:
        seeds = SEEDS_BY_BUDGET[budget]
        elbos = {peer: benchmark.tune_rate(peer, budget) for peer in peers}
        best = max(elbos, key=elbos.get)
        peers = [peer for peer in peers if elbos[peer] > elbos[best] - MAX_ELBO_GAP]
        peers = [best] if budget > min(budgets) else peers  # Only the best runs the last budget.
        rate = benchmark.get_rate(best, budget)
        target = np.mean([benchmark.get_elbo(best, budget, rate, seed) for seed in seeds])
        cells = [f"{target:.1f}", f"{best.estimator} at {rate:g}"]
        for method in MCVAE_METHODS:
            rate, times = benchmark.find_times_to_target(method, target, budget, seeds)
            if times is None:
                elbo = benchmark.get_elbo(method, budget / 2, rate, 0)
                gain = f"below 2: {elbo:.1f} in half the budget"
            else:
                gains = budget / times
                gain = format_range(gains) if len(seeds) > 1 else format_number(gains[0])
            cells += [f"{rate:g}", gain]
        print_row(name, str(budget), *cells)
    return timing


def _initialize_worker(core_queue, cache_dir):
    os.sched_setaffinity(0, {core_queue.get()})
    jax.config.update("jax_compilation_cache_dir", cache_dir)
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)


def run_benchmark(data_dir, fashion_dir=None):
    jobs = [(name, config, [data_dir], SEEDS_BY_BUDGET) for name, config in MODELS.items()]
    if fashion_dir:
        data = fashion_dir, "fashion_mnist"
        jobs += [(name, config, data, [10]) for name, config in FASHION_MODELS.items()]
    titles = (title for method in MCVAE_METHODS for title in (f"{method.estimator}'s rate", "Gain"))
    print_header("Model", "Budget, s", "Test ELBO", "Best peer and rate", *titles)
    os.environ["TF_CPP_MIN_LOG_LEVEL"] = "3"  # Some jaxlibs log spurious errors on cache hits.
    context, cores = multiprocessing.get_context("spawn"), os.sched_getaffinity(0)
    core_queue = context.Queue()
    for core in cores:
        core_queue.put(core)
    with (
        tempfile.TemporaryDirectory() as cache_dir,
        ProcessPoolExecutor(
            len(cores), context, _initialize_worker, (core_queue, cache_dir)
        ) as pool,
    ):
        print("", *pool.map(benchmark_model, *zip(*jobs, strict=True)), sep="\n")
