"""Tests of NVIL's moving average, baseline and per-layer learning signals."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import KEY, assert_mean, assert_trees_close, map_over_keys
from scipy import special

import mcvae

LOGIT = np.float32([0.4])


def compute_linear(z):
    return 1 + 3 * z.sum(-1)


def test_moving_average_excludes_current_draw():
    def run_step(state, key):
        def estimate_value(logit):
            q = mcvae.Bernoulli(logit)
            estimate = mcvae.nvil(key, compute_linear, q, 1, state=state, decay=0.8)
            return estimate.value, estimate.state

        return jax.grad(estimate_value, has_aux=True)(LOGIT)[::-1]

    gradients = map_over_keys(
        lambda key: jax.lax.scan(run_step, mcvae.nvil_init(), jax.random.split(key, 3))[1], 200_000
    )
    assert_mean(gradients, 0.720782)


def test_control_loss_trains_baseline_to_mean_of_f_minus_moving_average():
    state = mcvae.NVILState(*np.float32([0.5, 0, 1]))

    def compute_loss(baseline, key):
        q = mcvae.Bernoulli(LOGIT)
        return mcvae.nvil(key, compute_linear, q, state=state, baseline=baseline).control_loss

    gradients = map_over_keys(lambda key: jax.grad(compute_loss)(1.0, key), 300_000)
    assert_mean(gradients, -2 * (compute_linear(special.expit(LOGIT)) - 1.5))


@pytest.mark.slow
def test_axis_name_pools_state():
    def estimate_shard(key):
        q = mcvae.Bernoulli(jnp.zeros((5, 3)))
        estimate = mcvae.nvil(key, compute_linear, q, axis_name="shards")
        return estimate.value, estimate.state

    estimate_shards = jax.vmap(estimate_shard, axis_name="shards")
    values, state = jax.device_get(jax.jit(lambda: estimate_shards(jax.random.split(KEY, 4)))())
    assert_trees_close(
        (state.mean, state.variance), (np.full(4, values.mean()), np.full(4, values.var()))
    )


def create_layered_problem(params):
    """Returns f's per-layer terms, their sum f, and a Chain q of two Bernoulli variables."""
    q = mcvae.Chain(mcvae.Bernoulli(params[:1]), lambda z: mcvae.Bernoulli(params[1:] * (z - 0.3)))
    terms = [lambda z: 5 * z[0][0] * params[1], lambda z: (z[1][0] - params[0] * z[0][0]) ** 2]
    return terms, lambda z: terms[0](z) + terms[1](z), q


def compute_layered_expectation(params):
    """Returns E_q[f] of `create_layered_problem` in closed form."""
    a, b = params
    first_prob, prob_if_0, prob_if_1 = jax.nn.sigmoid(jnp.stack([a, -0.3 * b, 0.7 * b]))
    mean_if_1 = 5 * b + prob_if_1 * (1 - a) ** 2 + (1 - prob_if_1) * a**2
    return (1 - first_prob) * prob_if_0 + first_prob * mean_if_1


@pytest.mark.slow
def test_per_layer_signals_are_unbiased_to_second_order_and_reduce_variance():
    params = np.float32([0.4, 1.5])
    state = mcvae.NVILState(*np.float32([[3.0, 0.1], [0, 0], [1, 1]]))

    def estimate_by_layer(params, key):
        terms, _, q = create_layered_problem(params)
        return mcvae.nvil(key, terms, q, 4, state, [1.0, lambda z: 0.3 * z[0][0]]).value

    def estimate_jointly(params, key):
        return mcvae.nvil(key, *create_layered_problem(params)[1:], 4, baseline=4.0).value

    def compute_derivatives(function, *args):
        """Returns the Hessian and the gradient of `function` at `params`, from one trace."""
        return jax.jacfwd(lambda x: (jax.grad(function)(x, *args),) * 2, has_aux=True)(params)

    hessians, gradients = map_over_keys(
        lambda key: compute_derivatives(estimate_by_layer, key), 50_000
    )
    hessian, gradient = jax.jit(lambda: compute_derivatives(compute_layered_expectation))()
    assert_mean(gradients, np.asarray(gradient))
    assert_mean(hessians, np.asarray(hessian))

    joint_gradients = map_over_keys(lambda key: jax.grad(estimate_jointly)(params, key), 50_000)
    assert gradients[:, 1].var() < 0.9 * joint_gradients[:, 1].var()


def test_terms_require_chain_and_baselines_of_equal_length():
    terms, _, q = create_layered_problem(np.ones(2, "float32"))
    with pytest.raises(ValueError, match="2 terms, so q must be a Chain"):
        jax.eval_shape(lambda: mcvae.nvil(KEY, terms, q.first))
    with pytest.raises(ValueError, match="baseline needs as many entries"):
        jax.eval_shape(lambda: mcvae.nvil(KEY, terms, q, baseline=1.0))
