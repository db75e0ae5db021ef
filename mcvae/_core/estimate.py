"""The result of every estimator and integrator."""

import dataclasses
import statistics
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.lax import stop_gradient

from mcvae._core.errors import UsageError


def compute_critical_value(level: float, dof: float | None = None) -> float:
    """Returns the two-sided Student-t critical value at `level`; normal if `dof` is None."""
    if not 0 < level < 1:
        raise UsageError(f"level must lie between 0 and 1, such as 0.95; got {level}")
    if dof is None:
        return statistics.NormalDist().inv_cdf((1 + level) / 2)
    from scipy.special import stdtrit  # Slow to import, and most training never needs it.

    return float(stdtrit(float(dof), (1 + level) / 2))


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Estimate:
    """A Monte Carlo estimate, with its gradient and its error.

    Attributes:
        value: The estimate, one per example. `jax.grad` of it is the estimator's gradient.
        stderr: The standard error of `value` over draws, with no gradient. None if there is
            only one draw or replicate.
        control_loss: A scalar to minimize. It trains only the baseline or control variate, and is
            zero if there is none.
        state: The estimator's updated state. Pass it as `state=` in the next call.
        aux: The mean of f's second output, with `has_aux=True`.
        log_weights: For a bound, its log importance weights: `(repeats, particles, *examples)`.
        ceiling: For independent hit-or-miss points, the value if every point hit.
        num_evals: The number of evaluations of f.
        dof: Degrees of freedom of `stderr`; None for an error that is known exactly.
        skew: The skewness of `value`: that of the draws, divided by the square root of their count.
        margin: The error that `stderr` omits, such as rounding. Infinite if all draws are equal.
    """

    value: Array
    stderr: Array | None = None
    control_loss: Array = dataclasses.field(default_factory=lambda: jnp.zeros(()))
    state: Any = None
    aux: Any = None
    log_weights: Array | None = None
    ceiling: Array | None = None
    num_evals: int = dataclasses.field(default=1, metadata={"static": True})
    dof: int | None = dataclasses.field(default=None, metadata={"static": True})
    skew: Array | None = None
    margin: Array | None = None

    def __repr__(self) -> str:
        def format_array(x: Any, digits: int) -> str:
            if isinstance(x, jax.core.Tracer) or not isinstance(x, Array | np.ndarray | np.generic):
                return repr(x)
            formatter: Any = {"float_kind": lambda number: f"{number:.{digits}g}"}
            text = np.array2string(np.asarray(x), threshold=6, edgeitems=2, formatter=formatter)
            return " ".join(text.split())

        error = "" if self.stderr is None else f", stderr={format_array(self.stderr, 2)}"
        return f"Estimate(value={format_array(self.value, 6)}{error})"

    def interval(self, level: float = 0.95) -> tuple[Array, Array]:
        """Returns a confidence interval for each example.

        It is a Student-t interval, widened on the side of the skew and then on both sides by
        `margin`. For independent hit-or-miss points it is the Agresti-Coull interval.

        Args:
            level: The confidence level: the fraction of intervals that contain the true value.

        Returns:
            (low, high), with no gradient. They are infinite if all draws were equal.
        """
        is_numpy = not isinstance(self.value, Array)
        xp: Any = np if is_numpy else jnp
        value = self.value if is_numpy else stop_gradient(self.value)
        if self.ceiling is not None:
            z = compute_critical_value(level)
            count = self.num_evals + z * z
            rate = value / self.ceiling * (self.num_evals / count) + z * z / (2 * count)
            half_width = z * xp.sqrt(rate * (1 - rate) / count)
            low, high = xp.maximum(rate - half_width, 0), xp.minimum(rate + half_width, 1)
            return self.ceiling * low, self.ceiling * high
        if self.stderr is None:
            raise UsageError(
                "one draw or replicate gives no interval: use num_samples >= 2, "
                "and num_replicates >= 2 where draws are correlated"
            )
        t, skew = compute_critical_value(level, self.dof), 0.0 if self.skew is None else self.skew
        margin = self.margin
        if margin is None:
            margin = xp.where((self.stderr == 0) & (self.dof is not None), np.inf, 0)
        finfo = xp.finfo(xp.result_type(value, 1.0))
        margin = margin + finfo.eps * xp.abs(value) + finfo.tiny
        widths = [_adjust_for_skew(xp, t, sign * skew) * self.stderr + margin for sign in (-1, 1)]
        return value - widths[0], value + widths[1]


def _adjust_for_skew(xp: Any, t: float, skew: Any) -> Any:
    """Returns the upper critical value `t`, adjusted for the skewness `skew` of the mean.

    Hall's (1992) cubic transformation removes the skewness of Student's statistic; this inverts it
    at -t. The result is at least `t`: symmetric heavy tails look skewed by chance, and would
    then be covered 89% of the time at a level of 95%.
    """
    shifted = t + skew / 6
    root = xp.cbrt(1 - skew * shifted)
    return xp.maximum(t, 3 * shifted / (root * root + root + 1))


def average(values: Any) -> Estimate:
    """Computes the mean of independent values on the host.

    Args:
        values: An array, or a list of them, with the values on the first axis.

    Returns:
        An `Estimate` in float64, with its standard error over the values.
    """
    values = np.asarray(values, np.float64)
    count, mean = len(values), values.mean(0)
    stderr = skew = None
    if count > 1:
        deviations = values - values[0]  # Makes the variance of equal values exactly zero.
        deviations -= deviations.mean(0)
        std = np.sqrt(np.square(deviations).sum(0) / (count - 1))
        deviations /= np.where(std > 0, std, 1)
        stderr, skew = std / count**0.5, (np.square(deviations) * deviations).sum(0) / count**1.5
    return Estimate(mean, stderr, np.zeros(()), num_evals=count, dof=count - 1, skew=skew)  # type: ignore[arg-type]
