"""The options that decide how a user's data is read."""

import dataclasses
from collections.abc import Mapping, Sequence

from mcvae.data.tables.columns import Column


@dataclasses.dataclass(frozen=True)
class ReadOptions:
    """The arguments of `mcvae.data.load`, and the `schema` of a model that is already trained."""

    columns: Sequence[str] = ()
    drop_columns: Sequence[str] = ()
    decimal: str | None = None
    label_column: str | None = None
    header: bool | None = None
    column_types: Mapping[str, str] = dataclasses.field(default_factory=dict)
    detect_columns: bool = False
    image_shape: Sequence[int] = ()
    missing_values: Sequence[str] = ()
    schema: Sequence[Column] = ()

    def select_names(self, names: Sequence[str]) -> list[str]:
        """Returns the `names` that `columns` and `drop_columns` select, in any letter case."""
        selected = set(map(str.casefold, self.columns or names))
        selected -= set(map(str.casefold, self.drop_columns))
        return [name for name in names if name.casefold() in selected]
