"""Scores of saturated draws: those that round to a bound of the support, or to a coarse grid.

The score at the rounded draw differs from that at the exact draw. Beta(0.1, 0.1) has a tenth of its
mass within float32's spacing of 1, which biases the gradient of its mean by a fifth.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.lax import stop_gradient
from jax.scipy.special import gammaln

from mcvae._core.derivative_guards import forbid_derivative_if
from mcvae._core.numerics import as_float
from mcvae.distributions.interop.bijections import ExpandedBase
from mcvae.distributions.interop.introspection import RESHAPES, is_library_class, is_numpyro

# A draw is saturated if log q changes by this much between it and the next float.
_MAX_LOG_DENSITY_STEP = 0.5


def sample_in_log_space(key: Array, dist: Any) -> tuple[Array, Array] | None:
    """Samples a Gamma, Beta or Dirichlet `dist` through the logarithms of Gamma variables.

    Returns the reparameterized draw, and a log q whose gradient is the exact score, because it is
    evaluated at the unrounded draw. Returns None for any other family.
    """
    shape, base = (*dist.batch_shape, *dist.event_shape), dist
    while isinstance(base, ExpandedBase) or any(is_library_class(base, name) for name in RESHAPES):
        base = base.base_dist if is_numpyro(base) else base.distribution

    def get_parameters(*names: str) -> list[Array]:
        return [jnp.broadcast_to(as_float(getattr(base, name)), shape) for name in names]

    if is_library_class(base, "Gamma"):
        return _sample_gamma(key, *get_parameters("concentration", "rate"))
    if is_library_class(base, "Dirichlet"):
        return _sample_dirichlet(key, *get_parameters("concentration"))
    if is_library_class(base, "Beta"):
        names = ("concentration1", "concentration0") if is_numpyro(base) else ("alpha", "beta")
        z, log_q = _sample_dirichlet(key, jnp.stack(get_parameters(*names), -1))
        return z[..., 0], log_q
    return None


def _sample_gamma(key: Array, concentration: Array, rate: Array) -> tuple[Array, Array]:
    log_z = jax.random.loggamma(key, concentration, dtype=concentration.dtype) - jnp.log(rate)
    log_standard = stop_gradient(log_z) + jnp.log(rate)
    log_q = concentration * log_standard - jnp.exp(log_standard) - gammaln(concentration)
    return jnp.maximum(jnp.exp(log_z), jnp.finfo(log_z.dtype).tiny), log_q - stop_gradient(log_z)


def _sample_dirichlet(key: Array, concentration: Array) -> tuple[Array, Array]:
    log_z = jax.nn.log_softmax(jax.random.loggamma(key, concentration, dtype=concentration.dtype))
    log_q = ((concentration - 1) * stop_gradient(log_z) - gammaln(concentration)).sum(-1)
    limits = jnp.finfo(log_z.dtype)
    z = jnp.clip(jnp.exp(log_z), limits.tiny, 1 - limits.eps)
    return z, log_q + gammaln(concentration.sum(-1))


def refuse_saturated_score(
    log_q: Array, z: Array, dist: Any, log_density: Callable[[Any, Array], Array]
) -> Array:
    """Returns `log_q`, whose derivative raises an error at run time if the draw `z` is saturated.

    `dist` is a continuous distribution and a pytree, and `log_q` is `log_density(dist, z)`.
    """
    message = (
        f"a draw of this {type(dist).__name__} is saturated: its density changes by a large factor "
        f"within the spacing of {z.dtype}, so its score would be biased. Use pathwise, enable "
        "jax_enable_x64, or keep its parameters away from their bounds"
    )
    z, fixed_dist = stop_gradient(z), stop_parameter_gradients(dist)
    spacing = jnp.maximum(jnp.abs(z) * jnp.finfo(z.dtype).eps, jnp.finfo(z.dtype).tiny)

    def detect_saturation(point: Array) -> Array:
        values, pullback = jax.vjp(lambda point: log_density(fixed_dist, point), point)
        (slope,) = pullback(jnp.ones_like(values))
        return (jnp.abs(slope) * spacing > _MAX_LOG_DENSITY_STEP).any() | (values == jnp.inf).any()

    # The slope at z alone would miss a narrow peak that every draw rounds to.
    is_saturated = jax.vmap(detect_saturation)(jnp.stack([z, z + spacing])).any()
    return forbid_derivative_if(is_saturated | jnp.isinf(z).any(), log_q, message)


def stop_parameter_gradients(dist: Any) -> Any:
    """Returns `dist` with `stop_gradient` on its arrays. Other leaves, like shapes, stay static."""
    return jax.tree.map(lambda leaf: stop_gradient(leaf) if isinstance(leaf, Array) else leaf, dist)
