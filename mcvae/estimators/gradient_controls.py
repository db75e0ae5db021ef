"""The shared code of Double CV and RODEO, whose controls use f's gradient at the other draws."""

from collections.abc import Callable
from typing import NamedTuple

from jax import Array
from jax.lax import stop_gradient

from mcvae._core.estimate import Estimate
from mcvae._core.numerics import PyTree
from mcvae.distributions import Discrete
from mcvae.estimators.core.draws import Draw, Draws
from mcvae.estimators.core.links import propagate_link_gradients
from mcvae.estimators.core.surrogates import compute_gradient_and_control_loss, gradient_term


class StackedPart(NamedTuple):
    """A part's distribution, value and gradient of f in `z`, with the draws stacked on axis 0."""

    q: Discrete
    z: Array
    gradients: Array


# (control_params, f's values, parts) -> for each part, each draw's gradient for the logits.
LogitGradients = Callable[[PyTree, Array, list[StackedPart]], list[Array]]


def estimate_with_control(
    draws: Draws, logit_gradients: LogitGradients, control_params: PyTree
) -> Estimate:
    """Evaluates f and its gradient at `draws`, and applies the formula `logit_gradients` to them.

    The result's `control_loss` trains `control_params` to reduce the gradient's variance.
    """

    def evaluate_draw(draw: Draw) -> tuple[Array, list[StackedPart]]:
        value, gradients = draw.value_and_gradients()
        points = [part.z for part in draw.parts]
        gradients = propagate_link_gradients(draws.q, points, gradients, range(len(points)))
        pairs = zip(draw.parts, gradients, strict=True)
        return value, [StackedPart(part.q, part.z, gradient) for part, gradient in pairs]

    values, parts = draws.map(evaluate_draw)

    def compute_mean_gradients(params: PyTree) -> tuple[list[Array], list[Array]]:
        per_draw = logit_gradients(params, *stop_gradient((values, parts)))
        return [x.mean(0) for x in per_draw], per_draw

    _, estimates, loss = compute_gradient_and_control_loss(
        compute_mean_gradients, control_params, values[0]
    )
    pairs = zip(parts, estimates, strict=True)
    terms = (gradient_term(part.q.logits, estimate, values) for part, estimate in pairs)
    return draws.estimate(sum(terms, values), control_loss=loss)
