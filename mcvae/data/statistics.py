"""The statistics of a training set, and their JSON form."""

import dataclasses
from typing import Any, Self

import numpy as np

from mcvae.data.batches import Batch, make_batch
from mcvae.data.tables.columns import Column, get_feature_columns
from mcvae.data.tables.label_model import LabelModel


@dataclasses.dataclass(frozen=True, eq=False)
class DataStatistics:
    """The statistics of a training set from which a model is built. A run directory stores them.

    Attributes:
        mean: The mean example, with uint8 scaled to [0, 1], after any `shift` and `scale`.
        spread: The root mean variance of a feature, in the same units.
        missing: Whether any cell is NaN.
        shift, scale: A model takes (raw data - shift) / scale.
        columns: The names of a table's features.
        checksum: The CRC-32 of the examples.
        num_examples: The size of the training set.
        classes: The name of each class, if the data has labels.
        label_checksum: The CRC-32 of the labels.
        dtype: "uint8" or "float32", as the examples are stored.
        moments: Each stored feature's mean and standard deviation, until `standardized`.
        schema: How each column of a table was read, including those that are not modeled.
        from_bits: Whether its pixels were stored as 0 and 1.
        fold_seed: The seed of the hash that assigns examples to folds.
        label_model: The distribution of a table's label.
        format_version: The format of the run that wrote them, which decides how rows are scored.
        row_checksums: Only in format 2: the CRC-32 of each training and then each validation row.
    """

    mean: np.ndarray
    spread: float
    missing: bool
    shift: Any
    scale: Any
    columns: tuple[str, ...]
    checksum: int
    num_examples: int = 0
    classes: tuple[str, ...] = ()
    label_checksum: int = 0
    dtype: str = "float32"
    moments: tuple[np.ndarray, np.ndarray] | None = None
    schema: tuple[Column, ...] = ()
    from_bits: bool = False
    fold_seed: int = 0
    label_model: LabelModel | None = None
    format_version: int = 3
    row_checksums: tuple[int, ...] = ()

    def __repr__(self) -> str:
        return (
            f"DataStatistics(shape={self.shape}, num_examples={self.num_examples}, "
            f"num_classes={len(self.classes)}, missing={self.missing})"
        )

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of one example."""
        return self.mean.shape

    @property
    def is_table(self) -> bool:
        """Whether each example is a row of features, and not an image."""
        return len(self.shape) == 1

    @property
    def has_uint8_images(self) -> bool:
        """Whether the examples are 8-bit images, which are never standardized."""
        return self.dtype == "uint8" and not self.is_table

    def standardized(self, by_kind: bool = False) -> Self:
        """Returns the statistics for a model that scales its data, unless it is scaled or pixels.

        A table is scaled per column, and float images jointly. If `by_kind`, each column has the
        `shift` and `scale` of its `Column`.
        """
        if self.moments is None or self.has_uint8_images:
            return dataclasses.replace(self, moments=None)
        mean, std = self.moments
        shift, scale = mean, std
        if by_kind:
            columns = get_feature_columns(self.schema)
            shift, scale = np.array([(column.shift, column.scale) for column in columns]).T
        elif not self.is_table:
            shift, scale = mean.mean(), np.sqrt(np.mean(std**2) + mean.var())
        scale = np.where(scale > 0, scale, 1)
        return dataclasses.replace(
            self,
            mean=((mean - shift) / scale).astype(np.float32),
            spread=float(np.sqrt(np.mean((std / scale) ** 2))),
            shift=shift,
            scale=scale,
            moments=None,
        )

    def blank_batch(self, with_labels: bool) -> Batch:
        """Returns one stored example of zeros, with a label if `with_labels`, for its shapes."""
        x = np.zeros((1, *self.shape), self.dtype)
        return make_batch(x, np.zeros(1, np.int32) if with_labels else None)

    def to_json(self) -> dict[str, Any]:
        """Returns the fields as lists and numbers, without `row_checksums`."""
        fields = {n: np.asarray(x).tolist() for n, x in vars(self).items() if n != "schema"}
        del fields["row_checksums"]
        label_model = self.label_model and vars(self.label_model)
        return fields | {"schema": list(map(vars, self.schema)), "label_model": label_model}

    @classmethod
    def from_json(cls, saved: dict[str, Any]) -> Self:
        """Returns the statistics whose `to_json` gave `saved`."""
        fields: dict[str, Any] = {name: np.array(saved[name]) for name in ("shift", "scale")}
        fields |= {n: tuple(saved.get(n, ())) for n in ("columns", "classes", "row_checksums")}
        fields["schema"] = tuple(map(Column.from_json, saved["schema"]))
        fields["label_model"] = saved.get("label_model") and LabelModel(**saved["label_model"])
        fields["moments"] = saved.get("moments") and tuple(np.array(saved["moments"]))
        return cls(**{**saved, **fields, "mean": np.array(saved["mean"], np.float32)})
