"""Tests of systematic resampling, and of `num_resampled` in `iwae` and `dreg`."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as nd
import pytest
from helpers import KEY, assert_mean, assert_trees_close, map_over_keys
from jax.flatten_util import ravel_pytree

import mcvae
from mcvae.estimators.resampling import cap_sizes, resample_systematic, scatter_terms

PARAMS = {"loc": np.float32([[0.3, -0.5], [1.0, 0.2]]), "scale": 1.3, "weight": 1.5}


@pytest.mark.parametrize(
    "seed", [0, 1, *(pytest.param(x, marks=pytest.mark.slow) for x in range(2, 6))]
)
def test_term_of_positive_size_has_mean_weight_one(seed):
    rng = np.random.default_rng(seed)
    sizes = np.float32(rng.uniform(0.2, 1, (3, 9)) * rng.choice([0, 1, 1, 9], (3, 9)))
    sizes[-1], count = 0, 1 + seed

    def sample_weights(key):
        capped_sizes = cap_sizes(sizes, count) if seed % 2 else sizes
        indices, weights = resample_systematic(key, capped_sizes, count)
        return scatter_terms(weights, indices, 9)

    assert_mean(map_over_keys(sample_weights, 200_000), 1.0 * (sizes > 0), 0.025)


def test_capping_prevents_duplicate_selections():
    sizes = np.float32([1e-3, 50, 1, 1e-3, 1e4, 2e-3])
    indices = map_over_keys(lambda key: resample_systematic(key, cap_sizes(sizes, 4), 4)[0], 1000)
    assert all({1, 2, 4} < set(row) for row in indices.tolist())


def create_normal(params):
    return mcvae.Normal(params["loc"], params["scale"])


def create_chain(params):
    return mcvae.Chain(
        create_normal(params), lambda z: mcvae.Normal(params["weight"] * jnp.sin(z), 0.7)
    )


def create_wrapped(params):
    return mcvae.wrap(nd.Laplace(params["loc"], params["scale"]))


def estimate_bound(estimator, create_q, params, key, **options):
    def log_joint(z):
        z = jnp.concatenate(jax.tree.leaves(z), -1)
        return -jnp.square(z).sum(-1) / 2 - (params["weight"] * z.sum(-1) - params["scale"]) ** 2

    return estimator(key, log_joint, create_q(params), 12, 2, **options)


@pytest.mark.slow
@pytest.mark.parametrize("create_q", [create_normal, create_chain, create_wrapped])
@pytest.mark.parametrize("estimator", [mcvae.iwae, mcvae.dreg])
def test_resampled_gradient_is_unbiased_for_full_gradient(estimator, create_q):
    def compute_value_and_gradient(key, **options):
        def estimate_total(params):
            estimate = estimate_bound(estimator, create_q, params, key, **options)
            return estimate.value @ np.float32([1, -2])

        return ravel_pytree(jax.value_and_grad(estimate_total)(PARAMS))[0]

    def compute_difference(key):
        resampled = compute_value_and_gradient(key, num_resampled=3, chunk_size=5)
        return resampled - compute_value_and_gradient(key)

    differences = map_over_keys(compute_difference, 20_000)
    assert np.abs(differences[:, 0]).max() < 1e-3 < differences[:, 1:].std(0).min()
    assert_mean(differences, 0, 0.01)


def test_estimate_reports_all_weights_and_counts_calls():
    def estimate_iwae(count):
        return estimate_bound(mcvae.iwae, create_normal, PARAMS, KEY, num_resampled=count)

    full, resampled, oversized = jax.jit(lambda: [estimate_iwae(x) for x in (None, 3, 99)])()
    assert_trees_close((resampled.log_weights, resampled.stderr), (full.log_weights, full.stderr))
    assert (full.num_evals, resampled.num_evals, oversized.num_evals) == (24, 30, 24)


@pytest.mark.slow
def test_unsupported_use_of_num_resampled_raises():
    iwae = functools.partial(mcvae.iwae, KEY, num_particles=4, num_resampled=2)
    with pytest.raises(ValueError, match=r"couples the examples.*iwae with num_resampled"):
        iwae(lambda z: (z - z.mean(0)).sum(-1), create_normal(PARAMS))
    with pytest.raises(ValueError, match="dropout"):
        jax.eval_shape(lambda: iwae(lambda key, z: z.sum(-1), create_normal(PARAMS), has_key=True))
    compute_hessian = jax.hessian(lambda x: iwae(jnp.sum, mcvae.Normal(x, 1.0)).value)
    with pytest.raises(TypeError, match="first derivatives only"):
        jax.eval_shape(compute_hessian, np.zeros(2, "float32"))
