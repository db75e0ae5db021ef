"""The factor by which time and memory grow when one size is multiplied by ten."""

import functools
import tempfile
from dataclasses import replace
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np

import mcvae
from benchmarks.reporting import print_header, print_row
from benchmarks.timing import measure_launch, time_interleaved
from benchmarks.workloads import VAE, load_dataset

SIZES = {"draw_count": 4, "batch_size": 32, "latent_count": 10}
EXPERIMENTS = (
    ("hit_or_miss", "num_samples", 10**6),
    ("vae", "num_samples", 2),
    ("vae", "batch_size", 32),
    ("vae", "latent_size", 20),
    ("nvil", "num_samples", 1),
    ("nvil", "batch_size", 32),
    ("nvil", "latent_size", 50),
    ("compare", "num_repeats", 20),
    ("compare", "batch_size", 8),
    ("sample_size", "num_images", 4),
    ("batch_size", "num_repeats", 10),
    ("analytic", "num_latents", 4),
    ("evaluate", "eval_particles", 100),
)


def compile_gradient(name, statistics, draw_count, batch_size, latent_count):
    """Returns a compiled gradient of a 784-32 model's objective, and its temporary bytes."""
    declaration = mcvae.ESTIMATORS[name].declaration
    latent = "bernoulli" if "bernoulli" in declaration.latents else "gaussian"
    if name == "exact":  # Its cost is linear in the outcome count, which is 1,024 for 10 bits.
        sizes = {"latent": "categorical", "latent_size": (1,), "num_classes": latent_count}
    else:
        sizes = {"latent": latent, "latent_size": (latent_count,)}
    sizes[declaration.count_name] = draw_count
    config = replace(VAE, estimator=name, hidden=(32,), **sizes)
    objective, key = config.objective(statistics), jax.random.key(0)
    variables = jax.tree.map(
        lambda x: np.full(x.shape, 0.01, x.dtype), jax.eval_shape(objective.init, key)
    )

    def loss(trainable, x):
        estimate = objective(variables._replace(**trainable), key, x)
        return estimate.control_loss - estimate.value.mean()

    trainable = {"params": variables.params, "controls": variables.controls}
    inputs = jax.device_put((trainable, jnp.zeros((batch_size, *statistics.mean.shape))))
    compiled = jax.jit(jax.grad(loss)).lower(*inputs).compile()
    return functools.partial(compiled, *inputs), compiled.memory_analysis().temp_size_in_bytes


def format_growth(time, memory):
    return f"{time:.1f}, {memory:.1f}"


def benchmark_estimators(statistics):
    print_header("Estimator: time, memory", *SIZES)
    for name in mcvae.ESTIMATORS:
        cases = {"small": SIZES} | {axis: SIZES | {axis: 10 * SIZES[axis]} for axis in SIZES}
        gradients = {
            case: compile_gradient(name, statistics, **sizes) for case, sizes in cases.items()
        }
        calls = {case: call for case, (call, _) in gradients.items()}
        times = time_interleaved(calls, round_count=3)
        costs = {case: np.array([times[case].min(), gradients[case][1]]) for case in cases}
        print_row(f"`{name}`", *(format_growth(*costs[axis] / costs["small"]) for axis in SIZES))


def benchmark_experiments(images, directory):
    """Measures complete processes, so both sizes include the cost of startup and compilation."""
    print_header("Experiment", "Size", "Seconds", "Ten times larger", "MB", "Ten times larger")

    def compare_sizes(name, size, small, large):
        flags = [f"--experiment={name}"]
        if name in ("vae", "nvil"):
            flags.append("--steps=300")
        elif name != "hit_or_miss":
            flags.append(f"--checkpoint={directory / 'model'}")
        usages = [measure_launch(*flags, "--nocache", flag) for flag in (small, large)]
        seconds, megabytes = zip(*usages, strict=True)
        print_row(f"`{name}`", size, *seconds, *megabytes)

    model_flags = "--experiment=vae", "--hidden=64", "--latent_size=8", "--steps=300"
    measure_launch(*model_flags, workdir=directory / "model")
    for name, flag, size in EXPERIMENTS:
        compare_sizes(name, f"`--{flag}={size}`", f"--{flag}={size}", f"--{flag}={10 * size}")
    counts = len(images) // 10, len(images)
    for count in counts:
        np.save(directory / f"{count}.npy", images[:count])
    for name in ("vae", "nvil"):
        dataset_flags = (f"--dataset={directory}/{count}.npy" for count in counts)
        compare_sizes(name, f"{counts[0]:,} images", *dataset_flags)


def run_benchmark(data_dir):
    benchmark_estimators(load_dataset(data_dir).describe())
    with tempfile.TemporaryDirectory() as directory:
        benchmark_experiments(load_dataset(data_dir).train, Path(directory))
