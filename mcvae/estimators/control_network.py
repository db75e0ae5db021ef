"""The small network inside the built-in learned controls."""

import jax
import jax.numpy as jnp
from jax import Array

Network = dict[str, Array]


def init_network(key: Array, input_size: int, hidden_size: int, output_size: int) -> Network:
    """Returns parameters with one hidden layer. The output is 0, so it adds no initial variance."""
    weight_key, bias_key = jax.random.split(key)
    return {
        "hidden_weight": jax.random.normal(weight_key, (input_size, hidden_size)) / input_size**0.5,
        "hidden_bias": 0.1 * jax.random.normal(bias_key, (hidden_size,)),
        "output_weight": jnp.zeros((hidden_size, output_size)),
    }


def apply_network(network: Network, x: Array) -> Array:
    bias = jax.lax.broadcast_to_rank(network["hidden_bias"], x.ndim)
    return jax.nn.leaky_relu(x @ network["hidden_weight"] + bias, 0.3) @ network["output_weight"]
