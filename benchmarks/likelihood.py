"""Time to the test NLL that NumPyro estimates from 5,000 particles per image."""

import functools
from dataclasses import replace

import jax

import mcvae
from benchmarks.reporting import format_range, print_header, print_row
from benchmarks.timing import measure_in_subprocess, time_interleaved
from benchmarks.workloads import BURDA, VAE, Mcvae, Workload, load_dataset
from mcvae.training import Evaluator

PEER_PARTICLES, IMAGE_COUNT, TRAIN_STEPS = 5000, 100, 5000
PARTICLE_COUNTS = (25, 50, 100, 200, 400, 800, 1600)
MODELS = {"784-200-200-50, tanh": BURDA, "784-400-20, ReLU": VAE}


def run_importance_sampling(data_dir):
    """Loads all test images, as a real run does, and evaluates the first IMAGE_COUNT."""
    workload = Workload(BURDA, load_dataset(data_dir))
    evaluator = Evaluator(workload.setup.model, workload.setup.evaluator.examples[:IMAGE_COUNT])
    evaluator.importance_sampling(workload.state.params, PEER_PARTICLES, proposal="laplace")


def benchmark_model(name, config, dataset):
    # Imported here, so that the process whose memory is measured does not load NumPyro.
    from benchmarks.peers.numpyro_svi import create_nll_function

    config = replace(config, schedule="cosine", learning_rate=3e-3, steps=TRAIN_STEPS)
    workload = Workload(config, dataset)
    trainer = Mcvae(workload)
    trainer.advance(TRAIN_STEPS)
    params = jax.device_put(trainer.get_params())
    images = workload.setup.evaluator.examples[:IMAGE_COUNT]
    networks = {part: params[part]["mlp"] for part in ("encoder", "decoder")}
    compute_peer_nll = functools.partial(
        create_nll_function(workload, PEER_PARTICLES), networks, images.reshape(IMAGE_COUNT, -1)
    )
    evaluator, target = Evaluator(workload.setup.model, images), compute_peer_nll()

    def compute_mcvae_nll(count, proposal):
        return -evaluator.importance_sampling(params, count, proposal=proposal).log_likelihood

    # Find the minimum particle count whose NLL bound is below NumPyro's by one standard error.
    for count in PARTICLE_COUNTS:
        if (gap := mcvae.average(compute_mcvae_nll(count, "laplace") - target)).value < -gap.stderr:
            break
    methods = {
        "NumPyro": compute_peer_nll,
        "encoder": functools.partial(compute_mcvae_nll, PEER_PARTICLES, "encoder"),
        "laplace": functools.partial(compute_mcvae_nll, count, "laplace"),
    }
    times = time_interleaved(methods, round_count=3)
    cells = [f"{target.mean():.2f}", 1e3 * times["NumPyro"] / IMAGE_COUNT]
    gains = {method: format_range(times["NumPyro"] / seconds) for method, seconds in times.items()}
    cells += [gains["encoder"], str(count), mcvae.figure(gap)]
    print_row(name, *cells, 1e3 * times["laplace"] / IMAGE_COUNT, gains["laplace"])


def run_benchmark(data_dir, fashion_dir=None):
    laplace_titles = "Laplace particles", "NLL minus NumPyro's", "ms", "Gain"
    print_header("Model", "NumPyro's NLL", "ms per image", "Gain, encoder", *laplace_titles)
    for name, config in MODELS.items():
        benchmark_model(name, config, load_dataset(data_dir))
    if fashion_dir:
        config = replace(VAE, hidden=(300, 100), latent_size=(32,))
        dataset = load_dataset(fashion_dir, "fashion_mnist")
        benchmark_model("Fashion, 784-300-100-32, ReLU", config, dataset)
    usage = measure_in_subprocess(run_importance_sampling, data_dir)
    print(f"\nPeak memory of mcvae's process: {usage.megabytes:.0f} MB.")
