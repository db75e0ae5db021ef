"""Requires two devices. An error on one of them must not deadlock the other."""

import jax
import jax.numpy as jnp
import pytest

import mcvae
from mcvae._core.derivative_guards import unwrap_runtime_errors


def compute_gradient(logits, is_coupled):
    def f(z):
        return (z * jnp.where(is_coupled, z.mean(0), 1)).sum(-1)

    def estimate(logits):
        return mcvae.rloo(jax.random.key(0), f, mcvae.Bernoulli(logits), 8).value.sum()

    return jax.grad(estimate)(logits)


def compute_sharded_gradient(logits, is_coupled):
    def compute_local_gradient(logits):
        is_second_shard = jax.lax.axis_index("batch") == 1
        return jax.lax.psum(compute_gradient(logits, is_coupled & is_second_shard), "batch")

    return jax.shard_map(compute_local_gradient, in_specs=jax.P("batch"), out_specs=jax.P())(logits)


if __name__ == "__main__":
    auto, explicit = jax.sharding.AxisType.Auto, jax.sharding.AxisType.Explicit
    for axis_type, function in (
        (auto, compute_gradient),
        (explicit, compute_gradient),
        (auto, compute_sharded_gradient),
    ):
        with jax.set_mesh(jax.make_mesh((2,), ("batch",), axis_types=(axis_type,))):
            logits, compiled = jax.device_put(jnp.zeros((4, 2)), jax.P("batch")), jax.jit(function)
            assert jnp.isfinite(compiled(logits, False)).all()
            with pytest.raises(mcvae.UsageError, match="couples"), unwrap_runtime_errors():
                compiled(logits, True).block_until_ready()
