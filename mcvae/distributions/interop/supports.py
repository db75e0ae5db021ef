"""The bounds of a wrapped distribution's support, and of its parameters."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.lax import stop_gradient

from mcvae._core.derivative_guards import forbid_derivative_in, raise_error_if, verify_derivative_in
from mcvae._core.numerics import Shape
from mcvae.distributions.interop.bijections import Bijection
from mcvae.distributions.interop.introspection import is_numpyro, iterate_components

# Distrax declares neither its supports nor its parameter ranges. Strings are attribute names.
_SUPPORT_BOUNDS = {
    "Uniform": ("low", "high"),
    "Clipped": ("minimum", "maximum"),
    "Deterministic": ("loc", "loc"),
    "Delta": ("v", "v"),
    "Beta": (0.0, 1.0),
    "Dirichlet": (0.0, 1.0),
    "Gamma": (0.0, np.inf),
}
# The private attributes hold the arguments as passed. The properties broadcast or convert them.
_DISTRAX_RANGES = {
    **dict.fromkeys(("_scale", "_concentration", "_rate", "_alpha", "_beta"), (0, np.inf)),
    **dict.fromkeys(("_loc", "_logits"), (-np.inf, np.inf)),
    "_probs": (0, 1),
}


def refuse_variable_support(
    log_q: Array, dist: Any, base: Any, layers: Sequence[Bijection], base_draw: Array
) -> Array:
    """Returns `log_q`, whose derivative raises an error if a parameter changes the support.

    `dist` decomposes into `base` and `layers`, and `base_draw` gives the shape of a draw of `base`.
    The bounds of `base` are checked while tracing. Whether `layers` change the images of the bounds
    depends on the parameter values, so that is checked at run time.
    """
    message = (
        f"the support of this {type(dist).__name__} depends on a parameter, so its score gives a "
        "biased gradient; use pathwise or iwae, or make the bounds constant"
    )
    bounds = list(_iterate_support_bounds(base))
    log_q = forbid_derivative_in([x for pair in bounds for x in pair], log_q, message)
    if not bounds:  # An affine layer maps an unbounded support to itself.
        layers = list(itertools.dropwhile(lambda layer: layer.is_affine, layers))
    if not layers:
        return log_q

    def map_bounds(base_draw: Array) -> Array:
        images = [jnp.zeros_like(base_draw) + x for x in (bounds or [(-np.inf, np.inf)])[0]]
        for layer in layers:
            images = [layer.forward(image)[0] for image in images]
        return jnp.stack(images)

    closed_jaxpr = jax.make_jaxpr(map_bounds)(base_draw)
    if not any(isinstance(const, jax.core.Tracer) for const in closed_jaxpr.consts):
        return log_q
    jaxpr, inputs = closed_jaxpr.jaxpr, [*closed_jaxpr.consts, stop_gradient(base_draw)]

    def verify_bounds(values: Sequence[Array], is_differentiated: Sequence[bool]) -> Array:
        rng = np.random.default_rng(0)
        perturbed = [
            x + (1 + jnp.abs(x)) * rng.uniform(0.1, 0.2, x.shape).astype(x.dtype) if varies else x
            for x, varies in zip(values, is_differentiated, strict=True)
        ]
        (before,), (after,) = (
            jax.core.eval_jaxpr(jaxpr, consts[:-1], consts[-1]) for consts in (values, perturbed)
        )
        is_finite = jnp.isfinite(before) & jnp.isfinite(after)
        return raise_error_if(is_finite & ~jnp.isclose(before, after, 1e-4, 1e-5), message)

    return verify_derivative_in(inputs, log_q, verify_bounds)


def has_valid_parameters(dist: Any, batch_shape: Shape) -> Array:
    """Returns, per example of `batch_shape`, whether all parameters of `dist` are in range."""
    is_valid, rank = jnp.ones(batch_shape, bool), len(batch_shape)
    for component in iterate_components(dist):
        for value, (low, high) in _iterate_parameter_ranges(component):
            in_range = jnp.asarray((value >= low) & (value <= high))  # False for NaN.
            # A parameter that all examples share has no example axes.
            is_batched = in_range.shape[:rank] == batch_shape == component.batch_shape[:rank]
            is_batched &= in_range.ndim >= len(component.batch_shape) + len(component.event_shape)
            is_valid &= in_range.reshape(*batch_shape, -1).all(-1) if is_batched else in_range.all()
    return is_valid


def _iterate_parameter_ranges(dist: Any) -> Iterator[tuple[Any, tuple[Any, Any]]]:
    """Yields each parameter of `dist`, with its (minimum, maximum)."""
    ranges: dict[str, Any] = _DISTRAX_RANGES
    if is_numpyro(dist):
        constraints = dist.arg_constraints.items()
        ranges = {name: _get_bounds(x) or (-np.inf, np.inf) for name, x in constraints}
    elif type(dist).__module__.startswith("distrax."):
        for name in ranges.keys() - vars(dist).keys():
            if hasattr(type(dist), name.removeprefix("_")):
                raise RuntimeError(f"unsupported Distrax: {type(dist).__name__} has no `{name}`")
    for name, value in vars(dist).items():
        if name in ranges and isinstance(value, jax.Array | np.ndarray | float | int):
            yield value, ranges[name]


def _iterate_support_bounds(dist: Any) -> Iterator[tuple[Any, Any]]:
    """Yields (minimum, maximum) of the support of each bounded component of `dist`."""
    for component in iterate_components(dist):
        names = [cls.__name__ for cls in type(component).__mro__]
        if entries := [_SUPPORT_BOUNDS[name] for name in names if name in _SUPPORT_BOUNDS]:
            low, high = (getattr(component, x) if isinstance(x, str) else x for x in entries[0])
            yield low, high
        elif is_numpyro(component) and (bounds := _get_bounds(component.support)):
            yield bounds


def _get_bounds(constraint: Any) -> tuple[Any, Any] | None:
    """Returns (minimum, maximum) of NumPyro's `constraint`, or None if it is unbounded."""
    from numpyro.distributions import constraints

    while isinstance(constraint, constraints.independent):
        constraint = constraint.base_constraint
    if isinstance(constraint, type(constraints.simplex)):
        return 0.0, 1.0
    is_interval = isinstance(constraint, constraints.interval)  # Fails if attributes are renamed.
    has_low = is_interval or hasattr(constraint, "lower_bound")
    has_high = is_interval or hasattr(constraint, "upper_bound")
    low = constraint.lower_bound if has_low else -np.inf
    high = constraint.upper_bound if has_high else np.inf
    return (low, high) if has_low or has_high else None
