import pytest

from mcvae.data import sources
from mcvae.data.readers.options import ReadOptions
from mcvae.data.tables.columns import get_feature_columns


@pytest.fixture
def read_table(tmp_path):
    """A function that writes `text` to a file, and reads it as an Arrow table."""

    def write_and_read(text, **options):
        (path := tmp_path / "table.csv").write_text(text, "utf-8", newline="")
        return sources.read_source(path, ReadOptions(**options))

    return write_and_read


@pytest.fixture
def read_features(read_table):
    """A function that returns the values and names of the modeled columns of `text`."""

    def read_and_encode(text, **options):
        splits, schema = sources.encode_table(read_table(text, **options), ReadOptions(**options))
        return splits.examples[0], tuple(column.name for column in get_feature_columns(schema))

    return read_and_encode
