"""Checks, clips and rescales stored examples on the host, before a `VAE` observes them."""

import dataclasses
from typing import Any, NamedTuple

import numpy as np

from mcvae._core.errors import UsageError
from mcvae._core.numerics import Shape
from mcvae.data import Dataset
from mcvae.models.likelihoods import Likelihood

_MAX_OUTLIER_WARNINGS = 3


class FeatureUnits(NamedTuple):
    """The conversion of features to a model's units: (x - shift) / scale."""

    shift: Any
    scale: Any  # None if the model does not standardize.
    are_pixels: bool  # Gray levels, which the model takes in [0, 1].
    std: Any  # The standard deviation of each converted feature.


def check_dataset(dataset: Dataset, likelihood: Likelihood, shape: Shape, num_labels: int) -> None:
    """Raises unless `dataset` matches a model's `likelihood`, example `shape` and `num_labels`."""
    if dataset.train.shape[1:] not in (tuple(shape), (*shape, 1)):
        raise UsageError(f"the model takes examples of {shape}, got {dataset.train.shape[1:]}")
    likelihood.check_data(dataset)
    labels = dataset.train_labels
    if labels is not None and len(invalid := np.setdiff1d(labels, np.arange(-1, num_labels))):
        raise UsageError(
            f"labels must be class indices below {num_labels}, or -1 for none, got {invalid[0]}"
        )


def handle_outliers(
    likelihood: Likelihood, dataset: Dataset, held_out: Dataset
) -> tuple[Dataset, list[str]]:
    """Returns `held_out`, clipped unless `likelihood` is robust, and warnings of its outliers."""
    if not (dataset.is_table and likelihood.standardized):
        return held_out, []
    clipped, outliers = dataset.clip_outliers(held_out.test)
    is_robust, names = likelihood.is_robust_to_outliers(), dataset.columns
    warnings = [
        f"Column {names[cell.feature] if names else cell.feature + 1} has {cell.value:g} "
        f"in a {held_out.split} row, but runs from {cell.train_min:g} to {cell.train_max:g} in "
        f"training{'' if is_robust else '; the metrics use the nearer bound'}."
        for cell in outliers[:_MAX_OUTLIER_WARNINGS]
    ]
    return held_out if is_robust else dataclasses.replace(held_out, test=clipped), warnings
