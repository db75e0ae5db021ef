"""Operations on a batch: a pytree of arrays, each with the examples on its first axis."""

import operator
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import jax
import numpy as np

from mcvae._core.errors import UsageError

Batch = Any


def count_examples(batch: Batch) -> int:
    """Returns the length that all arrays of `batch` have."""
    lengths = {np.shape(leaf)[:1] for leaf in jax.tree.leaves(batch)}
    if len(lengths) != 1 or lengths & {(), (0,)}:
        raise UsageError(
            "every array of a batch must hold the same examples, at least one, on its first axis; "
            f"got shapes {jax.tree.map(np.shape, batch)}"
        )
    return lengths.pop()[0]


def take_examples(batch: Batch, indices: Any) -> Batch:
    """Returns the examples of `batch` at `indices`, a slice or an array."""
    return jax.tree.map(lambda leaf: leaf[indices], batch)


def get_features(batch: Batch) -> Any:
    """Returns the examples of `batch`, which is an array or {"x": array, "label": labels}."""
    return batch["x"] if isinstance(batch, Mapping) else batch


def get_labels(batch: Batch) -> Any:
    """Returns the labels of `batch`, or None if it has none."""
    return batch.get("label") if isinstance(batch, Mapping) else None


def make_batch(features: Any, labels: Any) -> Batch:
    """Returns the batch of `features` and `labels`, or only `features` if `labels` is None."""
    return features if labels is None else {"x": features, "label": labels}


def replace_features(batch: Batch, features: Any) -> Batch:
    """Returns `batch` with `features` in place of its examples."""
    return {**batch, "x": features} if isinstance(batch, Mapping) else features


def map_padded_batches(
    function: Callable[[np.ndarray], Any], indices: np.ndarray, batch_size: int
) -> Iterator[tuple[np.ndarray, Any]]:
    """Calls `function` on `batch_size` of the `indices` at a time, so that it compiles once.

    Args:
        function: Maps indices to a pytree of arrays with one row per index.
        indices: The indices of all examples.
        batch_size: The last batch is padded to this size with copies of its last index.

    Yields:
        Each batch's indices and its outputs on the host, without the padding.
    """
    for start in range(0, len(indices), batch_size):
        batch_indices = indices[start : start + batch_size]
        padded = np.pad(batch_indices, (0, batch_size - len(batch_indices)), "edge")
        drop_padding = operator.itemgetter(slice(len(batch_indices)))
        yield batch_indices, jax.tree.map(drop_padding, jax.device_get(function(padded)))
