"""Stops the process on a signal: immediately, or after the current block of steps and its save.

Files are written atomically, so no cleanup is needed outside `defer_signals`.
"""

import contextlib
import os
import signal
import threading
import time
from collections.abc import Iterator
from typing import Any

STOP_MESSAGE = "Stopped. Run the same command to resume."

_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)
_REPEAT_SECONDS = 1.0  # `timeout` and `make` deliver one Ctrl-C twice.

_received_signal = 0
_received_time = 0.0
_deferring_threads: list[int] = []  # One entry per open `defer_signals`.
_has_exit_handlers = False


class SignalExit(SystemExit):
    """A signal ended the run. The exit status is 128 plus the signal's number."""

    def __init__(self, code: int) -> None:
        super().__init__(code)
        self.signal = code - 128


def get_received_signal() -> int:
    """Returns the number of the first signal received, or 0."""
    return _received_signal


def raise_if_signaled(number: int | None = None) -> None:
    """Raises `SignalExit` if `number` is nonzero. It defaults to this process's received signal."""
    if number := _received_signal if number is None else number:
        raise SignalExit(128 + number)


def install_exit_handlers() -> None:
    """Makes SIGINT and SIGTERM exit this process without raising an exception.

    An exception from a handler may be swallowed, or crash a library during its import. Python
    runs no handler while XLA compiles, so a thread also listens for the signals.
    """
    global _has_exit_handlers
    _has_exit_handlers = True
    reader, writer = os.pipe()
    os.set_blocking(writer, False)
    signal.set_wakeup_fd(writer)

    def listen() -> None:
        while True:
            if (number := os.read(reader, 1)[0]) in _STOP_SIGNALS:
                _handle_signal(number)

    threading.Thread(target=listen, daemon=True).start()
    for number in _STOP_SIGNALS:
        signal.signal(number, _handle_signal)


@contextlib.contextmanager
def handle_signals(*extra_signals: signal.Signals) -> Iterator[None]:
    """Handles SIGINT, SIGTERM and `extra_signals`, by default by raising `SignalExit`."""
    global _received_signal
    previous = {s: signal.signal(s, _handle_signal) for s in (*_STOP_SIGNALS, *extra_signals)}
    try:
        yield
    finally:
        _received_signal = 0
        for number, handler in previous.items():
            signal.signal(number, handler)


@contextlib.contextmanager
def defer_signals() -> Iterator[None]:
    """Defers the exit until the body polls `get_received_signal`, or until a second Ctrl-C."""
    _deferring_threads.append(threading.get_ident())
    try:
        yield
    finally:
        _deferring_threads.remove(threading.get_ident())


def exit_if_idle() -> None:
    """Exits after a signal, if exit handlers are installed and no thread is deferring signals."""
    if _received_signal and _has_exit_handlers and not _deferring_threads:
        _exit_process()


def _handle_signal(number: int, frame: Any = None) -> None:
    global _received_signal, _received_time
    is_first = not _received_signal
    if is_first:
        _received_time, _received_signal = time.monotonic(), number
    if _has_exit_handlers:
        # Only the listener thread receives a signal without delay, so only it detects a repeat.
        is_repeat = frame is None and time.monotonic() - _received_time > _REPEAT_SECONDS
        if not _deferring_threads or (is_repeat and number == signal.SIGINT):
            _exit_process()
    elif is_first and not _deferring_threads:
        raise_if_signaled()


def _exit_process() -> None:
    with contextlib.suppress(OSError):
        os.write(2, f"{STOP_MESSAGE}\n".encode())
    os._exit(128 + _received_signal)
