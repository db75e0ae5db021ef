"""A proposal for importance sampling that is closer to the posterior than the encoder's.

The posterior of Gaussian latents is correlated, and the encoder's q is not. A Laplace approximation
has the correlations. Some particles still come from q, which guards against its failures.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from mcvae import models
from mcvae.data import Batch
from mcvae.distributions import Normal
from mcvae.models import Model, Params
from mcvae.models.optional_methods import OptionalMethods, get_optional_method

_NEWTON_STEPS = 3
_NEWTON_PAIRS = 4
_PILOT_DRAWS = 16
_MIN_Q_WEIGHT = 0.1
_MAX_GAUSSIAN_STD = 0.05  # If the log weights vary less, the posterior counts as Gaussian.

_LogJoint = Callable[[Array], Array]  # Takes z of shape (draws, examples, latents).


class Gaussian(NamedTuple):
    """For each example, a `mean`, a Cholesky factor `root` of the precision, and its inverse."""

    mean: Array
    root: Array
    inverse_root: Array

    def transform_noise(self, noise: Array) -> Array:
        return self.mean[None] + _multiply_rows(noise, self.inverse_root)

    def log_prob(self, z: Array) -> Array:
        noise = _multiply_rows(z - self.mean[None], self.root)
        log_determinant = jnp.log(jnp.diagonal(self.root, axis1=1, axis2=2)).sum(-1)
        return log_determinant[None] - (jnp.square(noise) + math.log(2 * math.pi)).sum(-1) / 2


class Proposal(NamedTuple):
    """For each example, a mixture of q, with weight `q_weight`, and a Laplace approximation."""

    q: Normal
    laplace: Gaussian
    q_weight: Array

    def sample_and_log_prob(self, key: Array, count: int) -> tuple[Array, Array]:
        noise_key, choice_key = jax.random.split(key)
        noise, q_weight = _sample_noise(noise_key, self.q, count), self.q_weight[None]
        # Systematic sampling: each point is marginally uniform, so any subset is unbiased.
        points = jnp.arange(count)[:, None] / count + jax.random.uniform(choice_key, q_weight.shape)
        q_draws = self.q.loc[None] + self.q.scale[None] * noise
        is_from_q = (points % 1 < q_weight)[..., None]
        z = jnp.where(is_from_q, q_draws, self.laplace.transform_noise(noise))
        q_term = jnp.log(q_weight) + self.q.log_prob(z)
        return z, jnp.logaddexp(q_term, jnp.log1p(-q_weight) + self.laplace.log_prob(z))


def fit_laplace_proposal(model: Model, params: Params, key: Array, x: Batch, q: Normal) -> Proposal:
    """Fits a proposal for each example of `x`. Draw its particles with a different `key`."""
    newton_key, pilot_key = jax.random.split(key)
    log_joint = jax.vmap(lambda z: models.log_joint(model, params, x, z))
    laplace = _refine_mean(newton_key, log_joint, _fit_at_mean(model, params, x, q))
    return Proposal(q, laplace, _choose_q_weight(pilot_key, log_joint, q, laplace))


def _fit_at_mean(model: Model, params: Params, x: Batch, q: Normal) -> Gaussian:
    """Returns the Laplace approximation at `q.loc`, with `likelihood_precision` + I if defined."""
    identity = jnp.eye(q.num_variables, dtype=q.loc.dtype)
    get_precision = get_optional_method(model, OptionalMethods.likelihood_precision)
    if get_precision and (precision := get_precision(params, x, q.loc)) is not None:
        precision += identity[None]
    else:
        gradient = jax.grad(lambda z: models.log_joint(model, params, x, z).sum())
        hvp = jax.linearize(gradient, q.loc)[1]
        precision = -jax.vmap(lambda v: hvp(jnp.broadcast_to(v, q.loc.shape)), 0, 1)(identity)
    root = jnp.linalg.cholesky(precision)
    is_finite = jnp.isfinite(root).all((1, 2), keepdims=True)
    root = jnp.where(is_finite, root, identity[None] / q.scale[:, None])
    identities = jnp.broadcast_to(identity, root.shape)
    return Gaussian(q.loc, root, jax.scipy.linalg.solve_triangular(root, identities, lower=True))


def _refine_mean(key: Array, log_joint: _LogJoint, initial: Gaussian) -> Gaussian:
    """Moves the mean by Newton steps on E[log p(x, z)] at fixed noise, halving failed steps."""
    noise = jax.random.normal(key, (_NEWTON_PAIRS, *initial.mean.shape), initial.mean.dtype)
    offsets = _multiply_rows(jnp.concatenate([noise, -noise]), initial.inverse_root)

    def take_newton_step(_: int, carry: tuple[Array, ...]) -> tuple[Array, ...]:
        mean, best_value, update = carry
        value, vjp = jax.vjp(lambda z: log_joint(z[None] + offsets).mean(0), mean + update)
        whitened = _multiply_rows(vjp(jnp.ones_like(value))[0][None], initial.inverse_root.mT)
        is_better = (value > best_value)[:, None]
        return (
            jnp.where(is_better, mean + update, mean),
            jnp.fmax(value, best_value),
            jnp.where(is_better, _multiply_rows(whitened, initial.inverse_root)[0], update / 2),
        )

    carry = initial.mean, jnp.full(len(initial.mean), -jnp.inf), jnp.zeros_like(initial.mean)
    mean, _, _ = jax.lax.fori_loop(0, 1 + _NEWTON_STEPS, take_newton_step, carry)
    return initial._replace(mean=mean)


def _choose_q_weight(key: Array, log_joint: _LogJoint, q: Normal, laplace: Gaussian) -> Array:
    """Returns a weight near 1 if `q` has the higher pilot ELBO; 0 only for a Gaussian posterior."""
    noise = _sample_noise(key, q, _PILOT_DRAWS)
    q_draws = q.loc[None] + q.scale[None] * noise
    z = jnp.concatenate([q_draws, laplace.transform_noise(noise)])
    log_p = log_joint(z)
    log_weights = log_p - laplace.log_prob(z)
    elbo_gap = (log_p[:_PILOT_DRAWS] - q.log_prob(q_draws) - log_weights[_PILOT_DRAWS:]).mean(0)
    q_weight = jnp.maximum(jax.nn.sigmoid(elbo_gap), _MIN_Q_WEIGHT)
    return jnp.where(log_weights.std(0) < _MAX_GAUSSIAN_STD, 0, jnp.nan_to_num(q_weight, nan=1.0))


def _sample_noise(key: Array, q: Normal, count: int) -> Array:
    return Normal(jnp.zeros_like(q.loc), 1.0).sample(key, count)


def _multiply_rows(rows: Array, matrices: Array) -> Array:
    """Multiplies `rows`, of shape (draws, examples, latents), by each example's matrix."""
    return jnp.einsum("kbi,bij->kbj", rows, matrices, precision="highest")
