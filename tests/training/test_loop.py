import jax
import numpy as np

from mcvae import runs, training
from mcvae.runs.setup import TrainingSetup
from mcvae.training.loop import get_batch_indices


def test_every_epoch_is_a_new_permutation():
    epochs = get_batch_indices(0, 12, 4, 0, 6).reshape(2, 12)
    assert (np.sort(epochs) == np.arange(12)).all()
    assert (epochs[0] != epochs[1]).any()
    np.testing.assert_array_equal(get_batch_indices(0, 12, 4, 2, 3), epochs.reshape(6, 4)[2:5])


def test_fit_compiles_the_loop_once(digits, caplog):
    config = runs.TrainConfig(dataset=digits, likelihood="bernoulli", hidden=(), latent_size=3)
    setup = TrainingSetup(config)
    with jax.log_compiles():
        training.fit(setup.objective, setup.dataset, 600, 16)
    assert sum("Compiling jit(_run_block)" in message for message in caplog.messages) == 1
