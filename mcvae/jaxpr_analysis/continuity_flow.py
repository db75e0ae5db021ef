"""Transfer rules for the `Dependence` of an array on the draw and on the constants."""

import math
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import jax.numpy as jnp
from jax.extend.core import JaxprEqn, jaxprs_in_params

from mcvae._core.numerics import Shape
from mcvae.jaxpr_analysis import provenance, rules
from mcvae.jaxpr_analysis.axis_maps import get_shape, map_elementwise
from mcvae.jaxpr_analysis.dataflow import Dataflow
from mcvae.jaxpr_analysis.dependence import (
    NOISE,
    Dependence,
    Fact,
    create_source,
    has_dtype,
    is_float,
    union_all,
)
from mcvae.jaxpr_analysis.rules import Continuity
from mcvae.jaxpr_analysis.thresholds import Expression, find_threshold_failures

_MAX_PENDING_DEPTH = 24
_MIN_OVERFLOW_GUARD = 1e30  # A comparison with a constant this large only tests for overflow.

_Facts = list[Any]  # `Dataflow` allows None among facts, but this flow has one for every array.


class ContinuityFlow(Dataflow[Fact]):
    """Propagates `Fact`s. A comparison stays pending while elementwise operations may cancel it.

    Args:
        draw_bits: The sources that are random.
        dense_bits: Those of them that have a density.

    Attributes:
        jump_records: The sources of each jump, with its callers and then its equation.
    """

    visits_all = True

    def __init__(self, draw_bits: int, dense_bits: int) -> None:
        super().__init__()
        self._draw_bits, self._dense_bits = draw_bits, dense_bits
        self.jump_records: list[tuple[int, tuple[JaxprEqn, ...]]] = []
        # Equal computations share one expression, so that two copies of z[0] cancel.
        self._expressions: dict[Hashable, Expression] = {}
        self._threshold_jumps: dict[Expression, Dependence] = {}
        self._stacked_conditions: dict[tuple[Expression, Shape], _Facts] = {}

    def resolve(self, fact: Fact | None) -> Dependence:
        """Returns the dependence of `fact`, with the jumps of its pending comparisons."""
        if fact is None or not fact.expression.pending_depth:
            return fact.dependence if fact else Dependence()
        if fact.expression not in self._threshold_jumps:
            self._threshold_jumps[fact.expression] = union_all(
                Dependence(unproved=bits) if is_indeterminate else self._record_jump(bits, *eqns)
                for (bits, eqns), is_indeterminate in find_threshold_failures(fact.expression)
            )
        return union_all([fact.dependence, self._threshold_jumps[fact.expression]])

    def read_constant(self, value: Any) -> Fact:
        dtype, shape = jnp.result_type(value), jnp.shape(value)
        is_real = any(jnp.issubdtype(dtype, x) for x in (jnp.floating, jnp.integer, jnp.bool_))
        expression = Expression(shape, value=value if is_real else None)
        if is_real and not shape:
            expression = self._expressions.setdefault((dtype, float(value)), expression)
        return Fact(Dependence(), expression)

    def create_default(self, variable: Any) -> Fact:
        return create_source(variable, 0)

    def merge(self, eqn: JaxprEqn, left: Fact, right: Fact) -> Fact:
        return Fact(self._resolve_all([left, right]), Expression(left.expression.shape))

    def shift_scan_axis(self, eqn: JaxprEqn, fact: Fact, rank_change: int) -> Fact:
        shape = fact.expression.shape
        shape = shape[1:] if rank_change < 0 else (eqn.params["length"], *shape)
        return Fact(self.resolve(fact), Expression(shape))

    def select(self, eqn: JaxprEqn, index: Any, cases: Sequence[Any]) -> Fact:
        return self._apply_select(cases[0].expression.shape, [index, *cases])

    def apply_effect(self, eqn: JaxprEqn, inputs: _Facts) -> Fact:
        *operands, hidden = inputs
        total = union_all([self._apply_opaque(eqn, operands), self.resolve(hidden)])
        return Fact(total, Expression(()))

    def apply_equation(self, eqn: JaxprEqn, inputs: _Facts) -> _Facts:
        name = eqn.primitive.name
        if provenance.is_unchecked(eqn):
            return self._create_outputs(eqn, self._resolve_all(inputs))
        if name in rules.CALLS and provenance.is_continuous_call(eqn):
            total = self._convert_boundaries(eqn, self._resolve_all(inputs))
            return self._create_outputs(eqn, total, inputs)
        outputs: _Facts = super().apply_equation(eqn, inputs)
        if eqn.effects:  # The outputs may share the hidden variable's expression.
            pairs = zip(outputs, eqn.outvars, strict=True)
            outputs = [Fact(self.resolve(fact), Expression(get_shape(x))) for fact, x in pairs]
        if name not in rules.CUSTOM_DERIVATIVES or provenance.has_exact_derivative(eqn):
            return outputs
        bits = union_all(fact.dependence for fact in inputs).differentiable
        custom = Dependence(sources=bits, differentiable=bits, unproved=bits)
        return [Fact(union_all([x.dependence, custom]), x.expression) for x in outputs]

    def apply_primitive(self, eqn: JaxprEqn, inputs: _Facts) -> _Facts:
        name, rule = eqn.primitive.name, rules.RULES.get(eqn.primitive.name)
        if rule is None or (name == "scatter" and eqn.params["update_jaxpr"]):
            return self._create_outputs(eqn, self._apply_opaque(eqn, inputs))
        if name == "select_n":
            return [self._apply_select(get_shape(eqn.outvars[0]), inputs)]
        if rule.continuity is Continuity.THRESHOLD:
            return [self._apply_comparison(eqn, name, inputs)]
        if name == "div" and (operand := _get_sign_operand(inputs)):
            return [self._apply_comparison(eqn, "sign", [operand])]
        if name == "argmax":  # `jnp.select` finds its case as the argmax of stacked conditions.
            key = inputs[0].expression, tuple(eqn.params["axes"])
            if conditions := self._stacked_conditions.get(key):
                return [
                    self._extend_expression("first_true", get_shape(eqn.outvars[0]), conditions)
                ]
        continuity = rule.continuity
        if name in rules.BRANCH_CUTS and has_dtype(eqn.outvars[0], jnp.complexfloating):
            continuity = Continuity.UNPROVED
        is_elementwise = rule.map_axis is map_elementwise or name == "broadcast_in_dim"
        is_continuous = continuity in (Continuity.LINEAR, Continuity.CONTINUOUS)
        if is_elementwise and is_continuous and not _is_truncation(eqn, eqn.outvars[0]):
            return [self._apply_elementwise(eqn, continuity, inputs)]
        outputs = self._apply_array_primitive(eqn, continuity, inputs)
        if name == "stack" and has_dtype(eqn.outvars[0], jnp.bool_):
            self._stacked_conditions[outputs[0].expression, (eqn.params["axis"],)] = inputs
        return outputs

    def _apply_elementwise(self, eqn: JaxprEqn, continuity: Continuity, inputs: _Facts) -> Fact:
        name, shape = eqn.primitive.name, get_shape(eqn.outvars[0])
        fact = self._extend_expression(_get_operation(eqn), shape, inputs, eqn.params)
        total = fact.dependence
        if name == "stop_gradient":  # On a constant, it declares that no derivative is needed.
            total = Dependence(*(bits & self._draw_bits for bits in total))
            total = total._replace(differentiable=0, unproved=total.unproved | total.differentiable)
        elif continuity is Continuity.CONTINUOUS and (
            name != "div" or inputs[1].dependence.boundaries
        ):
            total = self._convert_boundaries(eqn, total)
        return Fact(total, fact.expression)

    def _apply_array_primitive(
        self, eqn: JaxprEqn, continuity: Continuity, inputs: _Facts
    ) -> _Facts:
        """Applies a primitive that ends an elementwise expression."""
        name, total = eqn.primitive.name, self._resolve_all(inputs)
        if continuity is not Continuity.LINEAR:
            total = self._convert_boundaries(eqn, total)
        if continuity is Continuity.UNPROVED:
            total = total._replace(unproved=total.unproved | total.varying)
        outputs = self._create_outputs(eqn, total, inputs)
        for index, output in enumerate(eqn.outvars):
            if name == "sort" and index:  # The keys permute the other operands.
                keys = self._resolve_all(inputs[: eqn.params["num_keys"]])
                dependence = union_all([self._apply_step(eqn, keys), self.resolve(inputs[index])])
            elif name == "rem":
                dependence = union_all([total, self._apply_step(eqn, total)])
            elif name == "is_finite":
                dependence = total.make_piecewise_constant()
            elif continuity is Continuity.STEP or _is_truncation(eqn, output):
                dependence = self._apply_step(eqn, total)
            else:
                continue
            outputs[index] = Fact(dependence, outputs[index].expression)
        return outputs

    def _apply_comparison(self, eqn: JaxprEqn, name: str, inputs: _Facts) -> Fact:
        shape = get_shape(eqn.outvars[0])
        fact = self._extend_expression(name, shape, inputs)
        total, operands = self._convert_boundaries(eqn, fact.dependence), fact.expression.operands
        result = total.make_piecewise_constant()
        if not (bits := self._get_jump_bits(total)):
            return Fact(result, fact.expression)
        if len(operands) == 2 and operands[0] is operands[1]:  # A test for NaN.
            nan_test = Dependence(unproved=bits, jumps=self._resolve_all(inputs).jumps)
            return Fact(union_all([result, nan_test]), Expression(shape))
        if any(abs(x.get_constant() or 0) >= _MIN_OVERFLOW_GUARD for x in operands):
            return Fact(Dependence(jumps=total.jumps), Expression(shape))
        fact.expression.threshold = fact.expression.threshold or (bits, (*self.callers, eqn))
        fact.expression.pending_depth = max(fact.expression.pending_depth, 1)
        return Fact(result, fact.expression)

    def _apply_select(self, shape: Shape, inputs: _Facts) -> Fact:
        index, *cases = inputs
        constants = [case.expression.get_constant() or 0 for case in cases]
        finite_cases = [case for case, x in zip(cases, constants, strict=True) if math.isfinite(x)]
        if len(finite_cases) != 1:
            fact = self._extend_expression("select_n", shape, inputs)
            if not any(find_threshold_failures(fact.expression)):
                fact.expression.pending_depth = 0
            return fact
        # `index` only marks the edge of a domain, outside which the result is infinite or NaN.
        (case,), predicate = finite_cases, self.resolve(index)
        bits = (predicate.jumps | predicate.unproved) * any(map(math.isinf, constants))
        total = union_all([case.dependence, Dependence(boundaries=bits)])
        return Fact(total, case.expression)

    def _apply_opaque(self, eqn: JaxprEqn, inputs: _Facts) -> Dependence:
        """Returns the dependence of every output of a primitive that has no rule."""
        name, total = eqn.primitive.name, self._resolve_all(inputs)
        for body in jaxprs_in_params(eqn.params):
            if len(body.invars) == len(inputs):  # As for shard_map: a jump in it still shows.
                pairs = zip(inputs, body.invars, strict=True)
                sources = [Fact(self.resolve(fact), Expression(get_shape(x))) for fact, x in pairs]
                total = union_all([total, self._resolve_all(self.run_inside(eqn, body, sources))])
        if name in rules.CALLBACKS:
            total = total._replace(differentiable=0)
        elif eqn.outvars and all(_is_truncation(eqn, output) for output in eqn.outvars):
            total = self._apply_step(eqn, total)
        return total._replace(unproved=total.unproved | total.varying | total.boundaries)

    def _apply_step(self, eqn: JaxprEqn, dependence: Dependence) -> Dependence:
        jump = self._record_jump(self._get_jump_bits(dependence), *self.callers, eqn)
        return union_all([dependence.make_piecewise_constant(), jump])

    def _convert_boundaries(self, eqn: JaxprEqn, dependence: Dependence) -> Dependence:
        if not dependence.boundaries:
            return dependence
        jump = self._record_jump(dependence.boundaries, *self.callers, eqn)
        return union_all([dependence._replace(boundaries=0), jump])

    def _get_jump_bits(self, dependence: Dependence) -> int:
        """Returns the sources of a jump. Constants count only with a source that has a density."""
        varying = dependence.varying
        return (varying if varying & self._dense_bits else varying & self._draw_bits) & ~NOISE

    def _record_jump(self, bits: int, *equations: JaxprEqn) -> Dependence:
        if not bits or provenance.is_library_numerics(equations):
            return Dependence(unproved=bits)
        self.jump_records.append((bits, equations))
        return Dependence(jumps=bits)

    def _resolve_all(self, facts: _Facts) -> Dependence:
        return union_all(map(self.resolve, facts))

    def _extend_expression(
        self, name: str, shape: Shape, inputs: _Facts, params: Mapping[str, Any] | None = None
    ) -> Fact:
        inputs, params = list(map(self._limit_depth, inputs)), params or {}
        operands = tuple(fact.expression for fact in inputs)
        key = (name, shape, operands, *params.items())
        if key not in self._expressions:
            depth = 1 + max(operand.depth for operand in operands)
            pending_depth = max(x.pending_depth and x.pending_depth + 1 for x in operands)
            self._expressions[key] = Expression(
                shape, name, operands, params, depth=depth, pending_depth=pending_depth
            )
        total = union_all(fact.dependence for fact in inputs)
        return Fact(total, self._expressions[key])

    def _limit_depth(self, fact: Fact) -> Fact:
        """Resolves the comparisons in `fact` at `_MAX_PENDING_DEPTH`, to bound the running time."""
        expression = fact.expression
        if expression.pending_depth < _MAX_PENDING_DEPTH:
            return fact
        unknown = self._expressions.setdefault(expression, Expression(expression.shape))
        return Fact(self.resolve(fact), unknown)

    def _create_outputs(
        self, eqn: JaxprEqn, dependence: Dependence, inputs: _Facts | None = None
    ) -> _Facts:
        """Returns opaque facts for the outputs of `eqn`, memoized on `inputs` if given."""
        expressions = [Expression(get_shape(x)) for x in eqn.outvars]
        if inputs is not None:
            key = (eqn.primitive, *(fact.expression for fact in inputs), *eqn.params.items())
            expressions = [
                self._expressions.setdefault((key, i), x) for i, x in enumerate(expressions)
            ]
        return [Fact(dependence, expression) for expression in expressions]


def _is_truncation(eqn: JaxprEqn, output: Any) -> bool:
    """Returns whether `output` is an integer or a boolean that `eqn` computes from floats."""
    return not is_float(output) and any(map(is_float, eqn.invars))


def _get_operation(eqn: JaxprEqn) -> str:
    """Returns the name that `thresholds` has for the elementwise `eqn`."""
    name, output = eqn.primitive.name, eqn.outvars[0]
    is_boolean = has_dtype(output, jnp.bool_)
    if name in rules.IDENTITIES and (not is_boolean or has_dtype(eqn.invars[0], jnp.bool_)):
        return "identity"
    if is_boolean and name != "broadcast_in_dim":
        return f"logical_{name}"
    return "integer_div" if name == "div" and not is_float(output) else name


def _get_sign_operand(inputs: _Facts) -> Fact | None:
    """Returns x if the operands of a division are x and |x|, whose quotient is the sign of x."""
    for x, magnitude in (inputs, inputs[::-1]):
        if magnitude.expression.name == "abs" and magnitude.expression.operands[0] is x.expression:
            return x
    return None
