"""The interface of a model, as training, evaluation and the diagnostics use it."""

from typing import Any, Protocol

import jax
import jax.numpy as jnp
from jax import Array

from mcvae._core.errors import UsageTypeError
from mcvae.data import Batch, Dataset
from mcvae.distributions import Distribution

Params = dict[str, Any]
Latents = Any  # A draw of the posterior: an array, or a dict or tuple of them.


class Model(Protocol):
    """A latent-variable model and its approximate posterior, as five pure functions.

    `x` and `z` hold a batch of examples, on the first axis of every array. `key` is passed in
    training only, for dropout.
    """

    def init(self, key: Array) -> Params:
        """Returns initial parameters: a dict of named groups, each a pytree of float arrays."""

    def observe(self, key: Array, batch: Batch) -> Batch:
        """Returns x: the stored examples of `batch` after any scaling, binarization or masking."""

    def posterior(self, params: Params, x: Batch, key: Array | None = None) -> Distribution:
        """Returns q(z | x)."""

    def log_prior(self, params: Params, x: Batch, z: Latents) -> Array:
        """Returns log p(z), one number per example. It may depend on the labels in `x`."""

    def log_likelihood(
        self, params: Params, x: Batch, z: Latents, key: Array | None = None
    ) -> Array:
        """Returns log p(x | z), one number per example."""


def log_joint(model: Model, params: Params, x: Batch, z: Latents) -> Array:
    """Computes the joint log density that both training and evaluation use.

    Args:
        model: Any `Model`.
        params: Its parameters.
        x: Observed examples.
        z: One draw for each example.

    Returns:
        log p(x, z), one number per example.
    """
    return model.log_likelihood(params, x, z) + model.log_prior(params, x, z)


def check_posterior(source: str, q: Any, example_count: int) -> None:
    """Raises unless `q`, which `source` returned, is a distribution for each example."""
    if not isinstance(q, Distribution) or q.batch_shape != (example_count,):
        raise UsageTypeError(
            f"{source} must return an mcvae distribution with one latent vector per example, "
            f"got {jax.tree.map(jnp.shape, q)} for {example_count} examples"
        )


def likelihood_uses_key(model: Model, params: Params, x: Batch, q: Distribution) -> bool:
    """Returns whether the `log_likelihood` of `model` uses its key, as dropout does."""
    trace = jax.make_jaxpr(lambda key, z: model.log_likelihood(params, x, z, key))
    jaxpr = trace(jax.eval_shape(lambda: jax.random.key(0)), q.get_draw_spec()).jaxpr
    return any(variable is jaxpr.invars[0] for eqn in jaxpr.eqns for variable in eqn.invars)


def uses_labels(model: Model) -> bool:
    """Returns whether `model` takes batches of the form {"x": examples, "label": class indices}."""
    return bool(getattr(model, "uses_labels", False))


def get_stored_examples(model: Model, dataset: Dataset, with_labels: bool) -> tuple[Batch, Batch]:
    """Returns both splits of `dataset` as stored, labeled if `with_labels` or `model` needs it."""
    return dataset.as_stored().examples(with_labels or uses_labels(model))
