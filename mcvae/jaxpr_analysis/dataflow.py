"""Traces a function, and propagates facts about its inputs through calls, branches and loops."""

import abc
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
from jax.extend import source_info_util
from jax.extend.core import Jaxpr, JaxprEqn, Literal, jaxprs_in_params

from mcvae.jaxpr_analysis.axis_maps import ARRAY_TYPES
from mcvae.jaxpr_analysis.rules import CALLS

type Facts[Fact] = list[Fact | None]

# JAX does not export this effect's class, so an instance is traced. That initializes no backend.
(_AXIS_EFFECT,) = jax.make_jaxpr(lambda: jax.lax.axis_index("i"), axis_env=[("i", 2)])().effects


class Trace(NamedTuple):
    """A function's jaxpr.

    Attributes:
        jaxpr: The equations.
        consts: The arrays that the function closes over. Under jit or grad some are tracers.
        draw_indices: The indices, in `jaxpr.invars`, of the arrays in the last argument.
    """

    jaxpr: Jaxpr
    consts: Sequence[Any]
    draw_indices: range


def trace_function(function: Callable[..., Any], *args: Any) -> Trace | None:
    """Traces `function(*args)`, whose last argument is a draw.

    Returns None if tracing raises. The real call then raises any error in `function` itself.
    """

    def call_with_concrete_values(*args: Any) -> Any:
        with jax.ensure_compile_time_eval():
            return function(*args)

    # Outside jit, a function may branch in Python on the arrays that it closes over.
    for candidate in (lambda *args: function(*args), call_with_concrete_values):
        try:
            closed = jax.make_jaxpr(candidate)(*args)
        except Exception:
            continue
        input_count = len(closed.jaxpr.invars)
        draw_indices = range(input_count - len(jax.tree.leaves(args[-1])), input_count)
        return Trace(closed.jaxpr, closed.consts, draw_indices)
    return None


def describe_equation(eqn: JaxprEqn, *callers: JaxprEqn) -> str:
    """Returns the name of `eqn`'s primitive and its source line, or that of the nearest caller."""
    name = eqn.primitive.name.replace("mcvae_product", "dot_general")
    lines = (source_info_util.summarize(call.source_info) for call in (eqn, *reversed(callers)))
    line = next(filter(None, lines), None)
    return f"{name} at {line}" if line else name


def get_body(eqn: JaxprEqn) -> Jaxpr:
    """Returns the jaxpr that a call equation applies."""
    return next(iter(jaxprs_in_params(eqn.params)))


def iterate_equations(jaxpr: Jaxpr) -> Iterator[JaxprEqn]:
    """Yields the equations of `jaxpr`, and of all jaxprs inside it."""
    for eqn in jaxpr.eqns:
        yield eqn
        for body in jaxprs_in_params(eqn.params):
            yield from iterate_equations(body)


def is_named_axis_effect(effect: Any) -> bool:
    """Returns whether `effect` only marks the use of a named axis, as that of `psum` does."""
    return isinstance(effect, type(_AXIS_EFFECT))


def uses_hidden_state(eqn: JaxprEqn) -> bool:
    """Returns whether an effect of `eqn` may read or write state other than its operands."""
    return not all(map(is_named_axis_effect, eqn.effects))


class Dataflow[Fact](abc.ABC):
    """Assigns each array a fact, or None if it depends on no tracked input.

    All effects share one hidden variable, which each effectful equation reads and writes. So a
    value that passes through a reference or an `io_callback` is never lost.

    Attributes:
        callers: The call and control-flow equations that enclose the current equation.
        visits_all: Whether to visit the equations whose operands have no fact, too.
    """

    visits_all = False

    def __init__(self) -> None:
        self.callers: tuple[JaxprEqn, ...] = ()
        self._effect_fact: Fact | None = None

    @abc.abstractmethod
    def apply_primitive(self, eqn: JaxprEqn, inputs: Facts[Fact]) -> Facts[Fact]:
        """Returns the facts of `eqn`'s outputs. Some element of `inputs` is not None."""

    @abc.abstractmethod
    def merge(self, eqn: JaxprEqn, left: Fact, right: Fact) -> Fact:
        """Returns the fact of an array that is computed from two others."""

    def read_constant(self, value: Any) -> Fact | None:
        """Returns the fact of a literal."""
        return None

    def create_default(self, variable: Any) -> Fact | None:
        """Returns the fact of a variable that has no assigned fact, such as an inner constant."""
        return None

    def apply_condition(self, fact: Fact) -> Fact:
        """Returns the fact that the predicate of a branch or a loop gives to its results."""
        return fact

    def shift_scan_axis(self, eqn: JaxprEqn, fact: Fact, rank_change: int) -> Fact:
        """Returns `fact` after a scan removes (`rank_change=-1`) or adds (1) a leading axis."""
        return fact

    def run(
        self, jaxpr: Jaxpr, inputs: Sequence[Fact | None], consts: Sequence[Fact | None] = ()
    ) -> Facts[Fact]:
        """Returns the facts of `jaxpr`'s outputs, given those of its inputs and constants."""
        facts = dict(zip(jaxpr.invars, inputs, strict=True))
        facts.update(zip(jaxpr.constvars, consts, strict=False))

        def read(atom: Any) -> Fact | None:
            if type(atom) is Literal:
                return self.read_constant(atom.val)
            if atom not in facts:
                facts[atom] = self.create_default(atom)
            return facts[atom]

        for eqn in jaxpr.eqns:
            operands = list(map(read, eqn.invars))
            if self.visits_all or any(operands) or (self._effect_fact and uses_hidden_state(eqn)):
                facts.update(zip(eqn.outvars, self.apply_equation(eqn, operands), strict=True))
        return list(map(read, jaxpr.outvars))

    def merge_all(self, eqn: JaxprEqn, facts: Sequence[Fact | None]) -> Fact | None:
        """Merges the elements of `facts` that are not None."""
        present = [fact for fact in facts if fact]
        return functools.reduce(functools.partial(self.merge, eqn), present) if present else None

    def apply_equation(self, eqn: JaxprEqn, inputs: Facts[Fact]) -> Facts[Fact]:
        """Returns the facts of the outputs of a call, a branch, a loop or a primitive."""
        name = eqn.primitive.name
        if name in CALLS:
            return self.run_inside(eqn, get_body(eqn), inputs)
        if name == "cond":
            branches = [self.run_inside(eqn, x.jaxpr, inputs[1:]) for x in eqn.params["branches"]]
            return [self.select(eqn, inputs[0], cases) for cases in zip(*branches, strict=True)]
        if name == "while":
            return self._apply_while(eqn, inputs)
        if name == "scan":
            return self.apply_scan(eqn, inputs)
        if not uses_hidden_state(eqn):
            return self.apply_primitive(eqn, inputs)
        self._effect_fact = self.apply_effect(eqn, [*inputs, self._effect_fact])
        return [self._effect_fact] * len(eqn.outvars)

    def apply_effect(self, eqn: JaxprEqn, inputs: Facts[Fact]) -> Fact | None:
        """Returns the fact of the hidden variable, and of the outputs, of an effectful `eqn`."""
        return self.merge_all(eqn, inputs)

    def run_inside(self, eqn: JaxprEqn, body: Jaxpr, inputs: Sequence[Fact | None]) -> Facts[Fact]:
        """Runs `body`, a jaxpr among the parameters of `eqn`."""
        callers, self.callers = self.callers, (*self.callers, eqn)
        outputs = self.run(body, inputs)
        self.callers = callers
        return outputs

    def select(
        self, eqn: JaxprEqn, index: Fact | None, cases: Sequence[Fact | None]
    ) -> Fact | None:
        """Returns the fact of one output of a `cond`, given its fact in each branch."""
        return self.merge_all(eqn, [*cases, index and self.apply_condition(index)])

    def apply_scan(self, eqn: JaxprEqn, inputs: Facts[Fact]) -> Facts[Fact]:
        """Returns the facts of a scan's outputs, from the fixed point of its body."""
        unscanned_count, carry_count = count_scan_inputs(eqn)
        consts = inputs[: unscanned_count - carry_count]
        rows = [fact and self.shift_scan_axis(eqn, fact, -1) for fact in inputs[unscanned_count:]]

        def step(carry: Facts[Fact]) -> Facts[Fact]:
            return self.run_inside(eqn, eqn.params["jaxpr"].jaxpr, consts + carry + rows)

        carry, outputs = self._find_fixed_point(eqn, step, inputs[len(consts) : unscanned_count])
        return carry + [
            fact and self.shift_scan_axis(eqn, fact, 1) for fact in outputs[carry_count:]
        ]

    def _apply_while(self, eqn: JaxprEqn, inputs: Facts[Fact]) -> Facts[Fact]:
        cond_end = eqn.params["cond_nconsts"]
        body_end = cond_end + eqn.params["body_nconsts"]
        cond, body = eqn.params["cond_jaxpr"].jaxpr, eqn.params["body_jaxpr"].jaxpr

        def step(carry: Facts[Fact]) -> Facts[Fact]:
            (predicate,) = self.run_inside(eqn, cond, inputs[:cond_end] + carry)
            predicate = predicate and self.apply_condition(predicate)
            outputs = self.run_inside(eqn, body, inputs[cond_end:body_end] + carry)
            return [self.merge_all(eqn, [output, predicate]) for output in outputs]

        return self._find_fixed_point(eqn, step, inputs[body_end:])[0]

    def _find_fixed_point(
        self, eqn: JaxprEqn, step: Callable[[Any], Facts[Fact]], carry: Facts[Fact]
    ) -> tuple[Facts[Fact], Facts[Fact]]:
        """Repeats `step` until no fact changes. Returns the carry, and the last step's outputs."""
        # A merge discards whatever holds for the first iteration only.
        carry = [self.merge_all(eqn, [fact, fact]) for fact in carry]
        while True:
            effect_fact, outputs = self._effect_fact, step(carry)
            merged = [self.merge_all(eqn, pair) for pair in zip(carry, outputs, strict=False)]
            if merged == carry and effect_fact == self._effect_fact:
                return carry, outputs
            carry = merged


def count_scan_inputs(eqn: JaxprEqn) -> tuple[int, int]:
    """Returns the numbers of unscanned inputs (constants and carry) and of carry inputs."""
    body = eqn.params["jaxpr"].jaxpr

    # JAX versions name these parameters differently, but only scanned values change rank.
    def count_unchanged(outer: Sequence[Any], inner: Sequence[Any]) -> int:
        return sum(
            x.aval.shape == y.aval.shape if isinstance(x.aval, ARRAY_TYPES) else x.aval == y.aval
            for x, y in zip(outer, inner, strict=True)
        )

    return count_unchanged(eqn.invars, body.invars), count_unchanged(eqn.outvars, body.outvars)
