"""Tests an estimator on a user's f, against a reference that makes no assumption about f."""

import dataclasses
import functools
import math
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import Array
from jax.lax import stop_gradient

from mcvae._core.derivative_guards import AssumptionError, unwrap_runtime_errors
from mcvae._core.estimate import Estimate
from mcvae._core.numerics import PyTree
from mcvae.diagnostics.candidates import Candidate, ProblemFunction, candidate, declaration_of
from mcvae.diagnostics.comparison import Row, compare_candidates
from mcvae.estimators import Draw, Draws, score_term
from mcvae.estimators.core.declaration import Declaration, EstimatorLike, get_estimator_name
from mcvae.estimators.core.function_checks import CheckedFunction
from mcvae.estimators.core.surrogates import subtract_leave_one_out_mean
from mcvae.estimators.core.weights import log_mean_exp
from mcvae.jaxpr_analysis import Unchecked

_REFERENCE_DRAW_COUNT = 16
_WARMUP_STEPS = 200
_MAX_BIAS_LIMIT = 0.5


@dataclasses.dataclass(frozen=True, repr=False)
class GradientCheck:
    """The result of `check_gradient`. Its repr is `sentence`.

    Attributes:
        verdict: "agrees", "biased", "not finite", "refused", or "inconclusive" if a bias of half
            the gradient cannot be ruled out.
        sentence: A description of the verdict, with its statistics.
        row: The underlying comparison, or None if the estimator refused.
    """

    verdict: str
    sentence: str
    row: Row | None = None

    @property
    def passed(self) -> bool:
        """Whether the verdict is "agrees". It is also the check's truth value."""
        return self.verdict == "agrees"

    def __bool__(self) -> bool:
        return self.passed

    def __repr__(self) -> str:
        return self.sentence


def check_gradient(
    key: Array,
    estimator: EstimatorLike,
    problem: ProblemFunction,
    params: PyTree,
    num_samples: int = 2,
    *,
    num_repeats: int = 20_000,
) -> GradientCheck:
    """Compares an estimator's mean gradient with the score function's, on your f and q.

    The reference scores every part of q, and weights each example's score by the sum of all values
    if f may couple them. So it needs f to be neither smooth in z nor separate for each example. It
    does differentiate f in f's parameters, as every estimator does.

    Args:
        key: The PRNG key.
        estimator: A declared estimator, or a functools.partial of one.
        problem: Maps parameters to (f, q). A few examples make the test more powerful and faster.
        params: A pytree. The keys of a dict are groups, which are tested one by one.
        num_samples: The estimator's draws, or particles for a bound.
        num_repeats: Gradients drawn from each side. Four times as many detect a bias half as large.

    Returns:
        The verdict, and a sentence that describes it.
    """
    declaration, name = declaration_of(estimator), get_estimator_name(estimator)
    keywords = estimator.keywords if isinstance(estimator, functools.partial) else {}
    count = keywords.get(declaration.count_name, max(num_samples, declaration.min_samples))
    init_key, warmup_key, key = jax.random.split(key, 3)
    reference = _make_reference(problem, declaration, count, keywords)
    tested = candidate(init_key, estimator, problem, params, count)
    try:
        with unwrap_runtime_errors():
            candidates = {name: tested.warmed_up(warmup_key, params, _WARMUP_STEPS)}
            row = compare_candidates(key, candidates, reference, params, num_repeats)[name]
    except AssumptionError as error:
        if refusal := _find_refusal(key, tested, params, num_repeats):
            return GradientCheck("refused", f"{name} refuses this problem: {refusal}.")
        sentence = f"{name} cannot be checked, since the reference refuses this problem: {error}."
        return GradientCheck("inconclusive", sentence)
    return GradientCheck(*_describe_result(name, declaration.biased, row, num_repeats), row)


def _find_refusal(key: Array, tested: Candidate, params: PyTree, count: int) -> str | None:
    """Returns the message with which `tested` refuses any of `count` gradients, or None."""

    def compute_norm(key: Array) -> Array:
        return optax.tree.norm(jax.grad(lambda params: tested(params, key).value.sum())(params))

    try:
        with unwrap_runtime_errors():
            jax.lax.map(compute_norm, jax.random.split(key, count)).block_until_ready()
    except AssumptionError as error:
        return str(error)
    return None


def _make_reference(
    problem: ProblemFunction, declaration: Declaration, count: int, keywords: Mapping[str, Any]
) -> Candidate:
    """Returns leave-one-out REINFORCE on independent repeats of the objective."""
    particle_count = count if declaration.objective == "bound" else 1
    options = {k: v for k, v in keywords.items() if k in ("has_aux", "has_key", "chunk_size")}

    def evaluate_draw(draw: Draw) -> tuple[Array, Array]:
        log_q = 0 if declaration.objective == "expectation" else draw.log_prob
        return draw.value - log_q, draw.score

    def estimate(params: PyTree, controls: PyTree, state: PyTree, key: Array) -> Estimate:
        function, q = problem(params)
        f = CheckedFunction(function, q, key)
        draws = Draws(key, f, q, particle_count * _REFERENCE_DRAW_COUNT, **options)
        terms, scores = (
            x.reshape(particle_count, _REFERENCE_DRAW_COUNT, *q.batch_shape)
            for x in draws.map(evaluate_draw, reparameterize=False)
        )
        values, scores = log_mean_exp(terms), scores.sum(0)
        signals = subtract_leave_one_out_mean(stop_gradient(values))
        arguments = (key, q.get_draw_spec()) if options.get("has_key") else (q.get_draw_spec(),)
        if isinstance(function, Unchecked) or not f.is_provably_independent(*arguments):
            totals = signals.sum(range(1, signals.ndim), keepdims=True)
            signals = jnp.broadcast_to(totals, values.shape)
        return draws.estimate(values + score_term(values, scores, signals))

    return Candidate(estimate)


def _describe_result(name: str, declares_bias: bool, row: Row, repeats: int) -> tuple[str, str]:
    if math.isnan(row.p_value):
        return "not finite", (
            f"The gradient of {name}, or of the reference, is sometimes NaN or infinite; look for "
            "draws at which f or its derivative is, and for parameters that are not valid."
        )
    if row.biased:
        size = f"{row.bias:.0%} of the true gradient" if row.bias < 100 else "a gradient that is 0"
        cause = (
            "as it is declared to be"
            if declares_bias
            else "so look for a jump or a surrogate gradient in f or q, or for coupled examples"
        )
        p = f"p = {row.p_value:.1g}" if row.p_value > 1e-9 else "p < 1e-9"
        return "biased", f"{name} is biased on this f, by {size} ({p}), {cause}."
    if row.bias_limit > _MAX_BIAS_LIMIT:
        return "inconclusive", (
            f"{repeats:,} repeats showed no bias in {name}, but the gradient is too noisy "
            "to rule out a large one; increase num_repeats, or use fewer examples."
        )
    return "agrees", (
        f"{name} agrees with the score function on this f: over {repeats:,} repeats, any bias is "
        f"below {max(row.bias_limit, 0.001):.1%} of the gradient."
    )
