"""Refuses the jaxlib releases that compile wrong results for CPU.

They fuse a product with the sum that follows it wrongly, and return 0, 1e30 or uninitialized
memory. requirements.txt excludes them, but some GPU images come with one.
"""

import jax
import jaxlib.version

from mcvae._core.errors import UsageError

FAULTY_RELEASES = ("0.10.2", "0.11.0", "0.11.1", "0.11.2", "0.12.0")


def check_jaxlib() -> None:
    """Raises `UsageError` if jaxlib is in `FAULTY_RELEASES` and the default device is a CPU."""
    version = jaxlib.version.__version__
    if ".".join(version.split(".")[:3]) not in FAULTY_RELEASES:
        return
    device = jax.default_device.value or jax.default_backend()
    if (device if isinstance(device, str) else device.platform) == "cpu":
        raise UsageError(
            f"jaxlib {version} compiles some sums wrongly on CPU; upgrade jax and jaxlib to 0.12.2 "
            "or later, or run on a GPU"
        )
