"""Reads and downloads the original files of MNIST, Fashion-MNIST and binarized MNIST."""

import subprocess
import sys
import tempfile
import time
import zlib
from pathlib import Path

import numpy as np

from mcvae._core.errors import UsageError
from mcvae.data.readers.array_files import Splits, read_idx

_IDX_IMAGES = "train-images-idx3-ubyte.gz", "t10k-images-idx3-ubyte.gz"
_IDX_LABELS = "train-labels-idx1-ubyte.gz", "t10k-labels-idx1-ubyte.gz"
IMAGE_FILES = {
    "mnist": _IDX_IMAGES,
    "fashion_mnist": _IDX_IMAGES,
    "binarized_mnist": ("binarized_mnist_train.amat", "binarized_mnist_test.amat"),
}
# The CRC-32 of the array in each idx file. Only their content distinguishes the two data sets.
_CHECKSUMS = {
    "mnist": (0xF3639B56, 0xE4CA5F57, 0xBA07E8EF, 0xEE8604D9),
    "fashion_mnist": (0xAE65DCCD, 0x12728439, 0x2ED6E46A, 0x242BC73F),
}
_IDLE_TIMEOUT_SECONDS = 8


def read_splits(name: str, data_dir: Path, need_labels: bool = False) -> Splits | None:
    """Reads the files in `data_dir`/`name` or `data_dir`, or returns None if neither has them."""
    for directory in (data_dir / name, data_dir):
        absent_files = [file for file in IMAGE_FILES[name] if not _find_file(directory, file)]
        if len(absent_files) == len(IMAGE_FILES[name]):
            continue
        if absent_files:
            raise FileNotFoundError(f"{name} also needs {absent_files[0]} in {directory}")
        if name not in _CHECKSUMS:
            return Splits([_read_amat(directory / file) for file in IMAGE_FILES[name]])
        absent_labels = [file for file in _IDX_LABELS if not _find_file(directory, file)]
        if absent_labels and need_labels:
            _download_files(name, directory, absent_labels)
        files = _IDX_IMAGES if absent_labels and not need_labels else _IDX_IMAGES + _IDX_LABELS
        arrays = []
        for file, checksum in zip(files, _CHECKSUMS[name], strict=False):
            arrays.append(read_idx(path := _find_file(directory, file) or directory / file))
            if zlib.crc32(arrays[-1].data) != checksum:
                raise UsageError(f"{path} is corrupt, or is not {name}: its checksum differs")
        return Splits(arrays[:2], arrays[2:])
    return None


def download_splits(name: str, data_dir: Path, need_labels: bool = False) -> Splits:
    """Downloads the files of data set `name` into `data_dir`/`name`, and reads them."""
    label_files = _IDX_LABELS if need_labels and name in _CHECKSUMS else ()
    _download_files(name, data_dir / name, [*IMAGE_FILES[name], *label_files])
    splits = read_splits(name, data_dir)
    assert splits is not None
    return splits


def _download_files(name: str, directory: Path, files: list[str]) -> None:
    """Downloads in a child process, since tensorflow-datasets has no timeout and keeps retrying."""
    directory.mkdir(parents=True, exist_ok=True)
    print(f"Downloading {name} into {directory}", file=sys.stderr)
    script = Path(__file__).with_name("download_script.py")
    with tempfile.TemporaryDirectory(dir=directory) as staging, tempfile.TemporaryFile("w+") as log:
        command, pipe = [sys.executable, "-P", str(script), name, staging, *files], subprocess.PIPE
        with subprocess.Popen(
            command, stdin=pipe, stdout=pipe, stderr=log, text=True, process_group=0
        ) as child:
            assert child.stdout is not None
            try:
                base_url = child.stdout.readline().strip()
                has_exited = _wait_for_download(child, Path(staging))
            finally:
                child.kill()
        if child.returncode:
            log.seek(0)
            cause = log.read().strip().rpartition("\n")[2] if has_exited else "timed out"
            raise ConnectionError(
                f"could not download {name} from {base_url}: {cause}. "
                f"Put {' and '.join(files)} in {directory}, or set `data_dir` to their directory"
            )
        for file in files:
            Path(staging, file).replace(directory / file)


def _wait_for_download(child: subprocess.Popen[str], directory: Path) -> bool:
    """Returns True when `child` exits, or False when `directory` stops growing for too long."""
    received_bytes, last_change_time = 0, time.monotonic()
    while child.poll() is None:
        time.sleep(0.1)
        try:
            size = sum(path.stat().st_size for path in directory.rglob("*") if path.is_file())
        except FileNotFoundError:  # A finished file has just been renamed.
            continue
        if size > received_bytes:
            received_bytes, last_change_time = size, time.monotonic()
        elif time.monotonic() - last_change_time > _IDLE_TIMEOUT_SECONDS:
            return False
    return True


def _find_file(directory: Path, file: str) -> Path | None:
    unzipped = file.removesuffix(".gz")
    names = (file, unzipped, unzipped.replace("-idx", ".idx"))
    return next((directory / name for name in names if (directory / name).is_file()), None)


def _read_amat(path: Path) -> np.ndarray:
    try:
        bits = np.loadtxt(path, np.uint8, ndmin=2)
    except ValueError as error:
        raise UsageError(f"cannot read {path}: {error}") from error
    row_count = 50_000 if "train" in path.name else 10_000
    if bits.shape != (row_count, 784) or bits.max() > 1:
        raise UsageError(f"{path} is corrupt: it should hold {row_count:,} rows of 784 bits")
    return bits.reshape(-1, 28, 28)
