"""The built-in distributions, their composition, and their closed-form KL divergences."""

import subprocess
import sys

import distrax
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import KEY, ROOT, assert_mean, assert_trees_close
from hypothesis import given, settings
from hypothesis import strategies as st

from mcvae import Bernoulli, Categorical, Chain, Joint, Normal, kl_divergence


def create_pair(kind, x):
    """Returns an mcvae distribution with the parameters `x`, and its Distrax equivalent."""
    if kind == "normal":
        scale = jnp.exp(x[::-1] / 4)
        return Normal(x, scale), distrax.MultivariateNormalDiag(x, scale)
    if kind == "bernoulli":
        return Bernoulli(x), distrax.Independent(distrax.Bernoulli(x), 1)
    logits = x.reshape(2, 2, 3)
    return Categorical(logits), distrax.Independent(distrax.OneHotCategorical(logits), 1)


@pytest.mark.parametrize("kind", ["normal", "bernoulli", "categorical"])
def test_log_prob_and_kl_match_distrax(kind):
    @jax.jit
    def evaluate_pair(x, y):
        (q, reference_q), (p, reference_p) = create_pair(kind, x), create_pair(kind, y)
        with jax.numpy_rank_promotion("raise"):
            z, log_q = q.sample_and_log_prob(KEY, (3, 4))
            actual = log_q, p.log_prob(z), kl_divergence(q, p)
        expected_kl = reference_q.kl_divergence(reference_p)
        return actual, (reference_q.log_prob(z), reference_p.log_prob(z), expected_kl)

    @settings(max_examples=25, derandomize=True, deadline=None)
    @given(st.lists(st.floats(-6, 6, width=32), min_size=24, max_size=24))
    def assert_match(numbers):
        assert_trees_close(*evaluate_pair(*np.reshape(numbers, (2, 2, 6))), 2e-4)

    assert_match()


def test_bernoulli_log_prob_is_smooth_at_logit_zero():
    gradient = jax.grad(lambda logit, z: Bernoulli(logit[None]).log_prob(z[None]))
    compute_derivatives = jax.jit(jax.value_and_grad(gradient))
    assert compute_derivatives(0.0, 0.0) == (-0.5, -0.25)
    assert compute_derivatives(0.0, 1.0) == (0.5, -0.25)


@jax.jit
@jax.value_and_grad
def compute_kl_to_uniform(logits):
    family = Bernoulli if logits.ndim == 1 else Categorical
    return kl_divergence(family(logits), family(jnp.zeros_like(logits)))


@pytest.mark.parametrize("logit", [-100.0, 100.0, np.inf])
def test_kl_is_finite_at_saturated_logits(logit):
    assert_trees_close(compute_kl_to_uniform(np.array([logit])), (np.log(2), np.zeros(1)))


def test_masked_class_has_zero_probability_and_zero_kl_gradient():
    expected = 0.435765, np.array([[-0.117502, 0, 0.117502]])
    assert_trees_close(compute_kl_to_uniform(np.array([[0, -np.inf, 0.5]])), expected)
    compute_log_prob = jax.jit(lambda logits, z: Categorical(logits).log_prob(z))
    assert compute_log_prob(np.array([[0, -np.inf]]), np.array([[0, 1]])) == -np.inf


def test_normal_log_prob_is_accurate_for_a_tiny_scale():
    sample = jax.jit(lambda key, loc, scale: Normal(loc, scale).sample_and_log_prob(key, 100_000))
    assert_mean(sample(KEY, np.ones(1), 1e-8)[1], 17.001742, 0.003)


def test_bfloat16_parameters_are_sampled_in_float32():
    @jax.jit
    def sample(key, logits, loc, scale):
        return Bernoulli(logits).sample(key, 10**6), Normal(loc, scale).sample(key, 10**5).max()

    bits, maximum = sample(KEY, *np.array([[-7], [0], [1]], jnp.bfloat16))
    assert_mean(bits, 1 / (1 + np.exp(7)), 5e-5)
    assert maximum > 3.5


def test_nested_structure_is_a_pytree_whose_log_prob_matches_its_draws():
    def create_joint():
        return Joint({"b": Bernoulli(jnp.ones((4, 2))), "a": Normal(jnp.zeros((4, 2)), 2.0)})

    def create_chain():
        inner = Chain(create_joint(), lambda z: Normal(z["a"] * z["b"], 0.5))
        return Chain(inner, lambda z: Bernoulli(z[0]["a"] + z[1]))

    @jax.jit
    def evaluate_without_flattening(z):
        q, joint = create_chain(), create_joint()
        return q.sample(KEY), q.log_prob(z), kl_divergence(joint, joint)

    z, log_q = jax.jit(lambda q: q.sample_and_log_prob(KEY))(jax.jit(create_chain)())
    assert_trees_close(evaluate_without_flattening(z), (z, log_q, np.zeros(4)))


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: Bernoulli(0.4), r"\(\.\.\., variables\)"),
        (lambda: Categorical(jnp.zeros(3)), "variables, classes"),
        (lambda: Bernoulli(jnp.zeros(3)).log_prob(jnp.zeros(1)), r"z has shape \(1,\)"),
        (
            lambda: Joint({"a": Bernoulli(jnp.zeros((2, 1))), "b": Bernoulli(jnp.zeros(2))}),
            "same examples",
        ),
        (
            lambda: Chain(Bernoulli(jnp.zeros(2)), lambda z: z).sample(KEY),
            "must be an mcvae distribution",
        ),
        (
            lambda: kl_divergence(Bernoulli(jnp.zeros(2)), Normal(jnp.zeros(2), 1.0)),
            "no closed-form",
        ),
        (
            lambda: kl_divergence(Bernoulli(jnp.zeros(2)), Bernoulli(jnp.zeros(1))),
            "latents of shape",
        ),
    ],
)
def test_invalid_arguments_raise(build, message):
    with pytest.raises((ValueError, TypeError), match=message):
        jax.eval_shape(build)


def test_import_loads_only_jax_and_numpy():
    packages = "flax", "optax", "scipy", "matplotlib", "orbax", "tensorflow_datasets"
    script = (
        f"import jax, sys; loaded = {{*sys.modules}}; import mcvae; print({{*{packages}}} & "
        f"({{*sys.modules}} - loaded))"
    )
    assert subprocess.check_output([sys.executable, "-c", script], cwd=ROOT, text=True) == "set()\n"
