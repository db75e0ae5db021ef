"""Double CV: leave-one-out REINFORCE with a second, linear control variate."""

from typing import Any, Unpack

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from mcvae._core.estimate import Estimate
from mcvae._core.numerics import expand_like
from mcvae.distributions import DISCRETE, Distribution
from mcvae.estimators.core.declaration import estimator
from mcvae.estimators.core.draws import DrawOptions, Draws, Function
from mcvae.estimators.core.surrogates import subtract_leave_one_out_mean
from mcvae.estimators.gradient_controls import StackedPart, estimate_with_control


@estimator(
    init_control=lambda key, q: -jnp.ones(()),
    structures=("joint", "chain"),
    latents=DISCRETE,
    min_samples=2,
    independent_draws=True,
)
def double_cv(
    key: Array,
    f: Function,
    q: Distribution,
    num_samples: int = 2,
    control_params: ArrayLike = -1.0,
    **options: Unpack[DrawOptions],
) -> Estimate:
    """Estimates E_q[f] with Double CV: RLOO with a control variate that is linear in the draw.

    It applies RLOO to f_k + a g_k . (z_k - p) and subtracts a Cov[z] mean(g), where g_k is the mean
    of grad f over the draws other than k.

    Unbiased. f must be differentiable at hard draws. One call per draw. Titsias and Shi, "Double
    Control Variates for Gradient Estimation in Discrete Latent Variable Models", 2022.

    Args:
        key: The PRNG key.
        f: Maps one draw to one number per example.
        q: Bernoulli or Categorical latents, alone or in a Joint or Chain.
        num_samples: The number of draws, at least 2.
        control_params: The coefficient a, trained by `control_loss`.
        **options: `has_aux`, `has_key`, `chunk_size` and the other options of `Draws`.

    Returns:
        An `Estimate` of E_q[f], with its `control_loss`.
    """

    def compute_gradients(a: Array, values: Array, parts: list[StackedPart]) -> list[Array]:
        other_means = [
            part.gradients - subtract_leave_one_out_mean(part.gradients) for part in parts
        ]
        pairs = list(zip(parts, other_means, strict=True))
        linear_terms: Any = sum(q.event_sum(g * (z - q.probs)) for (q, z, _), g in pairs)
        signals = subtract_leave_one_out_mean(values) + a * subtract_leave_one_out_mean(
            linear_terms
        )
        return [
            expand_like(signals, z) * (z - q.probs) - a * q.multiply_covariance(g)
            for (q, z, _), g in pairs
        ]

    draws = Draws(key, f, q, num_samples, **options)
    return estimate_with_control(draws, compute_gradients, control_params)
