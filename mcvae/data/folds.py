"""Assigns rows to folds by a hash of their values, so that duplicates share a fold."""

import zlib

import numpy as np

from mcvae._core.errors import UsageError

_MAX_SEEDS = 100


def hash_rows(x: np.ndarray, seed: int = 0) -> np.ndarray:
    """Returns the CRC-32 of each row of `x` as float32, started from `seed`."""
    hashes: list[int] = []
    for chunk in np.array_split(x, 1 + x.size // 2**22):
        rows = np.nan_to_num(chunk.astype(np.float32), nan=np.inf) + np.float32(0)  # -0 becomes 0.
        hashes += (zlib.crc32(row.tobytes(), seed) for row in rows)
    return np.array(hashes, np.int64)


def assign_folds(x: np.ndarray, fold_count: int, first_seed: int) -> tuple[np.ndarray, int]:
    """Returns the fold of each row of `x`, and the seed of the hash.

    That is the first seed from `first_seed` that leaves two rows in fold 0, for validation, and two
    outside each of the `fold_count` folds, for training.
    """
    for seed in range(first_seed, first_seed + _MAX_SEEDS):
        folds = hash_rows(x, seed) % fold_count
        sizes = np.bincount(folds)
        if sizes[0] >= 2 and sizes.max() <= len(x) - 2:
            return folds, seed
    raise UsageError(f"`cross_fit` needs more distinct rows for {fold_count} folds; disable it")


def has_chance_duplicates(x: np.ndarray) -> bool:
    """Returns whether a row of `x` would have a duplicate even with each column shuffled.

    A duplicate is then not a copy but a frequent value, which every model should be trained on.
    """
    expected_duplicates = len(x) - 1.0
    for column in x.reshape(len(x), -1).T:
        counts = np.unique(column, return_counts=True)[1]
        expected_duplicates *= counts @ (counts - 1) / max(1, len(x) * (len(x) - 1))
        if expected_duplicates < 1:
            return False
    return True
