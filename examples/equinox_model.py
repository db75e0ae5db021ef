"""A custom model in Equinox. mcvae requires only the five methods of `Model`.

python launch.py --experiment=vae --model=examples.equinox_model:EquinoxVAE \
    --model_options=width=256,latents=16
"""

import tempfile

import equinox as eqx
import jax
import jax.numpy as jnp

import mcvae


class EquinoxVAE:
    def __init__(self, statistics, width=128, latents=8):
        self.pixel_count, self.width, self.latents = statistics.mean.size, width, latents
        self.mean = statistics.mean.ravel()
        # Parameters must be arrays, so the static part of each module is stored here.
        networks = self.create_networks(jax.random.key(0))
        self.static = eqx.filter(networks, eqx.is_array, inverse=True)

    def create_networks(self, key):
        keys = jax.random.split(key)
        return {
            "encoder": eqx.nn.MLP(self.pixel_count, 2 * self.latents, self.width, 1, key=keys[0]),
            "decoder": eqx.nn.MLP(self.latents, self.pixel_count, self.width, 1, key=keys[1]),
        }

    def apply(self, params, name, inputs):
        return jax.vmap(eqx.combine(params[name], self.static[name]))(inputs)

    def init(self, key):
        return eqx.filter(self.create_networks(key), eqx.is_array)

    def observe(self, key, batch):
        return jax.random.bernoulli(key, batch.reshape(len(batch), -1) / 255).astype(float)

    def posterior(self, params, x, key=None):
        loc, raw_scale = jnp.split(self.apply(params, "encoder", x - self.mean), 2, -1)
        return mcvae.Normal(loc, jax.nn.softplus(raw_scale))

    def log_prior(self, params, x, z):
        return jax.scipy.stats.norm.logpdf(z).sum(-1)

    def log_likelihood(self, params, x, z, key=None):
        return mcvae.Bernoulli(self.apply(params, "decoder", z)).log_prob(x)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as directory:
        config = mcvae.runs.TrainConfig(model=EquinoxVAE, model_options={"width": 64}, steps=400)
        mcvae.runs.train(config, directory)
        model, params = mcvae.runs.load_run(directory)
    evaluator = mcvae.training.Evaluator(model, mcvae.data.load().test)
    result = evaluator.importance_sampling(params, 50)
    print(result)
    assert result.nll.value < 190
