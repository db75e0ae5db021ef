"""Milliseconds per train step, in float32 and with mcvae in bfloat16."""

import functools
from dataclasses import replace

import numpy as np

from benchmarks.peers.numpyro_svi import NumPyro
from benchmarks.peers.plain_jax import Flax
from benchmarks.peers.pytorch import Pyro, PyTorch
from benchmarks.reporting import format_range, print_header, print_row
from benchmarks.timing import time_interleaved
from benchmarks.workloads import BELIEF_NET, BURDA, VAE, Mcvae, Workload, load_dataset

STEPS = 25
PEERS = (NumPyro, Flax, PyTorch, Pyro)
MAIN_CONFIGS = {
    "784-400-20, batch 128, K=1": VAE,
    "the same, K=5, squared error": replace(VAE, likelihood="mse", num_samples=5),
    "IWAE 784-200-200-50, batch 20, K=50": replace(
        BURDA, batch_size=20, estimator="iwae", num_particles=50
    ),
    "belief net 200, batch 100, REINFORCE": replace(BELIEF_NET, estimator="reinforce"),
}
OTHER_SIZES = {
    "784-64-8, batch 16, K=1": replace(VAE, hidden=(64,), latent_size=(8,), batch_size=16),
    "784-512-512-64, batch 256, K=4": replace(
        VAE, hidden=(512, 512), latent_size=(64,), batch_size=256, num_samples=4
    ),
}


def measure_gains(name, config, dataset):
    """Prints a row, and returns the fastest peer's time over mcvae's, by precision and round."""
    workload = Workload(config, dataset)
    trainers = {
        "mcvae": Mcvae(workload),
        "bfloat16": Mcvae(Workload(replace(config, precision="bfloat16"), dataset)),
        **{peer.__name__: peer(workload) for peer in PEERS},
    }
    calls = {name: functools.partial(trainer.advance, STEPS) for name, trainer in trainers.items()}
    times = time_interleaved(calls)
    peer_times = min((times[peer.__name__] for peer in PEERS), key=np.median)
    gains = peer_times / times["mcvae"], peer_times / times["bfloat16"]
    milliseconds = (seconds * 1e3 / STEPS for seconds in times.values())
    print_row(name, *milliseconds, *map(format_range, gains))
    return gains


def run_benchmark(data_dir):
    peers = [peer.__name__ for peer in PEERS]
    print_header("Workload", "mcvae", "in bfloat16", *peers, "Gain", "Gain in bfloat16")
    dataset = load_dataset(data_dir)
    gains = [measure_gains(name, config, dataset) for name, config in MAIN_CONFIGS.items()]
    means = np.exp(np.log(gains).mean(0))
    print_row("geometric mean of these four", *[""] * (2 + len(PEERS)), *map(format_range, means))
    for name, config in OTHER_SIZES.items():
        measure_gains(name, config, dataset)
