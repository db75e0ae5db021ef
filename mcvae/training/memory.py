"""Checks from shapes alone that a job can fit in memory.

The estimates are lower bounds, so a job that would fit is never rejected.
"""

import contextlib
import contextvars
import math
import os
import resource
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
from jax.extend.core import Jaxpr, jaxprs_in_params

from mcvae._core.errors import UsageError

# XLA fuses elementwise operations, but materializes the inputs and outputs of these.
_UNFUSED = ("mcvae_product", "dot_general", "conv_general_dilated", "scan", "sort", "cumsum")

_limit_override = contextvars.ContextVar[float | None]("memory_limit", default=None)


@contextlib.contextmanager
def override_limit(limit_bytes: float) -> Iterator[None]:
    """Sets the limit to `limit_bytes`, for jobs that will run on another machine."""
    token = _limit_override.set(limit_bytes)
    try:
        yield
    finally:
        _limit_override.reset(token)


def check_limit(subject: str, required_bytes: float, settings: str) -> None:
    """Raises if `subject` needs more bytes than a device has, and advises lowering `settings`."""
    device_limit = (jax.local_devices()[0].memory_stats() or {}).get("bytes_limit")
    limit = _limit_override.get() or device_limit or _get_host_limit()
    if required_bytes > limit:
        raise UsageError(
            f"{subject} needs at least {required_bytes / 2**30:,.1f} GiB of memory, which exceeds "
            f"the limit of {limit / 2**30:,.1f} GiB; lower {settings}"
        )


def count_bytes(tree: Any) -> int:
    """Returns the total bytes of the arrays, or abstract arrays, in `tree`."""
    arrays = (x for x in jax.tree.leaves(tree) if hasattr(x, "dtype"))
    return sum(math.prod(x.shape) * x.dtype.itemsize for x in arrays)


def get_max_array_bytes(jaxpr: Jaxpr) -> int:
    """Returns the size in bytes of the largest array that `jaxpr` must materialize."""
    sizes = [0]
    for eqn in jaxpr.eqns:
        sizes += map(get_max_array_bytes, jaxprs_in_params(eqn.params))
        if eqn.primitive.name in _UNFUSED:
            sizes += (count_bytes(variable.aval) for variable in (*eqn.invars, *eqn.outvars))
    return max(sizes)


def _get_host_limit() -> int:
    """Returns the minimum of physical memory, `ulimit -v`, `ulimit -d` and the cgroup limit."""
    limits = [os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")]
    limits += [resource.getrlimit(kind)[0] for kind in (resource.RLIMIT_AS, resource.RLIMIT_DATA)]
    with contextlib.suppress(OSError, ValueError):  # The file contains "max" if unlimited.
        limits.append(int(Path("/sys/fs/cgroup/memory.max").read_text()))
    return min(limit for limit in limits if limit > 0)
