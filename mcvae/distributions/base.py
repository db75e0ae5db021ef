"""The interface between distributions and estimators."""

import abc
import functools
import math
import operator
from collections.abc import Callable, Container
from typing import Any, ClassVar, NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import Array
from jax.lax import stop_gradient
from jax.typing import ArrayLike

from mcvae._core.errors import UsageError
from mcvae._core.numerics import Shape, as_float, as_threefry_key, expand_like, mask_with_nan
from mcvae.distributions.score_terms import sum_log_probs
from mcvae.samplers import iid

CONTINUOUS = ("normal", "reparameterized")
DISCRETE = ("bernoulli", "categorical")


class PartSpec(NamedTuple):
    """The static description of one part of a distribution."""

    kind: str
    batch_shape: Shape
    num_variables: int
    dtype: Any
    num_classes: int = 0


class Part(NamedTuple):
    """One part of a draw: its distribution given the earlier parts, its noise and its value."""

    q: Any
    uniform: Array
    z: Array
    log_prob: Array
    reparameterized: bool


class Path(NamedTuple):
    """One draw of all parts of a distribution."""

    z: Any
    parts: tuple[Part, ...]

    @property
    def log_prob(self) -> Array:
        return functools.reduce(operator.add, (part.log_prob for part in self.parts))

    @property
    def is_valid(self) -> Array:
        """For each example, whether the parameters of every part are valid."""
        return functools.reduce(operator.and_, (part.q.is_valid for part in self.parts))


class Distribution(abc.ABC):
    """A pytree that describes independent examples, each with one or more latent vectors."""

    # The attributes that are pytree children, and those that are auxiliary data.
    array_fields: ClassVar[tuple[str, ...]] = ()
    static_fields: ClassVar[tuple[str, ...]] = ()

    def __init_subclass__(cls) -> None:
        def flatten(q: Any) -> tuple[Any, Any]:
            children = [getattr(q, name) for name in cls.array_fields]
            return children, tuple(getattr(q, name) for name in cls.static_fields)

        def unflatten(static: Any, children: Any) -> Any:
            q = object.__new__(cls)
            names = cls.array_fields + cls.static_fields
            vars(q).update(zip(names, (*children, *static), strict=True))
            return q

        jax.tree_util.register_pytree_node(cls, flatten, unflatten)

    def __repr__(self) -> str:
        fields = ", ".join(f"{name}={getattr(self, name)!r}" for name in self.array_fields)
        return f"{type(self).__name__}({fields})"

    @abc.abstractmethod
    def map_leaves(self, visit: Callable[["Leaf"], Array]) -> Any:
        """Returns the draw made of `visit(leaf)` for each part, called in sampling order."""

    def log_prob(self, z: Any) -> Array:
        """Evaluates the log probability of a draw.

        Args:
            z: A draw, which may have additional leading axes.

        Returns:
            The log probability of `z`, one number per example.
        """
        arrays = self.flatten_draw(z)
        terms: list[tuple[Array, Any]] = []

        def visit(leaf: Leaf) -> Array:
            leaf_z = arrays[len(terms)]
            terms.append((leaf.log_density(leaf_z), leaf_z if leaf.reparameterizable else None))
            return leaf_z

        self.map_leaves(visit)
        return sum_log_probs(terms)

    def flatten_draw(self, z: Any) -> list[Any]:
        """Returns the arrays of the draw `z`, in sampling order."""
        return [z]

    @abc.abstractmethod
    def get_layout(self) -> tuple[PartSpec, ...]:
        """Returns the `PartSpec` of each part, in sampling order."""

    def get_structures(self) -> set[str]:
        """Returns the subset of "joint", "chain" and "scan" that this distribution contains."""
        return set()

    @property
    def has_links(self) -> bool:
        """Whether later draws depend on earlier ones, through a `Chain` or a `Scan`."""
        return not self.get_structures().isdisjoint(("chain", "scan"))

    @property
    def batch_shape(self) -> Shape:
        return self.get_layout()[0].batch_shape

    def get_draw_spec(self) -> Any:
        """Returns the shapes and dtypes of the arrays in a draw."""
        return jax.eval_shape(lambda: self.map_leaves(lambda leaf: leaf.make_placeholder()))

    def get_noise_spec(self) -> jax.ShapeDtypeStruct:
        """Returns the shape and dtype of the uniform noise that one draw consumes."""
        parts = self.get_layout()
        shape = (*parts[0].batch_shape, sum(part.num_variables for part in parts))
        return jax.ShapeDtypeStruct(shape, jnp.result_type(*(part.dtype for part in parts)))

    def build_path(
        self,
        key: Array,
        uniform: Array,
        scored_indices: Container[int] = (),
        edit: Callable[[int, Part], Array] | None = None,
    ) -> Path:
        """Returns the draw for `uniform`, whose shape is that of `get_noise_spec`.

        `key` seeds the parts that generate their own noise. Parts in `scored_indices` carry no
        gradient, and the others are reparameterized if possible. `edit(index, part)` replaces the
        value of a part before later parts are conditioned on it.
        """
        parts: list[Part] = []

        def visit(leaf: Leaf) -> Array:
            index, start = len(parts), sum(part.uniform.shape[-1] for part in parts)
            noise = uniform[..., start : start + leaf.num_variables]
            reparameterize = leaf.reparameterizable and index not in scored_indices
            z, log_prob = leaf.map_noise(jax.random.fold_in(key, index), noise, reparameterize)
            parts.append(Part(leaf, noise, z, log_prob, reparameterize))
            return z if edit is None else edit(index, parts[-1])

        return Path(self.map_leaves(visit), tuple(parts))

    def sample_and_log_prob(
        self, key: Array, sample_shape: int | Shape = (), reparameterize: bool = True
    ) -> tuple[Any, Array]:
        """Samples z, and computes log q(z) from the noise.

        Args:
            key: The PRNG key.
            sample_shape: The leading axes of the draws.
            reparameterize: Whether continuous draws carry a gradient. If False, the gradient of
                log q is the score.

        Returns:
            (z, log q(z)). Both are NaN for an example whose parameters are invalid.
        """
        shape = (sample_shape,) if isinstance(sample_shape, int) else tuple(sample_shape)
        noise, count = self.get_noise_spec(), math.prod(shape)
        noise_key, draw_key = jax.random.split(as_threefry_key(key))
        scored_indices = () if reparameterize else range(len(self.get_layout()))

        def sample_once(key: Array, uniform: Array) -> tuple[Any, list[Array]]:
            path = self.build_path(key, uniform, scored_indices)
            log_probs = [part.log_prob for part in path.parts]
            return jax.tree.map(functools.partial(mask_invalid, path.is_valid), (path.z, log_probs))

        uniform = iid(noise_key, count, noise.shape, dtype=noise.dtype)
        draws = jax.vmap(sample_once)(jax.random.split(draw_key, count), uniform)
        z, log_probs = jax.tree.map(lambda x: x.reshape(shape + x.shape[1:]), draws)
        parts = zip(log_probs, self.flatten_draw(z), self.get_layout(), strict=True)
        terms = [(log_q, x if spec.kind in CONTINUOUS else None) for log_q, x, spec in parts]
        return z, sum_log_probs(terms)

    def sample(
        self, key: Array, sample_shape: int | Shape = (), reparameterize: bool = True
    ) -> Any:
        """Samples z.

        Args:
            key: The PRNG key.
            sample_shape: The leading axes of the draws.
            reparameterize: Whether continuous draws carry a gradient.

        Returns:
            The draws of `sample_and_log_prob`.
        """
        return self.sample_and_log_prob(key, sample_shape, reparameterize)[0]


class Leaf(Distribution):
    """A distribution with one latent vector per example."""

    reparameterizable: bool = False

    @property
    def num_variables(self) -> int:
        return self.get_layout()[0].num_variables

    def map_leaves(self, visit: Callable[["Leaf"], Array]) -> Array:
        return visit(self)

    @property
    def center(self) -> Array | None:
        """A typical value that needs no noise, such as the mean, or None if it is unknown."""
        return None

    def get_parameters(self, z: Array) -> list[Any]:
        """Returns the arrays that define this distribution, given that its draw is `z`."""
        return jax.tree.leaves(self)

    @property
    @abc.abstractmethod
    def is_valid(self) -> Array:
        """For each example, whether the parameters are valid."""

    @abc.abstractmethod
    def log_density(self, z: Any) -> Array:
        """Returns the log probability of `z` under this part, one number per example."""

    @abc.abstractmethod
    def map_noise(self, key: Array, uniform: Array, reparameterize: bool) -> tuple[Array, Array]:
        """Returns (z, log q(z)) for `uniform` or `key`. z has a gradient if `reparameterize`."""

    @abc.abstractmethod
    def make_placeholder(self) -> Array:
        """Returns an array with the shape and dtype of a draw."""


class Family(Leaf):
    """Independent variables, each sampled from one uniform number, with known moments."""

    kind: ClassVar[str]
    event_ndim: ClassVar[int] = 1

    @property
    @abc.abstractmethod
    def mean(self) -> Array:
        """E[z], shaped like a draw."""

    @property
    def center(self) -> Array:
        return self.mean

    @abc.abstractmethod
    def multiply_covariance(self, vector: Array) -> Array:
        """Returns Cov[z] times `vector`, which is shaped like a draw."""

    @abc.abstractmethod
    def quantile(self, uniform: Array) -> Array:
        """Returns the draw for `uniform`, which has one number per variable."""

    @property
    def _parameter(self) -> Array:
        return getattr(self, self.array_fields[0])

    @property
    def is_valid(self) -> Array:
        is_nan = functools.reduce(operator.or_, map(jnp.isnan, jax.tree.leaves(self)))
        return ~is_nan.any(tuple(range(-self.event_ndim, 0)))

    @property
    def event_shape(self) -> Shape:
        return self._parameter.shape[-self.event_ndim :]

    def get_layout(self) -> tuple[PartSpec, ...]:
        batch_shape = self._parameter.shape[: -self.event_ndim]
        return (PartSpec(self.kind, batch_shape, self.event_shape[0], self._parameter.dtype),)

    def make_placeholder(self) -> Array:
        return jnp.zeros_like(self._parameter)

    def map_noise(self, key: Array, uniform: Array, reparameterize: bool) -> tuple[Array, Array]:
        z = stop_gradient(self).quantile(uniform)
        return z, self.log_density(z)

    def event_sum(self, x: Array) -> Array:
        """Sums `x`, which is shaped like a draw, over each example's latent vector."""
        return x.sum(tuple(range(-self.event_ndim, 0)))

    def _validate_parameter(self, parameter: ArrayLike, axis_names: str) -> Array:
        parameter = as_float(parameter)
        if parameter.ndim < self.event_ndim or 0 in parameter.shape[-self.event_ndim :]:
            raise UsageError(
                f"{type(self).__name__} needs parameters of shape (..., {axis_names}), "
                f"got {parameter.shape}"
            )
        return parameter

    def _align_ranks(self, z: ArrayLike) -> tuple[Array, Self]:
        """Validates the shape of `z`, and returns `z` and `self` broadcast to the same rank."""
        z = as_float(z)
        if z.shape[-self.event_ndim :] != self.event_shape:
            raise UsageError(f"z has shape {z.shape}, but a draw has shape {self._parameter.shape}")
        rank = max(z.ndim, self._parameter.ndim)
        return jax.tree.map(lambda x: jax.lax.broadcast_to_rank(x, rank), (z, self))


def mask_invalid(is_valid: Array, x: Array) -> Array:
    """Returns `x` with NaN for the examples where `is_valid` is False. Integers are unchanged."""
    return (
        mask_with_nan(expand_like(is_valid, x), x) if jnp.issubdtype(x.dtype, jnp.floating) else x
    )
