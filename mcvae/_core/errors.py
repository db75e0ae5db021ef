"""Errors that the caller can fix. Any other exception is a bug, and keeps its traceback."""

import warnings


class UsageError(ValueError):
    """An invalid argument, setting or file. The message names the cause."""


class UsageTypeError(UsageError, TypeError):
    """An input of the wrong type."""


class RunWarning(UserWarning):
    """A non-fatal problem with a run's directory, such as a corrupt checkpoint."""


# By default Python shows each message only once. `append` gives user filters precedence.
warnings.filterwarnings("always", category=RunWarning, append=True)


def emit_run_warning(message: str) -> None:
    """Emits `message` as a `RunWarning`."""
    warnings.warn(message, RunWarning, stacklevel=2)
