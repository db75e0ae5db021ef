"""Writes and reads named NumPy arrays through Orbax's public API."""

import asyncio
import contextlib
import logging
import shutil
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np
import orbax.checkpoint as ocp
from etils import epath

_MAX_CHECKPOINTS = 2


class _NumpyHandler(ocp.type_handlers.NumpyHandler):
    """Waits for every read before raising an error.

    Orbax closes its event loop at the first error, and each pending read then prints a traceback.
    """

    async def deserialize(self, infos: Sequence[Any], args: Any = None) -> list[Any]:
        deserialize = super().deserialize
        reads = [asyncio.create_task(deserialize([info])) for info in infos]
        await asyncio.gather(*reads, return_exceptions=True)
        return [read.result()[0] for read in reads]


def write_arrays(root: Path, step: int, arrays: dict[str, Any], metadata: dict[str, Any]) -> None:
    """Saves `arrays` and `metadata` as checkpoint `step` in `root`, and deletes old checkpoints."""
    host = jax.process_index()  # One host saves, since all hold the state.
    single_host = ocp.options.MultiprocessingOptions(primary_host=host, active_processes={host})
    handler = ocp.PyTreeCheckpointHandler(use_zarr3=False, multiprocessing_options=single_host)
    options = ocp.CheckpointManagerOptions(
        max_to_keep=_MAX_CHECKPOINTS,
        enable_async_checkpointing=False,
        create=False,
        multiprocessing_options=single_host,
    )
    args = ocp.args.PyTreeSave({name: np.asarray(x) for name, x in arrays.items()})
    # After a failed save, Orbax's pending writes must not mask the error by failing the cleanup.
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        # Orbax treats a path as a glob pattern, and under run[1] would miss its own files.
        (link := Path(scratch, "checkpoints")).symlink_to(root)
        with ocp.CheckpointManager(link, options=options, item_handlers=handler) as manager:
            manager.save(step, args=args, force=True, custom_metadata=metadata)


def read_arrays(path: Path) -> tuple[dict[str, np.ndarray], Any]:
    """Returns the arrays and the custom metadata of the checkpoint at the absolute `path`."""
    registry = ocp.type_handlers.create_type_handler_registry((np.ndarray, _NumpyHandler()))
    with contextlib.ExitStack() as stack:
        # Orbax also logs the errors that it raises, which would repeat the caller's warning.
        logging.getLogger("absl").addFilter(reject_all := lambda record: False)
        stack.callback(logging.getLogger("absl").removeFilter, reject_all)
        handler = ocp.PyTreeCheckpointHandler(type_handler_registry=registry)
        stack.callback(handler.close)
        metadata, item = ocp.metadata.get_step_metadata(path), epath.Path(path)
        if isinstance(metadata.item_handlers, dict):  # Format 1 did not use a CheckpointManager.
            item /= ocp.checkpoint_manager.DEFAULT_ITEM_NAME
        elif not ocp.type_handlers.is_ocdbt_checkpoint(item):
            # Under a path such as run[1], format 1's store was never merged. Merge a copy.
            item = epath.Path(stack.enter_context(tempfile.TemporaryDirectory()))
            shutil.copytree(path, item, dirs_exist_ok=True)
            handler.finalize(item)
        return handler.restore(item), metadata.custom_metadata
