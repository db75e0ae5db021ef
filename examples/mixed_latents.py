"""A custom encoder and decoder, with both a Gaussian and a categorical latent.

python launch.py --experiment=vae --likelihood=bernoulli --estimator=rloo \
    --encoder=examples.mixed_latents:Encoder --decoder=examples.mixed_latents:Decoder
"""

import flax.linen as nn
import jax.numpy as jnp

import mcvae


class Encoder(nn.Module):
    @nn.compact
    def __call__(self, x):
        h = nn.relu(nn.Dense(64)(x.reshape(len(x), -1)))
        style = mcvae.Normal(nn.Dense(8)(h), nn.softplus(nn.Dense(8)(h)))
        kind = mcvae.Categorical(nn.Dense(10)(h)[:, None])
        return mcvae.Joint({"style": style, "kind": kind})


class Decoder(nn.Module):
    @nn.compact
    def __call__(self, z, train):
        h = nn.relu(nn.Dense(64)(jnp.concatenate([z["style"], z["kind"][:, 0]], -1)))
        return nn.Dense(784)(nn.Dropout(0.05, deterministic=not train)(h))


if __name__ == "__main__":
    digits = mcvae.data.load()
    model = mcvae.models.VAE(Encoder(), Decoder(), data_shape=(28, 28, 1))
    # rloo reparameterizes the Gaussian latent, and uses the score function for the categorical one.
    objective = mcvae.objectives.ELBO(model, mcvae.rloo, num_samples=2)
    fitted = mcvae.training.fit(objective, digits.train, steps=400, batch_size=32)
    elbo = mcvae.training.Evaluator(model, digits.test).elbo(fitted.state.params)["elbo"]
    print(f"Test ELBO on mnist_small: {mcvae.figure(elbo)}")
    assert elbo.value > -230
