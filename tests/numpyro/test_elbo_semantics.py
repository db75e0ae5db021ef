"""The ELBO loss has the semantics of NumPyro's losses, or raises an error."""

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from flax import nnx
from helpers import KEY, assert_mean, map_over_keys
from jax.extend.core import jaxpr_as_fun
from numpyro import handlers
from numpyro.contrib.control_flow import scan
from numpyro.contrib.module import nnx_module
from numpyro.infer import SVI, RenyiELBO, Trace_ELBO, autoguide
from numpyro.primitives import mutable
from scipy.stats import multivariate_normal, norm

import mcvae
from mcvae.numpyro import ELBO

X = np.array([0.5, -1.0, 2.0])
TIMES, SERIES = np.arange(-2.0, 3.0), np.array([0.1, 1.8, 2.2, 1.9, 2.1])


def sample_values_and_gradients(loss, model, guide, x, count):
    """Returns `count` estimates of (loss, gradient) for a program whose only parameter is "x"."""
    estimate = jax.value_and_grad(lambda x, key: loss.loss(key, {"x": x}, model, guide))
    return map_over_keys(lambda key: jnp.stack(estimate(x, key)), count)


def evaluate_with_gradient(function, x, *args):
    """Returns `function(x, *args)` and its derivative, by central differences in float64."""
    difference = function(x + 1e-5, *args) - function(x - 1e-5, *args)
    return np.array([function(x, *args), difference / 2e-5])


def create_change_point(with_bits):
    def sample_bits():
        if with_bits:
            with numpyro.plate("bits", 2):
                numpyro.sample("bit", dist.Bernoulli(0.5))

    def model():
        tau = numpyro.sample("tau", dist.Normal(0, 2))
        sample_bits()
        numpyro.sample("y", dist.Normal(jnp.where(tau > TIMES, 0.0, 2.0)).to_event(1), obs=SERIES)

    def guide():
        numpyro.sample("tau", dist.Normal(numpyro.param("x"), 1.0))
        sample_bits()

    return model, guide


@pytest.mark.parametrize(
    ("name", "with_bits"),
    [
        ("rloo", False),
        ("flip_cv", False),
        pytest.param("rloo", True, marks=pytest.mark.slow),
        pytest.param("flip_cv", True, marks=pytest.mark.slow),
    ],
)
def test_change_point_gets_a_score_gradient(name, with_bits):
    def compute_loss(loc):
        probs = norm.cdf(loc - TIMES)  # Of each time being before the change point.
        fit = probs * norm.logpdf(SERIES) + (1 - probs) * norm.logpdf(SERIES, 2.0)
        return np.log(2.0) + (1 + loc**2) / 8 - 0.5 - fit.sum()

    loss = ELBO(mcvae.ESTIMATORS[name])
    draws = sample_values_and_gradients(loss, *create_change_point(with_bits), 0.3, 60_000)
    assert_mean(draws, evaluate_with_gradient(compute_loss, 0.3), 0.015)


def test_pathwise_raises_for_a_change_point():
    with pytest.raises(mcvae.UsageError, match="jumps in z"):
        sample_values_and_gradients(ELBO(), *create_change_point(False), 0.3, 1)


@pytest.mark.slow
def test_discontinuity_in_a_local_latent_raises_with_a_global_latent():
    def sample_latents():
        numpyro.sample("shift", dist.Normal())
        return sample_in_plate(dist.Normal(numpyro.param("x")))

    def model():
        z = sample_latents()
        with numpyro.plate("data", 3):
            numpyro.factor("f", z + (z > 0))

    with pytest.raises(mcvae.UsageError, match="jumps in z"):
        sample_values_and_gradients(ELBO(mcvae.stl), model, sample_latents, 0.3, 1)
    assert np.isfinite(
        sample_values_and_gradients(ELBO(mcvae.stl), mcvae.unchecked(model), sample_latents, 0.3, 1)
    ).all()


def test_parameter_compared_with_a_global_latent_raises():
    def sample_latents():
        with numpyro.plate("bits", 2):
            numpyro.sample("bit", dist.Bernoulli(0.5))
        return numpyro.sample("tau", dist.Normal())

    def model():
        numpyro.factor("f", 1.0 * (sample_latents() > numpyro.param("x")))

    with pytest.raises(mcvae.UsageError, match="compares a parameter with the draw"):
        sample_values_and_gradients(ELBO(mcvae.rloo), model, sample_latents, 0.3, 1)


@pytest.mark.slow
def test_standard_densities_are_not_reported_as_discontinuous():
    def model():
        loc = numpyro.sample("loc", dist.TruncatedNormal(1.0, low=0.0))
        weights = numpyro.sample("weights", dist.Dirichlet(jnp.ones(2)))
        factor = numpyro.sample("factor", dist.LKJCholesky(2))
        mixture = dist.MixtureSameFamily(
            dist.Categorical(weights), dist.Gamma(jnp.array([1.0, 3.0]))
        )
        rate, prob = numpyro.sample("rate", mixture), numpyro.sample("prob", dist.Uniform())
        ordered_prior = dist.ImproperUniform(dist.constraints.ordered_vector, (), (2,))
        cutpoints = numpyro.sample("cutpoints", ordered_prior)
        observed = [
            (dist.TruncatedNormal(loc, rate, low=0.0, high=3.0), 1.0),
            (dist.StudentT(rate, loc), 1.0),
            (dist.Laplace(loc), 1.0),
            (dist.VonMises(loc, rate), 1.0),
            (dist.Beta(loc, rate), 0.5),
            (dist.Weibull(loc, rate), 0.5),
            (dist.Binomial(5, prob), 2),
            (dist.Bernoulli(prob), 1),
            (dist.NegativeBinomial2(loc, rate), 2),
            (dist.ZeroInflatedPoisson(prob, rate), 0),
            (dist.OrderedLogistic(loc, cutpoints), 1),
            (dist.MultivariateNormal(weights, scale_tril=factor), X[:2]),
            (dist.MultivariateNormal(weights, rate * jnp.eye(2)), X[:2]),
        ]
        for index, (family, value) in enumerate(observed):
            numpyro.sample(f"y{index}", family, obs=jnp.asarray(value))

    svi = SVI(model, autoguide.AutoNormal(model), numpyro.optim.Adam(0.1), ELBO())
    assert np.isfinite(jax.jit(lambda key: svi.update(svi.init(key)))(KEY)[1])


@pytest.mark.slow
def test_model_with_a_scan_matches_trace_elbo():
    def model():
        def step(last, y):
            z = numpyro.sample("z", dist.Normal(last))
            numpyro.sample("y", dist.Normal(z), obs=y)
            return z, None

        scan(step, 0.0, X)

    def guide():
        numpyro.sample("z", dist.Normal(numpyro.param("x") * jnp.ones(3), 0.5))

    def compute_exact(x):
        squares = x**2 + 0.25 + 2 * 0.5 + ((X - x) ** 2 + 0.25).sum()
        return squares / 2 + 1.5 * np.log(2 * np.pi) - 3 * (0.5 + np.log(0.5))

    exact = evaluate_with_gradient(compute_exact, -0.5)
    for loss in (ELBO(), Trace_ELBO()):
        assert_mean(sample_values_and_gradients(loss, model, guide, -0.5, 20_000), exact, 0.02)


def sample_in_plate(family):
    with numpyro.plate("data", 3):
        return numpyro.sample("z", family)


@pytest.mark.parametrize(
    ("guide", "message"),
    [
        (lambda: numpyro.sample("z", dist.Normal()), "shapes disagree at site 'z'"),
        (lambda: numpyro.sample("z", dist.Normal(jnp.zeros(3)).to_event(1)), "event_dims disagree"),
    ],
)
def test_guide_shape_mismatch_raises_as_in_numpyro(guide, message):
    def model():
        sample_in_plate(dist.Normal())

    for loss, error in ((Trace_ELBO(), ValueError), (ELBO(), mcvae.UsageError)):
        with pytest.raises(error, match=message):
            jax.eval_shape(functools.partial(loss.loss, KEY, {}, model, guide))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["pathwise", "stl"])
@pytest.mark.parametrize("use_handler", [False, True])
def test_observed_site_keeps_its_value(name, use_handler):
    def model():
        z = numpyro.sample("z", dist.Normal(), obs=None if use_handler else 2.0)
        numpyro.sample("y", dist.Normal(z), obs=1.0)

    def guide():
        numpyro.sample("z", dist.Normal(0, numpyro.param("x")))

    conditioned = handlers.condition(model, {"z": 2.0}) if use_handler else model
    with pytest.warns(UserWarning, match="vars in guide but not model"):
        draws = sample_values_and_gradients(
            ELBO(mcvae.ESTIMATORS[name]), conditioned, guide, 1.0, 40_000
        )
    entropy = 0.5 * np.log(2 * np.pi * np.e)
    assert_mean(draws, np.array([-norm.logpdf(2.0) - norm.logpdf(1.0) - entropy, -1]), 0.01)


@pytest.mark.parametrize("estimator", [mcvae.rloo, mcvae.exact])
def test_second_derivative_through_a_discrete_site_raises(estimator):
    def compute_loss(x):
        def guide():
            sample_in_plate(dist.Bernoulli(logits=x * X))

        return ELBO(estimator).loss(KEY, {}, lambda: sample_in_plate(dist.Bernoulli(0.3)), guide)

    with pytest.raises(mcvae.UsageError, match="first derivatives only"):
        jax.eval_shape(jax.hessian(compute_loss), 0.5)


def create_weighted_program(weight):
    def model():
        with numpyro.plate("data", 3):
            with handlers.scale(scale=weight):
                z = numpyro.sample("z", dist.Normal())
            numpyro.sample("y", dist.Normal(z), obs=X)

    def guide():
        with numpyro.plate("data", 3), handlers.scale(scale=weight):
            numpyro.sample("z", dist.Normal(numpyro.param("x"), 0.8))

    return model, guide


def compute_two_particle_bound(compute_log_weight):
    """Returns the bound per entry of the last axis, by quadrature over two normal variables."""
    nodes, weights = np.polynomial.hermite_e.hermegauss(40)
    weights, log_weights = weights / weights.sum(), compute_log_weight(nodes[:, None])
    bounds = np.logaddexp(log_weights[:, None], log_weights[None]) - np.log(2)
    return np.einsum("i,j,ijk->k", weights, weights, bounds)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["stl", "dreg", "iwae"])
def test_traced_kl_weight_matches_the_numpyro_objective(name):
    particles = 1 if name == "stl" else 2
    loss = ELBO(mcvae.ESTIMATORS[name], **({} if name == "stl" else {"num_particles": 2}))

    def compute_exact(loc, weight):
        def compute_log_weight(noise):
            z = loc + 0.8 * noise
            return norm.logpdf(X, z) + weight * (norm.logpdf(z) - norm.logpdf(z, loc, 0.8))

        if particles == 2:
            return -compute_two_particle_bound(compute_log_weight).sum()
        return -compute_log_weight(np.array([[-1.0], [1.0]])).mean(0).sum()  # It is quadratic.

    @functools.partial(jax.jit, static_argnums=0)
    def sample_estimates(loss, weight, keys):
        def estimate(key):
            value_and_grad = jax.value_and_grad(
                lambda x: loss.loss(key, {"x": x}, *create_weighted_program(weight))
            )
            return jnp.stack(value_and_grad(-0.3))

        return jax.vmap(estimate)(keys)

    keys = jax.random.split(KEY, 40_000)
    for weight in (0.0, 0.1):
        exact = evaluate_with_gradient(compute_exact, -0.3, weight)
        assert_mean(sample_estimates(loss, weight, keys), exact, 0.015)
    if name == "iwae":
        assert_mean(sample_estimates(RenyiELBO(), 0.1, keys), exact, 0.015)


@pytest.mark.slow
def test_bound_is_computed_per_entry_for_one_global_draw():
    def model():
        shift = numpyro.sample("shift", dist.Normal())
        with numpyro.plate("data", 3):
            numpyro.sample("y", dist.Normal(numpyro.sample("z", dist.Normal(shift))), obs=X)

    def guide():
        numpyro.sample("shift", dist.Normal(numpyro.param("x"), 0.5))
        sample_in_plate(dist.Normal())

    def compute_bound(loc):
        def compute_conditional(shift):
            local = compute_two_particle_bound(
                lambda z: norm.logpdf(X, z) + norm.logpdf(z, shift) - norm.logpdf(z)
            )
            return local.sum() + norm.logpdf(shift) - norm.logpdf(shift, loc, 0.5)

        nodes, weights = np.polynomial.hermite_e.hermegauss(20)
        return np.average(
            [compute_conditional(loc + 0.5 * node) for node in nodes], weights=weights
        )

    exact = evaluate_with_gradient(compute_bound, -0.5)
    draws = sample_values_and_gradients(
        ELBO(mcvae.iwae, num_particles=2), model, guide, -0.5, 40_000
    )
    assert_mean(-draws, exact, 0.02)
    assert exact[0] < multivariate_normal(np.zeros(3), 1 + 2 * np.eye(3)).logpdf(X)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["rloo", "exact", "flip_cv"])
def test_mutable_state_keeps_its_dtypes_and_values(name):
    network = nnx.Sequential(nnx.Linear(1, 1, rngs=nnx.Rngs(0)), nnx.Dropout(0.5, rngs=nnx.Rngs(1)))

    def model():
        state = mutable("state", {"constant": jnp.uint32(123456789), "steps": jnp.int32(2**24)})
        state["steps"] += 1
        decoder = nnx_module("decoder", network)
        with numpyro.plate("data", 3):
            z = numpyro.sample("z", dist.Bernoulli(0.5))
            numpyro.sample("y", dist.Normal(decoder(1.0 * z[:, None])[:, 0]), obs=X)

    def guide():
        sample_in_plate(dist.Bernoulli(logits=numpyro.param("logits", jnp.zeros(3))))

    svi = SVI(model, guide, numpyro.optim.Adam(0.1), ELBO(mcvae.ESTIMATORS[name]))
    initial_state = svi.init(KEY)
    final_state = svi.run(KEY, 3, init_state=initial_state, progress_bar=False).state
    before, after = initial_state.mutable_state, final_state.mutable_state
    assert after["state"] == {"constant": 123456789, "steps": before["state"]["steps"] + 3}
    counts = [x["decoder$state"]["state"]["layers"][1]["rngs"]["count"] for x in (before, after)]
    assert counts[1] == counts[0] + 3


def create_chain(length):
    """A Markov chain of scalar bits, with one parameter for each."""

    def model():
        bits = [numpyro.sample(f"z{i}", dist.Bernoulli(0.5)) for i in range(length)]
        numpyro.factor("f", jnp.sin(sum((i + 1) * bit for i, bit in enumerate(bits)) / 3))

    def guide():
        logits, bit = numpyro.param("x"), 0.0
        for i in range(length):
            bit = numpyro.sample(f"z{i}", dist.Bernoulli(logits=logits[i] + bit))

    return model, guide


PER_SITE_ESTIMATORS = ["flip_cv", "disarm", "local_expectation", "rebar"]


@functools.cache
def trace_chain_gradient(name, length):
    """Returns the jaxpr that maps (logits, key) to the gradient of the loss."""

    def compute_loss(x, key):
        return ELBO(mcvae.ESTIMATORS[name]).loss(key, {"x": x}, *create_chain(length))

    return jax.make_jaxpr(jax.grad(compute_loss))(np.zeros(length), KEY)


@pytest.mark.slow
@pytest.mark.parametrize("name", PER_SITE_ESTIMATORS)
def test_jaxpr_size_is_linear_in_the_number_of_sites(name):
    assert len(trace_chain_gradient(name, 8).eqns) < 2.05 * len(trace_chain_gradient(name, 4).eqns)


@pytest.mark.slow
@pytest.mark.parametrize("name", PER_SITE_ESTIMATORS)
def test_gradient_of_many_sites_matches_enumeration(name):
    outcomes = np.array(list(itertools.product((0.0, 1.0), repeat=4)))
    x = np.array([0.5, -1.0, 1.5, 0.2])

    def compute_exact(step, direction):
        logits = x + step * direction + np.pad(outcomes[:, :-1], ((0, 0), (1, 0)))
        log_q = (outcomes * logits - np.logaddexp(0, logits)).sum(1)
        return -np.exp(log_q) @ (np.sin(outcomes @ np.arange(1, 5) / 3) - log_q)

    exact = [evaluate_with_gradient(compute_exact, 0.0, direction)[1] for direction in np.eye(4)]
    gradient = jaxpr_as_fun(trace_chain_gradient(name, 4))
    assert_mean(map_over_keys(lambda key: gradient(jnp.float32(x), key)[0], 200_000), exact)
