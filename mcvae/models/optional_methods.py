"""The optional methods of a `Model`, besides the five required ones."""

from collections.abc import Callable
from typing import Concatenate, Protocol

import jax
import numpy as np
from jax import Array

from mcvae.data import Batch, Dataset, DataStatistics
from mcvae.data.tables.columns import Column
from mcvae.distributions import Distribution
from mcvae.models.preprocessing import FeatureUnits
from mcvae.models.protocol import Latents, Model, Params


class OptionalMethods(Protocol):
    """Each of these is used if the model defines it. `VAE` documents all but `metrics`."""

    def prior_distribution(self, params: Params, x: Batch) -> Distribution | None: ...
    def log_prior_term(self, params: Params, x: Batch, layers: tuple[Latents, ...]) -> Array: ...
    def sample_prior(self, params: Params, key: Array, count: int) -> Latents: ...
    def simulate(self, params: Params, key: Array, count: int) -> tuple[Batch, Latents]: ...
    def reconstruct(self, params: Params, z: Latents, *label: Array) -> Array: ...
    def squared_error(self, params: Params, x: Batch, z: Latents) -> Array: ...
    def metrics(self, params: Params, x: Batch) -> dict[str, Array]: ...
    def expected_log_likelihood(self, params: Params, x: Batch, q: Distribution) -> Array: ...
    def curvature(self, params: Params, x: Batch) -> Callable[[Latents], Latents] | None: ...
    def likelihood_precision(self, params: Params, x: Batch, z: Array) -> Array | None: ...
    def baseline_input(self, x: Batch) -> Array: ...
    def example_batch(self) -> Batch: ...
    def adapted_to(self, examples: Batch) -> tuple[Model, Batch]: ...
    def handle_outliers(self, dataset: Dataset, held_out: Dataset) -> tuple[Dataset, list[str]]: ...
    def adapt_schema(self, schema: tuple[Column, ...]) -> tuple[Column, ...]: ...
    def separate_units(self, statistics: DataStatistics) -> tuple[Model, FeatureUnits]: ...


# An inherited optional method is wrong once a subclass overrides a method that it must agree with.
_DEPENDENCIES: dict[object, tuple[str, ...]] = {
    OptionalMethods.prior_distribution: ("log_prior",),
    OptionalMethods.sample_prior: ("log_prior",),
    OptionalMethods.log_prior_term: ("log_prior", "log_likelihood"),
    OptionalMethods.simulate: ("log_prior", "log_likelihood"),
    OptionalMethods.expected_log_likelihood: ("log_likelihood",),
    OptionalMethods.curvature: ("log_likelihood",),
}


def get_optional_method[**P, R](
    model: Model, method: Callable[Concatenate[OptionalMethods, P], R]
) -> Callable[P, R] | None:
    """Returns `method` of `model`, or None if it is undefined or a dependency is overridden."""
    for cls in type(model).__mro__:
        if method.__name__ in vars(cls):
            break
        if any(name in vars(cls) for name in _DEPENDENCIES.get(method, ())):
            return None
    return getattr(model, method.__name__, None)


def get_prior(model: Model, params: Params, x: Batch) -> Distribution | None:
    """Returns p(z) as a distribution, or None if `model` has none."""
    method = get_optional_method(model, OptionalMethods.prior_distribution)
    return method(params, x) if method else None


def prepare_examples(model: Model, examples: Batch) -> tuple[Model, Batch]:
    """Returns `model` adapted to the stored `examples`, and those as validated NumPy arrays."""
    if adapt := get_optional_method(model, OptionalMethods.adapted_to):
        return adapt(examples)
    return model, jax.tree.map(np.asarray, examples)
