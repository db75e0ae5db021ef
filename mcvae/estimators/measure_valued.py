"""The measure-valued gradient, which varies one latent variable at a time."""

import math
from typing import Unpack

import jax
import jax.numpy as jnp
from jax import Array
from jax.lax import stop_gradient

from mcvae._core.estimate import Estimate
from mcvae.distributions import Distribution, Normal
from mcvae.estimators.core.declaration import estimator
from mcvae.estimators.core.draws import Draw, DrawOptions, Draws, Function
from mcvae.estimators.core.surrogates import gradient_term
from mcvae.estimators.local_expectation import Variation, estimate_coordinatewise
from mcvae.samplers import iid


@estimator(latents=("normal", "bernoulli"), structures=("joint", "chain"))
def measure_valued(
    key: Array, f: Function, q: Distribution, num_samples: int = 1, **options: Unpack[DrawOptions]
) -> Estimate:
    """Writes each derivative of q as a difference of two densities, and draws from both.

    For a Normal's mean, (f(m + sW) - f(m - sW)) / (s sqrt(2 pi)) with W Rayleigh; for its scale,
    (f(m + sM) - f(m + sMU)) / s with M double-sided Maxwell and U uniform. For a Bernoulli it is
    `local_expectation`. Unbiased for any f, continuous or not. One call per draw, four more per
    Normal variable, and one more per Bernoulli variable. Mohamed, Rosca, Figurnov and Mnih, "Monte
    Carlo Gradient Estimation in Machine Learning", 2020.

    Args:
        key: The PRNG key.
        f: Maps one draw to one number per example.
        q: Normal or Bernoulli latents, alone or in a Joint or Chain.
        num_samples: The number of draws.
        **options: `has_aux`, `has_key`, `chunk_size` and the other options of `Draws`.

    Returns:
        An `Estimate` of E_q[f], whose `value` has this gradient.
    """
    return estimate_coordinatewise(Draws(key, f, q, num_samples, **options), _vary_normal)


def _vary_normal(draw: Draw, index: int) -> Variation:
    q: Normal = draw.parts[index].q
    loc, scale = stop_gradient((q.loc, q.scale))
    uniform = iid(jax.random.fold_in(draw.key, index), 2, loc.shape, dtype=loc.dtype)
    noise = Normal(jnp.zeros_like(loc), 1.0).quantile(draw.parts[index].uniform)
    rayleigh = jnp.sqrt(-2 * jnp.log(uniform[0]))
    maxwell = jnp.copysign(jnp.hypot(noise, rayleigh), noise)
    shifts = jnp.stack([rayleigh, -rayleigh, maxwell, maxwell * uniform[1]])

    def create_term(values: Array) -> Array:
        loc_plus, loc_minus, scale_plus, scale_minus = values
        loc_gradient = (loc_plus - loc_minus) / (scale * math.sqrt(2 * math.pi))
        loc_term = gradient_term(q.loc, loc_gradient, draw.value)
        return loc_term + gradient_term(q.scale, (scale_plus - scale_minus) / scale, draw.value)

    return loc[None] + scale[None] * shifts, create_term
