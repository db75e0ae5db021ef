"""REBAR and RELAX: unbiased gradients that use a relaxed draw as a control variate."""

import functools
import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any, Protocol, Unpack

import jax
import jax.numpy as jnp
from jax import Array
from jax.lax import stop_gradient
from jax.typing import ArrayLike

from mcvae._core.errors import UsageError
from mcvae._core.estimate import Estimate
from mcvae._core.numerics import PyTree, expand_like
from mcvae.distributions import DISCRETE, Discrete, Distribution, Part
from mcvae.estimators.baselines import NVILState, broadcast_baseline, center_signal, nvil_init
from mcvae.estimators.control_network import apply_network, init_network
from mcvae.estimators.core.declaration import estimator
from mcvae.estimators.core.draws import Draw, DrawOptions, Draws, Function
from mcvae.estimators.core.function_checks import CheckedFunction, FunctionRequirements
from mcvae.estimators.core.replacements import MAX_UNROLLED_PARTS
from mcvae.estimators.core.surrogates import compute_gradient_and_control_loss, gradient_term

_DISCRETE_TRAITS: dict[str, Any] = {"latents": DISCRETE, "structures": ("joint", "chain")}
_REQUIREMENTS = FunctionRequirements("relax", independent_examples=True, subject="control")
# A floor on the score's mean square. Without it, one rare draw could dominate the baseline.
_MIN_MEAN_SQUARE = 0.1

# (draw, control_params, each part's perturbed logits) -> the control with each part relaxed.
_Control = Callable[[Draw, PyTree, list[Array]], list[Array]]


class RelaxedControl(Protocol):
    """RELAX's learned control variate."""

    def __call__(self, control_params: PyTree, relaxed_z: PyTree, /) -> Array:
        """Maps `relaxed_z`, shaped like a draw of q, to one number per example."""


def _init_relaxation_params() -> dict[str, Any]:
    return {"log_temperature": jnp.asarray(math.log(0.5), float), "scale": jnp.ones(())}


def _init_rebar_params(key: Array, q: Distribution) -> PyTree:
    params = [_init_relaxation_params() for _ in q.get_layout()]
    return params if q.get_structures() else params[0]


def _init_relax_params(key: Array, q: Distribution) -> PyTree:
    params = []
    for part in q.get_layout():
        size = part.num_variables * (1 if part.kind == "bernoulli" else part.num_classes)
        params.append({**_init_relaxation_params(), "network": init_network(key, size, 200, 1)})
    return params if q.get_structures() else params[0]


def _get_part_params(params: PyTree, index: int) -> PyTree:
    return params[index] if isinstance(params, Sequence) else params


@estimator(
    init_control=_init_rebar_params,
    init_state=lambda q: nvil_init(len(q.get_layout())),
    inputs=("baseline",),
    **_DISCRETE_TRAITS,
)
def rebar(
    key: Array,
    f: Function,
    q: Distribution,
    num_samples: int = 1,
    control_params: PyTree = None,
    state: NVILState | None = None,
    baseline: ArrayLike | None = None,
    decay: float = 0.8,
    axis_name: Hashable | None = None,
    **options: Unpack[DrawOptions],
) -> Estimate:
    """Estimates E_q[f] with REBAR: RELAX with c(y) = scale * f(softmax(y / temperature)).

    It also subtracts a learned baseline C(x) and a moving average, as `nvil` does.

    Unbiased. f must be continuous between hard draws. One call per draw, and one more for each
    part of q. Tucker, Mnih, Maddison, Lawson and Sohl-Dickstein, "REBAR", 2017.

    Args:
        key: The PRNG key.
        f: Maps one draw to one number per example.
        q: Bernoulli or Categorical latents, alone or in a Joint or Chain.
        num_samples: The number of draws.
        control_params: A dict of "log_temperature" and "scale", log 0.5 and 1 by default. For a
            Joint or Chain it may be a list, with one for each part.
        state: A moving average of the minimum-variance baseline minus C(x), with one entry per
            part. None initializes it.
        baseline: The array C(x), trained by `control_loss`.
        decay: The moving average's decay.
        axis_name: Pools the moving average over an axis of vmap or shard_map.
        **options: `has_aux`, `has_key`, `chunk_size` and the other options of `Draws`.

    Returns:
        An `Estimate` of E_q[f], with its `control_loss` and the next `state`.
    """
    params = _init_rebar_params(key, q) if control_params is None else control_params
    draws, part_count = Draws(key, f, q, num_samples, **options), len(q.get_layout())
    c_x = broadcast_baseline(baseline, draws.batch_shape)[..., None]
    mean = jnp.broadcast_to(0.0 if state is None else state.mean, (*draws.batch_shape, part_count))

    control = functools.partial(_evaluate_rebar, q)
    values, targets, loss = _compute_surrogates(draws, control, params, stop_gradient(c_x + mean))
    axes = tuple(range(values.ndim))
    _, costs, state = center_signal(targets, c_x, state, decay, axis_name=axis_name, axes=axes)
    loss += 0 if baseline is None else costs.mean()
    return draws.estimate(values, 1 + part_count, state=state, control_loss=loss)


@estimator(init_control=_init_relax_params, **_DISCRETE_TRAITS)
def relax(
    key: Array,
    f: Function,
    q: Distribution,
    num_samples: int = 1,
    control: RelaxedControl | None = None,
    control_params: PyTree = None,
    **options: Unpack[DrawOptions],
) -> Estimate:
    """Estimates E_q[f] with RELAX: REINFORCE with a learned control variate c of a relaxed draw.

    The gradient is (f(z) - c(y')) grad log q + grad c(y) - grad c(y'), where y is the logits plus
    noise, and y' is y drawn conditionally on z.

    y and y' share their noise, so they are equal and differ only in their gradients. In a Joint or
    Chain each part is relaxed in turn. Unbiased. Grathwohl, Choi, Wu, Roeder and Duvenaud,
    "Backpropagation through the Void", 2018.

    Args:
        key: The PRNG key.
        f: Maps one draw to one number per example.
        q: Bernoulli or Categorical latents, alone or in a Joint or Chain.
        num_samples: The number of draws.
        control: control(control_params, s) is c at the relaxed draw s = softmax(y), one number per
            example. f need not then be differentiable, and is called once per draw. The default is
            REBAR's control plus a network.
        control_params: The control's parameters, trained by `control_loss`.
        **options: `has_aux`, `has_key`, `chunk_size` and the other options of `Draws`.

    Returns:
        An `Estimate` of E_q[f], with its `control_loss`.
    """
    draws, part_count = Draws(key, f, q, num_samples, **options), len(q.get_layout())
    if control is None and control_params is None:
        control_params = _init_relax_params(jax.random.key(0), q)

    def evaluate_controls(draw: Draw, params: PyTree, ys: list[Array]) -> list[Array]:
        if control is not None:
            c = CheckedFunction(functools.partial(control, params), q, draw.key, _REQUIREMENTS)

            def evaluate_part(index: Any) -> Array:
                return c(c.guard_relaxed_draw(_relax_draw(draw, q, index, ys, 1.0)))

            return _map_parts(evaluate_part, part_count)
        values = _evaluate_rebar(q, draw, params, ys)
        for index, (part, y) in enumerate(zip(draw.parts, ys, strict=True)):
            relaxed_z = jax.lax.collapse(part.q.relaxed(y, 1.0), len(draws.batch_shape))
            network = _get_part_params(params, index)["network"]
            values[index] += apply_network(network, relaxed_z)[..., 0]
        return values

    zero_baselines = jnp.zeros((*draws.batch_shape, part_count))
    values, _, loss = _compute_surrogates(draws, evaluate_controls, control_params, zero_baselines)
    return draws.estimate(values, 1 if control else 1 + part_count, control_loss=loss)


def _map_parts(function: Callable[[Any], Array], count: int) -> list[Array]:
    """Applies `function` to each part's index. With many parts, that index is traced."""
    if count <= MAX_UNROLLED_PARTS:
        return list(map(function, range(count)))
    return list(jax.vmap(function)(jnp.arange(count)))


def _evaluate_rebar(q: Distribution, draw: Draw, params: PyTree, ys: list[Array]) -> list[Array]:
    """Returns REBAR's control for each part."""
    part_params = [_get_part_params(params, index) for index in range(len(ys))]
    temperatures = [jnp.exp(x["log_temperature"]) for x in part_params]

    def evaluate_part(index: Any) -> Array:
        temperature = (temperatures if isinstance(index, int) else jnp.stack(temperatures))[index]
        return draw.evaluate_relaxed(_relax_draw(draw, q, index, ys, temperature))

    values = _map_parts(evaluate_part, len(ys))
    return [x["scale"] * value for x, value in zip(part_params, values, strict=True)]


def _relax_draw(
    draw: Draw, q: Distribution, index: Any, ys: list[Array], temperature: Array | float
) -> PyTree:
    """Returns the draw with part `index` relaxed. In a Chain the later parts are relaxed too."""

    def relax_part(part_index: int, part: Part) -> Array:
        fixed_q, z = stop_gradient(draw.parts[part_index].q), draw.parts[part_index].z
        if "chain" in q.get_structures() and (part_index > index) is not False:
            noise = fixed_q.sample_conditional_noise(jax.random.fold_in(draw.key, part_index), z)
            z = _select(part_index > index, part.q.relaxed(part.q.logits + noise, temperature), z)
        return _select(part_index == index, fixed_q.relaxed(ys[part_index], temperature), z)

    return draw.edited(relax_part).z if q.get_structures() else relax_part(0, draw.parts[0])


def _select(condition: bool | Array, if_true: Array, if_false: Array) -> Array:
    if isinstance(condition, bool):
        return if_true if condition else if_false
    return jnp.where(condition, if_true, if_false)


def _compute_baseline_step(q: Discrete, z: Array, gradient: Array) -> Array:
    """Returns a stochastic Newton step towards the baseline that minimizes `gradient`'s variance.

    That baseline is not E[f - c], since the score term also cancels part of the relaxed term.
    """
    mean_square = jnp.nanmean(q.event_sum(q.probs * (1 - q.probs)))
    return q.event_sum(gradient * (z - q.probs)) / jnp.maximum(mean_square, _MIN_MEAN_SQUARE)


def _compute_surrogates(
    draws: Draws, control: _Control, params: PyTree, baselines: Array
) -> tuple[Array, Array, Array]:
    """Returns each draw's surrogate, a target for each part's baseline, and the control's loss."""

    def compute_surrogate(draw: Draw) -> tuple[Array, Array, Array]:
        value = stop_gradient(draw.value)
        parts = [(stop_gradient(part.q), part.z) for part in draw.parts]

        def perturb_logits(logits: list[Array]) -> list[Array]:
            return [
                q.replace_logits(x).sample_perturbed_logits(jax.random.fold_in(draw.key, index), z)
                for index, ((q, z), x) in enumerate(zip(parts, logits, strict=True))
            ]

        def compute_gradients(params: PyTree) -> tuple[list[Array], Array]:
            ys, perturb_vjp = jax.vjp(perturb_logits, [q.logits for q, _ in parts])
            # The control of each part depends on its own y only, so one backward pass serves all.
            controls, control_vjp = jax.vjp(functools.partial(control, draw, params), ys)
            if (shape := controls[0].shape) != value.shape:
                raise UsageError(f"control must return shape {value.shape}, got {shape}")
            (y_grads,) = control_vjp(list(map(jnp.ones_like, controls)))
            (logit_grads,) = perturb_vjp(y_grads)
            estimates, targets = [], []
            for index, (q, z) in enumerate(parts):
                signal = expand_like(value - controls[index] - baselines[..., index], z)
                estimates.append(signal * (z - q.probs) + y_grads[index] - logit_grads[index])
                targets.append(baselines[..., index] + _compute_baseline_step(q, z, estimates[-1]))
            return estimates, jnp.stack(targets, -1)

        estimates, targets, loss = compute_gradient_and_control_loss(
            compute_gradients, params, value
        )
        pairs = zip(draw.parts, estimates, strict=True)
        terms = (gradient_term(part.q.logits, gradient, value) for part, gradient in pairs)
        return sum(terms, draw.value), targets, loss

    values, targets, losses = draws.map(compute_surrogate)
    return values, targets, losses.mean()
