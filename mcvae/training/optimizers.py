"""Optax optimizers that store the learning rate in their state, so all rates share a program."""

from typing import Any

import jax
import optax

_NON_WEIGHT_NAMES = {"bias", "prior", "likelihood"}


def adam(
    learning_rate: optax.ScalarOrSchedule, decay_steps: int | None = None, weight_decay: float = 0.0
) -> optax.GradientTransformation:
    """Creates Adam with Optax's defaults.

    Args:
        learning_rate: A number, or an Optax schedule.
        decay_steps: If given, the rate rises over the first hundredth of these steps, and then
            falls to 0 along a cosine.
        weight_decay: Each step shrinks the weight matrices and kernels by this times the rate.
            Biases, and the groups "prior" and "likelihood", are not decayed.

    Returns:
        The optimizer.
    """
    return _make_optimizer(optax.scale_by_adam(), learning_rate, decay_steps, weight_decay)


def muon(
    learning_rate: optax.ScalarOrSchedule, decay_steps: int | None = None, weight_decay: float = 0.0
) -> optax.GradientTransformation:
    """Creates Muon: orthogonalized momentum for weight matrices, and Adam for other parameters.

    Its updates have the size of Adam's. A step costs more and makes more progress, so it suits
    large batches or many particles.

    Args:
        learning_rate, decay_steps, weight_decay: As for `adam`.

    Returns:
        The optimizer.
    """
    direction = optax.contrib.muon(
        -1.0, consistent_rms=0.2, muon_weight_dimension_numbers=_get_muon_axes
    )
    return _make_optimizer(direction, learning_rate, decay_steps, weight_decay)


OPTIMIZERS = {"adam": adam, "muon": muon}


def _make_optimizer(
    direction: optax.GradientTransformation,
    learning_rate: optax.ScalarOrSchedule,
    decay_steps: int | None,
    weight_decay: float,
) -> optax.GradientTransformation:
    schedule = optax.constant_schedule(1.0)
    if decay_steps is not None and decay_steps > 1:
        schedule = optax.warmup_cosine_decay_schedule(0.0, 1.0, decay_steps // 100, decay_steps)
    decay = optax.identity()
    if weight_decay:
        decay = optax.add_decayed_weights(weight_decay, _mask_weights)

    def make_chain(learning_rate: Any) -> optax.GradientTransformation:
        scale = optax.scale_by_learning_rate(lambda step: learning_rate * schedule(step))
        return optax.chain(direction, decay, scale)

    return optax.inject_hyperparams(make_chain)(learning_rate)


def _mask_weights(params: Any) -> Any:
    def is_weight(path: Any, leaf: Any) -> bool:
        names = jax.tree_util.keystr(path, simple=True, separator=".").split(".")
        return leaf.ndim > 1 and not _NON_WEIGHT_NAMES.intersection(names)

    return jax.tree.map_with_path(is_weight, params)


def _get_muon_axes(params: Any) -> Any:
    """Returns Muon's dimension numbers for each weight matrix of `params`, and None elsewhere."""

    def mark_leaf(leaf: Any, is_weight: bool) -> Any:
        return optax.contrib.MuonDimensionNumbers() if is_weight and leaf.ndim == 2 else None

    return jax.tree.map(mark_leaf, params, _mask_weights(params))
