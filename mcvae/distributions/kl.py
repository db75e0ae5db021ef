"""Closed-form KL divergences."""

import jax
import jax.numpy as jnp
from jax import Array

from mcvae._core.errors import UsageError, UsageTypeError
from mcvae._core.numerics import softplus
from mcvae.distributions.base import Distribution, Family
from mcvae.distributions.bernoulli import Bernoulli
from mcvae.distributions.categorical import Categorical
from mcvae.distributions.discrete import MAX_LOGIT
from mcvae.distributions.interop.wrapped import Wrapped
from mcvae.distributions.normal import Normal
from mcvae.distributions.structures import Joint


def has_kl(q: Distribution, p: Distribution) -> bool:
    """Returns whether `kl_divergence` has a closed form for `q` and `p`."""
    if isinstance(q, Joint) and isinstance(p, Joint):
        return q.parts.keys() == p.parts.keys() and all(
            has_kl(part, p.parts[name]) for name, part in q.parts.items()
        )
    if isinstance(q, Wrapped) and isinstance(p, Wrapped):
        try:
            jax.eval_shape(lambda: q.compute_kl_terms(p))
        except NotImplementedError:
            return False
        return True
    return type(q) is type(p) and type(q) in _KL_FUNCTIONS


def kl_divergence(q: Distribution, p: Distribution) -> Array:
    """Computes KL(q || p) in closed form.

    Args:
        q: A `Normal`, `Bernoulli` or `Categorical`, a wrapped distribution whose library has a
            closed form, or a `Joint` of them.
        p: A distribution of the same kind. It may be shared by all examples.

    Returns:
        One number per example.

    >>> print(kl_divergence(Normal(jnp.ones((3, 2)), 1.0), Normal(jnp.zeros(2), 1.0)))
    [1. 1. 1.]
    """
    total = kl_per_variable(q, p).sum(-1)
    # Rounding error can make the total slightly negative. Its gradient is still correct.
    return total - jax.lax.stop_gradient(jnp.minimum(total, 0))


def kl_per_variable(q: Distribution, p: Distribution) -> Array:
    """Returns the terms of `kl_divergence(q, p)`, with the latent variables on the last axis."""
    if not has_kl(q, p):
        raise UsageTypeError(
            f"no closed-form KL from {type(q).__name__} to {type(p).__name__}; "
            "estimate q.log_prob(z) - p.log_prob(z) instead"
        )
    if isinstance(q, Joint) and isinstance(p, Joint):
        return jnp.concatenate([kl_per_variable(x, p.parts[n]) for n, x in q.parts.items()], -1)
    if isinstance(q, Wrapped) and isinstance(p, Wrapped):
        return q.compute_kl_terms(p)
    assert isinstance(q, Family) and isinstance(p, Family)
    if q.event_shape != p.event_shape:
        raise UsageError(f"q has latents of shape {q.event_shape}, but p has {p.event_shape}")
    rank = max(len(q.batch_shape), len(p.batch_shape)) + q.event_ndim
    pair = jax.tree.map(lambda x: jax.lax.broadcast_to_rank(x, rank), (q, p))
    return _KL_FUNCTIONS[type(q)](*pair)  # type: ignore[operator]


def _normal_kl(q: Normal, p: Normal) -> Array:
    ratio = q.scale / p.scale
    return (jnp.square(ratio) + jnp.square((q.loc - p.loc) / p.scale) - 1) / 2 - jnp.log(ratio)


def _bernoulli_kl(q: Bernoulli, p: Bernoulli) -> Array:
    def compute_term(q_logits: Array, p_logits: Array) -> Array:
        term = jax.nn.sigmoid(q_logits) * (softplus(-p_logits) - softplus(-q_logits))
        return jnp.where((p_logits <= -MAX_LOGIT) & (q_logits > -MAX_LOGIT), jnp.inf, term)

    term_of_ones = compute_term(q.finite_logits, p.finite_logits)
    return term_of_ones + compute_term(-q.finite_logits, -p.finite_logits)


def _categorical_kl(q: Categorical, p: Categorical) -> Array:
    log_ratio = jnp.where(p.log_probs <= -MAX_LOGIT, jnp.inf, q.log_probs - p.log_probs)
    return (q.probs * jnp.where(q.probs == 0, 0, log_ratio)).sum(-1)


_KL_FUNCTIONS = {Normal: _normal_kl, Bernoulli: _bernoulli_kl, Categorical: _categorical_kl}
