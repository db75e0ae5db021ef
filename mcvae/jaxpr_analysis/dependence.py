"""The facts that the proof of continuity propagates."""

import dataclasses
import operator
from collections.abc import Iterable
from typing import Any, NamedTuple

import jax.numpy as jnp

from mcvae.jaxpr_analysis.axis_maps import ARRAY_TYPES, get_shape
from mcvae.jaxpr_analysis.thresholds import Expression

NOISE = 1  # The bit of f's PRNG key. The draw's arrays and then the constants have the higher bits.


class Dependence(NamedTuple):
    """How an array depends on the sources. Each field is a set, with one bit for each source.

    Attributes:
        sources: Those on which it depends at all.
        varying: Those in which it is not piecewise constant.
        differentiable: Those in which it has a derivative.
        unproved: Those in which it is not proved continuous, or its derivative may be wrong.
        jumps: Those in which it jumps.
        boundaries: Those in which it jumps to infinity, as a log density does outside its
            support. That is harmless unless an operation such as `exp` makes it finite.
    """

    sources: int = 0
    varying: int = 0
    differentiable: int = 0
    unproved: int = 0
    jumps: int = 0
    boundaries: int = 0

    def make_piecewise_constant(self) -> "Dependence":
        return self._replace(varying=0, differentiable=0)


@dataclasses.dataclass(frozen=True, slots=True)
class Fact:
    """An array's `expression`, and its `dependence` apart from jumps at pending comparisons."""

    dependence: Dependence
    expression: Expression = dataclasses.field(compare=False)


def union_all(dependences: Iterable[Dependence]) -> Dependence:
    """Returns the fieldwise union of `dependences`."""
    total = _INDEPENDENT
    for dependence in dependences:
        if total is _INDEPENDENT or total == dependence:
            total = dependence
        elif any(dependence):
            total = Dependence(*map(operator.or_, total, dependence))
    return total


def create_source(variable: Any, bit: int) -> Fact:
    """Returns the fact of the source `bit`, or of an unknown constant if `bit` is 0."""
    return Fact(Dependence(bit, bit, bit), Expression(get_shape(variable)))


def has_dtype(variable: Any, kind: Any) -> bool:
    """Returns whether `variable` is an array with a dtype of `kind`, such as `jnp.bool_`."""
    return isinstance(variable.aval, ARRAY_TYPES) and jnp.issubdtype(variable.aval.dtype, kind)


def is_float(variable: Any) -> bool:
    """Returns whether `variable` is real or complex floating point."""
    return has_dtype(variable, jnp.inexact)


_INDEPENDENT = Dependence()
