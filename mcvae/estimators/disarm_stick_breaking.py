"""DisARM's antithetic draw of a categorical variable, by stick breaking.

A class is selected by a sequence of Bernoulli trials: trial c selects class c with its fraction of
the remaining probability. The antithetic outcomes of the trials give a second draw from q. The most
probable class is ordered last, so no earlier trial succeeds with a probability above 1/2.
"""

import jax
import jax.numpy as jnp
from jax import Array
from jax.lax import stop_gradient

from mcvae.distributions import Categorical
from mcvae.samplers import iid

# The antithetic draw z', and the factor by which f(z) - f(z') gives the logits' gradient.
type AntitheticDraw = tuple[Array, Array]


def sample_antithetic(key: Array, q: Categorical, z: Array) -> AntitheticDraw:
    """Samples the antithetic outcomes of the trials, conditional on their having selected `z`."""
    probs, last_rank = stop_gradient(q).probs, q.num_classes
    is_mode = q.encode(probs.argmax(-1)) > 0
    ranks = jnp.where(is_mode, last_rank, jnp.broadcast_to(jnp.arange(last_rank), z.shape))
    other_probs = jnp.where(is_mode, 0, probs)
    tail_mass = jax.lax.cumsum(other_probs, z.ndim - 1, reverse=True) + probs.max(-1, keepdims=True)
    hazards = other_probs / tail_mass
    z_rank = jnp.where(z > 0, ranks, 0).max(-1, keepdims=True)

    # The trials before `z_rank` failed, so their antithetic trials are more likely to succeed.
    odds = hazards / (1 - hazards)
    success_probs = jnp.where(ranks < z_rank, odds, jnp.where(ranks > z_rank, hazards, 0))
    is_success = iid(key, 1, z.shape, dtype=z.dtype)[0] < success_probs
    pair_rank = jnp.where(is_success, ranks, last_rank).min(-1, keepdims=True)

    def compute_score(rank: Array) -> Array:
        return jnp.where(~is_mode & (ranks <= rank), (ranks == rank) - hazards, 0)

    # The noise of the trial at which the two draws diverge is integrated out, as in binary DisARM.
    weights = jnp.where(ranks == jnp.minimum(z_rank, pair_rank), 1 - hazards, 1)
    trial_factors = (compute_score(z_rank) - compute_score(pair_rank)) * weights / 2

    # A trial's logit is its class's logit minus the log-probability of the later classes.
    ratios = trial_factors / (tail_mass - other_probs)
    prefix_sum = jnp.where(is_mode, ratios.sum(-1, keepdims=True), jnp.cumsum(ratios, -1) - ratios)
    return (ranks == pair_rank).astype(z.dtype), trial_factors - probs * prefix_sum
