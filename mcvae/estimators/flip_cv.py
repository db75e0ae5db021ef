"""flip_cv: local expectation from approximated flips, debiased by a few evaluated ones."""

import math
from collections.abc import Hashable
from typing import NamedTuple, Unpack

import jax
import jax.numpy as jnp
from jax import Array
from jax.lax import stop_gradient

from mcvae._core.errors import UsageError
from mcvae._core.estimate import Estimate
from mcvae._core.numerics import validate_positive_int, zero_non_finite
from mcvae.distributions import DISCRETE, Bernoulli, Distribution
from mcvae.estimators.core.declaration import STRUCTURES_WITHOUT_SCAN, estimator
from mcvae.estimators.core.draws import Draw, DrawOptions, Draws, Function
from mcvae.estimators.core.links import propagate_link_gradients
from mcvae.estimators.core.replacements import Replacements, evaluate_replacements
from mcvae.estimators.core.surrogates import gradient_term
from mcvae.estimators.curvature import Curvature, evaluate_curvature
from mcvae.estimators.flip_cv_flips import BernoulliFlips, CategoricalFlips, Flips
from mcvae.estimators.flip_cv_regression import Fit, fit_table, init_tables, update_table
from mcvae.estimators.resampling import cap_sizes, gather_terms, resample_systematic, scatter_terms

# For each discrete part of q, the tables of `flip_cv_regression`.
FlipState = tuple[tuple[Array, ...], ...]

_MAX_CAPPING_RATIO = 8  # With more candidates per selection, duplicates are too rare to need a cap.


def _init_state(q: Distribution) -> FlipState:
    return tuple(init_tables(part) for part in q.get_layout() if part.kind in DISCRETE)


@estimator(
    latents=DISCRETE,
    structures=STRUCTURES_WITHOUT_SCAN,
    init_state=_init_state,
    inputs=("curvature",),
)
def flip_cv(
    key: Array,
    f: Function,
    q: Distribution,
    num_samples: int = 1,
    num_flips: int = 2,
    state: FlipState | None = None,
    curvature: Curvature | None = None,
    axis_name: Hashable | None = None,
    **options: Unpack[DrawOptions],
) -> Estimate:
    """Approximates every flip of `local_expectation`, and evaluates a few to remove the bias.

    A flip's delta D is f after the flip minus f before it. Each D is estimated as
    G + n (D - G) / E[n], where G is an approximation from f's gradient at the draw, and n is the
    number of times that the flip was selected and evaluated.

    Unbiased for any f and any state. One call per draw with a backward pass, and `num_flips`
    more for each discrete part, with no backward pass. docs/guides/flip-cv.md derives it.

    Args:
        key: The PRNG key.
        f: Maps one draw to one number per example.
        q: Bernoulli or Categorical latents, alone or in a Joint or Chain.
        num_samples: The number of draws.
        num_flips: The number of flips evaluated for each draw, example and discrete part.
        state: Running regressions of G's errors on earlier flips. Carry `Estimate.state` from call
            to call, since the variance is far higher without it. None initializes it.
        curvature: Maps a draw to the diagonal of f's Hessian, shaped like the draw. It improves G.
        axis_name: Pools the state over an axis of vmap or shard_map.
        **options: `has_aux`, `has_key`, `chunk_size` and the other options of `Draws`.

    Returns:
        An `Estimate` of E_q[f], with the next `state`.

    >>> import mcvae
    >>> def mean(logits):
    ...     return flip_cv(jax.random.key(0), lambda z: 3 * z.sum(), mcvae.Bernoulli(logits)).value
    >>> print(jax.grad(mean)(jnp.zeros(4)))
    [0.75 0.75 0.75 0.75]
    """
    draws, count = (
        Draws(key, f, q, num_samples, **options),
        validate_positive_int("num_flips", num_flips),
    )
    state = _validate_state(state, q)
    discrete_parts = [index for index, part in enumerate(q.get_layout()) if part.kind in DISCRETE]
    fits = [[fit_table(table) for table in tables] for tables in state]
    smooth_parts = sorted(set(discrete_parts) - draws.parts_without_gradient())

    def compute_surrogate(draw: Draw) -> tuple[Array, list[_Observations]]:
        try:
            surrogate, gradients = draw.value_and_gradients(smooth_parts)
        except (ValueError, NotImplementedError):
            # JAX cannot differentiate a callback or a while loop, and any G is unbiased.
            surrogate, gradients = draw.value_and_gradients([])
        gradients = propagate_link_gradients(
            q, [part.z for part in draw.parts], gradients, smooth_parts
        )
        value, observations = stop_gradient(surrogate), []
        curvatures: list[Array | None] = [None] * len(draw.parts)
        if curvature is not None:
            curvatures = jax.tree.leaves(evaluate_curvature(curvature, draw.z))
        selections = {
            index: _select_flips(draw, index, gradients[index], curvatures[index], part_fits, count)
            for index, part_fits in zip(discrete_parts, fits, strict=True)
        }
        replacements = {i: Replacements(count, x.apply_flip) for i, x in selections.items()}
        for index, values in evaluate_replacements(draw, replacements).items():
            gradient, flips = _correct_approximations(selections[index], values - value[None])
            surrogate += gradient_term(draw.parts[index].q.logits, gradient, value)
            observations.append(flips)
        return surrogate, observations

    values, observations = draws.map(compute_surrogate)
    state = tuple(
        tuple(
            update_table(table, flips.cells, flips.linear, residuals, axis_name)
            for table, residuals in zip(tables, flips.residuals, strict=True)
        )
        for tables, flips in zip(state, observations, strict=True)
    )
    return draws.estimate(values, 1 + count * len(discrete_parts), state=state)


class _Observations(NamedTuple):
    """The evaluated flips: their table cells, linear approximations, and each table's residuals."""

    cells: tuple[Array, ...]
    linear: Array
    residuals: list[Array]


class _Selection(NamedTuple):
    """The flips of one part that will be evaluated.

    Attributes:
        flips: All flips of the part.
        linear: The linear approximation of each flip's delta.
        approximations: The approximation before each table's correction, and then the final one.
        indices: The selected flips, shaped `(count, *examples)`.
        weights: 1 over the expected number of times that each is selected.
    """

    flips: Flips
    linear: Array
    approximations: list[Array]
    indices: Array
    weights: Array

    def apply_flip(self, index: Array) -> Array:
        return self.flips.apply_flip(self.indices[index])


def _select_flips(
    draw: Draw, index: int, gradient: Array, curvature: Array | None, fits: list[Fit], count: int
) -> _Selection:
    q, z = stop_gradient((draw.parts[index].q, draw.parts[index].z))
    flips = BernoulliFlips(q, z) if isinstance(q, Bernoulli) else CategoricalFlips(q, z)
    linear = zero_non_finite(flips.compute_linear_deltas(zero_non_finite(gradient)))
    approximations = [linear]
    if curvature is not None:
        approximations[0] += zero_non_finite(flips.compute_quadratic_deltas(curvature))
    for fit in fits:
        correction = flips.gather_entries(fit.offset) + flips.gather_entries(fit.slope) * linear
        approximations.append(approximations[-1] + correction)

    sizes = flips.compute_importance() * flips.gather_entries(fits[-1].scale)
    sizes = jax.lax.collapse(sizes, len(q.batch_shape))
    if sizes.shape[-1] <= _MAX_CAPPING_RATIO * count:
        sizes = cap_sizes(sizes, count)
    selected = resample_systematic(jax.random.fold_in(draw.key, index), sizes, count)
    return _Selection(flips, linear, approximations, *selected)


def _correct_approximations(selection: _Selection, deltas: Array) -> tuple[Array, _Observations]:
    """Returns the logits' gradient, given the evaluated `deltas` of the selected flips."""
    flips, linear, approximations, indices, weights = selection

    def gather_selected(x: Array) -> Array:
        return gather_terms(jax.lax.collapse(x, deltas.ndim - 1), indices)

    deltas = jnp.where(weights > 0, deltas, jnp.nan)  # Excludes flips of zero probability.
    *residuals, error = (deltas - gather_selected(x) for x in approximations)
    flip_count = math.prod(linear.shape[deltas.ndim - 1 :])
    corrections = scatter_terms(jnp.where(weights > 0, weights * error, 0), indices, flip_count)
    observations = _Observations(flips.locate_cells(indices), gather_selected(linear), residuals)
    estimates = approximations[-1] + corrections.reshape(linear.shape)
    return flips.compute_logit_gradient(estimates), observations


def _validate_state(state: FlipState | None, q: Distribution) -> FlipState:
    initial_state = _init_state(q)
    if state is None:
        return initial_state
    expected, actual = (list(map(jnp.shape, jax.tree.leaves(x))) for x in (initial_state, state))
    if actual != expected:
        raise UsageError(
            f"state has shapes {actual}, expected {expected} for this q; start from state=None, or "
            "flip_cv.declaration.init_state(q)"
        )
    return jax.tree.map(zero_non_finite, stop_gradient(state))
