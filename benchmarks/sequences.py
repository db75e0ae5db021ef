"""Seconds to trace and compile one gradient of a Markov chain, as a Scan and as a Chain."""

import time

import jax
import jax.numpy as jnp

import mcvae
from benchmarks.reporting import print_header, print_row

STATE_SIZE, BATCH_SIZE = 8, 32


def build_scan(link, initial, length):
    return mcvae.Scan(lambda previous, _: (link(previous), lambda z: z), initial, length)


def build_chain(link, initial, length):
    return mcvae.Chain(link(initial), *[link] * (length - 1))


def time_compilation(name, build, length):
    def objective(weights, key):
        def link(previous):
            return mcvae.Bernoulli(previous @ weights)

        def f(z):
            steps = jnp.stack(z, 1) if isinstance(z, tuple) else z
            return jnp.tanh(steps @ weights).sum((1, 2))

        q = build(link, jnp.zeros((BATCH_SIZE, STATE_SIZE)), length)
        return mcvae.ESTIMATORS[name](key, f, q).value.sum()

    jax.clear_caches()
    start = time.perf_counter()
    jax.jit(jax.grad(objective)).lower(jnp.eye(STATE_SIZE), jax.random.key(0)).compile()
    return time.perf_counter() - start


def run_benchmark():
    print_header("Estimator", "Scan, 10 steps", "Scan, 1,000 steps", "Chain, 10 steps")
    for name in ("rloo", "vimco", "gumbel_softmax"):
        cases = (build_scan, 10), (build_scan, 1000), (build_chain, 10)
        print_row(name, *([time_compilation(name, *case) for _ in range(3)] for case in cases))
