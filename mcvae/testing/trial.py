"""An estimator bound to a problem, with the compiled functions that its checks share."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from mcvae._core.estimate import Estimate
from mcvae._core.numerics import PyTree
from mcvae.diagnostics.candidates import declaration_of, flatten_groups
from mcvae.estimators.core.declaration import EstimatorLike
from mcvae.estimators.core.function_checks import Function
from mcvae.testing.problems import EXAMPLE_COUNT, Problem
from mcvae.testing.statistics import assert_unbiased

Metrics = dict[str, Any]  # "value", and "gradient for GROUP" for each parameter group.


class Trial:
    """An estimator with its state and controls, on one problem.

    The controls are perturbed, since their initial values often give them no effect.
    """

    def __init__(self, estimator: EstimatorLike, problem: Problem) -> None:
        self.estimator, self.problem, self.params = estimator, problem, problem.params
        self.declaration = declaration = declaration_of(estimator)
        self.f, q = problem(self.params)
        self.state = declaration.init_state(q) if declaration.init_state else None
        self.controls: dict[str, Any] = {}
        if declaration.init_control:
            self.controls["control_params"] = jax.tree.map(
                lambda x: x + 0.1 * np.cos(np.arange(x.size)).reshape(x.shape),
                declaration.init_control(jax.random.key(0), q),
            )
        if "baseline" in declaration.inputs:
            self.controls["baseline"] = jnp.linspace(0.5, 1.0, EXAMPLE_COUNT)
        self.count, particle_count = declaration.min_samples, 1
        if declaration.objective == "bound":
            self.count = particle_count = max(self.count, 2 if "normal" in problem.kinds else 3)
        self.target = declaration.objective, particle_count  # Arguments of `Problem.exact`.
        self.sample_block = _compile_over_keys(self._sample_draw)
        self.sample_intervals = _compile_over_keys(self._sample_interval)

    def __call__(
        self, params: PyTree, key: Array, f: Function | None = None, **arguments: Any
    ) -> Estimate:
        """Calls the estimator at `params`. `f` and `arguments` override the trial's defaults."""
        default_f, q = self.problem(params)
        defaults = {self.declaration.count_name: self.count, **self.controls}
        if self.declaration.init_state:
            defaults["state"] = self.state
        return self.estimator(key, f or default_f, q, **(defaults | arguments))

    def compute_metrics(self, params: PyTree, key: Array, **arguments: Any) -> Metrics:
        """Returns the value, and the gradient of its sum for each group of `params`."""
        return differentiate(lambda params: (self(params, key, **arguments).value, None), params)[0]

    def compute_exact_metrics(self) -> Metrics:
        """Returns the exact value and gradients, as NumPy arrays."""
        return jax.device_get(_differentiate_exact(self.params, self.problem, *self.target))

    def assert_exact(self, sample: Callable[[Array], Metrics]) -> None:
        """Compares the mean of `sample` with the exact value and, if unbiased, exact gradients."""
        exact = self.compute_exact_metrics()
        assert_unbiased(sample, {"value": exact["value"]} if self.declaration.biased else exact)

    def make_sampler(self, **arguments: Any) -> Any:
        """Returns `metrics` for an array of keys. Its parameters are constants, which XLA folds."""
        return jax.jit(jax.vmap(functools.partial(self.compute_metrics, self.params, **arguments)))

    def sample_metrics(self, params: PyTree, keys: Array) -> Metrics:
        """Returns `metrics` at `params` for each of `keys`. It compiles once for all `params`."""
        # Without state or controls the updates cost nothing, so `bad_examples` shares the code.
        with_updates = self.state is None and not self.controls
        f_shift, cotangent = np.zeros(EXAMPLE_COUNT), np.ones(EXAMPLE_COUNT)
        return self.sample_block(keys, with_updates, params, f_shift, cotangent)[0]

    def _sample_draw(
        self, key: Array, with_updates: bool, params: PyTree, f_shift: Array, cotangent: Array
    ) -> tuple[Metrics, Any]:
        """Returns the metrics for f + `f_shift` and, if `with_updates`, (state, control_loss)."""

        def estimate(params: PyTree) -> tuple[Array, Any]:
            f = self.problem(params)[0]
            out = self(params, key, lambda z: f(z) + f_shift)
            return out.value, (out.state, out.control_loss) if with_updates else None

        return differentiate(estimate, params, cotangent)

    def _sample_interval(self, key: Array, count: int, f_scale: Array) -> tuple[Any, ...]:
        """Returns (low, high, stderr, is_exact) for `f_scale` * f, from `count` draws or sets."""
        estimate = functools.partial(self, self.params, key, lambda z: f_scale * self.f(z))
        out = estimate(num_samples=count)
        if out.stderr is None:  # One set of draws, as when they are made without replacement.
            out = estimate(num_samples=2 * count, num_replicates=count)
        return *out.interval(0.95), out.stderr, out.dof is None


def differentiate(
    function: Callable[[PyTree], tuple[Array, Any]], params: PyTree, cotangent: Any = 1
) -> tuple[Metrics, Any]:
    """Returns (metrics, aux) of `function(params)`. `cotangent` weights the examples' gradients."""
    value, pullback, aux = jax.vjp(function, params, has_aux=True)
    gradients = flatten_groups(pullback(jnp.full_like(value, cotangent))[0])
    return {"value": value, **{f"gradient for {name}": x for name, x in gradients.items()}}, aux


@functools.partial(jax.jit, static_argnums=(1, 2, 3))
def _differentiate_exact(
    params: PyTree, problem: Problem, objective: str, particle_count: int
) -> Metrics:
    return differentiate(lambda x: (problem.exact(x, objective, particle_count), None), params)[0]


def _compile_over_keys(function: Callable[..., Any]) -> Any:
    """Compiles `function(key, static_argument, *arguments)` for an array of keys."""
    return jax.jit(
        lambda keys, *arguments: jax.vmap(lambda key: function(key, *arguments))(keys),
        static_argnums=1,
    )
