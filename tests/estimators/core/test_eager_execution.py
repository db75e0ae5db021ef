"""A repeated call outside jit compiles nothing."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import KEY, assert_trees_close

import mcvae

pytestmark = pytest.mark.slow

# All tests use two draws of the same shape as in test_coupling.py, so they share their kernels.
PARAMS = np.random.default_rng(0).normal(size=(4, 4)).astype("float32")


def count_compilations(caplog, function, *args):
    caplog.clear()
    with jax.log_compiles():
        function(*args)
    return sum("Compiling" in message for message in caplog.messages)


@pytest.mark.parametrize("name", ["pathwise", "nvil", "disarm", "vimco"])
def test_repeated_gradient_does_not_recompile(name, caplog):
    estimator = mcvae.ESTIMATORS[name]

    def estimate(params, key):
        weights, x = params
        q = mcvae.Normal(x, jnp.exp(x)) if name == "pathwise" else mcvae.Bernoulli(x)
        state = estimator.declaration.init_state and estimator.declaration.init_state(q)
        options = {"state": state, "baseline": jnp.ones(4)} if name == "nvil" else {}
        return estimator(key, lambda z: (z * weights).sum(-1), q, 2, **options).value.sum()

    def compute_gradient(seed):
        jax.value_and_grad(estimate)((PARAMS, PARAMS), jax.random.key(seed))

    compute_gradient(0)
    assert count_compilations(caplog, compute_gradient, 1) == 0
    # A new function must be counted, or the assertion above would be vacuous.
    assert count_compilations(caplog, jax.jit(lambda x: -x), 1.0) > 0


def test_repeated_chunked_call_does_not_recompile(caplog):
    def run(shift):
        mcvae.nvil(KEY, lambda z: z.sum(-1) + shift, mcvae.Bernoulli(PARAMS), 4, chunk_size=2)
        mcvae.hit_or_miss(KEY, lambda x: shift * x, 0.0, 1.0, 9.0, 300_000)

    run(1.0)
    assert count_compilations(caplog, run, 2.0) == 0


def test_eager_chunks_give_same_estimate_as_single_chunk():
    def estimate(chunk_size=None):
        q = mcvae.Bernoulli(PARAMS)
        return mcvae.nvil(KEY, lambda z: z.sum(-1), q, 4, chunk_size=chunk_size).value

    assert_trees_close(estimate(2), jax.jit(estimate)())
