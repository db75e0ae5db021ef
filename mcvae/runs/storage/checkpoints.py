"""Checkpoints of a train state, as named arrays and JSON. Nothing is pickled."""

import itertools
import json
import os
import re
import shutil
import tempfile
import zlib
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np

from mcvae._core.errors import UsageError, emit_run_warning
from mcvae.runs.storage import migrations
from mcvae.runs.storage.checksummed_files import CorruptFileError
from mcvae.training.step import TrainState

_BEST_PREFIX = "best."
_OVERHEAD_BYTES_PER_ARRAY = 2**13


class Checkpoint(NamedTuple):
    """A train state, the trainer's JSON `progress`, and the best state of early stopping."""

    state: TrainState
    progress: dict[str, Any]
    best_state: TrainState | None = None


def list_saved_steps(directory: Path) -> list[int]:
    """Returns the steps saved in `directory`. Only a complete checkpoint has a numeric name."""
    names = (path.name for path in directory.glob("checkpoints/*/"))
    return sorted(int(name) for name in names if re.fullmatch("0|[1-9][0-9]*", name))


def save_checkpoint(directory: Path, checkpoint: Checkpoint) -> None:
    """Adds `checkpoint` to the run `directory`, and deletes all but the last two."""
    from mcvae.runs.storage import orbax_io  # Importing Orbax takes a second.

    step, root = int(checkpoint.state.step), directory.absolute() / "checkpoints"
    if step in list_saved_steps(directory):
        return
    arrays = flatten_state(checkpoint.state)
    arrays |= {_BEST_PREFIX + name: x for name, x in flatten_state(checkpoint.best_state).items()}
    metadata = {"format_version": migrations.FORMAT_VERSION, **checkpoint.progress}
    metadata["checksum"] = compute_checksum(arrays, metadata)
    try:
        root.mkdir(exist_ok=True)
        _remove_incomplete_checkpoints(root)
        # A full disk or quota fails this probe. Inside Orbax it would also print tracebacks.
        with tempfile.TemporaryFile(dir=root) as probe:
            probe.writelines(bytes(x.nbytes + _OVERHEAD_BYTES_PER_ARRAY) for x in arrays.values())
        orbax_io.write_arrays(root, step, arrays, metadata)
    except (OSError, ValueError) as error:
        _remove_incomplete_checkpoints(root)
        raise OSError(
            f"could not save step {step} in {root}: {error}. "
            "Any earlier checkpoint is intact, and the same command resumes from it"
        ) from error


def restore_checkpoint(
    directory: Path, template: TrainState, quarantine: bool = False
) -> Checkpoint | None:
    """Reads the last valid checkpoint, and emits a `RunWarning` for each later, corrupt one.

    Args:
        directory: The run directory.
        template: A state with the expected shapes and dtypes.
        quarantine: Whether to rename the corrupt ones, so that their steps can be saved again.

    Returns:
        The checkpoint as NumPy arrays, or None if `directory` has none.
    """
    errors: dict[Path, CorruptFileError] = {}
    for step in reversed(list_saved_steps(directory)):
        try:
            checkpoint = _read_checkpoint(path := directory / "checkpoints" / str(step), template)
        except CorruptFileError as error:
            errors[path] = error
            continue
        for path, cause in errors.items():
            emit_run_warning(f"{cause}; using step {step}")
            if quarantine:
                names = (path.with_suffix(f".damaged-{n}") for n in itertools.count(1))
                path.rename(next(name for name in names if not name.exists()))
        return checkpoint
    for cause in errors.values():
        raise CorruptFileError(f"{cause}; no earlier one is valid, so choose another `workdir`")
    return None


def flatten_state(state: TrainState | None) -> dict[str, Any]:
    """Returns the leaves of `state`, keyed by their dotted paths."""
    leaves = jax.tree.leaves_with_path(state)
    return {jax.tree_util.keystr(path, simple=True, separator="."): x for path, x in leaves}


def compute_checksum(arrays: dict[str, Any], metadata: dict[str, Any]) -> int:
    """Returns the CRC-32 of `metadata`, and of the name, dtype, shape and bytes of `arrays`."""
    checksum = zlib.crc32(json.dumps(metadata, sort_keys=True).encode())
    for name in sorted(arrays):
        x = np.asarray(arrays[name])
        checksum = zlib.crc32(f"{name} {x.dtype} {x.shape}".encode(), checksum)
        checksum = zlib.crc32(x.ravel().view(np.uint8).data, checksum)
    return checksum


def _read_checkpoint(path: Path, template: TrainState) -> Checkpoint:
    """Reads the checkpoint at `path`, verifies its checksum if it has one, and migrates it."""
    from mcvae.runs.storage import orbax_io

    try:
        arrays, metadata = orbax_io.read_arrays(path.absolute())
        checksum = metadata.pop("checksum", None)
        if checksum is not None and checksum != compute_checksum(arrays, metadata):
            raise CorruptFileError("its checksum differs")
        version, progress = metadata["format_version"], migrations.migrate_progress(metadata)
    except MemoryError:
        raise
    except Exception as error:  # Corrupt metadata can raise any exception.
        # Orbax does not distinguish an unreadable file from a corrupt one.
        if not all(os.access(file, os.R_OK) for file in (path, *path.rglob("*"))):
            raise PermissionError(f"no permission to read the checkpoint {path}") from error
        cause = str(error).partition("\n")[0][:100]
        raise CorruptFileError(f"cannot read the checkpoint {path}: {cause}") from error
    names = [name for name in arrays if name.startswith(_BEST_PREFIX)]
    best_arrays = {name.removeprefix(_BEST_PREFIX): arrays.pop(name) for name in names}
    best_state = _unflatten_state(path, best_arrays, version, template) if names else None
    return Checkpoint(_unflatten_state(path, arrays, version, template), progress, best_state)


def _unflatten_state(
    path: Path, arrays: dict[str, Any], version: int, template: TrainState
) -> TrainState:
    expected, message = flatten_state(template), f"the checkpoint {path} does not fit the model"
    arrays = migrations.migrate_arrays(arrays, version, expected)
    if unmatched := sorted(set(arrays) ^ set(expected)):
        raise UsageError(f"{message}: only one of them has {unmatched[0]}")
    for name, leaf in expected.items():
        if (shape := np.shape(arrays[name])) != leaf.shape:
            raise UsageError(f"{message}: {name} has shape {shape}, not {leaf.shape}")
    leaves = [np.asarray(arrays[name], leaf.dtype) for name, leaf in expected.items()]
    return jax.tree.unflatten(jax.tree.structure(template), leaves)


def _remove_incomplete_checkpoints(root: Path) -> None:
    for path in root.glob("*.orbax-checkpoint-tmp*"):
        shutil.rmtree(path, ignore_errors=True)
