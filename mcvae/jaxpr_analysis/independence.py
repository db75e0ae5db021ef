"""Proves that each example's results depend on its own draw only, by following the batch axes."""

import math
from typing import NamedTuple

from jax.extend.core import JaxprEqn

from mcvae._core.numerics import Shape
from mcvae.jaxpr_analysis.axis_maps import get_shape
from mcvae.jaxpr_analysis.dataflow import (
    Dataflow,
    Trace,
    describe_equation,
    is_named_axis_effect,
    iterate_equations,
)
from mcvae.jaxpr_analysis.rules import map_axis


def find_coupling(trace: Trace | None, batch_shape: Shape) -> str | None:
    """Finds an operation that may couple examples, and so prevents the proof of independence.

    Args:
        trace: A function whose draw and results have `batch_shape` as their leading axes, or None
            if the function could not be traced.
        batch_shape: The shape of the examples.

    Returns:
        None if the examples are proved independent. Otherwise a description of the operation,
        which may still leave them independent, as the batch's maximum does in a log-sum-exp.
    """
    if math.prod(batch_shape) < 2:
        return None
    if trace is None:
        return "code that cannot be traced"
    shapes = [get_shape(trace.jaxpr.invars[index]) for index in trace.draw_indices]
    if any(shape[: len(batch_shape)] != batch_shape for shape in shapes):
        return "a draw with further leading axes"
    for axis, size in enumerate(batch_shape):
        input_fact = _BatchAxis(axis, 1)
        inputs = [None] * trace.draw_indices.start + [input_fact] * len(trace.draw_indices)
        facts = _AxisFlow(size).run(trace.jaxpr, inputs) if size > 1 else []
        for fact, output in zip(facts, trace.jaxpr.outvars, strict=False):
            if isinstance(fact, _Coupling):
                return describe_equation(fact.eqn, *fact.callers)
            if fact and (fact != input_fact or get_shape(output)[axis] != size):
                return "a transpose or reshape of the examples"
    return None


def find_collective(trace: Trace | None) -> str | None:
    """Describes a collective, such as `pmean`, through which the draw reaches a result, or None."""
    if trace is None or not any(map(_is_collective, iterate_equations(trace.jaxpr))):
        return None
    inputs = [None] * trace.draw_indices.start + [_Taint()] * len(trace.draw_indices)
    facts = _CollectiveFlow().run(trace.jaxpr, inputs)
    return next((fact.collective for fact in facts if fact and fact.collective), None)


def _is_collective(eqn: JaxprEqn) -> bool:
    """Returns whether `eqn` uses a named axis, other than one that it binds as a `shard_map`."""
    return any(map(is_named_axis_effect, eqn.effects)) or bool(eqn.params.get("axis_name"))


class _Taint(NamedTuple):
    """An array depends on the draw, and does so through `collective` if that is not None."""

    collective: str | None = None


class _CollectiveFlow(Dataflow[_Taint]):
    def merge(self, eqn: JaxprEqn, left: _Taint, right: _Taint) -> _Taint:
        return left if left.collective else right

    def apply_primitive(self, eqn: JaxprEqn, inputs: list[_Taint | None]) -> list[_Taint | None]:
        return [self.apply_effect(eqn, [*inputs, None])] * len(eqn.outvars)

    def apply_effect(self, eqn: JaxprEqn, inputs: list[_Taint | None]) -> _Taint | None:
        if any(inputs[:-1]) and _is_collective(eqn):
            inputs = [*inputs, _Taint(describe_equation(eqn, *self.callers))]
        return self.merge_all(eqn, inputs)


class _BatchAxis(NamedTuple):
    """Entry i on `axis` depends on example (i // stride) % size only."""

    axis: int
    stride: int


class _Coupling(NamedTuple):
    """An entry may depend on several examples, starting at `eqn`."""

    eqn: JaxprEqn
    callers: tuple[JaxprEqn, ...]


_Fact = _BatchAxis | _Coupling


class _AxisFlow(Dataflow[_Fact]):
    def __init__(self, size: int) -> None:
        super().__init__()
        self._size = size

    def merge(self, eqn: JaxprEqn, left: _Fact, right: _Fact) -> _Fact:
        if isinstance(left, _Coupling) or left == right:
            return left
        return right if isinstance(right, _Coupling) else _Coupling(eqn, self.callers)

    def shift_scan_axis(self, eqn: JaxprEqn, fact: _Fact, rank_change: int) -> _Fact:
        if isinstance(fact, _Coupling):
            return fact
        axis = fact.axis + rank_change
        return fact._replace(axis=axis) if axis >= 0 else _Coupling(eqn, self.callers)

    def apply_effect(self, eqn: JaxprEqn, inputs: list[_Fact | None]) -> _Fact | None:
        return inputs[-1] or _Coupling(eqn, self.callers)

    def apply_primitive(self, eqn: JaxprEqn, inputs: list[_Fact | None]) -> list[_Fact | None]:
        facts = [
            self._map_fact(eqn, operand, fact) if isinstance(fact, _BatchAxis) else fact
            for operand, fact in enumerate(inputs)
        ]
        return [self.merge_all(eqn, facts)] * len(eqn.outvars)

    def _map_fact(self, eqn: JaxprEqn, operand: int, fact: _BatchAxis) -> _Fact:
        if eqn.primitive.name == "reshape" and eqn.params["dimensions"] is None:
            return self._map_reshape(eqn, fact)
        axis = map_axis(eqn, operand, fact.axis)
        return _Coupling(eqn, self.callers) if axis is None else fact._replace(axis=axis)

    def _map_reshape(self, eqn: JaxprEqn, fact: _BatchAxis) -> _Fact:
        old_shape, new_shape = get_shape(eqn.invars[0]), get_shape(eqn.outvars[0])
        stride = fact.stride * math.prod(old_shape[fact.axis + 1 :])
        for axis, length in enumerate(new_shape):
            inner = math.prod(new_shape[axis + 1 :])
            if stride * inner and stride % inner == 0 == length * inner % (stride * self._size):
                return _BatchAxis(axis, stride // inner)
        return _Coupling(eqn, self.callers)
