"""flip_cv's flips of a discrete draw: each changes one variable to another class.

An array with an entry for each flip is shaped like the draw. A Bernoulli's entry i flips variable
i. A Categorical's entry (i, c) sets variable i to class c, which is no change for the drawn class.
A flip's delta is f after the flip minus f before it.
"""

import jax
import jax.numpy as jnp
from jax import Array

from mcvae.distributions import Discrete
from mcvae.estimators.resampling import gather_terms


class BernoulliFlips:
    """The flips of `z`, a draw of the Bernoulli `q`."""

    def __init__(self, q: Discrete, z: Array) -> None:
        self._probs, self._z = q.probs, z

    def compute_linear_deltas(self, gradient: Array) -> Array:
        """Returns the deltas of a linear f with this `gradient`."""
        return (1 - 2 * self._z) * gradient

    def compute_quadratic_deltas(self, curvature: Array) -> Array:
        """Returns the deltas' second-order term, from `curvature`, the diagonal of f's Hessian."""
        return curvature / 2

    def compute_logit_gradient(self, deltas: Array) -> Array:
        """Returns the local expectation gradient for `deltas`."""
        return self.compute_importance() * (1 - 2 * self._z) * deltas

    def compute_importance(self) -> Array:
        """Returns the norm of the logit gradient's derivative in each delta."""
        return self._probs * (1 - self._probs)

    def apply_flip(self, index: Array) -> Array:
        """Returns the draw after one flip per example, at `index` in the flattened flips."""
        return jnp.where(jax.nn.one_hot(index, self._z.shape[-1], dtype=bool), 1 - self._z, self._z)

    def gather_entries(self, table: Array) -> Array:
        """Returns each flip's entry in `table`: (variables, drawn classes, new classes or 1)."""
        if_zero, if_one = (jax.lax.broadcast_to_rank(table[:, i, 0], self._z.ndim) for i in (0, 1))
        return jnp.where(self._z > 0, if_one, if_zero)

    def locate_cells(self, indices: Array) -> tuple[Array, Array, Array]:
        """Returns the coordinates in such a table of the flips at `indices`."""
        labels = gather_terms(self._z, indices).astype(indices.dtype)
        return indices, labels, jnp.zeros_like(indices)


class CategoricalFlips:
    """The flips of a one-hot draw, with the methods of `BernoulliFlips`."""

    def __init__(self, q: Discrete, z: Array) -> None:
        self._q, self._probs, self._z, self._labels = q, q.probs, z, z.argmax(-1)

    def compute_linear_deltas(self, gradient: Array) -> Array:
        return gradient - self._select_drawn_class(gradient)

    def compute_quadratic_deltas(self, curvature: Array) -> Array:
        return (curvature + self._select_drawn_class(curvature)) / 2

    def compute_logit_gradient(self, deltas: Array) -> Array:
        return self._q.multiply_covariance_under(self._probs, jnp.where(self._z > 0, 0, deltas))

    def compute_importance(self) -> Array:
        squares = jnp.square(self._probs)
        other_sums = jnp.maximum(squares.sum(-1, keepdims=True) - squares, 0)
        return (1 - self._z) * self._probs * jnp.sqrt(other_sums + jnp.square(1 - self._probs))

    def apply_flip(self, index: Array) -> Array:
        flat_z, class_count = jax.lax.collapse(self._z, index.ndim), self._z.shape[-1]
        indices = jnp.broadcast_to(jnp.arange(flat_z.shape[-1]), flat_z.shape)
        start = (index - index % class_count)[..., None]
        in_variable = (indices >= start) & (indices < start + class_count)
        return jnp.where(in_variable, indices == index[..., None], flat_z).reshape(self._z.shape)

    def gather_entries(self, table: Array) -> Array:
        variable_count, row_count = table.shape[:2]
        starts = jax.lax.broadcast_to_rank(row_count * jnp.arange(variable_count), self._z.ndim - 1)
        rows = jax.lax.collapse(table, 0, 2).at[starts + self._labels % row_count]
        return rows.get(mode="promise_in_bounds", out_sharding=jax.typeof(self._z).sharding)

    def locate_cells(self, indices: Array) -> tuple[Array, Array, Array]:
        variables, classes = divmod(indices, self._z.shape[-1])
        return variables, gather_terms(self._labels, variables).astype(indices.dtype), classes

    def _select_drawn_class(self, x: Array) -> Array:
        return (x * self._z).sum(-1, keepdims=True)


Flips = BernoulliFlips | CategoricalFlips
