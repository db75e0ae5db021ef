"""The learned baselines C(x) that a score estimator subtracts from f, one for each layer."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import Array

from mcvae._core.numerics import as_float
from mcvae.data import Batch
from mcvae.models import MLP, Model, Params
from mcvae.models.dense import flatten_batch
from mcvae.models.module_calls import call_module, init_module
from mcvae.models.optional_methods import OptionalMethods, get_optional_method
from mcvae.models.protocol import Latents

_NETWORK = MLP(hidden=(100,), outputs=1)
_OUTPUT_SCALE = 10  # Examples differ by tens of nats, which unscaled outputs are slow to reach.


def init_params(key: Array, model: Model, x: Batch, lower_layers: Sequence[Latents]) -> Params:
    """Returns the parameters of one baseline of `x`, and of one for each of `lower_layers`."""
    return {
        f"baseline_{index + 1}": init_module(_NETWORK, jax.random.fold_in(key, index), inputs)[1]
        for index, inputs in enumerate((_get_inputs(model, x), *lower_layers))
    }


def compute_first_layer(controls: Params, model: Model, x: Batch) -> Array:
    """Returns C(x), one number per example."""
    return _apply_network(controls["baseline_1"], _get_inputs(model, x))


def compute_upper_layer(controls: Params, lower_layers: Sequence[Latents]) -> Array:
    """Returns the baseline of the layer above the draws `lower_layers`."""
    return _apply_network(controls[f"baseline_{len(lower_layers) + 1}"], lower_layers[-1])


def _apply_network(params: Params, inputs: Latents) -> Array:
    return _OUTPUT_SCALE * call_module(_NETWORK, params, inputs)[:, 0]


def _get_inputs(model: Model, x: Batch) -> Array:
    if baseline_input := get_optional_method(model, OptionalMethods.baseline_input):
        return baseline_input(x)
    return jnp.nan_to_num(flatten_batch(jax.tree.map(as_float, x)))
