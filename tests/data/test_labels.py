"""Conversion of labels to class indices."""

import numpy as np
import pandas as pd
import pytest

import mcvae
from mcvae import data
from mcvae.data.labels import encode_labels


@pytest.mark.parametrize(
    ("labels", "expected_indices", "expected_classes"),
    [
        ([7, 3, -1, 7], [1, 0, -1, 1], ("3", "7")),
        ([[1.0], [np.nan], [0.0]], [1, -1, 0], ("0", "1")),
        ([-1, 1, 1], [0, 1, 1], ("-1", "1")),
        (["10", "2", ""], [1, 0, -1], ("2", "10")),
        (["cat", pd.NA, pd.NaT, np.nan, "NaT"], [1, -1, -1, -1, 0], ("NaT", "cat")),
        (["cat", None, "ant"], [1, -1, 0], ("ant", "cat")),
    ],
)
def test_labels_are_encoded_as_sorted_class_indices(labels, expected_indices, expected_classes):
    (indices,), names = encode_labels([labels])
    assert (indices.tolist(), names) == (expected_indices, expected_classes)


def test_label_string_none_is_a_class():
    frame = pd.DataFrame({"x": np.arange(8.0), "y": ["None", "Mild", None, "Severe"] * 2})
    assert mcvae.data.load(frame, label_column="y").classes == ("Mild", "None", "Severe")


@pytest.mark.parametrize(
    ("y", "cause"), [(np.linspace(0, 1, 8), "integers or strings"), ([0, 1], "2")]
)
def test_invalid_labels_raise_only_if_labels_are_needed(y, cause, tmp_path):
    np.savez(path := tmp_path / "x.npz", x=np.ones((8, 2)), y=y)
    assert data.load(path).train_labels is None
    with pytest.raises(ValueError, match=cause):
        data.load(path, need_labels=True)
