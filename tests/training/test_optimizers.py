import jax
import numpy as np
import optax
import pytest
from cli_helpers import make_small_run_flags, read_state, run_cli
from helpers import assert_trees_close, assert_trees_equal

from mcvae import training
from mcvae.runs.storage import checkpoints
from mcvae.runs.storage.migrations import migrate_arrays

PARAMS = {"kernel": np.ones((6, 4), "f"), "bias": np.ones(4, "f")}
GRADIENTS = {
    "kernel": np.random.default_rng(0).normal(size=(6, 4)).astype("f") * np.float32([1, 3, 9, 27]),
    "bias": np.float32([1, -2, 3, -4]),
}


def compute_updates(optimizer, steps):
    """Returns the updates of `steps` steps at constant gradients, stacked on the first axis."""

    def take_step(state, _):
        return optimizer.update(GRADIENTS, state, PARAMS)[::-1]

    run_steps = jax.jit(lambda: jax.lax.scan(take_step, optimizer.init(PARAMS), length=steps)[1])
    return jax.device_get(run_steps())


def compute_first_update(optimizer, gradients=GRADIENTS, params=PARAMS, init=None):
    @jax.jit
    def compute(gradients, params):
        return optimizer.update(gradients, (init or optimizer.init)(params), params)[0]

    return jax.device_get(compute(gradients, params))


def test_adam_matches_optax_adamw_without_bias_decay():
    schedule = optax.warmup_cosine_decay_schedule(0.0, 0.1, 2, 200)
    reference = optax.adamw(schedule, weight_decay=0.5, mask={"kernel": True, "bias": False})
    assert_trees_close(
        compute_updates(training.adam(0.1, 200, 0.5), 200), compute_updates(reference, 200)
    )


def test_muon_update_descends_with_similar_singular_values():
    update = compute_first_update(training.muon(0.1))
    singular_values = np.linalg.svdvals(update["kernel"])
    assert (
        np.linalg.cond(GRADIENTS["kernel"]) > 20
        and singular_values.max() / singular_values.min() < 2
    )
    assert np.sqrt(np.mean(update["kernel"] ** 2)) == pytest.approx(0.02, rel=0.3)
    assert all(np.vdot(update[name], GRADIENTS[name]) < 0 for name in PARAMS)


@pytest.mark.slow
def test_muon_run_resumes_bit_for_bit(digits, tmp_path):
    flags = *make_small_run_flags(digits), "--optimizer=muon", "--weight_decay=0.1"
    for name, steps in (("uninterrupted", 50), ("resumed", 25), ("resumed", 50)):
        assert run_cli(*flags, f"--steps={steps}", f"--workdir={tmp_path / name}") == 0
    assert_trees_equal(read_state(tmp_path / "resumed"), read_state(tmp_path / "uninterrupted"))


@pytest.mark.parametrize("name", training.optimizers.OPTIMIZERS)
def test_learning_rate_is_read_from_the_state(name):
    make_optimizer = training.optimizers.OPTIMIZERS[name]
    update = compute_first_update(make_optimizer(1.0), init=make_optimizer(0.1).init)
    assert_trees_close(update, compute_first_update(make_optimizer(0.1)))


@pytest.mark.parametrize("make_optimizer", [training.adam, training.muon])
def test_only_weights_are_decayed_or_orthogonalized(make_optimizer):
    params = {
        "prior": {"logits": np.ones((6, 4), "f")},
        "decoder": {"bias": np.ones((6, 4, 1), "f")},
    }
    gradients = jax.tree.map(lambda x: GRADIENTS["kernel"].reshape(x.shape), params)
    update = compute_first_update(make_optimizer(0.1, None, 0.5), gradients, params)
    size = abs(update["prior"]["logits"][0, 0])
    assert_trees_close(update, jax.tree.map(lambda x: -size * np.sign(x), gradients), 1e-4)


def test_format_1_migration_moves_prior_momentum_from_muon_to_adam():
    params = {"prior": {"logits": np.ones((6, 4), "f")}, "kernel": np.ones((6, 4), "f")}
    old = optax.contrib.muon(-1.0).init(params)
    old = checkpoints.flatten_state(jax.tree.map(lambda x: x + 3, {"inner_state": [old]}))
    new = checkpoints.flatten_state(
        {"inner_state": training.muon(0.1).init(params).inner_state[:1]}
    )
    arrays = migrate_arrays(dict(old), 1, new)
    assert set(arrays) == set(new) != set(old)
    assert sorted(x.mean() for name, x in arrays.items() if name.endswith("logits")) == [3, 9]
