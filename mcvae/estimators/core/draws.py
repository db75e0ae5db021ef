"""`Draws` and `Draw`, which implement sampling, chunking and standard errors for estimators."""

import functools
from collections.abc import Callable, Container, Sequence
from typing import Any, TypedDict

import jax
import jax.numpy as jnp
from jax import Array
from jax.lax import stop_gradient

from mcvae._core.chunking import map_indices, scan_chunks
from mcvae._core.derivative_guards import AssumptionError
from mcvae._core.errors import UsageError
from mcvae._core.estimate import Estimate
from mcvae._core.moments import summarize_draws
from mcvae._core.numerics import PyTree, as_threefry_key, expand_like
from mcvae.distributions import CONTINUOUS, Distribution, Part, Path, Scan
from mcvae.estimators.core.function_caller import FunctionCaller
from mcvae.estimators.core.function_checks import Function
from mcvae.estimators.core.noise import ChunkedNoise
from mcvae.estimators.core.surrogates import score_term, subtract_leave_one_out_mean
from mcvae.samplers import Sampler, iid

EditFunction = Callable[[int, Part], Array]


class DrawOptions(TypedDict, total=False):
    """The keyword arguments that every estimator takes. `Draws` documents them."""

    has_aux: bool
    has_key: bool
    sampler: Sampler
    num_replicates: int
    chunk_size: int | None
    reparameterize: bool


class Draws:
    """The draws of one call of an estimator.

    An estimator creates one, computes a surrogate for each draw with `map`, and returns the result
    of `estimate`.

    Args:
        key: The PRNG key, which determines every draw.
        f: Maps one draw to one number per example.
        q: The distribution to draw from.
        num_samples: The number of draws.
        has_aux: Whether `f` returns (value, aux).
        has_key: Whether `f` is called as f(key, z), with a separate key for each draw.
        sampler: Generates the uniform noise of the draws.
        num_replicates: The number of independent groups into which correlated draws are divided.
        chunk_size: The maximum number of draws evaluated at once. It does not change the draws.
        reparameterize: If False, the continuous parts of a mixed `q` also get a score-function
            gradient, so `f` may be discontinuous in them.
    """

    def __init__(
        self,
        key: Array,
        f: Function,
        q: Distribution,
        num_samples: int,
        *,
        has_aux: bool = False,
        has_key: bool = False,
        sampler: Sampler = iid,
        num_replicates: int = 1,
        chunk_size: int | None = None,
        reparameterize: bool = True,
    ) -> None:
        noise_key, self._draw_key, self._shared_key = jax.random.split(as_threefry_key(key), 3)
        self._noise = ChunkedNoise(
            noise_key, q.get_noise_spec(), sampler, num_samples, num_replicates, chunk_size
        )
        layout = q.get_layout()
        if not sampler.independent and any(part.num_variables == 0 for part in layout):
            raise UsageError(
                f"a wrapped distribution draws its own noise, so it cannot use {sampler.name}"
            )
        self.q, self.num_samples, self.batch_shape = q, num_samples, q.batch_shape
        self._caller = FunctionCaller(self._shared_key, f, q, num_samples, has_aux, has_key)
        self._chunk_size = chunk_size
        self._is_independent, self._reparameterize = sampler.independent, reparameterize
        self._continuous_parts = frozenset(i for i, x in enumerate(layout) if x.kind in CONTINUOUS)
        self._is_mixed = 0 < len(self._continuous_parts) < len(layout)
        self._is_score_used = False
        # `map` sets these for `estimate`.
        self._reparameterized_parts: frozenset[int] = frozenset()
        self._aux: Any = None
        self._is_valid: Array | None = None
        self._unused_scores: tuple[Array, Array] | None = None

    def f(self, z: PyTree) -> Array:
        """Evaluates f at a point that all draws share, such as q's mean.

        Args:
            z: A point shaped like a draw.

        Returns:
            One number per example.
        """
        return self._caller.call(self._shared_key, z)[0]

    def call(self, key: Array, z: PyTree, term: Function | None = None) -> tuple[Array, PyTree]:
        """Calls f, and checks that it returns one real number per example.

        Args:
            key: The key that f receives with `has_key`.
            z: A point shaped like a draw.
            term: A term of f to call instead of f. It returns no aux.

        Returns:
            (value, aux). aux is None without `has_aux`, and has no gradient.
        """
        return self._caller.call(key, z, term)

    @property
    def key(self) -> Array:
        """A PRNG key for noise that all draws share."""
        return jax.random.fold_in(self._shared_key, 0)

    def mix_examples(self, why: str) -> None:
        """Declares that f will be called on points whose examples come from different draws.

        Later calls reject an f that couples the examples, and this call one with `has_key`.

        Args:
            why: The option that requires this, for error messages.
        """
        if self._caller.has_key:
            raise UsageError(
                f"{why} cannot replay the noise of an f with has_key=True, such as "
                f"dropout; omit {why}"
            )
        name = self._caller.f.requirements.name
        self._caller.require_independence(name=f"{name} with {why}")

    def f_at_each(self, points: PyTree) -> Array:
        """Evaluates f at several points, `chunk_size` at a time.

        Args:
            points: Points shaped like a draw, stacked on axis 0.

        Returns:
            The values, of shape `(points, *batch_shape)`.
        """

        def evaluate(index: Array) -> Array:
            return self.f(jax.tree.map(lambda x: x.at[index].get(mode="promise_in_bounds"), points))

        point_count = len(jax.tree.leaves(points)[0])
        if self._chunk_size is None or point_count <= self._chunk_size:
            return jax.vmap(self.f)(points)
        return map_indices(evaluate, point_count, self._chunk_size)

    def add_term(self, term: Function, layers: int) -> None:
        """Registers an additional term of f, so that it is analyzed with f.

        Args:
            term: A function of the first layers of a Chain's draw.
            layers: The number of layers that `term` takes.
        """
        self._caller.add_term(term, layers)

    def parts_without_gradient(self) -> frozenset[int]:
        """Finds the parts of z in which f, or a link of q, has no gradient.

        Returns:
            Their indices, in sampling order.
        """
        reports = self._caller.get_continuity_reports()
        return frozenset(i for report in reports for i in report.nondifferentiable_parts)

    def may_cross_support_boundary(self) -> bool:
        """Checks whether a pathwise gradient of the last `map` may cross f's support boundary.

        Returns:
            Whether f jumps to an infinite value in a part that was reparameterized.
        """
        reports = self._caller.get_continuity_reports()
        return any(self._reparameterized_parts & report.bounded_parts for report in reports)

    def map(self, fn: Callable[["Draw"], PyTree], reparameterize: bool | None = None) -> PyTree:
        """Applies `fn` to every draw, `chunk_size` at a time.

        Args:
            fn: Maps a `Draw` to a pytree of arrays.
            reparameterize: Whether continuous parts carry a pathwise gradient. By default they do
                only if q also has discrete parts and f is provably continuous in them. The
                log-probability of all other parts is in `draw.score`. If q is mixed and `fn` never
                reads that, `estimate` adds the score term of those continuous parts itself.

        Returns:
            The results of `fn`, stacked on a new axis 0.
        """
        scored_parts = self._select_scored_parts(reparameterize)
        self._reparameterized_parts = self._continuous_parts - scored_parts
        must_score = self._is_mixed and reparameterize is None and bool(scored_parts)
        if must_score:
            self._caller.require_independence()

        def process_draw(index: Array, mask: Array, uniform: Array) -> tuple[Any, Any]:
            key = jax.random.fold_in(self._draw_key, index)
            draw = Draw(self, index, key, uniform, scored_parts)
            output, unused_scores = fn(draw), None
            if must_score and not self._is_score_used:
                unused_scores = draw.value, sum(draw.parts[i].log_prob for i in scored_parts)
            # Aux is summed within each chunk, so the padding must be zero.
            aux = jax.tree.map(lambda x: jnp.where(mask, x, 0), draw.aux)
            return (output, unused_scores, draw.path.is_valid), aux

        def process_chunk(_: None, index: Array) -> tuple[None, Any]:
            outputs, aux = jax.vmap(process_draw)(*self._noise.get_chunk(index))
            return None, (outputs, jax.tree.map(lambda x: x.sum(0), aux))

        _, (outputs, aux) = scan_chunks(process_chunk, None, self._noise.chunk_count)
        if aux is not None:
            self._aux = jax.tree.map(lambda x: x.sum(0) / self.num_samples, aux)
        outputs, unused_scores, is_valid = jax.tree.map(self._noise.remove_padding, outputs)
        self._unused_scores = unused_scores or self._unused_scores
        self._is_valid = is_valid.all(0)
        return outputs

    def estimate(
        self, values: Array, calls: int = 1, extra_calls: int = 0, **fields: Any
    ) -> Estimate:
        """Averages the draws' surrogates into an `Estimate`.

        Args:
            values: One surrogate for each draw: its value is f's, and its gradient the estimator's.
            calls: The number of calls of f per draw.
            extra_calls: The number of additional calls of f.
            **fields: Additional fields of the `Estimate`.

        Returns:
            The mean and its standard error. Both are NaN for an example with invalid parameters.
        """
        group_count = len(values) if self._is_independent else self._noise.row_count
        value, stderr, skew, margin = summarize_draws(values, group_count)
        if self._unused_scores and not self._is_score_used:
            value += self._compute_score_term(*self._unused_scores)
        value = self._caller.ensure_verified(value)
        if self._is_valid is not None:
            nan = jnp.where(expand_like(self._is_valid, value), 0.0, jnp.nan)
            value, stderr = value + nan, None if stderr is None else stderr + nan
        return Estimate(
            value,
            stderr,
            aux=self._aux,
            num_evals=self.num_samples * calls + extra_calls,
            dof=group_count - 1,
            skew=skew,
            margin=margin,
            **fields,
        )

    def _select_scored_parts(self, reparameterize: bool | None) -> frozenset[int]:
        """Returns the indices of the continuous parts that get a score-function gradient."""
        if reparameterize:
            if not self._reparameterize:
                name, _, alternative, *_ = self._caller.f.requirements
                raise UsageError(f"{name} cannot take reparameterize=False; use {alternative}")
            return frozenset()
        if reparameterize is False or not (self._is_mixed and self._reparameterize):
            return self._continuous_parts
        reports = self._caller.get_continuity_reports()
        return self._continuous_parts & frozenset().union(*(x.unproved_parts for x in reports))

    def _compute_score_term(self, values: Array, scores: Array) -> Array:
        name, objective, alternative, *_ = self._caller.f.requirements
        if objective != "expectation":
            raise AssumptionError(f"{name} cannot score a continuous part; use {alternative}")
        signals = (
            subtract_leave_one_out_mean(values)
            if self._is_independent and len(values) > 1
            else values
        )
        return score_term(values, scores, signals).mean(0)


class Draw:
    """One draw, for all examples. `Draws.map` creates them.

    Attributes:
        z: The sampled value.
        index: Its index among the draws.
        parts: One `Part` for each distribution in q, in sampling order.
        log_prob: log q(z).
        path: The `Path` that holds `z` and `parts`.
        key: A PRNG key specific to this draw, for additional noise.
        aux: The output that `Estimate.aux` averages. `evaluate` sets it.
    """

    def __init__(
        self, draws: Draws, index: Array, key: Array, uniform: Array, scored_parts: Container[int]
    ) -> None:
        self.index, self._uniform, self._scored_parts = index, uniform, scored_parts
        self._draws, self._caller, self._q = draws, draws._caller, draws.q
        self.key, self._f_key, self._q_key = jax.random.split(key, 3)
        self.aux: Any = None
        self.edit(lambda _, part: part.z)

    @functools.cached_property
    def value(self) -> Array:
        """f(z)."""
        return self.evaluate(self.z)

    @property
    def scores(self) -> list[Array]:
        """log q of each part, or zero for one that is reparameterized."""
        self._draws._is_score_used = True
        zero = jnp.zeros_like(self.log_prob)
        return [zero if part.reparameterized else part.log_prob for part in self.parts]

    @property
    def score(self) -> Array:
        """log q of the parts that are not reparameterized."""
        first, *others = self.scores
        return sum(others, first)

    def compute_returns_and_scores(self) -> tuple[Array, Array]:
        """Computes, for a Scan, each step's return (the terms of f that it can affect) and log q.

        Returns:
            Two arrays of shape `(*batch_shape, steps)`. The first step's return is all of f. So is
            every step's, unless f has a term for each step and none depends on a later step.
        """
        assert isinstance(self._q, Scan)
        terms, self.aux = self._caller.call_by_step(self._f_key, self.z, verify=True)
        scores = self._q.step_log_probs(self.z)
        if terms.shape == scores.shape:
            if self._caller.is_provably_causal(self.z):
                return jax.lax.cumsum(terms, terms.ndim - 1, reverse=True), scores
            terms = terms.sum(-1)
        return jnp.broadcast_to(terms[..., None], scores.shape), scores

    @property
    def path_log_prob(self) -> Array:
        """log q(z), with a gradient through z alone, as if q's parameters were constant."""
        direct_term = self._q.build_path(
            self._q_key, self._uniform, range(len(self.parts))
        ).log_prob
        return self.log_prob - (direct_term - stop_gradient(direct_term))

    def call(self, z: PyTree, term: Function | None = None) -> tuple[Array, PyTree]:
        """Calls f at any point, with this draw's key.

        If independent examples are required but not proved, one more call of f verifies them.
        The method `f` skips that verification.

        Args:
            z: A point shaped like a draw.
            term: A term of f to call instead of f. It returns no aux.

        Returns:
            (value, aux). aux is None without `has_aux`, and has no gradient.
        """
        return self._caller.call(self._f_key, z, term, verify=True)

    def f(self, z: PyTree) -> Array:
        """Evaluates f at any point. It has no side effects, so any JAX transformation may wrap it.

        Args:
            z: A point shaped like a draw.

        Returns:
            One number per example.
        """
        return self._caller.call(self._f_key, z)[0]

    def f_with(self, index: int, z: Array) -> Array:
        """Evaluates f with one part of the draw replaced.

        Args:
            index: The part's index, in sampling order.
            z: Its new value. Later parts of a Chain are sampled given it, from the same noise.

        Returns:
            One number per example, with no gradient.
        """
        return stop_gradient(self.f(self.edited(lambda i, part: z if i == index else part.z).z))

    def evaluate_relaxed(self, z: PyTree) -> Array:
        """Evaluates f at a relaxed draw whose pathwise gradient must be unbiased.

        Args:
            z: A point shaped like a draw. Its derivative raises an error if f or a link jumps.

        Returns:
            One number per example.
        """
        return self.f(self._caller.guard_relaxed_draw(z))

    def evaluate(self, z: PyTree) -> Array:
        """Evaluates f at a point, and records its aux as this draw's.

        Args:
            z: A point shaped like a draw.

        Returns:
            One number per example.
        """
        value, self.aux = self.call(z)
        return value

    def value_and_gradients(self, parts: Sequence[int] | None = None) -> tuple[Array, list[Array]]:
        """Evaluates f at the draw, with its gradient in z.

        Args:
            parts: The indices of the parts to differentiate. By default, all.

        Returns:
            f(z), and a list with f's gradient in each part of z. The gradients are under
            `stop_gradient`, and are zero for indices not in `parts`.
        """
        arrays, structure = jax.tree.flatten(self.z)

        def f(selected: dict[int, Array]) -> tuple[Array, PyTree]:
            leaves = (dict(enumerate(arrays)) | selected).values()
            return self.call(jax.tree.unflatten(structure, leaves))

        selected = {i: z for i, z in enumerate(arrays) if parts is None or i in parts}
        value, pullback, self.aux = jax.vjp(f, selected, has_aux=True)
        gradients = stop_gradient(pullback(jnp.ones_like(value))[0])
        return value, [gradients.get(i, jnp.zeros_like(z)) for i, z in enumerate(arrays)]

    def edit(self, edit: EditFunction) -> None:
        """Replaces this draw, in place, by the result of `edited`.

        Args:
            edit: Maps (index, part) to the value to use for that part.
        """
        self.path = path = self.edited(edit)
        self.z, self.parts, self.log_prob = path.z, path.parts, path.log_prob

    def edited(self, edit: EditFunction) -> Path:
        """Samples again from the same noise, with parts replaced. This draw is not modified.

        Args:
            edit: Maps (index, part) to the value to use for that part. Later parts of a Chain
                depend on the new value.

        Returns:
            The new z, with its parts.
        """

        def edit_and_guard(index: int, part: Part) -> Array:
            return self._caller.guard_draw(index, edit(index, part))

        return self._q.build_path(self._q_key, self._uniform, self._scored_parts, edit_and_guard)
