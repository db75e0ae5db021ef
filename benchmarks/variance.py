"""The variance of the encoder's gradient times a train step's time, at trained checkpoints."""

import functools
from dataclasses import replace

import jax
import numpy as np

import mcvae
from benchmarks.reporting import print_header, print_row
from benchmarks.timing import time_interleaved
from benchmarks.workloads import BELIEF_NET, CATEGORICAL, NONLINEAR, Mcvae, Workload, load_dataset
from mcvae.training.variance import VarianceMeter

TRAIN_STEPS, WARMUP_STEPS, TIMED_STEPS, PAIR_COUNT = 6000, 500, 10, 40
MODELS = {"linear": BELIEF_NET, "nonlinear": NONLINEAR, "20 x 10 classes": CATEGORICAL}
# These call f for every variable and take 100 times as long, so they get fewer repeats.
SLOW_ESTIMATORS = ("local_expectation", "delta_method")
ESTIMATOR_CASES = [
    *(("flip_cv", f"num_flips={count}") for count in (2, 4, 8)),
    *((name,) for name in ("reinmax", "disarm", "rloo", "nvil", "muprop", "double_cv", "rodeo")),
    *((name,) for name in ("rebar", "relax", *SLOW_ESTIMATORS)),
]


def estimate_variance(workload, params, images, fraction):
    """Returns the gradient's variance over draws, averaged over batches.

    Controls and state are first trained on other batches. `fraction` scales down the cost.
    """
    counts = int(PAIR_COUNT * fraction), int(WARMUP_STEPS * fraction**2)
    setup, batch_size = workload.setup, workload.config.batch_size
    meter = VarianceMeter(setup.objective, images, batch_size, False, *counts)
    return meter(replace(workload.state, params=params))


def benchmark_model(config, dataset):
    """Returns each estimator's gradient variance, and its seconds per step in each round."""
    training = {"schedule": "cosine", "learning_rate": 4e-3, "steps": TRAIN_STEPS}
    trainer = Mcvae(Workload(replace(config, estimator="flip_cv", **training), dataset))
    trainer.advance(TRAIN_STEPS)
    params, images = jax.device_put((trainer.get_params(), dataset.train))
    variances, steps, counts = {}, {}, {}
    for name, *options in ESTIMATOR_CASES:
        overrides = {"estimator": name, "estimator_options": tuple(options), "num_samples": None}
        workload = Workload(replace(config, **overrides), dataset)
        label, is_slow = " ".join([f"`{name}`", *options]), name in SLOW_ESTIMATORS
        variances[label] = estimate_variance(workload, params, images, 0.2 if is_slow else 1)
        counts[label] = 1 if is_slow else TIMED_STEPS
        steps[label] = functools.partial(Mcvae(workload).advance, counts[label])
    times = time_interleaved(steps, 5)
    return {label: (variances[label], times[label] / counts[label]) for label in times}


def run_benchmark(data_dir):
    results = [benchmark_model(config, load_dataset(data_dir)) for config in MODELS.values()]
    columns = "variance", "ms", "product"
    print_header("Estimator", *(f"{name}: {column}" for name in MODELS for column in columns))
    for label in results[0]:
        cells = []
        for variance, seconds in (metrics[label] for metrics in results):
            ms = 1e3 * np.median(seconds)
            cells += [mcvae.figure(variance).replace("+/-", "±"), ms, variance.value * ms]
        print_row(label, *cells)
