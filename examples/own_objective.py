"""A custom objective: the ELBO minus the penalty of DIP-VAE-I (Kumar et al., 2018).

The penalty pushes the covariance of the posterior means, over a batch, towards the identity.

python launch.py --experiment=vae --likelihood=bernoulli \
    --objective=examples.own_objective:decorrelated --objective_options=weight=10
"""

import dataclasses
import tempfile

import jax.numpy as jnp

import mcvae


def decorrelated(elbo, variables, key, x, step, weight=5.0):
    estimate = elbo(variables, key, x, step)
    means = elbo.model.posterior(variables.params, x).mean
    penalty = jnp.square(jnp.cov(means.T) - jnp.eye(means.shape[1])).sum()
    value = estimate.value - weight * penalty
    return dataclasses.replace(estimate, value=value), {"penalty": penalty}


if __name__ == "__main__":
    config = mcvae.runs.TrainConfig(
        likelihood="bernoulli", hidden=64, latent_size=8, custom_objective=decorrelated, steps=400
    )
    with tempfile.TemporaryDirectory() as directory:
        mcvae.runs.train(config, directory)
        metrics = mcvae.runs.open_run(directory).records()[-1]
    print(f"Penalty {metrics['train_penalty']:.2f}, true test ELBO {metrics['test_elbo']:.1f}")
    assert metrics["train_penalty"] < 1
