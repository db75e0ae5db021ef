"""A log of the files that this process opens, with the code that opened each.

An audit hook fills it. `import mcvae` installs the hook, since a user's module may read a file
when it is imported, long before any run starts.
"""

import contextlib
import math
import os
import stat
import sys
import threading
import traceback
from collections.abc import Collection
from types import ModuleType
from typing import Any, NamedTuple

type FileVersion = tuple[int, ...] | None
type _Stack = tuple[tuple[ModuleType, int], ...]

# Files of Python, of installed packages and of the system.
_SYSTEM_PREFIXES = ("/proc/", "/sys/", "/dev/", "/etc/", "/usr/share/", "/usr/lib/")
_LIBRARY_DIRECTORIES = frozenset({"site-packages", "dist-packages", "__pycache__"})
# Skipping their frames excludes the data files that mcvae reads through them.
_LIBRARY_PACKAGES = sys.stdlib_module_names | {"numpy", "PIL"}
# Modules that open files for internal use, regardless of the caller.
_INTERNAL_READERS = (
    "linecache",
    "importlib.metadata",
    "jax._src.compilation_cache",
    "matplotlib.font_manager",
)


class FileRead(NamedTuple):
    """One file that was opened for reading.

    Attributes:
        name: The path as passed to `open`, which may be relative.
        version: `get_file_version` at that time.
        epoch: `get_epoch` at that time, or infinity for a read during an import.
    """

    name: str
    version: FileVersion
    epoch: float


_reads: dict[tuple[_Stack, str], FileRead] = {}
_written_paths: set[str] = set()
_epoch = 0


def install_hook() -> None:
    """Installs the audit hook that fills the log."""
    sys.addaudithook(_handle_event)


def get_epoch() -> int:
    """Returns the number of calls of `end_epoch`."""
    return _epoch


def end_epoch(directory: str) -> None:
    """Marks the end of the run in `directory`, an absolute path, and drops reads of its files."""
    global _epoch
    _epoch += 1
    for key in list(_reads):
        if key[1].startswith(directory + os.sep):
            _reads.pop(key, None)


def find_reads(module_names: Collection[str], epoch: int, inherit: bool) -> dict[str, FileRead]:
    """Finds the files that the modules `module_names` have read and not written.

    Args:
        module_names: The names of the modules.
        epoch: The first epoch whose reads count.
        inherit: Whether to add the earlier reads of each call site that has read nothing since,
            and so may have cached them.

    Returns:
        The last read of each file, by absolute path.
    """
    modules = {sys.modules.get(name) for name in module_names}
    reads = [
        (call_site, path, read)
        for (stack, path), read in list(_reads.items())
        if (call_site := tuple(frame for frame in stack if frame[0] in modules))
        and path not in _written_paths
    ]
    active_sites = {call_site for call_site, _, read in reads if read.epoch >= epoch}
    return {
        path: read
        for call_site, path, read in reads
        if read.epoch >= epoch or (inherit and call_site not in active_sites)
    }


def get_file_version(path: str) -> FileVersion:
    """Returns a tuple that starts with the size of `path` and changes with any write to it.

    It is None if `path` is absent, and empty if it is not a regular file of the user's.
    """
    try:
        status, real_path = os.stat(path), os.path.realpath(path)
    except (OSError, ValueError):
        return None
    if not stat.S_ISREG(status.st_mode) or _is_system_path(real_path):
        return ()
    return status.st_size, status.st_mtime_ns, status.st_ctime_ns, status.st_ino


def _is_system_path(path: str) -> bool:
    return (
        path.startswith((*_SYSTEM_PREFIXES, os.path.dirname(os.__file__) + os.sep))
        and not path.startswith("/dev/shm/")
    ) or not _LIBRARY_DIRECTORIES.isdisjoint(path.split(os.sep))


def _handle_event(event: str, arguments: tuple[Any, ...]) -> None:
    if event != "open":
        return
    with contextlib.suppress(Exception):  # An exception would fail the caller's open().
        path = os.path.abspath(name := os.fsdecode(arguments[0]))  # A descriptor is a TypeError.
        if _is_system_path(path):
            return
        stack, is_import = _find_callers()
        if stack and arguments[2] & (os.O_WRONLY | os.O_RDWR):
            _written_paths.add(path)
        elif stack and (version := get_file_version(path)) != ():
            _reads.pop((stack, path), None)  # Keeps the log in chronological order.
            _reads[stack, path] = FileRead(name, version, math.inf if is_import else _epoch)


def _find_callers() -> tuple[_Stack, bool]:
    """Returns the frames below the nearest call by mcvae or import, and whether it is an import.

    A file that a script opens between calls of mcvae belongs to no run, and gets no frames. This
    is mcvae's only access to stack frames: an audit event does not identify its caller.
    """
    stack: list[tuple[ModuleType, int]] = []
    for frame, line_number in traceback.walk_stack(sys._getframe(2)):
        name = str(frame.f_globals.get("__name__"))
        package = name.partition(".")[0]
        if name.startswith(_INTERNAL_READERS):
            return (), False
        is_import = name == "importlib._bootstrap"
        attributes = getattr(sys.modules.get(package), "__dict__", ())
        if is_import or package == "mcvae" or "PART_OF_MCVAE" in attributes:
            return tuple(stack), is_import
        if name in sys.modules and package not in _LIBRARY_PACKAGES:
            stack.append((sys.modules[name], line_number))
    # A thread pool or a JAX callback has no mcvae frame.
    return (() if threading.current_thread() is threading.main_thread() else tuple(stack)), False
