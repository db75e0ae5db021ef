"""Models the distribution of a table's label, to draw the labels of generated rows."""

import dataclasses
import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np

from mcvae.data.tables.columns import Column

_MAX_ROWS = 5000
_MAX_INPUT = 6.0  # In standard deviations.


@dataclasses.dataclass(frozen=True)
class LabelModel:
    """A classifier p(label | x) with one hidden layer. It does not affect the VAE.

    Attributes:
        frequencies: The fraction of the labeled rows in each class.
        moments: The mean and standard deviation of each input.
        layers: The weights and biases of each layer, if a classifier was fitted.
    """

    frequencies: list[float]
    moments: Any = ()
    layers: Any = ()

    def predict_probabilities(self, x: np.ndarray, columns: Sequence[Column]) -> np.ndarray:
        """Returns p(label | x), as (rows, classes), for rows `x` of the modeled `columns`."""
        probabilities = np.tile(self.frequencies, (len(x), 1))
        if self.layers:
            (weights, bias), (output_weights, output_bias) = self.layers
            hidden = _standardize(_expand_levels(x, columns), self.moments) @ weights + bias
            logits = hidden.clip(0) @ output_weights + output_bias
            odds = np.exp(logits - logits.max(1, keepdims=True))
            probabilities[:, np.flatnonzero(self.frequencies)] = odds / odds.sum(1, keepdims=True)
        return probabilities


def fit_label_model(
    x: np.ndarray, labels: np.ndarray, class_count: int, columns: Sequence[Column]
) -> LabelModel | None:
    """Returns a fitted `LabelModel`, or None if no row has a label.

    Args:
        x: Rows in the user's units and in random order.
        labels: Their class indices, with -1 for none.
        class_count: The number of classes.
        columns: The columns of `x`. If empty, only the frequencies are fitted.
    """
    if not len(labeled := np.flatnonzero(labels >= 0)):
        return None
    frequencies = (np.bincount(labels[labeled], minlength=class_count) / len(labeled)).tolist()
    first_per_class = labeled[np.unique(labels[labeled], return_index=True)[1]]
    if not columns or len(first_per_class) == 1:
        return LabelModel(frequencies)
    from sklearn.neural_network import MLPClassifier

    indices = np.union1d(labeled[:_MAX_ROWS], first_per_class)
    inputs = _expand_levels(x[indices], columns)
    classifier = MLPClassifier(32, solver="lbfgs", alpha=1.0, max_iter=100, random_state=0)
    with warnings.catch_warnings(action="ignore"):  # `max_iter` acts as early stopping.
        moments = [np.nanmean(inputs, 0).tolist(), np.nanstd(inputs, 0).tolist()]
        classifier.fit(_standardize(inputs, moments), labels[indices])
    layers: list[Any] = list(zip(classifier.coefs_, classifier.intercepts_, strict=True))
    if len(first_per_class) == 2:  # scikit-learn omits the first class, whose logit is 0.
        layers[1] = [np.insert(array, 0, 0, -1) for array in layers[1]]
    return LabelModel(frequencies, moments, [[w.tolist(), b.tolist()] for w, b in layers])


def _expand_levels(x: np.ndarray, columns: Sequence[Column]) -> np.ndarray:
    pairs = zip(columns, x.T[:, :, None], strict=True)
    return np.hstack([cells == c.codes if c.levels else cells for c, cells in pairs], dtype=float)


def _standardize(inputs: np.ndarray, moments: Any) -> np.ndarray:
    mean, std = np.array(moments, float)
    return np.nan_to_num((inputs - mean) / np.where(std > 0, std, 1)).clip(-_MAX_INPUT, _MAX_INPUT)
