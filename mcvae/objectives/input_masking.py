"""Masks random cells in training, so that the encoder learns to handle missing values."""

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from mcvae.data.batches import Batch, get_features, replace_features
from mcvae.objectives.protocol import ObjectiveFunction, Result, Variables


def mask_inputs(
    elbo: ObjectiveFunction,
    variables: Variables,
    key: Array,
    x: Batch,
    step: ArrayLike | None,
    fraction: float,
) -> Result:
    """Returns `elbo` of `x` with cells set to NaN, at a rate uniform in [0, 2 * `fraction`]."""
    key, mask_key = jax.random.split(key)
    cells = get_features(x)
    noise = jax.random.uniform(mask_key, (len(cells), 1 + cells[0].size))
    mask = (noise[:, 1:] < 2 * fraction * noise[:, :1]).reshape(cells.shape)
    return elbo(variables, key, replace_features(x, jnp.where(mask, jnp.nan, cells)), step)
