"""Polynomials with real coefficients and integer exponents, in symbols numbered by integers."""

import dataclasses
import math
from collections.abc import Iterable

Monomial = frozenset[tuple[int, int]]  # Pairs of (symbol, nonzero exponent).

# A sum this small, relative to its largest term, is treated as float32 rounding of the constants.
_RELATIVE_TOLERANCE = 1e-6
_ONE: Monomial = frozenset()


@dataclasses.dataclass(frozen=True)
class Polynomial:
    """A sum of `terms`, each a (monomial, nonzero coefficient) pair."""

    terms: frozenset[tuple[Monomial, float]]

    @classmethod
    def from_terms(cls, terms: Iterable[tuple[Monomial, float]]) -> "Polynomial":
        """Adds the terms that share a monomial, and drops those that cancel."""
        groups: dict[Monomial, list[float]] = {}
        for monomial, coefficient in terms:
            groups.setdefault(monomial, []).append(coefficient)
        nonzero_terms = frozenset(
            (monomial, total)
            for monomial, group in groups.items()
            if abs(total := math.fsum(group)) > _RELATIVE_TOLERANCE * max(map(abs, group))
        )
        return cls(nonzero_terms)

    @classmethod
    def from_constant(cls, value: float) -> "Polynomial":
        return cls.from_terms([(_ONE, float(value))])

    @classmethod
    def from_symbol(cls, symbol: int) -> "Polynomial":
        return cls.from_terms([(frozenset({(symbol, 1)}), 1.0)])

    @property
    def constant(self) -> float | None:
        """The value, or None if it depends on a symbol."""
        if any(monomial for monomial, _ in self.terms):
            return None
        return sum(coefficient for _, coefficient in self.terms)

    def __add__(self, other: "Polynomial") -> "Polynomial":
        return Polynomial.from_terms([*self.terms, *other.terms])

    def __neg__(self) -> "Polynomial":
        return Polynomial(frozenset((monomial, -value) for monomial, value in self.terms))

    def __sub__(self, other: "Polynomial") -> "Polynomial":
        return self + -other

    def __mul__(self, other: "Polynomial") -> "Polynomial":
        return Polynomial.from_terms(
            (_multiply_monomials(left, right), left_value * right_value)
            for left, left_value in self.terms
            for right, right_value in other.terms
        )

    def is_close(self, other: "Polynomial") -> bool:
        """Returns whether `other` equals this polynomial up to rounding."""
        return not (self - other).terms

    def invert_term(self) -> "Polynomial":
        """Returns the reciprocal of a polynomial that has exactly one term."""
        ((monomial, coefficient),) = self.terms
        return Polynomial.from_terms([(_invert_monomial(monomial), 1 / coefficient)])

    def solve_for(self, monomial: Monomial) -> "Polynomial":
        """Returns the value of `monomial`, which is in one of the terms, where the sum is 0."""
        coefficient = dict(self.terms)[monomial]
        return Polynomial.from_terms((m, -x / coefficient) for m, x in self.terms if m != monomial)

    def substitute(self, monomial: Monomial, value: "Polynomial") -> "Polynomial":
        """Replaces one factor `monomial`, in each term that has it, by `value`."""
        terms: list[tuple[Monomial, float]] = []
        for term, coefficient in self.terms:
            exponents = dict(term)
            if all(exponents.get(symbol, 0) / exponent >= 1 for symbol, exponent in monomial):
                quotient = _multiply_monomials(term, _invert_monomial(monomial))
                terms += (Polynomial.from_terms([(quotient, coefficient)]) * value).terms
            else:
                terms.append((term, coefficient))
        return Polynomial.from_terms(terms)


def _multiply_monomials(left: Monomial, right: Monomial) -> Monomial:
    exponents = dict(left)
    for symbol, exponent in right:
        exponents[symbol] = exponents.get(symbol, 0) + exponent
    return frozenset(pair for pair in exponents.items() if pair[1])


def _invert_monomial(monomial: Monomial) -> Monomial:
    return frozenset((symbol, -exponent) for symbol, exponent in monomial)
