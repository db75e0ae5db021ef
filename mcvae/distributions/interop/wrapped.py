"""NumPyro and Distrax distributions as q."""

import contextlib
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.lax import stop_gradient

from mcvae._core.errors import UsageError, UsageTypeError
from mcvae._core.numerics import as_float, expand_like, keep_gradient_only, mask_with_nan, softplus
from mcvae.distributions.base import Leaf, PartSpec
from mcvae.distributions.interop.bijections import decompose_transformed
from mcvae.distributions.interop.introspection import is_numpyro, iterate_components, strip_reshapes
from mcvae.distributions.interop.saturation import (
    refuse_saturated_score,
    sample_in_log_space,
    stop_parameter_gradients,
)
from mcvae.distributions.interop.supports import has_valid_parameters, refuse_variable_support
from mcvae.jaxpr_analysis import analyze_continuity, trace_function


class Wrapped(Leaf):
    """A NumPyro or Distrax distribution, which generates its own noise from a key.

    The first `example_ndim` batch axes of `dist` are the examples. The others join its event.
    """

    array_fields = ("dist",)
    static_fields = ("reparameterizable", "example_ndim")

    def __init__(self, dist: Any, reparameterizable: bool, example_ndim: int) -> None:
        self.dist, self.reparameterizable, self.example_ndim = dist, reparameterizable, example_ndim

    @property
    def variable_axes(self) -> tuple[int, ...]:
        """The trailing axes of `dist.log_prob`, which belong to one example."""
        return tuple(range(self.example_ndim - len(self.dist.batch_shape), 0))

    def get_layout(self) -> tuple[PartSpec, ...]:
        kind = "reparameterized" if self.reparameterizable else "scored"
        return (PartSpec(kind, tuple(self.dist.batch_shape[: self.example_ndim]), 0, jnp.float32),)

    @property
    def is_valid(self) -> Array:
        return has_valid_parameters(self.dist, self.batch_shape)

    def log_density(self, z: Array) -> Array:
        return as_float(_compute_log_prob(self.dist, z)).sum(self.variable_axes)

    def map_noise(self, key: Array, uniform: Array, reparameterize: bool) -> tuple[Array, Array]:
        base, layers = decompose_transformed(self.dist)
        # `stl` and `dreg` rely on one key giving the same draw with and without `reparameterize`.
        exact_draw = sample_in_log_space(key, base)
        draws = [exact_draw[0] if exact_draw else _sample(base, key)]
        log_dets: list[Array] = []
        for layer in layers:
            image, log_det = layer.forward(draws[-1])
            draws, log_dets = [*draws, image], [*log_dets, log_det]
        if not reparameterize:
            # At a fixed z, the input of each layer has the derivative of that layer's inverse.
            draws = stop_gradient(draws)
            for index, layer in reversed(list(enumerate(layers))):
                preimage = layer.inverse(draws[index + 1])
                draws[index] += keep_gradient_only(jnp.where(jnp.isnan(preimage), 0, preimage))
                log_dets[index] = layer.forward(draws[index])[1]
        base_term = as_float(_compute_log_prob(base, draws[0]))
        if exact_draw and not reparameterize:
            # The value, and the derivative through the layers' inverses, use the rounded draw.
            score = self._sum_events(exact_draw[1])
            if layers:
                fixed_base = stop_parameter_gradients(base)
                score += self._sum_events(_compute_log_prob(fixed_base, draws[0]))
            base_term = stop_gradient(self._sum_events(base_term)) + keep_gradient_only(score)
        elif not reparameterize and _has_density(base):
            base_term = refuse_saturated_score(base_term, draws[0], base, _compute_log_prob)
        log_prob = sum(map(self._sum_events, [base_term, *(-log_det for log_det in log_dets)]))
        log_prob = mask_with_nan(is_valid := self.is_valid, log_prob)
        if reparameterize:
            return mask_with_nan(expand_like(is_valid, draws[-1]), draws[-1]), log_prob
        return draws[-1], refuse_variable_support(log_prob, self.dist, base, layers, draws[0])

    def compute_kl_terms(self, p: "Wrapped") -> Array:
        """Returns the library's KL to `p`, per variable, or raises NotImplementedError."""
        if is_numpyro(self.dist) != is_numpyro(p.dist):
            raise NotImplementedError
        if is_numpyro(self.dist):
            from numpyro.distributions import kl_divergence

            kl = kl_divergence(self.dist, p.dist)
        else:
            kl = self.dist.kl_divergence(p.dist)
        kl = jnp.broadcast_to(kl, jnp.broadcast_shapes(jnp.shape(kl), self.dist.batch_shape))
        return kl.reshape(*kl.shape[: kl.ndim - len(self.variable_axes)], -1)

    def _sum_events(self, terms: Array) -> Array:
        return terms.reshape(*self.batch_shape, -1).sum(-1)

    def make_placeholder(self) -> Array:
        return _sample(self.dist, jax.random.key(0))


def wrap(dist: Any, reparameterized: bool | None = None) -> Leaf:
    """Adapts a NumPyro or Distrax distribution. Draws keep that library's shape and dtype.

    Args:
        dist: The distribution. Its event is one latent vector. If the event is a scalar, the last
            batch axis, if any, is the latent vector.
        reparameterized: Whether its draws carry a gradient. Required for Distrax, which does not
            declare it.

    Returns:
        A distribution for any estimator that takes "reparameterized" or "scored" latents.
    """
    name = type(dist).__name__
    if not all(hasattr(dist, member) for member in ("sample", "log_prob", "event_shape")):
        raise UsageTypeError(f"wrap takes a NumPyro or Distrax distribution, got {name}")
    if reparameterized is None and not is_numpyro(dist):
        raise UsageError(f"pass reparameterized=True or False for {name}, which is not NumPyro's")
    reason = None if reparameterized is False else find_pathwise_bias(dist)
    if reparameterized and reason:
        raise UsageError(f"{name} {reason}; pass reparameterized=False, and use rloo or nvil")
    example_ndim = len(dist.batch_shape if dist.event_shape else dist.batch_shape[:-1])
    return Wrapped(dist, reparameterized is not False and not reason, example_ndim)


def find_pathwise_bias(dist: Any) -> str | None:
    """Returns the reason why `dist` cannot be reparameterized, or None if it can."""
    if is_numpyro(dist) and not dist.has_rsample:
        return "has no reparameterized draws"
    with contextlib.suppress(NotImplementedError):  # The support may not define `is_discrete`.
        if is_numpyro(dist) and dist.support is not None and dist.is_discrete:
            return "is discrete"
    if _is_numpyro_builtin(dist):
        return None
    return find_sampler_bias(_sample, decompose_transformed(dist)[0])  # Bijections are continuous.


def _has_density(dist: Any) -> bool:
    """Returns whether `dist` is continuous, as NumPyro declares or else as its jaxpr shows."""
    with contextlib.suppress(NotImplementedError):
        if _is_numpyro_builtin(dist):
            return not dist.is_discrete
    return not find_pathwise_bias(dist)


def _is_numpyro_builtin(dist: Any) -> bool:
    return all(type(part).__module__.startswith("numpyro.") for part in iterate_components(dist))


def find_sampler_bias(sample: Callable[[Any, Array], Array], dist: Any) -> str | None:
    """Returns why the jaxpr of `sample(dist, key)` has a biased gradient in `dist`, or None."""
    leaves, treedef = jax.tree.flatten(dist)
    arrays = {i: leaf for i, leaf in enumerate(leaves) if isinstance(leaf, Array | np.ndarray)}

    def sample_with_arrays(key: Array, arrays: dict[int, Array]) -> Array:
        return sample(jax.tree.unflatten(treedef, (dict(enumerate(leaves)) | arrays).values()), key)

    trace = trace_function(sample_with_arrays, jax.random.key(0), arrays)
    if trace and not jnp.issubdtype(jnp.result_type(trace.jaxpr.outvars[0].aval), jnp.floating):
        return "draws integers"
    report = analyze_continuity(trace, ())
    if report.discontinuous_parts:
        location = report.jump_locations[min(report.discontinuous_parts)]
        return f"makes a discrete choice, through {location}"
    return "has no gradient in a parameter" if report.nondifferentiable_parts else None


def _sample(dist: Any, key: Array) -> Array:
    return dist.sample(key) if is_numpyro(dist) else dist.sample(seed=key)


def _compute_log_prob(dist: Any, z: Array) -> Array:
    """Returns `dist.log_prob(z)`, but corrects the gradient of NumPyro's Bernoulli at logit 0."""
    base = strip_reshapes(dist)
    if type(base).__name__ != "BernoulliLogits":
        return dist.log_prob(z)
    z, logits = jnp.broadcast_arrays(z, base.logits)
    return -softplus(jnp.where(z > 0, -logits, logits)).sum(tuple(range(-len(dist.event_shape), 0)))
