"""Annealed importance sampling with Hamiltonian Monte Carlo (Neal, 2001)."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from mcvae._core.errors import UsageError
from mcvae._core.formatting import format_per_example, make_per_example_records
from mcvae._core.jaxlib_check import check_jaxlib
from mcvae._core.numerics import expand_like, validate_positive_int
from mcvae.distributions import Distribution, Normal
from mcvae.estimators.core.weights import log_mean_exp

_TARGET_ACCEPTANCE = 0.7


class Annealed(NamedTuple):
    """The result of `ais`. Each field has one entry per example.

    Attributes:
        log_likelihood: A stochastic bound on log p(x).
        acceptance: The mean acceptance probability of the HMC moves.
    """

    log_likelihood: Array
    acceptance: Array

    def __repr__(self) -> str:
        return format_per_example("Annealed", self._asdict())

    def records(self) -> list[dict[str, Any]]:
        """Returns the result in a form that `pandas.DataFrame` accepts.

        Returns:
            One dict of Python scalars per example, with each field and the index "example".
            Several axes of examples are flattened in row-major order.
        """
        return make_per_example_records(self._asdict())


def ais(
    key: Array,
    log_joint: Callable[[Array], Array],
    q: Distribution,
    num_chains: int = 8,
    num_temperatures: int = 500,
    num_leapfrog: int = 10,
    *,
    posterior_draw: Array | None = None,
) -> Annealed:
    """Anneals from q to the posterior, for a lower bound on log p(x) in expectation.

    Given a `posterior_draw`, such as the z that a simulated x came from, it runs backwards and
    gives an upper bound (Grosse, Ghahramani and Adams, "Sandwiching the Marginal Likelihood Using
    Bidirectional Monte Carlo", 2015). Step sizes are tuned in a separate pilot chain, since tuning
    the chains of the estimate would bias them.

    Args:
        key: The PRNG key.
        log_joint: Maps one draw to log p(x, z), one number per example.
        q: One Normal, where the annealing starts.
        num_chains: Independent chains per example, whose weights are averaged.
        num_temperatures: Steps from q to the posterior, each with one HMC move.
        num_leapfrog: Leapfrog steps per move.
        posterior_draw: An exact draw from the posterior, from which to run backwards.

    Returns:
        The bound and the acceptance rate of each example.
    """
    check_jaxlib()
    if not isinstance(q, Normal):
        raise UsageError(f"ais needs one layer of Gaussian latents as q, got {type(q).__name__}")
    betas = jnp.linspace(0, 1, validate_positive_int("num_temperatures", num_temperatures) + 1)
    num_leapfrog = validate_positive_int("num_leapfrog", num_leapfrog)
    pilot_key, key = jax.random.split(key)

    # Chains move in q's standardized space, which gives HMC a good metric.
    def compute_log_weight(noise: Array) -> tuple[Array, Array]:
        log_p = log_joint(q.loc + q.scale * noise)
        if log_p.shape != q.batch_shape:
            raise UsageError(f"log_joint must return shape {q.batch_shape}, got {log_p.shape}")
        value = log_p + jnp.log(q.scale).sum(-1)
        value -= Normal(jnp.zeros_like(noise), 1.0).log_prob(noise)
        return value.sum(), value

    def evaluate_point(noise: Array) -> _Point:
        gradient, value = jax.grad(compute_log_weight, has_aux=True)(noise)
        return _Point(noise, value, gradient)

    def sample_initial_point(key: Array) -> _Point:
        noise = jax.random.normal(jax.random.fold_in(key, 0), q.loc.shape, q.loc.dtype)
        return evaluate_point(noise)

    run_hmc_step = functools.partial(_run_hmc_step, evaluate_point, num_leapfrog)

    def tune_step_size(carry: Any, inputs: Any) -> Any:
        (point, size), (key, beta) = carry, inputs
        point, acceptance = run_hmc_step(key, point, beta, size)
        return (point, size * jnp.exp(0.2 * (acceptance - _TARGET_ACCEPTANCE))), size

    initial_size = jnp.full(q.batch_shape, 0.5, q.loc.dtype)
    pilot_keys = jax.random.split(jax.random.fold_in(pilot_key, 1), len(betas))
    initial_carry = sample_initial_point(pilot_key), initial_size
    _, step_sizes = jax.lax.scan(tune_step_size, initial_carry, (pilot_keys, betas))
    if posterior_draw is not None:
        betas, step_sizes = betas[::-1], step_sizes[::-1]

    def run_chain(key: Array) -> tuple[Array, Array]:
        def step(point: _Point, inputs: Any) -> Any:
            key, beta, beta_step, size = inputs
            next_point, acceptance = run_hmc_step(key, point, beta, size)
            return next_point, (beta_step * point.log_weight, acceptance)

        if posterior_draw is None:
            start = sample_initial_point(key)
        else:
            start = evaluate_point((posterior_draw - q.loc) / q.scale)
        keys = jax.random.split(jax.random.fold_in(key, 1), num_temperatures)
        schedule = keys, betas[1:], jnp.diff(betas), step_sizes[1:]
        _, (terms, acceptance) = jax.lax.scan(step, start, schedule)
        return terms.sum(0), acceptance.mean(0)

    chain_keys = jax.random.split(key, validate_positive_int("num_chains", num_chains))
    log_weights, acceptance = jax.vmap(run_chain)(chain_keys)
    sign = 1 if posterior_draw is None else -1
    return Annealed(log_mean_exp(log_weights) * sign, acceptance.mean(0))


class _Point(NamedTuple):
    noise: Array
    log_weight: Array
    gradient: Array


_Target = Callable[[Array], _Point]


def _run_hmc_step(
    evaluate_point: _Target, step_count: int, key: Array, start: _Point, beta: Array, size: Array
) -> tuple[_Point, Array]:
    """Runs one HMC move with target N(0, I) w^beta. Returns (point, acceptance probability)."""
    momentum_key, size_key, accept_key = jax.random.split(key, 3)
    momentum = jax.random.normal(momentum_key, start.noise.shape, start.noise.dtype)
    # A random step size prevents periodic trajectories.
    size = (size * jax.random.uniform(size_key, size.shape, size.dtype, 0.5, 1.5))[..., None]

    def run_leapfrog_step(_: Array, carry: Any) -> Any:
        point, momentum = carry
        momentum += size / 2 * (beta * point.gradient - point.noise)
        point = evaluate_point(point.noise + size * momentum)
        return point, momentum + size / 2 * (beta * point.gradient - point.noise)

    def compute_energy(point: _Point, momentum: Array) -> Array:
        squares = jnp.square(point.noise) + jnp.square(momentum)
        return squares.sum(-1) / 2 - beta * point.log_weight

    end, end_momentum = jax.lax.fori_loop(0, step_count, run_leapfrog_step, (start, momentum))
    log_ratio = compute_energy(start, momentum) - compute_energy(end, end_momentum)
    acceptance = jnp.nan_to_num(jnp.exp(jnp.minimum(log_ratio, 0)))
    is_accepted = jax.random.uniform(accept_key, acceptance.shape) < acceptance
    point = jax.tree.map(lambda x, y: jnp.where(expand_like(is_accepted, x), x, y), end, start)
    return point, acceptance
