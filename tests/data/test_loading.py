"""`load` on the bundled digits, and on arrays and images in several forms."""

import numpy as np
import pytest
import scipy.sparse
from helpers import SHARED, requires_shared_data
from PIL import Image

from mcvae import data


def test_bundled_labels_match_their_digits():
    digits = data.load()
    means = np.stack([digits.train[digits.train_labels == n].mean(0) for n in range(10)])
    nearest = np.square(digits.test[:, None] - means).sum((2, 3, 4)).argmin(1)
    assert (nearest == digits.test_labels).mean() > 0.78
    assert means.sum((1, 2, 3)).argmin() == digits.classes.index("1") == 1


@requires_shared_data
def test_bundled_digits_are_subsets_of_mnist_splits():
    full, small = data.load("mnist", SHARED / "data"), data.load()
    assert (len(full.train), len(full.test)) == (60_000, 10_000)
    for subset, full_split in ((small.train, full.train), (small.test, full.test)):
        assert {x.tobytes() for x in subset} <= {x.tobytes() for x in full_split}


def test_images_load_from_directories_rows_and_channels_first(tmp_path):
    images = np.random.default_rng(0).integers(0, 256, (6, 8, 8, 3), np.uint8)
    for index, image in enumerate(images):
        (tmp_path / "pets" / ("cat", "dog")[index % 2]).mkdir(parents=True, exist_ok=True)
        resized = Image.fromarray(image).resize((8 + index, 8))
        resized.save(tmp_path / "pets" / ("cat", "dog")[index % 2] / f"{index}.PNG")
    pets = data.load(tmp_path / "pets", image_shape=(4, 6))
    assert (pets.train.shape[1:], pets.classes) == ((4, 6, 3), ("cat", "dog"))
    np.savetxt(tmp_path / "p.csv", np.c_[np.arange(6) % 2, images.reshape(6, -1)], "%d", ",")
    rows = data.load(tmp_path / "p.csv", image_shape=(8, 8, 3))
    np.testing.assert_array_equal(rows.train, data.load(images.transpose(0, 3, 1, 2)).train)
    assert rows.train.dtype == np.uint8 and rows.classes == ("0", "1")
    (tmp_path / "a.mat").touch()
    with pytest.raises(ValueError, match=r"must be a \.csv"):
        data.load(tmp_path / "a.mat")


def test_masked_cells_and_markers_in_arrays_are_missing():
    x = np.arange(24).reshape(8, 3)
    x[1, 2] = -999
    masked = np.ma.masked_equal(x, -999)
    for dataset in (
        data.load(masked),
        data.from_arrays(masked),
        data.load(x, missing_values=[-999]),
    ):
        cells = np.concatenate([dataset.train, dataset.test])
        assert np.isnan(cells).sum() == 1 and np.nanmin(cells) == 0
    dataset = data.load(masked, missing_values=[7])
    assert np.isnan(np.concatenate([dataset.train, dataset.test])).sum() == 2
    assert masked.mask.sum() == 1


def test_sparse_matrix_equals_its_dense_array():
    x = np.random.default_rng(0).normal(size=(100, 3)).round(2).clip(0)
    sparse = data.load(scipy.sparse.csr_matrix(x))
    np.testing.assert_array_equal(sparse.train, data.load(x).train)
