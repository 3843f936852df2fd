"""Files that are read one at a time, under the spelling that earlier ones have settled."""

import json
from collections import Counter

import pytest

from hpctensor.config.sources import Source
from hpctensor.errors import InputError
from hpctensor.io.dataset import read_dataset
from hpctensor.io.tables.spelling import AmbiguousSpelling, Spelling
from hpctensor.labels import label_text

LABELS = {"modes": {"a": "a", "b": "b"}}
DAYS = {"modes": {"a": {"column": "a", "every": "1d"}, "b": "b"}}
HOURS = {"modes": {"a": {"column": "a", "part": "hour"}, "b": "b"}}
SUMS = {"modes": {"b": "b", "also": "b"}, "value": {"sum": "a"}}


@pytest.fixture
def read_under(comm, cells):
    def read_under(spelling, path, keys):
        dataset = read_dataset({"x": Source.model_validate({"path": path, **keys})}, comm, spelling=spelling)
        stored = json.dumps(dataset.spelling.model_dump(mode="json"))
        assert set(comm.allgather(stored)) == {stored}
        found = Counter({tuple(map(label_text, cell)): value for cell, value in cells(dataset).items()})
        return found, Spelling.model_validate(json.loads(stored))

    return read_under


@pytest.mark.parametrize(
    ("keys", "columns", "ambiguous"),
    [
        (DAYS, [["01/01/2023"], ["02/01/2023"], ["2023-01-05"], ["13/01/2023"], ["03/02/2023"]], [1]),
        (DAYS, [["01/13/23"], ["02/01/23"]], []),
        (SUMS, [["1"], ["1,500"], ["2,5"], ["1.000"]], [1]),
        (SUMS, [["0.5"], ["1,500"]], []),
        (HOURS, [["2023-01-01 00:00"], ["2023-01-01 01:00"], ["2023-01-02 00:00"]], [0]),
        (LABELS, [["7"], ["7.0", "1.2"], ["007", "7.0", "1.20"]], []),
        (LABELS, [["428", "428.0"], ["428.0"]], []),
        (LABELS, [["428.0", "E849"], ["428.0"], ["428"]], []),
    ],
)
def test_one_at_a_time_is_as_all_together(files, read_under, keys, columns, ambiguous):
    paths, spelling, total, waiting = files(*columns), Spelling(), Counter(), []
    for path in paths:
        try:
            found, spelling = read_under(spelling, path, keys)
            total += found
        except AmbiguousSpelling:
            waiting.append(path)
    assert waiting == [paths[number] for number in ambiguous]
    total = sum((read_under(spelling, path, keys)[0] for path in waiting), total)
    assert total == read_under(None, paths, keys)[0]


@pytest.mark.parametrize(
    ("keys", "columns", "words"),
    [
        (DAYS, [["13/01/2023"], ["01/13/2023"]], "cannot be read with the day first"),
        (SUMS, [["0.5"], ["0,5"]], "cannot be read with a decimal point"),
        (LABELS, [["7.0"], ["7", "7.0"]], "Set the mode's type"),
    ],
)
def test_a_file_that_contradicts_the_others_is_refused(files, read_under, keys, columns, words):
    first, second = files(*columns)
    _, spelling = read_under(None, first, keys)
    before = spelling.model_copy(deep=True)
    with pytest.raises(InputError, match=words) as raised:
        read_under(spelling, second, keys)
    assert not isinstance(raised.value, AmbiguousSpelling)
    assert spelling == before
