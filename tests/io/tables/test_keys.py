"""`where`, modes of several columns, edges, times as numbers, and names."""

import csv
import io
from collections import Counter
from datetime import UTC, datetime, timedelta
from decimal import Decimal
from zoneinfo import ZoneInfo

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from marks import alone

pytestmark = pytest.mark.usefixtures("small_blocks")
few = settings(max_examples=8)

SALES = """id;shop;fare;paid;time;(x)|^*$
1;007;2,5;TRUE;2023-01-01 10:00;a
2;7.0;0;false;2023-01-02 00:00;b
3;Oslo;-1;;2023-01-02 23:59;' OR 1 --
4;;;True;;a
"""


def as_csv(*rows):
    text = io.StringIO()
    csv.writer(text).writerows(rows)
    return text.getvalue()


@pytest.mark.parametrize(
    ("where", "ids"),
    [
        ({"fare": {"above": 0}}, [1]),
        ({"fare": {"at_least": -1, "below": 2.5}}, [2, 3]),
        ({"fare": {"at_most": 0}, "shop": {"not": "Oslo"}}, [2]),
        ({"fare": [2.5, -1]}, [1, 3]),
        ({"shop": ["007", "7.0"]}, [1, 2]),
        ({"shop": "007"}, [1]),
        ({"SHOP": {"not": ["7.0"]}}, [1, 3, 4]),
        ({"paid": True}, [1, 4]),
        ({"time": "2023-01-02"}, [2, 3]),
        ({"time": {"below": "2023-01-02"}}, [1]),
        ({"(x)|^*$": "' OR 1 --"}, [3]),
    ],
)
@alone
def test_where_chooses_rows(save, read, where, ids):
    dataset = read(save("t.csv", SALES), modes={"id": "id", "x": "(x)|^*$"}, where=where)
    assert dataset.labels["id"].gather().tolist() == ids
    assert sum(dataset.tensors[0].left_out.values()) == 4 - len(ids)


def test_rows_that_where_excludes_may_hold_anything_and_still_settle_dates(save, read, refusal, cells):
    path = save("t.csv", "a,b,c\nx,01/02/2023,1\ny,13/02/2023,2\nTotal,all,many\n")
    keys = {"path": path, "modes": {"a": "a", "day": {"column": "b", "every": "1d"}}, "value": {"sum": "c"}}
    dataset = read(**keys, where={"a": "x"})
    assert cells(dataset) == {("x", "2023-02-01"): 1}
    assert dataset.tensors[0].left_out == {"a excluded by where": 2}
    assert 'line 4: b "all"' in refusal(tensors={"x": keys | {"where": {"a": "x"}}, "y": keys})


@few
@given(st.lists(st.tuples(*[st.sampled_from(["a", "a, a", '"a', 'a"', "a b", "a,"])] * 2), min_size=1))
@alone
def test_each_combination_of_columns_has_a_label_of_its_own(save, read, cells, pairs):
    path = save("t.csv", as_csv(["first", "last", "n"], *((*pair, 1) for pair in pairs)))
    found = cells(read(path, modes={"who": {"columns": ["first", "last"]}, "n": "n"}))
    assert sorted(found.values()) == sorted(Counter(pairs).values())
    assert found.get(("a, a b", 1), 0) == pairs.count(("a", "a b"))


@few
@given(st.lists(st.tuples(*[st.decimals("-0.02", "36.1", places=3)] * 2), min_size=1))
def test_a_grid_is_labelled_by_lower_corners_in_order(save, read, cells, points):
    path = save("t.csv", as_csv(["lat", "long", "n"], *((*point, 1) for point in points)))
    dataset = read(path, modes={"place": {"columns": ["lat", "long"], "every": 0.002}, "n": "n"})
    corners = Counter(tuple(Decimal(int(x * 1000) // 2 * 2) / 1000 for x in point) for point in points)
    labels = [f"{lat}, {long}" for lat, long in sorted(corners)]
    assert dataset.labels["place"].gather().tolist() == labels
    assert cells(dataset) == {(f"{lat}, {long}", 1): count for (lat, long), count in corners.items()}


def test_edges_include_their_lower_end(save, read, cells):
    path = save("t.csv", "a,b\n" + "".join(f"x,{b}\n" for b in (-1, 0, 0.99, 5, 10, 1e9)))
    dataset = read(path, modes={"a": "a", "b": {"column": "b", "edges": [0, 1, 5, 10]}})
    assert (dataset.labels["b"].gather().tolist(), cells(dataset)) == ([0, 1, 5], {("x", 0): 2, ("x", 5): 1})
    assert dataset.tensors[0].left_out == {"b out of range": 3}
    assert cells(read(path, modes={"a": "a", "b": {"column": "b", "edges": [5, float("inf")]}})) == {("x", 5): 3}


@few
@given(
    times=st.lists(st.integers(1_678_500_000, 1_678_700_000), min_size=1, max_size=6),  # the clocks go forward
    unit=st.sampled_from([("s", 1), ("ms", 1000), ("ns", 10**9), ("Days", 1 / 86_400)]),
    origin=st.sampled_from([None, "1899-12-30T00:00+00:00", "2023-01-01T00:00+05:30"]),
    zone=st.sampled_from(["UTC", "America/New_York"]),
)
@alone
def test_times_as_numbers_agree_with_the_calendar(save, read, cells, times, unit, origin, zone):
    start = datetime.fromisoformat(origin or "1970-01-01T00:00Z") - datetime.fromtimestamp(0, UTC)
    path = save("t.csv", "a,t\n" + "".join(f"x,{(t - start // timedelta(seconds=1)) * unit[1]}\n" for t in times))
    mode = {"column": "t", "unit": unit[0], "origin": origin, "every": "1s", "empty_bins": "drop"}
    found = cells(read(path, modes={"a": "a", "t": mode}, timezone=zone))
    assert found == Counter(("x", f"{datetime.fromtimestamp(t, ZoneInfo(zone)):%FT%T}") for t in times)


@pytest.mark.parametrize(
    ("cell", "keys", "words"),
    [
        ("1678500000", {}, "set tensors.x.modes.t.unit"),
        ("1678500000000", {"unit": "s"}, "outside the years 1 to 9999. Correct it, or tensors.x.modes.t.unit"),
        ("1e300", {"unit": "d"}, "outside the years"),
        ("19000", {"unit": "d"}, "no time of day"),
    ],
)
@alone
def test_a_wrong_unit_is_named(save, refusal, cell, keys, words):
    modes = {"a": "a", "t": {"column": "t", "part": "hour", **keys}}
    assert words in refusal(save("t.csv", f"a,t\nx,{cell}\n"), modes=modes)


def test_names_are_shown_after_coupling_and_stay_distinct(save, read, refusal, cells):
    names = {"path": save("zones.csv", "ID;Zone\n1.0;Corona\n2;Corona\n3;Astoria\n4;\n"), "key": "id", "show": "zone"}
    x = {"path": save("x.csv", "z,a\n1,a\n3,a\n"), "modes": {"zone": {"column": "z", "names": names}, "a": "a"}}
    y = {"path": save("y.tns", "3 1 5\n4 1 6\n"), "modes": ["zone", "b"]}
    dataset = read(tensors={"x": x, "y": y})
    assert dataset.labels["zone"].gather().tolist() == ["Corona (1)", "Corona (2)", "Astoria", "4"]
    assert cells(dataset, 1) == {("Astoria", 1): 5, ("4", 1): 6}
    assert read(**x).labels["zone"].gather().tolist() == ["Corona (1)", "Astoria"]
    save("zones.csv", "id,zone\n1,A\n1,B\n")
    assert 'id 1 is both "A" and "B"' in refusal(**x)
    save("zones.csv", "id,zone\n9,A\n")
    assert "Correct tensors.x.modes.zone.names.key" in refusal(**x)


@pytest.mark.parametrize(
    ("where", "unmatched"),
    [
        ({"shop": {"not": ["10.0.0.0/8", "Oslo", "oslo"]}}, [("shop", "10.0.0.0/8"), ("shop", "oslo")]),
        ({"fare": [2.5, 3], "paid": True}, [("fare", "3")]),
        ({"paid": True, "shop": ["007", "Oslo"]}, []),
        ({"time": ["2023-01-02", "2023-01-03"]}, [("time", "2023-01-03")]),
    ],
)
def test_values_of_where_that_no_row_has_are_noted(save, read, where, unmatched):
    assert read(save("t.csv", SALES), modes={"id": "id", "x": "(x)|^*$"}, where=where).tensors[0].unmatched == unmatched


def test_distinct_values_are_counted_over_all_files(files, read, cells):
    paths = files(["7", "8", "NA", "7"] * 9, ["7.0", "9.0"])
    dataset = read(paths, modes={"b": "b", "c": "b"}, value={"distinct": "a"})
    assert cells(dataset) == {("x", "x"): 3}
    assert (dataset.tensors[0].left_out, dataset.tensors[0].measure) == ({"empty a": 9}, "count")


@alone
@pytest.mark.parametrize(
    ("names", "labels"),
    [
        (["s_0.5.csv", "NA.csv.gz", "x/s2.log.1"], ["s_0.5", "NA", "s2"]),
        (["x/s.csv", "y/s.csv", "y/t.csv"], ["x/s", "y/s", "y/t"]),
        (["s.csv", "s.tsv", "t.csv"], ["s.csv", "s.tsv", "t"]),
    ],
)
def test_file_column_tells_the_files_apart(save, counts, names, labels):
    paths = [save(name, "b,c\n" + "x,1\n" * rows) for rows, name in enumerate(names, 1)]
    assert counts(paths, file_column="a") == {label: rows for rows, label in enumerate(labels, 1)}
