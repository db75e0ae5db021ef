"""NVIL: score-function gradients with a learned baseline and a moving average."""

import itertools
from collections.abc import Hashable, Sequence
from typing import Any, Protocol, Unpack

import jax
import jax.numpy as jnp
from jax import Array
from jax.lax import stop_gradient
from jax.typing import ArrayLike

from mcvae._core.errors import UsageError
from mcvae._core.estimate import Estimate
from mcvae._core.numerics import PyTree
from mcvae.distributions import Chain, Distribution, Scan
from mcvae.estimators.baselines import NVILState, broadcast_baseline, center_signal, nvil_init
from mcvae.estimators.core.declaration import STRUCTURES_WITH_SCAN, estimator
from mcvae.estimators.core.draws import Draw, DrawOptions, Draws, Function
from mcvae.estimators.core.surrogates import sum_sequential_score_terms


class LayerBaseline(Protocol):
    """The baseline of one layer of a Chain, which may depend on the layers before it."""

    def __call__(self, earlier_draws: tuple[PyTree, ...], /) -> Array:
        """Maps `earlier_draws`, one per earlier layer, to one number per example."""


Baseline = ArrayLike | LayerBaseline | None


@estimator(
    structures=STRUCTURES_WITH_SCAN,
    second_order=True,
    init_state=lambda q: nvil_init(q.length if isinstance(q, Scan) else ()),
    inputs=("baseline", "layers"),
)
def nvil(
    key: Array,
    f: Function | Sequence[Function],
    q: Distribution,
    num_samples: int = 1,
    state: NVILState | None = None,
    baseline: Baseline | Sequence[Baseline] = None,
    decay: float = 0.8,
    normalize: bool = False,
    axis_name: Hashable | None = None,
    **options: Unpack[DrawOptions],
) -> Estimate:
    """Estimates E_q[f] with NVIL: REINFORCE with a learned baseline C(x) and a moving average c.

    The gradient is grad f + (f - C(x) - c) grad log q.

    Unbiased for any f and q. One call per draw. Mnih and Gregor, "Neural Variational Inference and
    Learning in Belief Networks", 2014.

    Args:
        key: The PRNG key.
        f: Maps one draw to one number per example. For a Chain, it may be a list of terms that sum
            to f, one per layer. Term i gets the draws of layers 0 to i, so layer i's learning
            signal can exclude the earlier terms. Only the last term returns aux.
        q: The distribution to draw from.
        num_samples: The number of draws.
        state: The moving average c. None initializes it. With a list of terms it has one entry per
            layer: `nvil_init(len(f))`. For a Scan it has one per step.
        baseline: The array C(x), trained by `control_loss`. With a list of terms, a list: each
            entry None, an array, or a function of the earlier layers' draws. For a Scan it has an
            entry for each example, or for each example and step.
        decay: The moving average's decay.
        normalize: Divides f - C(x) - c by max(1, its running standard deviation). That rescales the
            score term alone, so it biases a parameter that f shares with q.
        axis_name: Pools the moving average over an axis of vmap or shard_map.
        **options: `has_aux`, `has_key`, `chunk_size` and the other options of `Draws`.

    Returns:
        An `Estimate` of E_q[f], with the baseline's `control_loss` and the next `state`.

    >>> import mcvae
    >>> q = mcvae.Bernoulli(jnp.zeros((4, 3)))
    >>> out = nvil(jax.random.key(0), lambda z: 7 + 0 * z.sum(-1), q, state=nvil_init())
    >>> print(out.state.mean)
    7.0
    """
    terms = [f] if callable(f) else list(f)
    is_layered = not callable(f)
    baselines = _get_layer_baselines(q, terms, baseline) if is_layered else [baseline]
    draws = Draws(key, terms[-1], q, num_samples, **options)
    for layer_count, term in enumerate(terms[:-1], 1):
        draws.add_term(term, layer_count)

    def evaluate_layers(draw: Draw) -> tuple[Array, Array, Array]:
        values = [draw.call(draw.z[: i + 1], term)[0] for i, term in enumerate(terms[:-1])]
        tail_sums = reversed(list(itertools.accumulate([draw.value, *reversed(values)])))
        baseline_values: list[Any] = [
            b(stop_gradient(draw.z[:i])) if is_layered and callable(b) else b
            for i, b in enumerate(baselines)
        ]
        return (
            jnp.stack(list(tail_sums), -1),
            jnp.stack(_sum_scores_by_layer(draw) if is_layered else [draw.score], -1),
            jnp.stack([broadcast_baseline(b, draws.batch_shape) for b in baseline_values], -1),
        )

    if is_scan := isinstance(q, Scan):
        tail_sums, scores = draws.map(lambda draw: draw.compute_returns_and_scores())
        c_x: Any = baseline
        if baseline is not None and jnp.shape(c_x) != tail_sums.shape[1:]:
            c_x = broadcast_baseline(c_x, draws.batch_shape)[..., None]
    else:
        tail_sums, scores, c_x = draws.map(evaluate_layers)
    axes = tuple(range(tail_sums.ndim - (is_layered or is_scan)))
    signals, costs, state = center_signal(tail_sums, c_x, state, decay, normalize, axis_name, axes)

    surrogate = tail_sums[..., 0] + sum_sequential_score_terms(tail_sums, scores, signals)
    if is_scan:
        costs = costs.mean(-1, keepdims=True)
    losses = [costs[..., i].mean() for i, b in enumerate(baselines) if b is not None]
    return draws.estimate(surrogate, state=state, control_loss=sum(losses, jnp.zeros(())))


def _get_layer_baselines(
    q: Distribution, terms: list[Function], baseline: Baseline | Sequence[Baseline]
) -> list[Baseline]:
    if not isinstance(q, Chain) or len(terms) != len(q.links) + 1:
        raise UsageError(f"f is a list of {len(terms)} terms, so q must be a Chain of that length")
    if baseline is None:
        return [None] * len(terms)
    if not isinstance(baseline, list | tuple) or len(baseline) != len(terms):
        raise UsageError(f"f is a list of {len(terms)} terms, so baseline needs as many entries")
    return list(baseline)


def _sum_scores_by_layer(draw: Draw) -> list[Any]:
    scores = iter(draw.scores)
    return [sum(itertools.islice(scores, len(jax.tree.leaves(z)))) for z in draw.z]
