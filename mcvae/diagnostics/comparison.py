"""Bias, variance and cost of several estimators at the same parameters."""

import dataclasses
import math
import time
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax import Array

from mcvae._core.errors import UsageError
from mcvae._core.estimate import Estimate, average
from mcvae._core.formatting import figure, flat_record, format_table
from mcvae._core.numerics import PyTree
from mcvae.diagnostics.candidates import Candidate, ProblemFunction, candidate, flatten_groups
from mcvae.distributions import Distribution
from mcvae.estimators import exact
from mcvae.estimators.core.binding import declaration_of
from mcvae.estimators.core.declaration import EstimatorLike, get_estimator_name
from mcvae.estimators.exact import count_outcomes

_SIGNIFICANCE_LEVEL = 1e-3

_MAX_EXACT_SUPPORT_SIZE = 1024
_MAX_BLOCK_ELEMENTS = 2**22
_ROUNDING_TOLERANCE = 1e-5  # A smaller difference, relative to the gradient, is never a bias.

Vectors = dict[str, np.ndarray]


@dataclasses.dataclass(frozen=True, repr=False)
class Row:
    """One estimator's bias, variance and cost. Standard errors are over repeats of the gradient.

    Attributes:
        variance: For each parameter group, the sum of its gradient's variances.
        total: The sum over all groups.
        bias: `|bias| / |true gradient|`, in the group with the most evidence of a bias. It is only
            noise unless `biased`.
        p_value: For "the gradient is unbiased", corrected for the number of groups. NaN if there
            was no reference, or a gradient was not finite.
        seconds: The time of one gradient.
        bias_limit: The largest `|bias| / |true gradient|`, over all groups, that the test cannot
            rule out.
        num_evals: Calls of f per gradient.
    """

    variance: dict[str, Estimate]
    total: Estimate
    bias: float
    p_value: float
    num_evals: int
    seconds: float
    bias_limit: float = math.nan

    @property
    def biased(self) -> bool:
        """Whether the test found a bias, at p < 0.001."""
        return self.p_value < _SIGNIFICANCE_LEVEL

    @property
    def variance_time(self) -> float:
        """The variance after averaging for one second. Lower is better."""
        return float(self.total.value) * self.seconds

    def __repr__(self) -> str:
        return (
            f"Row(total={figure(self.total)}, bias={_format_bias(self)}, "
            f"num_evals={self.num_evals}, seconds={self.seconds:.3g})"
        )


class Comparison(dict[str, Row]):
    """A `Row` for each estimator, by name. Printing it gives a table."""

    def table(self) -> list[list[str]]:
        """Formats the comparison as cells of text.

        Returns:
            A header, and then one row per estimator.
        """
        groups = next((row.variance for row in self.values()), {})
        variances = [f"variance: {group}" for group in groups]
        rows = [["estimator", "bias", "p", *variances, "calls", "ms", "variance x ms"]]
        for name, row in self.items():
            variances = [figure(variance) for variance in row.variance.values()]
            times = [f"{1e3 * x:.3g}" for x in (row.seconds, row.variance_time)]
            bias = [_format_bias(row), f"{row.p_value:.1g}"]
            rows.append([name, *bias, *variances, str(row.num_evals), *times])
        return rows

    def records(self) -> list[dict[str, Any]]:
        """Returns the comparison in a form that `pandas.DataFrame` accepts.

        Returns:
            One dict of Python scalars per estimator: its name under "estimator", and the fields
            and properties of its `Row`. A group's variance is under "variance_GROUP", and each
            standard error under a name that ends in "_stderr".
        """
        records = []
        for name, row in self.items():
            properties = {"biased": row.biased, "variance_time": row.variance_time}
            records.append(flat_record({"estimator": name, **vars(row), **properties}))
        return records

    def __repr__(self) -> str:
        return format_table(self.table())


def _format_bias(row: Row) -> str:
    if math.isnan(row.p_value):
        return "not tested"
    return f"{row.bias:.1%}" if row.biased else "not seen"


def compare(
    key: Array,
    estimators: Sequence[EstimatorLike] | Mapping[str, EstimatorLike],
    problem: ProblemFunction,
    params: PyTree,
    num_samples: int = 2,
    *,
    reference: EstimatorLike | None = None,
    num_repeats: int = 10_000,
    warmup: int = 500,
) -> Comparison:
    """Measures the bias, variance and cost of estimators' gradients of the mean value.

    Args:
        key: The PRNG key.
        estimators: Declared estimators, or a dict of names to them or to functools.partial.
        problem: Maps parameters to (f, q).
        params: A pytree. The keys of a dict are its parameter groups.
        num_samples: Draws, or particles for bounds.
        reference: The unbiased estimator that bias is measured from. By default `exact`, if it can
            be used, or else the first that is declared unbiased.
        num_repeats: Gradients drawn from each estimator, at least 8.
        warmup: Steps that first train controls and update state.

    Returns:
        A `Row` for each estimator, by name. It prints as a table.
    """
    if not isinstance(estimators, Mapping):
        estimators = {get_estimator_name(estimator): estimator for estimator in estimators}
    objectives = {declaration_of(estimator).objective for estimator in estimators.values()}
    if len(objectives) != 1:
        raise UsageError(f"compare needs estimators of one objective, got {sorted(objectives)}")
    reference = reference or _select_reference(estimators, problem(params)[1], *objectives)
    init_key, warmup_key, key = jax.random.split(key, 3)

    def prepare_candidate(estimator: EstimatorLike) -> Candidate:
        bound = candidate(init_key, estimator, problem, params, num_samples)
        return bound.warmed_up(warmup_key, params, warmup)

    candidates = {name: prepare_candidate(estimator) for name, estimator in estimators.items()}
    return compare_candidates(key, candidates, prepare_candidate(reference), params, num_repeats)


def compare_candidates(
    key: Array,
    candidates: Mapping[str, Candidate],
    reference: Candidate | None,
    params: PyTree,
    num_repeats: int,
) -> Comparison:
    """Measures the same quantities as `compare`, for estimators already bound to a problem.

    Half the repeats find the direction in which each mean gradient differs from the reference's.
    The other half test for a bias along it, so the test keeps its level however many parameters
    there are.

    Args:
        key: The PRNG key.
        candidates: The candidates, by name.
        reference: An unbiased candidate. With None, bias is not tested.
        params: A pytree. The keys of a dict are its parameter groups.
        num_repeats: Gradients drawn from each estimator, at least 8.

    Returns:
        A `Row` for each estimator, by name. It prints as a table.
    """
    if num_repeats < 8:
        raise UsageError(f"num_repeats must be at least 8, got {num_repeats}")
    keys = jax.random.split(key, (len(candidates) + 1, 2))
    half_count, rows = num_repeats // 2, Comparison()
    streams = [_GradientStream(bound, params, half_count) for bound in candidates.values()]
    if reference is None:
        for name, stream, half_keys in zip(candidates, streams, keys, strict=False):
            stream.sample_mean(half_keys[0]), stream.sample_mean(half_keys[1])
            rows[name] = stream.make_row()
        return rows

    reference_stream = _GradientStream(reference, params, half_count)
    gradient, directions, projections = reference_stream.sample_mean(keys[-1, 0]), [], []
    for stream, half_keys in zip(streams, keys, strict=False):
        directions.append({g: x - gradient[g] for g, x in stream.sample_mean(half_keys[0]).items()})
        projections += stream.sample_projections(half_keys[1], directions[-1:])
    *expected, squares = reference_stream.sample_projections(keys[-1, 1], [*directions, gradient])
    for index, (name, stream) in enumerate(zip(candidates, streams, strict=True)):
        differences = {g: projections[index][g] - expected[index][g] for g in gradient}
        tests = [_test_bias(differences[g], directions[index][g], squares[g]) for g in gradient]
        p_value, bias = min(tests, key=lambda test: (test[0], -test[1]))
        total_differences = sum(differences.values())
        if np.isfinite(total_differences).all():
            bias_limit = _compute_bias_limit(total_differences, sum(squares.values()))
            rows[name] = stream.make_row(bias, min(1.0, p_value * len(tests)), bias_limit)
        else:
            rows[name] = stream.make_row()
    return rows


def _select_reference(
    estimators: Mapping[str, EstimatorLike], q: Distribution, objective: str
) -> EstimatorLike:
    is_enumerable = objective == "expectation" and not exact.declaration.find_unsupported_feature(q)
    if is_enumerable and count_outcomes(q) <= _MAX_EXACT_SUPPORT_SIZE:
        return exact
    for estimator in estimators.values():
        if not declaration_of(estimator).biased:
            return estimator
    raise UsageError(f"all of {list(estimators)} are biased; pass an unbiased one as reference=")


def _test_bias(differences: Any, direction: np.ndarray, squares: Any) -> tuple[float, float]:
    """Returns (p-value, relative bias) of one parameter group.

    `differences` are draws of the gradient minus the reference's, projected on `direction`.
    `squares` are draws whose mean is |gradient|^2.
    """
    from scipy.special import stdtr

    mean: Any = average(differences)
    norm = math.sqrt(max(squares.mean(), 1e-30))
    stderr = float(mean.stderr + _ROUNDING_TOLERANCE * norm * np.linalg.norm(direction))
    p_value = float(stdtr(mean.dof, -mean.value / stderr)) if stderr else 1.0
    return p_value, math.sqrt(max(float(mean.value), 0)) / norm


def _compute_bias_limit(differences: Any, squares: Any) -> float:
    """Returns an upper bound on |bias| / |gradient|.

    `differences` are draws whose mean is |bias|^2, and the mean of `squares` is |gradient|^2.
    """
    # Three standard errors. The half that chose the direction adds about as much noise again.
    margin = 3 * math.sqrt(2 / len(differences))
    max_squared_bias = max(differences.mean(), 0) + margin * differences.std()
    min_squared_norm = squares.mean() - margin * squares.std()
    return math.sqrt(max_squared_bias / min_squared_norm) if min_squared_norm > 0 else math.inf


class _GradientStream:
    """Draws `count` of a candidate's gradients per call, and records their variance and time."""

    def __init__(self, candidate: Candidate, params: PyTree, count: int) -> None:
        parameter_count = sum(np.size(leaf) for leaf in jax.tree.leaves(params))
        min_block_count = max(2, -(-count * parameter_count // _MAX_BLOCK_ELEMENTS))
        self._block_size = max(2, count // min_block_count // 2 * 2)
        self._block_count = -(-count // self._block_size)
        self._inputs = jax.device_put((params, candidate.controls, candidate.state))
        self._pair_variances: list[Vectors] = []
        self._block_seconds: list[float] = []

        def sample_gradient(inputs: Any, key: Array) -> Any:
            def compute_mean(params: PyTree) -> Array:
                out = candidate.estimate(params, inputs[1], inputs[2], key)
                self._num_evals = out.num_evals
                return out.value.mean()

            # Unless the parameters depend on the key, XLA hoists work out of the timed loop.
            zero = (jax.random.key_data(key)[0] * 0.0).astype(float)
            params = jax.tree.map(lambda x: x + zero.astype(x.dtype), inputs[0])
            return inputs, flatten_groups(jax.grad(compute_mean)(params))

        def sample_block(inputs: Any, key: Array) -> Any:
            return jax.lax.scan(sample_gradient, inputs, jax.random.split(key, self._block_size))[1]

        self._sample_block = jax.jit(sample_block)

    def sample_mean(self, key: Array) -> Vectors:
        """Returns the mean gradient of each group."""
        total: Any = None
        for block in self._iterate_blocks(key):
            term = {group: x.mean(0, np.float64) / self._block_count for group, x in block.items()}
            total = term if total is None else jax.tree.map(np.add, total, term)
        return total

    def sample_projections(self, key: Array, directions: list[Vectors]) -> list[Vectors]:
        """Returns, for each of `directions`, its dot product with every gradient, by group."""
        matrices = jax.tree.map(lambda *vectors: np.stack(vectors), *directions)
        blocks = [
            {group: np.einsum("dp,rp->dr", matrices[group], x) for group, x in block.items()}
            for block in self._iterate_blocks(key)
        ]
        products = jax.tree.map(lambda *arrays: np.concatenate(arrays, 1), *blocks)
        return [{group: x[i] for group, x in products.items()} for i in range(len(directions))]

    def make_row(
        self, bias: float = math.nan, p_value: float = math.nan, bias_limit: float = math.nan
    ) -> Row:
        """Returns a `Row` with the variance and time of all gradients drawn so far."""
        draws = jax.tree.map(lambda *arrays: np.concatenate(arrays), *self._pair_variances)
        variance, total = {g: average(x) for g, x in draws.items()}, average(sum(draws.values()))
        seconds = float(np.median(self._block_seconds[1:])) / self._block_size
        return Row(variance, total, bias, p_value, self._num_evals, seconds, bias_limit)

    def _iterate_blocks(self, key: Array) -> Iterator[Vectors]:
        for block_key in list(jax.random.split(key, self._block_count)):
            start_time = time.perf_counter()
            block = jax.device_get(self._sample_block(self._inputs, block_key))
            self._block_seconds.append(time.perf_counter() - start_time)
            self._pair_variances.append(
                {group: np.square(x[::2] - x[1::2]).sum(1) / 2 for group, x in block.items()}
            )
            yield block
