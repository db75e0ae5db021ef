"""Pathwise gradients, which differentiate through the draw: `pathwise` and `stl`."""

from typing import Any, Unpack

from jax import Array

from mcvae._core.estimate import Estimate
from mcvae.distributions import CONTINUOUS, Distribution
from mcvae.estimators.core.declaration import estimator
from mcvae.estimators.core.draws import DrawOptions, Draws, Function

_PATHWISE_TRAITS: dict[str, Any] = {
    "latents": CONTINUOUS,
    "structures": ("joint", "chain", "scan"),
    "independent_examples": False,
}


@estimator(second_order=True, **_PATHWISE_TRAITS)
def pathwise(
    key: Array, f: Function, q: Distribution, num_samples: int = 1, **options: Unpack[DrawOptions]
) -> Estimate:
    """Estimates E_q[f] with the reparameterization gradient: grad f(z(noise)).

    Unbiased. f must be continuous and almost everywhere differentiable in z. One call per draw.
    Kingma and Welling, "Auto-Encoding Variational Bayes", 2014.

    Args:
        key: The PRNG key.
        f: Maps one draw to one number per example.
        q: Reparameterized latents, alone or in a Joint, Chain or Scan.
        num_samples: The number of draws.
        **options: `has_aux`, `has_key`, `chunk_size` and the other options of `Draws`.

    Returns:
        An `Estimate` of E_q[f], whose `value` has this gradient.

    >>> import jax, jax.numpy as jnp, mcvae
    >>> def mean(loc):
    ...     return pathwise(jax.random.key(0), jnp.sum, mcvae.Normal(loc, 1.0), 4).value
    >>> print(jax.grad(mean)(jnp.zeros(2)))
    [1. 1.]
    """
    draws = Draws(key, f, q, num_samples, **options)
    return draws.estimate(draws.map(lambda draw: draw.value, reparameterize=True))


@estimator(objective="elbo", **_PATHWISE_TRAITS)
def stl(
    key: Array,
    log_joint: Function,
    q: Distribution,
    num_samples: int = 1,
    **options: Unpack[DrawOptions],
) -> Estimate:
    """Estimates the ELBO, omitting log q's score from the gradient: grad_z (log p - log q) dz/dphi.

    Unbiased, with no variance where q is the posterior. Needs a differentiable log_joint. One call
    per draw. Roeder, Wu and Duvenaud, "Sticking the Landing", 2017.

    Args:
        key: The PRNG key.
        log_joint: Maps one draw to log p(x, z), one number per example.
        q: Reparameterized latents, alone or in a Joint, Chain or Scan.
        num_samples: The number of draws.
        **options: `has_aux`, `has_key`, `chunk_size` and the other options of `Draws`.

    Returns:
        An `Estimate` of the ELBO, whose `value` has this gradient.
    """
    draws = Draws(key, log_joint, q, num_samples, **options)
    elbos = draws.map(lambda draw: draw.value - draw.path_log_prob, reparameterize=True)
    return draws.estimate(elbos)
