"""Checks with an f, a q or parameters that break an assumption of the estimator."""

import dataclasses
import functools
import re
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax import Array

from mcvae import samplers
from mcvae._core.derivative_guards import AssumptionError, unwrap_runtime_errors
from mcvae._core.errors import UsageError
from mcvae.testing.problems import EXAMPLE_COUNT, PROBLEMS
from mcvae.testing.statistics import make_block_keys
from mcvae.testing.trial import Trial

_VERIFIED_KEY_COUNT = 32


def check_refusals(trial: Trial) -> None:
    """Checks that each call whose result would be silently wrong is refused while tracing."""
    declaration, f, key = trial.declaration, trial.f, jax.random.key(0)
    estimate = functools.partial(trial, trial.params, key)
    invalid_count = {declaration.count_name: declaration.min_samples - 1}
    # Each case has the pattern that its error message must match.
    cases: dict[str, tuple[str, Callable[[], Any]]] = {
        "an f with a trailing axis": ("shape", lambda: estimate(lambda z: f(z)[:, None])),
        "an f that sums over examples": ("shape", lambda: estimate(lambda z: f(z).sum())),
        "a complex f": ("complex", lambda: estimate(lambda z: 1j * f(z))),
        "too few draws": (declaration.count_name, lambda: estimate(f, **invalid_count)),
    }
    if declaration.independent_draws:
        cases["correlated draws"] = "independent", lambda: estimate(sampler=samplers.antithetic)
    for name, problem in PROBLEMS.items():
        other_f, other_q = problem(problem.params)
        if declaration.find_unsupported_feature(other_q):
            call = functools.partial(trial.estimator, key, other_f, other_q, trial.count)
            cases[f"the {name} problem"] = "cannot handle", call
    _assert_accepted(trial)
    for name, (pattern, call_estimator) in cases.items():
        _assert_refused(name, pattern, functools.partial(jax.eval_shape, call_estimator))


def check_coupled_examples(trial: Trial) -> None:
    """Checks that an f that couples the examples is refused, or is declared valid and is exact."""
    declaration, keys = trial.declaration, jax.random.split(jax.random.key(0), _VERIFIED_KEY_COUNT)

    def estimate_coupled(key: Array) -> Array:
        return trial(trial.params, key, lambda z: trial.f(z) * trial.f(z).sum()).value

    _assert_accepted(trial)
    if declaration.independent_examples:
        call = functools.partial(jax.jit(jax.vmap(estimate_coupled)), keys)
        _assert_refused("an f that couples the examples", "couples the examples", call)
    elif not declaration.biased and declaration.objective == "expectation":
        coupled_trial = _replace_form(trial, "coupled")
        coupled_trial.assert_exact(coupled_trial.make_sampler())


def check_no_gradient(trial: Trial) -> None:
    """Checks that an f that only compares z has an exact gradient, or is refused for that."""
    _assert_refused_or_exact(_replace_form(trial, "steps"), "has no gradient in z")


def check_jump(trial: Trial) -> None:
    """Checks that a piecewise smooth f has an exact gradient, or is refused for its jump."""
    _assert_refused_or_exact(_replace_form(trial, "jump"), "jumps in z")


def check_bad_examples(trial: Trial) -> None:
    """Checks that a NaN parameter gives NaN, and that NaN and -inf stay within their example."""
    keys, is_last = make_block_keys(0), np.arange(EXAMPLE_COUNT) == EXAMPLE_COUNT - 1

    def sample(q_shift: float, f_shift: float, mask: np.ndarray) -> Any:
        """Shifts the last example. Returns one draw, with the gradients of examples in `mask`."""
        q_params = [x + np.where(is_last, q_shift, 0)[:, None] for x in trial.params["q"]]
        params = {**trial.params, "q": q_params}
        block = trial.sample_block(keys, True, params, np.where(is_last, f_shift, 0), 1.0 * mask)
        metrics, updates = jax.tree.map(lambda x: x[0], jax.device_get(block))
        return metrics.pop("value"), metrics, updates

    value, gradients, _ = sample(0.0, 0.0, ~is_last)
    inf_value, inf_gradients, inf_updates = sample(0.0, -np.inf, ~is_last)
    nan_value, nan_gradients, _ = sample(np.nan, 0.0, is_last)
    first_part = nan_gradients["gradient for q"][: trial.params["q"][0].size]
    if not (np.isnan(nan_value[-1]) and np.isnan(first_part.reshape(EXAMPLE_COUNT, -1)[-1]).any()):
        raise AssertionError("parameters of NaN gave a value or a gradient that is not NaN")
    if np.isfinite(inf_value[-1]):
        raise AssertionError(f"an f of -inf gave the finite value {inf_value[-1]}")
    pairs = {
        "a NaN in one example changed another's value": (nan_value[0], value[0]),
        "an f of -inf in one example changed another's value": (inf_value[0], value[0]),
        "an f of -inf in one example changed another's gradient": (inf_gradients, gradients),
    }
    for message, pair in pairs.items():
        jax.tree.map(functools.partial(assert_close, message), *pair)
    if not all(np.isfinite(x).all() for x in jax.tree.leaves(inf_updates)):
        raise AssertionError("an f of -inf in one example made state or control_loss non-finite")


def assert_close(message: str, actual: Any, expected: Any) -> None:
    """Asserts that `actual` is within 0.1% of `expected`, and that neither is NaN."""
    np.testing.assert_allclose(actual, expected, 1e-3, 1e-5, equal_nan=False, err_msg=message)


def _replace_form(trial: Trial, form: str) -> Trial:
    return Trial(trial.estimator, dataclasses.replace(trial.problem, form=form))


def _assert_accepted(trial: Trial) -> None:
    jax.eval_shape(trial.sample_metrics, trial.params, make_block_keys(0))


def _assert_refused_or_exact(trial: Trial, pattern: str) -> None:
    sample = trial.make_sampler()
    try:
        sample.trace(make_block_keys(0))
    except AssumptionError as error:
        if re.search(pattern, str(error)):
            return
        raise
    trial.assert_exact(sample)


def _assert_refused(name: str, pattern: str, call: Callable[[], Any]) -> None:
    """Asserts that `call()` raises a `UsageError` whose message matches `pattern`."""
    try:
        with unwrap_runtime_errors():
            jax.block_until_ready(call())
    except UsageError as error:
        if not re.search(pattern, str(error)):
            raise AssertionError(f"{name} was refused for another reason: {error}") from error
        return
    raise AssertionError(f"{name} was not refused with a UsageError that matches {pattern!r}")
