"""NumPyro, with its update inside a compiled scan and validation off."""

import jax
import jax.numpy as jnp
import numpyro
import numpyro.distributions as dist
import optax
from numpyro import infer

from benchmarks.peers.plain_jax import decode, encode, observe
from benchmarks.workloads import Trainer

numpyro.enable_validation(False)


def create_model_and_guide(workload):
    config, initial_params = workload.config, workload.params

    def model(x):
        params = numpyro.param("decoder", initial_params["decoder"])
        if workload.is_discrete:
            prior = dist.Bernoulli(logits=numpyro.param("prior", initial_params["prior"]))
        else:
            prior = dist.Normal(jnp.zeros(config.latent_size))
        with numpyro.plate("batch", len(x)):
            outputs = decode(workload, params, numpyro.sample("z", prior.to_event(1)))
            if config.likelihood == "mse":
                pixel = dist.Normal(jax.nn.sigmoid(outputs), config.noise_scale)
            else:
                pixel = dist.Bernoulli(logits=outputs)
            numpyro.sample("x", pixel.to_event(1), obs=x)

    def guide(x):
        outputs = encode(workload, numpyro.param("encoder", initial_params["encoder"]), x)
        q = dist.Bernoulli(logits=outputs) if workload.is_discrete else dist.Normal(*outputs)
        with numpyro.plate("batch", len(x)):
            numpyro.sample("z", q.to_event(1))

    return model, guide


class NumPyro(Trainer):
    def __init__(self, workload):
        super().__init__(workload)
        config = workload.config
        if config.num_particles:
            loss = infer.RenyiELBO(0, config.num_particles)
        else:
            elbo = infer.TraceGraph_ELBO if workload.is_discrete else infer.TraceMeanField_ELBO
            loss = elbo(config.num_samples or 1)
        self.svi = svi = infer.SVI(
            *create_model_and_guide(workload), optax.adam(config.learning_rate), loss
        )
        x = jnp.zeros((config.batch_size, len(workload.mean)))
        self.state = jax.jit(svi.init)(jax.random.key(config.seed), x)
        self.data = jnp.asarray(workload.pixels)

        def train_block(data, state, batches):
            def step(state, indices):
                key = jax.random.fold_in(state.rng_key, 1)
                return svi.update(state, observe(workload, key, data[indices]))

            return jax.lax.scan(step, state, batches)

        self.train_block = jax.jit(train_block, donate_argnums=1)

    def train(self, batches):
        self.state, losses = self.train_block(self.data, self.state, batches)
        return losses

    def get_params(self):
        return self.workload.to_mcvae_params(self.svi.get_params(self.state))


def create_nll_function(workload, particle_count):
    """Returns (params, images) -> each image's NLL bound, computed one image at a time."""
    bound, (model, guide) = infer.RenyiELBO(0, particle_count), create_model_and_guide(workload)

    def compute_nll(params, images):
        keys = jax.random.split(jax.random.key(0), len(images))
        return jax.lax.map(
            lambda pair: bound.loss(pair[0], params, model, guide, pair[1][None]), (keys, images)
        )

    return jax.jit(compute_nll)
