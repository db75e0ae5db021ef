"""DisARM inside a Flax NNX model. The estimator sees only a closure and a distribution."""

import jax
import jax.numpy as jnp
import optax
from flax import nnx

import mcvae


class BeliefNet(nnx.Module):
    def __init__(self, rngs):
        self.encoder = nnx.Linear(784, 20, rngs=rngs)
        self.decoder = nnx.Linear(20, 784, rngs=rngs)

    def elbo(self, key, x):
        q = mcvae.Bernoulli(self.encoder(x))
        estimate = mcvae.disarm(key, lambda z: mcvae.Bernoulli(self.decoder(z)).log_prob(x), q)
        return estimate.value - mcvae.kl_divergence(q, mcvae.Bernoulli(jnp.zeros(20)))


@nnx.jit
def train_step(model, optimizer, key, x):
    loss, gradients = nnx.value_and_grad(lambda model: -model.elbo(key, x).mean())(model)
    optimizer.update(model, gradients)
    return -loss


digits = (mcvae.data.load().train.reshape(100, 50, 784) > 127).astype("float32")
model = BeliefNet(nnx.Rngs(0))
optimizer = nnx.Optimizer(model, optax.adam(1e-2), wrt=nnx.Param)
elbos = [train_step(model, optimizer, jax.random.key(i), digits[i % 100]) for i in range(300)]
print(f"ELBO of a batch: {elbos[0]:.0f} at the first step, {elbos[-1]:.0f} at the last")
assert elbos[-1] > -220
