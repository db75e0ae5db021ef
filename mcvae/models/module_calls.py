"""Calls a built-in or user-defined Linen module as a pure function."""

import inspect
from typing import Any

import flax.linen as nn
from jax import Array

from mcvae._core.errors import UsageError


def init_module(module: nn.Module, key: Array, *inputs: Any, **kwargs: Any) -> tuple[Any, Any]:
    """Returns the (output, params) of `module`, which must have no other variable collection."""
    rngs = {"params": key, "dropout": key}
    output, variables = module.init_with_output(rngs, *inputs, **_filter_args(module, True, kwargs))
    if collections := sorted(set(variables) - {"params"}):
        raise UsageError(
            f"{type(module).__name__} has the variables {collections[0]!r}. BatchNorm couples the "
            "examples of a batch, which biases score estimators; use LayerNorm or GroupNorm"
        )
    return output, variables.get("params", {})


def call_module(
    module: nn.Module, params: Any, x: Any, key: Array | None = None, **kwargs: Any
) -> Any:
    """Applies `module` to `x`: in training mode given a dropout `key`, else in evaluation mode."""
    rngs = None if key is None else {"dropout": key}
    kwargs = _filter_args(module, key is not None, kwargs)
    return module.apply({"params": params}, x, rngs=rngs, **kwargs)


def has_parameter(module: nn.Module, name: str) -> bool:
    """Returns whether the `__call__` of `module` has a parameter called `name`."""
    return name in inspect.signature(module.__call__).parameters


def _filter_args(module: nn.Module, training: bool, kwargs: dict[str, Any]) -> dict[str, Any]:
    """Returns the mode flags and `kwargs` that `module` accepts and that are not None."""
    kwargs = {"train": training, "training": training, "deterministic": not training, **kwargs}
    return {name: x for name, x in kwargs.items() if x is not None and has_parameter(module, name)}
