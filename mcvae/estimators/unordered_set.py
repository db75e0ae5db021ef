"""The unordered set estimator, on draws made without replacement."""

import functools
import math
from typing import Any, Unpack

import jax
import jax.numpy as jnp
from jax import Array
from jax.lax import stop_gradient

from mcvae._core.chunking import map_indices
from mcvae._core.estimate import Estimate
from mcvae.distributions import DISCRETE, Discrete
from mcvae.estimators.core.declaration import estimator
from mcvae.estimators.core.draws import Draw, DrawOptions, Draws, Function
from mcvae.estimators.core.surrogates import gradient_term
from mcvae.estimators.exact import call_on_support, count_outcomes, mark_exact, sum_weighted
from mcvae.samplers import group_size, iid


@estimator(latents=DISCRETE, min_samples=2, independent_draws=True)
def unordered_set(
    key: Array, f: Function, q: Discrete, num_samples: int = 2, **options: Unpack[DrawOptions]
) -> Estimate:
    """Estimates E_q[f] with the unordered set estimator, on draws made without replacement.

    The value is sum_s p(s) R(S, s) f(s) over a set S of distinct draws, and the gradient uses the
    paper's built-in baseline.

    p(s) R(S, s) is the probability that s was drawn first, given S. Unbiased for any f, and exact
    if S is the whole support. `stderr` comes from `num_replicates` independent sets. One call per
    draw. Kool, van Hoof and Welling, "Estimating Gradients for Discrete Random Variables by
    Sampling without Replacement", 2020.

    Args:
        key: The PRNG key.
        f: Maps one draw to one number per example.
        q: One Bernoulli or Categorical.
        num_samples: The number of draws over all sets, at least 2.
        **options: `has_aux`, `has_key`, `chunk_size` and the other options of `Draws`.

    Returns:
        An `Estimate` of E_q[f], whose `value` has this gradient.
    """
    num_sets, chunk_size = options.pop("num_replicates", 1), options.get("chunk_size")
    size = min(group_size(iid, num_samples, num_sets), count_outcomes(q))
    options["chunk_size"] = max(1, chunk_size // size) if chunk_size else chunk_size
    draws = Draws(key, f, q, num_sets, **options)

    def compute_surrogate(draw: Draw) -> Array:
        z = _sample_without_replacement(draw.key, stop_gradient(q), size)
        log_probs = q.log_prob(z)
        values, aux = map_indices(
            lambda index: call_on_support(draw, z[index], log_probs[index]), size, chunk_size
        )
        weights, signals = _compute_weights_and_signals(*stop_gradient((log_probs, values)))
        draw.aux = sum_weighted(weights, aux)
        scores = gradient_term(log_probs, signals, log_probs).sum(0)
        offset = stop_gradient(values[0])
        return offset + sum_weighted(weights, values - offset[None]) + scores

    estimate = draws.estimate(draws.map(compute_surrogate), size)
    is_exact = size == count_outcomes(q) and not options.get("has_key")
    return mark_exact(estimate) if is_exact else estimate


@functools.partial(jax.jit, static_argnums=2)
def _sample_without_replacement(key: Array, q: Discrete, size: int) -> Array:
    """Samples `size` distinct outcomes of `q` by stochastic beam search.

    Outcome s has an Exp(p(s)) arrival time, and a prefix has the minimum time of its outcomes. The
    beam holds the `size` earliest prefixes.
    """
    batch_shape, class_count = q.batch_shape, q.num_classes

    def compute_log_probs(label: Array) -> Array:
        return q.variable_log_probs(q.encode(jnp.full((*batch_shape, q.num_variables), label)))

    table = jax.vmap(compute_log_probs, out_axes=-1)(jnp.arange(class_count))
    table = jnp.moveaxis(table.reshape(-1, q.num_variables, class_count), 1, 0)
    beam_shape = table.shape[1], size
    noise = -jnp.log(iid(key, q.num_variables, (*beam_shape, class_count), dtype=table.dtype))

    def extend_beam(beam: Any, inputs: Any) -> tuple[Any, Any]:
        (log_prob, log_time), (log_class, exponential) = beam, inputs
        log_wait = jnp.log(exponential) - log_class[:, None]
        min_log_wait = log_wait.min(-1, keepdims=True)
        delay = log_wait + jnp.log(-jnp.expm1(min_log_wait - log_wait)) - log_prob[..., None]
        times = jnp.logaddexp(log_time[..., None], delay)
        times = jnp.where(jnp.isneginf(log_prob)[..., None], jnp.inf, times)
        negated_times, selections = jax.lax.top_k(-jax.lax.collapse(times, 1), size)
        children = jax.lax.collapse(log_prob[..., None] + log_class[:, None], 1)
        return (jnp.take_along_axis(children, selections, 1), -negated_times), selections

    def backtrack(beam_index: Array, selections: Array) -> tuple[Array, Array]:
        return jnp.divmod(jnp.take_along_axis(selections, beam_index, 1), class_count)

    empty_beam = jnp.full(beam_shape, -jnp.inf, table.dtype)
    _, selections = jax.lax.scan(
        extend_beam, (empty_beam.at[:, 0].set(0), empty_beam), (table, noise)
    )
    beam_indices = jnp.broadcast_to(jnp.arange(size, dtype=selections.dtype), beam_shape)
    _, labels = jax.lax.scan(backtrack, beam_indices, selections, reverse=True)
    return q.encode(labels.transpose(2, 1, 0).reshape(size, *batch_shape, q.num_variables))


def _compute_weights_and_signals(log_probs: Array, values: Array) -> tuple[Array, Array]:
    """Returns p(s) R(S, s), and its product with f(s) minus the baseline.

    Both are integrals over the time t at which the first outcome outside S arrives, whose
    density given S is proportional to exp(-t) prod_s (1 - exp(-a_s t)), a_s = p(s) / p(not S).
    """
    size = len(log_probs)
    spacing = min(0.25, 0.7 / math.sqrt(size))
    log_time = jnp.arange(-18, math.log(size + 1) + 3.5, spacing, dtype=log_probs.dtype)
    log_time = log_time.reshape(-1, *(1,) * log_probs.ndim)
    probs = jnp.exp(log_probs)[None]
    outside_prob = jnp.maximum(1 - probs.sum(1, keepdims=True), 1e-20)

    # Below the floor of 1e-12, a_s cancels from both integrals.
    exposure = jnp.exp(log_time) * jnp.maximum(probs / outside_prob, 1e-12)
    arrival_probs = -jnp.expm1(-exposure)
    log_density = log_time - jnp.exp(log_time) + jnp.log(arrival_probs).sum(1, keepdims=True)
    density = jax.nn.softmax(log_density, 0)
    rates = exposure / arrival_probs * outside_prob / jnp.exp(log_time)
    rates = jnp.where(jnp.isneginf(log_probs)[None], 0, rates)

    weights = (density * rates).sum(0)
    deltas = jnp.where(weights > 0, values - values[:1], 0)[None]
    other_sums = (rates * deltas).sum(1, keepdims=True) - rates * deltas
    signals = weights * (1 - probs[0]) * deltas[0] - (density * rates * other_sums).sum(0)
    return weights / weights.sum(0, keepdims=True), signals
