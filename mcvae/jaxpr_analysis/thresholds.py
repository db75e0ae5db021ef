"""Proves that an elementwise expression has the same value on both sides of each comparison in it.

An expression becomes a polynomial, in which any other operation is a symbol. The equation
`left == right` of a comparison is substituted, and the polynomials below, at and above that
threshold are compared. So `where(x > t, x - t, 0)` and `x * (x > 0)` are proved for every x and t.
"""

import dataclasses
import functools
import math
import operator
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from mcvae._core.numerics import Shape
from mcvae.jaxpr_analysis.polynomials import Monomial, Polynomial

_MAX_TERM_COUNT = 24
_MAX_EXPONENT = 4
# A node this far from both the inputs and the comparison is a symbol, to bound the running time.
_MAX_DEPTH_DISTANCE = 16

# The value of each comparison where its left operand is below, at and above its right one.
_COMPARISONS = {
    **{"lt": (1, 0, 0), "le": (1, 1, 0), "gt": (0, 0, 1), "ge": (0, 1, 1)},
    **{"eq": (0, 1, 0), "ne": (1, 0, 1), "sign": (-1, 0, 1)},
    **{"lt_to": (1, 0, 0), "le_to": (1, 1, 0), "eq_to": (0, 1, 0)},
}
_SCALAR_FUNCTIONS: dict[str, Callable[..., float]] = {
    **{
        name: getattr(math, name)
        for name in """acos asin asinh atan atanh cbrt cos cosh erf erfc exp exp2 expm1 lgamma log
        log1p log2 pow sin sinh sqrt tan tanh""".split()  # noqa: SIM905
    },
    **{"abs": abs, "max": max, "min": min, "clamp": lambda low, x, high: min(max(x, low), high)},
    "rsqrt": lambda x: 1 / math.sqrt(x),
    "logistic": lambda x: (1 + math.tanh(x / 2)) / 2,
}
_ZERO, _ONE = Polynomial.from_constant(0), Polynomial.from_constant(1)

Axes = tuple[int | None, ...]  # The axis of the root expression that each axis of a node spans.


@dataclasses.dataclass(eq=False, slots=True)
class Expression:
    """A node in a graph of elementwise operations. A node without operands is an unknown array.

    Attributes:
        shape: The array's shape.
        name: The primitive, or "first_true" for the index of the first true operand.
        operands: Its operands.
        params: Its parameters.
        value: The array, if it is a real or boolean constant.
        threshold: For a comparison whose operands vary, a record defined by the caller.
        depth: The length of the longest path to a node without operands.
        pending_depth: The number of nodes on the longest path to a comparison with a `threshold`
            at which this node is not yet proved continuous, or 0 if there is none.
    """

    shape: Shape
    name: str = ""
    operands: Sequence["Expression"] = ()
    params: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    value: Any = None
    threshold: Any = None
    depth: int = 0
    pending_depth: int = 0

    def get_constant(self) -> float | None:
        """Returns the value of all entries, or None if they are not known to be equal."""
        if self.name in ("broadcast_in_dim", "identity"):
            return self.operands[0].get_constant()
        if self.value is None:
            return None
        entries = np.asarray(self.value).ravel()
        is_uniform = entries.size == 1 or (entries.size and (entries == entries[0]).all())
        return float(entries[0]) if is_uniform else None


class ThresholdFailure(NamedTuple):
    """A comparison's `threshold` record, and whether a branch has no finite value there."""

    threshold: Any
    is_indeterminate: bool


def find_threshold_failures(root: Expression) -> Iterator[ThresholdFailure]:
    """Yields each recorded comparison in `root` at which `root` is not proved continuous."""
    axes = tuple(range(len(root.shape)))
    for comparison, comparison_axes in _find_comparisons(root, axes):
        evaluator = _Evaluator({}, comparison.depth)
        try:
            difference = evaluator.evaluate_difference(comparison, comparison_axes)
            is_continuous = difference.constant is not None or any(
                all(_are_sides_equal(root, axes, evaluator, difference, case) for case in cases)
                for cases in evaluator.solve(difference)
            )
        except (ArithmeticError, ValueError):
            yield ThresholdFailure(comparison.threshold, is_indeterminate=True)
            continue
        if not is_continuous:
            yield ThresholdFailure(comparison.threshold, is_indeterminate=False)


def _find_comparisons(root: Expression, axes: Axes) -> list[tuple[Expression, Axes]]:
    visited: dict[tuple[Expression, Axes], None] = {}  # An ordered set.
    stack = [(root, axes)]
    while stack:
        if (item := stack.pop()) not in visited and item[0].pending_depth:
            visited[item] = None
            stack += _get_operands(*item)
    return [item for item in visited if item[0].threshold]


def _get_operands(node: Expression, axes: Axes) -> list[tuple[Expression, Axes]]:
    if node.name == "broadcast_in_dim":
        axes = tuple(axes[axis] for axis in node.params["broadcast_dimensions"])
    return [
        (x, tuple(axis if size > 1 else None for axis, size in zip(axes, x.shape, strict=False)))
        for x in node.operands
    ]


_Substitutions = Sequence[tuple[Monomial, Polynomial]]


def _are_sides_equal(
    root: Expression,
    axes: Axes,
    evaluator: "_Evaluator",
    difference: Polynomial,
    substitutions: _Substitutions,
) -> bool:
    left_limit, value, right_limit = (
        evaluator.assume(substitutions, difference, side).evaluate(root, axes)
        for side in (-1, 0, 1)
    )
    return left_limit.is_close(value) and right_limit.is_close(value)


class _Evaluator:
    """Converts expressions to polynomials.

    Args:
        symbols: The number of each symbol, by its definition. Evaluators share it.
        comparison_depth: The depth of the comparison that is being examined.
    """

    def __init__(self, symbols: dict[Hashable, int], comparison_depth: int) -> None:
        self._symbols, self._comparison_depth = symbols, comparison_depth
        self._substitutions: _Substitutions = ()
        self._threshold: tuple[_Evaluator, Polynomial, int] | None = None
        self._cache: dict[tuple[Expression, Axes], Polynomial] = {}

    def assume(
        self, substitutions: _Substitutions, difference: Polynomial, side: int
    ) -> "_Evaluator":
        """Returns an evaluator for the limit in which `difference` reaches 0 with the sign `side`.

        `substitutions` are equations that hold there.
        """
        evaluator = _Evaluator(self._symbols, self._comparison_depth)
        evaluator._substitutions, evaluator._threshold = substitutions, (self, difference, side)
        return evaluator

    def evaluate(self, node: Expression, axes: Axes) -> Polynomial:
        """Converts `node`. Raises ArithmeticError or ValueError if it is undefined, as 1 / 0 is."""
        if (node, axes) not in self._cache:
            result = self._evaluate_node(node, axes)
            for monomial, value in self._substitutions:
                result = result.substitute(monomial, value)
            if len(result.terms) > _MAX_TERM_COUNT:
                result = self._get_symbol("identity", result)
            self._cache[node, axes] = result
        return self._cache[node, axes]

    def evaluate_difference(self, comparison: Expression, axes: Axes) -> Polynomial:
        """Returns the left operand of `comparison` minus its right one, which `sign` omits."""
        left, *right = (self.evaluate(*item) for item in _get_operands(comparison, axes))
        return left - right[0] if right else left

    def solve(self, difference: Polynomial) -> Iterator[list[_Substitutions]]:
        """Yields alternative lists of cases. The cases of a list cover `difference == 0`."""
        definitions = list(self._symbols)
        for monomial in sorted((m for m, _ in difference.terms if m), key=sorted):
            value = difference.solve_for(monomial)
            yield [[(monomial, value)]]
            (symbol, exponent), *factors = monomial
            definition: Any = definitions[symbol]
            if definition[0] == "abs" and exponent == 1 and not factors:
                # |x| = t has the cases x = t and x = -t, and implies |t| = |-t| = t.
                absolutes = [self._get_symbol("abs", x) for x in (value, -value)]
                implied = [(monomial, value), *((m, value) for x in absolutes for m, _ in x.terms)]
                roots = [list(self.solve(definition[1] - x)) for x in (value, -value)]
                for first, second in zip(*roots, strict=False):
                    yield [[*case, *implied] for case in (*first, *second)]

    def _evaluate_node(self, node: Expression, axes: Axes) -> Polynomial:
        name, operands = node.name, _get_operands(node, axes)
        distance = min(node.depth, abs(node.depth - self._comparison_depth))
        if not operands or (distance > _MAX_DEPTH_DISTANCE and not node.pending_depth):
            value = node.get_constant()
            if value is None or not math.isfinite(value):
                return self._get_symbol(node, axes)
            return Polynomial.from_constant(value)
        if name in _COMPARISONS:
            return self._evaluate_comparison(node, axes)
        if name == "select_n":
            index = self.evaluate(*operands[0])
            if index.constant is not None:  # The other cases may have no value here.
                return self.evaluate(*operands[1 + int(index.constant)])
        arguments = [self.evaluate(*item) for item in operands]
        if (result := self._apply_algebra(node, arguments)) is not None:
            return result
        constants = [argument.constant for argument in arguments]
        if name in _SCALAR_FUNCTIONS and None not in constants:
            return Polynomial.from_constant(_SCALAR_FUNCTIONS[name](*constants))
        if name in ("max", "min", "select_n") and all(
            arguments[-1].is_close(x) for x in arguments[name == "select_n" :]
        ):
            return arguments[-1]
        return self._get_symbol(name, *arguments, *(() if name == "abs" else node.params.items()))

    def _apply_algebra(self, node: Expression, arguments: list[Polynomial]) -> Polynomial | None:
        """Returns None unless `node` is a polynomial in `arguments`."""
        first, last = arguments[0], arguments[-1]
        match node.name:
            case "identity" | "broadcast_in_dim":
                return first
            case "add" | "add_any":
                return first + last
            case "sub":
                return first - last
            case "neg":
                return -first
            case "mul" | "square" | "logical_and":
                return first * last
            case "div":
                return first * self._invert(last)
            case "logical_or":
                return first + last - first * last
            case "logical_not":
                return _ONE - first
            case "integer_pow" if abs(exponent := node.params["y"]) <= _MAX_EXPONENT:
                base = first if exponent >= 0 else self._invert(first)
                return functools.reduce(operator.mul, [base] * abs(exponent), _ONE)
            case "first_true":
                for index, argument in enumerate(arguments):
                    if argument.constant != 0:
                        return Polynomial.from_constant(index) if argument.constant else None
                return _ZERO
        return None

    def _evaluate_comparison(self, node: Expression, axes: Axes) -> Polynomial:
        values, base_difference = _COMPARISONS[node.name], None
        if self._threshold:
            parent, zero_difference, side = self._threshold
            base_difference = parent.evaluate_difference(node, axes)
            for sign, candidate in ((1, zero_difference), (-1, -zero_difference)):
                if base_difference.is_close(candidate):
                    return Polynomial.from_constant(values[1 + sign * side])
        difference = self.evaluate_difference(node, axes)
        if difference.constant:
            return Polynomial.from_constant(values[2 if difference.constant > 0 else 0])
        # At a second threshold in the same position, the side is unknown.
        return self._get_symbol(node.name, difference, base_difference or difference)

    def _invert(self, denominator: Polynomial) -> Polynomial:
        if not denominator.terms:
            raise ZeroDivisionError
        if len(denominator.terms) > 1:
            denominator = self._get_symbol("identity", denominator)
        return denominator.invert_term()

    def _get_symbol(self, *definition: Hashable) -> Polynomial:
        return Polynomial.from_symbol(self._symbols.setdefault(definition, len(self._symbols)))
