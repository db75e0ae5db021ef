"""Tests of the estimators that take arrays, as tfsnippet's do."""

import functools
import gc
import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import (
    KEY,
    SHARED,
    assert_mean,
    assert_trees_close,
    map_over_keys,
    requires_shared_data,
)
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.special import logsumexp

import mcvae
from mcvae.distributions import score_terms

INNER_TRANSFORMS = [
    pytest.param(lambda f: f, id="grad"),
    pytest.param(jax.jit, id="grad_of_jit", marks=pytest.mark.slow),
]


@requires_shared_data
def test_outputs_match_tfsnippet():
    cases = json.loads((SHARED / "tfsnippet-cases.json").read_text())["cases"]
    assert len(cases) == 13
    for case in cases:

        def call_estimator(inputs, case=case):
            outputs = getattr(mcvae, case["function"])(**inputs, **case["options"])
            return outputs[:2] if isinstance(outputs, tuple) else (outputs, outputs)

        def compute_results(inputs):
            (value, cost), vjp = jax.vjp(call_estimator, inputs)
            ones = jnp.ones_like(value)
            return value, cost, vjp((ones, 0 * ones))[0], vjp((0 * ones, ones))[0].get("baseline")

        with jax.enable_x64():
            value, cost, gradients, cost_gradient = jax.jit(compute_results)(
                {name: np.array(x) for name, x in case["inputs"].items()}
            )
        assert list(value.shape) == case["output_shape"]
        results = {"value": value, "baseline_cost": cost, "baseline_cost_gradient": cost_gradient}
        pairs = [(results[name], case[name]) for name in results if name in case]
        pairs += [(gradients[name], x) for name, x in case["gradients"].items()]
        for actual, expected in pairs:
            np.testing.assert_allclose(actual, expected, rtol=0, atol=1e-9)


@jax.jit
def differentiate_iwae(log_weights):
    return jax.value_and_grad(mcvae.iwae_estimator)(log_weights, 0)


@jax.jit
def differentiate_vimco(log_weights, log_q):
    return jax.value_and_grad(mcvae.vimco_estimator, (0, 1))(log_weights, log_q, 0)


def test_iwae_gradient_equals_normalized_weights():
    actual = differentiate_iwae(np.float32([0, 1, 2]))
    assert_trees_close(actual, (1.308994, np.array([0.090031, 0.244728, 0.665241])))


@pytest.mark.parametrize(
    "log_weights", [[0.0, -np.inf, 2.0], [-np.inf, 1.0], [-np.inf, -np.inf, 1.0]]
)
def test_zero_weight_gives_finite_value_and_gradient(log_weights):
    x = np.float32(log_weights)
    iwae, vimco = jax.device_get((differentiate_iwae(x), differentiate_vimco(x, -np.ones_like(x))))
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves((iwae, vimco)))
    assert iwae[0] == vimco[0] == pytest.approx(logsumexp(log_weights) - np.log(len(x)))


@settings(max_examples=50, derandomize=True, deadline=None)
@given(st.lists(st.floats(-200, 200, width=32), min_size=4, max_size=4))
def test_vimco_signals_match_quadratic_time_formula(log_weights):
    x = np.array(log_weights)
    subsets = [np.delete(x, k) for k in range(4)]
    expected = [logsumexp(x) - logsumexp([*subset, subset.mean()]) for subset in subsets]
    _, (_, signals) = differentiate_vimco(np.float32(x), np.zeros(4, "float32"))
    np.testing.assert_allclose(signals, expected, 1e-4, 1e-4)


def run_nvil(values, state=None, **options):
    """Returns the learning signal, followed by the outputs of `nvil_estimator`."""

    def compute_surrogate(log_q, values, state):
        value, cost, state = mcvae.nvil_estimator(values, log_q, state=state, **options)
        return value.sum(), (value, cost, state)

    values = np.float32(values)
    compute_signal = jax.jit(jax.grad(compute_surrogate, has_aux=True))
    signal, outputs = jax.device_get(compute_signal(np.zeros_like(values), values, state))
    return signal, *outputs


def test_nvil_subtracts_debiased_average_of_earlier_batches():
    first, second = np.array([1.0, 3.0]), np.array([10.0, 14.0])
    signal, value, cost, state = run_nvil(first, decay=0.5)
    assert_trees_close((signal, value, state.mean), (first, first, 2.0))
    assert cost is None
    signal, value, cost, state = run_nvil(second, state, baseline=1.0, decay=0.5)
    assert_trees_close((signal, value, cost), (second - 3, second, (second - 3) ** 2))
    assert state.mean == pytest.approx((0.5 * 2 + 11) / 1.5)
    signal, _, _, new_state = run_nvil(second, state, center_by_moving_average=False)
    assert new_state is not None and new_state.mean == state.mean
    assert_trees_close(signal, second)


def test_nvil_average_has_shape_of_remaining_axes():
    values = np.arange(24.0).reshape(2, 3, 4)
    _, value, _, state = run_nvil(values, axis=0, batch_axis=[1], keepdims=True)
    assert_trees_close((value, state.mean), (values.mean(0, keepdims=True), values.mean((0, 1))))
    assert_trees_close(run_nvil(values, state, axis=0, batch_axis=1)[0], (values - state.mean) / 2)


@pytest.mark.parametrize(("deviation", "divisor"), [(5.0, 5.0), (0.1, 1.0)])
def test_normalize_divides_by_earlier_deviation_if_above_one(deviation, divisor):
    state = run_nvil([7 - deviation, 7 + deviation])[3]
    assert_trees_close(run_nvil([17.0], state, normalize=True)[0], np.array([10 / divisor]))


def test_name_sets_named_scope():
    lowered = jax.jit(lambda x: mcvae.nvil_estimator(x, x, name="my_scope")[0]).lower(np.ones(2))
    assert "my_scope" in lowered.as_text(debug_info=True)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (
            lambda x: mcvae.nvil_estimator(x, x, x[:, None]),
            r"\(3, 1\) does not broadcast to \(3,\)",
        ),
        (lambda x: mcvae.nvil_estimator(x, x[:, None]), r"\(3,\), but latent_log_joint \(3, 1\)"),
        (lambda x: mcvae.nvil_estimator(x, x, decay=1.0), "decay"),
        (lambda x: mcvae.nvil_estimator(x, x, axis=1), "out of bounds"),
        (lambda x: mcvae.nvil_estimator(x, x, state=mcvae.nvil_init(3)), r"state has shape \(3,\)"),
        (lambda x: mcvae.iwae_estimator(x, None), "needs `axis`"),
        (lambda x: mcvae.vimco_estimator(x[:1], x[:1], 0), "2 or more"),
    ],
)
def test_invalid_argument_raises(call, message):
    with pytest.raises(ValueError, match=message):
        jax.eval_shape(call, np.ones(3, "float32"))


def estimate_with_nvil(values, log_q):
    return mcvae.nvil_estimator(values, log_q, axis=0, state=mcvae.nvil_init())[0]


def sample_then_evaluate(q, key, **options):
    z = q.sample(key, 16, **options)
    return z, q.log_prob(z)


SAMPLING_METHODS = {
    "live": sample_then_evaluate,
    "live_with_log_prob": lambda q, key: q.sample_and_log_prob(key, 16),
    "fixed": functools.partial(sample_then_evaluate, reparameterize=False),
    "fixed_with_log_prob": lambda q, key: q.sample_and_log_prob(key, 16, reparameterize=False),
}


@pytest.mark.parametrize(
    "method",
    [x if x == "live" else pytest.param(x, marks=pytest.mark.slow) for x in SAMPLING_METHODS],
)
@pytest.mark.parametrize("transform", INNER_TRANSFORMS)
def test_reparameterized_draw_gets_no_score_term(method, transform):
    def estimate_value(params, key):
        q = mcvae.Joint({"a": mcvae.Normal(1.0, params[:1]), "b": mcvae.Bernoulli(params[1:])})
        z, log_q = SAMPLING_METHODS[method](q, key)
        return estimate_with_nvil(z["a"][:, 0] ** 2 + 4 * z["b"][:, 0], log_q)

    compute_gradient = jax.grad(transform(estimate_value))
    gradients = map_over_keys(lambda key: compute_gradient(np.float32([1, 0]), key), 100_000)
    assert_mean(gradients, np.array([2.0, 1.0]), 0.012)


def test_vimco_on_reparameterized_draws_equals_iwae():
    def compute_bounds(scale):
        z, log_q = sample_then_evaluate(mcvae.Normal(jnp.ones(1), scale), KEY)
        log_weights = -(z[:, 0] ** 2) - log_q
        return mcvae.vimco_estimator(log_weights, log_q, 0), mcvae.iwae_estimator(log_weights, 0)

    vimco_gradient, iwae_gradient = jax.device_get(jax.jit(jax.jacrev(compute_bounds))(2.0))
    assert vimco_gradient == pytest.approx(iwae_gradient)


@pytest.mark.parametrize("transform", INNER_TRANSFORMS)
def test_sum_with_reparameterized_log_q_raises(transform):
    def estimate_value(scale, reparameterize):
        normal = mcvae.Normal(jnp.ones(1), scale)
        z, log_q = sample_then_evaluate(normal, KEY, reparameterize=reparameterize)
        bits, bits_log_q = sample_then_evaluate(mcvae.Bernoulli(jnp.full(1, scale)), KEY)
        return estimate_with_nvil((z * bits)[:, 0], log_q + bits_log_q)

    with jax.checking_leaks():
        assert np.isfinite(jax.jit(jax.grad(transform(lambda x: estimate_value(x, False))))(1.0))
    with pytest.raises(ValueError, match="reparameterize=False"):
        jax.eval_shape(jax.grad(transform(lambda x: estimate_value(x, True))), 1.0)


@pytest.mark.slow
def test_eager_trace_tracks_reparameterized_draws_and_releases_them():
    def compute_log_q(scale):
        return sample_then_evaluate(mcvae.Normal(jnp.ones(1), scale), KEY)[1]

    def sum_log_q(scale):
        return compute_log_q(scale).sum()

    with pytest.raises(ValueError, match="reparameterize=False"):
        jax.grad(lambda x: estimate_with_nvil(np.ones(16), compute_log_q(x) + 1))(1.0)

    gc.collect()
    note_count = len(score_terms._RECORDS)
    for transform in (jax.grad, jax.jit, lambda f: jax.jit(jax.grad(f)), jax.jacfwd):
        transform(sum_log_q)(1.0)
    jax.vmap(sum_log_q)(jnp.ones(2))
    gc.collect()
    assert len(score_terms._RECORDS) == note_count
