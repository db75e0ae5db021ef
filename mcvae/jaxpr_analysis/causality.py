"""Proves that each step's result is independent of the draws of later steps.

Each array entry is labeled with the latest step on which it may depend. An operation without a rule
gives every output entry the maximum label of its inputs, so it never proves causality.
"""

from collections.abc import Callable, Container
from typing import Any

import numpy as np
from jax.extend.core import JaxprEqn

from mcvae._core.numerics import Shape
from mcvae.jaxpr_analysis.axis_maps import get_shape
from mcvae.jaxpr_analysis.dataflow import Dataflow, Trace, count_scan_inputs
from mcvae.jaxpr_analysis.rules import CUMULATIVE, map_axis

_NO_STEP = -1


def is_provably_causal(trace: Trace | None, batch_shape: Shape) -> bool:
    """Returns whether `trace` proves that no step's result depends on a later step's draw.

    The draw and the result must have the step axis directly after the axes of `batch_shape`.
    """
    if trace is None or trace.jaxpr.effects:
        return False
    length, *event = get_shape(trace.jaxpr.invars[-1])[len(batch_shape) :]
    steps = np.arange(length, dtype=np.int32)
    draw = _Labels(steps.reshape(-1, *(1,) * len(event)))
    (result,) = _StepFlow().run(trace.jaxpr, [*[None] * trace.draw_indices.start, draw])
    return result is None or bool((result.steps <= steps).all())


class _Labels:
    """The latest step of each entry, stored as the smallest array that broadcasts to all."""

    def __init__(self, steps: Any) -> None:
        steps = np.asarray(steps) if np.size(steps) else np.array(_NO_STEP)
        for axis in range(steps.ndim):
            if (steps == (first := steps.take([0], axis))).all():
                steps = first
        self.steps: np.ndarray = steps

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Labels) and bool((self.steps == other.steps).all())

    def expand_to_rank(self, rank: int) -> np.ndarray:
        return self.steps.reshape((1,) * (rank - self.steps.ndim) + self.steps.shape)


class _StepFlow(Dataflow[_Labels]):
    def merge(self, eqn: JaxprEqn, left: _Labels, right: _Labels) -> _Labels:
        return _Labels(np.maximum(left.steps, right.steps))

    def apply_condition(self, fact: _Labels) -> _Labels:
        return _Labels(fact.steps.max())

    def apply_primitive(self, eqn: JaxprEqn, inputs: list[_Labels | None]) -> list[_Labels | None]:
        if rearrange := _REARRANGEMENTS.get(eqn.primitive.name):
            labels = [
                (fact or _Labels(np.int32(_NO_STEP))).expand_to_rank(len(get_shape(x)))
                for fact, x in zip(inputs, eqn.invars, strict=True)
            ]
            if (steps := rearrange(eqn, *labels)) is not None:
                return [_Labels(steps)]
        output_labels = [
            fact and _map_labels(eqn, operand, fact) for operand, fact in enumerate(inputs)
        ]
        return [self.merge_all(eqn, output_labels)] * len(eqn.outvars)

    def apply_scan(self, eqn: JaxprEqn, inputs: list[_Labels | None]) -> list[_Labels | None]:
        """Assumes that each iteration depends on all of its inputs and those of earlier ones."""
        unscanned_count, carry_count = count_scan_inputs(eqn)
        latest = np.full(eqn.params["length"], _NO_STEP)
        for index, (fact, x) in enumerate(zip(inputs, eqn.invars, strict=True)):
            if fact:
                steps = fact.expand_to_rank(len(get_shape(x)))
                inner_axes = tuple(range(index >= unscanned_count, steps.ndim))
                latest = np.maximum(latest, steps.max(inner_axes))
        latest = _accumulate_max(latest, 0, eqn.params["reverse"])
        ranks = [len(get_shape(x)) for x in eqn.outvars[carry_count:]]
        rows = [latest.reshape(-1, *(1,) * (rank - 1)) for rank in ranks]
        carry = self.merge_all(eqn, [fact and self.apply_condition(fact) for fact in inputs])
        return [*[carry] * carry_count, *map(_Labels, rows)]


def _map_labels(eqn: JaxprEqn, operand: int, fact: _Labels) -> _Labels:
    """Maps the labels `fact` of `operand` to the output axes, maximizing over unmapped axes."""
    steps = fact.expand_to_rank(len(get_shape(eqn.invars[operand])))
    if eqn.primitive.name in CUMULATIVE:
        return _Labels(_accumulate_max(steps, eqn.params["axis"], eqn.params["reverse"]))
    ranks = {len(get_shape(x)) for x in eqn.outvars}
    varying = [axis for axis, size in enumerate(steps.shape) if size > 1 and len(ranks) == 1]
    output_axes = {i: j for i in varying if (j := map_axis(eqn, operand, i)) is not None}
    steps = steps.max(tuple(axis for axis in range(steps.ndim) if axis not in output_axes))
    if not output_axes:
        return _Labels(steps)
    steps = np.expand_dims(steps, tuple(range(len(output_axes), ranks.pop())))
    return _Labels(np.moveaxis(steps, range(len(output_axes)), list(output_axes.values())))


def _accumulate_max(steps: np.ndarray, axis: int, reverse: bool) -> np.ndarray:
    flip_axes = (axis,) if reverse else ()
    return np.flip(np.maximum.accumulate(np.flip(steps, flip_axes), axis), flip_axes)


def _broadcast_labels(steps: np.ndarray, shape: Shape, axes: Container[int]) -> np.ndarray:
    """Broadcasts the labels `steps` to `shape` along `axes` only."""
    sizes = [shape[axis] if axis in axes else size for axis, size in enumerate(steps.shape)]
    return np.broadcast_to(steps, sizes)


def _slice_labels(eqn: JaxprEqn, steps: np.ndarray) -> np.ndarray:
    strides = eqn.params["strides"] or [1] * steps.ndim
    slices = map(slice, eqn.params["start_indices"], eqn.params["limit_indices"], strides)
    return steps[tuple(x if n > 1 else slice(1) for x, n in zip(slices, steps.shape, strict=True))]


def _pad_labels(eqn: JaxprEqn, steps: np.ndarray, value: np.ndarray) -> np.ndarray | None:
    config = eqn.params["padding_config"]
    if any(min(ends) < 0 or interior for *ends, interior in config):
        return None
    padded_axes = [axis for axis, widths in enumerate(config) if any(widths)]
    steps = _broadcast_labels(steps, get_shape(eqn.invars[0]), padded_axes)
    return np.pad(steps, [ends for *ends, _ in config], constant_values=value)


def _concatenate_labels(eqn: JaxprEqn, *parts: np.ndarray) -> np.ndarray:
    axes = {axis for part in parts for axis, size in enumerate(part.shape) if size > 1}
    axes.add(join_axis := eqn.params["dimension"])
    pairs = zip(parts, map(get_shape, eqn.invars), strict=True)
    return np.concatenate([_broadcast_labels(*pair, axes) for pair in pairs], join_axis)


def _reshape_labels(eqn: JaxprEqn, steps: np.ndarray) -> np.ndarray | None:
    """Reshapes `steps`, broadcasting only the groups of merged or split axes in which it varies."""
    order, new = eqn.params["dimensions"] or range(steps.ndim), eqn.params["new_sizes"]
    steps, old = steps.transpose(order), tuple(get_shape(eqn.invars[0])[axis] for axis in order)
    if 0 in old:
        return None
    ends = np.intersect1d(np.cumprod(old), np.cumprod(new))
    old_groups, new_groups = (np.searchsorted(ends, np.cumprod(shape)) for shape in (old, new))
    varying = old_groups[np.greater(steps.shape, 1)]
    steps = _broadcast_labels(steps, old, np.flatnonzero(np.isin(old_groups, varying)).tolist())
    return steps.reshape(np.where(np.isin(new_groups, varying), new, 1).astype(int))


# Primitives that only rearrange entries, and therefore rearrange their labels identically.
_REARRANGEMENTS: dict[str, Callable[..., np.ndarray | None]] = {
    "slice": _slice_labels,
    "pad": _pad_labels,
    "reshape": _reshape_labels,
    "rev": lambda eqn, steps: np.flip(steps, eqn.params["dimensions"]),
    "concatenate": _concatenate_labels,
}
