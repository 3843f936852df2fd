import subprocess
import sys
from datetime import date, datetime

import pytest
from hypothesis import given
from hypothesis import strategies as st
from pydantic import ValidationError

from hpctensor.config.sources import Source


@pytest.fixture
def in_any_job():
    """Nothing here is collective."""


def table(**mode):
    return {"path": "t.csv", "modes": {"a": "a", "b": {"column": "b", **mode}}}


@pytest.mark.parametrize(
    "entry",
    [
        {},
        {"path": ["a.tns", "b*.tns"], "modes": ["i", {"name": "j"}], "shape": [2, 3], "index_base": 0},
        table(every="2 Days", until="2023-05-01 08:00", **{"from": date(2023, 1, 1)}) | {"timezone": "UTC"},
        table(every=5, until=10, **{"from": "-2.5"}) | {"value": {"mean": "c"}, "absent": "zero"},
        {
            "path": "x.tns",
            "modes": [{"name": "i", "from": date(2023, 1, 1), "every": "1d"}, {"name": "j", "labels": "j"}],
        },
        table(edges=[0, 1.5, float("inf")], names={"path": "n.csv", "key": 1, "show": ["first", "last"]}),
        table(every="1.5h", unit="Seconds", origin=date(2014, 1, 1)) | {"where": {"c": [7.0, True], "d": {"not": "x"}}},
        {
            "modes": {"a": {"columns": ["a", "b"]}, "b": {"across": "rest", "except": "c"}},
            "where": {3: date(2023, 1, 1)},
        },
        table(part="time_of_day", every="15min", format="%H:%M", until=datetime(2023, 1, 1, 8)),
    ],
)
def test_a_dump_validates_to_an_equal_source_from_any_folder(entry, tmp_path):
    source = Source.model_validate(entry, context={"folder": tmp_path})
    assert Source.model_validate(source.model_dump(mode="json", by_alias=True, exclude_none=True)) == source
    assert all(path.parent == tmp_path.resolve() for path in source.path or [])


@pytest.mark.parametrize(
    ("entry", "key", "words"),
    [
        ({"pth": "x.tns"}, "pth", "not permitted"),
        ({"path": 3}, "path", "give a file"),
        ({"path": "x.tns", "data": [[1]]}, "data", "not both"),
        ({"data": [[1]], "shape": [1, 1]}, "shape", "no effect"),
        ({"path": "x.tns", "timezone": "UTC"}, "timezone", "for tables"),
        ({"path": "x.tns", "value": "count"}, "value", "for tables"),
        ({"path": "x.tns", "encoding": "base64"}, "encoding", "not an encoding"),
        ({"modes": ["a"]}, "modes", "2 to 16"),
        ({"modes": ["a", "b/c"]}, "modes.1.name", "cannot be a name"),
        ({"modes": ["a", "b"], "shape": [2]}, "shape", "1 lengths for 2 modes"),
        (table() | {"shape": [2, 2]}, "shape", "no effect"),
        (table() | {"timezone": "UTC"}, "timezone", "no mode bins a time"),
        (table(part="hour") | {"timezone": "New York"}, "timezone", "not a time zone"),
        (table() | {"value": {"median": "c"}}, "value", "give count"),
        (table(evry=1), "modes.b.evry", "not permitted"),
        (table(every="5m"), "modes.b.every", "15min"),
        (table(every=0), "modes.b.every", "above 0"),
        (table(every="1d", until="01/02/2023"), "modes.b.until", "such as 2023"),
        (table(every="1d", until=2023), "modes.b", "are dates"),
        (table(every=1, until=1, **{"from": 2}), "modes.b", "come before"),
        (table(until=3), "modes.b", "go with"),
        (table(part="hour", every="1h"), "modes.b", "does not go with"),
        (table(part="time_of_day", every="7h"), "modes.b", "divides a day"),
        (table(across="rest"), "modes.b", "give one of"),
        (table(standardize=True), "modes.b", "goes with `across`"),
        (table(edges=[1, 1]), "modes.b", "must rise"),
        (table(every="1d", origin="2020-01-01"), "modes.b", "needs the `unit`"),
        (table(every="999999999w"), "modes.b.every", "15min"),
        (table(column=None, across={"a": 1}), "modes.b.across.0", "a column's name"),
        (table(column=None, columns=["b", "c"], every="1d"), "modes.b", "a grid of numbers"),
        (table(column=None, across="rest") | {"value": {"sum": "c"}}, "value", "the cells hold the values"),
        (table(column=None, across="rest", standardize=True) | {"absent": "zero"}, "absent", "a column's mean"),
        (table() | {"where": {"c": {}}}, "where.c", "give a value"),
        (table() | {"where": {"c": {"above": 1, "below": "2023-01-01"}}}, "where.c", "times alone"),
        ({"modes": [{"name": "a", "every": "1d"}, "b"]}, "modes.0", "give `from` with `every`"),
        (table(format="%Y-%m", part="weekday"), "modes.b", "have no weekday"),
        (table(format="%Y"), "modes.b", "for times"),
    ],
)
def test_one_mistake_gets_one_message_at_its_key(entry, key, words):
    with pytest.raises(ValidationError) as raised:
        Source.model_validate(entry)
    [error] = raised.value.errors()
    assert ".".join(map(str, error["loc"])) == key
    assert words in error["msg"]


@given(st.dates(date(1000, 1, 1)), st.sampled_from(["%F", "%Y/%m/%d", "%d %b %Y", "%B %d, %Y", "%Y.%m.%d 00:00"]))
def test_a_limit_may_be_any_date_that_is_not_ambiguous(day, form):
    source = Source.model_validate(table(part="Hour", until=f"{day:{form}}"))
    assert source.modes["b"].until == datetime(day.year, day.month, day.day)


def test_heavy_libraries_are_not_imported_before_they_are_used():
    code = "import sys, hpctensor.io.dataset; sys.exit(bool({'polars', 'h5py'} & set(sys.modules)))"
    subprocess.run([sys.executable, "-c", code], check=True, timeout=60)
