"""Which cells are one label, which are empty, and how `where` compares them."""

import pandas as pd
import polars as pl
import pytest
from marks import alone

pytestmark = pytest.mark.usefixtures("small_blocks")
AB = {"a": "a", "b": "b"}


@pytest.mark.parametrize(
    "codes",
    [
        ["1.2", "1.20", "1.9"],
        ["1.10", "1.11"],
        ["428", "428.0", "428.00"],
        ["428.0", "E849"],
        ["428.00", "401.9"],
        ["1704.0467000", "9.5"],
        ["+47", "47", "1e3", "-0"],
        ["0.1000000000000000055511", "0.1"],
        ["555 123 456", "192.168.100.200"],
        ["1,234", "2,5"],
    ],
)
def test_codes_stay_as_they_are_written(files, counts, codes):
    assert counts(files(codes * 4)) == dict.fromkeys(codes, 4)


@pytest.mark.parametrize(
    ("columns", "expected"),
    [
        ([["7", "8"], ["7.0", "9.0"]], {7: 2, 8: 1, 9: 1}),
        ([["7", "8"], ["7.00"], ["7,0"]], {7: 3, 8: 1}),
        ([["7", "x"], ["7.0"]], {"7": 2, "x": 1}),
        ([["4.0", "4.5"], ["4", "4,5"]], {4: 2, 4.5: 2}),
        ([["7.0"], ["7.0", "x"]], {"7": 2, "x": 1}),
        ([["7.0", "x"], ["7.0"]], {"7.0": 2, "x": 1}),
        ([["7.0"], ["7", *["8"] * 20, "7.0"]], {"7": 1, "7.0": 2, "8": 20}),
    ],
)
def test_whole_numbers_meet_their_twins_unless_a_file_tells_them_apart(files, counts, columns, expected):
    assert counts(files(*columns)) == expected


def test_type_settles_what_a_label_is(files, counts, refusal):
    paths = files(["7.0", "1.50"], ["007", "1.5"])
    assert counts(paths, a={"column": "a", "type": "number"}) == {7: 2, 1.5: 2}
    assert counts(files(["7"], ["7.0"]), a={"column": "a", "type": "text"}) == {"7": 1, "7.0": 1}
    number = {"column": "a", "type": "number"}
    assert counts(files([2**53 + 1, f"0{2**53}"]), a=number) == {2**53 + 1: 1, 2**53: 1}
    assert 'line 3: a "x" is not a number' in refusal(files(["7", "x"]), modes={"a": number, "b": "b"})
    assert counts(files(["7", "Total"]), a=number, where={"a": {"not": "Total"}}) == {7: 1}


@alone
def test_missing_values_replace_the_usual_spellings(files, counts, read, cells):
    paths = files(["NA", "-", "", "SE"])
    assert counts(paths) == {"-": 1, "SE": 1}
    assert counts(paths, missing_values=["", "-"]) == {"NA": 1, "SE": 1}
    dataset = read(tensors={name: {"path": paths, "modes": AB, "missing_values": [name]} for name in ("NA", "-")})
    assert (set(cells(dataset, 0)), set(cells(dataset, 1))) == ({("-", "x"), ("SE", "x")}, {("NA", "x"), ("SE", "x")})
    assert counts(data=pl.DataFrame({"a": [-999, 3], "b": 1}), missing_values=-999) == {3: 1}


@pytest.mark.parametrize("kind", ["parquet", "json", "pandas", "polars"])
@alone
def test_strings_are_text_and_only_nulls_are_empty(save, counts, kind):
    for labels in (["1.2", "1.20", "NA", " x", "7.0"], ["7", "8"]):
        columns = {"a": [*labels, None], "b": "x"}
        frame = pl.DataFrame(columns)
        if kind in ("parquet", "json"):
            found = counts(save("t", frame.write_parquet if kind == "parquet" else frame.write_ndjson))
        else:
            found = counts(data=frame if kind == "polars" else pd.DataFrame(columns))
        assert found == dict.fromkeys(labels, 1)


@pytest.mark.parametrize(
    ("written", "condition", "expected"),
    [
        (["1.2", "1.20"], "1.20", ["1.20"]),
        (["1.20", "1.9", "1.3"], ["1.2", "1.3"], [1.3]),
        (["428", "428.0"], {"not": "428"}, ["428.0"]),
        (["428", "428.00"], "428.00", ["428.00"]),
        (["428.0", "E849"], "428.0", ["428.0"]),
        (["7.0", "Total"], {"not": "Total"}, [7]),
        (["7.0", "8.0"], "7", [7]),
        (["7.0", "8.0"], "7.0", [7]),
        (["007", "008"], 7, ["007"]),
        (["0.00", "2.50"], {"not": 0}, ["2.50"]),
        (["NA", "NO", "null"], ["NA", "NO"], ["NA", "NO"]),
        (["NA", "NO"], {"not": "NA"}, ["NO"]),
        ([2**53, 2**53 + 1], 2**53 + 1, [2**53 + 1]),
    ],
)
def test_where_compares_as_the_labels_do(files, counts, written, condition, expected):
    assert counts(files(written), where={"a": condition}) == dict.fromkeys(expected, 1)


def test_a_number_that_may_mean_two_labels_is_refused(files, refusal):
    assert 'may mean "1.2" or "1.20"' in refusal(files(["1.2"], ["1.20"]), modes=AB, where={"a": 1.2})


@alone
def test_typed_numbers_have_no_decimal_comma(save, read, cells):
    paths = [save("1.csv", "a;b;c\nx;y;0,5\n"), save("2.jsonl", '{"a": "x", "b": "y", "c": 1.125}\n')]
    assert cells(read(paths, modes=AB, value={"sum": "c"})) == {("x", "y"): 1.625}
