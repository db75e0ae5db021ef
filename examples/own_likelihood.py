"""A custom likelihood: zero-inflated Poisson, with two outputs for each feature.

python launch.py --experiment=vae --dataset=counts.npy \
    --likelihood=examples.own_likelihood:ZeroInflatedPoisson
"""

import tempfile

import jax
import jax.numpy as jnp
import numpy as np

import mcvae


class ZeroInflatedPoisson(mcvae.models.Likelihood):
    outputs_per_feature = 2  # The log rate, and the logit of the Poisson component.
    pixels = False  # uint8 data holds counts.

    def __call__(self, outputs, x):
        log_rate, logit = outputs[..., 0], outputs[..., 1]
        log_weight = jax.nn.log_sigmoid(logit)
        log_prob = log_weight + x * log_rate - jnp.exp(log_rate) - jax.lax.lgamma(x + 1)
        return jnp.where(x == 0, jnp.logaddexp(log_prob, jax.nn.log_sigmoid(-logit)), log_prob)

    def mean(self, outputs):
        return jnp.exp(outputs[..., 0]) * jax.nn.sigmoid(outputs[..., 1])

    def encoder_input(self, x):
        return jnp.log1p(x)


if __name__ == "__main__":
    rng = np.random.default_rng(0)
    rates = np.exp(2 + rng.normal(size=(2000, 2)) @ rng.normal(0, 0.3, (2, 20)))
    nll = {}
    with tempfile.TemporaryDirectory() as directory:
        path = f"{directory}/counts.npy"
        np.save(path, rng.poisson(rates) * (rng.uniform(size=rates.shape) < 0.6))
        for name, likelihood in (("poisson", "poisson"), ("zero-inflated", ZeroInflatedPoisson)):
            config = mcvae.runs.TrainConfig(
                dataset=path, likelihood=likelihood, hidden=32, latent_size=2
            )
            nll[name] = mcvae.runs.train(config, f"{directory}/{name}", False)["test_nll"]
            print(f"Test NLL, {name}: at most {mcvae.figure(nll[name])}")
    assert nll["zero-inflated"]["value"] < nll["poisson"]["value"] - 10
