"""Formats errors and warnings for the command line."""

import contextlib
import sys
import traceback
import warnings
from collections.abc import Iterator
from typing import Any

import jax

from mcvae._core.errors import RunWarning, UsageError
from mcvae.runs.provenance.sources import is_user_file
from mcvae.training import Diverged

from .flags import replace_settings_with_flags


def is_bug(error: BaseException) -> bool:
    """Returns whether `error` needs a traceback. Bad input and a lack of disk or memory do not."""
    if isinstance(error, UsageError | Diverged) or _is_out_of_memory(error):
        return False
    return not isinstance(error, OSError) or bool(_format_user_location(error))


def format_error(error: BaseException) -> str:
    """Returns the first line of `error`, with settings as flags and its location in user code."""
    message = replace_settings_with_flags(str(error).strip().partition("\n")[0])
    if _is_out_of_memory(error):
        return f"out of memory; reduce the model size, number of draws or batch size. {message}"
    prefix = f"{type(error).__name__}: " if is_bug(error) or not message else ""
    return f"{prefix}{message}{_format_user_location(error)}"


@contextlib.contextmanager
def shorten_warnings() -> Iterator[None]:
    """Prints each `RunWarning` once, on one line."""
    printed_texts, show_original = set(), warnings.showwarning

    def show_warning(message: Any, category: type[Warning], *details: Any) -> None:
        if not issubclass(category, RunWarning):
            show_original(message, category, *details)
        elif (text := replace_settings_with_flags(str(message))) not in printed_texts:
            printed_texts.add(text)
            print(f"warning: {text}", file=sys.stderr)

    with warnings.catch_warnings(action="always", category=RunWarning):
        warnings.showwarning = show_warning  # type: ignore[assignment]
        yield


def _is_out_of_memory(error: BaseException) -> bool:
    if isinstance(error, jax.errors.JaxRuntimeError):
        return "out of memory" in str(error).lower()
    return isinstance(error, MemoryError)


def _format_user_location(error: BaseException) -> str:
    frames = [f for f in traceback.extract_tb(error.__traceback__) if is_user_file(f.filename)]
    return f" (at {frames[-1].filename}:{frames[-1].lineno})" if frames else ""
