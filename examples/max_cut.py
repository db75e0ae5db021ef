"""Finds a maximum cut of a graph by gradient ascent on the expected size of a random cut."""

import jax
import jax.numpy as jnp

import mcvae

# The Petersen graph: an outer cycle, an inner star, and five spokes. Its maximum cut has 12 edges.
vertices = jnp.arange(5)
heads = jnp.concatenate([vertices, vertices + 5, vertices])
tails = jnp.concatenate([(vertices + 1) % 5, (vertices + 2) % 5 + 5, vertices + 5])


def count_cut_edges(partition):
    """Returns the size of the cut. `rloo` does not require f to be differentiable."""
    return (partition[..., heads] != partition[..., tails]).sum(-1)


def step(logits, key):
    def expected_cut(logits):
        return mcvae.rloo(key, count_cut_edges, mcvae.Bernoulli(logits), num_samples=16).value.sum()

    return logits + 0.5 * jax.grad(expected_cut)(logits), None


initial_logits = jnp.zeros((8, 10))  # Eight parallel searches, as independent examples.
logits, _ = jax.lax.scan(step, initial_logits, jax.random.split(jax.random.key(0), 200))
max_cut_size = count_cut_edges(logits > 0).max()
print(f"The best cut has {max_cut_size} edges")
assert max_cut_size == 12
