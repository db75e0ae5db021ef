"""The devices that one run is distributed over, on one host or several."""

import functools
import ipaddress
import re
import socket
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from mcvae._core.errors import UsageError
from mcvae._core.jaxlib_check import check_jaxlib
from mcvae.training.compilation import CompiledFunction, compile_function

_NO_BACKEND = re.compile("Unknown backend|libtpu.so: cannot open|not in the list of known backends")


class Devices:
    """Replicates data and parameters on every device, and shards batches and particles."""

    def __init__(self, devices: Sequence[Any] | None = None) -> None:
        check_jaxlib()
        default = jax.default_device.value  # Set by `with jax.default_device(...)`.
        devices = devices or ([default] if isinstance(default, jax.Device) else jax.devices())
        self.device_list = list(devices)
        mesh = Mesh(np.array(self.device_list), ("split",))
        self._replicated = NamedSharding(mesh, PartitionSpec())
        self._sharded = NamedSharding(mesh, PartitionSpec("split"))
        self._multihost = not self._replicated.is_fully_addressable

    def __str__(self) -> str:
        device = self.device_list[0]
        kind = "" if device.device_kind == device.platform else f" ({device.device_kind})"
        return f"{len(self.device_list)} x {device.platform}{kind}"

    def put(self, tree: Any) -> Any:
        """Replicates the arrays of `tree`, which every host must hold, on every device."""
        if not self._multihost:
            return jax.device_put(tree, self._replicated)

        def replicate(x: Any) -> jax.Array:
            if isinstance(x, jax.Array) and x.sharding == self._replicated:
                return x
            array = np.asarray(x)
            return jax.make_array_from_callback(array.shape, self._replicated, array.__getitem__)

        return jax.tree.map(replicate, tree)

    def shard(self, tree: Any) -> Any:
        """Shards the first axis of the arrays of `tree` over the devices. Call it inside jit."""
        return (
            jax.lax.with_sharding_constraint(tree, self._sharded)
            if len(self.device_list) > 1
            else tree
        )

    def compile(
        self, function: Callable[..., Any], *arguments: Any, **options: Any
    ) -> CompiledFunction:
        """Returns `compile_function` of `function`, with its outputs on every device."""
        options["out_shardings"] = self._replicated
        return compile_function(function, arguments, self.put, **options)

    def jit(
        self, function: Callable[..., Any], static_count: int = 0, **options: Any
    ) -> Callable[..., Any]:
        """Returns `function`, compiled on demand. Its first `static_count` arguments are static."""
        compiled: dict[Any, CompiledFunction] = {}

        def call(*arguments: Any) -> Any:
            static, dynamic = arguments[:static_count], self.put(arguments[static_count:])
            leaves, structure = jax.tree.flatten(dynamic)
            if (key := (static, structure, *map(jax.typeof, leaves))) not in compiled:
                bound = functools.partial(function, *static)
                compiled[key] = self.compile(bound, *dynamic, **options)
            return compiled[key](*dynamic)

        return call

    def broadcast_from_first_host(self, tree: Any) -> Any:
        """Returns the first host's value of `tree`, on every host."""
        return multihost_utils.broadcast_one_to_all(tree) if self._multihost else tree

    def all_reduce_max(self, value: int) -> int:
        """Returns the maximum of `value` over the hosts."""
        return int(multihost_utils.process_allgather(value).max()) if self._multihost else value


def select_platform(platform: str | None) -> None:
    """Initializes JAX on `platform`, or raises `UsageError`. There is no fallback."""
    if platform == "cpu":
        jax.config.update("jax_platforms", "cpu")
    elif platform:
        jax.config.update("jax_platform_name", platform)
    try:
        jax.devices(platform)
    except RuntimeError as error:
        if _NO_BACKEND.search(str(error)):
            raise UsageError(
                f"`platform={platform}`: JAX finds no such device; install JAX's build for it"
            ) from None
        raise UsageError(f"JAX could not start: {' '.join(str(error).split())}") from error


def initialize_distributed(
    coordinator: str, num_processes: int | None, process_id: int | None
) -> None:
    """Connects to the `coordinator` at host:port or, with "auto", that of the detected cluster."""
    # The preemption service would intercept SIGTERM, and the run would not save a checkpoint.
    jax.config.update("jax_enable_preemption_service", False)
    if coordinator == "auto":
        jax.distributed.initialize()
        return
    if num_processes is None or process_id is None or not 0 <= process_id < num_processes:
        raise UsageError(
            "`coordinator=HOST:PORT` needs `num_processes`, and a `process_id` below it; "
            f"got {num_processes} and {process_id}"
        )
    if process_id == 0:
        _check_reachable(coordinator.rpartition(":")[0])
    jax.distributed.initialize(
        coordinator,
        num_processes,
        process_id,
        cluster_detection_method="deactivate",
        coordinator_bind_address=coordinator,
    )


def _check_reachable(host: str) -> None:
    """Raises if `host` is this machine's name and resolves to loopback, as it does on Debian."""
    if host == "localhost" or host.partition(".")[0] != socket.gethostname().partition(".")[0]:
        return
    if ipaddress.ip_address(address := socket.gethostbyname(host)).is_loopback:
        raise UsageError(
            f"`coordinator` names {host}, which resolves to {address}, so other hosts could not "
            "reach it; pass this machine's IP address, or localhost"
        )
