"""The files that the user's code opened for a run: their record in config.json, and its check.

Some are opened only during the run, so a later command checks the recorded paths.
"""

import contextlib
import functools
import hashlib
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from mcvae._core import file_audit
from mcvae._core.file_audit import FileRead, FileVersion, get_file_version
from mcvae.runs.provenance import sources

# By path as opened: [digest, path from the code's directory]. An absent file has no digest.
type FileRecords = Mapping[str, Any]

MAX_UNTRUSTED_BYTES = 2**28

_digests: dict[tuple[str, FileVersion], str] = {}


def record_files(inputs: Mapping[str, str], epoch: int, workdir: Path) -> FileRecords:
    """Returns the `opened_files` of config.json: the files that a run's code has read.

    `inputs` names the run's modules, `epoch` is `file_audit.get_epoch()` at the run's start, and
    the files in `workdir` are excluded.
    """
    modules, records = sources.get_module_names(inputs), {}
    code_directory = sources.find_code_directory(modules)
    for path, read in file_audit.find_reads(modules, epoch, inherit=True).items():
        is_deleted = read.version is not None and not get_file_version(path)
        if is_deleted or Path(path).resolve().is_relative_to(workdir.resolve()):
            continue
        is_relative = not os.path.isabs(read.name) and os.path.abspath(read.name) == path
        # An edit during the run does not change what it has read.
        cached_digest = _digests.get((path, read.version)) if read.epoch >= epoch else None
        records[os.path.normpath(read.name) if is_relative else path] = [
            cached_digest or _compute_digest_as_read(path, read),
            None if is_relative else os.path.relpath(path, code_directory),
        ]
    return records


def find_changed_files(
    records: FileRecords, inputs: Mapping[str, str], max_bytes: float, only_opened: bool = False
) -> list[str]:
    """Compares recorded files with the current ones.

    Args:
        records: From `record_files`, or from an untrusted config.json.
        inputs: The run's current inputs, which name its modules.
        max_bytes: The limit on the total size of the files that are read only because `records`
            names them. A file beyond it counts as changed.
        only_opened: Whether to compare only the files that those modules have just opened.

    Returns:
        The keys of `records` whose files differ.
    """
    modules, changed = sources.get_module_names(inputs), []
    code_directory = sources.find_code_directory(modules)
    reads = file_audit.find_reads(modules, file_audit.get_epoch(), inherit=not only_opened)
    list_digests = functools.cache(lambda: {_compute_digest_as_read(*x) for x in reads.items()})

    def is_unchanged(path: str, expected: str | None) -> bool:
        nonlocal max_bytes
        if path in reads:
            return expected in (_compute_digest(path), _compute_digest_as_read(path, reads[path]))
        max_bytes -= (get_file_version(path) or (0,))[0]
        return max_bytes >= 0 and expected == _compute_digest(path)

    for name, (expected, relative_path) in records.items():
        # An absolute path is either written in the code, or moves with it.
        paths = {name, os.path.join(code_directory, relative_path) if relative_path else name}
        paths = set(map(os.path.abspath, paths))
        existing_paths = {path for path in paths if path in reads}
        if not only_opened:
            existing_paths = existing_paths or set(filter(os.path.exists, paths))
            # A file that a setting names may have moved alone.
            if not existing_paths and expected is not None and expected not in list_digests():
                changed.append(name)
        if not all(is_unchanged(path, expected) for path in existing_paths):
            changed.append(name)
    return changed


def _compute_digest_as_read(path: str, read: FileRead) -> str | None:
    """Returns the digest of `path`, or a distinct value if it was edited after `read`."""
    on_disk = _compute_digest(path)
    if on_disk == (_digests.get((path, read.version), "") if read.version else None):
        return on_disk
    return sources.compute_digest(f"{read.version} {on_disk}")


def _compute_digest(path: str) -> str | None:
    """Returns None unless `path` is a readable regular file. It reads no more than its size."""
    if (version := get_file_version(path)) and (path, version) not in _digests:
        hasher = hashlib.sha256()
        with contextlib.suppress(OSError), open(path, "rb") as file:
            for start in range(0, version[0], 2**20):
                hasher.update(file.read(min(2**20, version[0] - start)))
            _digests[path, version] = hasher.hexdigest()[:16]
    return _digests.get((path, version))
