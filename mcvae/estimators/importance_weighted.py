"""IWAE, DReG, VIMCO, OVIS and RWS: gradients of the importance-weighted bound. See `iwae`.

`num_particles` sets the objective; `num_samples` independent repeats of the bound are averaged, and
give its standard error.
"""

import dataclasses
from collections.abc import Callable
from typing import Any, Unpack

import jax
import jax.numpy as jnp
from jax import Array
from jax.lax import stop_gradient

from mcvae._core.derivative_guards import forbid_derivative_if
from mcvae._core.estimate import Estimate
from mcvae._core.numerics import expand_like, validate_positive_int
from mcvae.distributions import CONTINUOUS, Distribution
from mcvae.estimators.core import weights
from mcvae.estimators.core.declaration import (
    STRUCTURES_WITH_SCAN,
    create_first_order_guard,
    estimator,
)
from mcvae.estimators.core.draws import Draw, DrawOptions, Draws, Function
from mcvae.estimators.core.surrogates import gradient_term
from mcvae.estimators.resampling import cap_sizes, resample_systematic

_BOUND_TRAITS: dict[str, Any] = {"objective": "bound", "independent_draws": True}
_PATHWISE_TRAITS = _BOUND_TRAITS | {"latents": CONTINUOUS, "structures": ("joint", "chain", "scan")}
_SUPPORT_MESSAGE = (
    "a particle is outside the support of log_joint, where its weight jumps to 0, so the "
    "pathwise gradient of the bound would be biased. Give q the same support, or use vimco"
)


class _Particles:
    """Draws arranged as (particles, repeats, *examples)."""

    def __init__(
        self,
        key: Array,
        f: Function,
        q: Distribution,
        count: int,
        repeats: int,
        options: DrawOptions,
    ) -> None:
        self._shape = count, validate_positive_int("num_samples", repeats)
        self._draws = Draws(key, f, q, count * repeats, **options)

    def map(self, fn: Callable[[Draw], Any], reparameterize: bool | None = None) -> Any:
        outputs = self._draws.map(fn, reparameterize)
        return jax.tree.map(lambda x: x.reshape(*self._shape, *x.shape[1:]), outputs)

    def estimate(
        self, log_weights: Array, *terms: tuple[Array, Array], extra_calls: int = 0
    ) -> Estimate:
        """Returns the bound. Each (x, c) in `terms` adds sum_k c_k grad x_k to its gradient."""
        bounds = weights.log_mean_exp(log_weights)
        for x, coefficient in terms:
            bounds += gradient_term(x, coefficient, x).sum(0)
        if self._draws.may_cross_support_boundary():
            crosses_edge = jnp.isneginf(log_weights).any(0) & jnp.isfinite(log_weights).any(0)
            bounds = forbid_derivative_if(crosses_edge, bounds, _SUPPORT_MESSAGE)
        log_weights = stop_gradient(log_weights).swapaxes(0, 1)
        return self._draws.estimate(bounds, extra_calls=extra_calls, log_weights=log_weights)

    def estimate_resampled(self, count: int, use_dreg: bool) -> Estimate:
        """Returns the bound, with a gradient from `count` particles: DReG's, or else IWAE's."""
        draws = self._draws
        draws.mix_examples("num_resampled")

        def run_forward(draw: Draw) -> tuple[Array, Array, Any]:
            log_q = draw.path_log_prob if use_dreg else draw.log_prob
            return stop_gradient(draw.value - draw.log_prob), log_q, draw.z

        log_weights, log_q, z = self.map(run_forward, True)
        v = weights.normalize_weights(log_weights)
        sizes = cap_sizes(jnp.moveaxis(v, 0, -1), count)
        indices, factors = resample_systematic(draws.key, sizes, count)

        def gather_selected(x: Array) -> Array:
            return jnp.take_along_axis(x, expand_like(indices, x), 0, mode="promise_in_bounds")

        v, log_q, z = jax.tree.map(gather_selected, (v, log_q, z))
        z_scale = v if use_dreg else jnp.ones_like(v)
        z = jax.tree.map(lambda z: _scale_gradient(z, expand_like(z_scale, z)), z)
        log_p = draws.f_at_each(jax.tree.map(lambda z: jax.lax.collapse(z, 0, 2), z))
        p_term = log_p.reshape(v.shape), v * factors
        q_term = log_q, -v * factors * z_scale
        estimate = self.estimate(log_weights, p_term, q_term, extra_calls=len(log_p))
        value = create_first_order_guard("num_resampled")(estimate.value)
        return dataclasses.replace(estimate, value=value)


@estimator(second_order=True, independent_examples=False, **_PATHWISE_TRAITS)
def iwae(
    key: Array,
    log_joint: Function,
    q: Distribution,
    num_particles: int = 1,
    num_samples: int = 1,
    num_resampled: int | None = None,
    **options: Unpack[DrawOptions],
) -> Estimate:
    """Estimates the importance-weighted bound with its pathwise gradient (IWAE).

    The bound is L = log mean_k w_k, where w = p(x, z) / q(z). Its gradient is
    sum_k v_k grad log w_k, where v_k is w_k over the sum of the weights.

    Unbiased for the bound. Needs a differentiable log_joint. One call per particle. Burda, Grosse
    and Salakhutdinov, "Importance Weighted Autoencoders", 2016.

    Args:
        key: The PRNG key.
        log_joint: Maps one draw to log p(x, z), one number per example.
        q: The proposal.
        num_particles: K, the number of particles in the bound.
        num_samples: The number of independent repeats of the bound.
        num_resampled: Differentiates only this many particles, selected per example by weight. The
            value still uses all K, and the gradient is still unbiased. It needs independent
            examples and no `has_key`, and gives no second derivatives.
        **options: `has_aux`, `has_key`, `chunk_size` and the other options of `Draws`.

    Returns:
        An `Estimate` of the bound, with its `log_weights`.
    """
    particles = _Particles(key, log_joint, q, num_particles, num_samples, options)
    if count := _get_resample_count(num_resampled, num_particles):
        return particles.estimate_resampled(count, use_dreg=False)
    return particles.estimate(particles.map(lambda draw: draw.value - draw.log_prob, True))


@estimator(**_PATHWISE_TRAITS)
def dreg(
    key: Array,
    log_joint: Function,
    q: Distribution,
    num_particles: int = 1,
    num_samples: int = 1,
    num_resampled: int | None = None,
    **options: Unpack[DrawOptions],
) -> Estimate:
    """Estimates the importance-weighted bound with a doubly reparameterized gradient (DReG).

    log_joint's parameters get IWAE's gradient, and q's get sum_k v_k^2 grad_z log w_k dz/dphi.
    `iwae` defines w and v.

    Unbiased for the bound. Needs a differentiable log_joint. One call per particle. Tucker, Lawson,
    Gu and Maddison, "Doubly Reparameterized Gradient Estimators", 2019.

    Args:
        key: The PRNG key.
        log_joint: Maps one draw to log p(x, z), one number per example.
        q: The proposal.
        num_particles: K, the number of particles in the bound.
        num_samples: The number of independent repeats of the bound.
        num_resampled: Differentiates only this many particles, selected by weight. See `iwae`.
        **options: `has_aux`, `has_key`, `chunk_size` and the other options of `Draws`.

    Returns:
        An `Estimate` of the bound, with its `log_weights`.
    """
    particles = _Particles(key, log_joint, q, num_particles, num_samples, options)
    if count := _get_resample_count(num_resampled, num_particles):
        return particles.estimate_resampled(count, use_dreg=True)
    log_weights = stop_gradient(particles.map(lambda draw: draw.value - draw.log_prob, True))
    v = weights.normalize_weights(log_weights)

    # The second pass repeats the first one's values, so jit computes them once unless chunked.
    def evaluate_scaled(draw: Draw) -> tuple[Array, Array]:
        v_k = jax.lax.collapse(v, 0, 2)[draw.index]
        z = jax.tree.map(lambda z: _scale_gradient(z, expand_like(v_k, z)), draw.z)
        return draw.evaluate(z), draw.path_log_prob

    log_p, log_q = particles.map(evaluate_scaled, True)
    return particles.estimate(log_weights, (log_p, v), (log_q, -jnp.square(v)))


def _get_resample_count(num_resampled: int | None, num_particles: int) -> int | None:
    """Returns `num_resampled`, or None if it is not below `num_particles`."""
    if (
        num_resampled is None
        or validate_positive_int("num_resampled", num_resampled) >= num_particles
    ):
        return None
    return num_resampled


@jax.custom_jvp
def _scale_gradient(x: Array, factor: Array) -> Array:
    return x


_scale_gradient.defjvps(lambda dx, _, x, factor: (dx * factor).astype(x.dtype), None)


@estimator(structures=STRUCTURES_WITH_SCAN, min_samples=2, **_BOUND_TRAITS)
def vimco(
    key: Array,
    log_joint: Function,
    q: Distribution,
    num_particles: int = 2,
    num_samples: int = 1,
    **options: Unpack[DrawOptions],
) -> Estimate:
    """Estimates the importance-weighted bound with a leave-one-out baseline per particle (VIMCO).

    The gradient is sum_k v_k grad log w_k + (L - L_k) grad log q_k, where L_k is L with w_k
    replaced by the other weights' geometric mean. `iwae` defines L, w and v.

    Unbiased for the bound, for any q. One call per particle. Mnih and Rezende, "Variational
    Inference for Monte Carlo Objectives", 2016.

    Args:
        key: The PRNG key.
        log_joint: Maps one draw to log p(x, z), one number per example.
        q: The proposal.
        num_particles: K, the number of particles in the bound, at least 2.
        num_samples: The number of independent repeats of the bound.
        **options: `has_aux`, `has_key`, `chunk_size` and the other options of `Draws`.

    Returns:
        An `Estimate` of the bound, with its `log_weights`.
    """
    particles = _Particles(key, log_joint, q, num_particles, num_samples, options)
    log_weights, scores = particles.map(lambda draw: (draw.value - draw.log_prob, draw.score))
    return particles.estimate(log_weights, (scores, weights.compute_vimco_signals(log_weights)))


@estimator(structures=STRUCTURES_WITH_SCAN, min_samples=2, **_BOUND_TRAITS)
def ovis(
    key: Array,
    log_joint: Function,
    q: Distribution,
    num_particles: int = 2,
    num_samples: int = 1,
    num_auxiliary: int = 0,
    **options: Unpack[DrawOptions],
) -> Estimate:
    """Estimates the importance-weighted bound with minimum-variance controls c_k (OVIS).

    q's parameters get sum_k (L - v_k - c_k) grad log q_k. `iwae` defines L, w and v.

    c_k is L with w_k set to zero (the paper's gamma = 0), or the mean of L - v_k with w_k replaced
    by each of `num_auxiliary` further particles. Unbiased for the bound, for any q. One call per
    particle. Lievin, Dittadi, Christensen and Winther, "Optimal Variance Control of the
    Score-Function Gradient Estimator for Importance-Weighted Bounds", 2020.

    Args:
        key: The PRNG key.
        log_joint: Maps one draw to log p(x, z), one number per example.
        q: The proposal.
        num_particles: K, the number of particles in the bound, at least 2.
        num_samples: The number of independent repeats of the bound.
        num_auxiliary: The number of additional particles, used only in the control.
        **options: `has_aux`, `has_key`, `chunk_size` and the other options of `Draws`.

    Returns:
        An `Estimate` of the bound, with its `log_weights`.
    """
    count = num_particles + (
        num_auxiliary and validate_positive_int("num_auxiliary", num_auxiliary)
    )
    particles = _Particles(key, log_joint, q, count, num_samples, options)
    log_weights, scores = particles.map(lambda draw: (draw.value - draw.log_prob, draw.score))
    log_weights, auxiliary = log_weights[:num_particles], log_weights[num_particles:]
    if num_auxiliary:
        signals = weights.compute_sampled_ovis_signals(log_weights, auxiliary)
    else:
        signals = weights.compute_ovis_signals(log_weights)
    return particles.estimate(log_weights, (scores[:num_particles], signals))


@estimator(biased=True, structures=("joint", "chain", "scan"), min_samples=2, **_BOUND_TRAITS)
def rws(
    key: Array,
    log_joint: Function,
    q: Distribution,
    num_particles: int = 2,
    num_samples: int = 1,
    **options: Unpack[DrawOptions],
) -> Estimate:
    """Runs the wake phases of reweighted wake-sleep: sum_k v_k (grad log p_k + grad log q_k).

    Unbiased for the bound in log_joint's parameters. q's follow KL(posterior || q) instead. Any q.
    One call per particle. Bornschein and Bengio, "Reweighted Wake-Sleep", 2015.

    Args:
        key: The PRNG key.
        log_joint: Maps one draw to log p(x, z), one number per example.
        q: The proposal.
        num_particles: K, the number of particles in the bound, at least 2.
        num_samples: The number of independent repeats of the bound.
        **options: `has_aux`, `has_key`, `chunk_size` and the other options of `Draws`.

    Returns:
        An `Estimate` of the bound, with its `log_weights`.
    """
    particles = _Particles(key, log_joint, q, num_particles, num_samples, options)
    log_p, log_q = particles.map(lambda draw: (draw.value, draw.log_prob), False)
    log_weights = log_p - stop_gradient(log_q)
    return particles.estimate(log_weights, (log_q, weights.normalize_weights(log_weights)))
