"""MuProp, the delta method and `taylor`: gradients that use a Taylor expansion of f."""

import math
from collections.abc import Callable, Hashable
from typing import Unpack, cast

import jax
import jax.numpy as jnp
from jax import Array
from jax.lax import stop_gradient
from jax.typing import ArrayLike

from mcvae._core.chunking import map_indices
from mcvae._core.errors import UsageError
from mcvae._core.estimate import Estimate
from mcvae._core.numerics import PyTree
from mcvae.distributions import DISCRETE, Bernoulli, Distribution, Family
from mcvae.estimators.baselines import NVILState, broadcast_baseline, center_signal, nvil_init
from mcvae.estimators.core.declaration import estimator
from mcvae.estimators.core.draws import Draw, DrawOptions, Draws, Function
from mcvae.estimators.core.links import propagate_link_gradients
from mcvae.estimators.core.replacements import VARIABLE_CHUNK_SIZE
from mcvae.estimators.core.surrogates import gradient_term, score_term
from mcvae.estimators.curvature import Curvature, evaluate_curvature

_LATENTS = ("normal", *DISCRETE)


@estimator(
    latents=_LATENTS,
    structures=("joint", "chain"),
    init_state=lambda q: nvil_init(),
    inputs=("baseline",),
)
def muprop(
    key: Array,
    f: Function,
    q: Distribution,
    num_samples: int = 1,
    state: NVILState | None = None,
    baseline: ArrayLike | None = None,
    decay: float = 0.8,
    axis_name: Hashable | None = None,
    **options: Unpack[DrawOptions],
) -> Estimate:
    """Estimates E_q[f] with MuProp: REINFORCE with a first-order expansion h as control variate.

    h expands f at q's mean. The gradient is (f - h - C(x) - c) grad log q + grad E[h].

    In a Chain, each link gets the mean of the part before it. Unbiased. f must be differentiable at
    the mean. One call per draw, and one more. Gu, Levine, Sutskever and Mnih, "MuProp", 2016.

    Args:
        key: The PRNG key.
        f: Maps one draw to one number per example.
        q: Normal, Bernoulli or Categorical latents, alone or in a Joint or Chain.
        num_samples: The number of draws.
        state: The moving average c, as in `nvil`. None initializes it.
        baseline: The input-dependent C(x), one number per example, trained by `control_loss`.
        decay: The moving average's decay.
        axis_name: Pools the moving average over an axis of vmap or shard_map.
        **options: `has_aux`, `has_key`, `chunk_size` and the other options of `Draws`.

    Returns:
        An `Estimate` of E_q[f], with the baseline's `control_loss` and the next `state`.
    """
    draws = Draws(key, f, q, num_samples, **options)
    means = stop_gradient(q.map_leaves(lambda leaf: cast(Family, leaf).mean))
    value_at_mean, gradient = _compute_value_and_gradient(draws, means)
    points = jax.tree.leaves(means)
    gradients = propagate_link_gradients(q, points, jax.tree.leaves(gradient), range(len(points)))

    def evaluate_draw(draw: Draw) -> tuple[Array, Array, Array]:
        value, residual = draw.value, draw.value - value_at_mean
        for part, gradient in zip(draw.parts, gradients, strict=True):
            value += gradient_term(part.q.mean, gradient, value)
            residual -= part.q.event_sum(gradient * (part.z - part.q.mean))
        return value, residual, draw.score

    values, residual, scores = draws.map(evaluate_draw, reparameterize=False)
    baselines = broadcast_baseline(baseline, draws.batch_shape)
    signals, costs, state = center_signal(residual, baselines, state, decay, axis_name=axis_name)
    surrogate = values + score_term(values, scores, signals)
    loss = jnp.zeros(()) if baseline is None else costs.mean()
    return draws.estimate(surrogate, extra_calls=1, state=state, control_loss=loss)


@estimator(latents=_LATENTS, init_state=lambda q: nvil_init())
def delta_method(
    key: Array,
    f: Function,
    q: Family,
    num_samples: int = 1,
    order: int = 2,
    state: NVILState | None = None,
    **options: Unpack[DrawOptions],
) -> Estimate:
    """Estimates E[f - h] and adds the exact E[h], where h is f's Taylor expansion at q's mean.

    The remainder f - h is differentiated pathwise for a Normal, and otherwise by REINFORCE with a
    moving-average baseline. Unbiased; the value and q's gradient have no variance if f is
    quadratic. f must be differentiable `order` times. One call per draw, one more, and at order 2 a
    Hessian-vector product per entry of z. Paisley, Blei and Jordan, "Variational Bayesian Inference
    with Stochastic Search", 2012.

    Args:
        key: The PRNG key.
        f: Maps one draw to one number per example.
        q: One Normal, Bernoulli or Categorical.
        num_samples: The number of draws.
        order: The order of the expansion, 1 or 2.
        state: The moving average, as in `nvil`. None initializes it.
        **options: `has_aux`, `has_key`, `chunk_size` and the other options of `Draws`.

    Returns:
        An `Estimate` of E_q[f], with the next `state`.
    """
    if order not in (1, 2):
        raise UsageError(f"order must be 1 or 2, got {order}")
    draws = Draws(key, f, q, num_samples, **options)
    h, h_mean, call_count = _expand_f(draws, q, order)
    residual, scores = draws.map(lambda d: (d.value - h(d.z), d.score), reparameterize=True)
    signals, _, state = center_signal(residual, None, state)
    surrogate = residual + score_term(residual, scores, signals) + h_mean[None]
    return draws.estimate(surrogate, extra_calls=call_count, state=state)


@estimator(biased=True, latents=("bernoulli",), inputs=("curvature",))
def taylor(
    key: Array,
    f: Function,
    q: Bernoulli,
    num_samples: int = 1,
    curvature: Curvature | None = None,
    **options: Unpack[DrawOptions],
) -> Estimate:
    """Approximates each flip of `local_expectation` by a second-order expansion at the draw.

    The gradient is sum_i (f_i + (1/2 - z_i) f_ii) grad p_i, where f_i and f_ii are f's first and
    second derivatives in z_i.

    Biased, unless f is quadratic in each variable. f must be twice differentiable at hard draws.
    One call per draw; without `curvature`, also a Hessian-vector product per variable.

    Args:
        key: The PRNG key.
        f: Maps one draw to one number per example.
        q: One Bernoulli.
        num_samples: The number of draws.
        curvature: Maps a draw to the diagonal of f's Hessian, shaped like the draw.
        **options: `has_aux`, `has_key`, `chunk_size` and the other options of `Draws`.

    Returns:
        An `Estimate` of E_q[f], whose `value` has this gradient.
    """
    draws = Draws(key, f, q, num_samples, **options)

    def evaluate_draw(draw: Draw) -> Array:
        value, (gradient,) = draw.value_and_gradients()
        if curvature is None:
            rows = _map_hessian_rows(draw.f, draw.z, q, lambda row, index: row[..., index])
            diagonal = jnp.moveaxis(rows, 0, -1)
        else:
            diagonal = evaluate_curvature(curvature, draw.z)
        return value + gradient_term(q.probs, gradient + (0.5 - draw.z) * diagonal, value)

    return draws.estimate(draws.map(evaluate_draw), 1 if curvature else 1 + q.num_variables)


def _compute_value_and_gradient(draws: Draws, point: PyTree) -> tuple[Array, PyTree]:
    """Returns f and its gradient at `point`, which all draws share, with gradients stopped."""
    value, f_vjp = jax.vjp(draws.f, point)
    (gradient,) = f_vjp(jnp.ones_like(value))
    return stop_gradient((value, gradient))


def _expand_f(draws: Draws, q: Family, order: int) -> tuple[Callable[[Array], Array], Array, int]:
    """Returns f's expansion at q's mean, its exact mean under `q`, and the count of f's calls."""
    point = stop_gradient(q.mean)
    value, gradient = _compute_value_and_gradient(draws, point)

    def evaluate_linear(z: Array) -> Array:
        return value + q.event_sum(gradient * (z - point))

    if order == 1:
        return evaluate_linear, evaluate_linear(q.mean), 1
    rows = _map_hessian_rows(draws.f, point, q, lambda row, _: row)

    def flatten(x: Array) -> Array:
        return jax.lax.collapse(x, x.ndim - q.event_ndim)

    def evaluate_quadratic(z: Array) -> Array:
        step = flatten(z - point)
        # Its exact mean is added back, so an accelerator must not round the products.
        form = jnp.einsum("...i,i...j,...j->...", step, flatten(rows), step, precision="highest")
        return evaluate_linear(z) + form / 2

    trace = jnp.trace(flatten(jax.vmap(q.multiply_covariance)(rows)), axis1=0, axis2=-1)
    return evaluate_quadratic, evaluate_linear(q.mean) + trace / 2, 1 + len(rows)


def _map_hessian_rows(
    f: Callable[[Array], Array], z: Array, q: Family, select: Callable[[Array, Array], Array]
) -> Array:
    """Stacks `select(row, index)` over the rows of each example's Hessian, with no gradient."""
    _, hvp = jax.linearize(jax.grad(lambda z: f(z).sum()), z)
    size = math.prod(q.event_shape)

    def compute_row(index: Array) -> Array:
        basis_vector = jax.nn.one_hot(index, size, dtype=z.dtype).reshape(q.event_shape)
        return stop_gradient(select(hvp(jnp.broadcast_to(basis_vector, z.shape)), index))

    return map_indices(compute_row, size, VARIABLE_CHUNK_SIZE)
