import csv
import io
import zipfile
from collections import Counter, defaultdict
from datetime import UTC, datetime, timedelta
from statistics import fmean

import numpy as np
import polars as pl
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from marks import alone

pytestmark = pytest.mark.usefixtures("small_blocks")
with_fixtures = settings(suppress_health_check=[HealthCheck.function_scoped_fixture])

PLAIN = {"a": "a", "b": "b"}
DAILY = {"a": "a", "day": {"column": "b", "every": "1d"}}


@pytest.fixture
def column(save):
    """A table whose column b holds the given cells, and its keys for a mode b."""

    def column(cells, **mode):
        path = save("t.csv", "a,b\n" + "".join(f'x,"{cell}"\n' for cell in cells))
        return {"path": path, "modes": {"a": "a", "b": {"column": "b", **mode}}}

    return column


@with_fixtures
@given(
    rows=st.lists(st.tuples(st.text('x ,;"\n\té', max_size=6).map("<{}>".format), st.integers(0, 3)), min_size=1),
    separator=st.sampled_from(",;\t|"),
    quoting=st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
    ending=st.sampled_from(["\n", "\r\n", "\n\n"]),
    start=st.sampled_from(["", "\ufeff", "Counts of a and b\n\n"]),
    name=st.sampled_from(["t.csv", "t.txt", "t.csv.gz"]),
)
def test_any_dialect_gives_the_same_counts(save, read, cells, rows, separator, quoting, ending, start, name):
    text = io.StringIO()
    writer = csv.writer(text, delimiter=separator, quoting=quoting, lineterminator=ending)
    writer.writerows([(" A", "b "), *rows, ("", "")])
    may_be_rows = any("\n" in label and separator in label for label, _ in rows)
    dataset = read(save(name, start + text.getvalue()), modes=PLAIN, quotes=may_be_rows or None)
    assert cells(dataset) == Counter(rows)
    assert dataset.tensors[0].left_out == {}


@pytest.mark.parametrize(
    "content",
    [
        'a,b\n5" disk,1\ny,2\n',
        'a , b\n "5"" disk" , 1.0\n y , "2"\n',
        'a,b,\n"5"" disk",1\ny,2,,\n',
        'sep=;\na;b\n"5"" disk";1,0\na;b\ny;2',
    ],
)
def test_loosely_typed_tables(save, read, cells, content):
    assert cells(read(save("t.csv", content), modes=PLAIN)) == {('5" disk', 1): 1, ("y", 2): 1}


@pytest.mark.parametrize("name", ["t.csv", "t.csv.gz"])
@pytest.mark.parametrize(
    ("row", "words"),
    [
        ("x,2023-01-01", "found 2 fields"),
        ("x,y,2023-01-01,1", "found 4 fields"),
        ('x,2023-01-01,"1', "does not end properly"),
        ("x,2023-02-30,1", 'b "2023-02-30" is not a date'),
        ("x,01/02/2023,1", "Set tensors.x.modes.day.format"),
        ("x,2023-01-01T00:00Z,1", "Set tensors.x.timezone"),
        ("x,2023-01-01,one", 'c "one" is not a number'),
        ('x,2023-01-01,"1,234"', "Set tensors.x.decimal"),
        ("x,2023-01-01,inf", "infinite"),
    ],
)
def test_a_bad_row_is_named_by_its_true_line(save, refusal, name, row, words):
    content = "Title\na,b,c\n" + '"two\nlines",2023-01-01,1\n\n' * 10 + row + "\nx,2023-01-01,1\n"
    message = refusal(save(name, content), modes=DAILY, value={"sum": "c"})
    assert f"{name}, line 33: " in message
    assert words in message


@pytest.mark.parametrize(
    ("content", "modes", "words"),
    [
        ("", PLAIN, "is empty"),
        ("a,b\n", PLAIN, "no rows"),
        ("a,b\nNA,1\n", PLAIN, "every row was left out (empty a: 1)"),
        ("a,b\n1,1\n", None, "is a table"),
        ("a,b,b\n1,1,1\n", PLAIN, '2 columns are called "b"'),
        ("a;pickup\n1;1\n", {"a": "a", "b": "pikup"}, 'The nearest is "pickup". Correct tensors.x.modes.b'),
        ("a,b\n1,2023-01-01\n", {"a": "a", "b": {"column": "b", "part": "hour"}}, "no time of day"),
        ("a,b\n1,2023-01-01\n1,9999-01-01\n", {"a": "a", "b": {"column": "b", "every": "1min"}}, "`until`"),
        ("a,b\n1,0\n1,1e300\n", {"a": "a", "b": {"column": "b", "every": 1}}, "`until`"),
        ("a,b\n1,13/01/2023\n1,01/13/2023\n", DAILY, "as other rows are"),
    ],
)
def test_what_makes_no_tensor_is_refused(save, refusal, content, modes, words):
    assert words in refusal(save("t.csv", content), modes=modes)


@pytest.mark.parametrize(
    ("value", "statistic"),
    [
        ("count", len),
        ({"count": "c"}, len),
        ("any", bool),
        ({"sum": "c"}, sum),
        ({"mean": "c"}, fmean),
        ({"max": "c"}, max),
    ],
)
def test_values_are_reduced_over_all_processes(save, read, cells, value, statistic):
    rows, groups = np.random.default_rng(0).integers(-2, 3, (80, 3)).tolist(), defaultdict(list)
    for a, b, c in rows:
        groups[a, b].append(c)
    dataset = read(
        save("t.csv", "a,b,c\n" + "".join("{},{},{}\n".format(*row) for row in rows)),
        modes=PLAIN,
        value=value,
    )
    assert dataset.tensors[0].absent == ("missing" if statistic in (fmean, max) else "zero")
    assert dict.fromkeys(groups, 0) | cells(dataset) == {cell: statistic(c) for cell, c in groups.items()}
    assert statistic is sum or len(cells(dataset)) == len(groups)


@pytest.mark.parametrize(
    ("written", "labels"),
    [
        (["10", "7.0", "-1"], [-1, 7, 10]),
        (["2,5", "1,25"], [1.25, 2.5]),
        (["9007199254740993", "9007199254740992"], [2**53, 2**53 + 1]),
        (["02134", "2134"], ["02134", "2134"]),
        (["a10", "A9", "7.0", "7"], ["7", "7.0", "A9", "a10"]),
        (["é b", "e\u0301\u00a0b", "é b\0"], ["é b"]),
        (["Fri", "Mon"], ["Mon", "Fri"]),
    ],
)
def test_distinct_values_come_in_natural_order(read, column, written, labels):
    assert read(**column(written)).labels["b"].gather().tolist() == labels


@pytest.mark.slow
@with_fixtures
@given(
    times=st.lists(st.datetimes(datetime(2019, 12, 1), datetime(2020, 3, 15)), max_size=8),
    form=st.sampled_from(
        [
            "%Y-%m-%dT%H:%M:%S.%f",
            "%m/%d/%y %I:%M %p",
            "%d.%m.%Y %H:%M",
            "%a, %d %b %Y %H:%M",
            "%B %d, %Y %I%p",
        ]
    ),
    declared=st.booleans(),
)
def test_parts_and_bins_agree_with_the_calendar(save, read, cells, times, form, declared):
    times = [*times, datetime(2020, 2, 29, 13)]
    parts = {part: {"column": "t", "part": part} for part in ("hour", "weekday", "hour_of_week", "month")}
    bins = {every: {"column": "t", "every": every} for every in ("6h", "1d", "1w", "1mo")}
    modes = parts | bins | {"clock": {"column": "t", "part": "time_of_day", "every": "2h"}}
    if declared and "%M" in form:
        modes["1d"]["format"] = form
    dataset = read(save("t.csv", "t\n" + "".join(f'"{t:{form}}"\n' for t in times)), modes=modes)
    assert cells(dataset) == Counter(
        (
            *(t.hour, f"{t:%a}", f"{t:%a %H}:00", t.month),
            *(f"{t:%F}T{t.hour // 6 * 6:02}:00:00", f"{t:%F}", f"{t - timedelta(t.weekday()):%F}"),
            *(f"{t:%Y-%m}-01", f"{t.hour // 2 * 2:02}:00"),
        )
        for t in times
    )
    assert [len(dataset.labels[part]) for part in parts] == [24, 7, 168, 12]
    assert len(dataset.labels["1d"]) == (max(times).date() - min(times).date()).days + 1


@pytest.mark.parametrize(
    ("written", "mode", "label"),
    [
        ("2023-02", {"every": "1mo"}, "2023-02-01"),
        ("Feb 2023", {"part": "month"}, 2),
        ("2023", {"every": "1y"}, "2023-01-01"),
        ("20230131.0", {"every": "1d"}, "2023-01-31"),
        ("1:15 pm", {"part": "hour"}, 13),
        ("31.01.23 09", {"every": "1h", "format": "%d.%m.%y %H"}, "2023-01-31T09:00:00"),
    ],
)
@alone
def test_a_time_need_hold_no_more_than_its_mode_uses(read, refusal, column, cells, written, mode, label):
    assert cells(read(**column([written], **mode))) == {("x", label): 1}
    assert "tensors.x.modes.b." in refusal(**column([written], part="hour_of_week"))


def test_times_without_punctuation(read, column):
    labels = read(**column(["20230102T0815", "20230102T081502.5"], every="1s")).labels["b"].gather()
    assert labels.tolist() == [f"2023-01-02T08:15:0{second}" for second in range(3)]


def test_one_row_in_another_file_settles_day_and_month(save, read, cells):
    paths = [save("1.csv", "a,b\nx,01/02/2023\n"), save("2.csv.gz", "b;a\n13/01/2023;x\n")]
    assert cells(read(paths, modes=DAILY)) == {("x", "2023-02-01"): 1, ("x", "2023-01-13"): 1}


def test_times_with_an_offset_are_binned_on_the_local_clock(read, cells, column):
    written = [
        "2023-01-01T12:00:00Z",
        "2023-07-01 17:30:00+05:30",
        "2023-07-01 06:00 -0600",
        "2023-07-01 3:00",
    ]
    dataset = read(**column(written, part="hour"), timezone="America/New_York")
    assert cells(dataset) == {("x", 7): 1, ("x", 8): 2, ("x", 3): 1}


def test_limits_fix_the_bins_and_rows_outside_are_counted(read, cells, column):
    written = ["2022-12-31", "2023-01-04", "2023-01-07", "", "NA"]
    dataset = read(**column(written, every="2d", until="2023-01-07", **{"from": "2023-01-01"}))
    assert dataset.labels["b"].gather().tolist() == ["2023-01-01", "2023-01-03", "2023-01-05"]
    assert cells(dataset) == {("x", "2023-01-03"): 1}
    assert dataset.tensors[0].left_out == {"empty b": 2, "b out of range": 2}


def test_a_stray_date_costs_one_row_if_empty_bins_are_dropped(read, cells, column):
    dataset = read(**column(["9999-01-01", "2023-01-01 00:01:30", "2023-01-01 00:01"], every="1min", empty_bins="drop"))
    assert dataset.labels["b"].gather().tolist() == ["2023-01-01T00:01:00", "9999-01-01T00:00:00"]
    assert cells(dataset) == {("x", "2023-01-01T00:01:00"): 2, ("x", "9999-01-01T00:00:00"): 1}


def test_a_number_on_an_edge_falls_in_the_bin_that_starts_there(read, cells, column):
    dataset = read(**column(["0,3", "0,7", "-0,05", "0,39"], every=0.1, until=0.9))
    assert dataset.labels["b"].gather().tolist() == [tenths / 10 for tenths in range(-1, 9)]
    assert cells(dataset) == {("x", 0.3): 2, ("x", 0.7): 1, ("x", -0.1): 1}


@with_fixtures
@given(
    cents=st.lists(st.integers(-(10**9), 10**9), max_size=5),
    marks=st.sampled_from([(".", ""), (".", ","), (",", "."), (",", "\u202f"), (".", "'"), (",", "")]),
)
@alone
def test_numbers_are_read_with_any_marks(read, column, cells, cents, marks):
    written = [f"{cent / 100:,.2f}".translate({ord("."): marks[0], ord(","): marks[1]}) for cent in [1, *cents]]
    keys = column(written) | {"modes": {"a": "a", "also": "a"}, "value": {"sum": "b"}, "absent": "missing"}
    assert cells(read(**keys))["x", "x"] == pytest.approx(sum([1, *cents]) / 100, abs=1e-6)


def test_a_point_in_a_file_with_semicolons_may_part_thousands(save, read, refusal, cells):
    keys = {"path": save("t.csv", "a;b;c\nx;y;1.234\n"), "modes": PLAIN, "value": {"sum": "c"}}
    assert "tensors.x.decimal" in refusal(**keys)
    assert cells(read(**keys, decimal=",")) == {("x", "y"): 1234}
    assert cells(read(**keys, decimal=".")) == {("x", "y"): 1.234}


def test_parquet_and_zipped_text_agree(save, read, refusal, cells):
    times = [datetime(2023, 1, 1, tzinfo=UTC) + timedelta(hours=7 * n) for n in range(9)]
    frame = pl.DataFrame({"a": [1.0, 2.0, None] * 3, "b": times, "c": np.arange(9, dtype=np.float32) + 0.7})

    def zipped(path):
        with zipfile.ZipFile(path, "w") as archive:
            archive.writestr("t.csv", frame.cast({"a": pl.Int8}).write_csv())
            archive.writestr("__MACOSX/._t.csv", "")

    paths = [save("t[1].parquet", frame.write_parquet), save("t.csv.zip", zipped)]
    keys = {"modes": DAILY | {"c": {"column": "c", "every": 0.7}}, "timezone": "Asia/Tokyo"}
    expected = cells(read(paths[1], **keys))
    assert cells(read(paths[0], **keys)) == expected
    assert cells(read(paths, **keys)) == {cell: 2 * count for cell, count in expected.items()}
    assert cells(read(save("part-0000", frame.write_parquet), **keys)) == expected
    assert "t[1].parquet, row 1: b" in refusal(paths[0], modes=DAILY)
    assert "cannot be read" in refusal(save("cut.parquet", paths[0].read_bytes()[:-20]), modes=DAILY)
