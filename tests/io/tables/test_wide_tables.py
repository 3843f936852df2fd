from collections import defaultdict
from statistics import fmean

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from marks import alone

from hpctensor.config.sources import Source
from hpctensor.io.dataset import read_dataset

pytestmark = pytest.mark.usefixtures("small_blocks")

WEATHER = "date,sky,temp,Rain\n2023-01-01 01:00,a,1,0\n2023-01-01 02:00,b,3,\n2023-01-03 00:00,c,8,4\n,d,9,9\n"
DAY = {"column": "date", "every": "1d"}


@settings(max_examples=4)
@given(
    rows=st.lists(st.tuples(st.sampled_from("xyz"), *[st.none() | st.integers(-2, 2)] * 3), max_size=12),
    across=st.sampled_from(["rest", ["Jan", "Feb", "NA"]]),
)
@pytest.mark.parametrize("value", [(None, fmean), ("sum", sum), ("max", max), ("count", len)])
def test_a_wide_table_holds_what_its_cells_do(save, read, cells, rows, across, value):
    rows, groups = [*rows, ("w", 1, None, 0)], defaultdict(list)
    for name, *numbers in rows:
        for heading, number in zip(["Jan", "Feb", "NA"], numbers, strict=True):
            groups[heading, name] += [] if number is None else [number]
    text = "Title,,,,\nid,Jan,Feb,NA,\n" + "".join("{},{},{},{},\n".format(*row) for row in rows).replace("None", "")
    dataset = read(save("t.csv", text), modes={"month": {"across": across}, "id": "id"}, value=value[0])
    assert dataset.labels["month"].gather().tolist() == ["Jan", "Feb", "NA"]
    assert cells(dataset) == {cell: value[1](numbers) for cell, numbers in groups.items() if numbers}
    assert (dataset.tensors[0].absent, dataset.tensors[0].left_out) == ("missing", {})


def test_standardized_columns_have_mean_0_and_variance_1(save, read, cells):
    numbers = np.random.default_rng(0).normal([5, 1e9, 0.1], [2, 3, 0], (20, 3))
    text = "id,a,b,c\n" + "".join("{},{},{},{}\n".format(id, *row) for id, row in enumerate(numbers.tolist()))
    found = cells(read(save("t.csv", text), modes={"id": "id", "v": {"across": "rest", "standardize": True}}))
    expected = np.column_stack([(column - column.mean()) / column.std() for column in numbers.T[:2]] + [np.zeros(20)])
    np.testing.assert_allclose([[found[id, name] for name in "abc"] for id in range(20)], expected, atol=1e-6)


@pytest.mark.parametrize("keys", [{"across": ["temp", "Rain"]}, {"across": "rest", "except": "sky"}])
@alone
def test_an_empty_value_loses_its_cell_only(save, read, cells, keys):
    dataset = read(save("t.csv", WEATHER), modes={"day": DAY, "variable": keys})
    days = {"2023-01-01": (2, 0), "2023-01-03": (8, 4)}
    assert cells(dataset) == {(day, name): days[day][at] for day in days for at, name in enumerate(["temp", "Rain"])}
    assert dataset.tensors[0].left_out == {"empty date": 1}


def test_headings_are_binned_like_any_column_and_joined_over_files(save, read, cells):
    paths = [save("1.csv", ",0,1,24\nx,1,2,3\n"), save("2.csv.gz", "25;;99\n1,5;x;?\n")]
    day = {"across": "rest", "unit": "h", "origin": "2021-01-01", "every": "1d", "until": "2021-01-03"}
    dataset = read(paths, modes={"id": "", "day": day}, value="sum")
    assert cells(dataset) == {("x", "2021-01-01"): 3, ("x", "2021-01-02"): 4.5}


def test_files_may_spell_a_heading_in_another_case(save, read, cells):
    paths = [save("1.csv", "id,Temp,t,T\nx,1,2,3\n"), save("2.csv", "ID,T,TEMP\ny,4,5\n")]
    found = cells(read(paths, modes={"id": "id", "v": {"across": "rest"}}))
    assert found == {("x", "Temp"): 1, ("x", "t"): 2, ("x", "T"): 3, ("y", "T"): 4, ("y", "Temp"): 5}


@alone
def test_a_header_may_be_longer_than_any_cell(save, read):
    headings = [f"{'sensor ' * 100}{number}" for number in range(200)]
    path = save("t.csv", f"id,{','.join(headings)}\nx{',1' * 200}\n")
    assert read(path, modes={"id": "id", "v": {"across": "rest"}}).labels["v"].gather().tolist() == headings


@pytest.mark.parametrize(
    ("content", "keys", "words"),
    [
        (WEATHER, {"across": "rest"}, 'line 2: sky "a" is not a number'),
        (WEATHER, {"across": ["tmp"]}, 'The nearest is "temp". Correct tensors.x.modes.v.across'),
        (WEATHER, {"across": ["temp"], "every": "1d"}, 'the heading "temp" is not a date'),
        ("date\n2023-01-01\n", {"across": "rest"}, "no column is left"),
        ("date,a,a\n2023-01-01,1,2\n", {"across": "rest"}, '2 columns are called "a"'),
        ("date,a\n2023-01-01,\n", {"across": "rest", "standardize": True}, "is empty"),
    ],
)
@alone
def test_mistakes_are_named(save, refusal, content, keys, words):
    assert words in refusal(save("t.csv", content), modes={"day": DAY, "v": keys})


def test_means_and_deviations_are_returned_and_can_be_given(save, cells, comm):
    def read(content, **given):
        modes = {"id": "id", "v": {"across": "rest", "standardize": True}}
        return read_dataset(
            {"x": Source.model_validate({"path": save("t.csv", content), "modes": modes})}, comm, **given
        )

    fitted = read("id,p,q\nx,1,10\ny,5,30\n").standardizations
    assert (fitted["x"].mode, fitted["x"].labels.tolist()) == ("v", ["p", "q"])
    assert (fitted["x"].means.tolist(), fitted["x"].deviations.tolist()) == ([3, 20], [2, 10])
    found = cells(read("id,r,q,p\nz,1,0,4\n", standardizations=fitted))
    assert np.isnan(found.pop(("z", "r")))
    assert found == {("z", "q"): -2, ("z", "p"): 0.5}
