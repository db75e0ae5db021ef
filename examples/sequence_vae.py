"""A sequence VAE. It reads a digit row by row, and has a Gaussian latent for each row."""

import tempfile

import flax.linen as nn
import jax
import jax.numpy as jnp

import mcvae

LATENT_SIZE, HIDDEN_SIZE = 4, 64


def create_mlp(outputs):
    return nn.Sequential([nn.Dense(HIDDEN_SIZE), nn.tanh, nn.Dense(outputs)])


def to_normal(outputs):
    loc, raw_scale = jnp.split(outputs, 2, -1)
    return mcvae.Normal(loc, jax.nn.softplus(raw_scale))


class SequenceVAE:
    """p(z_t | z_t-1) p(x_t | z_t), and q(z_t | z_t-1, x_t)."""

    def __init__(self, statistics):
        self.row_count, self.column_count = statistics.mean.shape[:2]
        self.networks = {  # name: (network, input size)
            "encoder": (create_mlp(2 * LATENT_SIZE), LATENT_SIZE + self.column_count),
            "transition": (create_mlp(2 * LATENT_SIZE), LATENT_SIZE),
            "decoder": (create_mlp(self.column_count), LATENT_SIZE),
        }

    def apply(self, params, name, inputs):
        return self.networks[name][0].apply(params[name], inputs)

    def init(self, key):
        return {
            name: network.init(jax.random.fold_in(key, index), jnp.zeros(size))
            for index, (name, (network, size)) in enumerate(self.networks.items())
        }

    def observe(self, key, batch):
        rows = batch.reshape(len(batch), self.row_count, self.column_count)
        return jax.random.bernoulli(key, rows / 255).astype(float)

    def posterior(self, params, x, key=None):
        def step(previous, row):
            outputs = self.apply(params, "encoder", jnp.hstack([previous, row]))
            return to_normal(outputs), lambda z: z

        return mcvae.Scan(step, jnp.zeros((len(x), LATENT_SIZE)), self.row_count, x.swapaxes(0, 1))

    def log_prior(self, params, x, z):
        previous = jnp.pad(z[:, :-1], ((0, 0), (1, 0), (0, 0)))
        return to_normal(self.apply(params, "transition", previous)).log_prob(z).sum(-1)

    def log_likelihood(self, params, x, z, key=None):
        return mcvae.Bernoulli(self.apply(params, "decoder", z)).log_prob(x).sum(-1)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as directory:
        config = mcvae.runs.TrainConfig(model=SequenceVAE, steps=600, learning_rate=5e-3)
        mcvae.runs.train(config, directory)
        model, params = mcvae.runs.load_run(directory)
    evaluator = mcvae.training.Evaluator(model, mcvae.data.load().test)
    result = evaluator.importance_sampling(params, 20)
    print(result)
    assert result.nll.value < 190
