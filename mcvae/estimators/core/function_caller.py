"""Calls f and its additional terms for `Draws`, and runs the checks of each."""

import functools
from collections.abc import Iterator
from typing import Any

import jax
from jax import Array
from jax.lax import stop_gradient

from mcvae._core.errors import UsageError
from mcvae._core.numerics import PyTree, as_float, as_real_array, zero_non_finite
from mcvae.distributions import Distribution, Scan
from mcvae.estimators.core.function_checks import CheckedFunction, Function
from mcvae.jaxpr_analysis import ContinuityReport


class FunctionCaller:
    """Handles the calling conventions of f: its key, its aux, and its per-layer or per-step terms.

    Args:
        key: The placeholder for f's key in the analyses.
        f: Maps one draw to one number per example.
        q: The distribution of the draws.
        draw_count: The number of draws.
        has_aux: Whether `f` returns (value, aux).
        has_key: Whether `f` is called as f(key, z).
    """

    def __init__(
        self,
        key: Array,
        f: Function,
        q: Distribution,
        draw_count: int,
        has_aux: bool,
        has_key: bool,
    ) -> None:
        self._key, self._q, self._draw_count = key, q, draw_count
        self._has_aux, self.has_key = has_aux, has_key
        self.f = CheckedFunction(f, q, key)
        # Pairs each term with the number of Chain layers that it takes, or None for all.
        self._terms: list[tuple[CheckedFunction, int | None]] = [(self.f, None)]
        self._is_verified = False

    def require_independence(self, **changes: Any) -> None:
        """Makes later calls reject coupled examples, and applies `changes` to the requirements."""
        for f, _ in self._terms:
            f.requirements = f.requirements._replace(independent_examples=True, **changes)

    def add_term(self, term: Function, layer_count: int) -> None:
        """Includes `term`, a function of a Chain's first layers, in the analyses."""
        self._terms.append((self._wrap_term(term), layer_count))

    def call(
        self, key: Array, z: PyTree, term: Function | None = None, verify: bool = False
    ) -> tuple[Array, PyTree]:
        """Returns (value, aux) of f or of `term`. If `verify`, also verifies independence."""
        value, aux = self.call_by_step(key, z, term, verify)
        return value if value.shape == self._q.batch_shape else value.sum(-1), aux

    def call_by_step(
        self, key: Array, z: PyTree, term: Function | None = None, verify: bool = False
    ) -> tuple[Array, PyTree]:
        """Returns what `call` does, but does not sum the per-step terms of a Scan."""
        function, q = self.f if term is None else self._wrap_term(term), self._q
        arguments = self._get_arguments(key, z)
        value, aux = function.evaluate(*arguments), None
        has_aux = self._has_aux and term is None
        if isinstance(value, tuple) != has_aux or (has_aux and len(value) != 2):
            raise UsageError(
                f"f must return a pair (value, aux) if and only if has_aux=True; got {has_aux=}"
            )
        if has_aux:
            value, aux = value
        value = as_real_array(value)
        step_shape = (*q.batch_shape, q.length) if isinstance(q, Scan) else None
        if value.shape not in (q.batch_shape, step_shape):
            step_hint = f"or one for each step, shape {step_shape}, " if step_shape else ""
            raise UsageError(
                f"f must return one number per example, shape {q.batch_shape}, {step_hint}"
                f"but returned shape {value.shape}"
            )
        if verify:
            value = function.verify(key, self._draw_count, value, *arguments)
            self._is_verified |= term is None
        return value, jax.tree.map(as_float, stop_gradient(aux))

    def ensure_verified(self, value: Array) -> Array:
        """Returns `value`, after verifying f at a new draw if it is neither proved nor verified."""
        arguments = self._get_arguments(self._key, self._draw_spec)
        if self._is_verified or not self.f.needs_verification(*arguments):
            return value
        z = stop_gradient(self._q.sample(self._key))
        f_value = stop_gradient(self.call(self._key, z, verify=True)[0])
        return value * (1 + 0 * zero_non_finite(f_value).max())  # The check must not be dead code.

    def get_continuity_reports(self) -> Iterator[ContinuityReport]:
        """Yields the continuity reports of f, of its terms and of q's links."""
        for f, arguments in self._get_terms():
            yield from f.get_continuity_reports(*arguments)

    def guard_draw(self, index: int, z: Array) -> Array:
        """Applies `CheckedFunction.guard_draw` of every term to `z`, part `index` of a draw."""
        for f, arguments in self._get_terms():
            z = f.guard_draw(index, z, *arguments)
        return z

    def guard_relaxed_draw(self, z: PyTree) -> PyTree:
        """Applies `CheckedFunction.guard_relaxed_draw` to the draw `z`."""
        return self.f.guard_relaxed_draw(*self._get_arguments(self._key, z))

    def is_provably_causal(self, z: PyTree) -> bool:
        """Returns whether each step's term of f provably ignores the draws of later steps."""
        return self.f.is_provably_causal(*self._get_arguments(self._key, z))

    @functools.cached_property
    def _draw_spec(self) -> PyTree:
        return self._q.get_draw_spec()

    def _get_terms(self) -> Iterator[tuple[CheckedFunction, tuple[Any, ...]]]:
        """Yields each term of f, with abstract arguments of the shapes that it takes."""
        z = self._draw_spec
        for f, layer_count in self._terms:
            yield f, self._get_arguments(self._key, z[:layer_count] if layer_count else z)

    def _get_arguments(self, key: Array, z: PyTree) -> tuple[Any, ...]:
        return (key, z) if self.has_key else (z,)

    def _wrap_term(self, term: Function) -> CheckedFunction:
        return CheckedFunction(term, self._q, self._key, self.f.requirements)
