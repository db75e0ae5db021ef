"""Reading .npy, .npz and idx files."""

import gzip
import struct

import numpy as np
import pytest

from mcvae import data


def test_array_formats_load_equal_datasets(tmp_path):
    images = np.random.default_rng(0).integers(0, 256, (10, 3, 4), np.uint8)
    np.save(tmp_path / "a.npy", images)
    np.savez(tmp_path / "a.npz", X=images, y=np.arange(10))
    (tmp_path / "a-idx3-ubyte.gz").write_bytes(
        gzip.compress(struct.pack(">4I", 0x803, 10, 3, 4) + images.tobytes())
    )
    first, *others = (data.load(path) for path in sorted(tmp_path.iterdir()))
    assert (first.train.shape, first.test.shape) == ((8, 3, 4, 1), (2, 3, 4, 1))
    assert {x.tobytes() for x in (*first.train, *first.test)} == {x.tobytes() for x in images}
    for other in others:
        np.testing.assert_array_equal(other.train, first.train)
    assert (data.load(tmp_path / "a.npy", split_seed=1).test != first.test).any()


@pytest.mark.parametrize(
    ("array", "message"),
    [
        (np.zeros((0, 3)), "no rows"),
        (np.zeros(9), "a table or a stack of images"),
        (np.array([["a"]]), "real numbers"),
        (np.array([[{}]]), "cannot read"),
        (np.array([[1, np.inf]] * 5), "infinite value in row 1"),
        (np.array([[1, np.nan]] * 5), "no value in the training split"),
    ],
)
def test_invalid_array_error_names_the_cause(array, message, tmp_path):
    np.save(tmp_path / "a.npy", array)
    with pytest.raises(ValueError, match=message):
        data.load(tmp_path / "a.npy")


def test_oversized_files_are_rejected_before_loading(tmp_path):
    (tmp_path / "a.idx").write_bytes(struct.pack(">4I", 0x803, 10**7, 28, 28))
    np.lib.format.open_memmap(tmp_path / "a.npy", "w+", np.uint8, (10**7, 784))
    with (tmp_path / "a.csv").open("wb") as sparse:
        sparse.truncate(2**31)
    for path in tmp_path.iterdir():
        with pytest.raises(ValueError, match="the limit is"):
            data.load(path)
