"""Test ELBO against seconds of training, for a VAE with 200 binary latents.

Each method uses Adam at a constant learning rate that is better than both half and twice itself
on the first seed. The plot is saved to docs/images/elbo-against-time.png.
"""

import functools
import math
from dataclasses import replace
from pathlib import Path

import numpy as np

import mcvae
from benchmarks.peers.numpyro_svi import NumPyro
from benchmarks.peers.plain_jax import ScannedFlax
from benchmarks.peers.pytorch import Pyro
from benchmarks.reporting import print_header, print_row
from benchmarks.timing import time_call, tune_learning_rate
from benchmarks.workloads import NONLINEAR, Mcvae, Workload, load_dataset
from experiments.report import plots
from mcvae.runs.setup import TrainingSetup

METHODS = {
    "mcvae: flip_cv": (Mcvae, "flip_cv", 2e-3),
    "plain JAX: DisARM": (ScannedFlax, "disarm", 2e-3),
    "NumPyro: TraceGraph_ELBO": (NumPyro, "reinforce", 5e-4),
    "Pyro: TraceGraph_ELBO": (Pyro, "reinforce", 5e-4),
}
TIMES = np.array([1, 2, 3, 5, 7, 10, 14, 18, 22, 26, 30])
SEEDS = (0, 1, 2)
BLOCK_SIZE = 20
PLOT_PATH = Path(__file__).parent.parent / "docs/images/elbo-against-time.png"


def create_curve_recorder(dataset):
    """Returns (name, rate, seed) -> the test ELBO at each of TIMES, excluding compilation."""
    get_setup = functools.cache(functools.partial(TrainingSetup, dataset=dataset))
    evaluator = get_setup(NONLINEAR).evaluator

    @functools.cache
    def record_curve(name, rate, seed):
        trainer_class, estimator, _ = METHODS[name]
        config = replace(NONLINEAR, estimator=estimator)
        run_config = replace(config, learning_rate=rate, seed=seed)
        workload = Workload(run_config, dataset, get_setup(config))
        trainer, elapsed, elbos = trainer_class(workload), 0.0, []
        try:
            trainer.advance(BLOCK_SIZE)
            for end in TIMES:
                while elapsed < end:
                    elapsed += time_call(functools.partial(trainer.advance, BLOCK_SIZE))
                elbos.append(float(evaluator.elbo(trainer.get_params())["elbo"].value))
        except ArithmeticError:
            return [-math.inf] * len(TIMES)
        return elbos

    return record_curve


def plot_curves(curves):
    chart, (ax,) = plots.create_panels(height=3.6, width=7.5)
    for name, elbos in curves.items():
        (line,) = ax.plot(TIMES, elbos.mean(0), label=name, linewidth=2)
        ax.fill_between(TIMES, elbos.min(0), elbos.max(0), color=line.get_color(), alpha=0.2)
    ax.set(
        xlabel="seconds of training", ylabel="test ELBO (nats; higher is better)", xlim=(0, None)
    )
    ax.set_title("A VAE with 200 binary latents on MNIST")
    chart.legend(frameon=False, loc="outside right center")
    chart.savefig(PLOT_PATH, dpi=120)


def run_benchmark(data_dir):
    record_curve = create_curve_recorder(load_dataset(data_dir))
    rates = {
        name: tune_learning_rate(lambda rate, name=name: record_curve(name, rate, 0)[-1], start)
        for name, (*_, start) in METHODS.items()
    }
    by_seed = [[record_curve(name, rate, seed) for name, rate in rates.items()] for seed in SEEDS]
    curves = dict(zip(rates, np.swapaxes(by_seed, 0, 1), strict=True))
    print_header("Method", "Learning rate", f"Test ELBO at {TIMES[-1]} s")
    for name, elbos in curves.items():
        final_elbo = mcvae.average(elbos[:, -1])
        print_row(name, f"{rates[name]:g}", mcvae.figure(final_elbo, error_digits=1))
    if data_dir:
        plot_curves(curves)
