"""The contract that every estimator must satisfy. Run it with `check_estimator(my_estimator)`."""

from mcvae.testing.contract import check_estimator, checks_for
from mcvae.testing.problems import PROBLEMS, Problem

__all__ = ["PROBLEMS", "Problem", "check_estimator", "checks_for"]
