"""The gradient of the ELBO loss, compared with enumeration, closed forms and NumPyro's."""

import itertools

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from helpers import KEY, assert_mean
from jax.flatten_util import ravel_pytree
from jax.scipy.stats import norm
from numpyro.contrib.control_flow import scan
from numpyro.contrib.module import flax_module
from numpyro.infer import SVI, Trace_ELBO, autoguide

import mcvae
from mcvae.numpyro import ELBO

X = jnp.array([0.5, -1.0, 2.0])
PARAMS = {
    "loc": 0.3,
    "scale": 0.7,
    "switch": -0.4,
    "logits": jnp.array([0.0, 0.8, -0.6]),
    "gain": 1.2,
}
NODES, WEIGHTS = np.polynomial.hermite_e.hermegauss(20)
BITS = jnp.array(list(itertools.product((0.0, 1.0), repeat=3)))


def vmap_gradient(loss, model, guide, params, keys):
    """Returns the flattened gradient of the ELBO with respect to `params`, for each of `keys`."""
    gradient = jax.grad(lambda params, key: -loss.loss(key, params, model, guide))
    return jax.vmap(lambda key: ravel_pytree(gradient(params, key))[0])(keys)


def sample_gradients(loss, model, guide, params=PARAMS, count=60_000):
    sample = jax.jit(lambda keys: vmap_gradient(loss, model, guide, params, keys))
    return np.asarray(sample(jax.random.split(KEY, count)))


def flatten(tree):
    return np.concatenate([np.ravel(leaf) for leaf in jax.tree.leaves(tree)])


def compute_bit_log_prob(z, logit):
    return z * logit - jax.nn.softplus(logit)


class Program:
    """A global Normal, an optional global bit, and one bit for each of three data points.

    `coupling` makes the entries of the plate dependent, through a term inside or outside it.
    """

    def __init__(self, subsample=None, global_bit=False, coupling=None):
        self.subsample, self.global_bit, self.coupling = subsample, global_bit, coupling

    def compute_means(self, gain, shift, switch, z):
        return gain * (jnp.roll(z, 1) if self.coupling == "inside" else z) + shift + switch

    def model(self):
        shift, gain = numpyro.sample("shift", dist.Normal()), numpyro.param("gain", 1.0)
        switch = numpyro.sample("s", dist.Bernoulli(0.5)) if self.global_bit else 0
        with numpyro.plate("data", 3, self.subsample) as indices:
            z = numpyro.sample("z", dist.Bernoulli(logits=0.3))
            numpyro.sample(
                "x", dist.Normal(self.compute_means(gain, shift, switch, z)), obs=X[indices]
            )
        if self.coupling == "outside":
            numpyro.factor("penalty", -(z.sum() ** 2))

    def guide(self):
        loc, scale = numpyro.param("loc", 0.0), numpyro.param("scale", 1.0)
        shift = numpyro.sample("shift", dist.Normal(loc, scale))
        if self.global_bit:
            numpyro.sample("s", dist.Bernoulli(logits=numpyro.param("switch", 0.0)))
        logits = numpyro.param("logits", jnp.zeros(3))
        with numpyro.plate("data", 3, self.subsample) as indices:
            numpyro.sample("z", dist.Bernoulli(logits=logits[indices] + shift / 2))

    def compute_exact(self, p, bound=False):
        def compute_conditional(noise, switch):
            shift = p["loc"] + p["scale"] * noise
            log_q = compute_bit_log_prob(BITS, p["logits"] + shift / 2)
            means = jax.vmap(lambda z: self.compute_means(p["gain"], shift, switch, z))(BITS)
            log_w = compute_bit_log_prob(BITS, 0.3) + norm.logpdf(X, means) - log_q
            probs = jnp.exp(log_q.sum(1))
            local = probs @ (log_w.sum(1) - (self.coupling == "outside") * BITS.sum(1) ** 2)
            if bound:  # Two particles for each data point.
                local = (
                    probs @ (jnp.logaddexp(log_w[None], log_w[:, None]) - np.log(2)).sum(2) @ probs
                )
            return local + norm.logpdf(shift) - norm.logpdf(shift, p["loc"], p["scale"])

        def compute_elbo(switch):
            return jax.vmap(compute_conditional, (0, None))(NODES, switch) @ WEIGHTS / WEIGHTS.sum()

        if not self.global_bit:
            return compute_elbo(0)
        log_q = compute_bit_log_prob(jnp.arange(2.0), p["switch"])
        return jnp.exp(log_q) @ (jnp.stack([compute_elbo(0), compute_elbo(1)]) - np.log(2) - log_q)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("rloo", {}),
        pytest.param("disarm", {"subsample": 2}, marks=pytest.mark.slow),
        pytest.param("flip_cv", {"global_bit": True}, marks=pytest.mark.slow),
        pytest.param("rebar", {}, marks=pytest.mark.slow),
        pytest.param("rloo", {"coupling": "inside"}, marks=pytest.mark.slow),
        pytest.param("disarm", {"coupling": "outside"}, marks=pytest.mark.slow),
        pytest.param("vimco", {"subsample": 2}, marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_gradient_matches_enumeration(name, options):
    program, counts = Program(**options), {"num_particles": 2} if name == "vimco" else {}
    exact = jax.jit(jax.grad(lambda p: program.compute_exact(p, bool(counts))))(PARAMS)
    gradients = sample_gradients(
        ELBO(mcvae.ESTIMATORS[name], **counts), program.model, program.guide
    )
    assert_mean(gradients, flatten(exact), 0.04)


@pytest.mark.slow
def test_gradient_variance_is_independent_of_the_plate_size():
    def compute_variance(size):
        def model():
            with numpyro.plate("data", size):
                z = numpyro.sample("z", dist.Categorical(logits=jnp.zeros(2)))
                numpyro.sample("x", dist.Normal(jnp.array([0.0, 3.0])[z]), obs=jnp.ones(size))

        def guide():
            with numpyro.plate("data", size):
                numpyro.sample("z", dist.Categorical(logits=numpyro.param("logits")))

        gradients = sample_gradients(
            ELBO(mcvae.rloo), model, guide, {"logits": jnp.zeros((size, 2))}, 4000
        )
        assert_mean(gradients.reshape(-1, 2), np.array([0.375, -0.375]), 0.01)
        return gradients.var(0).mean()

    assert compute_variance(100) == pytest.approx(compute_variance(2), rel=0.1)


@pytest.mark.slow
def test_masks_nested_plates_integers_and_other_families_are_unbiased():
    mask = jnp.array([True, False, True])

    def model():
        with numpyro.plate("data", 3, dim=-1):
            count = numpyro.sample("count", dist.Poisson(2.0))
            with numpyro.plate("pair", 2, dim=-2), numpyro.handlers.mask(mask=mask):
                z = numpyro.sample("z", dist.Bernoulli(0.5))
            numpyro.factor("f", X[z].sum(0) + X * count)

    def guide():
        with numpyro.plate("data", 3, dim=-1):
            numpyro.sample("count", dist.Poisson(numpyro.param("rate")))
            with numpyro.plate("pair", 2, dim=-2), numpyro.handlers.mask(mask=mask):
                numpyro.sample("z", dist.Bernoulli(logits=numpyro.param("logits")))

    def compute_exact(p):
        probs, rate = jax.nn.sigmoid(p["logits"]), p["rate"]
        entropy = -probs * jnp.log(probs) - (1 - probs) * jnp.log1p(-probs)
        count_terms = X * rate - (rate * jnp.log(rate / 2) + 2 - rate)
        return (2 * (probs * (X[1] - X[0]) + mask * entropy) + count_terms).sum()

    params = {"logits": PARAMS["logits"], "rate": jnp.array([1.0, 2.0, 0.5])}
    gradients = sample_gradients(ELBO(mcvae.rloo), model, guide, params)
    assert_mean(gradients, flatten(jax.jit(jax.grad(compute_exact))(params)), 0.03)


def hierarchical_model():
    mean, scale = numpyro.sample("mean", dist.Normal()), numpyro.sample("scale", dist.Gamma(3.0))
    with numpyro.plate("groups", 3):
        effect = numpyro.sample("effect", dist.Normal(mean, scale))
        numpyro.sample("x", dist.Normal(effect), obs=X)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "name"),
    [("AutoNormal", "stl"), ("AutoMultivariateNormal", "pathwise"), ("AutoDelta", "rloo")],
)
def test_autoguide_gradient_matches_trace_elbo(kind, name):
    loss = ELBO(mcvae.ESTIMATORS[name])

    @jax.jit  # Includes `svi.init`, because an autoguide stores the arrays that it computes there.
    def sample_pairs(keys):
        guide = getattr(autoguide, kind)(hierarchical_model)
        svi = SVI(hierarchical_model, guide, numpyro.optim.Adam(0.1), loss)
        params = svi.get_params(svi.init(KEY))
        return [
            vmap_gradient(x, hierarchical_model, guide, params, keys) for x in (loss, Trace_ELBO())
        ]

    actual, expected = jax.device_get(sample_pairs(jax.random.split(KEY, 300_000)))
    assert_mean(actual - expected, 0.0, 0.005 * np.abs(expected.mean(0)).max())


@pytest.mark.slow
def test_autoguide_list_combines_continuous_and_discrete_guides():
    program = Program()

    def discrete_guide():
        with numpyro.plate("data", 3):
            logits = numpyro.param("logits", PARAMS["logits"])
            return {"z": numpyro.sample("z", dist.Bernoulli(logits=logits))}

    def manual_guide():
        numpyro.sample("shift", dist.Normal(*map(numpyro.param, names)))
        discrete_guide()

    def compute_exact(p):
        loc, scale, probs = *(p[name] for name in names), jax.nn.sigmoid(p["logits"])
        error = (X - p["gain"] * probs - loc) ** 2 + p["gain"] ** 2 * probs * (1 - probs) + scale**2
        bit_terms = (
            compute_bit_log_prob(probs, 0.3) - compute_bit_log_prob(probs, p["logits"]) - error / 2
        )
        return bit_terms.sum() + jnp.log(scale) - (loc**2 + scale**2) / 2

    shift_model = numpyro.handlers.block(numpyro.handlers.seed(program.model, 0), hide=["z", "x"])
    guide, loss = autoguide.AutoGuideList(shift_model), ELBO(mcvae.rloo)
    guide.append(autoguide.AutoNormal(shift_model))
    guide.append(discrete_guide)
    svi = SVI(program.model, guide, numpyro.optim.Adam(0.1), loss)
    params, names = svi.get_params(svi.init(KEY)), ("shift_auto_loc", "shift_auto_scale")
    actual, expected = (
        sample_gradients(loss, program.model, q, params) for q in (guide, manual_guide)
    )
    assert_mean(actual - expected, 0.0, 0.03)
    assert_mean(actual, flatten(jax.jit(jax.grad(compute_exact))(params)))


class Decoder(nn.Module):
    @nn.compact
    def __call__(self, z):
        return nn.BatchNorm(use_running_average=False)(nn.Dense(1)(z))


@pytest.mark.parametrize("name", ["nvil", pytest.param("relax", marks=pytest.mark.slow)])
def test_svi_updates_estimator_state_and_controls_with_a_flax_module(name):
    def model(x):
        decoder = flax_module("decoder", Decoder(), input_shape=(3, 2), mutable=["batch_stats"])
        with numpyro.plate("data", 3):
            z = numpyro.sample("z", dist.Bernoulli(0.5).expand([2]).to_event(1))
            numpyro.sample("x", dist.Normal(decoder(z)[:, 0]), obs=x)

    def guide(x):
        with numpyro.plate("data", 3):
            logits = numpyro.param("logits", jnp.zeros((3, 2)))
            numpyro.sample("z", dist.Bernoulli(logits=logits).to_event(1))

    svi = SVI(model, guide, numpyro.optim.Adam(0.02), ELBO(mcvae.ESTIMATORS[name]))
    initial_state = jax.jit(svi.init)(KEY, X)
    result = svi.run(KEY, 300, X, progress_bar=False, init_state=initial_state)
    losses = np.asarray(result.losses)
    assert losses[-50:].mean() < losses[:20].mean()
    before, after = (
        {**svi.get_params(s), **s.mutable_state} for s in (initial_state, result.state)
    )
    for key in ("decoder$state", "mcvae$state" if name == "nvil" else "mcvae$controls"):
        assert (flatten(before[key]) != flatten(after[key])).any()


def scanning_guide():
    scan(lambda _, __: (None, numpyro.sample("z", dist.Normal())), None, None, 3)


@pytest.mark.parametrize(
    ("loss", "model", "guide", "message"),
    [
        (ELBO(), Program().model, Program().guide, "pathwise cannot handle bernoulli"),
        (ELBO(), hierarchical_model, lambda: None, "'mean' is not in the guide"),
        (ELBO(), scanning_guide, scanning_guide, "use mcvae.Scan"),
        (ELBO(mcvae.vimco), Program(2, coupling="outside").model, Program(2).guide, "subsample"),
    ],
)
def test_unsupported_program_raises(loss, model, guide, message):
    with pytest.raises(mcvae.UsageError, match=message):
        jax.eval_shape(lambda: loss.loss(KEY, PARAMS, model, guide))


@pytest.mark.parametrize("family", [dist.CategoricalLogits, dist.BernoulliLogits])
def test_relaxation_raises_if_the_model_only_compares_a_draw(family):
    def guide():
        numpyro.sample("z", family(numpyro.param("logits")))

    def model():
        numpyro.factor("f", jnp.where(numpyro.sample("z", family(jnp.zeros(3))), 2.0, 5.0))

    with pytest.raises(mcvae.UsageError, match="no gradient"):
        sample_gradients(ELBO(mcvae.gumbel_softmax), model, guide, count=1)
