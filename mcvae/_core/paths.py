"""Validation of user-supplied paths."""

import os
import re
from pathlib import Path

from mcvae._core.errors import UsageError

# Path() collapses gs://bucket to gs:/bucket, so one slash is enough. fsspec chains schemes with ::.
_URL_SCHEME = re.compile(r"([a-z][\w+.:-]*):(/|$)", re.IGNORECASE)


def to_local_path(path: str | os.PathLike[str]) -> Path:
    """Returns `path` with ~ expanded. Rejects a URL, which `Path` would treat as relative."""
    if (match := _URL_SCHEME.match(os.fspath(path))) and not Path(path).drive:
        raise UsageError(
            f"{path} is a URL, and {match[1]}:// is not supported; use a local or mounted path"
        )
    return Path(path).expanduser()
