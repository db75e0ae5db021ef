"""An f with a discontinuity or no gradient in z is rejected, or gets a score-function gradient."""

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as nd
import pytest
from helpers import KEY, assert_mean, assert_trees_close, map_over_keys
from scipy.special import expit
from scipy.stats import norm

import mcvae
from mcvae._core.derivative_guards import unwrap_runtime_errors

TABLE = jnp.array([1.0, -2.0])
LOC = np.float32([0.3])
ZERO = np.float32([0])
STEP_GRADIENT = 0.381388  # The derivative of P(z > 0) at LOC, which is norm.pdf(0.3).
GATE_WEIGHTS = jnp.array([1, -2, 0.5, 3, -1])
GATE_LOC = np.float32([0.5, -0.3, 1, 0, -1])


def compute_gradient(estimator, f, family, x=LOC, key=KEY, **options):
    return jax.grad(lambda x: estimator(key, f, family(x), 2, **options).value.sum())(x)


def trace_gradient(*args, **options):
    return jax.eval_shape(lambda: compute_gradient(*args, **options))


def compute_jitted_gradient(*args):
    return np.asarray(jax.jit(lambda key: compute_gradient(*args, key=key))(KEY))


def create_normal(loc):
    return mcvae.Normal(loc, 1.0)


def create_mixed(loc):
    return mcvae.Joint({"a": create_normal(loc), "b": mcvae.Bernoulli(jnp.zeros(1))})


def create_step_chain(family):
    """Returns a function from `loc` to a Chain whose link is a step function."""
    return lambda x: mcvae.Chain(create_normal(x), lambda z: family(jnp.where(z > 0, 30.0, -30.0)))


def look_up_table(z):
    return TABLE[z[0].astype(int)]


def compute_gate(z):
    values, indices = jax.lax.top_k(z, 2)
    return jax.nn.softmax(values) @ GATE_WEIGHTS[indices]


def compute_step_by_reference(z):
    reference = jax.new_ref(jnp.zeros(()))
    reference[...] = 1.0 * (z[0] > 0)
    return z[0] + reference[...]


def compute_step_by_callback(z):
    step = jax.pure_callback(lambda x: np.float32(x > 0), z[0], z[0], vmap_method="expand_dims")
    return jax.nn.relu(z[0]) + step


sign_with_custom_jvp = jax.custom_jvp(jnp.sign)
sign_with_custom_jvp.defjvps(lambda tangent, *_: tangent)

NO_GRADIENT = {
    "comparison": lambda z: z[0] > 0,
    "where": lambda z: jnp.where(z[0] > 0, 1.0, -1.0),
    "round": lambda z: jnp.round(z[0]) ** 2,
    "sign": lambda z: jnp.sign(z[0]),
    "integer": lambda z: z[0].astype(int) * 2.0,
    "lookup": lambda z: TABLE[jnp.argmax(jnp.append(z, 0))],
    "stop_gradient": lambda z: jax.lax.stop_gradient(z[0]),
    "cond": lambda z: jax.lax.cond(z[0] > 0, lambda: 1.0, lambda: 0.0),
    "loop": lambda z: jax.lax.fori_loop(0, 3, lambda i, total: total + (z[0] > i), 0.0),
    "jit": jax.jit(lambda z: jax.nn.relu(jnp.floor(z[0]))),
}
CONTINUOUS = {
    "piecewise_linear": lambda z: jnp.where(z[0] > 0, z[0], 0.1 * z[0]) + jnp.abs(z[0]),
    "sort": lambda z: jnp.sort(jnp.append(z, 0))[1],
    "interp": lambda z: jnp.interp(z[0], jnp.array([-9.0, 9.0]), TABLE),
    "delayed_carry": lambda z: jax.lax.fori_loop(0, 3, lambda _, c: (c[1], z[0]), (0.0, 0.0))[0],
}
DISCONTINUOUS = {
    "shifted_hinge": lambda z: jnp.where(z[0] > 0, z[0] + 1, 0),
    "gate": compute_gate,
    "reference": compute_step_by_reference,
    "straight_through": lambda z: (z + jax.lax.stop_gradient(jnp.round(z) - z))[0],
    "custom_jvp": lambda z: sign_with_custom_jvp(z[0]),
}
UNPROVED = {"where": DISCONTINUOUS["shifted_hinge"], "callback": compute_step_by_callback}
MIXED_ESTIMATORS = ["rloo", "nvil", "disarm", "local_expectation", "reinmax"]


@pytest.mark.parametrize("name", NO_GRADIENT)
def test_pathwise_rejects_f_without_gradient(name):
    def estimate(loc):
        return mcvae.pathwise(KEY, NO_GRADIENT[name], create_normal(loc), 4, chunk_size=2).value

    for derivative in (jax.grad(estimate), jax.grad(jax.jit(estimate)), jax.jacfwd(estimate)):
        with pytest.raises(ValueError, match=r"f has no gradient in z: .* Use rloo"):
            jax.eval_shape(derivative, LOC)


def test_pathwise_accepts_continuous_f():
    @jax.jit
    def compute_gradients(loc):
        return [
            compute_gradient(mcvae.pathwise, f, create_normal, loc) for f in CONTINUOUS.values()
        ]

    assert np.all(np.array(compute_gradients(np.float32([5]))) != 0)


@pytest.mark.parametrize("name", DISCONTINUOUS)
@pytest.mark.parametrize("estimator", [mcvae.pathwise, mcvae.iwae, mcvae.delta_method])
def test_pathwise_gradient_through_discontinuity_is_rejected_unless_unchecked(name, estimator):
    f, message = DISCONTINUOUS[name], r"f jumps in z, through \w+ at .*test_discontinuities.py:\d+"
    with pytest.raises(ValueError, match=message):
        trace_gradient(estimator, f, create_normal, GATE_LOC)
    assert trace_gradient(estimator, mcvae.unchecked(f), create_normal, GATE_LOC).shape == (5,)


def test_estimator_without_draws_class_rejects_discontinuity_eagerly():
    @mcvae.estimator(independent_examples=False)
    def standalone(key, f, q, num_samples=1):
        return mcvae.Estimate(jax.vmap(f)(q.sample(key, num_samples)).mean(0))

    with pytest.raises(ValueError, match="f jumps in z"):
        compute_gradient(standalone, DISCONTINUOUS["shifted_hinge"], create_normal)


def test_discontinuous_relaxed_control_variate_is_rejected():
    f = DISCONTINUOUS["shifted_hinge"]
    with pytest.raises(ValueError, match="f jumps in z"):
        trace_gradient(mcvae.rebar, f, mcvae.Bernoulli)
    relax = functools.partial(mcvae.relax, control=lambda p, s: p * f(s - 0.5), control_params=1.0)
    with pytest.raises(ValueError, match="control jumps in z"):
        trace_gradient(relax, jnp.sum, mcvae.Bernoulli)


def test_relaxation_accepts_surrogate_gradient_in_f():
    f = DISCONTINUOUS["custom_jvp"]
    assert compute_jitted_gradient(mcvae.straight_through, f, mcvae.Bernoulli) > 0


@pytest.fixture(scope="module")
def mixed_gradients():
    """Gradient samples for a mixed q, by (estimator name, f name), from one compiled program."""

    def compute_gradients(key):
        def differentiate(name, f, **options):
            return compute_gradient(mcvae.ESTIMATORS[name], f, create_mixed, ZERO, key, **options)

        gradients = {}
        for name, (f_name, f) in itertools.product(["rloo", "flip_cv"], UNPROVED.items()):
            gradients[name, f_name] = differentiate(name, lambda z, f=f: f(z["a"]) + z["b"][0])
        unchecked_f = mcvae.unchecked(lambda z: 1.0 * (z["a"][0] > 0) + 0.5 * z["a"][0])
        for name in MIXED_ESTIMATORS:
            gradients[name, "step"] = differentiate(name, lambda z: z["a"][0] > 0)
            gradients[name, "unchecked"] = differentiate(name, unchecked_f, reparameterize=False)
        return gradients

    return map_over_keys(compute_gradients, 200_000)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["rloo", "flip_cv"])
@pytest.mark.parametrize("f_name", UNPROVED)
def test_mixed_q_scores_part_that_is_not_proved_continuous(name, f_name, mixed_gradients):
    assert_mean(mixed_gradients[name, f_name], 0.5 + norm.pdf(0))


@pytest.mark.slow
@pytest.mark.parametrize("name", MIXED_ESTIMATORS)
@pytest.mark.parametrize(("f_name", "slope"), [("step", 0), ("unchecked", 0.5)])
def test_mixed_q_scores_discontinuous_part(name, f_name, slope, mixed_gradients):
    assert_mean(mixed_gradients[name, f_name], slope + norm.pdf(0))


def test_mixed_q_reparameterizes_continuous_part():
    def f(z):
        return z["a"][0] + look_up_table(z["b"])

    assert compute_jitted_gradient(mcvae.rloo, f, create_mixed) == 1


def compute_exact_gate_mean(loc):
    """Integrates `compute_gate` by quadrature over the two largest values."""
    nodes, weights = np.linspace(-7, 8, 1201), np.float64(GATE_WEIGHTS)
    gaps = nodes[:, None] - nodes
    area = (np.sign(gaps) + 1) / 2 * (nodes[1] - nodes[0]) ** 2
    softmax_area = area * expit(gaps)

    def compute_mean(loc):
        pdfs, cdfs, total = norm.pdf(nodes - loc[:, None]), norm.cdf(nodes - loc[:, None]), 0
        for i, j in itertools.permutations(range(5), 2):
            runner_up_density = pdfs[j] * np.delete(cdfs, [i, j], 0).prod(0)
            total += weights[j] * (pdfs[i] @ area @ runner_up_density)
            total += (weights[i] - weights[j]) * (pdfs[i] @ softmax_area @ runner_up_density)
        return total

    return np.array(list(map(compute_mean, loc)))


@pytest.mark.slow
def test_top_k_gate_in_mixed_q_has_unbiased_gradient():
    steps = 1e-3 * np.eye(5)
    upper, lower = np.split(compute_exact_gate_mean(GATE_LOC + np.concatenate([steps, -steps])), 2)
    exact = (upper - lower) / 2e-3
    np.testing.assert_allclose(exact, [0.094, -0.390, -0.071, 0.462, -0.096], atol=3e-3)
    sample_gradient = functools.partial(
        compute_gradient, mcvae.rloo, lambda z: compute_gate(z["a"]), create_mixed, GATE_LOC
    )
    assert_mean(map_over_keys(sample_gradient, 400_000), exact)


def test_derivative_that_does_not_pass_through_z_is_accepted():
    @jax.jit
    @jax.value_and_grad
    def estimate(scale):
        return mcvae.pathwise(KEY, lambda z: scale * (z[0] > 0), create_normal(LOC), 40_000).value

    assert_trees_close(estimate(1.0), (norm.cdf(0.3),) * 2, 4.5 * 0.0025)
    assert compute_jitted_gradient(mcvae.pathwise, lambda z: 1.0, create_normal) == 0


def test_suggested_estimator_is_unbiased_for_step_function():
    sample_gradient = functools.partial(
        compute_gradient, mcvae.rloo, NO_GRADIENT["comparison"], create_normal, LOC
    )
    assert_mean(map_over_keys(sample_gradient, 200_000), STEP_GRADIENT)


@pytest.mark.parametrize(
    "name",
    [
        *("rebar", "relax", "taylor", "muprop", "double_cv"),
        *("straight_through", "gumbel_softmax", "gumbel_rao", "reinmax"),
    ],
)
def test_estimator_that_differentiates_f_rejects_table_lookup(name):
    with pytest.raises(ValueError, match="no gradient in z"):
        trace_gradient(mcvae.ESTIMATORS[name], look_up_table, mcvae.Bernoulli)


@pytest.mark.slow
def test_relax_with_custom_control_accepts_table_lookup():
    relax = functools.partial(mcvae.relax, control=lambda p, s: p * s[0], control_params=-2.0)
    sample_gradient = functools.partial(
        compute_gradient, relax, look_up_table, mcvae.Bernoulli, LOC
    )
    assert_mean(map_over_keys(sample_gradient, 50_000), -3 * 0.244458)


def test_error_message_names_part():
    def create_joint(loc):
        return mcvae.Joint({"a": create_normal(loc), "b": create_normal(loc)})

    with pytest.raises(ValueError, match=r"no gradient in z\['b'\]"):
        trace_gradient(mcvae.pathwise, lambda z: z["a"][0] + (z["b"][0] > 0), create_joint)


@pytest.mark.slow
def test_discontinuity_in_link_or_layer_term_is_scored():
    def create_chain(loc):
        return mcvae.Chain(create_normal(loc), mcvae.Bernoulli)

    def sample_gradients(key):
        terms = [lambda z: z[0][0] > 0, lambda z: 0 * z[0][0]]
        step_chain = create_step_chain(mcvae.Bernoulli)
        return (
            compute_gradient(mcvae.rloo, lambda z: z[1][0], step_chain, key=key),
            compute_gradient(mcvae.nvil, terms, create_chain, key=key),
        )

    for gradients in map_over_keys(sample_gradients, 200_000):
        assert_mean(gradients, STEP_GRADIENT)


def test_pathwise_rejects_link_without_gradient():
    with pytest.raises(ValueError, match="a link of q has no gradient"):
        trace_gradient(mcvae.pathwise, lambda z: z[1][0], create_step_chain(create_normal))


@pytest.mark.slow
def test_relaxation_propagates_gradient_through_scored_part():
    def create_chain(logits):
        return mcvae.Chain(mcvae.Bernoulli(logits), create_normal)

    sample_gradient = functools.partial(
        compute_gradient, mcvae.straight_through, lambda z: z[1][0] > 0, create_chain, ZERO
    )
    assert_mean(map_over_keys(sample_gradient, 200_000), 0.25 * (norm.pdf(0) + norm.pdf(1)) / 2)


def test_pathwise_rejects_reparameterize_false():
    with pytest.raises(ValueError, match="cannot take reparameterize=False; use rloo"):
        trace_gradient(mcvae.pathwise, jnp.sum, create_normal, reparameterize=False)


def test_derivative_in_threshold_on_continuous_draw_is_rejected():
    def estimate(threshold, q):
        return mcvae.rloo(KEY, lambda z: z[0] > threshold, q).value

    for q in (create_normal(LOC), mcvae.wrap(nd.Normal(LOC), reparameterized=False)):
        with pytest.raises(ValueError, match="compares a parameter with the draw"):
            jax.eval_shape(jax.grad(functools.partial(estimate, q=q)), 0.5)
    assert jax.jit(jax.grad(lambda x: estimate(x, mcvae.Bernoulli(LOC))))(0.5) == 0
    gradient = jax.grad(lambda x: estimate(jax.lax.stop_gradient(x), create_normal(LOC)))
    assert jax.jit(gradient)(0.5) == 0


def test_derivative_in_threshold_on_noise_of_f_is_rejected():
    def estimate(threshold):
        def f(key, z):
            return z[0] * threshold * jax.random.bernoulli(key, threshold)

        return mcvae.rloo(KEY, f, mcvae.Bernoulli(LOC), has_key=True).value

    with pytest.raises(ValueError, match="compares a parameter with the draw"):
        jax.eval_shape(jax.grad(estimate), 0.5)


def test_support_check_in_log_prob_is_not_discontinuity():
    def estimate_entropy(high):
        q = mcvae.wrap(nd.Uniform(0.0, high))
        return mcvae.pathwise(KEY, lambda z: -q.log_prob(z), q).value

    assert jax.jit(jax.grad(estimate_entropy))(np.float32([2])) == pytest.approx(0.5)


@pytest.mark.slow
@pytest.mark.parametrize("estimator", [mcvae.iwae, mcvae.dreg])
def test_bound_is_rejected_if_particle_leaves_support(estimator):
    @jax.jit
    @jax.grad
    def compute_bound_gradient(loc):
        q = create_normal(loc)
        return estimator(KEY, lambda z: jax.scipy.stats.expon.logpdf(z[0]), q, 50).value

    assert np.asarray(compute_bound_gradient(LOC + 9)) < 0
    with (
        pytest.raises(ValueError, match="outside the support of log_joint"),
        unwrap_runtime_errors(),
    ):
        compute_bound_gradient(LOC).block_until_ready()
