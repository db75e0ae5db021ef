"""RODEO: leave-one-out REINFORCE with control variates from a discrete Stein operator."""

from typing import Any, Protocol, Unpack

import jax
import jax.numpy as jnp
from jax import Array
from jax.lax import stop_gradient

from mcvae._core.chunking import map_indices
from mcvae._core.estimate import Estimate
from mcvae._core.numerics import PyTree, expand_like
from mcvae.distributions import DISCRETE, Discrete, Distribution
from mcvae.estimators.control_network import apply_network, init_network
from mcvae.estimators.core.declaration import estimator
from mcvae.estimators.core.draws import DrawOptions, Draws, Function
from mcvae.estimators.core.surrogates import subtract_leave_one_out_mean
from mcvae.estimators.gradient_controls import StackedPart, estimate_with_control


class SteinControl(Protocol):
    """The learned function inside RODEO's two control variates."""

    def __call__(self, control_params: PyTree, inputs: Array, /) -> Array:
        """Maps `inputs`, [f_j, grad f_j . (y - z_j)] on the last axis, to [h, h*] on that axis."""


def _init_control(key: Array, q: Distribution) -> dict[str, Any]:
    return {"linear": jnp.array([0.0, 0.0]), "network": init_network(key, 2, 16, 2)}


def _apply_default_control(params: PyTree, inputs: Array) -> Array:
    value, change = inputs[..., :1], inputs[..., 1:]
    features = jnp.concatenate([jnp.arcsinh(value), change], -1)
    linear = jax.lax.broadcast_to_rank(params["linear"], inputs.ndim) * change
    return linear + apply_network(params["network"], features)


@estimator(init_control=_init_control, latents=DISCRETE, min_samples=2, independent_draws=True)
def rodeo(
    key: Array,
    f: Function,
    q: Discrete,
    num_samples: int = 2,
    control: SteinControl | None = None,
    control_params: PyTree = None,
    **options: Unpack[DrawOptions],
) -> Estimate:
    """Estimates E_q[f] with RODEO: RLOO with two control variates from a discrete Stein operator.

    Draw k's gradient is (f_k - the other draws' mean of (f + A h)) score_k + A(h* score)(z_k).

    A is the Gibbs operator, which resamples each variable in turn and sums the changes. (h, h*)(y)
    is the mean over the other draws j of control(control_params, [f_j, grad f_j . (y - z_j)]).

    Unbiased. f must be differentiable at hard draws. One call per draw; the control's cost is
    quadratic in the draws. Shi, Zhou, Hwang, Titsias and Mackey, "Gradient Estimation with Discrete
    Stein Operators", 2022.

    Args:
        key: The PRNG key.
        f: Maps one draw to one number per example.
        q: One Bernoulli or Categorical.
        num_samples: The number of draws, at least 2.
        control: control(control_params, inputs) maps a last axis of length 2 to another of length
            2. The default is a linear term plus a small network.
        control_params: The control's parameters, trained by `control_loss`.
        **options: `has_aux`, `has_key`, `chunk_size` and the other options of `Draws`.

    Returns:
        An `Estimate` of E_q[f], with its `control_loss`.
    """
    if control is None and control_params is None:
        control_params = _init_control(jax.random.key(0), q)
    network, fixed_q = control or _apply_default_control, stop_gradient(q)

    def compute_gradients(params: PyTree, values: Array, parts: list[StackedPart]) -> list[Array]:
        ((_, z, gradients),), q = parts, fixed_q

        def apply_stein_operator(k: Array) -> tuple[Array, Array]:
            """Returns (A h)(z_k) and A(h* score)(z_k)."""
            steps = q.get_alternatives(z[k]) - z[k][None]
            probs = jnp.exp(jax.vmap(q.variable_log_probs)(z[k][None] + steps))

            def evaluate_control(j: Array) -> tuple[Array, Array]:
                def h(change: Array) -> Array:
                    value = jnp.broadcast_to(values[j][None, ..., None], change.shape)
                    return network(params, jnp.stack([value, change], -1))

                change = q.event_sum(gradients[j] * (z[k] - z[j]))[None, ..., None]
                return h(change), h(change + q.variable_sum(gradients[j][None] * steps))

            other_indices = (k + jnp.arange(1, len(z))) % len(z)
            h_draw, h_neighbors = (x.mean(0) for x in jax.vmap(evaluate_control)(other_indices))
            drift = (probs[..., None] * (h_neighbors - h_draw)).sum((0, -2))
            score_part = (expand_like(probs * h_neighbors[..., 1], steps) * steps).sum(0)
            return drift[..., 0], expand_like(drift[..., 1], z[k]) * (z[k] - q.probs) + score_part

        local_cv, global_cv = map_indices(apply_stein_operator, len(z), 4)
        signals = subtract_leave_one_out_mean(values) - (
            local_cv - subtract_leave_one_out_mean(local_cv)
        )
        return [expand_like(signals, z) * (z - q.probs[None]) + global_cv]

    draws = Draws(key, f, q, num_samples, **options)
    return estimate_with_control(draws, compute_gradients, control_params)
