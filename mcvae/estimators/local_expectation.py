"""The local expectation gradient, which varies one latent variable at a time."""

from collections.abc import Callable
from typing import Unpack

import jax
import jax.numpy as jnp
from jax import Array

from mcvae._core.estimate import Estimate
from mcvae.distributions import DISCRETE, Discrete, Distribution, Part
from mcvae.estimators.core.declaration import STRUCTURES_WITHOUT_SCAN, estimator
from mcvae.estimators.core.draws import Draw, DrawOptions, Draws, Function
from mcvae.estimators.core.replacements import Replacements, evaluate_replacements
from mcvae.estimators.core.surrogates import gradient_term


@estimator(latents=DISCRETE, structures=STRUCTURES_WITHOUT_SCAN)
def local_expectation(
    key: Array, f: Function, q: Distribution, num_samples: int = 1, **options: Unpack[DrawOptions]
) -> Estimate:
    """Marginalizes each variable given the rest of the draw: sum_c grad p_ic f(z with z_i = c).

    Unbiased for any f. 1 + variables x (classes - 1) calls per draw. Titsias and Lazaro-Gredilla,
    "Local Expectation Gradients for Black Box Variational Inference", 2015.

    Args:
        key: The PRNG key.
        f: Maps one draw to one number per example.
        q: Bernoulli or Categorical latents, alone or in a Joint or Chain.
        num_samples: The number of draws.
        **options: `has_aux`, `has_key`, `chunk_size` and the other options of `Draws`.

    Returns:
        An `Estimate` of E_q[f], whose `value` has this gradient.
    """
    return estimate_coordinatewise(Draws(key, f, q, num_samples, **options))


# Alternative draws of a part, stacked on axis 0, from which each variable in turn takes its value;
# and a function from f's values there, shaped (alternatives, *examples, variables), to a surrogate.
type Variation = tuple[Array, Callable[[Array], Array]]


def estimate_coordinatewise(
    draws: Draws, vary_continuous: Callable[[Draw, int], Variation] | None = None
) -> Estimate:
    """Varies each discrete part, and each other part if `vary_continuous(draw, index)` is set."""
    call_count = 1

    def compute_surrogate(draw: Draw) -> Array:
        nonlocal call_count
        surrogate, variations = draw.value, {}
        for index, part in enumerate(draw.parts):
            if isinstance(part.q, Discrete):
                if part.q.num_classes > 1:
                    variations[index] = _vary_discrete(draw, index)
            elif vary_continuous:
                variations[index] = vary_continuous(draw, index)
        replacements = {i: _replace_variables(draw.parts[i], z) for i, (z, _) in variations.items()}
        call_count = 1 + sum(x.size for x in replacements.values())
        for index, values in evaluate_replacements(draw, replacements).items():
            alternatives, create_term = variations[index]
            count = len(alternatives)
            values = values.reshape(count, len(values) // count, *values.shape[1:])
            surrogate += create_term(jnp.moveaxis(values, 1, -1))
        return surrogate

    values = draws.map(compute_surrogate, reparameterize=False if vary_continuous else None)
    return draws.estimate(values, call_count)


def _replace_variables(part: Part, alternatives: Array) -> Replacements:
    count = part.q.num_variables

    def create_replacement(index: Array) -> Array:
        mask = jnp.arange(count) == index % count
        mask = mask.reshape(count, *(1,) * (part.q.event_ndim - 1))
        return jnp.where(jnp.broadcast_to(mask, part.z.shape), alternatives[index // count], part.z)

    return Replacements(len(alternatives) * count, create_replacement)


def _vary_discrete(draw: Draw, index: int) -> Variation:
    q, z = draw.parts[index].q, draw.parts[index].z
    alternatives = q.get_alternatives(z)
    probs = jnp.exp(jax.vmap(q.variable_log_probs)(alternatives))

    def create_term(values: Array) -> Array:
        deltas = values - draw.value[None, ..., None]
        return gradient_term(probs, jnp.where(probs > 0, deltas, 0), probs[..., 0]).sum(0)

    return alternatives, create_term
