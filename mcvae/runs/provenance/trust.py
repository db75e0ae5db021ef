"""Decides whether the code that a saved config.json names may be imported.

Saved settings are checked where they are read, since some are resolved long after a run has
opened. `resolve_name` imports only what `CODE_NAME` matches, so a setting that is not known to
be data is checked by default.
"""

import contextlib
import dataclasses
import hmac
import json
import os
import secrets
import sys
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from mcvae._core.errors import UsageError
from mcvae._core.settings import CODE_NAME
from mcvae.estimators import ESTIMATORS
from mcvae.runs.config.data import DataConfig
from mcvae.runs.config.model import BUILTIN_MODULES
from mcvae.samplers import SAMPLERS

_KEY_BYTES = 32
# Without a key file, a process still trusts the runs that it wrote.
_PROCESS_KEY = secrets.token_bytes(_KEY_BYTES)
_DATA_SETTINGS = frozenset(field.name for field in dataclasses.fields(DataConfig))


def find_code_names(settings: Mapping[str, Any]) -> list[str]:
    """Returns each package.module:name in the values of `settings` that is not built in."""
    values = [value for name, value in settings.items() if name not in _DATA_SETTINGS]
    return sorted({name for name in CODE_NAME.findall(str(values)) if not _is_builtin(name)})


def check_code_names(
    settings: Mapping[str, Any], record: Mapping[str, Any], directory: object, trust_code: bool
) -> bool:
    """Raises `UsageError` if saved settings name code that has neither signature nor consent.

    Args:
        settings: The values from `record` that the caller will use.
        record: The content of config.json.
        directory: The run directory, for the message.
        trust_code: Whether the user has consented.

    Returns:
        Whether the consent was needed.
    """
    if not (names := find_code_names(settings)) or is_signed(record):
        return False
    if not trust_code:
        raise UsageError(
            f"{directory} names the code {', '.join(names)}, and is not signed by this user "
            "account; to import and run that code, add `trust_code=True`"
        )
    return True


def compute_signature(record: Mapping[str, Any]) -> str:
    """Returns the HMAC of `record`, the content of config.json, and creates the key if needed."""
    # RuntimeError: there is no home directory. FileExistsError: another process created the key.
    with contextlib.suppress(OSError, RuntimeError):
        if not (path := _get_key_path()).exists():
            path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            with tempfile.NamedTemporaryFile(dir=path.parent, buffering=0) as file:  # Mode 0600.
                file.write(secrets.token_bytes(_KEY_BYTES))
                os.fsync(file.fileno())
                os.link(file.name, path)  # Atomic, and never replaces a key.
    return _compute_hmac(record)


def is_signed(record: Mapping[str, Any]) -> bool:
    """Returns whether this user account wrote `record`, the content of config.json, as it is."""
    signature = str(record.get("signature"))
    return signature.isascii() and hmac.compare_digest(signature, _compute_hmac(record))


def _compute_hmac(record: Mapping[str, Any]) -> str:
    content = {name: value for name, value in record.items() if name != "signature"}
    return hmac.digest(_read_key(), json.dumps(content, sort_keys=True).encode(), "sha256").hex()


def _read_key() -> bytes:
    """Returns the key file's content if only this user can access it, or else `_PROCESS_KEY`."""
    with contextlib.suppress(OSError, RuntimeError), _get_key_path().open("rb") as file:
        status, key = os.fstat(file.fileno()), file.read(_KEY_BYTES)
        if status.st_uid == os.geteuid() and not status.st_mode & 0o077 and len(key) == _KEY_BYTES:
            return key
    return _PROCESS_KEY


def _get_key_path() -> Path:
    # A relative XDG_DATA_HOME is invalid, and would let the working directory supply a key.
    data_home = Path(os.environ.get("XDG_DATA_HOME", ""))
    data_home = data_home if data_home.is_absolute() else Path.home() / ".local/share"
    return data_home / "mcvae" / "signing_key"


def _is_builtin(code_name: str) -> bool:
    """Returns whether `code_name`, such as mcvae:rloo, is an object that has a built-in name."""
    module, _, attribute = code_name.partition(":")
    if module.partition(".")[0] != "mcvae" or module not in sys.modules:
        return False
    target = vars(sys.modules[module]).get(attribute)
    tables: list[Mapping[str, Any]] = [ESTIMATORS, SAMPLERS, *BUILTIN_MODULES.values()]
    return target is not None and any(target is x for table in tables for x in table.values())
