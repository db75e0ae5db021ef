"""The entry point. It is outside mcvae, whose import takes a second because it loads JAX."""

import importlib
import os
import signal


def main(package: str = "mcvae.experiments") -> None:
    """Runs the command line of `package`. SIGINT and SIGTERM stop it during imports too."""
    for signal_number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(signal_number, lambda number, frame: os._exit(128 + number))
    importlib.import_module("mcvae.runs.signals").install_exit_handlers()
    importlib.import_module(f"{package}.main").main()
