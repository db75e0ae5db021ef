"""Tests that flip_cv's approximations are accurate, and that inaccurate ones add no bias."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from estimators.gradient_helpers import (
    compute_exact_gradient,
    compute_variance_ratio,
    create_discrete,
    sample_gradients,
)
from helpers import KEY, assert_mean, assert_trees_close

import mcvae

LOGITS, WEIGHTS = np.float32(np.random.default_rng(0).normal(size=(2, 40)))
BERNOULLI_LOGITS = LOGITS[:10]
LOGITS_CASES = [
    pytest.param(BERNOULLI_LOGITS, id="bernoulli"),
    pytest.param(LOGITS[:12].reshape(3, 4), id="categorical", marks=pytest.mark.slow),
    pytest.param(LOGITS[None], id="many_classes", marks=pytest.mark.slow),
]


def compute_linear(z):
    return z.ravel() @ WEIGHTS[: z.size]


def assert_unbiased(f, logits, **options):
    expected = compute_exact_gradient(f, logits)
    gradients = sample_gradients(mcvae.flip_cv, f, logits, 300_000, **options)
    assert_mean(gradients, expected, 0.011 * np.abs(expected).max())


@pytest.mark.slow
@pytest.mark.parametrize("logits", LOGITS_CASES)
def test_gradient_is_exact_for_linear_f(logits):
    (gradient,) = sample_gradients(mcvae.flip_cv, compute_linear, logits, 1)
    assert_trees_close(gradient, compute_exact_gradient(compute_linear, logits))


@pytest.mark.slow
def test_gradient_with_exact_curvature_equals_local_expectation_for_quadratic_f():
    def f(z):
        return (compute_linear(z) - 1) ** 2

    assert_trees_close(
        sample_gradients(
            mcvae.flip_cv, f, BERNOULLI_LOGITS, 1, curvature=lambda z: 2 * WEIGHTS[:10] ** 2
        ),
        sample_gradients(mcvae.local_expectation, f, BERNOULLI_LOGITS, 1),
    )


@pytest.mark.parametrize("logits", LOGITS_CASES)
def test_incorrect_state_and_curvature_add_no_bias(logits):
    def create_random_table(table):
        x, y = np.random.default_rng(0).normal(size=(2, 8, *table.shape[:-1]))
        return np.stack([x**0, x, y, x * x, x * y, y * y], -1).sum(0).astype("float32")

    tables = jax.eval_shape(lambda: mcvae.flip_cv.declaration.init_state(create_discrete(logits)))
    assert_unbiased(
        lambda z: 4 * jnp.sin(compute_linear(z) / 2),
        logits,
        state=jax.tree.map(create_random_table, tables),
        curvature=jnp.cos,
        num_flips=3,
    )


def run_while_loop(z):
    return jax.lax.while_loop(lambda x: x < 4, lambda x: 2 * x, 1 + compute_linear(z) ** 2)


def run_host_callback(z):
    sine = jax.pure_callback(np.sin, jnp.zeros(()), compute_linear(z), vmap_method="expand_dims")
    return sine + z[0]


@pytest.mark.slow
@pytest.mark.parametrize(
    "f",
    [
        lambda z: jnp.array([0.0, 1, 3, 2, 6])[z[:4].sum().astype(int)],
        lambda z: jnp.sqrt(z[0] + z[1]),
        lambda z: 1e6 + 3 * z[0] * z[1],
        run_while_loop,
        run_host_callback,
    ],
    ids=["table", "infinite_gradient", "large_offset", "while_loop", "callback"],
)
def test_gradient_is_unbiased_for_arbitrary_f(f):
    assert_unbiased(f, BERNOULLI_LOGITS)


@pytest.mark.slow
@pytest.mark.parametrize("logits", LOGITS_CASES)
def test_state_reduces_variance(logits):
    def f(z):
        return compute_linear(z) ** 2 + 3 * (z.ravel() ** 2 @ jnp.arange(z.size))

    assert (
        compute_variance_ratio(mcvae.flip_cv, lambda x: (f, create_discrete(x)), logits, 2000) < 0.1
    )


@pytest.mark.slow
def test_masked_class_is_never_evaluated():
    def f(z):
        return jnp.log(1 - z[0, 1]) + z[0, 0]

    gradients = sample_gradients(mcvae.flip_cv, f, np.float32([[0, -np.inf, 0]]), 1000, num_flips=3)
    expected = np.broadcast_to([0.25, 0, -0.25], gradients.shape)
    np.testing.assert_allclose(gradients, expected, atol=1e-5)


@pytest.mark.slow
def test_axis_name_pools_state():
    def compute_table(key, axis_name):
        q = mcvae.Bernoulli(jnp.zeros((2, 3, 5)))
        return mcvae.flip_cv(key, lambda z: z.sum(-1) ** 2, q, axis_name=axis_name).state[0][0]

    compute_tables = jax.vmap(
        lambda key: [compute_table(key, x) for x in (None, "i")], axis_name="i"
    )
    local, pooled = jax.device_get(jax.jit(lambda: compute_tables(jax.random.split(KEY, 3)))())
    assert local[0, ..., 0].sum() == 2 * 3 * 2
    assert_trees_close(pooled[0], local.sum(0))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"num_flips": 0}, "num_flips must be a positive integer"),
        ({"state": mcvae.nvil_init()}, "start from state=None"),
        ({"curvature": jnp.sum}, r"curvature must return shape \(10,\)"),
    ],
)
def test_invalid_option_raises(options, message):
    with pytest.raises(ValueError, match=message):
        sample_gradients(mcvae.flip_cv, compute_linear, BERNOULLI_LOGITS, 1, **options)


@pytest.mark.slow
@pytest.mark.parametrize(
    "create_q",
    [mcvae.Bernoulli, lambda x: mcvae.Categorical(x[:, None])],
    ids=["bernoulli", "categorical"],
)
def test_explicit_sharding_of_examples_preserves_results(create_q):
    def estimate_total(logits):
        estimate = mcvae.flip_cv(KEY, lambda z: jnp.sin(z.reshape(2, 4)[:, 0]), create_q(logits))
        return estimate.value.sum(), estimate.state

    compute_gradient = jax.jit(jax.grad(estimate_total, has_aux=True))
    logits = LOGITS[:8].reshape(2, 4)
    unsharded = compute_gradient(logits)
    with jax.set_mesh(jax.make_mesh((1,), ("examples",))):
        sharded = compute_gradient(jax.device_put(logits, jax.P("examples")))
    assert_trees_close(sharded, unsharded)
