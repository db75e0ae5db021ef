"""Flax and Optax, with the estimators implemented inline."""

import functools

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax
from jax.lax import stop_gradient
from jax.scipy.stats import norm

from benchmarks.workloads import Trainer
from mcvae import Categorical
from mcvae.estimators.disarm_stick_breaking import sample_antithetic

ACTIVATIONS = {"relu": nn.relu, "tanh": nn.tanh, "leaky_relu": lambda x: nn.leaky_relu(x, 0.3)}


class Network(nn.Module):
    hidden: tuple
    outputs: int
    activation: str

    @nn.compact
    def __call__(self, x):
        for index, width in enumerate(self.hidden):
            x = ACTIVATIONS[self.activation](nn.Dense(width, name=f"hidden_{index}")(x))
        return nn.Dense(self.outputs, name="output")(x)


BASELINE = Network((100,), 1, "relu")


def encode(workload, params, x):
    """Returns the posterior's logits, or its location and scale."""
    config = workload.config
    outputs_per_latent = {"gaussian": 2, "bernoulli": 1, "categorical": config.num_classes}
    output_size = config.latent_size[0] * outputs_per_latent[config.latent]
    network = Network(config.hidden, output_size, config.activation)
    outputs = network.apply({"params": params}, x - workload.mean)
    if workload.is_discrete:
        return outputs
    loc, raw_scale = jnp.split(outputs, 2, -1)
    return loc, nn.softplus(raw_scale) + 1e-6


def decode(workload, params, z):
    network = Network(workload.config.hidden[::-1], len(workload.mean), workload.config.activation)
    return network.apply({"params": params}, z.astype(float))


def observe(workload, key, pixels):
    x = pixels / 255
    return x if workload.config.likelihood == "mse" else jax.random.bernoulli(key, x).astype(float)


def log_bernoulli(logits, x):
    return (x * logits - nn.softplus(logits)).sum(-1)


def log_likelihood(workload, params, x, z):
    outputs = decode(workload, params["decoder"], z)
    if workload.config.likelihood == "mse":
        return norm.logpdf(x, nn.sigmoid(outputs), workload.config.noise_scale).sum(-1)
    return log_bernoulli(outputs, x)


def compute_gaussian_objective(workload, params, key, x, average):
    loc, scale = encode(workload, params["encoder"], x)
    count = workload.config.num_particles or workload.config.num_samples or 1
    z = loc + scale * jax.random.normal(key, (count, *loc.shape))
    reconstruction = log_likelihood(workload, params, x, z)
    if workload.config.num_particles:
        log_weights = reconstruction + (norm.logpdf(z) - norm.logpdf(z, loc, scale)).sum(-1)
        return (nn.logsumexp(log_weights, 0) - jnp.log(count)).mean(), average
    kl = ((loc**2 + scale**2 - 1) / 2 - jnp.log(scale)).sum(-1)
    return reconstruction.mean() - kl.mean(), average


def sample_binary(name, key, logits, prior):
    """Returns z, log q, log p(z), and for DisARM the gradient as a multiple of f(z) - f(z')."""
    uniform = jax.random.uniform(key, (2 if name == "rloo" else 1, *logits.shape))
    if name == "disarm":
        uniform = jnp.concatenate([uniform, 1 - uniform])
    z = (uniform < nn.sigmoid(logits)).astype(float)
    factor = (z[0] - z[-1]) * nn.sigmoid(jnp.abs(logits)) / 2
    return z, log_bernoulli(logits, z), log_bernoulli(prior, z), factor


def sample_categorical(name, key, logits, prior):
    """Returns what `sample_binary` does, with classes flattened. DisARM uses mcvae's coupling."""
    key, antithetic_key = jax.random.split(key)
    by_class, factor = logits.reshape(len(logits), *prior.shape), 0.0
    uniform = jax.random.uniform(key, (2 if name == "rloo" else 1, *by_class.shape[:2], 1))
    classes = (jnp.cumsum(nn.softmax(by_class), -1)[..., :-1] < uniform).sum(-1)
    z = nn.one_hot(classes, prior.shape[1])
    if name == "disarm":
        antithetic, factor = sample_antithetic(antithetic_key, Categorical(by_class), z[0])
        z, factor = jnp.stack([z[0], antithetic]), factor.reshape(logits.shape)
    z, log_q = z.reshape(len(z), *logits.shape), nn.log_softmax(by_class).reshape(logits.shape)
    return z, (z * log_q).sum(-1), z @ nn.log_softmax(prior).ravel(), factor


def compute_discrete_objective(workload, params, key, x, average):
    """Returns the ELBO surrogate of the config's estimator, and NVIL's updated `average`."""
    name, logits = workload.config.estimator, encode(workload, params["encoder"], x)
    sample = sample_binary if workload.config.latent == "bernoulli" else sample_categorical
    z, log_q, log_prior, factor = sample(name, key, logits, params["prior"])
    elbo = log_likelihood(workload, params, x, z) + log_prior - stop_gradient(log_q)
    signal = stop_gradient(elbo)
    if name == "disarm":
        gradient = (signal[0] - signal[1])[:, None] * factor
        return elbo.mean() + (stop_gradient(gradient) * logits).sum(-1).mean(), average
    if name == "rloo":
        signal -= signal[::-1]
    if name == "nvil":
        baseline = BASELINE.apply({"params": params["baseline"]}, x - workload.mean)[:, 0]
        residual = signal - 10 * baseline
        elbo -= jnp.square(residual - average)
        signal, average = stop_gradient((residual - average, 0.8 * average + 0.2 * residual.mean()))
    return (elbo + signal * log_q).mean(), average


def train_step(workload, data, state, indices):
    params, moments, average, key, rate = state
    key, data_key, draw_key = jax.random.split(key, 3)
    objective = compute_discrete_objective if workload.is_discrete else compute_gaussian_objective
    (value, average), gradients = jax.value_and_grad(objective, 1, has_aux=True)(
        workload, params, draw_key, observe(workload, data_key, data[indices]), average
    )
    steps, current_rate = workload.config.steps, rate
    if workload.config.schedule == "cosine":
        schedule = optax.warmup_cosine_decay_schedule(0.0, 1.0, steps // 100, steps)
        current_rate *= schedule(moments[0].count)
    updates, moments = optax.adam(-current_rate).update(gradients, moments)
    return (optax.apply_updates(params, updates), moments, average, key, rate), value


class Flax(Trainer):
    """A jitted step, called from a Python loop."""

    def __init__(self, workload):
        super().__init__(workload)
        key, params = jax.random.key(workload.config.seed), dict(workload.params)
        if workload.config.estimator == "nvil":
            params["baseline"] = BASELINE.init(key, workload.mean)["params"]
        rate = jnp.float32(workload.config.learning_rate)
        self.state = params, optax.adam(rate).init(params), jnp.float32(0), key, rate
        self.data = jnp.asarray(workload.pixels)
        self.step = jax.jit(functools.partial(train_step, workload), donate_argnums=1)

    def train(self, batches):
        for indices in batches:
            self.state, value = self.step(self.data, self.state, indices)
        return value

    def get_params(self):
        return self.workload.to_mcvae_params(self.state[0])


class ScannedFlax(Flax):
    """The same step inside a compiled scan."""

    def __init__(self, workload):
        super().__init__(workload)

        def train_block(data, state, batches):
            return jax.lax.scan(functools.partial(train_step, workload, data), state, batches)

        self.train_block = jax.jit(train_block, donate_argnums=1)

    def train(self, batches):
        self.state, values = self.train_block(self.data, self.state, batches)
        return values
