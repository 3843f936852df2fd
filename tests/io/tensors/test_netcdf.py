"""NetCDF files, in the classic format and in HDF5."""

import sys

import numpy as np
import pytest
from marks import alone

xr = pytest.importorskip("xarray")

RAIN = xr.DataArray(
    [[1.0, np.nan, 0], [4, 5, 6]],
    coords={"site": ["b", "a"], "day": np.array(["2023-01-01", "2023-01-02", "2023-01-03"], "M8[ns]")},
    name="rain",
)


@pytest.mark.parametrize("engine", ["scipy", "h5netcdf"])
def test_a_variable_brings_its_names_labels_and_gaps(save, read, cells, engine):
    packed = {"rain": {"dtype": "int16", "scale_factor": 0.5, "_FillValue": -99}}
    dataset = read(save("t.data", lambda path: RAIN.to_netcdf(path, engine=engine, encoding=packed)))
    assert dataset.tensors[0].modes == ("site", "day")
    expected = {("b", "2023-01-01"): 1, ("b", "2023-01-02"): np.nan} | {
        ("a", f"2023-01-0{n}"): 3 + n for n in (1, 2, 3)
    }
    np.testing.assert_equal(cells(dataset), expected)


def test_it_couples_with_a_table_whose_other_rows_it_does_not_know(save, read, cells):
    path = save("t.nc", lambda path: RAIN.to_netcdf(path, engine="scipy"))
    table = save("t.csv", "site,day\na,2023-01-02\nc,2023-01-03\n")
    modes = {"site": "site", "day": {"column": "day", "every": "1d"}}
    dataset = read(tensors={"x": {"path": path, "modes": ["day", "site"]}, "y": {"path": table, "modes": modes}})
    assert dataset.tensors[0].absent == "missing" and cells(dataset)["2023-01-03", "b"] == 0


@alone
def test_a_variable_is_chosen_by_name_if_there_are_several(save, read, refusal, cells, monkeypatch):
    path = save("t.nc", lambda path: xr.Dataset({"rain": RAIN, "snow": 2 * RAIN}).to_netcdf(path, engine="scipy"))
    assert "rain (site x day), snow (site x day). Set tensors.x.array" in refusal(path)
    assert cells(read(path, array="snow"))["a", "2023-01-01"] == 8
    assert "cannot be read" in refusal(save("u.nc", path.read_bytes()[:99]))
    monkeypatch.setitem(sys.modules, "xarray", None)
    assert "hpctensor[netcdf]" in refusal(path)
