import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import KEY, assert_mean, assert_trees_close, map_over_keys
from jax.flatten_util import ravel_pytree
from scipy import stats
from user_code import Linear

import mcvae
from examples.semi_supervised import M2
from mcvae import models, runs, training
from mcvae.objectives import ELBO, CustomObjective, Variables

ROWS = np.float32(np.random.default_rng(0).normal(size=(400, 2)) @ [[2, 1, 0], [0, 1, 1]])
ROWS += np.random.default_rng(1).normal(size=ROWS.shape).astype("f")


def test_five_method_model_trains_and_evaluates_on_a_pytree():
    batch = {"left": ROWS[:, :1], "right": (ROWS[:, 1], ROWS[:, 2:])}
    fitted = training.fit(ELBO(Linear()), batch, 1500, 100, training.adam(0.03, 1500))
    params, evaluator = fitted.state.params, training.Evaluator(Linear(), batch)
    weights = np.float64(params["down"])
    exact = stats.multivariate_normal(cov=weights.T @ weights + np.eye(3)).logpdf(ROWS)
    optimum = stats.multivariate_normal(cov=ROWS.T @ ROWS / len(ROWS)).logpdf(ROWS).mean()
    assert optimum - 0.05 < exact.mean() < optimum
    result = evaluator.importance_sampling(params, 3, proposal="laplace")
    np.testing.assert_allclose(result.log_likelihood, exact, atol=3e-3)
    assert exact.mean() - 0.1 < evaluator.elbo(params, 0, 20)["elbo"].value < exact.mean() + 0.01
    metrics = fitted.metrics
    assert_trees_close(metrics["reconstruction"] - metrics["kl"], fitted.history, 1e-4)


def make_vae(cls=models.VAE, **settings):
    statistics = mcvae.data.from_arrays(ROWS).describe()
    config = runs.TrainConfig(likelihood="gaussian", hidden=(), **{"latent_size": 2} | settings)
    model = config.build_model(statistics)
    return cls(**{field.name: getattr(model, field.name) for field in dataclasses.fields(model)})


class ShiftedPriorVAE(models.VAE):
    def log_prior(self, params, x, z):
        return super().log_prior(params, x, z) - 100


@pytest.mark.slow
@pytest.mark.parametrize(
    ("estimator", "settings"),
    [(mcvae.pathwise, {}), (mcvae.nvil, {"latent": "bernoulli", "latent_size": (2, 2)})],
    ids=["exact-kl", "layered"],
)
def test_overridden_prior_affects_training_and_evaluation(estimator, settings):
    def compute_elbos(model):
        objective = ELBO(model, estimator, 5000)

        @jax.jit
        def init_and_estimate(x):
            variables = objective.init(KEY)
            return variables.params, objective(variables, KEY, x).value.mean()

        params, value = init_and_estimate(ROWS[:4])
        return np.array([value, training.Evaluator(model, ROWS[:4]).elbo(params)["elbo"].value])

    gaps = compute_elbos(make_vae(**settings)) - compute_elbos(
        make_vae(ShiftedPriorVAE, **settings)
    )
    np.testing.assert_allclose(gaps, 100, atol=0.2)


def override_methods(**methods):
    return type("Overridden", (Linear,), methods)()


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (
            make_vae(type("CustomVAE", (models.VAE,), {"log_joint": lambda *_: 0})),
            "overrides log_joint",
        ),
        (override_methods(log_prior=None), r"needs a method log_prior\(params, x, z\)"),
        (
            override_methods(posterior=lambda self, params, x: 0),
            r"posterior\(params, x, key=None\)",
        ),
        (override_methods(init=lambda self, key: [key]), "dict of named groups"),
        (
            override_methods(init=lambda self, key: {"f": jnp.tanh}),
            r"params\['f'\] is not an array",
        ),
        (
            override_methods(posterior=lambda self, params, x, key=None: x),
            "must return an mcvae distrib",
        ),
        (
            override_methods(log_prior=lambda self, params, x, z: -(z**2)),
            r"returned shape \(3, 2\)",
        ),
        (
            override_methods(log_prior=lambda self, p, x, z: -((z - z.mean(0)) ** 2).sum(1)),
            "couples",
        ),
        (
            override_methods(prior_distribution=lambda *_: mcvae.Normal(jnp.zeros(2), 2.0)),
            "disagree",
        ),
    ],
)
def test_invalid_model_raises(model, message):
    with pytest.raises((TypeError, ValueError), match=message):
        training.fit(ELBO(model), ROWS, 1)


def test_objective_that_drops_estimator_state_raises():
    def rule(elbo, *arguments):
        return mcvae.Estimate(elbo(*arguments).value)

    with pytest.raises(ValueError, match="dropped its estimator's state"):
        training.fit(CustomObjective(ELBO(Linear(), mcvae.nvil), rule), ROWS, 1)


def test_arrays_of_different_lengths_raise():
    with pytest.raises(ValueError, match="must hold the same examples"):
        training.fit(ELBO(Linear()), (ROWS[:, :1], ROWS[1:, 1:]), 1)


@pytest.mark.slow
def test_m2_gradient_marginalizes_the_label():
    bits = np.uint8(255 * (ROWS[:12] > 0))
    model = M2(mcvae.data.from_arrays(bits, train_labels=np.arange(12) % 3).describe(), 4, 1)
    params = jax.jit(model.init)(KEY)
    x = jax.jit(model.observe)(KEY, {"x": bits[:2], "label": np.array([-1, 2])})
    weights = stats.norm.pdf(nodes := np.linspace(-6, 6, 10_001))

    def compute_exact(params):
        q = model.posterior(params, x)

        def compute_term(label, node):
            label = jnp.broadcast_to(label, (2, 1, 3))
            style = q.links[0](label)
            z = label, style.loc + style.scale * node
            probability = (q.first.probs * label).sum((1, 2))
            log_q = jnp.log(jnp.where(probability > 0, probability, 1)) + style.log_prob(z[1])
            return (probability * (models.log_joint(model, params, x, z) - log_q)).sum()

        terms = jax.vmap(jax.vmap(compute_term, (0, None)), (None, 0))(jnp.eye(3), nodes)
        return terms.sum(1) @ (weights / weights.sum())

    def estimate(params, key):
        objective = ELBO(model, mcvae.local_expectation, 4)
        return objective(Variables(params, {}, None), key, x).value.sum()

    draws = map_over_keys(lambda key: ravel_pytree(jax.grad(estimate)(params, key))[0], 20_000)
    expected = jax.jit(lambda params: ravel_pytree(jax.grad(compute_exact)(params))[0])(params)
    assert_mean(draws, np.asarray(expected), 0.01)


class Exponential(mcvae.CustomDistribution):
    rate: jax.Array
    shift: float = dataclasses.field(default=0.0, metadata={"static": True})
    reparameterizable = True

    def draw(self, key):
        return self.shift + jax.random.exponential(key, self.rate.shape) / self.rate

    def log_density(self, z):
        return (jnp.log(self.rate) - self.rate * (z - self.shift)).sum(-1)


@pytest.mark.parametrize("estimator", [mcvae.pathwise, mcvae.rloo])
def test_custom_distribution_gives_unbiased_gradients(estimator):
    def estimate(q, key):
        return estimator(key, lambda z: jnp.square(z - 1).sum(-1), q, 8).value.sum()

    rate = np.float32([[1.5], [3.0]])
    draws = map_over_keys(
        lambda key: jax.grad(estimate)(Exponential(rate, 1.0), key).rate.ravel(), 40_000
    )
    assert_mean(draws, -4 / rate.ravel() ** 3, 0.02)


def test_invalid_custom_distribution_raises():
    class RoundedExponential(Exponential):
        def draw(self, key):
            return jnp.floor(super().draw(key))

    class UnsummedExponential(Exponential):
        def log_density(self, z):
            return -z

    for cls, message in (
        (RoundedExponential, "makes a discrete choice"),
        (UnsummedExponential, "must sum over"),
    ):
        with pytest.raises(ValueError, match=message):
            mcvae.pathwise(KEY, lambda z: z.sum(-1), cls(jnp.ones((3, 2))))
