"""Surrogate terms, whose value is zero and whose gradient is a gradient estimate."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array
from jax.lax import stop_gradient

from mcvae._core.numerics import PyTree, center_values, keep_gradient_only, zero_non_finite
from mcvae._core.strong_zero import multiply_strong_zero


def score_term(values: Array, log_prob: Array, signal: Array) -> Array:
    """Returns a zero-valued surrogate whose gradient is signal * grad log_prob.

    `values + score_term(...)` has unbiased derivatives of every order if `signal` is `values` minus
    a baseline that does not depend on the draw (Foerster et al., "DiCE", 2018).

    Args:
        values: f at the draws. Only higher derivatives use it.
        log_prob: log q at the draws, with no gradient through the draws.
        signal: The learning signal. It is treated as a constant.

    Returns:
        Zeros shaped like `values`, to be added to them.
    """
    score = jnp.exp(keep_gradient_only(log_prob)) - 1
    return multiply_strong_zero(score, signal) + score * keep_gradient_only(zero_non_finite(values))


def sum_sequential_score_terms(returns: Array, log_probs: Array, signals: Array) -> Array:
    """Sums `score_term` over the last axis, which indexes layers or steps in sampling order.

    `returns` holds the sum of the terms of f that each can affect. Each score term is weighted by
    the likelihood ratio of the preceding draws, which second derivatives need.
    """
    log_ratios = keep_gradient_only(log_probs)
    preceding_log_ratios = jnp.cumsum(log_ratios, -1) - log_ratios
    return (jnp.exp(preceding_log_ratios) * score_term(returns, log_probs, signals)).sum(-1)


def gradient_term(parameter: Array, gradient: Array, like: Array) -> Array:
    """Returns a zero-valued surrogate whose gradient with respect to `parameter` is `gradient`.

    Add it to f's values when you have computed an estimator's gradient yourself.

    Args:
        parameter: An array such as q's logits: the batch axes, and then any others.
        gradient: An array of the same shape. It is treated as a constant.
        like: An array with one number per example, such as f's values. Only its rank is used.

    Returns:
        Zeros shaped like `like`. Each example's zero has that example's `gradient`.
    """
    zero = keep_gradient_only(parameter)
    products = multiply_strong_zero(
        zero, gradient + zero
    )  # A parameter that is NaN has a NaN gradient.
    return products.sum(tuple(range(like.ndim, products.ndim)))


def subtract_leave_one_out_mean(values: Array) -> Array:
    """Subtracts from each value on axis 0 the mean of the other values."""
    return center_values(values)[1] * (len(values) / (len(values) - 1))


def compute_gradient_and_control_loss(
    gradient_fn: Callable[[PyTree], tuple[PyTree, PyTree]], control_params: PyTree, like: Array
) -> tuple[PyTree, PyTree, Array]:
    """Computes a gradient estimate, and a loss that trains its control variate.

    The mean of an unbiased gradient does not depend on the control, so minimizing its squared norm
    minimizes its variance.

    Args:
        gradient_fn: Maps `control_params` to (gradient estimate, aux).
        control_params: The control's parameters.
        like: An array with one number per example. The loss is divided by its size.

    Returns:
        (estimate, aux, loss). The first two have no gradient. The loss has a gradient for
        `control_params` alone, whatever else `gradient_fn` closes over.
    """

    def compute_squared_norm(params: PyTree) -> tuple[Array, PyTree]:
        estimate, aux = gradient_fn(params)
        squares = [jnp.square(zero_non_finite(x)).sum() for x in jax.tree.leaves(estimate)]
        return sum(squares[1:], squares[0]) / like.size, (estimate, aux)

    params = jax.tree.map(lambda x: jnp.asarray(x, jnp.result_type(x, float)), control_params)
    (loss, (estimate, aux)), gradients = stop_gradient(
        jax.value_and_grad(compute_squared_norm, has_aux=True)(stop_gradient(params))
    )
    # An example whose f is -inf makes these non-finite. That batch must not update the control.
    gradients = jax.tree.map(zero_non_finite, gradients)
    terms = jax.tree.map(lambda x, dx: (keep_gradient_only(x) * dx).sum(), params, gradients)
    return estimate, aux, sum(jax.tree.leaves(terms), loss)
