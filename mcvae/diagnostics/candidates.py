"""An estimator bound to a problem, with its state and controls."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, Self

import jax
import jax.numpy as jnp
import optax
from jax import Array

from mcvae._core.estimate import Estimate
from mcvae.distributions import Distribution
from mcvae.estimators.core.binding import Binding, declaration_of
from mcvae.estimators.core.declaration import EstimatorLike

ProblemFunction = Callable[[Any], tuple[Callable[..., Any], Distribution]]


@dataclasses.dataclass(frozen=True)
class Candidate:
    """A function `estimate(params, controls, state, key)`, with the controls and state to use."""

    estimate: Callable[[Any, Any, Any, Array], Estimate]
    controls: Any = None
    state: Any = None

    def __repr__(self) -> str:
        sizes = [optax.tree.size(x) for x in (self.controls, self.state)]
        return f"<Candidate with {sizes[0]:,} numbers of controls and {sizes[1]:,} of state>"

    def __call__(self, params: Any, key: Array) -> Estimate:
        """Calls `estimate` with the candidate's `controls` and `state`.

        Args:
            params: The problem's parameters.
            key: The PRNG key.

        Returns:
            The `Estimate`.
        """
        return self.estimate(params, self.controls, self.state, key)

    def warmed_up(self, key: Array, params: Any, steps: int, learning_rate: float = 1e-2) -> Self:
        """Trains the controls and updates the state, with the parameters fixed.

        Args:
            key: The PRNG key.
            params: The parameters.
            steps: Steps of Adam on `control_loss`.
            learning_rate: Adam's initial learning rate, with cosine decay to 0.

        Returns:
            The candidate with its new controls and state.
        """
        if not steps or not jax.tree.leaves((self.controls, self.state)):
            return self
        optimizer = optax.adam(optax.cosine_decay_schedule(learning_rate, steps))

        def train_controls(params: Any, controls: Any, state: Any) -> Any:
            def step(carry: Any, key: Array) -> tuple[Any, None]:
                controls, state, optimizer_state = carry

                def compute_loss(controls: Any) -> tuple[Array, Any]:
                    out = self.estimate(params, controls, state, key)
                    return out.control_loss, None if state is None else out.state

                gradients, state = jax.grad(compute_loss, has_aux=True)(controls)
                updates, optimizer_state = optimizer.update(gradients, optimizer_state)
                return (optax.apply_updates(controls, updates), state, optimizer_state), None

            start = controls, state, optimizer.init(controls)
            return jax.lax.scan(step, start, jax.random.split(key, steps))[0][:2]

        controls, state = jax.jit(train_controls)(params, self.controls, self.state)
        return dataclasses.replace(self, controls=controls, state=state)


def candidate(
    key: Array,
    estimator: EstimatorLike,
    problem: ProblemFunction,
    params: Any,
    count: int | None = None,
) -> Candidate:
    """Binds an estimator to a problem.

    Args:
        key: The PRNG key of the initial controls.
        estimator: A declared estimator, or a functools.partial of one.
        problem: Maps parameters to (f, q).
        params: Parameters of the right shapes.
        count: The number of draws or particles, unless the partial sets it.

    Returns:
        A `Candidate` with initial controls and state.
    """
    declaration = declaration_of(estimator)
    counts = {declaration.count_name: max(count, declaration.min_samples)} if count else {}
    binding = Binding(estimator, counts)

    def estimate(params: Any, controls: Any, state: Any, key: Array) -> Estimate:
        return binding(key, *problem(params), control_params=controls, state=state)

    return Candidate(estimate, *binding.init(key, problem(params)[1]))


def flatten_groups(tree: Any) -> dict[str, Array]:
    """Returns a vector for each key of `tree` if it is a mapping, or else one named `params`."""
    groups = tree if isinstance(tree, Mapping) else {"params": tree}
    leaves = {str(name): jax.tree.leaves(group) for name, group in groups.items()}
    return {name: jnp.concatenate([*map(jnp.ravel, x)]) for name, x in leaves.items() if x}
