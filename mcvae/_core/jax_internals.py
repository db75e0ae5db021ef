"""Every read of JAX's undocumented attributes and source layout.

No read has a fallback, so a renamed attribute raises. tests/jaxpr_analysis checks the source paths.
"""

import os
from typing import Any

import jax
from jax.extend.core import Jaxpr, JaxprEqn

JAX_DIRECTORY = os.path.dirname(jax.__file__) + os.sep
# Path prefixes of JAX's special functions, linear algebra and interpolation.
NUMERICAL_MODULES = tuple(
    os.path.join(JAX_DIRECTORY, "_src", *name.split("/"))
    for name in (
        *("scipy/special", "scipy/linalg", "scipy/ndimage", "scipy/stats/truncnorm"),
        *("numpy/linalg", "lax/linalg", "lax/erf", "image/", "third_party/"),
    )
)


def get_call_sites(eqn: JaxprEqn) -> list[tuple[str, str]]:
    """Returns the (path, function name) pairs that JAX recorded for `eqn`, innermost first."""
    traceback: Any = eqn.source_info.traceback
    return [(x.file_name, x.function_name) for x in traceback.frames] if traceback else []


def get_scope_names(eqn: JaxprEqn) -> list[str]:
    """Returns the names of the `jax.named_scope` blocks and transformations around `eqn`."""
    return [scope.name for scope in eqn.source_info.name_stack.stack]


def get_source_function(jaxpr: Jaxpr) -> tuple[str, str]:
    """Returns the (path, name) of the function that was traced to `jaxpr`. The path may be ""."""
    return jaxpr.debug_info.func_filename or "", jaxpr.debug_info.func_name


def has_hidden_inputs(stablehlo: str) -> bool:
    """Returns whether an executable holds callbacks or hoisted constants that `stablehlo` omits."""
    return "callback" in stablehlo or "jax.const" in stablehlo
