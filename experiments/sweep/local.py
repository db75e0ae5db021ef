"""Runs a sweep on this machine, with one process per core or one thread per accelerator."""

import concurrent.futures
import contextlib
import math
import multiprocessing
import os
import queue
import signal
import threading
import traceback
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax

from mcvae.runs import signals
from mcvae.runs.lifecycle import Job

from ..cli import flags, messages, process
from ..cli import jobs as cli_jobs

type Errors = dict[Path, str]  # Error messages by run directory.


def execute_jobs(jobs: Sequence[Job], launch: flags.LaunchOptions, workdir: Path) -> Errors:
    """Runs `jobs`, and returns the errors of those that failed."""
    devices, groups = jax.devices(), cli_jobs.group_by_setup(jobs)
    uses_processes = devices[0].platform == "cpu" and len(devices) == 1
    workers: list[Any]
    if uses_processes:
        cores = sorted(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else []
        count = min(launch.workers or len(cores) or os.cpu_count() or 1, len(jobs))
        workers = [_ProcessWorker(cores[index::count], launch.cache) for index in range(count)]
    else:
        workers = [_DeviceWorker(device) for device in devices[: launch.workers]]

    # A pack is a list of jobs that run as one vmapped program.
    pending_packs: queue.SimpleQueue[Sequence[Job]] = queue.SimpleQueue()
    max_pack_size = 1 if uses_processes else launch.pack
    workers_per_group = math.ceil(len(workers) / len(groups))
    for group in groups:
        pack_count = max(workers_per_group, math.ceil(len(group) / max_pack_size))
        for index in range(min(pack_count, len(group))):
            pending_packs.put(group[index::pack_count])
    errors: Errors = {}

    def consume_packs(worker: Any) -> None:
        with contextlib.closing(worker), contextlib.suppress(queue.Empty, signals.SignalExit):
            while not signals.get_received_signal():
                pack = pending_packs.get_nowait()
                error = worker.run_pack(pack)
                if error and len(pack) > 1:  # Retry separately, so that only the faulty job fails.
                    for job in pack:
                        pending_packs.put([job])
                    continue
                for job in pack:
                    if error:
                        errors[job.workdir] = error
                    line = f"{job.workdir.name}: {'failed' if error else 'ended'}\n"
                    print(line, end="", flush=True)  # One write, so that threads do not interleave.

    # Wait for child processes to save their checkpoints. A thread defers signals while it trains.
    deferral = signals.defer_signals() if uses_processes else contextlib.nullcontext()
    with deferral, concurrent.futures.ThreadPoolExecutor(len(workers)) as executor:
        futures = [executor.submit(consume_packs, worker) for worker in workers]
        while concurrent.futures.wait(futures, 0.1).not_done:
            signals.exit_if_idle()
            if signals.get_received_signal():
                for worker in workers:
                    worker.terminate()
        for future in futures:
            future.result()
    return errors


def try_execute_pack(pack: Sequence[Job], devices: Sequence[Any]) -> str | None:
    """Runs the jobs of `pack` on `devices`, and returns the error message if they fail."""
    try:
        cli_jobs.execute_jobs(pack, devices, verbose=False)
    except Exception as error:
        if messages.is_bug(error):
            traceback.print_exc()
        return messages.format_error(error)
    return None


class _DeviceWorker:
    """Runs packs on one device in the calling thread, whose training loop checks for signals."""

    def __init__(self, device: Any) -> None:
        self._device = device

    def run_pack(self, pack: Sequence[Job]) -> str | None:
        with jax.default_device(self._device):
            return try_execute_pack(pack, [self._device])

    def terminate(self) -> None:
        pass

    close = terminate


class _ProcessWorker:
    """A child process pinned to `cores`. It reuses compiled programs, and restarts if it exits."""

    def __init__(self, cores: list[int], use_cache: bool) -> None:
        self._arguments = cores, use_cache
        self._child: Any = None

    def run_pack(self, pack: Sequence[Job]) -> str | None:
        if self._child is None:
            context = multiprocessing.get_context("spawn")
            self._pipe, child_pipe = context.Pipe()
            child = context.Process(target=_serve_packs, args=(child_pipe, *self._arguments))
            # The child inherits this mask, so Ctrl-C reaches it only through `terminate`.
            signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT})
            child.start()
            child_pipe.close()
            self._child = child
        try:
            self._pipe.send(pack)
            return self._pipe.recv()
        except (EOFError, OSError):
            child = self._child
            self.close()
            signals.raise_if_signaled()
            return f"its process ended with status {child.exitcode}"

    def terminate(self) -> None:
        if child := self._child:
            child.terminate()

    def close(self) -> None:
        if self._child is not None:
            self._pipe.close()
            self._child.join()
            self._child = None


def _serve_packs(pipe: Any, cores: list[int], use_cache: bool) -> None:
    if cores:
        os.sched_setaffinity(0, cores)
    threading.Thread(target=_terminate_after_parent, daemon=True).start()
    signals.install_exit_handlers()
    with messages.shorten_warnings(), contextlib.suppress(EOFError, BrokenPipeError):
        process.configure_jax("cpu", use_cache)
        while True:
            pipe.send(try_execute_pack(pipe.recv(), jax.devices()))


def _terminate_after_parent() -> None:
    multiprocessing.parent_process().join()  # type: ignore[union-attr]
    os.kill(os.getpid(), signal.SIGTERM)
