"""ARM and DisARM: antithetic gradients for discrete latents."""

from collections.abc import Callable
from typing import Unpack

import jax
import jax.numpy as jnp
from jax import Array
from jax.lax import stop_gradient

from mcvae._core.estimate import Estimate
from mcvae._core.numerics import expand_like
from mcvae.distributions import DISCRETE, Categorical, Distribution, Part
from mcvae.estimators.core.declaration import STRUCTURES_WITHOUT_SCAN, estimator
from mcvae.estimators.core.draws import Draw, DrawOptions, Draws, Function
from mcvae.estimators.core.replacements import evaluate_replacements
from mcvae.estimators.core.surrogates import gradient_term
from mcvae.estimators.disarm_stick_breaking import AntitheticDraw, sample_antithetic


@estimator(latents=("bernoulli",), structures=STRUCTURES_WITHOUT_SCAN)
def arm(
    key: Array, f: Function, q: Distribution, num_samples: int = 1, **options: Unpack[DrawOptions]
) -> Estimate:
    """Estimates E_q[f] with ARM, an antithetic gradient for Bernoulli latents.

    The logits' gradient is (f(z) - f(z')) (1/2 - u), for uniform u, z = [u < p], z' = [1 - u < p].

    Unbiased for any f. Two calls per draw, and one more for each further binary part. Yin and Zhou,
    "ARM: Augment-REINFORCE-Merge Gradient for Stochastic Binary Networks", 2019.

    Args:
        key: The PRNG key.
        f: Maps one draw to one number per example.
        q: Bernoulli latents, alone or in a Joint or Chain.
        num_samples: The number of draws.
        **options: `has_aux`, `has_key`, `chunk_size` and the other options of `Draws`.

    Returns:
        An `Estimate` of E_q[f], whose `value` has this gradient.
    """

    def create_pair(_: Array, part: Part) -> AntitheticDraw:
        return _compute_antithetic_z(part), 0.5 - part.uniform

    return _estimate_pairs(Draws(key, f, q, num_samples, **options), create_pair)


@estimator(latents=DISCRETE, structures=STRUCTURES_WITHOUT_SCAN)
def disarm(
    key: Array, f: Function, q: Distribution, num_samples: int = 1, **options: Unpack[DrawOptions]
) -> Estimate:
    """Estimates E_q[f] with DisARM, which is ARM with u integrated out.

    The gradient in a logit is `(f(z) - f(z')) (z - z') sigmoid(|logit|) / 2`.

    A categorical variable is treated as a sequence of binary choices, one per class (stick
    breaking). Unbiased for any f. Two calls per draw, and one more for each further discrete part.
    Dong, Mnih and Tucker, "DisARM: An Antithetic Gradient Estimator for Binary Latent Variables",
    2020, and "Coupled Gradient Estimators for Discrete Latent Variables", 2021.

    Args:
        key: The PRNG key.
        f: Maps one draw to one number per example.
        q: Bernoulli or Categorical latents, alone or in a Joint or Chain.
        num_samples: The number of draws.
        **options: `has_aux`, `has_key`, `chunk_size` and the other options of `Draws`.

    Returns:
        An `Estimate` of E_q[f], whose `value` has this gradient.
    """

    def create_pair(key: Array, part: Part) -> AntitheticDraw:
        if isinstance(part.q, Categorical):
            return sample_antithetic(key, part.q, part.z)
        antithetic_z = _compute_antithetic_z(part)
        return antithetic_z, (part.z - antithetic_z) * jax.nn.sigmoid(jnp.abs(part.q.logits)) / 2

    return _estimate_pairs(Draws(key, f, q, num_samples, **options), create_pair)


def _compute_antithetic_z(part: Part) -> Array:
    return stop_gradient(part.q).quantile(1 - part.uniform)


def _estimate_pairs(draws: Draws, create_pair: Callable[[Array, Part], AntitheticDraw]) -> Estimate:
    """Pairs each discrete part in turn with its antithetic draw, `create_pair(key, part)`.

    An antithetic draw is also distributed as q, so the value is the mean of f over all of them.
    """
    indices = [i for i, part in enumerate(draws.q.get_layout()) if part.kind in DISCRETE]

    def compute_surrogate(draw: Draw) -> Array:
        surrogate = draw.value
        pairs = {i: create_pair(jax.random.fold_in(draw.key, i), draw.parts[i]) for i in indices}
        values = evaluate_replacements(draw, {index: z for index, (z, _) in pairs.items()})
        for index, (_, factor) in pairs.items():
            logits, delta = draw.parts[index].q.logits, stop_gradient(draw.value) - values[index]
            gradient = expand_like(delta, factor) * factor
            surrogate += gradient_term(logits, gradient, delta) - delta / (len(indices) + 1)
        return surrogate

    return draws.estimate(draws.map(compute_surrogate), calls=len(indices) + 1)
