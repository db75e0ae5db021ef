"""Selects and runs an estimator's checks. Each raises AssertionError, and has fixed seeds."""

import functools
from collections.abc import Callable

import jax

from mcvae._core.errors import UsageError
from mcvae.diagnostics.candidates import declaration_of
from mcvae.estimators.core.declaration import Declaration, EstimatorLike
from mcvae.testing import invalid_inputs, valid_inputs
from mcvae.testing.problems import PROBLEMS, Problem
from mcvae.testing.trial import Trial

Check = Callable[[Trial], None]


def checks_for(estimator: EstimatorLike) -> dict[str, Callable[[], None]]:
    """Lists the checks that an estimator's declaration requires, for use in a test runner.

    Args:
        estimator: A declared estimator, or a functools.partial of one.

    Returns:
        Functions of no arguments, by name. Each raises AssertionError if its check fails. They
        share compiled code, and may run in any order.
    """
    get_trial = functools.cache(lambda name: Trial(estimator, PROBLEMS[name]))

    def run_check(check: Check, problem_name: str) -> None:
        with jax.default_matmul_precision("highest"):
            try:
                check(get_trial(problem_name))
            except (ValueError, TypeError) as error:
                raise AssertionError(f"unexpected {type(error).__name__}: {error}") from error

    checks = _select_checks(declaration_of(estimator))
    return {name: functools.partial(run_check, *pair) for name, pair in checks.items()}


def check_estimator(estimator: EstimatorLike) -> None:
    """Runs every check of `checks_for` on an estimator.

    Args:
        estimator: A declared estimator, or a functools.partial of one.

    Raises:
        AssertionError: At the first check that fails, with that check's name.
    """
    for name, check in checks_for(estimator).items():
        try:
            check()
        except AssertionError as error:
            raise AssertionError(f"{name}: {error}") from None


def _select_checks(declaration: Declaration) -> dict[str, tuple[Check, str]]:
    """Returns, by the name of each check, its function and the name of its problem."""
    names = [name for name, problem in PROBLEMS.items() if _is_supported(declaration, problem)]
    if not names:
        latents = declaration.latents
        raise UsageError(f"the contract needs normal, bernoulli or categorical in {latents=}")
    simplest = names[0]
    checks: dict[str, tuple[Check, str]] = {
        **{f"exact_answer[{name}]": (valid_inputs.check_exact_answer, name) for name in names},
        "coverage": (valid_inputs.check_coverage, simplest),
        "transformations": (valid_inputs.check_transformations, simplest),
        "refusals": (invalid_inputs.check_refusals, simplest),
        "coupled_examples": (invalid_inputs.check_coupled_examples, simplest),
        "bad_examples": (invalid_inputs.check_bad_examples, simplest),
    }
    if declaration.objective == "expectation":
        checks["error_bars"] = valid_inputs.check_error_bars, simplest
    # A bound's quadrature has dimensions for each particle, so it uses only the smallest problem.
    uses_mixed_chain = "mixed_chain" in names and declaration.objective != "bound"
    for name in [simplest, "mixed_chain"] if uses_mixed_chain else [simplest]:
        checks[f"no_gradient[{name}]"] = invalid_inputs.check_no_gradient, name
        checks[f"jump[{name}]"] = invalid_inputs.check_jump, name
    if declaration.init_control or "baseline" in declaration.inputs:
        checks["controls"] = valid_inputs.check_controls, simplest
    if declaration.init_state:
        name = "discrete_joint" if "discrete_joint" in names else simplest
        checks["trained_state"] = valid_inputs.check_trained_state, name
    if declaration.second_order:
        checks["second_derivatives"] = valid_inputs.check_second_derivatives, names[-1]
    return checks


def _is_supported(declaration: Declaration, problem: Problem) -> bool:
    if declaration.objective == "bound" and problem.kinds == ("normal", "normal"):
        return False  # Two particles would need quadrature in eight dimensions.
    return not declaration.find_unsupported_feature(problem(problem.params)[1])
