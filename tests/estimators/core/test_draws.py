"""The sampling, chunking, keys and aux that `Draws` provides to every estimator."""

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import KEY, assert_mean, assert_trees_close, map_over_keys
from scipy.special import expit

import mcvae
from mcvae import ESTIMATORS, samplers, testing

LOGITS = np.float32([0.4])
BERNOULLI = mcvae.Bernoulli(LOGITS)
NORMAL = mcvae.Normal(np.zeros((3, 2), "float32"), 1.0)


def sum_variables(z):
    return z.sum(-1)


def measure_temporary_bytes(function, *args):
    return jax.jit(function).lower(*args).compile().memory_analysis().temp_size_in_bytes


@pytest.mark.slow
def test_large_offset_in_f_does_not_change_gradient():
    def estimate(logits, name):
        q = mcvae.Bernoulli(logits)
        return ESTIMATORS[name](KEY, lambda z: 1e6 + 1 + 3 * z[0], q, 100_000).value

    names = ["rloo", "disarm", "double_cv", "local_expectation"]
    gradients = jax.jit(lambda x: {name: jax.grad(estimate)(x, name)[0] for name in names})(LOGITS)
    assert jax.tree.map(float, gradients) == pytest.approx(dict.fromkeys(names, 0.7208), abs=0.006)


@pytest.mark.parametrize(
    "name",
    [
        "pathwise",
        *(
            pytest.param(name, marks=pytest.mark.slow)
            for name in ("rloo", "iwae", "dreg", "rebar", "double_cv")
        ),
    ],
)
def test_chunk_size_bounds_memory_under_grad(name):
    estimator = ESTIMATORS[name]

    def estimate(weights, loc):
        def f(z):
            return jnp.tanh(z @ weights).sum(-1)

        is_normal = "normal" in estimator.declaration.latents
        q = mcvae.Normal(loc, 1.0) if is_normal else mcvae.Bernoulli(loc)
        return estimator(KEY, f, q, 100_000, chunk_size=100).value.sum()

    size = measure_temporary_bytes(
        jax.grad(estimate, (0, 1)), np.zeros((2, 784)), np.zeros((32, 2))
    )
    assert size < 2**28  # One unchunked layer is 10 GB.


@pytest.mark.slow
def test_vimco_memory_is_linear_in_particle_count():
    def measure_memory(count):
        def estimate(logits):
            return mcvae.vimco(KEY, sum_variables, mcvae.Bernoulli(logits), count).value

        return measure_temporary_bytes(jax.grad(estimate), np.zeros(2))

    assert measure_memory(50_000) < 11 * measure_memory(5000)


@functools.partial(jax.jit, static_argnums=0)
def estimate_with_replicates(chunk_size):
    options = {"sampler": samplers.sobol, "num_replicates": 3, "chunk_size": chunk_size}
    return mcvae.pathwise(KEY, lambda z: ((z**2).sum(-1), z), NORMAL, 15, has_aux=True, **options)


@pytest.mark.slow
@pytest.mark.parametrize("chunk_size", [2, 11])
def test_chunks_that_split_or_merge_replicates_give_same_estimate(chunk_size):
    assert_trees_close(estimate_with_replicates(chunk_size), estimate_with_replicates(None))


@pytest.mark.slow
@pytest.mark.parametrize("impl", ["rbg", "unsafe_rbg"])
def test_rbg_key_gives_same_draws_in_chunks_and_under_vmap(impl):
    def f(key, z):
        return z.sum(-1) + jax.random.normal(key, (3,))

    def estimate(key, chunk_size=None):
        return mcvae.pathwise(key, f, NORMAL, 6, has_key=True, chunk_size=chunk_size).value

    def compute_outputs(key):
        integral = mcvae.integrate(key, jnp.sin, 0, 1, 8, samplers.sobol, num_replicates=4).value
        return estimate(key), integral, NORMAL.sample(key)

    keys = jax.random.split(jax.random.key(0, impl=impl))
    first, second = jax.device_get([*map(jax.jit(compute_outputs), keys)])
    vectorized = jax.device_get(jax.jit(jax.vmap(compute_outputs))(keys))
    assert_trees_close(jax.jit(estimate, static_argnums=1)(keys[1], 2), second[0])
    assert_trees_close(jax.tree.map(lambda x: x[1], vectorized), second)
    assert first[1] != second[1]


def test_aux_is_retained_after_second_map():
    @mcvae.estimator
    def two_pass(key, f, q, num_samples=1, **options):
        draws = mcvae.Draws(key, f, q, num_samples, **options)
        values, scores = draws.map(lambda draw: draw.value), draws.map(lambda draw: draw.score)
        return draws.estimate(values + mcvae.score_term(values, scores, values))

    @jax.jit
    def estimate(key):
        return two_pass(key, lambda z: (z.sum(-1), 2 * z.sum(-1)), BERNOULLI, 8, has_aux=True)

    result = jax.device_get(estimate(KEY))
    assert result.aux == 2 * result.value > 0


def test_has_key_gives_independent_noise_per_draw():
    def f(key, z):
        return jax.random.normal(key) + 0 * z[0]

    def compute_interval(key):
        return mcvae.rloo(key, f, BERNOULLI, 16, has_key=True).interval()

    low, high = map_over_keys(compute_interval, 4000)
    assert 0.935 < np.mean((low < 0) & (high > 0)) < 0.965


@pytest.mark.slow
def test_aux_is_unbiased():
    logits = np.float32([0.4, -1.0])

    def estimate_aux(key):
        q = mcvae.Bernoulli(logits)
        return [
            ESTIMATORS[name](key, lambda z: (z.sum(-1), {"z": z}), q, 2, has_aux=True).aux["z"]
            for name in ("exact", "unordered_set", "gumbel_softmax", "disarm")
        ]

    for samples in map_over_keys(estimate_aux, 40_000):
        assert_mean(samples, expit(logits))


@pytest.mark.slow
def test_correlated_draws_give_unbiased_gradient():
    problem = testing.PROBLEMS["bernoulli"]
    names = ["reinforce", "nvil", "disarm"]

    def differentiate(function):
        return jax.grad(lambda params: function(params).sum())(problem.params)["q"][0]

    def estimate(key, name, sampler, params):
        return ESTIMATORS[name](key, *problem(params), 3, sampler=sampler).value

    def sample_gradients(key):
        cases = itertools.product(names, [samplers.latin_hypercube, samplers.orthogonal])
        return [differentiate(functools.partial(estimate, key, *case)) for case in cases]

    exact = jax.device_get(jax.jit(lambda: differentiate(problem.exact))())
    for gradients in map_over_keys(sample_gradients, 50_000):
        assert_mean(gradients, exact)


def test_custom_part_that_uses_uniform_noise_accepts_correlated_sampler():
    class CustomNormal(mcvae.Normal):
        kind = "reparameterized"

    @jax.jit
    def estimate(loc):
        q = CustomNormal(loc, 1.0)
        return mcvae.pathwise(KEY, sum_variables, q, 2, sampler=samplers.antithetic).value

    np.testing.assert_allclose(estimate(np.ones((3, 2))), 2, atol=1e-5)
