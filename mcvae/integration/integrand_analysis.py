"""What the jaxpr of an integrand implies for its integral."""

import dataclasses
from collections.abc import Callable, Sequence

import jax.numpy as jnp
from jax import Array
from jax.lax import stop_gradient
from jax.typing import ArrayLike

from mcvae import jaxpr_analysis
from mcvae._core.derivative_guards import forbid_derivative_in
from mcvae._core.estimate import Estimate
from mcvae.integration.box import Box


def apply_integrand_analysis(
    estimate: Estimate, f: Callable[[Array], ArrayLike], box: Box, origin: Sequence[Array] = ()
) -> Estimate:
    """Refuses a derivative that moves a jump of `f`, and bounds the error if `f` is constant.

    Args:
        estimate: The integral of `f`.
        f: The integrand.
        box: The region in which the points lie.
        origin: The finite end of an infinite range, if a change of variables gave `box`.

    Returns:
        `estimate`, with those changes.
    """
    if isinstance(f, jaxpr_analysis.Unchecked):
        return estimate
    report = jaxpr_analysis.analyze_continuity(jaxpr_analysis.trace_function(f, box.a), [True])
    if not (report.used_parts or origin or estimate.margin is None):
        # Equal values bound the error only if f is proved constant.
        rounding = jnp.finfo(estimate.value.dtype).eps * (box.a.size + 1)
        margin = rounding * jnp.abs(stop_gradient(estimate.value))
        estimate = dataclasses.replace(estimate, margin=jnp.minimum(estimate.margin, margin))
    if not report.jump_locations:
        return estimate
    location = next(iter(report.jump_locations.values()))
    message = (
        f"f jumps, through {location}, at a position that depends on the variable of "
        "differentiation, so the derivative would be wrong. Split the integral at the jump, or "
        "smooth it. If f is continuous, wrap it in mcvae.unchecked"
    )
    arrays = [*report.threshold_consts, *box, *origin]
    value = forbid_derivative_in(arrays, estimate.value, message)
    return dataclasses.replace(estimate, value=value)
