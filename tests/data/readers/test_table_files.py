"""A text file keeps every value, column and row, or raises an error."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import mcvae
from mcvae.data.readers.options import ReadOptions
from mcvae.data.readers.table_files import read_text_table
from mcvae.data.tables.frames import make_names_unique

EXPECTED_VALUES = np.array([[1.5, 1200.0], [np.nan, -3.0], [0.25, 4.0]])


ROWS = (np.random.default_rng(0).random((12, 3)) / 4 + 0.1).round(3)


@pytest.mark.parametrize(
    "text",
    [
        "a,b\n1.5,1200\n,-3\n0.25,4\n",
        "\ufeffa,b\r\n1.5,1200\r\nNA,-3\r\n.25,4",
        "a;b\n1,5;1.200\nn/a;-3\n0,25;4\n",
        'a,b\n"1,5",1200\n,-3\n"0,25",4\n',
        'a,b\n1.5,"1,200"\n?,\u22123\n0.25,4\n',
        "a\tb\n1.5\t1.2E3\n\t-3\n0.25\t+4\n",
        "a b\n1.5 1200\nnan -3\n0.25 4\n",
        "Survey\n\na,b\n1.5,1200\n\n,\n,-3\n 0.25 , 4 \n\n",
        "Survey, 2026;\n;\na;b\n1,5;1 200\n;-3\n0,25;4\n",
        "sep=;\na;b;\n1.5;1200;\n;-3;\n0.25;4;\n",
        ",a,b\n0,1.5,1200\n1,,-3\n2,0.25,4\n",
    ],
)
def test_dialects_give_the_same_table(text, read_features):
    values, names = read_features(text)
    np.testing.assert_array_equal(values, EXPECTED_VALUES)
    assert names == ("a", "b")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a,b\n1,2\nx,3\n", "'x' in row 2 of column 'a' is not a number"),
        ('a,b\n"1,234",2\n"5,678",3\n', "ambiguous decimal mark"),
        ("a;b\n1.234;2\n5.678;3\n", "ambiguous decimal mark"),
        ("a;b\n1.5;2,5\n1;3\n", "decimal mark"),
        ("a,b\n1,2\n1,2,3\n4,5\n6,7\n", "Expected 2 columns"),
        ("a\n1,5\n2,5\n3,5\n", "does not name the 2 columns"),
        ("name,b\nx,1\ny,2\nTotal,3\n", "last row is a total"),
        ("name,b\nx,1\ny,2\nMean,1.5\n", "last row is a mean"),
        ("a,b\n", "no rows"),
        ("", "no rows"),
    ],
)
def test_invalid_table_error_names_the_cause(text, message, read_features):
    with pytest.raises(ValueError, match=message):
        read_features(text)


def test_options_select_columns_and_decimal_mark(read_features):
    text = "Name;Mass;Age\nx;1.234;2\ny;5.678;3\n"
    values, _ = read_features(text, drop_columns=["name"], decimal=",")
    assert values.tolist() == [[1234, 2], [5678, 3]]
    values, _ = read_features(text, columns=["AGE", "mass"], decimal=".")
    assert values.tolist() == np.float32([[2, 1.234], [3, 5.678]]).tolist()
    with pytest.raises(ValueError, match="no columns are named 'size' among: Name, Mass, Age"):
        read_features(text, drop_columns=["size"], decimal=".")


@pytest.mark.parametrize("header", ["", "0,1,2\n", "2020,2021,2022\n"])
def test_numeric_header_is_not_an_example(header, read_features):
    assert read_features(header + "5,7,1\n8,2,2\n")[0].tolist() == [[5, 7, 1], [8, 2, 2]]


def test_typical_first_row_is_data(read_features):
    assert len(read_features("3,4,5\n2,6,4\n4,3,7\n")[0]) == 3
    assert len(read_features("39,red,7\n40,?,8\n22,blue,1\n", drop_columns=["2"])[0]) == 3
    with pytest.raises(ValueError, match="header=True"):
        read_features("1,2,3\n2,6,4\n0,1,2\n")
    assert len(read_features("1,2,3\n2,6,4\n0,1,2\n", header=False)[0]) == 3


@pytest.mark.parametrize("name", ["a.data", "a.txt.gz"])
@pytest.mark.parametrize("header", ["", "# a b c", "400 410 420"])
def test_aligned_columns_are_read_under_any_header(name, header, tmp_path):
    np.savetxt(tmp_path / name, ROWS, "%9.3f", header=header, comments="")
    np.testing.assert_array_equal(
        np.column_stack(read_text_table(tmp_path / name, ReadOptions()).columns), ROWS
    )


def test_second_header_row_is_rejected(read_table):
    with pytest.raises(mcvae.UsageError, match=r"row 1 \(cm, kg\).*second header"):
        read_table("height,weight\ncm,kg\n" + "170,60\n180,70\n" * 3)


def test_random_table_round_trips_or_is_rejected_as_ambiguous(read_features):
    cell = st.floats(-1e9, 1e9).map(lambda x: round(x, 3))

    @settings(max_examples=100, derandomize=True, deadline=None)
    @given(
        st.lists(st.tuples(cell, cell), min_size=1, max_size=5),
        st.sampled_from([",.", ";,", "\t,", ";."]),
    )
    def check_round_trip(rows, marks):
        lines = [("x", "y"), *([str(x).replace(".", marks[1]) for x in row] for row in rows)]
        try:
            values = read_features("\n".join(map(marks[0].join, lines)))[0]
        except ValueError as error:
            assert "ambiguous decimal mark" in str(error)
        else:
            np.testing.assert_allclose(values, rows, rtol=1e-7)

    check_round_trip()


@pytest.mark.slow
def test_table_of_20000_columns_is_read(tmp_path):
    np.savetxt(tmp_path / "wide.csv", np.random.default_rng(0).random((4, 20_000)), "%.6f", ",")
    assert read_text_table(tmp_path / "wide.csv", ReadOptions()).shape == (4, 20_000)


def test_repeated_names_are_made_unique(read_table):
    assert read_table("a,a,a.1\n1,2,3\n").to_pylist() == [{"a": 1, "a.2": 2, "a.1": 3}]

    @settings(max_examples=200, derandomize=True, deadline=None)
    @given(st.lists(st.sampled_from(["", "a", "a.1", "a.2", "a.1.1", "2", "3"]), max_size=8))
    def check_uniqueness(names):
        assert len(set(make_names_unique(names))) == len(names)

    check_uniqueness()


@pytest.mark.parametrize(
    "text",
    [
        'a\tb\tc\n1\t"x\t2\n3\ty\t4\n5\tz"\t6\n7\tw\t8\n',
        'a\tb\n1\tw\n2\tw\n3\t"x\n4\ty\n5\tz\n',
        'a,b,c\n1,"x,2\n3,"y,4\n5,z,6\n7,w,8\n',
    ],
)
def test_unbalanced_quotes_are_rejected(text, read_table):
    with pytest.raises(mcvae.UsageError, match=r'a quote \("\) in row \d.* joins several rows'):
        read_table(text)


def test_quoted_line_break_is_preserved(read_table):
    assert read_table('a,b,c\n1,"x,\ny",2\n3,z,4\n')["b"].to_pylist() == ["x,\ny", "z"]
