"""User-defined functions, models and experiments that tests load as `user_code:name`."""

import dataclasses
import os
import time

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

import mcvae


@mcvae.estimator
def bare(key, f, q, num_samples):
    return mcvae.reinforce(key, f, q, num_samples)


def ramp(x):
    return x / 2


def numpy_ramp(x):
    return np.sin(x)


class Dropping(nn.Module):
    @nn.compact
    def __call__(self, z, train):
        return nn.Dense(49)(nn.Dropout(0.5, deterministic=not train)(jnp.ones((len(z), 8))))


class Normalised(nn.Module):
    @nn.compact
    def __call__(self, z, train):
        return nn.BatchNorm(use_running_average=not train)(nn.Dense(49)(z))


class Coupled(nn.Module):
    @nn.compact
    def __call__(self, z):
        return nn.Dense(49)(z - z.mean(0))


class WrongSize(nn.Module):
    @nn.compact
    def __call__(self, z):
        return nn.Dense(1)(z)


class WrappingEncoder(nn.Module):
    @nn.compact
    def __call__(self, x):
        import numpyro.distributions as nd

        return mcvae.wrap(nd.Logistic(nn.Dense(2)(x), 0.3 + 0.2 * nn.sigmoid(nn.Dense(2)(x))))


class Linear:
    """A linear Gaussian model in plain JAX, that accepts batches with any keys."""

    def __init__(self, statistics=None, features=3):
        self.features = statistics.mean.size if statistics else features

    def init(self, key):
        weights = 0.1 * jax.random.normal(key, (2, self.features))
        return {"down": weights, "up": {"weights": weights.T, "log_scale": jnp.zeros(2)}}

    def observe(self, key, batch):
        return jnp.hstack([x.reshape(len(x), -1) for x in jax.tree.leaves(batch)]).astype(float)

    def posterior(self, params, x, key=None):
        return mcvae.Normal(x @ params["up"]["weights"], jnp.exp(params["up"]["log_scale"]))

    def log_prior(self, params, x, z):
        return jax.scipy.stats.norm.logpdf(z).sum(-1)

    def log_likelihood(self, params, x, z, key=None):
        return jax.scipy.stats.norm.logpdf(x, z @ params["down"]).sum(-1)


@mcvae.runs.with_defaults(hidden=(8,), latent_size=(2,), batch_size=16, steps=20)
class NoisyConfig(mcvae.runs.TrainConfig):
    noise: float = 0.5

    def objective(self, statistics):
        objective = super().objective(statistics)
        model = dataclasses.replace(
            objective.model, likelihood=mcvae.models.SquaredError(self.noise)
        )
        return dataclasses.replace(objective, model=model)


@mcvae.runs.with_defaults()
class SquareConfig(mcvae.runs.Settings):
    side: float = mcvae.runs.setting(1.0, "The side length.", above=0)


def _report_area(config, directory):
    return mcvae.runs.Report("A square", "Done.", summary={"area": config.side**2})


SQUARE = mcvae.runs.Study("The area of a square.", SquareConfig, _report_area)


def _report_devices(config, directory):
    from mcvae.training.devices import Devices

    devices = Devices().device_list
    core_count = int(os.environ.get("SRUN_CPUS_PER_TASK", "0"))
    summary = {"devices": len(devices), "first": devices[0].id, "cores": core_count}
    (directory / "started").touch()
    time.sleep(config.side - 1)
    return mcvae.runs.Report("Devices", "Done.", summary=summary)


DEVICES = mcvae.runs.Study(
    "Reports the study's devices after sleeping for side - 1 s.", SquareConfig, _report_devices
)
