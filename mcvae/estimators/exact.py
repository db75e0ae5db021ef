"""The exact expectation, by enumeration of a small support."""

import dataclasses
import math
from typing import Any, Unpack

import jax
import jax.numpy as jnp
from jax import Array
from jax.lax import stop_gradient

from mcvae._core.chunking import map_indices
from mcvae._core.errors import UsageError
from mcvae._core.estimate import Estimate
from mcvae._core.numerics import expand_like, zero_non_finite
from mcvae._core.strong_zero import multiply_strong_zero
from mcvae.distributions import DISCRETE, Distribution
from mcvae.estimators.core.declaration import estimator
from mcvae.estimators.core.draws import Draw, DrawOptions, Draws, Function

_DEFAULT_CHUNK_SIZE = 1024


@estimator(latents=DISCRETE, structures=("joint", "chain"), second_order=True)
def exact(
    key: Array,
    f: Function,
    q: Distribution,
    num_samples: int = 1,
    max_support: int = 2**16,
    **options: Unpack[DrawOptions],
) -> Estimate:
    """Computes the exact expectation, sum_z q(z) f(z), by enumeration.

    Any f. One call per outcome.

    Args:
        key: The PRNG key for f's own noise, with `has_key=True`.
        f: Maps one draw to one number per example.
        q: Bernoulli or Categorical latents, alone or in a Joint or Chain.
        num_samples: Repeats that average over f's own noise. It matters only with `has_key=True`.
        max_support: The maximum number of outcomes per example. A larger support raises an error.
        **options: `has_aux`, `has_key`, `chunk_size` and the other options of `Draws`.

    Returns:
        An `Estimate` of E_q[f], whose `stderr` is 0 unless f has noise of its own.

    >>> import mcvae
    >>> print(f"{exact(jax.random.key(0), jnp.sum, mcvae.Bernoulli(jnp.zeros(3))).value:.3f}")
    1.500
    """
    outcome_count = count_outcomes(q)
    if outcome_count > min(max_support, 2**31 - 1):
        raise UsageError(
            f"q has about 10^{math.log10(outcome_count):.1f} outcomes, above "
            f"max_support={max_support}; use local_expectation, unordered_set or rloo"
        )
    has_key = options.get("has_key", False)
    chunk_size = options.get("chunk_size") or _DEFAULT_CHUNK_SIZE
    if not has_key:
        num_samples, options = 1, {"has_aux": options.get("has_aux", False)}
    options["chunk_size"] = max(1, chunk_size // outcome_count)
    draws = Draws(key, f, q, num_samples, **options)

    def sum_outcomes(draw: Draw) -> Array:
        def evaluate_outcome(index: Array) -> tuple[Array, Array, Any]:
            z = _decode_outcome(q, index)
            log_prob = q.log_prob(z)
            return log_prob, *call_on_support(draw, z, log_prob)

        log_probs, values, aux = map_indices(evaluate_outcome, outcome_count, chunk_size)
        probs = jnp.exp(log_probs)
        draw.aux = sum_weighted(stop_gradient(probs), aux)
        offset = zero_non_finite(stop_gradient(sum_weighted(probs, values)))
        return offset + sum_weighted(probs, values - offset[None])

    estimate = draws.estimate(draws.map(sum_outcomes), outcome_count)
    return estimate if has_key else mark_exact(estimate)


def mark_exact(estimate: Estimate) -> Estimate:
    """Returns `estimate` with a `stderr` of 0, as for a sum over the whole support."""
    stderr = jnp.where(jnp.isnan(estimate.value), jnp.nan, jnp.zeros_like(estimate.value))
    return dataclasses.replace(estimate, stderr=stderr, dof=None, skew=None, margin=None)


def count_outcomes(q: Distribution) -> int:
    return math.prod(part.num_classes**part.num_variables for part in q.get_layout())


def call_on_support(draw: Draw, z: Any, log_prob: Array) -> tuple[Array, Any]:
    """Calls f at `z`, or at `draw.z` where `log_prob` is -inf, since f's gradient may be NaN."""
    mask = log_prob > -jnp.inf
    return draw.call(jax.tree.map(lambda x, y: jnp.where(expand_like(mask, x), x, y), z, draw.z))


def sum_weighted(weights: Array, values: Any) -> Any:
    """Sums `weights` times the pytree `values` over axis 0. A zero weight cancels NaN and inf."""

    def sum_leaf(x: Array) -> Array:
        if x.shape[: weights.ndim] != weights.shape:
            raise UsageError(f"aux's shape must start with {weights.shape[1:]}, got {x.shape[1:]}")
        weight, finite = expand_like(weights, x), jnp.isfinite(x)
        return (
            weight * jnp.where(finite, x, 0) + multiply_strong_zero(weight, jnp.where(finite, 0, x))
        ).sum(0)

    return jax.tree.map(sum_leaf, values)


def _decode_outcome(q: Distribution, index: Array) -> Any:
    """Returns the outcome whose variables are the digits of `index` in base `num_classes`."""

    def decode_leaf(leaf: Any) -> Array:
        nonlocal index
        digits = index // leaf.num_classes ** jnp.arange(leaf.num_variables) % leaf.num_classes
        index //= leaf.num_classes**leaf.num_variables
        return leaf.encode(jnp.broadcast_to(digits, (*leaf.batch_shape, leaf.num_variables)))

    return q.map_leaves(decode_leaf)
