"""The inputs that determine a run's result besides its settings: data, a checkpoint, and code.

Each input is identified by a digest of its content, so a file may be touched, copied or moved.
"""

import dataclasses
import hashlib
import os
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from mcvae._core.errors import UsageError
from mcvae._core.settings import Settings
from mcvae.data import DataStatistics
from mcvae.data.tables.columns import get_feature_columns
from mcvae.runs.provenance.sources import compute_digest, compute_mcvae_digest, compute_user_digests
from mcvae.runs.provenance.trust import find_code_names

type Inputs = Mapping[str, str]

MCVAE_INPUT = "mcvae"
SCALING_INPUT = "data's scaling"


class InputsChangedError(UsageError):
    """A run directory holds results that were computed from other inputs.

    Attributes:
        changed: The names of those inputs.
    """

    def __init__(self, message: str, changed: Sequence[str] = ()) -> None:
        super().__init__(message)
        self.changed = list(changed)


def compute_run_digests(experiment: str, config: Settings, loaded: Inputs) -> Inputs:
    """Returns the digest of every input of a run of `experiment` with `config`.

    `loaded` holds the digests of the data and of any checkpoint that the experiment loads itself.
    """
    files = {}
    for field in dataclasses.fields(config):
        value = getattr(config, field.name)
        is_loaded = field.metadata.get("is_path") and loaded
        is_input = isinstance(value, str) and field.metadata.get("affects_result", True)
        if is_input and not is_loaded and os.path.isfile(path := os.path.expanduser(value)):
            files[f"{field.name} file"] = compute_path_digest(path)
    code = compute_code_digests(config, experiment)
    return {**loaded, **files, **code, MCVAE_INPUT: compute_mcvae_digest()}


def compute_code_digests(config: Settings, experiment: str = "") -> Inputs:
    """Returns the digests of the user's code that `config` and `experiment` name or import."""
    header = {"experiment": experiment, "config_class": config.class_name()}
    return compute_user_digests(find_code_names(header) + find_code_names(config.identity()))


def compute_data_digests(statistics: DataStatistics, with_labels: bool = False) -> Inputs:
    """Returns the digests of the examples, column names, scaling and, if `with_labels`, labels."""
    # For a format 1 run on standardized data, only the means can be compared.
    shift = np.round(statistics.shift, 9).astype(np.float32) + 0
    digests = {
        "data": compute_digest(repr([statistics.checksum, statistics.shape, statistics.columns])),
        SCALING_INPUT: compute_digest(repr([statistics.shape, statistics.columns, shift.tolist()])),
    }
    columns = get_feature_columns(statistics.schema)
    if levels := [column.levels for column in columns if column.levels]:
        digests["data's categories"] = compute_digest(repr(levels))
    if with_labels:
        digests["labels"] = compute_digest(repr([statistics.label_checksum, statistics.classes]))
    return digests


def compute_path_digest(name: str) -> str:
    """Returns the digest of the file `name`, or of all files in the directory `name`."""
    path, hasher = Path(name).expanduser(), hashlib.sha256()
    if not (path.is_dir() or path.is_file()):  # A saved run may name /dev/zero.
        raise UsageError(f"{path} is neither a regular file nor a directory")
    for file_path in sorted(path.rglob("*")) if path.is_dir() else [path]:
        if file_path.is_file():
            hasher.update(str(file_path.relative_to(path)).encode())
            with file_path.open("rb") as file:
                hashlib.file_digest(file, lambda: hasher)
    return hasher.hexdigest()[:16]


def find_changed_inputs(recorded: Inputs, current: Inputs) -> list[str]:
    """Returns the names whose digests differ. An added or removed import changes its importer."""
    names = [name for name, value in current.items() if recorded.get(name, value) != value]
    return [name for name in names if not ("data" in names and name.startswith("data's"))]


def format_changes(names: Sequence[str]) -> str:
    """Formats `names` as in "the data and the module decoder have changed"."""
    phrases = [name if name == MCVAE_INPUT else f"the {name}" for name in names]
    *leading, last = phrases if len(names) <= 6 else [*phrases[:5], f"{len(names) - 5} more inputs"]
    return f"{', '.join(leading)} and {last} have changed" if leading else f"{last} has changed"
