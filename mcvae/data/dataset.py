"""Holds training and held-out examples in memory."""

import dataclasses
import functools
import zlib
from typing import Any, Self

import numpy as np
from jax.typing import ArrayLike

from mcvae._core.errors import UsageError
from mcvae.data.arrays import check_size, validate_examples
from mcvae.data.batches import Batch, make_batch
from mcvae.data.folds import assign_folds
from mcvae.data.labels import UNLABELED, LabelError, encode_labels
from mcvae.data.moments import Outlier, clip_outliers, compute_moments
from mcvae.data.statistics import DataStatistics
from mcvae.data.tables.columns import FEATURE_KINDS, Column, get_feature_columns
from mcvae.data.tables.label_model import LabelModel, fit_label_model

_MAX_ROWS_FOR_SCALING = 20_000


@dataclasses.dataclass(frozen=True, eq=False)
class Dataset:
    """Training and held-out examples: uint8, or floats with NaN for a missing cell.

    Floats are float32, unless that would lose the differences within a column.

    Attributes:
        name: The name or path of the source.
        train, test: Images as (examples, height, width, channels), or tables as (examples,
            columns).
        columns: The names of a table's columns.
        split: "test", or "validation" if `test` was split from the training set.
        shift, scale: The examples are (raw data - shift) / scale.
        train_labels, test_labels: Each example's class index, or -1 if it is unlabeled. They are
            None for data without labels.
        classes: The name of each class.
        from_bits: Whether uint8 zeros and ones were scaled to 0 and 255.
        schema: How each column of a table was read, including those that are not modeled.
        reserved: The same data with its test set held out, if `test` holds validation examples.
        fold_seed: The seed of the hash that assigns examples to folds.
    """

    name: str
    train: np.ndarray
    test: np.ndarray
    columns: tuple[str, ...] = ()
    split: str = "test"
    shift: Any = 0.0
    scale: Any = 1.0
    train_labels: np.ndarray | None = None
    test_labels: np.ndarray | None = None
    classes: tuple[str, ...] = ()
    from_bits: bool = False
    schema: tuple[Column, ...] = ()
    reserved: "Dataset | None" = None
    fold_seed: int = 0

    def __str__(self) -> str:
        shape = "x".join(map(str, self.train.shape[1:]))
        counts = f"{len(self.train):,} training and {len(self.test):,} {self.split} examples"
        return f"{self.name} ({counts} of {shape})"

    def __repr__(self) -> str:
        return f"<Dataset {self}>"

    @property
    def is_table(self) -> bool:
        """Whether each example is a row of features, and not an image."""
        return self.train.ndim == 2

    @property
    def has_uint8_images(self) -> bool:
        """Whether the examples are 8-bit images, which are never standardized."""
        return self.train.dtype == np.uint8 and not self.is_table

    def examples(self, with_labels: bool = False) -> tuple[Batch, Batch]:
        """Returns the training and the held-out examples, as the batches that a model takes.

        Args:
            with_labels: Whether each split is {"x": examples, "label": class indices}, and not an
                array of examples.
        """
        train_labels, test_labels = self._get_labels() if with_labels else (None, None)
        return make_batch(self.train, train_labels), make_batch(self.test, test_labels)

    def for_validation(self, count: int) -> Self:
        """Returns the data with its last `count` training examples as `test`."""
        if count >= len(self.train):
            raise UsageError(f"`validation={count}` leaves none of {len(self.train)} to train on")
        splits: dict[str, Any] = {"train": self.train[:-count], "test": self.train[-count:]}
        if (labels := self.train_labels) is not None:
            splits |= {"train_labels": labels[:-count], "test_labels": labels[-count:]}
        return dataclasses.replace(self, split="validation", **splits)

    def with_validation(self, fraction: float, seed: int = 0) -> Self:
        """Returns the data with a random `fraction` of `train` as `test`, and any test reserved."""
        if (count := max(2, round(fraction * len(self.train)))) >= len(self.train):
            raise UsageError(f"{self} has too few examples to hold out {count} for validation")
        order = np.random.default_rng([seed, 1]).permutation(len(self.train))
        labels = None if self.train_labels is None else self.train_labels[order]
        shuffled = dataclasses.replace(self, train=self.train[order], train_labels=labels)
        reserved = shuffled if len(self.test) else None
        return dataclasses.replace(shuffled.for_validation(count), reserved=reserved)

    def split_by_content(self, fold_count: int, seed: int = 0) -> tuple[Self, np.ndarray]:
        """Splits the training and validation examples again, by a hash of their values.

        Args:
            fold_count: The number of folds.
            seed: The first seed of the hash to try.

        Returns:
            The data with fold 0 as its validation examples, and the fold of each training example.
        """
        if self.split != "validation":
            raise UsageError(f"`cross_fit` needs validation examples, and {self} has none")
        x = np.concatenate([self.train, self.test])
        folds, seed = assign_folds(x // 255 if self.from_bits else x, fold_count, seed)
        is_train = folds > 0
        splits: dict[str, Any] = {"train": x[is_train], "test": x[~is_train]}
        if self.train_labels is not None:
            labels = np.concatenate(self._get_labels())
            splits |= {"train_labels": labels[is_train], "test_labels": labels[~is_train]}
        return dataclasses.replace(self, fold_seed=seed, **splits), folds[is_train]

    def partly_labeled(self, count: int, seed: int = 0) -> Self:
        """Returns the data with most training labels set to -1, for semi-supervised learning.

        Args:
            count: The number of labels to keep, divided among the classes as evenly as possible.
            seed: The seed of their selection.
        """
        labels = self._get_labels()[0]
        indices = np.random.default_rng(seed).permutation(np.flatnonzero(labels != UNLABELED))
        if count > len(indices):
            raise UsageError(f"`labeled={count}` exceeds the {len(indices)} training labels")
        indices = indices[np.argsort(labels[indices], kind="stable")]
        rank_in_class = np.arange(len(indices)) - np.searchsorted(labels[indices], labels[indices])
        indices = indices[np.argsort(rank_in_class, kind="stable")[:count]]
        partial_labels = np.full_like(labels, UNLABELED)
        partial_labels[indices] = labels[indices]
        return dataclasses.replace(self, train_labels=partial_labels)

    def as_stored(self) -> Self:
        """Returns the data with values 0 and 1 again, if it is `from_bits`."""
        if not self.from_bits:
            return self
        train, test = self.train // 255, self.test // 255
        reserved = self.reserved and self.reserved.as_stored()
        return dataclasses.replace(self, train=train, test=test, from_bits=False, reserved=reserved)

    def as_numbers(self) -> Self:
        """Returns uint8 data as float32 with its stored values, so that it is not pixel data."""
        if self.train.dtype != np.uint8:
            return self
        check_size(f"{self.name}, as float32,", 4 * self.train.size)
        stored = self.as_stored()
        train, test = stored.train.astype(np.float32), stored.test.astype(np.float32)
        return dataclasses.replace(stored, train=train, test=test)

    def standardized(self) -> Self:
        """Returns a table scaled per column, or float images scaled jointly, by `train`."""
        if self.has_uint8_images:
            return self
        statistics = self.describe().standardized()
        shift, scale = statistics.shift, statistics.scale
        train, test = (((x - shift) / scale).astype(np.float32) for x in (self.train, self.test))
        return dataclasses.replace(
            self, train=train, test=test, shift=shift, scale=scale, schema=(), reserved=None
        )

    def value_range(self) -> tuple[float, float]:
        """Returns the minimum and maximum of both splits, with uint8 as [0, 1]."""
        if self.train.dtype == np.uint8:
            return 0.0, 1.0
        splits = [x for x in (self.train, self.test) if len(x)]
        return float(min(map(np.nanmin, splits))), float(max(map(np.nanmax, splits)))

    def has_missing(self) -> bool:
        """Returns whether any cell is NaN."""
        return any(x.dtype != np.uint8 and np.isnan(x).any() for x in (self.train, self.test))

    def describe(self) -> DataStatistics:
        """Returns the statistics from which a model is built."""
        train, divisor = self.train, 255 if self.train.dtype == np.uint8 else 1
        subsample = train[:: max(1, len(train) // 2000)]
        moments = None if self.has_uint8_images else self._moments
        mean = train.mean(0, np.float64) if moments is None else moments[0]
        checksum = zlib.crc32(self.test.data, zlib.crc32(train.data))
        if self.reserved:
            checksum = zlib.crc32(self.reserved.test.data, checksum)
        label_bytes = np.concatenate(self._get_labels()).tobytes() if self.classes else b""
        return DataStatistics(
            mean=(mean / divisor).astype(np.float32),
            spread=float(np.sqrt(np.nanmean(np.square(subsample - mean)))) / divisor,
            missing=self.has_missing(),
            shift=self.shift,
            scale=self.scale,
            columns=self.columns,
            checksum=checksum,
            num_examples=len(train),
            classes=self.classes,
            label_checksum=zlib.crc32(label_bytes),
            dtype="uint8" if divisor > 1 else "float32",
            moments=moments,
            schema=self._fit_schema() if self.is_table else self.schema,
            from_bits=self.from_bits,
            fold_seed=self.fold_seed,
        )

    def fit_label_model(self, uses_features: bool) -> LabelModel | None:
        """Returns the distribution of a table's label, given the row if `uses_features`."""
        columns = get_feature_columns(self.schema)
        if self.train_labels is None or not self.is_table or not columns:
            return None
        inputs = columns if uses_features else []
        return fit_label_model(self.train, self.train_labels, len(self.classes), inputs)

    def clip_outliers(self, rows: np.ndarray) -> tuple[np.ndarray, list[Outlier]]:
        """Clips the cells of held-out `rows` that lie far outside the training range.

        Returns:
            The clipped rows, and one `Outlier` for each column that has any.
        """
        return clip_outliers(self.train, rows, self._moments[1])

    @functools.cached_property
    def _moments(self) -> tuple[np.ndarray, np.ndarray]:
        return compute_moments(self.train)

    def _fit_schema(self) -> tuple[Column, ...]:
        features = iter(self.train[:: 1 + len(self.train) // _MAX_ROWS_FOR_SCALING].T)
        return tuple(
            c.fit_scaling(next(features)) if c.kind in FEATURE_KINDS else c for c in self.schema
        )

    def _get_labels(self) -> tuple[np.ndarray, np.ndarray]:
        if self.train_labels is None or self.test_labels is None:
            raise UsageError(
                f"{self.name} has no labels; set a table's `label_column`, save them in an .npz "
                "file as y or labels, or put a named data set's label files beside its images"
            )
        return self.train_labels, self.test_labels


def from_arrays(
    train: ArrayLike,
    test: ArrayLike | None = None,
    *,
    train_labels: ArrayLike | None = None,
    test_labels: ArrayLike | None = None,
    name: str = "arrays",
    columns: tuple[str, ...] = (),
    test_fraction: float = 0.2,
    seed: int = 0,
) -> Dataset:
    """Builds a data set from arrays. Examples with every cell missing are dropped.

    Args:
        train: A table, or images, with the examples on the first axis.
        test: Held-out examples. If None, a fraction of `train` is held out.
        train_labels, test_labels: An integer or a string for each example.
        name: The name of the data in messages.
        columns: The names of a table's columns.
        test_fraction: The fraction to hold out, if `test` is None.
        seed: The seed of that split.

    Returns:
        The validated `Dataset`.
    """
    columns = columns or tuple(map(str, getattr(train, "columns", ())))
    splits = [validate_examples(name, train)]
    splits += [] if test is None else [validate_examples(name, test, splits[0].dtype == np.float64)]
    if splits[-1].dtype == np.float64 and splits[0].dtype == np.float32:
        splits[0] = validate_examples(name, train, use_float64=True)
    raw_labels = [y for y in (train_labels, test_labels) if y is not None]
    labels, classes = encode_labels(raw_labels) if raw_labels else ([], ())
    label_counts, example_counts = list(map(len, labels)), list(map(len, splits))
    if labels and label_counts != example_counts:
        raise LabelError(f"{name} has {label_counts} labels for {example_counts} examples")
    indices = [_index_nonempty_rows(name, x) for x in splits]
    if test is None:
        order = np.random.default_rng(seed).permutation(np.arange(len(splits[0]))[indices[0]])
        if len(order) < 4:
            raise UsageError(f"{name} has {len(order)} sample(s), too few to split; 4 are needed")
        count = min(max(2, round(test_fraction * len(order))), len(order) - 2) * (test_fraction > 0)
        splits, labels, indices = splits * 2, labels * 2, [order[count:], order[:count]]
    train, test = splits[0][indices[0]], splits[1][indices[1]]
    if (train.shape[1:], train.dtype) != (test.shape[1:], test.dtype):
        raise UsageError(
            f"{name} has training examples of {train.dtype} {train.shape[1:]}, "
            f"but test examples of {test.dtype} {test.shape[1:]}"
        )
    if train.dtype != np.uint8 and (empty_features := np.flatnonzero(np.isnan(train).all(0))).size:
        feature = columns[empty_features[0]] if columns else int(empty_features[0])
        raise UsageError(f"{name}: feature {feature!r} has no value in the training split")
    y_train, y_test = (labels[0][indices[0]], labels[1][indices[1]]) if labels else (None, None)
    dataset = Dataset(name, train, test, columns, train_labels=y_train, test_labels=y_test)
    return _scale_bits_to_pixels(dataclasses.replace(dataset, classes=classes))


def build_unsplit_dataset(examples: ArrayLike, labels: ArrayLike | None = None) -> Dataset:
    """Validates `examples` as `from_arrays` does, and uses them and `labels` for both splits."""
    x = validate_examples("the data", examples)
    indices = _index_nonempty_rows("the data", x)
    x, y = x[indices], None if labels is None else np.asarray(labels)[indices]
    return _scale_bits_to_pixels(Dataset("the data", x, x, train_labels=y, test_labels=y))


def _scale_bits_to_pixels(dataset: Dataset) -> Dataset:
    """Scales uint8 data of only 0 and 1 to 0 and 255, since it is binary and not nearly black."""
    train, test = dataset.train, dataset.test
    if not all(x.dtype == np.uint8 and x.max(initial=0) <= 1 for x in (train, test)):
        return dataset
    return dataclasses.replace(dataset, train=train * 255, test=test * 255, from_bits=True)


def _index_nonempty_rows(name: str, x: np.ndarray) -> Any:
    """Returns a mask of the rows of `x` that have a value, or a slice (no copy) if all do."""
    if x.dtype == np.uint8 or (has_value := ~np.isnan(x).reshape(len(x), -1).all(1)).all():
        return slice(None)
    if not has_value.any():
        raise UsageError(f"{name} has no rows")
    return has_value
