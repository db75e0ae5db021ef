"""Measures estimators: their bias and variance, and how many samples and examples they need."""

from mcvae.diagnostics.batching import Plan, Split, recommend, variance_split
from mcvae.diagnostics.candidates import Candidate, candidate, declaration_of
from mcvae.diagnostics.comparison import Comparison, Row, compare, compare_candidates
from mcvae.diagnostics.gradient_check import GradientCheck, check_gradient
from mcvae.diagnostics.sequential import Until, estimate_until
from mcvae.diagnostics.weights import WeightCheck, check_weights

__all__ = [
    "Candidate",
    "Comparison",
    "GradientCheck",
    "Plan",
    "Row",
    "Split",
    "Until",
    "WeightCheck",
    "candidate",
    "check_gradient",
    "check_weights",
    "compare",
    "compare_candidates",
    "declaration_of",
    "estimate_until",
    "recommend",
    "variance_split",
]
