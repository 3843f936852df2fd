"""One type finds every label's row, and hides no collective call."""

import pickle

import numpy as np
import polars as pl
import pytest
import xarray as xr
from hypothesis import given
from hypothesis import strategies as st

import hpctensor as ht
from hpctensor.labels import Labels
from hpctensor.parallel.communicator import Communicator
from hpctensor.parallel.labels import SpreadLabels
from hpctensor.parallel.spread_array import SpreadArray

GRIDS = {"tenths": np.arange(6) * 0.1, "sixths": np.arange(6) / 6, "latitudes": 40.712776 + np.arange(6) / 120}


@pytest.mark.parametrize("use", [lambda labels: labels[0], list, np.asarray], ids=["index", "iterate", "convert"])
def test_labels_are_not_taken_for_an_array(use):
    parts = SpreadArray.of_parts(np.arange(3), Communicator())
    for labels in (Labels(np.arange(3)), SpreadLabels(parts), parts):
        with pytest.raises(TypeError):
            use(labels)


@given(st.lists(st.lists(st.integers(-5, 400), unique=True, max_size=150), max_size=5), st.booleans())
def test_rows_are_found_as_in_a_list(batches, as_text):
    def array(numbers):
        return np.array(list(map(str, numbers)), object) if as_text else np.array(numbers, np.int64)

    labels, listed, earlier = Labels(array([])), [], []
    for batch in batches:
        earlier.append((labels, list(listed)))
        listed += [number for number in batch if number not in listed]
        rows, labels = labels.entered(array(batch))
        assert rows.tolist() == list(map(listed.index, batch))
    # Labels that were extended since are as they were.
    for labels, listed in [*earlier, (pickle.loads(pickle.dumps(labels)), listed)]:  # noqa: B020
        expected = [listed.index(number) if number in listed else -1 for number in range(-5, 401)]
        assert labels.find(np.arange(-5, 401)).tolist() == expected
        assert labels.find(pl.Series(map(str, range(-5, 401)), dtype=pl.String)).tolist() == expected
        assert labels.find(pl.Series(map(str, listed), dtype=pl.String)).tolist() == list(range(len(listed)))


@pytest.mark.parametrize(
    ("known", "wanted"),
    [
        ([2.0**24, 0.5], [2.0**24 + 1, 0.25]),
        ([40.712776, 0.123456789], [40.712777, 0.987654321]),
        ([1 / 3, 1 / 3 + 1e-12], [0.33333334]),
    ],
    ids=["whole numbers", "both in double precision", "two candidates"],
)
def test_numbers_that_are_merely_close_are_other_labels(known, wanted):
    assert (Labels(np.array(known)).find(np.array(wanted)) == -1).all()


@pytest.mark.slow
@pytest.mark.parametrize("grid", GRIDS)
@pytest.mark.parametrize("types", [("f4", "f8"), ("f8", "f4")], ids="-".join)
def test_single_and_double_coordinates_of_one_grid_are_the_same_labels(grid, types):
    rows, quick = np.arange(1.0, 7), {"starts": 1, "ridge": 0, "backend": "numpy"}
    p, q = (
        xr.DataArray(np.outer(rows, [1, 2]), dims=["lat", other], coords={"lat": GRIDS[grid].astype(kind)})
        for other, kind in zip("ab", types, strict=True)
    )
    model = ht.fit({"tensors": {"p": {"data": p}, "q": {"data": q[1:]}}}, 1, **quick)
    np.testing.assert_allclose(model.labels["lat"], GRIDS[grid], rtol=1e-7)
    asked = model.predict({"lat": q["lat"].values, "a": [0] * 6}, tensor="p")
    np.testing.assert_allclose(asked, rows, rtol=1e-3)
    stream = ht.Stream(rank=1, warmup=1, backend="numpy")
    for each in (p, q.rename(b="a")):
        stream.update(each)
    assert len(stream.model().labels["lat"]) == 6
