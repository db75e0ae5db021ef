"""Markers of missing cells in text files and frames."""

import numpy as np
import pandas as pd
import pytest

from mcvae.data import sources
from mcvae.data.readers.options import ReadOptions
from mcvae.data.tables.columns import Column, format_columns


def test_ambiguous_markers_are_values_in_text_columns(read_table):
    text = "region,strand,element,risk,x\nNA,+,Na,None,1\nEU,-,K,Low,?\nnull,N/A,#N/A,NaN,\n"
    assert read_table(text).to_pydict() == {
        "region": ["NA", "EU", None],
        "strand": ["+", "-", None],
        "element": ["Na", "K", None],
        "risk": ["None", "Low", None],
        "x": [1, None, None],
    }


def test_numeric_column_marker_applies_to_text_columns(read_table):
    table = read_table("region,element,x\nNA,Na,1\nEU,K,NA\nAPAC,Na,2\n")
    assert table["region"].to_pylist() == [None, "EU", "APAC"]
    assert table["element"].to_pylist() == ["Na", "K", "Na"]
    assert "read as missing: 'NA'" in format_columns(
        sources.encode_table(table, ReadOptions(detect_columns=True))[1]
    )


@pytest.mark.parametrize("marker", [".", "<NA>", "-", "None", "na"])
def test_markers_among_integers_are_missing(marker, read_table):
    assert read_table(f"a,b\n1,{marker}\n2,3\n3,4\n")["b"].to_pylist() == [None, 3, 4]


def test_levels_of_a_trained_model_are_not_markers(read_table):
    schema = Column("region", "binary", ("EU", "NA")), Column("sex", "binary", ("f", "m"))
    table = read_table(
        "region,sex,x\nNA,NA,NA\n", header=True, schema=(*schema, Column("x", "real"))
    )
    assert table.to_pylist() == [{"region": "NA", "sex": None, "x": None}]


def test_missing_values_option_replaces_default_markers(read_table):
    options = {"missing_values": ["NA", "-200"]}
    table = read_table("a,b\nNA,-200.0\n?,1.5\n,-200\n", **options)
    assert table.to_pydict() == {"a": [None, "?", None], "b": [None, 1.5, None]}
    frame = pd.DataFrame({"a": ["NA", "?", "x"], "b": [-200, 1, 2]})
    read_options = ReadOptions(detect_columns=True, **options)
    splits, _ = sources.encode_table(sources.read_source(frame, read_options), read_options)
    assert np.isnan(splits.examples[0]).tolist() == [[1, 1], [0, 0], [0, 0]]


def test_row_of_markers_is_not_dropped(read_table):
    assert len(read_table("a,b\n1,2\nNA,NA\n,\n3,4\n")) == 3
