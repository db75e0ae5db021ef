"""Propagates the gradient of f through the links of a Chain, from later parts to earlier ones."""

from collections.abc import Container, Sequence

import jax
import jax.numpy as jnp
from jax import Array
from jax.lax import stop_gradient

from mcvae._core.numerics import keep_gradient_only
from mcvae.distributions import Distribution, Family, Leaf


def propagate_link_gradients(
    q: Distribution, points: Sequence[Array], gradients: Sequence[Array], parts: Container[int]
) -> list[Array]:
    """Adds to the gradient of f in each part its indirect effect, through the later parts' means.

    Args:
        q: The distribution.
        points: An array for each part, in sampling order.
        gradients: The partial derivative of f with respect to each of `points`.
        parts: The indices of the parts through which to propagate.

    Returns:
        The total gradients, under `stop_gradient`. They are control variates, not estimates.
    """
    if "chain" not in q.get_structures():
        return list(gradients)

    def attach_to_means(points: list[Array]) -> list[Array]:
        outputs: list[Array] = []

        def visit(leaf: Leaf) -> Array:
            point = points[len(outputs)]
            if isinstance(leaf, Family):
                point += keep_gradient_only(leaf.mean)
            outputs.append(point if len(outputs) in parts else stop_gradient(point))
            return outputs[-1]

        q.map_leaves(visit)
        return outputs

    _, pullback = jax.vjp(attach_to_means, stop_gradient(list(points)))
    return stop_gradient(pullback([jnp.asarray(x) for x in gradients])[0])
