"""Splits the variance of a training step between examples and latent draws."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from mcvae._core.errors import UsageError
from mcvae._core.estimate import Estimate, average
from mcvae._core.formatting import figure
from mcvae._core.numerics import PyTree, validate_positive_int
from mcvae.diagnostics.candidates import flatten_groups


@dataclasses.dataclass(frozen=True, repr=False)
class Split:
    """The terms of Var = (between + within / K) / B, for B examples and K draws per example.

    Standard errors are over repeats.

    Attributes:
        between: The variance that comes from the choice of an example.
        within: K times the variance that comes from one example's K draws. It is the same at every
            K only for a mean of independent draws.
        num_samples: The K at which both were measured.
    """

    between: Estimate
    within: Estimate
    num_samples: int

    def variance(self, batch_size: int) -> float:
        """Predicts the variance of a batch's mean, at the measured K.

        Args:
            batch_size: B, the number of examples.

        Returns:
            (between + within / K) / B.
        """
        return float(self.between.value + self.within.value / self.num_samples) / batch_size

    @property
    def latent_share(self) -> float:
        """The fraction of the variance that comes from latent draws."""
        return float(self.within.value) / self.num_samples / (self.variance(1) or 1)

    def __repr__(self) -> str:
        return (
            f"Split(between={figure(self.between)}, within={figure(self.within)}, "
            f"num_samples={self.num_samples})"
        )


def variance_split(
    key: Array,
    objective: Callable[[PyTree, Array, PyTree], Estimate | Array],
    params: PyTree,
    data: PyTree,
    num_samples: int = 1,
    *,
    batch_size: int = 32,
    num_repeats: int = 200,
) -> dict[str, Split]:
    """Splits the variance of a training step between the choice of examples and the latent draws.

    Each repeat takes two batches, with replacement, and two estimates on each. The difference
    within a batch gives `within`; the product of two differences across batches, whose noise is
    independent, gives `between`. Both are unbiased.

    Args:
        key: The PRNG key.
        objective: Maps (params, key, batch) to an `Estimate` or an array, with one number per
            example.
        params: A pytree. The keys of a dict are its parameter groups.
        data: Examples on the first axis, in any pytree.
        num_samples: The K that `objective` uses.
        batch_size: Affects only the speed and precision of the measurement.
        num_repeats: Independent measurements, at least 2.

    Returns:
        A `Split` for the "loss", for each group's gradient, and for the total "gradient".
    """
    if validate_positive_int("num_repeats", num_repeats) < 2:
        raise UsageError(f"num_repeats must be at least 2 for a standard error, got {num_repeats}")

    def measure_terms(params: PyTree, data: PyTree, key: Array) -> Any:
        rows_key, noise_key = jax.random.split(key)
        rows = jax.random.randint(rows_key, (2, batch_size), 0, len(jax.tree.leaves(data)[0]))

        def evaluate_batch(inputs: tuple[Array, Array]) -> dict[str, Array]:
            def sum_objective(params: PyTree) -> tuple[Array, Array]:
                out = objective(params, inputs[0], jax.tree.map(lambda x: x[inputs[1]], data))
                values = out.value if isinstance(out, Estimate) else out
                if values.shape != (shape := (batch_size,)):
                    raise UsageError(f"objective must return shape {shape}, got {values.shape}")
                return values.sum(), values

            gradients, values = jax.grad(sum_objective, has_aux=True)(params)
            return {"loss": values, **flatten_groups(gradients)}

        def compute_terms(x: Array) -> Array:
            between = ((x[0] - x[2]) * (x[1] - x[3])).sum() / 2
            within = (jnp.square(x[0] - x[1]).sum() + jnp.square(x[2] - x[3]).sum()) / 4
            return jnp.stack([between, within * num_samples]) / batch_size

        outputs = jax.lax.map(evaluate_batch, (jax.random.split(noise_key, 4), rows.repeat(2, 0)))
        return jax.tree.map(compute_terms, outputs)

    def measure_repeats(params: PyTree, data: PyTree) -> Any:
        keys = jax.random.split(key, num_repeats)
        return jax.lax.map(lambda key: measure_terms(params, data, key), keys)

    terms = jax.device_get(jax.jit(measure_repeats)(params, data))
    terms = {"loss": terms.pop("loss"), **terms, "gradient": sum(terms.values())}
    return {
        name: Split(average(x[:, 0]), average(x[:, 1]), num_samples) for name, x in terms.items()
    }


class Plan(NamedTuple):
    """A choice of batch size and number of draws.

    Attributes:
        batch_size: B, the examples per step.
        num_samples: K, the draws per example.
        variance: The gradient's predicted variance.
        seconds: The predicted time per step.
    """

    batch_size: int
    num_samples: int
    variance: float
    seconds: float

    def __repr__(self) -> str:
        return (
            f"Plan(batch_size={self.batch_size}, num_samples={self.num_samples}, "
            f"variance={self.variance:.3g}, seconds={self.seconds:.3g})"
        )


def recommend(
    splits: Mapping[int, Split], costs: Mapping[tuple[int, int], float], budget: float
) -> list[Plan]:
    """Finds, for each measured number of draws K, the largest batch B that fits a time budget.

    Args:
        splits: Maps K to the gradient's `Split`.
        costs: Maps (B, K) to measured seconds per step, at two or more B for each K. A linear fit
            predicts the others.
        budget: The maximum seconds per step.

    Returns:
        One `Plan` for each K at which a batch fits, with the lowest variance first.
    """
    plans = []
    for count, split in splits.items():
        measured = np.array([(size, time) for (size, k), time in costs.items() if k == count])
        if len(measured) < 2:
            raise UsageError(f"costs needs 2 or more batch sizes at K={count}, got {len(measured)}")
        sizes, times = measured.T
        per_example, overhead = np.polyfit(sizes, times, 1, w=1 / times)
        if per_example > 0:
            size = int((budget - overhead) / per_example)
        else:  # The times do not grow with B, so they cannot be extrapolated.
            size = int(sizes.max()) if times.max() <= budget else 0
        if size >= 1:
            seconds = float(overhead + per_example * size)
            plans.append(Plan(size, count, split.variance(size), seconds))
    if not plans:
        raise UsageError(f"no batch fits in {1e3 * budget:.3g} ms per step; increase the budget")
    return sorted(plans, key=lambda plan: plan.variance)
