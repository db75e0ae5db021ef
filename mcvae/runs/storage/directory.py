"""The run directory: its lock, the run that it holds, and whether its cached result is valid."""

import contextlib
import dataclasses
import importlib.metadata
import itertools
import json
import math
import os
import platform
from collections.abc import Callable
from pathlib import Path
from typing import Any, Self

import filelock
import numpy as np

from mcvae._core import file_audit
from mcvae._core.errors import UsageError, emit_run_warning
from mcvae._core.estimate import Estimate
from mcvae._core.paths import to_local_path
from mcvae._core.settings import Settings
from mcvae._core.version import __version__
from mcvae.runs.provenance import inputs, opened_files, trust
from mcvae.runs.provenance.inputs import MCVAE_INPUT, Inputs, InputsChangedError
from mcvae.runs.storage import checkpoints, migrations
from mcvae.runs.storage.checksummed_files import CHECKSUMS, ChecksummedFiles, CorruptFileError

_LOCK_FILE = ".lock"
_PACKAGES = ("jax", "jaxlib", "flax", "optax", "numpy", "orbax-checkpoint")


def to_json(content: Any, indent: int | None = None) -> str:
    """Returns `content` as strict JSON, in which a non-finite number is null."""

    def encode(value: Any) -> Any:
        if isinstance(value, Estimate):
            return {"value": value.value, "stderr": value.stderr}
        return None if value is dataclasses.MISSING else np.asarray(value).tolist()

    strict = json.loads(json.dumps(content, default=encode), parse_constant=lambda _: None)
    return json.dumps(strict, indent=indent) + "\n"


def find_reusable_directory(path: Path, check: Callable[[Path], object]) -> Path:
    """Returns the first of `path`, `path`-2, ... where `check` raises no `InputsChangedError`."""
    candidate, numbers = path, itertools.count(2)
    while True:
        with contextlib.suppress(InputsChangedError):
            check(candidate)
            return candidate
        candidate = path.with_name(f"{path.name}-{next(numbers)}")


class RunDirectory(ChecksummedFiles):
    """Reads the files of a run. Inside `with`, it holds the exclusive lock for writing them."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        super().__init__(to_local_path(path))
        self._lock = filelock.FileLock(self.path / _LOCK_FILE, blocking=False, thread_local=False)

    def __enter__(self) -> Self:
        self._check_no_other_files()
        self.path.mkdir(parents=True, exist_ok=True)
        try:
            self._lock.acquire()
        except filelock.Timeout:
            raise BlockingIOError(f"{self.path} is in use by another process") from None
        return self

    def __exit__(self, *exception: object) -> None:
        self._lock.release()
        file_audit.end_epoch(os.path.abspath(self.path))

    def _check_no_other_files(self) -> None:
        names = {path.name for path in self.path.iterdir()} if self.path.exists() else set()
        if "config.json" not in names and names - {_LOCK_FILE, *self.INTERNAL_FILES}:
            raise FileExistsError(f"{self.path} holds other files; choose another `workdir`")

    def check_compatible(self, experiment: str, config: Settings) -> None:
        """Raises `FileExistsError` unless any stored run equals `config`, or can extend to it."""
        self._check_no_other_files()
        if (record := self.read_config()) is None:
            return migrations.check_new_run(config)
        header = {"experiment": experiment, "config_class": config.class_name()}
        expected = json.loads(to_json(header | config.identity()))
        # A setting that was added after the run was written counts as its default.
        defaults = {field.name: field.default for field in dataclasses.fields(config)}
        stored = config.without_paths(json.loads(to_json(defaults)) | record["settings"])
        stored |= {name: record.get(name, value) for name, value in header.items()}
        for name, value in expected.items():
            previous, is_length = stored.get(name), name in config.length()
            is_extension = is_length and config.is_extendable() and previous and value > previous
            if previous == value or is_extension:
                continue
            reason = " (it can only increase, and only with a constant schedule)" * is_length
            raise FileExistsError(
                f"{self.path} holds a run with {name}={previous}, not {value}{reason}; "
                "choose another `workdir`"
            )

    def get_cached_summary(self, config: Settings, digests: Inputs) -> dict[str, Any] | None:
        """Returns the summary of a finished run with the input digests `digests`, or else None.

        Raises `InputsChangedError` if the stored results came from other inputs, unless
        `config.allow_changes` is set.
        """
        summary = self._read_summary(config)
        if not (changed := self._find_changed_inputs(config, digests)):
            return summary
        is_resumable = changed == [MCVAE_INPUT] or not checkpoints.list_saved_steps(self.path)
        if config.allow_changes or (summary is None and is_resumable):
            return None
        raise InputsChangedError(
            f"{inputs.format_changes(changed)} since {self.path} was written; choose another "
            "`workdir`, or resume in this one with `allow_changes=True`",
            changed,
        )

    def initialize_run(
        self, experiment: str, config: Settings, device: str, digests: Inputs | None = None
    ) -> bool:
        """Returns whether the run is unfinished. If so, writes its config.json."""
        self.check_compatible(experiment, config)
        digests = digests or {}
        if self.get_cached_summary(config, digests) is not None:
            return False
        versions = {name: importlib.metadata.version(name) for name in _PACKAGES}
        versions |= {"mcvae": __version__, "python": platform.python_version()}
        changed, previous = self._find_changed_inputs(config, digests), self.read_config() or {}
        # A resumed run may not reopen every file that its checkpoint depends on.
        files = previous.get("opened_files", {}) if checkpoints.list_saved_steps(self.path) else {}
        self._previous_files = {n: x for n, x in files.items() if f"file {n}" not in changed}
        self._epoch = file_audit.get_epoch()
        # Under `trust_code` the names may come from an untrusted directory. Those of a signed
        # record do not: `check_compatible` has compared them.
        self._should_sign = not config.trust_code or trust.is_signed(previous)
        self._config_record: dict[str, Any] = {
            "format_version": migrations.FORMAT_VERSION,
            "experiment": experiment,
            "device": device,
            "config_class": config.class_name(),
            "settings": config.resolved(),
            "versions": versions,
            "inputs": digests,
            "started_in": os.getcwd(),
            "changes": self._update_changes(changed, versions),
        }
        if changed:
            # Otherwise a killed process would leave the old result with the new inputs.
            (self.path / "summary.json").unlink(missing_ok=True)
        self.update_config()
        return True

    def update_config(self) -> None:
        """After `initialize_run`, rewrites config.json if the run has opened further files."""
        record = self._config_record
        files = opened_files.record_files(record["inputs"], self._epoch, self.path)
        if (files := {**self._previous_files, **files}) != record.get("opened_files"):
            record["opened_files"] = files
            content = json.loads(to_json(record))
            signature = trust.compute_signature(content) if self._should_sign else None
            self.write_json("config.json", record | {"signature": signature})

    def read_config(self) -> dict[str, Any] | None:
        """Returns the content of config.json in the current format, or None if it is absent."""
        try:
            record = self.read_json("config.json")
        except CorruptFileError as error:
            raise CorruptFileError(f"{error}. To accept it, delete {CHECKSUMS} beside it") from None
        return None if record is None else migrations.migrate_config(record, self.path)

    def read_inputs(self) -> Inputs:
        """Returns the recorded digests of the run's inputs."""
        record = self.read_config()
        return {} if record is None else migrations.migrate_inputs(record, self.read_json)

    def read_metrics(self) -> list[dict[str, Any]]:
        """Returns the rows of metrics.jsonl, without an incomplete last line."""
        try:
            lines = (self.read("metrics.jsonl") or b"").split(b"\n")[:-1]
            return [self._parse_json("metrics.jsonl", line) for line in lines]
        except CorruptFileError as error:
            raise CorruptFileError(f"{error}. To resume without it, move the file") from None

    def read_metrics_checked(self, step: int, log_every: int) -> list[dict[str, Any]]:
        """Returns `read_metrics()`, with a warning if a row up to `step` is missing."""
        rows = self.read_metrics()
        missing = set(range(log_every, step + 1, log_every)) - {row["step"] for row in rows}
        if missing:
            emit_run_warning(
                f"{self.path}/metrics.jsonl lacks {len(missing)} rows, from step {min(missing)}"
            )
        return rows

    def write_metrics(self, rows: list[dict[str, Any]]) -> None:
        self.write("metrics.jsonl", "".join(map(to_json, rows)))

    def append_metrics(self, row: dict[str, Any]) -> None:
        self.append("metrics.jsonl", to_json(row))

    def read_json(self, name: str) -> Any:
        return None if (content := self.read(name)) is None else self._parse_json(name, content)

    def write_json(self, name: str, content: Any) -> None:
        self.write(name, to_json(content, indent=None if name == "data.json" else 2))

    def _find_changed_inputs(self, config: Settings, digests: Inputs) -> list[str]:
        record = self.read_config() or {}
        changed = inputs.find_changed_inputs(self.read_inputs(), digests)
        if records := record.get("opened_files"):
            is_trusted = config.trust_code or trust.is_signed(record)
            max_bytes = math.inf if is_trusted else opened_files.MAX_UNTRUSTED_BYTES
            names = opened_files.find_changed_files(records, digests, max_bytes)
            changed += [f"file {name}" for name in names]
        return changed

    def _parse_json(self, name: str, content: bytes) -> dict[str, Any]:
        try:
            if not isinstance(parsed := json.loads(content), dict):
                raise UsageError("it holds no JSON object")
        except ValueError as error:
            raise CorruptFileError(f"{self.path / name} is corrupt: {error}") from error
        return parsed

    def _read_summary(self, config: Settings) -> dict[str, Any] | None:
        """Returns summary.json, which is written last, or None if the run is unfinished."""
        try:
            self.read("data.json")
            summary = self.read_json("summary.json")
        except CorruptFileError as error:
            emit_run_warning(f"{error}; the run counts as unfinished")
            return None
        if summary is None or summary["status"] == "diverged":
            return summary
        return summary if config.length().items() <= summary.items() else None

    def _update_changes(self, changed: list[str], versions: dict[str, str]) -> list[dict[str, Any]]:
        """Returns the `changes` list of config.json.

        If inputs have `changed` or `versions` differs, appends an entry and emits a `RunWarning`.
        """
        record, steps = self.read_config(), checkpoints.list_saved_steps(self.path)
        if record is None or not steps:
            return []
        previous = record["versions"]
        if set(inputs.find_changed_inputs(previous, versions)) - {MCVAE_INPUT}:
            changed = [*changed, "environment"]
        if not changed:
            return record.get("changes", [])
        emit_run_warning(
            f"{inputs.format_changes(changed)} since {self.path} was written; resuming the run"
        )
        entry = {"step": steps[-1], "changed": changed, "earlier_versions": previous}
        return [*record.get("changes", []), entry]
