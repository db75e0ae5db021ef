"""The weighting of an objective's KL term: beta, schedules and free bits."""

import jax.numpy as jnp
import optax
from jax import Array
from jax.typing import ArrayLike

from mcvae._core.errors import UsageError
from mcvae.distributions import Distribution, has_kl, kl_divergence, kl_per_variable

_LAST_STEP = 2**31 - 2


def evaluate_schedule(value: float | optax.Schedule, step: ArrayLike | None) -> ArrayLike:
    """Returns `value`, evaluated at `step` if it is a schedule. None stands for the last step."""
    if not callable(value):
        return value
    return value(jnp.asarray(_LAST_STEP if step is None else step))


def compute_exact_kl(
    q: Distribution, prior: Distribution | None, free_bits: float
) -> tuple[Array, Array]:
    """Returns the KL, and a penalty that floors each variable's batch mean at `free_bits`."""
    if prior is None or not has_kl(q, prior):
        raise UsageError(
            "`free_bits` and closed_form need a KL in closed form: one layer of latents, with "
            "the diagonal posterior and the standard prior"
        )
    kl = kl_divergence(q, prior)
    if not free_bits:
        return kl, kl
    terms = kl_per_variable(q, prior)
    is_below_floor = terms.mean(0, keepdims=True) < free_bits
    return kl, jnp.where(is_below_floor, free_bits, terms).sum(-1)


def check_kl_settings(beta: float | optax.Schedule, free_bits: float) -> None:
    """Raises `UsageError` if `beta` or `free_bits` is negative or NaN."""
    for name, value in (("beta", beta), ("free_bits", free_bits)):
        if isinstance(value, int | float) and not value >= 0:
            raise UsageError(f"`{name}` must be at least 0, got {value}")
