"""Proves that a function is continuous in its draw, or finds where it jumps.

A function that is neither proved continuous nor found to jump is unproved, for example if it has a
callback or a custom derivative rule.
"""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax

from mcvae.jaxpr_analysis.continuity_flow import ContinuityFlow
from mcvae.jaxpr_analysis.dataflow import Trace, describe_equation
from mcvae.jaxpr_analysis.dependence import NOISE, create_source, is_float, union_all


class ContinuityReport(NamedTuple):
    """The parts of the draw, by index, in which a function's derivative may be wrong.

    Attributes:
        unproved_parts: Those in which it is not proved continuous, with its true derivative.
        discontinuous_parts: Those in which its jaxpr shows a jump.
        nondifferentiable_parts: Those that change it, but in which it has no derivative at all.
        bounded_parts: Those in which it jumps to an infinite value, as at the edge of a support.
        used_parts: Those on which it may depend.
        threshold_consts: The traced arrays that it closes over, and that move a jump past a
            continuous draw or past its own noise, as t does in `z < t`.
        jump_locations: The operation and source line of a jump, by part index, and under None for
            `threshold_consts`.
    """

    unproved_parts: frozenset[int] = frozenset()
    discontinuous_parts: frozenset[int] = frozenset()
    nondifferentiable_parts: frozenset[int] = frozenset()
    bounded_parts: frozenset[int] = frozenset()
    used_parts: frozenset[int] = frozenset()
    threshold_consts: Sequence[Any] = ()
    jump_locations: Mapping[int | None, str] = {}


def analyze_continuity(trace: Trace | None, has_density: Sequence[bool]) -> ContinuityReport:
    """Returns one report for all results of `trace`. If `trace` is None, every part is unproved.

    `has_density` states, for each array in the draw, whether its distribution may be continuous.
    """
    if trace is None:
        parts = frozenset(range(len(has_density)))
        return ContinuityReport(unproved_parts=parts, used_parts=parts)
    jaxpr, part_count = trace.jaxpr, len(trace.draw_indices)
    part_bits = [2 << index for index in range(part_count)]
    const_bits = [2 << part_count + index for index in range(len(trace.consts))]
    dense_bits = sum(bit for bit, dense in zip(part_bits, has_density, strict=False) if dense)
    flow = ContinuityFlow(sum(part_bits) | NOISE, dense_bits | NOISE)

    keys = [create_source(x, NOISE) for x in jaxpr.invars[: trace.draw_indices.start]]
    draws = [
        create_source(jaxpr.invars[index], bit * is_float(jaxpr.invars[index]))
        for index, bit in zip(trace.draw_indices, part_bits, strict=True)
    ]
    consts = [
        create_source(x, bit * is_float(x))
        if isinstance(value, jax.core.Tracer)
        else flow.read_constant(value)
        for x, value, bit in zip(jaxpr.constvars, trace.consts, const_bits, strict=True)
    ]
    results = list(map(flow.resolve, flow.run(jaxpr, keys + draws, consts)))
    total, nondifferentiable = union_all(results), 0
    for result in results:
        nondifferentiable |= result.sources & ~result.differentiable

    def get_parts(bits: int) -> frozenset[int]:
        return frozenset(index for index, bit in enumerate(part_bits) if bits & bit)

    bits_by_part: dict[int | None, int] = {None: sum(const_bits), **dict(enumerate(part_bits))}
    return ContinuityReport(
        get_parts(total.unproved | total.jumps | nondifferentiable),
        get_parts(total.jumps),
        get_parts(nondifferentiable),
        get_parts(total.boundaries),
        get_parts(total.sources),
        [value for value, bit in zip(trace.consts, const_bits, strict=True) if total.jumps & bit],
        {
            part: describe_equation(equations[-1], *equations[:-1])
            for bits, equations in reversed(flow.jump_records)
            for part, part_bit in bits_by_part.items()
            if bits & part_bit & total.jumps
        },
    )
