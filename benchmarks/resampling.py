"""IWAE with 50 particles, differentiating all or 4 resampled ones: step time and final NLL."""

import functools
from dataclasses import replace

import numpy as np

import mcvae
from benchmarks.peers.numpyro_svi import NumPyro
from benchmarks.reporting import format_range, print_header, print_row
from benchmarks.timing import time_interleaved
from benchmarks.workloads import BURDA, Mcvae, Workload, load_dataset
from mcvae.training import Evaluator

TIMED_STEPS, TRAIN_STEPS, SEEDS = 25, 10_000, (0, 1)
IMAGE_COUNT, PARTICLE_COUNT = 2000, 200
FULL_CONFIG = replace(
    BURDA, batch_size=20, estimator="iwae", num_particles=50, schedule="cosine", steps=TRAIN_STEPS
)
RESAMPLED_CONFIG = replace(FULL_CONFIG, estimator_options=("num_resampled=4",))
CONFIGS = {
    "all 50": FULL_CONFIG,
    "4": RESAMPLED_CONFIG,
    "4, in bfloat16": replace(RESAMPLED_CONFIG, precision="bfloat16"),
}


def compare_step_times(dataset):
    trainers = {name: Mcvae(Workload(config, dataset)) for name, config in CONFIGS.items()}
    trainers["NumPyro"] = NumPyro(Workload(FULL_CONFIG, dataset))
    calls = {name: functools.partial(t.advance, TIMED_STEPS) for name, t in trainers.items()}
    times = time_interleaved(calls, 15)
    print_header("Particles differentiated", "ms per step", "NumPyro", "Gain")
    for name in CONFIGS:
        steps = (1e3 * times[method] / TIMED_STEPS for method in (name, "NumPyro"))
        print_row(name, *steps, format_range(times["NumPyro"] / times[name]))


def compare_final_nlls(dataset):
    evaluator = Evaluator(Workload(FULL_CONFIG, dataset).setup.model, dataset.test[:IMAGE_COUNT])

    def train_and_evaluate(config, seed):
        trainer = Mcvae(Workload(replace(config, seed=seed), dataset))
        trainer.advance(TRAIN_STEPS)
        params = trainer.get_params()
        return evaluator.importance_sampling(params, PARTICLE_COUNT, proposal="laplace").nll.value

    print_header("Particles differentiated", "Test NLL bound by seed", "Minus the full gradient's")
    nlls = {}
    for name, config in CONFIGS.items():
        nlls[name] = np.array([train_and_evaluate(config, seed) for seed in SEEDS])
        gap = mcvae.figure(mcvae.average(nlls[name] - nlls["all 50"]))
        by_seed = ", ".join(f"{nll:.2f}" for nll in nlls[name])
        print_row(name, by_seed, "" if config is FULL_CONFIG else gap)


def run_benchmark(data_dir):
    compare_step_times(load_dataset(data_dir))
    compare_final_nlls(load_dataset(data_dir))
