"""`TrainConfig` and its subclasses."""

import dataclasses
import json

import numpy as np
import pandas as pd
import pytest
from user_code import Linear, NoisyConfig

import mcvae
from mcvae import runs, training
from mcvae.runs.setup import TrainingSetup


def make_config(digits, **settings):
    defaults = {"likelihood": "bernoulli", "hidden": (), "latent_size": 3, "batch_size": 16}
    return runs.TrainConfig(dataset=digits, **defaults | settings)


@pytest.mark.slow
def test_dependent_defaults_are_resolved_lazily(digits, tmp_path):
    config = dataclasses.replace(runs.TrainConfig(), latent="bernoulli", estimator="rloo")
    objective = config.objective(mcvae.data.load().describe())
    assert (objective.model.decoder.activation, objective.num_samples) == ("leaky_relu", 2)
    runs.train(saved := make_config(digits, steps=2, eval_particles=0), tmp_path, False)
    assert json.loads((tmp_path / "config.json").read_text())["settings"]["activation"] == "relu"
    assert runs.open_run(tmp_path).config == saved


@pytest.mark.slow
def test_subclass_is_restored_on_open(digits, tmp_path):
    summary = runs.train(config := NoisyConfig(dataset=digits, noise=0.1), tmp_path, False)
    assert runs.open_run(tmp_path).config == config
    model, params = runs.load_run(tmp_path)
    elbo = training.Evaluator(model, config.load_data().test).elbo(params, 0, 5)["elbo"]
    assert elbo.value == summary["test_elbo"]["value"]
    with pytest.raises(FileExistsError, match="config_class=user_code:NoisyConfig"):
        runs.train(runs.TrainConfig.from_dict(vars(config)), tmp_path)


@pytest.mark.slow
def test_unimportable_subclass_must_be_passed_to_open(digits, tmp_path):
    class Local(NoisyConfig):
        pass

    runs.train(Local(dataset=digits, steps=2, eval_particles=0), tmp_path, False)
    with pytest.raises(ValueError, match="pass the class to open_run"):
        runs.load_run(tmp_path)
    assert runs.load_run(tmp_path, Local)[0].likelihood.scale == 0.5


@pytest.mark.parametrize("body", [{"steps": 5}, {"extra": 1, "__annotations__": {"extra": int}}])
def test_undeclared_subclass_setting_is_rejected(body):
    with pytest.raises(TypeError, match="would be ignored"):
        type("Undecorated", (runs.TrainConfig,), body)()


def test_user_model_receives_unscaled_data(tmp_path):
    bits = np.random.default_rng(0).integers(0, 2, (30, 4), np.uint8)
    for name, stored in (("bits", bits), ("reals", np.float32(50 * bits + 7))):
        np.savez(path := tmp_path / f"{name}.npz", train=stored, test=stored)
        setup = TrainingSetup(runs.TrainConfig(dataset=path, model=Linear))
        np.testing.assert_array_equal(setup.train, stored, strict=True)


def test_stdlib_function_is_rejected_as_model(digits):
    with pytest.raises(ValueError, match="must be a function or class of your own"):
        TrainingSetup(runs.TrainConfig(dataset=digits, model="os:system"))


@pytest.mark.parametrize("data", [np.zeros((4, 3)), [[0.0]], pd.DataFrame({"a": [0.0]})])
def test_dataset_setting_rejects_data_in_memory(data):
    with pytest.raises(TypeError, match=r"`dataset` must be a name or a path.*data=\.\.\."):
        runs.TrainConfig(dataset=data)
