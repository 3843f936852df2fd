"""Labelled objects in and out, pickles, and the messages that a Python caller gets."""

import pickle
from datetime import date

import numpy as np
import pandas as pd
import polars as pl
import pytest
import xarray as xr
from oracles import reconstruct

import hpctensor as ht

QUICK = {"backend": "numpy", "starts": 1, "ridge": 0, "prior": 0}
SHOPS, ITEMS, DAYS = ["south", "north"], [3, 1, 2], pd.date_range("2023-01-30", periods=8)
X = np.einsum("i,j,k->ijk", [3.0, 4.0], [1.0, 2.0, 5.0], np.arange(1.0, 9.0))
SALES = xr.DataArray(X, {"shop": SHOPS, "item": ITEMS, "day": DAYS})


def as_array(model, tensor="x"):
    return xr.DataArray(reconstruct(model, tensor), [model.to_pandas(mode).index for mode in model.modes[tensor]])


def test_a_data_array_keeps_its_names_and_coordinates(in_any_job, comm):
    for given in (SALES, SALES if comm.is_root else None):
        model = ht.fit(given, 1, **QUICK)
        parts = model.to_xarray()
        whole = (parts.shop_factor * parts.item_factor * parts.day_factor * parts.weights).sum("component")
        xr.testing.assert_allclose(whole, SALES, 1e-4)
    assert model.forecast(1).labels["day"].tolist() == ["2023-02-07"]
    assert model.predict({"shop": "north", "item": 2, "day": [DAYS[1]]}) == pytest.approx([40], 1e-4)


def test_other_data_arrays_go_by_name_and_label(in_any_job):
    model, other = ht.fit(SALES, 1, **QUICK), SALES.sortby("item").isel(shop=[1], day=[0, 1, 5]).T
    xr.testing.assert_allclose(model.predict(other), other, 1e-4)
    for data in (other + 1, (other + 1).to_series()):
        found = model.score(data)
        assert (found["cells"], found["rmse"]) == (9, pytest.approx(1, 1e-3))
    new = (2 * SALES).isel(shop=[0], item=[1, 2, 0]).assign_coords(shop=["east"]).T
    xr.testing.assert_allclose(model.with_rows(model.project(new, "shop")).predict(new), new, 1e-4)


def test_a_dataset_is_coupled_and_rows_that_an_array_lacks_are_missing(in_any_job):
    model = ht.fit(xr.Dataset({"sales": SALES, "stock": SALES.sum("day")}), 1, weight="equal", **QUICK)
    assert model.modes == {"sales": ("shop", "item", "day"), "stock": ("shop", "item")}
    some = SALES.sum("day").isel(item=[2, 0])
    model = ht.fit({"tensors": {"sales": {"data": SALES}, "stock": {"data": some}}}, 1, weight="equal", **QUICK)
    xr.testing.assert_allclose(as_array(model, "stock").reindex(shop=SHOPS, item=ITEMS), SALES.sum("day"), 1e-3)
    assert model.score({"sales": SALES})["unexplained"] < 1e-6 and model.score(tensor="stock")["cells"] == 4


@pytest.mark.parametrize(
    "index",
    [
        pd.date_range("2023-01-01", periods=3, freq="MS"),
        pd.date_range("2023-01-01", periods=3, freq="90min"),
        pd.date_range("2023-01-01", periods=3, freq="250ms"),
        pd.date_range("2023-01-01", periods=3, tz="UTC"),
        pd.to_datetime(["2023-03-01", "2023-01-01", "2023-01-02"]),
        pd.Index([0.5, 1.0, 2.25]),
        pd.Index(["007", "7", "NA"]),
    ],
)
def test_labels_come_back_as_they_went_in(index):
    model = ht.fit(xr.DataArray(X[0].T, {"b": index}, ["a", "b"]), 1, **QUICK)
    assert model.to_pandas("b").index.tolist() == index.tolist()
    assert model.predict(pd.DataFrame({"a": 0, "b": index})) == pytest.approx(X[0, :, 0], 1e-4)


def test_a_series_with_a_multiindex(in_any_job):
    series = SALES.to_series().sample(frac=1, random_state=0)
    expected, series.iloc[0] = series.copy(), np.nan
    for keys, rows in (({}, series), ({"absent": "missing"}, series[3:])):
        model = ht.fit(rows, 1, **keys, **QUICK)
        np.testing.assert_allclose(model.predict(series), expected, 1e-3)
    assert model.labels["shop"].tolist() == ["north", "south"]
    mail = pd.Series([1, 2], pd.MultiIndex.from_tuples([("c", "a"), ("a", "b")], names=["src", "dst"]))
    assert ht.fit(mail, 1, modes=["person", "person"], **QUICK).labels["person"].tolist() == ["a", "b", "c"]


@pytest.mark.parametrize(
    "labels", [SHOPS, np.array(SHOPS), pl.Series(SHOPS), pd.DataFrame({"s": SHOPS}), {1: "north", 0: "south"}]
)
def test_labels_from_memory(labels):
    for modes in ([{"name": "shop", "labels": labels}, "item"], {"shop": labels, "item": None}):
        model = ht.fit(X[..., 0], 1, modes=modes, **QUICK)
        assert model.predict({"shop": ["north"], "item": [2]}) == pytest.approx([20], 1e-4)


TRIPS = pl.DataFrame({"id": [7, 7, 8, 9], "day": [date(2023, 1, d) for d in (1, 2, 2, 3)]})
ZONES = pd.DataFrame({"id": [7, 8, 9], "zone": ["Astoria", 'Brönx: "x"', None]})


@pytest.mark.parametrize(
    "names",
    [
        ZONES,
        ZONES.set_index("id"),
        ZONES.set_index("id")["zone"],
        {7: "Astoria", 8: 'Brönx: "x"'},
        {"data": pl.from_pandas(ZONES.assign(other=1)), "key": "id", "show": "zone"},
    ],
)
def test_names_from_memory_stay_with_the_model(names, tmp_path):
    modes = [{"name": "zone", "column": "id", "names": names}, "day"]
    ht.fit(TRIPS, 1, modes=modes, output=tmp_path / "m.h5", **QUICK)
    model = ht.load(tmp_path / "m.h5")
    assert model.labels["zone"].tolist() == ["Astoria", 'Brönx: "x"', "9"]
    assert model.predict(TRIPS) == pytest.approx(reconstruct(model)[[0, 0, 1, 2], [0, 1, 1, 2]])
    assert model.to_pandas("day").index[0] == pd.Timestamp("2023-01-01")


def test_a_model_pickles_without_its_data(in_any_job):
    model = ht.fit(TRIPS.with_columns(secret=pl.lit("hush")), 1, modes=["id", "day"], **QUICK)
    model.name_components({1: "Commuters"})
    copy = pickle.loads(content := pickle.dumps(model))
    np.testing.assert_array_equal(copy.predict(TRIPS), model.predict(TRIPS))
    assert copy.component_names == {1: "Commuters"} and "Commuters" in copy._repr_html_()
    assert (copy.summary, copy.config) == (model.summary, model.config) and b"hush" not in content


def test_streams_keep_labels(in_any_job):
    assert ht.stream(SALES, 1, mode="day", warmup=3, backend="numpy").labels["day"][-1] == "2023-02-06"
    stream = ht.Stream(rank=1, warmup=3, backend="numpy")
    for n, day in enumerate(DAYS):
        piece = SALES.sel(day=day)
        stream.update([piece, piece.sortby("shop").T, piece.to_series()][n % 3], day)
    found = as_array(stream.model()).sel(shop=SHOPS, item=ITEMS)
    np.testing.assert_allclose(found, X, 1e-2)


@pytest.mark.parametrize(
    ("source", "keys", "message"),
    [
        (X, {"loss": "poison"}, "^loss: "),
        (X, {"max_iterations": -1}, "^max_iterations: "),
        ({"tensors": {"a": {"data": X}}}, {"absent": "no"}, "^absent: "),
        ({"tensors": {"a": {"data": X, "absent": "no"}}}, {}, "tensors.a.absent: "),
        (X * 1j, {}, "^source: this ndarray"),
        (TRIPS, {"modes": ["id", "dya"]}, r"^source: .* Correct modes\.dya"),
        (X, {"modes": {"a": ["n"], "b": None, "c": None}}, "^modes.a has 2 rows, but 1 labels"),
        (SALES.assign_coords(shop=["a", "a"]), {}, '^source: in shop, rows 0 and 1 are both labelled "a"'),
        (SALES.assign_coords(item=[1, np.nan, 2]), {}, "^source: in item, the label of row 1 is empty"),
        (SALES, {"modes": ["item", "store", "day"]}, "item stands elsewhere"),
        (TRIPS, {"modes": {"id": {"column": "id", "names": ["a"]}, "day": "day"}}, "^modes.id.names: give a `path`"),
    ],
)
def test_a_message_names_what_the_caller_wrote(in_any_job, source, keys, message):
    with pytest.raises(ht.InputError, match=message):
        ht.fit(source, 1, **keys)


def test_a_table_is_not_counted_for_a_model_of_an_array():
    model, table = ht.fit(SALES, 1, **QUICK), SALES.to_dataframe("sold").reset_index()
    with pytest.raises(ht.InputError, match="Say what its cells hold"):
        model.score(table)
    assert model.score(table, value={"sum": "sold"})["unexplained"] < 1e-6
