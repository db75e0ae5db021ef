"""REINFORCE and RLOO: the score-function gradients that have no state."""

from collections.abc import Callable
from typing import Unpack

from jax import Array

from mcvae._core.estimate import Estimate
from mcvae.distributions import Distribution, Scan
from mcvae.estimators.core.declaration import STRUCTURES_WITH_SCAN, estimator
from mcvae.estimators.core.draws import DrawOptions, Draws, Function
from mcvae.estimators.core.surrogates import (
    score_term,
    subtract_leave_one_out_mean,
    sum_sequential_score_terms,
)


@estimator(structures=STRUCTURES_WITH_SCAN, second_order=True)
def reinforce(
    key: Array, f: Function, q: Distribution, num_samples: int = 1, **options: Unpack[DrawOptions]
) -> Estimate:
    """Estimates E_q[f] with REINFORCE, the score-function gradient: grad f + f grad log q.

    Unbiased for any f and q, with a high variance. One call per draw. Williams, "Simple statistical
    gradient-following algorithms for connectionist reinforcement learning", 1992.

    Args:
        key: The PRNG key.
        f: Maps one draw to one number per example or, for a Scan, one per example and step.
        q: The distribution to draw from.
        num_samples: The number of draws.
        **options: `has_aux`, `has_key`, `chunk_size` and the other options of `Draws`.

    Returns:
        An `Estimate` of E_q[f], whose `value` has this gradient.
    """
    return _estimate_with_scores(Draws(key, f, q, num_samples, **options), lambda values: values)


@estimator(
    structures=STRUCTURES_WITH_SCAN, min_samples=2, independent_draws=True, second_order=True
)
def rloo(
    key: Array, f: Function, q: Distribution, num_samples: int = 2, **options: Unpack[DrawOptions]
) -> Estimate:
    """Estimates E_q[f] with leave-one-out REINFORCE: (f_k - mean of the other f) grad log q_k.

    Unbiased for any f and q. Needs two or more independent draws. One call per draw. Kool, van Hoof
    and Welling, "Buy 4 REINFORCE Samples, Get a Baseline for Free!", 2019.

    Args:
        key: The PRNG key.
        f: Maps one draw to one number per example or, for a Scan, one per example and step.
        q: The distribution to draw from.
        num_samples: The number of draws, at least 2.
        **options: `has_aux`, `has_key`, `chunk_size` and the other options of `Draws`.

    Returns:
        An `Estimate` of E_q[f], whose `value` has this gradient.

    >>> import jax, jax.numpy as jnp, mcvae
    >>> def mean(logits):
    ...     return rloo(jax.random.key(0), jnp.sum, mcvae.Bernoulli(logits), 10_000).value
    >>> print(jax.grad(mean)(jnp.zeros(1)).round(2))
    [0.25]
    """
    return _estimate_with_scores(
        Draws(key, f, q, num_samples, **options), subtract_leave_one_out_mean
    )


def _estimate_with_scores(draws: Draws, compute_signals: Callable[[Array], Array]) -> Estimate:
    if isinstance(draws.q, Scan):
        tail_sums, scores = draws.map(lambda draw: draw.compute_returns_and_scores())
        terms = sum_sequential_score_terms(tail_sums, scores, compute_signals(tail_sums))
        return draws.estimate(tail_sums[..., 0] + terms)
    values, scores = draws.map(lambda draw: (draw.value, draw.score))
    return draws.estimate(values + score_term(values, scores, compute_signals(values)))
