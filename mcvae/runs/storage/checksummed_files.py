"""Files that are written atomically and verified when read.

`.checksums` lists the size and CRC-32 of each file. While a file is being replaced it lists both
versions, so it stays consistent with the file if the process is killed at any point.
"""

import json
import os
import zlib
from collections.abc import Iterable, Iterator
from pathlib import Path

from mcvae._core.errors import UsageError, emit_run_warning

CHECKSUMS = ".checksums"
PARTIAL = ".partial"

type _Checksums = dict[str, list[list[int]]]


class CorruptFileError(UsageError):
    """The content of a file or checkpoint differs from what was written."""


class ChecksummedFiles:
    """The files directly in the directory `path`. One process at a time may write them."""

    INTERNAL_FILES = (CHECKSUMS, PARTIAL, CHECKSUMS + PARTIAL)

    def __init__(self, path: Path) -> None:
        self.path = path

    def warn_if_corrupt(self) -> None:
        """Emits a `RunWarning` for each file whose checksum differs."""
        for name in self._read_checksums():
            try:
                self.read(name)
            except CorruptFileError as error:
                emit_run_warning(str(error))

    def read(self, name: str) -> bytes | None:
        """Returns the content of file `name` without any incomplete append, or None if absent."""
        for _ in range(2):  # A live run may replace the file between the two reads.
            versions = self._read_checksums().get(name)
            try:
                content = (self.path / name).read_bytes()
            except FileNotFoundError:
                return None
            if versions is None:
                return content
            for size, checksum in versions:
                if zlib.crc32(content[:size]) == checksum:
                    return content[:size]
        raise CorruptFileError(f"{self.path / name} is corrupt or was edited: its checksum differs")

    def write(self, name: str, content: str | bytes | Iterable[bytes]) -> None:
        """Replaces file `name` with `content`, which may be an iterable of chunks."""
        content = content.encode() if isinstance(content, str) else content
        checksums, version = self._read_checksums(), [0, 0]
        if (self.path / name).exists() and name not in checksums:  # It has no checksum yet.
            old_content = (self.path / name).read_bytes()
            checksums[name] = [[len(old_content), zlib.crc32(old_content)]]

        def track_chunks(chunks: Iterable[bytes]) -> Iterator[bytes]:
            for chunk in chunks:
                version[:] = version[0] + len(chunk), zlib.crc32(chunk, version[1])
                yield chunk

        chunks = [content] if isinstance(content, bytes) else content
        self._write_synced(PARTIAL, "wb", track_chunks(chunks))
        self._write_checksums(checksums | {name: [version, *checksums.get(name, ())]})
        os.replace(self.path / PARTIAL, self.path / name)
        if name in checksums:
            self._write_checksums(checksums | {name: [version]})

    def append(self, name: str, text: str) -> None:
        content, checksums = text.encode(), self._read_checksums()
        if name not in checksums:
            return self.write(name, (self.read(name) or b"") + content)
        size, checksum = checksums[name][0]
        self._write_synced(name, "ab", [content])
        version = [size + len(content), zlib.crc32(content, checksum)]
        self._write_checksums(checksums | {name: [version]})

    def _read_checksums(self) -> _Checksums:
        try:
            listing, _, trailer = (self.path / CHECKSUMS).read_bytes().rpartition(b"\n")
        except (FileNotFoundError, NotADirectoryError):
            return {}
        if trailer == b"%08x" % zlib.crc32(listing):
            return json.loads(listing)
        emit_run_warning(
            f"{self.path / CHECKSUMS} is corrupt, so the files beside it are not verified"
        )
        return {}

    def _write_checksums(self, checksums: _Checksums) -> None:
        listing = json.dumps(checksums).encode()
        self._write_synced(CHECKSUMS + PARTIAL, "wb", [listing, b"\n%08x" % zlib.crc32(listing)])
        os.replace(self.path / (CHECKSUMS + PARTIAL), self.path / CHECKSUMS)

    def _write_synced(self, name: str, mode: str, chunks: Iterable[bytes]) -> None:
        try:
            with (self.path / name).open(mode) as file:
                file.writelines(chunks)
                file.flush()
                os.fsync(file.fileno())
        except OSError as error:
            raise OSError(f"could not write to {self.path}: {error.strerror}") from error
