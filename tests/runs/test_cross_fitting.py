"""Cross-fitting: one model per fold, trained together."""

import dataclasses

import jax
import numpy as np
import optax
import pytest
from helpers import KEY, assert_trees_close, assert_trees_equal

import mcvae
from mcvae import runs
from mcvae.data.folds import assign_folds, has_chance_duplicates, hash_rows
from mcvae.runs import TrainConfig
from mcvae.runs.setup import TrainingSetup
from mcvae.training.devices import Devices
from mcvae.training.loop import Loop
from mcvae.training.step import TrainState, init_state

ROWS = np.random.default_rng(0).normal(size=(60, 3)).astype(np.float32)
SETTINGS = {"likelihood": "gaussian", "hidden": (), "latent_size": 2, "batch_size": 8}
CROSS_FIT = {**SETTINGS, "cross_fit": True, "validation_fraction": 1 / 3, "eval_particles": 0}


@dataclasses.dataclass(frozen=True)
class CustomConfig(TrainConfig):
    """Its model's `observe` takes only arrays, and its data is transformed after the split."""

    def load_data(self):
        dataset = super().load_data()
        return dataclasses.replace(dataset, train=2 * dataset.train, test=2 * dataset.test)

    def build_model(self, statistics):
        return ArrayVAE(**vars(super().build_model(statistics)))


class ArrayVAE(mcvae.models.VAE):
    def observe(self, key, batch):
        return super().observe(key, batch + 0)


@pytest.mark.slow
def test_fold_model_equals_a_run_on_the_other_folds():
    objective = TrainConfig(**SETTINGS).objective(mcvae.data.load(ROWS).describe())
    optimizer, folds = optax.sgd(0.01), np.arange(60) % 2
    state = jax.jit(lambda key: init_state(objective, optimizer, key))(KEY)

    def train_folds(state, rows, *fold_arguments):
        loop = Loop(objective, optimizer, rows, 8, Devices(), *fold_arguments)
        return list(loop.iterate_blocks([state], [0], 10))[-1].get_state(0)

    joint_state = train_folds(TrainState.join_folds([state, state]), ROWS, folds, 2)
    for fold, actual in enumerate(joint_state.split_folds()):
        assert_trees_close(actual.params, train_folds(state, ROWS[folds != fold]).params, 1e-5)


def test_fold_depends_only_on_row_values():
    folds, seed = assign_folds(np.concatenate([ROWS, np.float64(ROWS[::-1])]), 5, 0)
    np.testing.assert_array_equal(folds[:60], folds[:59:-1])
    np.testing.assert_array_equal(folds[:60], hash_rows(ROWS, seed) % 5)
    for start in range(0, 60, 4):  # Even four rows leave two for validation.
        assert (assign_folds(ROWS[start : start + 4], 5, 0)[0] == 0).sum() == 2
    with pytest.raises(mcvae.UsageError, match="more distinct rows"):
        assign_folds(np.ones((9, 2)), 5, 0)


def test_chance_duplicates_are_distinguished_from_copies():
    assert has_chance_duplicates(ROWS > 0)
    assert not has_chance_duplicates(ROWS.repeat(10, 0))


@pytest.mark.slow
def test_custom_model_trains_and_resumes_every_fold(tmp_path):
    np.save(tmp_path / "rows.npy", ROWS)
    config = CustomConfig(dataset=tmp_path / "rows.npy", steps=20, **CROSS_FIT)
    setup = TrainingSetup(config)
    assert not (hash_rows(setup.dataset.test, setup.statistics.fold_seed) % 3).any()
    for name, steps in (("uninterrupted", 20), ("resumed", 7), ("resumed", 20)):
        runs.train(dataclasses.replace(config, steps=steps), tmp_path / name, show_progress=False)
    uninterrupted, resumed = (
        runs.open_run(tmp_path / name, CustomConfig) for name in ("uninterrupted", "resumed")
    )
    assert_trees_equal(uninterrupted.state, resumed.state)
    initial_states = setup.create_initial_state(config).split_folds()
    for initial, final in zip(initial_states, uninterrupted.state.split_folds(), strict=True):
        before, after = (state.params["decoder"]["mlp"]["output"] for state in (initial, final))
        assert (before["kernel"] != after["kernel"]).all()
    assert len(initial_states) == 3
