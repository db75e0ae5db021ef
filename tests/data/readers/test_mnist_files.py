"""Reading and downloading the original files of MNIST and similar data sets."""

import functools
import gzip
import http.server
import shutil
import socket
import threading

import numpy as np
import pytest
from helpers import SHARED, requires_shared_data

from mcvae import data
from mcvae.data.readers import mnist_files

TRAIN_FILE, TEST_FILE = mnist_files.IMAGE_FILES["mnist"]


@pytest.fixture
def start_mirror(monkeypatch):
    """A function that serves a directory on loopback, and sets MCVAE_MIRROR to its URL."""
    servers = []

    def start_server(directory):
        handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=directory)
        servers.append(server := http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler))
        threading.Thread(target=server.serve_forever, daemon=True).start()
        monkeypatch.setenv("MCVAE_MIRROR", f"http://127.0.0.1:{server.server_port}")
        return server

    monkeypatch.setenv("no_proxy", "127.0.0.1")
    yield start_server
    for server in servers:
        server.shutdown()
        server.server_close()


@requires_shared_data
@pytest.mark.parametrize(("name", "expected"), [("mnist", [5, 0, 4]), ("fashion_mnist", [9, 0, 0])])
def test_named_dataset_has_its_labels(name, expected):
    assert data.load(name, SHARED / "data").train_labels[:3].tolist() == expected


@requires_shared_data
def test_files_of_another_dataset_are_rejected():
    assert len(data.load("fashion_mnist", SHARED / "data/fashion_mnist").train) == 60_000
    with pytest.raises(ValueError, match="is not fashion_mnist"):
        data.load("fashion_mnist", SHARED / "data/mnist")
    with pytest.raises(ValueError, match="`dataset=mnist`"):
        data.load("mnist_small", SHARED / "data/mnist")


@requires_shared_data
def test_download_is_cached(start_mirror, tmp_path):
    server = start_mirror(SHARED / "data/mnist")
    first = data.load("mnist", tmp_path)
    server.shutdown()
    assert sorted(path.name for path in (tmp_path / "mnist").iterdir()) == [TEST_FILE, TRAIN_FILE]
    (tmp_path / "mnist" / TEST_FILE.removesuffix(".gz")).write_bytes(
        gzip.decompress((tmp_path / "mnist" / TEST_FILE).read_bytes())
    )
    (tmp_path / "mnist" / TEST_FILE).unlink()
    np.testing.assert_array_equal(data.load("mnist", tmp_path).test, first.test)


@pytest.mark.slow
def test_download_with_wrong_checksum_is_discarded(start_mirror, tmp_path):
    for name in (TRAIN_FILE, TEST_FILE):
        (tmp_path / name).write_bytes(b"not digits")
    start_mirror(tmp_path)
    (target := tmp_path / "target").mkdir()
    with pytest.raises(ConnectionError, match="wrong checksum"):
        data.load("mnist", target)
    assert not list((target / "mnist").iterdir())


def test_unresponsive_server_times_out_with_instructions(start_mirror, tmp_path, monkeypatch):
    monkeypatch.setattr(mnist_files, "_IDLE_TIMEOUT_SECONDS", 1)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        monkeypatch.setenv("MCVAE_MIRROR", f"http://127.0.0.1:{listener.getsockname()[1]}")
        with pytest.raises(
            ConnectionError, match=f"timed out. Put binarized_mnist_train.amat and .* in {tmp_path}"
        ):
            data.load("binarized_mnist", tmp_path)


def test_missing_and_corrupt_files_are_named(tmp_path):
    (tmp_path / TRAIN_FILE).write_bytes(gzip.compress(b"\0\0\x08\x03" + bytes(100))[:-9])
    with pytest.raises(FileNotFoundError, match=f"also needs {TEST_FILE}"):
        data.load("mnist", tmp_path)
    shutil.copy(tmp_path / TRAIN_FILE, tmp_path / TEST_FILE)
    with pytest.raises(ValueError, match=f"cannot read .*{TRAIN_FILE}"):
        data.load("mnist", tmp_path)
    with pytest.raises(ValueError, match="no data set 'cifar10' is prepared"):
        data.load("cifar10", tmp_path)


@pytest.mark.slow
def test_binarized_mnist_is_read_from_text_files(tmp_path):
    for name, row_count in zip(
        mnist_files.IMAGE_FILES["binarized_mnist"], (50_000, 10_000), strict=True
    ):
        (tmp_path / name).write_text(("1 " + "0 " * 783 + "\n") * row_count)
    dataset = data.load("binarized_mnist", tmp_path)
    assert dataset.train.shape == (50_000, 28, 28, 1)
    assert dataset.test[0].ravel().tolist() == [255] + [0] * 783
