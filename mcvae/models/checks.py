"""Validates a model before training, where a mistake would silently bias the result."""

import inspect
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from mcvae._core.errors import UsageError, UsageTypeError
from mcvae.data.batches import Batch, count_examples, take_examples
from mcvae.models.optional_methods import get_prior
from mcvae.models.protocol import Model, Params, check_posterior
from mcvae.models.vae import VAE

_SIGNATURES = {
    "init": ("key",),
    "observe": ("key", "batch"),
    "posterior": ("params", "x", "key"),
    "log_prior": ("params", "x", "z"),
    "log_likelihood": ("params", "x", "z", "key"),
}
_EXAMPLE_COUNT = 3
_PRIOR_TOLERANCE = 1e-3


def check_methods(model: Any) -> None:
    """Raises `UsageTypeError` unless `model` has the methods of `Model`."""
    for name, arguments in _SIGNATURES.items():
        try:
            inspect.signature(getattr(model, name)).bind(*arguments)
        except (AttributeError, TypeError):
            signature = f"{name}({', '.join(arguments)})".replace(", key)", ", key=None)")
            raise UsageTypeError(f"{type(model).__name__} needs a method {signature}") from None
    if isinstance(model, VAE) and type(model).log_joint is not VAE.log_joint:
        raise UsageTypeError(
            f"{type(model).__name__} overrides log_joint, which training and evaluation do not "
            "call; override log_prior or log_likelihood"
        )


def check_model(model: Model, examples: Batch) -> None:
    """Checks the shapes and the prior of `model`, and that it treats examples independently.

    Args:
        model: Any `Model`.
        examples: Stored examples. The model is run on the first three.
    """
    check_methods(model)
    if type(model) is VAE and model.is_built_in:
        return
    batch = take_examples(examples, np.arange(_EXAMPLE_COUNT) % count_examples(examples))
    coupling, prior_error = jax.jit(lambda batch: _probe_model(model, batch))(batch)
    name = type(model.decoder if type(model) is VAE else model).__name__
    if coupling > 0:
        raise UsageError(
            f"{name} couples the examples of a batch, which biases score estimators and the NLL; "
            "normalize each example separately"
        )
    if prior_error > _PRIOR_TOLERANCE:
        raise UsageError(
            f"{name}'s prior_distribution and log_prior disagree, with a relative error of "
            f"{prior_error:.3g}; fix one, or remove prior_distribution"
        )


def get_parameter_shapes(model: Model) -> Params:
    """Returns the shapes of the parameters of `model`, without allocating them."""
    check_methods(model)
    return jax.eval_shape(lambda: _validate_params(model, model.init(jax.random.key(0))))


def _probe_model(model: Model, batch: Batch) -> tuple[Array, Array]:
    """Returns how much example 0 depends on others' draws, and the prior's relative error."""
    key = jax.random.key(0)
    params, x = _validate_params(model, model.init(key)), model.observe(key, batch)
    q = model.posterior(params, x)
    check_posterior(f"{type(model).__name__}.posterior", q, _EXAMPLE_COUNT)

    def compute_terms(z: Any) -> Array:
        terms = {
            "log_prior": model.log_prior(params, x, z),
            "log_likelihood": model.log_likelihood(params, x, z, key),
        }
        for name, values in terms.items():
            if jnp.shape(values) != (_EXAMPLE_COUNT,):
                raise UsageError(
                    f"{type(model).__name__}.{name} must return one number per example, shape "
                    f"{(_EXAMPLE_COUNT,)}, but returned shape {jnp.shape(values)}"
                )
        return jnp.stack(list(terms.values()))

    # The draw of example 0 is the same in every trial.
    trials = jax.tree.map(lambda z: z.at[:, 0].set(z[0, 0]), q.sample(key, 8))
    values = jax.lax.map(compute_terms, trials)
    coupling = jnp.abs(values[:, :, 0] - values[0, :, 0]) - 1e-6 * (1 + jnp.abs(values[0, :, 0]))
    if (prior := get_prior(model, params, x)) is None:
        return coupling.max(), jnp.zeros(())
    error = jnp.abs(prior.log_prob(take_examples(trials, 0)) - values[0, 0]) / (
        1 + jnp.abs(values[0, 0])
    )
    return coupling.max(), error.max()


def _validate_params(model: Model, params: Any) -> Params:
    if not isinstance(params, dict):
        raise UsageTypeError(
            f"{type(model).__name__}.init must return a dict of named groups of parameters, got "
            f"{type(params).__name__}"
        )
    for path, leaf in jax.tree.leaves_with_path(params):
        if not (hasattr(leaf, "dtype") and jnp.issubdtype(leaf.dtype, jnp.floating)):
            raise UsageTypeError(
                f"params{jax.tree_util.keystr(path)} is not an array of floats; store it on the "
                "model, as with equinox.partition"
            )
    return params
