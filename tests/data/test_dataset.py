"""Scaling and splitting of a `Dataset`."""

import numpy as np

from mcvae import data


def test_scaling_is_fitted_on_the_training_split_only():
    scaled = data.from_arrays([[1.0, 5], [3, 5], [np.nan, 5]], [[100.0, 6], [2, 5]]).standardized()
    np.testing.assert_array_equal(scaled.train, [[-1, 0], [1, 0], [np.nan, 0]])
    np.testing.assert_array_equal(scaled.test, [[98, 1], [0, 0]])


def test_standardization_keeps_small_differences_of_large_values():
    dataset = data.from_arrays(1_700_000_000 + np.arange(100.0)[:, None]).standardized()
    assert len(np.unique([*dataset.train, *dataset.test])) == 100


def test_labels_stay_with_their_rows_in_every_split(tmp_path):
    rows = [f"{n},{'abc'[n % 3]},{n}" for n in range(60)] + [",a,"]
    (path := tmp_path / "x.csv").write_text("\n".join(["u,Kind,v", *rows[::-1]]))
    full_dataset = data.load(path, label_column="kind")
    assert (full_dataset.columns, full_dataset.classes) == (("u", "v"), ("a", "b", "c"))
    for dataset in (full_dataset, full_dataset.for_validation(10)):
        for split in dataset.examples(with_labels=True):
            np.testing.assert_array_equal(split["label"], split["x"][:, 0] % 3)
    partial_dataset = full_dataset.partly_labeled(9, seed=1)
    is_labeled = partial_dataset.train_labels >= 0
    assert np.bincount(partial_dataset.train_labels[is_labeled]).tolist() == [3, 3, 3]
    np.testing.assert_array_equal(
        partial_dataset.train_labels[is_labeled], full_dataset.train_labels[is_labeled]
    )
    assert partial_dataset.describe().label_checksum != full_dataset.describe().label_checksum
