"""The only module that reads the stack frame of `SVI.init`.

SVI stores only the parameters and mutable state that it finds in the traces of the model and guide.
It passes neither to the loss at initialization, and only reads `loss.multi_sample_guide`, between
tracing the two. Without the frame, users would have to wrap their guide.
"""

import inspect
import sys
from typing import Any

import numpyro.infer

_LOCALS = "self", "args", "kwargs", "guide_trace", "init_guide_params", "model_seed", "guide_seed"


def verify_svi_init() -> None:
    """Raises RuntimeError unless `SVI.init` has `_LOCALS` and reads `multi_sample_guide`."""
    code = inspect.unwrap(numpyro.infer.SVI.init).__code__
    names = {*code.co_varnames, *code.co_cellvars, *code.co_names, *code.co_consts}
    if missing := sorted({*_LOCALS, "multi_sample_guide"} - names):
        raise RuntimeError(
            f"SVI.init of NumPyro {numpyro.__version__} does not use {missing}, so it cannot store "
            "an estimator's state or controls; use an estimator that has none, such as rloo"
        )


def get_svi_init_locals() -> dict[str, Any] | None:
    """Returns the `_LOCALS` of `SVI.init` if it is the caller of the caller, and otherwise None."""
    frame = sys._getframe(2)
    if frame.f_code is not inspect.unwrap(numpyro.infer.SVI.init).__code__:
        return None
    if missing := sorted(set(_LOCALS) - set(frame.f_locals)):
        raise RuntimeError(f"SVI.init of NumPyro {numpyro.__version__} has not yet set {missing}")
    return {name: frame.f_locals[name] for name in _LOCALS}
