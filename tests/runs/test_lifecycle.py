"""`train`: its data, its length and its validation of settings."""

import numpy as np
import pytest
from cli_helpers import read_state, read_summary
from helpers import assert_trees_equal
from user_code import Linear

import mcvae
from mcvae import runs


def make_config(digits, **settings):
    defaults = {"likelihood": "bernoulli", "hidden": (), "latent_size": 3, "batch_size": 16}
    return runs.TrainConfig(dataset=digits, **defaults | settings)


def test_train_accepts_data_in_memory(tmp_path):
    rows = np.random.default_rng(0).normal(size=(40, 3)).astype(np.float32)
    np.save(tmp_path / "rows.npy", rows)
    config = make_config(tmp_path / "rows.npy", likelihood="gaussian", steps=2, eval_particles=0)
    runs.train(config, tmp_path / "file", False)
    runs.train(config, tmp_path / "memory", False, data=rows)
    saved = runs.open_run(tmp_path / "memory")
    assert saved.config.dataset == "(an array)"
    assert_trees_equal(saved.state, read_state(tmp_path / "file"))
    with pytest.raises(mcvae.UsageError, match="the data has changed"):
        runs.train(config, tmp_path / "memory", False, data=rows + 1)


@pytest.mark.slow
def test_epochs_count_full_passes_and_are_extendable(digits, tmp_path):
    for directory, length in (("a", {"epochs": 1}), ("a", {"epochs": 3}), ("b", {"steps": 21})):
        summary = runs.train(
            make_config(digits, batch_size=32, **length), tmp_path / directory, False
        )
    assert read_summary(tmp_path / "a")["steps"] == summary["steps"] == 21
    assert_trees_equal(read_state(tmp_path / "a"), read_state(tmp_path / "b"))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"batch_size": 999}, "`batch_size=999` exceeds"),
        ({"steps": 5, "epochs": 2}, "give `steps` or `epochs`"),
        ({"free_bits": 1.0, "posterior": "flow"}, "need a KL in closed form"),
        ({"free_bits": 1.0, "estimator": "iwae"}, "needs a separate KL term"),
        ({"num_components": 5}, "`num_components` has no effect"),
        ({"model": Linear}, "has no effect on your own `model`"),
        ({"labeled": 5}, "`labeled` has no effect"),
        ({"estimator_options": "temperature=1"}, "pathwise has no option 'temperature'"),
        ({"estimator_options": "temperature=hot"}, "name=first:last"),
        ({"track_variance": "disarm"}, "disarm cannot handle normal latents"),
        ({"custom_objective": "user_code:ramp"}, "must take .elbo, variables"),
    ],
)
def test_invalid_settings_are_named_and_nothing_is_written(settings, message, digits, tmp_path):
    with pytest.raises(ValueError, match=message) as error:
        runs.train(make_config(digits, **settings), tmp_path)
    assert "--" not in str(error.value) and not list(tmp_path.iterdir())
