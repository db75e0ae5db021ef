"""One sample site of a NumPyro program, as an mcvae distribution."""

from typing import Any

import jax.numpy as jnp
import numpyro.distributions as dist
from jax import Array

from mcvae._core.errors import UsageError
from mcvae._core.numerics import Shape, as_float
from mcvae.distributions import Bernoulli, Categorical, Leaf, Normal
from mcvae.distributions.interop.bijections import decompose_transformed
from mcvae.distributions.interop.introspection import split_mask, strip_reshapes
from mcvae.distributions.interop.wrapped import Wrapped, find_pathwise_bias

Site = dict[str, Any]  # A message of NumPyro's effect handlers.

_BERNOULLI = dist.BernoulliLogits, dist.BernoulliProbs
_CATEGORICAL = dist.CategoricalLogits, dist.CategoricalProbs


class NotSeparableError(Exception):
    """A site cannot be split along the candidate plate."""


class Latent:
    """A latent site of the guide, as a base distribution followed by transforms.

    The estimator samples `leaf`: the base, with the entries of `plate` as its examples and all
    other axes as one latent vector. The transforms are part of f, so none is inverted. If
    `float_bits`, Bernoulli values are floats, which have a gradient. `site` has no value yet.
    """

    def __init__(self, site: Site, plate: str | None, float_bits: bool) -> None:
        fn = site["fn"]
        if shape := tuple(site["kwargs"].get("sample_shape", ())):
            fn = fn.expand((*shape, *fn.batch_shape))
        self._batch_shape, self._float_bits = tuple(fn.batch_shape), float_bits
        unmasked, self._mask = split_mask(fn)  # A mask affects log q, but not the sampler.
        self._base, self._layers = decompose_transformed(unmasked)
        self._shape, dim = tuple(self._base.shape()), get_plate_dim(site, plate)
        self._axis = None if dim is None else len(fn.batch_shape) + dim
        self.leaf = self._create_leaf(site["name"])

    @property
    def has_leaf_density(self) -> bool:
        """Whether the log q of the site equals that of `leaf`."""
        return not self._layers and self._mask is None

    def compute_value_and_log_prob(self, z: Array) -> tuple[Array, Array]:
        """Returns the site's value and log q, with its batch shape, for the draw `z` of `leaf`."""
        value = self._unflatten(z)
        terms = [_compute_log_prob(self._base, value)]
        for layer in self._layers:
            value, log_det = layer.forward(value)
            terms.append(-log_det)
        total = sum(term.reshape(*self._batch_shape, -1).sum(-1) for term in terms)
        return value, jnp.asarray(total if self._mask is None else jnp.where(self._mask, total, 0))

    def _create_leaf(self, name: str) -> Leaf:
        family = strip_reshapes(self._base)
        if type(family) is dist.Normal:
            return Normal(self._flatten(family.loc), self._flatten(family.scale))
        if type(family) in _BERNOULLI:
            return Bernoulli(self._flatten(family.logits))
        if type(family) in _CATEGORICAL:
            return Categorical(self._flatten(family.logits, family.logits.shape[-1:]))
        if self._axis:  # A wrapped distribution's examples must come first.
            raise NotSeparableError
        if type(family) is dist.MaskedDistribution:
            raise UsageError(
                f"the guide's site {name!r} is masked inside to_event(); call mask() after "
                "to_event(), or mask it in a plate"
            )
        return Wrapped(self._base, not find_pathwise_bias(self._base), int(self._axis == 0))

    def _flatten(self, parameter: Any, class_shape: Shape = ()) -> Array:
        x = jnp.broadcast_to(as_float(parameter), self._shape + class_shape)
        if self._axis is None:
            return x.reshape(-1, *class_shape)
        return jnp.moveaxis(x, self._axis, 0).reshape(self._shape[self._axis], -1, *class_shape)

    def _unflatten(self, z: Array) -> Array:
        if isinstance(self.leaf, Wrapped):
            return z
        if isinstance(self.leaf, Categorical):
            z = z.argmax(-1)
        elif isinstance(self.leaf, Bernoulli) and not self._float_bits:
            z = (z > 0.5).astype(int)
        if (axis := self._axis) is None:
            return z.reshape(self._shape)
        shape = self._shape[axis], *self._shape[:axis], *self._shape[axis + 1 :]
        return jnp.moveaxis(z.reshape(shape), 0, axis)


def is_latent(site: Site) -> bool:
    """Returns whether `site` is sampled. A Delta site is not, because it is deterministic."""
    is_sampled = site["type"] == "sample" and not site["is_observed"]
    return is_sampled and not isinstance(strip_reshapes(split_mask(site["fn"])[0]), dist.Delta)


def get_plate_dim(site: Site, plate: str | None) -> int | None:
    """Returns the negative batch axis of `plate` in `site`, or None if the site is outside it."""
    return next((frame.dim for frame in site["cond_indep_stack"] if frame.name == plate), None)


def compute_site_log_prob(site: Site) -> Array:
    """Returns the log probability of the value of `site`."""
    return _compute_log_prob(site["fn"], site["value"], site["is_observed"])


def _compute_log_prob(fn: Any, value: Any, is_observed: bool = False) -> Array:
    """Returns `fn.log_prob(value)`. For a Bernoulli: linear in `value`, and smooth at logit 0."""
    unmasked, mask = split_mask(fn)
    family = strip_reshapes(unmasked)
    if type(family) not in ((dist.BernoulliLogits,) if is_observed else _BERNOULLI):
        return fn.log_prob(value)
    shape = jnp.broadcast_shapes(jnp.shape(value), fn.shape())
    logits, value = (jnp.broadcast_to(as_float(x), shape or (1,)) for x in (family.logits, value))
    event_axes = tuple(range(-len(fn.event_shape), 0))
    if mask is not None:  # Masked data may be NaN, which would propagate to the gradient.
        value = jnp.where(jnp.expand_dims(mask, event_axes), value, 0)
    total = Bernoulli(logits).variable_log_probs(value).reshape(shape).sum(event_axes)
    return total if mask is None else jnp.where(mask, total, 0)
