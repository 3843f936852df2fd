"""Parquet, JSON Lines and workbooks."""

import sys
from datetime import UTC, datetime, timedelta, timezone
from decimal import Decimal
from uuid import UUID

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import xlsxwriter
from marks import alone

pytestmark = pytest.mark.usefixtures("small_blocks")
AB = {"a": "a", "b": "b"}
AN_ID = UUID("0f8fad5b-d9cb-469f-a165-70867728950e")


@pytest.fixture
def parquet(save):
    def parquet(name, **columns):
        rows = len(next(iter(columns.values())))
        return save(name, lambda path: pq.write_table(pa.table({"b": ["x"] * rows, **columns}), path))

    return parquet


@pytest.fixture
def workbook(save):
    def write(path, sheets):
        with xlsxwriter.Workbook(path, {"default_date_format": "yyyy-mm-dd hh:mm"}) as book:
            for name, rows in sheets.items():
                sheet = book.add_worksheet(name)
                for number, row in enumerate(rows):
                    sheet.write_row(number, 1, row)

    return lambda **sheets: save("t.xlsx", lambda path: write(path, sheets))


@pytest.mark.parametrize(
    ("column", "labels"),
    [
        (pa.array([AN_ID.bytes, None], pa.uuid()), [str(AN_ID)]),
        (pa.array([b"sixteen letters.", b"\xff"]), ["sixteen letters.", "ff"]),
        (pa.array([True, False]), ["true", "false"]),
        (pa.array([timedelta(minutes=2), timedelta(seconds=0.5), None]), [120, 0.5]),
        (pa.array([Decimal("2.50"), Decimal("10.00")]), [2.5, 10]),
        (pa.array([1e-7, -0.0, 7.0]), [1e-7, 0, 7]),
        (pa.array(["x", "NA"]).dictionary_encode(), ["x", "NA"]),
    ],
)
def test_typed_labels(parquet, counts, column, labels):
    assert counts(parquet("t.parquet", a=column)) == dict.fromkeys(labels, 1)


@alone
def test_truths_and_durations_are_values(parquet, counts):
    path = parquet("t.parquet", a=["x"] * 3, won=[True, False, True], took=[timedelta(minutes=n) for n in (1, 2, 4)])
    assert counts(path, value={"sum": "won"}) == {"x": 2}
    assert counts(path, value={"sum": "took"}, where={"won": True}) == {"x": 300}


def test_one_instant_is_one_label_at_any_resolution_and_in_any_zone(parquet, counts):
    instant = datetime(2023, 5, 1, 8, 0, 0, 250_000, UTC)
    types = [pa.timestamp("ns", "UTC"), pa.timestamp("ms", "Europe/Oslo"), pa.timestamp("us", "+05:30")]
    paths = [parquet(f"{number}.parquet", a=pa.array([instant], each)) for number, each in enumerate(types)]
    assert counts(paths) == {"2023-05-01T08:00:00.250+00:00": 3}
    assert counts(paths, a={"column": "a", "part": "hour"}, timezone="Asia/Tokyo") == {17: 3}


def test_a_zone_of_half_an_hour(parquet, counts):
    times = [datetime(2023, 1, 1, 10, tzinfo=timezone(timedelta(hours=5.5)))] * 3
    path, hour = parquet("t.parquet", a=list("xyx"), t=times), {"column": "t", "part": "hour"}
    assert counts(path) == {"x": 2, "y": 1}
    assert counts(path, a=hour, timezone="UTC") == {4: 3}
    assert counts(data=pa.table({"t": times, "b": [1] * 3}), a=hour, timezone="UTC") == {4: 3}


def test_partitioned_folders(save, counts):
    frame = pd.DataFrame({"a": ["x/y z", "x/y z", "007", None], "b": [1, 2, 1, 1], "c": 0})
    lake = save("lake", lambda path: frame.to_parquet(path, partition_cols=["a", "b"]))
    save("lake/_SUCCESS", "")
    save("lake/_temporary", lambda path: frame.to_parquet(path, partition_cols=["a"]))
    assert counts(lake) == counts(lake / "a=*/**/*.parquet") == {"x/y z": 2, "007": 1}


def test_empty_files_add_nothing(save, counts, parquet):
    paths = [save("1.csv", ""), save("2.csv.gz", "\n"), save("3.csv", "a,b\nx,1\n"), parquet("4.parquet", a=[])]
    assert counts(paths[0].with_name("*")) == {"x": 1}


@alone
def test_a_table_that_is_given_no_modes_is_called_one(save, workbook, refusal):
    assert "is a table" in refusal(save("t.jsonl", '{"a": 1}\n'))
    assert "is a table" in refusal(workbook(one=[["a", "b"]]))


def test_json_lines(save, counts, refusal):
    lines = (
        '{"b": 1, "c": {"d": [1]}}\n{"a": NaN}\n' * 5 + '{"a": 9007199254740993, "b": 1}\n{"b": 2, "a": 7.0, "c": 1}\n'
    )
    assert counts(save("t.jsonl.gz", lines)) == counts(save("t.json", lines)) == {2**53 + 1: 1, 7: 1}
    for wrong, words in [('{"a": 1, "b"', "not a JSON object"), ("7", "not a JSON"), ('{"a": [1]}', "a holds a list")]:
        message = refusal(save("t.jsonl", lines + wrong), modes=AB)
        assert "line 13: " in message and words in message


def test_workbooks(workbook, read, cells, refusal):
    rows = [["Sales"], [], ["A", "When", "n"], [7, datetime(2023, 1, 2, 9), 1 / 3], [], [8, datetime(2023, 1, 2), "NA"]]
    keys = {"modes": {"a": "a", "hour": {"column": "when", "part": "hour"}}, "value": {"sum": "n"}}
    assert cells(read(workbook(notes=[["About"]], sales=rows), **keys)) == {(7, 9): 1 / 3}
    path = workbook(old=rows[:3], new=[*rows, ["1.20", "soon", 1]])
    assert "in the sheets old, new. Set tensors.x.sheet" in refusal(path, **keys)
    assert 'sheet new, row 7: when "soon"' in refusal(path, **keys, sheet="new")
    assert read(path, modes={"a": "a", "n": "n"}, sheet="new").labels["a"].gather().tolist() == ["1.20", "7"]
    assert 'no sheet "newer"' in refusal(path, **keys, sheet="newer")


@alone
def test_a_workbook_names_the_extra_that_reads_it(workbook, refusal, monkeypatch):
    monkeypatch.setitem(sys.modules, "python_calamine", None)
    assert "hpctensor[excel]" in refusal(workbook(one=[["a", "b"]]), modes=AB)


def test_merged_cells_hold_for_each_of_their_rows(save, read, cells):
    def write(path):
        with xlsxwriter.Workbook(path) as book:
            sheet = book.add_worksheet()
            sheet.merge_range("A1:C1", "Sales")
            sheet.write_row("A2", ["a", "b", "n"])
            sheet.merge_range("A3:A5", "north")
            sheet.write_column("B3", ["p", "q", "r"])
            sheet.write_column("C3", [1, 2, 4])
            for column, value in zip("ABC", ["south", "p", 8], strict=True):
                sheet.merge_range(f"{column}6:{column}7", value)
            sheet.merge_range("A8:C8", "Source: our books")

    dataset = read(save("t.xlsx", write), modes=AB, value={"sum": "n"})
    assert cells(dataset) == {("north", "p"): 1, ("north", "q"): 2, ("north", "r"): 4, ("south", "p"): 8}
    assert dataset.tensors[0].left_out == {"empty b": 1}


@alone
def test_a_workbook_may_lack_a_header_or_have_units(workbook, counts, refusal):
    rows = [[230, "p"], [235, "q"]]
    assert counts(workbook(one=rows), header=["a", "b"]) == {230: 1, 235: 1}
    path = workbook(one=[["a", "b"], ["nm", "name"], *rows])
    assert 'row 2: a "nm" stands above numbers' in refusal(path, modes=AB)
    assert counts(path, where={"a": {"not": "nm"}}) == {230: 1, 235: 1}
