"""Inference of column kinds, and conversion of cells to numbers."""

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

import mcvae
from mcvae.data import sources
from mcvae.data.readers.options import ReadOptions

NUMBERS = np.random.default_rng(0).normal(size=300).round(2)


def encode_columns(data):
    options = ReadOptions(detect_columns=True)
    splits, schema = sources.encode_table(sources.read_source(data, options), options)
    return splits.examples[0], {column.name: column for column in schema}


@pytest.mark.parametrize(
    ("series", "levels"),
    [
        (pd.Categorical([990, 10, 50, 20] * 75), (10, 20, 50, 990)),
        (pd.Categorical([f"{n:03}" for n in range(150)] * 2), tuple(f"{n:03}" for n in range(150))),
        (pd.Categorical(list("SML") * 100, list("SML"), ordered=True), ("S", "M", "L")),
        (pd.cut(NUMBERS, [-9, -1, 1, 9]), ("(-9, -1]", "(-1, 1]", "(1, 9]")),
        (pd.Categorical([1, "x", pd.NA, 2] * 75), ("1", "2", "x")),
        (pd.Series([1, "x", pd.NA, 2] * 75, dtype=object), ("1", "2", "x")),
    ],
)
def test_categories_are_modeled_in_their_order(series, levels):
    x, columns = encode_columns(pd.DataFrame({"a": series}))
    assert (columns["a"].kind, columns["a"].levels) == ("categorical", levels)
    np.testing.assert_array_equal(np.isnan(x[:, 0]), pd.isna(series))


@pytest.mark.parametrize(
    "data",
    [
        pd.DataFrame({"1": NUMBERS.astype(str)}),
        pd.DataFrame({"1": pd.arrays.SparseArray(NUMBERS)}),
        [[float(number), "ab"[index % 2]] for index, number in enumerate(NUMBERS)],
        pa.table({"1": pa.array(NUMBERS).cast(pa.decimal128(5, 2))}),
    ],
)
def test_numbers_in_other_containers_are_modeled(data):
    x, columns = encode_columns(data)
    assert columns["1"].kind == "real"
    np.testing.assert_array_equal(x[:, 0], np.float32(NUMBERS))


@pytest.mark.parametrize("negative_format", ["({:.2f})", "{:.2f}-", "<{:.2f}"])
def test_formatted_numbers_are_rejected(negative_format):
    cells = [negative_format.format(-x) if x < 0 else str(x) for x in NUMBERS]
    with pytest.raises(mcvae.UsageError, match="row 2 of column 'a' is not a number"):
        encode_columns(pd.DataFrame({"a": cells, "b": NUMBERS}))


def test_levels_ignore_letter_case_and_units_are_rejected(read_features):
    text = "a,b\n" + "".join(
        f"{a},{b}\n" for a, b in zip(["Yes", "yes", "no", "No"] * 2, ["Aa", "AA"] * 4, strict=True)
    )
    values, _ = read_features(text, detect_columns=True)
    assert values[:4].tolist() == [[1, 1], [1, 0], [0, 1], [0, 0]]
    with pytest.raises(ValueError, match="'0 kg' in row 1"):
        read_features("a,b\n" + "".join(f"{n} kg,{n}\n" for n in range(9)), detect_columns=True)


def test_parquet_file_equals_its_frame(tmp_path):
    size = pd.Categorical(list("SML") * 100, list("SML"))
    frame = pd.DataFrame({"x": NUMBERS, "size": size, "region": ["NA", "EU"] * 150})
    frame.to_parquet(path := tmp_path / "table.parquet")
    x, columns = encode_columns(path)
    np.testing.assert_array_equal(x, encode_columns(frame)[0])
    assert columns["size"].levels == ("S", "M", "L")
    path.write_bytes(path.read_bytes()[:-9])
    with pytest.raises(mcvae.UsageError, match=r"cannot read .*table\.parquet"):
        encode_columns(path)
