"""Proves or verifies that a user's f, and the links of q, meet an estimator's assumptions."""

import functools
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from mcvae import jaxpr_analysis
from mcvae._core.derivative_guards import AssumptionError, forbid_derivative_in, raise_error_if
from mcvae._core.numerics import PyTree, as_threefry_key
from mcvae.distributions import CONTINUOUS, DISCRETE, Distribution, Leaf
from mcvae.estimators.core.coupling_check import detect_coupling
from mcvae.jaxpr_analysis import ContinuityReport, Unchecked

# f(z), or f(key, z) with `has_key`. It returns one number per example, plus aux with `has_aux`.
Function = Callable[..., ArrayLike | tuple[ArrayLike, PyTree]]

# Folded into keys, so that the verification is independent of the estimator's draws.
_DRAW_STREAM, _MASK_STREAM = 2**31 - 1, 2**31 - 2

_UNCHECKED_HINT = "If it is correct, wrap it in mcvae.unchecked"
_COUPLING_MESSAGE = (
    "{subject} couples the examples: the draw of one changed the result of another, through "
    "{location} or a later operation, or else it is not deterministic. {name} would be biased. "
    "Process each example independently, or put all in one latent vector. " + _UNCHECKED_HINT
)
_COLLECTIVE_MESSAGE = (
    "{subject} couples the examples across a named axis, through {location}. {name} would be "
    "biased. Apply the collective to the estimate, outside f. " + _UNCHECKED_HINT
)
_NO_GRADIENT_MESSAGE = (
    "{subject} has no gradient in {z}: it uses {z} only through comparisons, integers, lookups or "
    "stop_gradient. Use {alternative}, which needs no gradient. " + _UNCHECKED_HINT
)
_JUMP_MESSAGE = (
    "{subject} jumps in {z}, through {location}, so its pathwise gradient would be biased. Use "
    "{alternative}, or smooth the discontinuity. " + _UNCHECKED_HINT
)
THRESHOLD_MESSAGE = (
    "{subject} compares a parameter with the draw, through {location}, so its derivative in that "
    "parameter would miss the discontinuity. Move the parameter into q, smooth the comparison, or "
    "apply stop_gradient to the parameter. " + _UNCHECKED_HINT
)


class FunctionRequirements(NamedTuple):
    """The requirements of one estimator on f.

    Attributes:
        name: The estimator's name.
        objective: Its declared objective.
        alternative: An estimator of that objective that needs no gradient in z.
        independent_examples: Whether to reject an f, or a link of q, that couples the examples.
        subject: The function's name in error messages.
    """

    name: str = "the estimator"
    objective: str = "expectation"
    alternative: str = "rloo or nvil"
    independent_examples: bool = False
    subject: str = "f"


class _Analysis:
    """Caches the proofs about `function(*args)`, whose last argument is a draw of `q`.

    `subject` names the function in error messages. If `function` is None, nothing is checked.
    """

    def __init__(
        self, subject: str, q: Distribution, function: Callable[..., Any] | None, *args: Any
    ) -> None:
        self.subject, self._batch_shape, self._is_skipped = subject, q.batch_shape, not function
        self.trace, self.continuity = None, ContinuityReport()
        if function:
            self.trace = jaxpr_analysis.trace_function(function, *args)
            has_density = [part.kind not in DISCRETE for part in q.get_layout()]
            self.continuity = jaxpr_analysis.analyze_continuity(self.trace, has_density)

    @functools.cached_property
    def crossing(self) -> str | None:
        """The operation that prevents the proof of independence, or None."""
        if self._is_skipped:
            return None
        return jaxpr_analysis.find_coupling(self.trace, self._batch_shape)

    @functools.cached_property
    def collective(self) -> str | None:
        return jaxpr_analysis.find_collective(self.trace)

    @functools.cached_property
    def is_causal(self) -> bool:
        return jaxpr_analysis.is_provably_causal(self.trace, self._batch_shape)


class CheckedFunction:
    """Wraps `f`, and analyzes its jaxpr at the first call. A proof adds no compiled code.

    Args:
        f: f(z) or f(key, z). It may be a `CheckedFunction`, if one estimator calls another.
        q: The distribution of z.
        key: The PRNG key of the additional draws that verify independence.
        requirements: The estimator's requirements. By default, those of `f` are retained.
    """

    def __init__(
        self,
        f: Function,
        q: Distribution,
        key: Array,
        requirements: FunctionRequirements | None = None,
    ) -> None:
        self._analyses: dict[Any, _Analysis] = {}
        if isinstance(f, CheckedFunction):
            if requirements is None or f.requirements.independent_examples:
                requirements = f.requirements
            if f.q is q:
                self._analyses = f._analyses
            f = f.function
        self.function: Function = f
        self.q: Distribution = q
        self.requirements: FunctionRequirements = requirements or FunctionRequirements()
        self._key = key

    # An estimator that is jitted with f as a static argument still compiles only once.
    def __hash__(self) -> int:
        return hash(self.function)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, CheckedFunction) and self.function == other.function

    def __call__(self, *args: Any) -> Any:
        """Calls f with every check, for an estimator that does not use `Draws`."""
        *keys, z = args
        arrays, structure = jax.tree.flatten(z)
        if len(arrays) <= len(self.q.get_layout()):
            arrays = [self._guard_part(index, x, args) for index, x in enumerate(arrays)]
        output = self.evaluate(*keys, jax.tree.unflatten(structure, arrays))
        value = self.verify(self._key, 1, _get_value(output), *args)
        return _replace_value(output, value)

    def evaluate(self, *args: Any) -> Any:
        """Calls f. Differentiating the result raises an error if the derivative would be wrong."""
        analysis = self._analyze(*args)
        if self.requirements.independent_examples:
            for x in (analysis, self._analyze_links()):
                if x.collective:
                    raise AssumptionError(self._format(_COLLECTIVE_MESSAGE, x, x.collective))
        output = self.function(*args)
        value = self._guard_thresholds(analysis, _get_value(output))
        for index, z in enumerate(jax.tree.leaves(args[-1])):
            if index in analysis.continuity.nondifferentiable_parts:
                message = self._format_part(_NO_GRADIENT_MESSAGE, analysis, index)
                value = forbid_derivative_in([z], value, message)
        return _replace_value(output, value)

    def needs_verification(self, *args: Any) -> bool:
        """Returns whether independent examples are required of f(*args) but not proved."""
        return self.requirements.independent_examples and not self.is_provably_independent(*args)

    def verify(self, key: Array, draw_count: int, value: Any, *args: Any) -> Any:
        """Returns `value`, which is f(*args), and raises an error if the examples are coupled.

        It calls f once more, unless independence is proved. `draw_count` is the number of draws
        at which the caller verifies.
        """
        if not self.needs_verification(*args):
            return value
        *keys, z = args
        q = self.q
        draw_key = jax.random.fold_in(as_threefry_key(self._key), _DRAW_STREAM)
        mask_key = jax.random.fold_in(as_threefry_key(key), _MASK_STREAM)

        def check_coupling(analysis: _Analysis, function: Callable[..., Any], values: Any) -> Array:
            is_coupled = detect_coupling(
                (draw_key, mask_key), function, analysis.trace, q, z, values, draw_count
            )
            message = self._format(_COUPLING_MESSAGE, analysis, analysis.crossing)
            return raise_error_if(is_coupled, message)

        f_analysis, link_analysis = self._analyze(*args), self._analyze_links()
        if f_analysis.crossing:
            value *= check_coupling(f_analysis, lambda z: self._compute_value(*keys, z), value)
        if link_analysis.crossing and len(jax.tree.leaves(z)) == len(q.get_layout()):
            value *= check_coupling(link_analysis, q.log_prob, q.log_prob(z))
        return value

    def guard_draw(self, index: int, z: Array, *args: Any) -> Array:
        """Returns `z`, part `index` of a draw. Its derivative raises if f or a link jumps in it.

        `args` holds the arguments of f, or their shapes.
        """
        analysis = self._analyze_links()
        if index in analysis.continuity.nondifferentiable_parts:
            message = self._format_part(_NO_GRADIENT_MESSAGE, analysis, index)
            z = forbid_derivative_in([z], z, message)
        return self._guard_part(index, z, args)

    def guard_relaxed_draw(self, *args: Any) -> Any:
        """Returns the draw `args[-1]`, with its relaxed discrete parts guarded against jumps."""
        arrays, structure = jax.tree.flatten(args[-1])
        arrays = [self._guard_part(i, z, args, is_relaxed=True) for i, z in enumerate(arrays)]
        return jax.tree.unflatten(structure, arrays)

    def get_continuity_reports(self, *args: Any) -> tuple[ContinuityReport, ContinuityReport]:
        """Returns the continuity reports of f(*args) and of q's links."""
        return self._analyze(*args).continuity, self._analyze_links().continuity

    def is_provably_independent(self, *args: Any) -> bool:
        """Returns whether f(*args) and q's links need no verification, as for an unchecked f."""
        return not (self._analyze(*args).crossing or self._analyze_links().crossing)

    def is_provably_causal(self, *args: Any) -> bool:
        """Returns whether each step's term of f(*args) provably ignores later steps' draws."""
        return self._analyze(*args).is_causal

    def _guard_part(self, index: int, z: Array, args: Any, is_relaxed: bool = False) -> Array:
        analyses = self._analyze(*args), self._analyze_links()
        for analysis in analyses:
            report = analysis.continuity
            if index in report.discontinuous_parts and (
                is_relaxed or self.q.get_layout()[index].kind in CONTINUOUS
            ):
                has_gradient = index not in report.nondifferentiable_parts
                template = _JUMP_MESSAGE if has_gradient else _NO_GRADIENT_MESSAGE
                z = forbid_derivative_in([z], z, self._format_part(template, analysis, index))
        return self._guard_thresholds(analyses[-1], z)

    def _guard_thresholds(self, analysis: _Analysis, value: Any) -> Any:
        report = analysis.continuity
        if not report.threshold_consts:
            return value
        message = self._format(THRESHOLD_MESSAGE, analysis, report.jump_locations[None])
        return forbid_derivative_in(report.threshold_consts, value, message)

    def _format(self, template: str, analysis: _Analysis, location: Any, **fields: str) -> str:
        fields |= self.requirements._asdict() | {"subject": analysis.subject}
        return template.format(location=location, **fields)

    def _format_part(self, template: str, analysis: _Analysis, index: int) -> str:
        path = jax.tree.leaves_with_path(self.q.get_draw_spec())[index][0]
        location = analysis.continuity.jump_locations.get(index)
        return self._format(template, analysis, location, z=f"z{jax.tree_util.keystr(path)}")

    def _compute_value(self, *args: Any) -> Any:
        return _get_value(self.function(*args))

    def _analyze(self, *args: Any) -> _Analysis:
        shapes = tuple(map(np.shape, jax.tree.leaves(args[-1])))
        if shapes not in self._analyses:
            is_skipped = isinstance(self.function, Unchecked) or len(shapes) > len(
                self.q.get_layout()
            )
            function = None if is_skipped else self._compute_value
            self._analyses[shapes] = _Analysis(self.requirements.subject, self.q, function, *args)
        return self._analyses[shapes]

    def _analyze_links(self) -> _Analysis:
        q, subject = self.q, "a link of q"
        if isinstance(self.function, Unchecked) or not q.has_links:
            return _Analysis(subject, q, None)
        if q not in _LINK_ANALYSES:
            function = functools.partial(_get_parameters, q)
            _LINK_ANALYSES[q] = _Analysis(subject, q, function, q.get_draw_spec())
        return _LINK_ANALYSES[q]


_LINK_ANALYSES: weakref.WeakKeyDictionary[Distribution, _Analysis] = weakref.WeakKeyDictionary()


def _get_parameters(q: Distribution, z: Any) -> list[Array]:
    """Returns the parameters of each part of q, given the draw `z`."""
    parameters: list[Array] = []
    draws = iter(jax.tree.leaves(z))

    def visit(leaf: Leaf) -> Array:
        draw = next(draws)
        parameters.extend(x for x in leaf.get_parameters(draw) if isinstance(x, jax.core.Tracer))
        return draw

    q.map_leaves(visit)
    return parameters


def _get_value(output: Any) -> Any:
    return output[0] if isinstance(output, tuple) else output


def _replace_value(output: Any, value: Any) -> Any:
    return (value, *output[1:]) if isinstance(output, tuple) else value
