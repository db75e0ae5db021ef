"""Sampled and exact gradients for the estimators' tests.

A vector of logits defines a Bernoulli, and a matrix defines a Categorical.
"""

import itertools

import jax
import numpy as np
from helpers import KEY, map_over_keys
from scipy import special

import mcvae


def create_discrete(logits):
    return mcvae.Bernoulli(logits) if logits.ndim == 1 else mcvae.Categorical(logits)


def sample_gradients(estimator, f, params, count=100_000, create_q=create_discrete, **options):
    """Returns `count` independent estimates of the gradient of E[f] in `params`."""

    def estimate_value(params, key):
        return estimator(key, f, create_q(params), **options).value

    return map_over_keys(lambda key: jax.grad(estimate_value)(params, key), count)


def compute_exact_gradient(f, logits):
    """Returns the gradient of E[f] in `logits`, by enumeration in float64."""
    logits = np.float64(logits)
    if logits.ndim == 1:
        probs = special.expit(logits)
        outcomes = np.array(list(itertools.product([0, 1], repeat=len(logits))))
        masses = np.where(outcomes, probs, 1 - probs).prod(-1)
    else:
        probs, one_hot = special.softmax(logits, -1), np.eye(logits.shape[1])
        outcomes = np.array(list(itertools.product(one_hot, repeat=len(logits))))
        masses = (outcomes * probs).sum(-1).prod(-1)
    values = np.asarray(jax.jit(jax.vmap(f))(np.float32(outcomes)))
    return np.tensordot(masses * values, outcomes - probs, 1)


def compute_variance_ratio(estimator, problem, params, key_count, num_samples=None):
    """Returns the gradient's variance after 1,000 warm-up steps over its initial variance."""
    initial = mcvae.diagnostics.candidate(KEY, estimator, problem, params, num_samples)
    trained = initial.warmed_up(KEY, params, 1000, 0.01)

    @jax.jit
    def compute_variance(controls, state):
        def compute_gradient(key):
            return jax.grad(lambda x: initial.estimate(x, controls, state, key).value)(params)

        return jax.vmap(compute_gradient)(jax.random.split(KEY, key_count)).var(0).sum()

    # NumPy arguments have no weak types, so both calls share one compilation.
    before, after = (
        float(compute_variance(*jax.device_get((x.controls, x.state)))) for x in (initial, trained)
    )
    return after / before
