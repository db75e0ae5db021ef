"""The base class of user-defined distributions."""

import abc
import dataclasses
import functools
from typing import ClassVar, dataclass_transform

import jax
import jax.numpy as jnp
from jax import Array
from jax.lax import stop_gradient

from mcvae._core.derivative_guards import AssumptionError
from mcvae._core.errors import UsageError
from mcvae._core.numerics import Shape, as_float
from mcvae.distributions.base import Leaf, PartSpec
from mcvae.distributions.interop.saturation import refuse_saturated_score
from mcvae.distributions.interop.wrapped import find_sampler_bias


@dataclass_transform(eq_default=False)
class CustomDistribution(Leaf):
    """A base class. Declare parameters as annotated fields, and define `draw` and `log_density`.

    A subclass is a dataclass and a pytree. Mark a non-array field with
    `dataclasses.field(metadata={"static": True})`. Set `reparameterizable = True` if `draw` is
    differentiable in the parameters. If `draw` has a surrogate gradient, such as straight-through,
    also set `biased = True`. Score estimators need a support that is independent of the parameters.

    >>> class Exponential(CustomDistribution):
    ...     rate: Array
    ...     reparameterizable = True
    ...     def draw(self, key):
    ...         return jax.random.exponential(key, self.rate.shape) / self.rate
    ...     def log_density(self, z):
    ...         return (jnp.log(self.rate) - self.rate * z).sum(-1)
    >>> Exponential(jnp.ones((3, 2))).sample(jax.random.key(0), 5).shape
    (5, 3, 2)
    """

    reparameterizable: ClassVar[bool] = False  # type: ignore[misc]
    biased: ClassVar[bool] = False

    def __init_subclass__(cls) -> None:
        fields = dataclasses.fields(dataclasses.dataclass(cls, eq=False, repr=False))  # type: ignore[arg-type]
        cls.static_fields = tuple(f.name for f in fields if f.metadata.get("static"))
        cls.array_fields = tuple(f.name for f in fields if not f.metadata.get("static"))
        super().__init_subclass__()

    @abc.abstractmethod
    def draw(self, key: Array) -> Array:
        """Returns one draw per example for `key`, as one array with the example axes first."""

    @abc.abstractmethod
    def log_density(self, z: Array) -> Array:
        """Returns the log probability of the draw `z`, one number per example."""

    def get_layout(self) -> tuple[PartSpec, ...]:
        kind = "reparameterized" if self.reparameterizable else "scored"
        return (PartSpec(kind, self._batch_shape, 0, jnp.float32),)

    @property
    def is_valid(self) -> Array:
        return ~jnp.isnan(stop_gradient(self).log_density(self.make_placeholder()))

    def map_noise(self, key: Array, uniform: Array, reparameterize: bool) -> tuple[Array, Array]:
        cls = type(self)
        bias_reason = find_sampler_bias(cls.draw, self)
        if reparameterize and bias_reason and not self.biased:
            raise AssumptionError(
                f"{cls.__name__}.draw {bias_reason}, so its gradient would be biased. Set "
                "reparameterizable = False and use rloo or nvil, or set biased = True"
            )
        z = (self if reparameterize else stop_gradient(self)).draw(key)
        log_prob = as_float(self.log_density(z))
        if reparameterize or bias_reason:
            return z, log_prob
        return z, refuse_saturated_score(log_prob, z, self, cls.log_density)

    def make_placeholder(self) -> Array:
        return stop_gradient(self).draw(jax.random.key(0))

    @functools.cached_property
    def _batch_shape(self) -> Shape:
        def draw_and_score(q: CustomDistribution) -> tuple[Array, Array]:
            z = q.draw(jax.random.key(0))
            return z, q.log_density(z)

        z, log_prob = jax.eval_shape(draw_and_score, self)
        if log_prob.ndim >= z.ndim or z.shape[: log_prob.ndim] != log_prob.shape:
            raise UsageError(
                f"{type(self).__name__}.log_density must sum over each example's latents: a draw "
                f"of shape {z.shape} gave shape {log_prob.shape}"
            )
        return log_prob.shape
