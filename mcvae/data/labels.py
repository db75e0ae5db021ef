"""Converts class labels to class indices."""

import contextlib
from collections.abc import Sequence

import numpy as np
from jax.typing import ArrayLike

from mcvae._core.errors import UsageError
from mcvae.data.arrays import is_null_object

MAX_CLASSES = 1000
UNLABELED = -1


class LabelError(UsageError):
    """The labels are not one class per example."""


def encode_labels(splits: Sequence[ArrayLike]) -> tuple[list[np.ndarray], tuple[str, ...]]:
    """Returns each split's class indices, with -1 for no label, and the sorted class names.

    Args:
        splits: For each split, one integer or string per example. A null object or an empty string
            marks an unlabeled example. So does -1, unless the only other label is 1.
    """
    arrays = [np.asarray(split) for split in splits]
    if invalid_shapes := [x.shape for x in arrays if x.ndim == 0 or x.size != len(x)]:
        raise LabelError(f"labels must be one class per example, got shape {invalid_shapes[0]}")
    labels = np.concatenate([x.ravel() for x in arrays])
    if labels.dtype.kind in "OSU":
        is_null = np.array(list(map(is_null_object, labels)), bool)
        labels = labels.astype(str)
        labels = np.where(is_null | (labels == ""), "nan", labels)
        with contextlib.suppress(ValueError):  # Numbers in a text file sort as numbers.
            labels = labels.astype(float)
    if labels.dtype.kind == "U":
        is_labeled = labels != "nan"
    else:
        labels = labels.astype(float)
        is_labeled = ~np.isnan(labels)
        if len(non_integers := labels[is_labeled & (labels % 1 != 0)]):
            raise LabelError(f"labels must be integers or strings, got {non_integers[0]:g}")
        if set(np.unique(labels[is_labeled])) != {-1, 1}:
            is_labeled &= labels != UNLABELED
        labels = np.where(is_labeled, labels, 0).astype(np.int64)
    classes, class_indices = np.unique(labels[is_labeled], return_inverse=True)
    if not 0 < len(classes) <= MAX_CLASSES:
        raise LabelError(f"labels must name 1 to {MAX_CLASSES:,} classes, got {len(classes):,}")
    encoded = np.full(len(labels), UNLABELED, np.int32)
    encoded[is_labeled] = class_indices
    boundaries = np.cumsum([len(x) for x in arrays[:-1]], dtype=int)
    return np.split(encoded, boundaries), tuple(map(str, classes))
