"""Checks of an estimator's values, derivatives and intervals on inputs that it must accept."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.flatten_util import ravel_pytree

from mcvae.testing.invalid_inputs import assert_close
from mcvae.testing.statistics import assert_unbiased, make_block_keys
from mcvae.testing.trial import Trial, differentiate

_TRAINING_CALL_COUNT = 200
_KEY_CHUNK_SIZE = 100  # `error_bars` runs one chunk of the code that `coverage` compiles.
_INTERVAL_DRAW_COUNTS = (32, 1024)


def check_exact_answer(trial: Trial) -> None:
    """Checks the value and any unbiased gradient, and that extreme parameters keep them finite."""
    trial.assert_exact(functools.partial(trial.sample_metrics, trial.params))
    for case, q_params in _make_extreme_params(trial).items():
        params = {**trial.params, "q": q_params, "shared": 0 * trial.params["shared"]}
        for name, draws in trial.sample_metrics(params, make_block_keys(0)).items():
            if not np.isfinite(draws).all():
                raise AssertionError(f"with {case}, the {name} is not finite")


def check_trained_state(trial: Trial) -> None:
    """Checks the exact answer after many calls have updated the state."""

    def step(state: Any, key: Array) -> tuple[Any, None]:
        return trial(trial.params, key, state=state).state, None

    keys = jax.random.split(jax.random.key(2**20), _TRAINING_CALL_COUNT)
    trained_state = jax.jit(lambda state: jax.lax.scan(step, state, keys)[0])(trial.state)
    trial.assert_exact(trial.make_sampler(state=trained_state))


def check_coverage(trial: Trial) -> None:
    """Checks that 95% intervals have a coverage of 93% to 97%, with 32 draws or else 1,024."""
    exact = trial.compute_exact_metrics()["value"]
    keys = jax.random.split(jax.random.key(0), 2000).reshape(-1, _KEY_CHUNK_SIZE)
    for count in _INTERVAL_DRAW_COUNTS:
        low, high = np.hstack([trial.sample_intervals(chunk, count, 1.0)[:2] for chunk in keys])
        coverage = float(((low - 1e-5 <= exact) & (exact <= high + 1e-5)).mean())
        if 0.93 <= coverage <= (0.97 if (high - low).max() > 1e-4 else 1):
            return
    raise AssertionError(f"95% intervals have a coverage of {coverage:.1%}")


def check_error_bars(trial: Trial) -> None:
    """Checks that `stderr` scales with f, and that equal draws give an unbounded interval."""
    keys, count = jax.random.split(jax.random.key(0), _KEY_CHUNK_SIZE), _INTERVAL_DRAW_COUNTS[0]

    def sample_interval(f_scale: float) -> list[Any]:
        return [np.asarray(x)[0] for x in trial.sample_intervals(keys, count, f_scale)]

    _, _, stderr, is_exact = sample_interval(1.0)
    for f_scale in (2.0**-80, 2.0**80):
        message = f"f times {f_scale:.0e} changed stderr by another factor"
        assert_close(message, sample_interval(f_scale)[2] / f_scale, stderr)
    if not is_exact and np.isfinite(sample_interval(0.0)[:2]).any():
        raise AssertionError("draws that were all equal gave a bounded interval")


def check_transformations(trial: Trial) -> None:
    """Checks a vmap over keys against a scan with a carried state, `chunk_size` and `has_aux`."""
    keys = jax.random.split(jax.random.key(0, impl="rbg"), 3)  # Raw rbg draws change under vmap.
    vmapped = trial.make_sampler(num_samples=5)(keys)
    parameters = inspect.signature(trial.estimator).parameters.values()
    takes_options = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters)
    has_state = trial.declaration.init_state is not None

    def step(state: Any, key: Array) -> Any:
        def estimate(params: Any) -> tuple[Array, Any]:
            f = trial.problem(params)[0]
            options: dict[str, Any] = {"state": state} if has_state else {}
            if takes_options:
                options |= {"f": lambda z: (f(z), jnp.ones_like(f(z))), "has_aux": True}
                options["chunk_size"] = 2
            out = trial(params, key, num_samples=5, **options)
            return out.value, (None if state is None else out.state, out.aux)

        metrics, (next_state, aux) = differentiate(estimate, trial.params)
        return next_state, (metrics, aux)

    scanned, aux = jax.jit(lambda: jax.lax.scan(step, trial.state, keys)[1])()
    steps = slice(1 if has_state else None)  # A carried state changes later steps.
    for name in scanned:
        actual, expected = (np.asarray(metrics[name])[steps] for metrics in (scanned, vmapped))
        np.testing.assert_allclose(actual, expected, 1e-3, 1e-4, err_msg=f"the {name} changed")
    if takes_options:
        if aux is None:
            raise AssertionError("with has_aux=True, the estimate has no aux")
        np.testing.assert_allclose(aux, 1, 1e-4, err_msg="the mean of an aux of 1 is not 1")


def check_controls(trial: Trial) -> None:
    """Checks that `control_loss` has a gradient for the controls only, and `value` has none."""

    def compute_outputs(params: Any, controls: Any, key: Array) -> Array:
        out = trial(params, key, **controls)
        return jnp.stack([out.value.sum(), out.control_loss])

    def sum_magnitudes(jacobian: Any) -> Any:
        return sum(np.abs(x).reshape(8, 2, -1).sum((0, 2)) for x in jax.tree.leaves(jacobian))

    compute = functools.partial(jax.jacrev(compute_outputs, (0, 1)), trial.params, trial.controls)
    jacobians = jax.jit(jax.vmap(compute))(jax.random.split(jax.random.key(0), 8))
    (_, loss_by_params), (value_by_controls, loss_by_controls) = map(sum_magnitudes, jacobians)
    if loss_by_params != 0:
        raise AssertionError("control_loss has a gradient for the model's parameters")
    if value_by_controls != 0:
        raise AssertionError("value has a gradient for the controls")
    if not loss_by_controls > 0:
        raise AssertionError("control_loss has no gradient for the controls")


def check_second_derivatives(trial: Trial) -> None:
    """Checks a Hessian-vector product against the exact one."""
    params, direction = trial.params, jax.tree.map(jnp.ones_like, trial.params)

    def multiply_hessian(function: Callable[[Any], Array]) -> dict[str, Array]:
        _, product = jax.jvp(jax.grad(lambda x: function(x).sum()), (params,), (direction,))
        return {"Hessian-vector product": ravel_pytree(product)[0]}

    sample = jax.jit(jax.vmap(lambda key: multiply_hessian(lambda x: trial(x, key).value)))
    exact = jax.jit(lambda: multiply_hessian(lambda x: trial.problem.exact(x, *trial.target)))
    assert_unbiased(sample, exact())


def _make_extreme_params(trial: Trial) -> dict[str, list[Array]]:
    parts = list(zip(trial.problem.kinds, trial.params["q"], strict=True))
    return {
        "parameters of exactly 0": [0 * x for _, x in parts],
        "logits of +/-100 or a scale of 1e-8": [
            x.at[:, 2:].set(-72) if kind == "normal" else 100 * jnp.sign(x) for kind, x in parts
        ],
        "a logit of -inf": [
            x if kind == "normal" else x.at[:, 1].set(-jnp.inf) for kind, x in parts
        ],
    }
