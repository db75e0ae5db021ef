"""Closed-form expectations and curvatures of a VAE's log likelihood."""

import math
from collections.abc import Callable
from typing import Any, Protocol

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array

from mcvae import closed_form
from mcvae._core.errors import UsageError
from mcvae.data import Batch
from mcvae.distributions import Distribution
from mcvae.models.dense import MLP, MLPDecoder, flatten_batch
from mcvae.models.likelihoods import GaussianLikelihood, Likelihood
from mcvae.models.protocol import Latents, Params


class _VAE(Protocol):
    """The members of `VAE` that this module uses."""

    @property
    def decoder(self) -> nn.Module: ...
    @property
    def likelihood(self) -> Likelihood: ...
    @property
    def upper_layers(self) -> tuple[Any, ...]: ...
    @property
    def missing(self) -> bool: ...
    @property
    def num_labels(self) -> int: ...
    def label_of(self, x: Batch) -> Array | None: ...
    def decode(self, params: Params, z: Latents, label: Array | None) -> Array: ...
    def feature_log_likelihoods(self, params: Params, x: Batch, outputs: Array) -> Array: ...


def integrate_log_likelihood(model: _VAE, params: Params, x: Array, q: Distribution) -> Array:
    """Returns the exact expectation of log p(x | z) under `q`."""
    decoder = model.decoder
    if not (
        isinstance(decoder, MLPDecoder)
        and decoder.network is MLP
        and len(decoder.hidden) <= 1
        and type(model.likelihood) is GaussianLikelihood
        and not (model.missing or model.num_labels)
    ):
        raise UsageError(
            "closed_form needs the gaussian likelihood, no missing cells or labels, and a dense "
            "decoder that is linear or has one hidden layer of cos or square units"
        )
    *hidden, (weight, bias) = decoder.layers(params["decoder"])
    scale = model.likelihood.apply({"params": params["likelihood"]}, len(bias), method="get_scale")
    assert isinstance(scale, Array)
    x, output = flatten_batch(x) / scale[None], (weight / scale[None], bias / scale)
    if hidden:
        error = closed_form.hidden_squared_error(x, q, hidden[0], decoder.activation, output)
    else:
        error = closed_form.linear_squared_error(x, q, output)
    return -error / 2 - (jnp.log(scale) + math.log(2 * math.pi) / 2).sum()


def make_curvature_fn(model: _VAE, params: Params, x: Batch) -> Callable[[Latents], Latents] | None:
    """Returns z -> the diagonal of log p(x | z)'s Hessian, or None for a nonlinear decoder."""
    decoder = model.decoder
    if type(decoder) is not MLPDecoder or decoder.hidden or not model.likelihood.is_elementwise():
        return None
    ((weight, _),) = decoder.layers(params["decoder"])
    weight = weight[: len(weight) - model.num_labels]

    def compute_diagonal(z: Latents) -> Latents:
        curvatures = _get_curvatures(model, params, x, model.decode(params, z, model.label_of(x)))
        _, unflatten = jax.vjp(lambda z: flatten_batch(z[0] if model.upper_layers else z), z)
        return unflatten(curvatures @ jnp.square(weight).T)[0]

    return compute_diagonal


def compute_gauss_newton(model: _VAE, params: Params, x: Batch, z: Array) -> Array | None:
    """Returns J' W J at `z`: J is the decoder's Jacobian, W minus the curvature in its outputs."""
    if not model.likelihood.is_elementwise():
        return None
    outputs, jvp = jax.linearize(lambda z: model.decode(params, z, model.label_of(x)), z)
    basis = jnp.eye(z.shape[-1], dtype=z.dtype)
    jacobian = jax.vmap(lambda tangent: jvp(jnp.broadcast_to(tangent, z.shape)), 0, 1)(basis)
    weights = jnp.maximum(-_get_curvatures(model, params, x, outputs), 0)
    scaled = jacobian * jnp.sqrt(weights)[:, None]
    return jnp.einsum("bif,bjf->bij", scaled, scaled, precision="highest")


def _get_curvatures(model: _VAE, params: Params, x: Batch, outputs: Array) -> Array:
    """Returns the second derivative of each feature's log likelihood in its entry of `outputs`."""
    gradient = jax.grad(lambda outputs: model.feature_log_likelihoods(params, x, outputs).sum())
    return jax.jvp(gradient, (outputs,), (jnp.ones_like(outputs),))[1]
