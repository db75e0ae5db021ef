"""Small problems whose exact answers come from enumeration and quadrature.

The exact computation shares no code with the distributions or the estimators.
"""

import dataclasses
import itertools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from mcvae._core.numerics import PyTree
from mcvae.distributions import Bernoulli, Categorical, Chain, Distribution, Joint, Normal

EXAMPLE_COUNT = 2

_PARAMETER_COUNTS = {"normal": 4, "bernoulli": 3, "categorical": 6}
_NODE_COUNT = 16
_STEP_THRESHOLD = 0.5


@dataclasses.dataclass(frozen=True)
class Problem:
    """A small f and q for two examples, with an exact answer.

    Attributes:
        kinds: The family of each part.
        structure: "joint" or "chain", for two parts.
        form: The kind of f. "smooth" is differentiable. "steps" only compares the first part of z
            with 0.5, and "jump" adds that comparison to it. "coupled" adds a multiple of the
            other example's value.
    """

    kinds: tuple[str, ...]
    structure: str | None = None
    form: str = "smooth"

    @property
    def params(self) -> dict[str, Any]:
        """Fixed parameters: "q" enters q alone, "f" enters f alone, and "shared" enters both."""
        rng = np.random.default_rng(0)
        q = [rng.uniform(-0.8, 0.8, (EXAMPLE_COUNT, _PARAMETER_COUNTS[x])) for x in self.kinds]
        return jax.tree.map(jnp.asarray, {"q": q, "f": np.array([0.9, 0.6]), "shared": 0.3})

    def __call__(self, params: PyTree) -> tuple[Callable[[PyTree], Array], Distribution]:
        """Builds the problem at `params`.

        Args:
            params: A pytree shaped like `self.params`.

        Returns:
            (f, q), for an estimator.
        """

        def make_part(index: int, previous_z: Array | None = None) -> Distribution:
            natural, kind = _compute_natural(params, index, previous_z), self.kinds[index]
            if kind == "normal":
                return Normal(*_compute_loc_and_scale(natural))
            if kind == "bernoulli":
                return Bernoulli(natural)
            return Categorical(natural.reshape(-1, 2, 3))

        def f(z: Any) -> Array:
            parts = [x.reshape(EXAMPLE_COUNT, -1) for x in jax.tree.leaves(z)]
            parts[0] = self._apply_step(parts[0])
            return self._apply_coupling(_evaluate_f(params, jnp.concatenate(parts, -1)))

        if self.structure == "chain":
            return f, Chain(make_part(0), lambda z: make_part(1, z.reshape(EXAMPLE_COUNT, -1)))
        return f, Joint({"a": make_part(0), "b": make_part(1)}) if self.structure else make_part(0)

    @jax.default_matmul_precision("highest")
    def exact(
        self, params: PyTree, objective: str = "expectation", num_particles: int = 1
    ) -> Array:
        """Computes the objective by enumeration or quadrature.

        Args:
            params: A pytree shaped like `self.params`.
            objective: "expectation", or "elbo" or "bound" with f as the log joint.
            num_particles: The number of particles of a bound.

        Returns:
            One number per example, differentiable to any order.
        """
        z, weights, log_q = _make_quadrature(self.kinds[0], _compute_natural(params, 0), self.form)
        first_size = z.shape[-1]

        def append_part(z: Array, weight: Array, log_q: Array) -> tuple[Array, ...]:
            natural = _compute_natural(params, 1, z if self.structure == "chain" else None)
            next_z, weights, log_qs = _make_quadrature(self.kinds[1], natural)
            z = jnp.concatenate([jnp.broadcast_to(z, (len(next_z), *z.shape)), next_z], -1)
            return z, weight[None] * weights, log_q[None] + log_qs

        if self.structure:
            grids = jax.vmap(append_part)(z, weights, log_q)
            z, weights, log_q = (jax.lax.collapse(x, 0, 2) for x in grids)
        z = z.at[..., :first_size].set(self._apply_step(z[..., :first_size]))
        values = jax.vmap(_evaluate_f, (None, 0))(params, z) - (objective != "expectation") * log_q
        log_sums, joint_weights = values, weights
        for _ in range(num_particles - 1):
            log_sums = jnp.logaddexp(log_sums[:, None], values[None]).reshape(-1, EXAMPLE_COUNT)
            joint_weights = (joint_weights[:, None] * weights[None]).reshape(-1, EXAMPLE_COUNT)
        return self._apply_coupling((joint_weights * (log_sums - math.log(num_particles))).sum(0))

    def _apply_step(self, z: Array) -> Array:
        if self.form == "jump":
            return z + (z > _STEP_THRESHOLD)
        return 1.0 * (z > _STEP_THRESHOLD) if self.form == "steps" else z

    def _apply_coupling(self, values: Array) -> Array:
        return values + 2 * values[::-1] if self.form == "coupled" else values


def _compute_natural(params: PyTree, index: int, previous_z: Array | None = None) -> Array:
    """Returns the natural parameters of part `index`, given the previous part of a chain."""
    pattern = _make_cosines(params["q"][index].shape[1], 1.0)[None]
    shift = 0 if previous_z is None else jnp.tanh(previous_z[:, :1] - previous_z[:, 1:2] / 2)
    return params["q"][index] + (params["shared"] + shift) * pattern


def _evaluate_f(params: PyTree, z: Array) -> Array:
    """Evaluates a smooth, non-polynomial function in which all pairs of variables interact."""
    projection = params["f"][0] * (z @ _make_cosines(z.shape[-1], 0.9))
    nonlinear = params["f"][1] * jnp.sin(1.5 * projection) + jnp.square(projection) / 8
    return projection + nonlinear + params["shared"] * (1 + z[:, 0]) - 0.5


def _make_cosines(size: int, frequency: float) -> Array:
    with jax.ensure_compile_time_eval():  # XLA folds constants, but compiles a kernel for `arange`.
        return jnp.cos(frequency * jnp.arange(size))


def _compute_loc_and_scale(natural: Array) -> tuple[Array, Array]:
    return natural[:, :2], 0.6 * jnp.exp(natural[:, 2:] / 4)


def _make_quadrature(kind: str, natural: Array, form: str = "smooth") -> tuple[Any, Any, Array]:
    """Returns the points, shaped (points, examples, entries), their weights and their log q."""
    if kind == "normal":
        loc, scale = (x[None] for x in _compute_loc_and_scale(natural))
        if form in ("steps", "jump"):  # Gauss-Legendre, on each side of the step.
            nodes, masses = np.polynomial.legendre.leggauss(_NODE_COUNT)
            nodes = _STEP_THRESHOLD + 2.5 * np.append(nodes - 1, nodes + 1)
            masses = np.tile(2.5 * masses, 2)
            z = jnp.array(list(itertools.product(nodes, nodes)))[:, None].repeat(EXAMPLE_COUNT, 1)
            log_q = jax.scipy.stats.norm.logpdf(z, loc, scale).sum(-1)
            return z, np.outer(masses, masses).reshape(-1, 1) * jnp.exp(log_q), log_q
        nodes, masses = np.polynomial.hermite_e.hermegauss(_NODE_COUNT)
        z = loc + scale * np.array(list(itertools.product(nodes, nodes)))[:, None]
        weights = np.outer(masses, masses).reshape(-1, 1).repeat(EXAMPLE_COUNT, 1) / (2 * math.pi)
        return z, jnp.asarray(weights), jax.scipy.stats.norm.logpdf(z, loc, scale).sum(-1)
    if kind == "bernoulli":
        points = np.array(list(itertools.product((0.0, 1.0), repeat=3)))
        log_q = jax.nn.log_sigmoid((2 * points[:, None] - 1) * natural[None]).sum(-1)
    else:
        points = np.array([np.concatenate(pair) for pair in itertools.product(np.eye(3), repeat=2)])
        log_q = points @ jax.nn.log_softmax(natural.reshape(-1, 2, 3)).reshape(-1, 6).T
    return jnp.asarray(points[:, None].repeat(EXAMPLE_COUNT, 1)), jnp.exp(log_q), log_q


PROBLEMS = {
    "normal": Problem(("normal",)),
    "bernoulli": Problem(("bernoulli",)),
    "categorical": Problem(("categorical",)),
    "normal_chain": Problem(("normal", "normal"), "chain"),
    "bernoulli_chain": Problem(("bernoulli", "bernoulli"), "chain"),
    "discrete_joint": Problem(("bernoulli", "categorical"), "joint"),
    "mixed_chain": Problem(("normal", "bernoulli"), "chain"),
}
