"""A latent at each step of a sequence, in one compiled loop."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from mcvae._core.errors import UsageError, UsageTypeError
from mcvae._core.numerics import PyTree, validate_positive_int
from mcvae.distributions.base import CONTINUOUS, Leaf, PartSpec, mask_invalid

Step = Callable[[PyTree, PyTree], tuple[Leaf, Callable[[Array], PyTree]]]


class Scan(Leaf):
    """A sequence of latents, each conditioned on the earlier ones. Only one step is traced.

    The axes of a draw are the examples, then the steps, then the latent vector of one step.

    Args:
        step: Maps (carry, input) to (q, update). q is that step's distribution, and update maps
            its draw to the next carry.
        initial: The initial carry. Every later carry must have the same shapes.
        length: The number of steps.
        inputs: Arrays with the steps on their first axis, as for `jax.lax.scan`, or None.

    >>> import mcvae
    >>> q = Scan(lambda carry, _: (mcvae.Normal(carry, 1.0), lambda z: z), jnp.zeros((4, 2)), 100)
    >>> q.sample(jax.random.key(0)).shape
    (4, 100, 2)
    """

    array_fields = ("initial", "inputs")
    static_fields = ("step", "length")

    def __init__(self, step: Step, initial: PyTree, length: int, inputs: PyTree = None) -> None:
        self.step, self.length = step, validate_positive_int("length", length)
        self.initial, self.inputs = jax.tree.map(jnp.asarray, (initial, inputs))
        for x in jax.tree.leaves(self.inputs):
            if x.shape[:1] != (length,):
                raise UsageError(f"`inputs` needs {length} steps on axis 0, got shape {x.shape}")
        self.get_layout()

    @property
    def reparameterizable(self) -> bool:  # type: ignore[override]
        return self._step_specs[0].kind in CONTINUOUS

    def get_layout(self) -> tuple[PartSpec, ...]:
        spec = self._step_specs[0]
        kind = "reparameterized" if self.reparameterizable else spec.kind
        return (spec._replace(kind=kind, num_variables=self.length * spec.num_variables),)

    def get_structures(self) -> set[str]:
        return {"scan"}

    @property
    def is_valid(self) -> Array:
        """All True: a step's parameters depend on the draw, which is NaN if they are invalid."""
        return jnp.ones(self.batch_shape, bool)

    def make_placeholder(self) -> Array:
        spec = self._step_specs[1]
        return jnp.zeros((*self.batch_shape, self.length, *spec.shape[self._axis :]), spec.dtype)

    def map_noise(self, key: Array, uniform: Array, reparameterize: bool) -> tuple[Array, Array]:
        def sample_step(q: Leaf, key: Array, uniform: Array) -> tuple[Array, Any]:
            z, log_prob = q.map_noise(key, uniform, reparameterize)
            return z, (mask_invalid(q.is_valid, z), log_prob)

        z, log_probs = self._scan_steps(sample_step, *self._split_noise(key, uniform))
        return jnp.moveaxis(z, 0, self._axis), log_probs.sum(0)

    def edited(
        self, key: Array, uniform: Array, edit: Callable[[Array, Any, Array], Array]
    ) -> Array:
        """Returns the draw for `key` and `uniform`, with each step's z set to `edit(key, q, z)`."""

        def sample_step(q: Leaf, key: Array, uniform: Array) -> tuple[Array, Array]:
            z = edit(key, q, q.map_noise(key, uniform, False)[0])
            return z, mask_invalid(q.is_valid, z)

        z = self._scan_steps(sample_step, *self._split_noise(key, uniform))
        return jnp.moveaxis(z, 0, self._axis)

    def step_log_probs(self, z: Array) -> Array:
        """Returns log q of each step of one draw `z`, given earlier steps: `(*examples, steps)`."""
        return self._map_steps(lambda q, z: q.log_density(z), z)

    def log_density(self, z: Any) -> Array:
        spec, z = jax.eval_shape(self.make_placeholder), jnp.asarray(z)
        if z.shape[z.ndim - spec.ndim :] != spec.shape:
            raise UsageError(f"z has shape {z.shape}, but a draw has shape {spec.shape}")
        compute_log_probs = self.step_log_probs
        for _ in range(z.ndim - spec.ndim):
            compute_log_probs = jax.vmap(compute_log_probs)
        return compute_log_probs(z.astype(spec.dtype)).sum(-1)

    def get_parameters(self, z: Array) -> list[Any]:
        return self._map_steps(lambda q, z: q.get_parameters(z), z)

    def _map_steps(self, function: Callable[[Leaf, Array], Any], z: Array) -> Any:
        """Returns `function(q, z)` for each step of the draw `z`, with the steps last."""
        outputs = self._scan_steps(lambda q, z: (z, function(q, z)), jnp.moveaxis(z, self._axis, 0))
        return jax.tree.map(lambda x: jnp.moveaxis(x, 0, -1), outputs)

    @property
    def _axis(self) -> int:
        return len(self.batch_shape)

    @functools.cached_property
    def _step_specs(self) -> tuple[PartSpec, jax.ShapeDtypeStruct]:
        """The `PartSpec` of one step's q, and the shape and dtype of its draw."""
        part_specs = []

        def trace_step(initial: PyTree, inputs: PyTree) -> Array:
            result: Any = self.step(initial, jax.tree.map(lambda x: x[0], inputs))
            if not (isinstance(result, tuple) and len(result) == 2 and callable(result[1])):
                raise UsageTypeError(f"`step` must return (q, update function), got {result!r}")
            if not isinstance(q := result[0], Leaf) or isinstance(q, Scan):
                raise UsageTypeError(
                    f"each step needs one latent vector, got a {type(q).__name__}; for several, "
                    "put one Scan after another in a Chain"
                )
            part_specs.append(q.get_layout()[0])
            return q.make_placeholder()

        draw_spec = jax.eval_shape(trace_step, self.initial, self.inputs)
        return part_specs[0], draw_spec

    def _split_noise(self, key: Array, uniform: Array) -> tuple[Array, Array]:
        noise = uniform.reshape(*self.batch_shape, self.length, self._step_specs[0].num_variables)
        return jax.random.split(key, self.length), jnp.moveaxis(noise, -2, 0)

    def _scan_steps(self, visit: Callable[..., tuple[Array, Any]], *sequences: Array) -> Any:
        """Calls `visit(q, *elements of sequences) -> (z, output)` per step; stacks the outputs."""

        def run_step(carry: PyTree, elements: Any) -> tuple[PyTree, Any]:
            q, update = self.step(carry, elements[0])
            z, output = visit(q, *elements[1])
            return update(z), output

        return jax.lax.scan(run_step, self.initial, (self.inputs, sequences))[1]
