"""Expected squared errors in closed form, without sampling.

For features h(z) and a linear output, `E|x - hW - b|^2 = |x - E[h]W - b|^2 + tr(W'Cov[h]W)`.
"""

import jax
import jax.numpy as jnp
from jax import Array

from mcvae._core.errors import UsageError
from mcvae.distributions import Categorical, Distribution, Family, Normal

Layer = tuple[Array, Array]


@jax.default_matmul_precision("highest")
def linear_squared_error(x: Array, q: Distribution, output: Layer) -> Array:
    """Computes the expected squared error of a linear decoder, `E|x - zW - b|^2`.

    Args:
        x: The targets, shaped `(*examples, features)`.
        q: One Normal, Bernoulli or Categorical. A categorical draw is flattened.
        output: The output layer's (W, b).

    Returns:
        One number per example.

    >>> identity = jnp.eye(2), jnp.zeros(2)
    >>> print(linear_squared_error(jnp.zeros(2), Normal(jnp.ones(2), 3.0), identity))
    20.0
    """
    if not isinstance(q, Family):
        raise UsageError(f"q must be a Normal, Bernoulli or Categorical, got {type(q).__name__}")
    weight = output[0].reshape(*q.event_shape, -1)
    squared_norms = jnp.broadcast_to(jnp.square(weight).sum(-1), q.mean.shape)
    if isinstance(q, Categorical):  # Each variable's covariance is diag(p) - pp'.
        blocks = jnp.einsum("vci,vdi->vcd", weight, weight)
        terms = q.probs * (squared_norms - jnp.einsum("...vd,vcd->...vc", q.probs, blocks))
    else:
        terms = q.multiply_covariance(squared_norms)
    trace = q.event_sum(terms)
    return _compute_error(x, jax.lax.collapse(q.mean, len(q.batch_shape)), output) + trace


@jax.default_matmul_precision("highest")
def hidden_squared_error(
    x: Array, q: Distribution, hidden: Layer, activation: str, output: Layer
) -> Array:
    """Computes the expected squared error with one hidden layer, `E|x - g(zU + a)W - b|^2`.

    The cost is quadratic in the number of hidden units.

    Args:
        x: The targets, shaped `(*examples, features)`.
        q: One Normal.
        hidden: The hidden layer's (U, a).
        activation: g, which is "cos" or "square".
        output: The output layer's (W, b).

    Returns:
        One number per example.
    """
    if not isinstance(q, Normal) or activation not in _MOMENTS:
        raise UsageError(
            "a closed form needs a Normal q and the activation cos or square, "
            f"got {type(q).__name__} and {activation!r}"
        )
    weight = hidden[0]
    variance = jnp.square(q.scale)
    covariance = jnp.einsum("...d,dij->...ij", variance, weight[:, None] * weight[..., None])
    mean, covariance = _MOMENTS[activation](_apply_layer(q.loc, hidden), covariance)
    error = _compute_error(x, mean, output)
    return error + jnp.einsum("...ij,ij->...", covariance, output[0] @ output[0].T)


def _apply_layer(x: Array, layer: Layer) -> Array:
    return x @ layer[0] + jax.lax.broadcast_to_rank(layer[1], x.ndim)


def _compute_error(x: Array, features: Array, output: Layer) -> Array:
    prediction = _apply_layer(features, output)
    if x.shape != prediction.shape:
        raise UsageError(f"x has shape {x.shape}, but the decoder outputs {prediction.shape}")
    return jnp.square(x - prediction).sum(-1)


def _outer(x: Array) -> Array:
    return x[..., None] * x[..., None, :]


def _compute_square_moments(mean: Array, covariance: Array) -> tuple[Array, Array]:
    variance = jnp.diagonal(covariance, axis1=-2, axis2=-1)
    return jnp.square(mean) + variance, 2 * covariance * (covariance + 2 * _outer(mean))


def _compute_cosine_moments(mean: Array, covariance: Array) -> tuple[Array, Array]:
    half_variance = jnp.diagonal(covariance, axis1=-2, axis2=-1) / 2
    damping = half_variance[..., None] + half_variance[..., None, :]
    difference_decay, sum_decay = jnp.exp(covariance - damping), jnp.exp(-covariance - damping)
    cosines, sines = _outer(jnp.cos(mean)), _outer(jnp.sin(mean))
    first_moment = jnp.cos(mean) * jnp.exp(-half_variance)
    second_moment = (difference_decay * (cosines + sines) + sum_decay * (cosines - sines)) / 2
    return first_moment, second_moment - _outer(first_moment)


# Each maps the mean and covariance of a normal vector to those of its activations.
_MOMENTS = {"cos": _compute_cosine_moments, "square": _compute_square_moments}
