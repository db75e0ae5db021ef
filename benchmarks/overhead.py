"""Startup latency, and the overhead of mcvae's estimators over inline formulas."""

import functools
import subprocess
import sys
import tempfile
import time

import jax
import jax.numpy as jnp
from jax.lax import stop_gradient

import mcvae
from benchmarks.peers.plain_jax import log_bernoulli
from benchmarks.reporting import format_range, print_header, print_row
from benchmarks.timing import measure_process, time_interleaved
from benchmarks.workloads import get_data_flags

SIZES = ((16, 8, 2, 2000), (128, 200, 8, 40))  # Examples, latents, draws, timed steps.


def inline_pathwise(key, f, x, count):
    return f(x + jax.random.normal(key, (count, *x.shape))).mean(0)


def inline_rloo(key, f, x, count):
    z = jax.random.bernoulli(key, jax.nn.sigmoid(x), (count, *x.shape)).astype(float)
    values = f(z)
    signal = stop_gradient(values - values.mean(0)) * count / (count - 1)
    return (values + signal * log_bernoulli(x, z)).mean(0)


def inline_disarm(key, f, x, count):
    uniform = jax.random.uniform(key, (count, *x.shape))
    z = (jnp.stack([uniform, 1 - uniform]) < jax.nn.sigmoid(x)).astype(float)
    values = f(z)
    gradient = (values[0] - values[1])[..., None] / 2 * (z[0] - z[1]) * jax.nn.sigmoid(jnp.abs(x))
    return (values.mean(0) + (stop_gradient(gradient) * x).sum(-1)).mean(0)


FORMULAS = (
    (mcvae.pathwise, lambda loc: mcvae.Normal(loc, 1.0), inline_pathwise),
    (mcvae.rloo, mcvae.Bernoulli, inline_rloo),
    (mcvae.disarm, mcvae.Bernoulli, inline_disarm),
)


def create_gradient_loop(estimate, batch_size, latent_count, count, step_count):
    """Returns a function that takes `step_count` gradient steps; f has one layer of 100 units."""

    def loss(params, key):
        return estimate(key, lambda z: jnp.tanh(z @ params[1]).sum(-1), params[0], count).sum()

    @jax.jit
    def descend(params, keys):
        def step(params, key):
            gradients = jax.grad(loss)(params, key)
            return jax.tree.map(lambda p, g: p - 1e-6 * g, params, gradients), None

        return jax.lax.scan(step, params, keys)[0]

    key = jax.random.key(0)
    shapes = (batch_size, latent_count), (latent_count, 100)
    params = [jax.random.normal(key, shape) / 4 for shape in shapes]
    return functools.partial(descend, params, jax.random.split(key, step_count))


def create_lowering(estimator, family, wrap):
    """Returns a function that traces and lowers a gradient; f has three layers of 100 units."""
    params = [jnp.zeros(shape) for shape in ((128, 100), (100, 100))]

    def loss(params):
        def f(z):
            return functools.reduce(lambda h, _: jnp.tanh(h @ params[1]), range(3), z).sum(-1)

        return estimator(jax.random.key(0), wrap(f), family(params[0]), 2).value.sum()

    return lambda: jax.jit(jax.grad(loss)).lower(params).as_text()


def estimate_unproved(wrap, key, f, logits, count):
    """Runs `rloo` on an f whose gather over the examples prevents the proof of independence."""
    indices = jnp.arange(len(logits))
    return mcvae.rloo(key, wrap(lambda z: f(z)[indices]), mcvae.Bernoulli(logits), count).value


def time_first_step(flags):
    """Returns the seconds from launch until step 1 is printed, including its evaluation."""
    with tempfile.TemporaryDirectory() as directory:
        command = [sys.executable, "launch.py", *flags, "--log_every=1", f"--workdir={directory}"]
        start = time.perf_counter()
        with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT) as process:
            next(line for line in process.stdout if line.startswith(b"step 1/"))
            latency = time.perf_counter() - start
            process.kill()
    return latency


def run_benchmark(data_dir):
    print_header("Latency", "Seconds")
    statements = "import jax", "import mcvae"
    calls = {code: functools.partial(measure_process, "-c", code) for code in statements}
    for code, seconds in time_interleaved(calls).items():
        print_row(f"`{code}`", format_range(seconds))
    for name in ("vae", "nvil"):
        flags = [f"--experiment={name}", *get_data_flags(data_dir)]
        latencies = [time_first_step(flags) for _ in range(4)]
        print_row(f"the first step of a repeated `{name}` launch", format_range(latencies[1:]))

    print_header("Gradient under jit", "Examples, latents, draws", "mcvae, µs", "Inline", "Gain")
    for estimator, family, inline in FORMULAS:

        def estimate_with_mcvae(key, f, x, count, estimator=estimator, family=family):
            return estimator(key, f, family(x), count).value

        for size in SIZES:
            methods = {"mcvae": estimate_with_mcvae, "inline": inline}
            calls = {name: create_gradient_loop(method, *size) for name, method in methods.items()}
            times = time_interleaved(calls)
            cells = f"`{estimator.__name__}`", ", ".join(map(str, size[:3]))
            durations = (seconds * 1e6 / size[3] for seconds in times.values())
            print_row(*cells, *durations, format_range(times["inline"] / times["mcvae"]))

    print_header("Tracing and lowering", "Checked, ms", "Unchecked", "Ratio")
    wrappers = {"checked": lambda f: f, "unchecked": mcvae.unchecked}
    for estimator, family, _ in FORMULAS:
        calls = {name: create_lowering(estimator, family, wrap) for name, wrap in wrappers.items()}
        times = time_interleaved(calls)
        durations = (seconds * 1e3 for seconds in times.values())
        ratio = format_range(times["checked"] / times["unchecked"])
        print_row(f"`{estimator.__name__}`", *durations, ratio)

    print_header("An unproved f: examples, latents, draws", "Verified, µs", "Unchecked", "Ratio")
    for size in SIZES:
        calls = {
            name: create_gradient_loop(functools.partial(estimate_unproved, wrap), *size)
            for name, wrap in wrappers.items()
        }
        times = time_interleaved(calls)
        microseconds = (seconds * 1e6 / size[3] for seconds in times.values())
        ratio = format_range(times["checked"] / times["unchecked"])
        print_row(", ".join(map(str, size[:3])), *microseconds, ratio)
