"""The benchmarked models, and the initial parameters and batches that all methods share."""

import dataclasses
import functools

import jax
import numpy as np

import mcvae
from mcvae.runs import TrainConfig
from mcvae.runs.setup import TrainingSetup
from mcvae.training.loop import MAX_BLOCK_STEPS, get_batch_indices

VAE = TrainConfig(likelihood="bernoulli")
BURDA = dataclasses.replace(VAE, hidden=(200, 200), latent_size=(50,), activation="tanh")
BELIEF_NET = TrainConfig(
    likelihood="bernoulli",
    latent="bernoulli",
    latent_size=(200,),
    hidden=(),
    batch_size=100,
    estimator="nvil",
)
NONLINEAR = dataclasses.replace(BELIEF_NET, hidden=(200, 200))
CATEGORICAL = dataclasses.replace(NONLINEAR, latent="categorical", latent_size=(20,))


@functools.cache
def load_dataset(data_dir, name="mnist"):
    return mcvae.data.load(name, data_dir) if data_dir else mcvae.data.load()


def get_data_flags(data_dir):
    """Returns the flags with which launch.py loads `load_dataset(data_dir)`."""
    return ["--dataset=mnist", f"--data_dir={data_dir}"] if data_dir else []


class Workload:
    """A config, with the initial parameters and the batches that mcvae would use for it."""

    def __init__(self, config, dataset, setup=None):
        self.setup = setup or TrainingSetup(config, dataset=dataset)
        self.config = config.from_dict(config.resolved())
        self.state = self.setup.create_initial_state(config)
        self.pixels = dataset.train.reshape(len(dataset.train), -1)
        self.mean = np.float32(self.setup.statistics.mean).ravel()
        self.is_discrete = config.latent != "gaussian"
        self.params = {name: self.state.params[name]["mlp"] for name in ("encoder", "decoder")}
        if self.is_discrete:
            self.params["prior"] = self.state.params["prior"]["logits"]

    def get_batches(self, start, count):
        config = self.config
        return get_batch_indices(config.seed, len(self.pixels), config.batch_size, start, count)

    def to_mcvae_params(self, params):
        """Converts a peer's `params` to the structure that mcvae's evaluator takes."""
        networks = {name: {"mlp": params[name]} for name in ("encoder", "decoder")}
        prior = {"logits": params["prior"]} if self.is_discrete else {}
        return jax.device_get({**networks, "prior": prior, "likelihood": {}})


class Trainer:
    """A peer. Subclasses define `train(batches)`, which returns losses, and `get_params()`."""

    def __init__(self, workload):
        self.workload, self.config, self.step_count = workload, workload.config, 0

    def advance(self, count):
        losses = np.asarray(self.train(self.workload.get_batches(self.step_count, count)))
        self.step_count += count
        if not np.isfinite(losses).all():
            raise ArithmeticError(f"{type(self).__name__} diverged")


class Mcvae:
    """Trains with the loop that launch.py runs."""

    def __init__(self, workload):
        self.workload, self.step_count = workload, 0
        self.states = workload.setup.loop.prepare_states([workload.state])

    def advance(self, count):
        loop, seeds = self.workload.setup.loop, [self.workload.config.seed]
        end = self.step_count + count
        for start in range(self.step_count, end, MAX_BLOCK_STEPS):
            block = loop.train_block(self.states, seeds, start, min(MAX_BLOCK_STEPS, end - start))
            self.states = block.states
            if error := block.find_divergence(0):
                raise error
        self.step_count = end

    def get_params(self):
        return jax.tree.map(lambda x: np.array(x)[0], self.states.params)
