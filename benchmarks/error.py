"""Time to a given standard error of the reconstruction loss: proportional to variance x time."""

import functools
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np

import mcvae
from benchmarks.peers.plain_jax import decode, encode
from benchmarks.reporting import format_range, print_header, print_row
from benchmarks.timing import time_interleaved
from benchmarks.workloads import VAE, Mcvae, Workload, load_dataset

TRAIN_STEPS, REPEAT_COUNT = 5000, 12
CASES = (
    (8, 128, ("latin_hypercube", "sobol")),
    (1024, 16, ("orthogonal", "sobol")),
)


def compute_peer_loss(workload, params, x, count, key):
    loc, scale = encode(workload, params["encoder"]["mlp"], x)
    z = loc + scale * jax.random.normal(key, (count, *loc.shape))
    logits = decode(workload, params["decoder"]["mlp"], z)
    return jnp.square(x - jax.nn.sigmoid(logits)).mean((0, 2))


def compute_mcvae_loss(sampler, workload, params, x, count, key):
    model, x = workload.setup.model, x.reshape(len(x), *workload.setup.model.data_shape)
    f = functools.partial(model.squared_error, params, x)
    q, sampler = model.posterior(params, x), mcvae.samplers.SAMPLERS[sampler]
    return mcvae.pathwise(key, f, q, count, sampler=sampler).value


def create_repeater(loss, workload, params, x, count):
    """Returns a function that repeats `loss` on new keys, and its list of mean variances."""
    variances = []

    @jax.jit
    def compute_losses(params, x, keys):
        return jax.lax.map(functools.partial(loss, workload, params, x, count), keys)

    def repeat():
        keys = jax.random.split(jax.random.key(len(variances)), REPEAT_COUNT)
        variances.append(np.asarray(compute_losses(params, x, keys), float).var(0, ddof=1).mean())

    return repeat, variances


def run_benchmark(data_dir):
    workload = Workload(replace(VAE, likelihood="mse"), load_dataset(data_dir))
    trainer = Mcvae(workload)
    trainer.advance(TRAIN_STEPS)
    params = jax.device_put(trainer.get_params())
    print_header("Draws", "Images", "Sampler", "ms", "Plain JAX, ms", "Variance ratio", "Gain")
    for count, image_count, samplers in CASES:
        x = jnp.asarray(load_dataset(data_dir).test[:image_count].reshape(image_count, -1)) / 255
        losses = {"peer": compute_peer_loss} | {
            name: functools.partial(compute_mcvae_loss, name) for name in samplers
        }
        repeaters = {
            name: create_repeater(loss, workload, params, x, count) for name, loss in losses.items()
        }
        times = time_interleaved({name: repeat for name, (repeat, _) in repeaters.items()})
        for name in samplers:
            variance_ratio = np.divide(repeaters["peer"][1], repeaters[name][1])[1:]
            ms = (times[method] * 1e3 / REPEAT_COUNT for method in (name, "peer"))
            gain = format_range(variance_ratio * times["peer"] / times[name])
            print_row(f"{count:,}", str(image_count), f"`{name}`", *ms, variance_ratio, gain)
