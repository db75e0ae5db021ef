"""A VAE with binary latents, in plain NumPyro. Only the loss is mcvae's."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from numpyro.contrib.module import flax_module
from numpyro.infer import SVI

import mcvae

LATENT_SIZE, PIXEL_COUNT, BATCH_SIZE = 200, 784, 100


def model(x):
    decoder = flax_module("decoder", nn.Dense(PIXEL_COUNT), input_shape=(1, LATENT_SIZE))
    prior = numpyro.param("prior", jnp.zeros(LATENT_SIZE))
    with numpyro.plate("batch", len(x)):
        z = numpyro.sample("z", dist.Bernoulli(logits=prior).to_event(1))
        numpyro.sample("x", dist.Bernoulli(logits=decoder(z)).to_event(1), obs=x)


def guide(x):
    encoder = flax_module("encoder", nn.Dense(LATENT_SIZE), input_shape=(1, PIXEL_COUNT))
    with numpyro.plate("batch", len(x)):
        numpyro.sample("z", dist.Bernoulli(logits=encoder(x - 0.13)).to_event(1))


def binarize(images):
    """Sets each pixel of `images` to 1 with probability intensity / 255."""
    intensities = images.reshape(len(images), PIXEL_COUNT)
    thresholds = np.random.default_rng(0).integers(255, size=intensities.shape, dtype="u1")
    return np.float32(thresholds < intensities)


if __name__ == "__main__":
    pixels = binarize(mcvae.data.load().train)
    loss = mcvae.numpyro.ELBO(mcvae.flip_cv)  # In place of numpyro.infer.TraceGraph_ELBO().
    svi = SVI(model, guide, numpyro.optim.Adam(3e-3), loss)
    state = svi.init(jax.random.key(0), pixels[:BATCH_SIZE])
    update, rng = jax.jit(svi.update), np.random.default_rng(0)
    for _ in range(500):
        state, value = update(state, rng.choice(pixels, BATCH_SIZE))
    print(f"The ELBO of the last batch is {-value / BATCH_SIZE:.1f} per image")
    assert -value / BATCH_SIZE > -160
