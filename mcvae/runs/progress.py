"""Progress output: a bar with an ETA on a terminal, and log lines otherwise."""

import sys
import threading
import time
from typing import Any

import tqdm

from mcvae._core.formatting import figure

_SECONDS_PER_LINE = 5


class _Bar(tqdm.tqdm):
    _lock = threading.RLock()  # tqdm's default is a semaphore, which `os._exit` would leak.


class Progress:
    """Reports progress from `start` to `total`, counted in `unit`, if `verbose`."""

    def __init__(self, start: int, total: int, verbose: bool, unit: str = "step") -> None:
        self._total, self._logs_lines = total, verbose and not sys.stderr.isatty()
        self._unit, self._completed, self._last_log_time = unit, start, time.monotonic()
        disable = not verbose or self._logs_lines or start == total
        self._bar = _Bar(total=total, initial=start, unit=unit, disable=disable, dynamic_ncols=True)

    def advance(self, count: int) -> None:
        self._bar.update(count)

    def advance_and_log(self, increment: int) -> None:
        """Advances by `increment`, for work without metrics. Logs a line every few seconds."""
        self.advance(increment)
        self._completed += increment
        if self._logs_lines and time.monotonic() - self._last_log_time > _SECONDS_PER_LINE:
            self._last_log_time = time.monotonic()
            print(f"{self._completed:,}/{self._total:,} {self._unit}", flush=True)

    def show_metrics(self, row: dict[str, Any]) -> None:
        text = ", ".join(f"{name} {figure(x)}" for name, x in row.items() if name.endswith("_elbo"))
        self._bar.set_postfix_str(text)
        if self._logs_lines:
            print(f"step {row['step']}/{self._total}: {text}", flush=True)

    def close(self) -> None:
        self._bar.close()
