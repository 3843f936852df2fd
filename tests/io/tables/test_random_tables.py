from itertools import count

import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from random_tables import ENDINGS, MODES, random_keys, random_tables

pytestmark = pytest.mark.usefixtures("small_blocks")
_NUMBERS = count()


def by_text(cells):
    return {tuple(map(str, cell)): value for cell, value in cells.items()}


@pytest.mark.slow
@pytest.mark.parametrize("endings", [*([ending] for ending in ENDINGS), ENDINGS], ids=[*ENDINGS, "mixed"])
@settings(max_examples=6)
@given(data=st.data())
def test_every_format_gives_the_counts_of_its_rows(save, read, cells, endings, data):
    table = data.draw(random_tables(endings))
    folder = save(f"table{next(_NUMBERS)}", table.write)
    assert by_text(cells(read(folder / "*", modes=MODES))) == table.counts


@settings(max_examples=4)
@given(table=random_tables())
def test_a_partitioned_folder_gives_the_counts_of_its_rows(save, read, cells, table):
    folder = save(f"table{next(_NUMBERS)}", table.write_partitioned)
    assert by_text(cells(read(folder, modes=MODES))) == table.counts


@settings(max_examples=12)
@given(case=random_keys())
def test_every_row_is_counted_or_left_out_under_any_keys(save, read, cells, case):
    table, keys = case
    expected, left_out = table.under(keys)
    assume(expected)
    dataset = read(save(f"table{next(_NUMBERS)}", table.write) / "*", **keys)
    assert by_text(cells(dataset)) == expected and sum(dataset.tensors[0].left_out.values()) == left_out
