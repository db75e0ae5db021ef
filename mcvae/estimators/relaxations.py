"""Straight-through, Gumbel-softmax, Gumbel-Rao and ReinMax: biased gradients of relaxed draws."""

from collections.abc import Callable
from typing import Unpack

import jax
from jax import Array
from jax.lax import stop_gradient

from mcvae._core.estimate import Estimate
from mcvae._core.numerics import keep_gradient_only, validate_positive_int, validate_range
from mcvae.distributions import DISCRETE, Discrete, Distribution, Part, Scan
from mcvae.estimators.core.declaration import STRUCTURES_WITH_SCAN, estimator
from mcvae.estimators.core.draws import Draw, DrawOptions, Draws, Function

_declare_relaxation = estimator(
    biased=True, latents=DISCRETE, structures=STRUCTURES_WITH_SCAN, independent_examples=False
)


@_declare_relaxation
def straight_through(
    key: Array, f: Function, q: Distribution, num_samples: int = 1, **options: Unpack[DrawOptions]
) -> Estimate:
    """Estimates E_q[f] with the straight-through gradient: grad f(z) dp/dlogits.

    Biased, unless f is linear in each variable. f must be differentiable at hard draws. One call
    per draw. Bengio, Leonard and Courville, "Estimating or Propagating Gradients Through Stochastic
    Neurons for Conditional Computation", 2013.

    Args:
        key: The PRNG key.
        f: Maps one draw to one number per example.
        q: Bernoulli or Categorical latents, alone or in a Joint, Chain or Scan.
        num_samples: The number of draws.
        **options: `has_aux`, `has_key`, `chunk_size` and the other options of `Draws`.

    Returns:
        An `Estimate` of E_q[f], whose `value` has this gradient.
    """
    draws = Draws(key, f, q, num_samples, **options)
    return _estimate_relaxed(draws, lambda _, q, z: z + keep_gradient_only(q.probs))


@_declare_relaxation
def gumbel_softmax(
    key: Array,
    f: Function,
    q: Distribution,
    num_samples: int = 1,
    temperature: float = 0.5,
    hard: bool = True,
    **options: Unpack[DrawOptions],
) -> Estimate:
    """Estimates E_q[f] with the Gumbel-softmax gradient, through a relaxed draw s.

    The gradient is grad f(z) ds/dlogits, with s = softmax((logits + Gumbel noise) / temperature).

    Biased. f must be differentiable. One call per draw. Jang, Gu and Poole, "Categorical
    Reparameterization with Gumbel-Softmax", 2017; Maddison, Mnih and Teh, "The Concrete
    Distribution", 2017.

    Args:
        key: The PRNG key.
        f: Maps one draw to one number per example.
        q: Bernoulli or Categorical latents, alone or in a Joint, Chain or Scan.
        num_samples: The number of draws.
        temperature: The softmax's temperature, above 0.
        hard: Whether f receives the discrete draw. If not, it receives s, and `value` is biased.
        **options: `has_aux`, `has_key`, `chunk_size` and the other options of `Draws`.

    Returns:
        An `Estimate` of E_q[f], whose `value` has this gradient.
    """
    temperature = _validate_temperature(temperature)

    def relax(key: Array, q: Discrete, z: Array) -> Array:
        relaxed_z = _sample_relaxed(key, q, z, temperature)
        return z + keep_gradient_only(relaxed_z) if hard else relaxed_z

    return _estimate_relaxed(Draws(key, f, q, num_samples, **options), relax)


@_declare_relaxation
def gumbel_rao(
    key: Array,
    f: Function,
    q: Distribution,
    num_samples: int = 1,
    temperature: float = 0.5,
    num_conditional: int = 10,
    **options: Unpack[DrawOptions],
) -> Estimate:
    """Averages hard Gumbel-softmax's ds/dlogits over Gumbel noise that gives the same z.

    The same bias, with less variance. f must be differentiable. One call per draw. Paulus, Maddison
    and Krause, "Rao-Blackwellizing the Straight-Through Gumbel-Softmax Gradient Estimator", 2021.

    Args:
        key: The PRNG key.
        f: Maps one draw to one number per example.
        q: Bernoulli or Categorical latents, alone or in a Joint, Chain or Scan.
        num_samples: The number of draws.
        temperature: The softmax's temperature, above 0.
        num_conditional: The number of Gumbel draws, given z, in that average.
        **options: `has_aux`, `has_key`, `chunk_size` and the other options of `Draws`.

    Returns:
        An `Estimate` of E_q[f], whose `value` has this gradient.
    """
    temperature = _validate_temperature(temperature)

    def relax(key: Array, q: Discrete, z: Array) -> Array:
        keys = jax.random.split(key, validate_positive_int("num_conditional", num_conditional))
        relaxed_z = jax.vmap(lambda key: _sample_relaxed(key, q, z, temperature))(keys)
        return z + keep_gradient_only(relaxed_z.mean(0))

    return _estimate_relaxed(Draws(key, f, q, num_samples, **options), relax)


@_declare_relaxation
def reinmax(
    key: Array,
    f: Function,
    q: Distribution,
    num_samples: int = 1,
    temperature: float = 1.0,
    **options: Unpack[DrawOptions],
) -> Estimate:
    """Estimates E_q[f] with ReinMax: straight-through with Heun's second-order rule.

    The gradient is grad f(z) (2 J((p + z) / 2) - J(p) / 2), where J = dp/dlogits.

    Biased, unless f is quadratic and the temperature 1. f must be differentiable at hard draws. One
    call per draw. Liu, Dong, Liu, Yu and Gao, "Bridging Discrete and Backpropagation:
    Straight-Through and Beyond", 2023.

    Args:
        key: The PRNG key.
        f: Maps one draw to one number per example.
        q: Bernoulli or Categorical latents, alone or in a Joint, Chain or Scan.
        num_samples: The number of draws.
        temperature: Divides the logits of the p in (p + z) / 2. It must be above 0.
        **options: `has_aux`, `has_key`, `chunk_size` and the other options of `Draws`.

    Returns:
        An `Estimate` of E_q[f], whose `value` has this gradient.
    """
    temperature = _validate_temperature(temperature)

    def relax(_: Array, q: Discrete, z: Array) -> Array:
        midpoint = stop_gradient(z + q.replace_logits(q.logits / temperature).probs) / 2
        midpoint_term = q.multiply_covariance_under(midpoint, keep_gradient_only(q.logits))
        return z + 2 * midpoint_term - keep_gradient_only(q.probs) / 2

    return _estimate_relaxed(Draws(key, f, q, num_samples, **options), relax)


def _estimate_relaxed(draws: Draws, relax: Callable[[Array, Discrete, Array], Array]) -> Estimate:
    def evaluate_relaxed(draw: Draw) -> Array:
        def relax_part(index: int, part: Part) -> Array:
            key = jax.random.fold_in(draw.key, index)
            if isinstance(part.q, Scan) and not part.q.reparameterizable:
                return part.q.edited(key, part.uniform, relax)
            return relax(key, part.q, part.z) if isinstance(part.q, Discrete) else part.z

        draw.edit(relax_part)
        return draw.value

    return draws.estimate(draws.map(evaluate_relaxed))


def _sample_relaxed(key: Array, q: Discrete, z: Array, temperature: float) -> Array:
    return q.relaxed(
        stop_gradient(q).sample_perturbed_logits(key, z) + keep_gradient_only(q.logits), temperature
    )


def _validate_temperature(temperature: float) -> float:
    return validate_range(temperature, temperature > 0, "temperature must be positive")
