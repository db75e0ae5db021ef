"""Configures a process that will run experiments."""

import os
import sys
from pathlib import Path

import jax

from mcvae.training.devices import select_platform


def add_cwd_to_import_path() -> None:
    """Makes `package.module:name` importable from the working directory."""
    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())


def configure_jax(platform: str | None, use_cache: bool) -> None:
    """Selects `platform` and, if `use_cache`, enables the persistent compilation cache."""
    if use_cache and "JAX_COMPILATION_CACHE_DIR" not in os.environ and (path := _create_cache()):
        jax.config.update("jax_compilation_cache_dir", str(path))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.05)
        jax.config.update("jax_compilation_cache_max_size", 2**29)
    select_platform(platform)


def _create_cache() -> Path | None:
    """Returns the cache directory if it is private. Write access to it allows code execution."""
    directory = Path(os.environ.get("XDG_CACHE_HOME", "~/.cache")).expanduser() / "mcvae"
    try:
        directory.mkdir(mode=0o700, parents=True, exist_ok=True)
    except OSError:
        return None
    status = directory.stat()
    return directory if status.st_uid == os.getuid() and not status.st_mode & 0o077 else None
