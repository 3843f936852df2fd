import json
import shutil
from pathlib import Path

import h5py
import numpy as np
import polars as pl
import pytest
from marks import alone
from oracles import dense, planted, reconstruct
from typer.testing import CliRunner

import hpctensor as ht
from hpctensor.cli import app
from hpctensor.parallel import ownership

pytestmark = pytest.mark.usefixtures("in_any_job")


@pytest.fixture
def x():
    x = dense(planted((9, 8, 7), 2, np.random.default_rng(0)))
    x[4] = 0
    return x


def test_h5py_alone_rebuilds_the_model_and_load_returns_it_whole(x, folder, monkeypatch):
    monkeypatch.setattr(ownership, "NUMBERS_IN_A_PIECE", 6)
    model = ht.fit(x, 2, modes=["zone", "día", "hour"], starts=1, tolerance=1e-12)
    model.save(folder / "m.h5")
    with h5py.File(folder / "m.h5", "r", locking=False) as file:
        weights = file["weights/x"]
        np.testing.assert_allclose(
            dense([file["factors"][m][:] for m in weights.attrs["modes"]], weights[:]), x, atol=1e-4
        )
        assert (weights.attrs["loss"], file.attrs["status"], file.attrs["format_version"]) == (
            "gaussian",
            "converged",
            2,
        )
        assert list(file["labels/día"]) == list(range(8))
        assert len({len(file["history"][name]) for name in ("objective", "seconds", "passes")}) == 1
    loaded = ht.load(folder / "m.h5")
    for part in ("factors", "labels", "weights", "modes", "history"):
        assert list(getattr(loaded, part)) == list(getattr(model, part))
        np.testing.assert_equal(dict(getattr(loaded, part)), dict(getattr(model, part)))
    assert (loaded.config, loaded.summary) == (model.config, model.summary)


def test_an_output_is_never_replaced_unasked(x, folder):
    ht.fit(x, 1, starts=1, output=folder / "m.h5")
    with pytest.raises(ht.InputError, match="already exists"):
        ht.fit(x, 2, starts=1, output=folder / "m.h5")
    assert ht.load(folder / "m.h5").rank == 1


def test_a_file_in_format_1_opens(comm, folder):
    """Written out by hand, so that it stays as it is whatever becomes of the writer."""
    if comm.is_root:
        with h5py.File(folder / "m.h5", "w") as file:
            file.attrs.update(kind="model", format_version=1, status="stalled", config="rank: 1", summary='{"rank": 1}')
            file.update({"factors/a": [[0.6], [0.8]], "factors/b": [[1.0]], "labels/a": [7, 9], "weights/x": [5.0]})
            file.update({"labels/b": ["Zürich"], **{f"history/{n}": [1.0] for n in ("objective", "seconds", "passes")}})
            file["weights/x"].attrs.update(modes=["a", "b"], loss="poisson")
    model = ht.load(comm.broadcast(folder) / "m.h5")
    assert dense([model.factors[mode] for mode in model.modes["x"]], model.weights["x"]).tolist() == [[3], [4]]
    assert (model.labels["b"].tolist(), model.status) == (["Zürich"], "stalled")


STORED = Path(__file__).parent / "stored"
DAYS = (np.datetime64("2023-01-02") + np.arange(16)).astype(str).tolist()
COUNTS = np.fromfunction(lambda shop, item, day: 1 + (3 * shop + 5 * item + day * day) % 7, (3, 2, 16))


def sales():
    rows = [(["north", "south", "west"][i], ["jam", "tea"][j], DAYS[k], n) for (i, j, k), n in np.ndenumerate(COUNTS)]
    return pl.DataFrame(rows, ["shop", "item", "day", "n"], orient="row")


def weather():
    return pl.DataFrame({"day": DAYS, "temp": np.arange(16.0) % 5, "rain": np.arange(16.0) ** 2 % 3})


@pytest.mark.slow
@alone
@pytest.mark.parametrize("name", ["coupled", "forecast", "streamed"])
def test_a_released_file_opens_whole_and_is_saved_whole(name, tmp_path):
    with h5py.File(STORED / f"{name}.h5") as file:
        summary, config, factor = json.loads(file.attrs["summary"]), file.attrs["config"], file["factors/day"][:]
        assert file.attrs["format_version"] == 1
    ht.load(STORED / f"{name}.h5").save(tmp_path / "m.h5")
    for model in map(ht.load, (STORED / f"{name}.h5", tmp_path / "m.h5")):
        assert (model.summary, model.config) == (summary, config)
        np.testing.assert_array_equal(model.factors["day"], factor)
        assert model.totals(tensor="sales")["total"][0] == pytest.approx(reconstruct(model, "sales").sum())
    model.report(tmp_path / "m.html", components=[1], modes=["item", "day"], forecast=None if name == "forecast" else 0)
    words = {"coupled": "stability 0.58", "forecast": "the next 3 bins", "streamed": "16 slices, 10 of them"}
    assert words[name] in (tmp_path / "m.html").read_text()


@alone
def test_a_released_file_has_no_fingerprint_and_answers_questions(tmp_path):
    sales().write_csv(tmp_path / "sales.csv")
    with h5py.File(shutil.copy(STORED / "coupled.h5", tmp_path / "m.h5"), "r+") as file:
        file.attrs["config"] = file.attrs["config"].replace("  sales:\n", f"  sales:\n    path: {tmp_path}/sales.csv\n")
    model = ht.load(tmp_path / "m.h5")
    error = np.sqrt(np.mean((COUNTS - reconstruct(model, "sales")) ** 2))
    assert model.score(tensor="sales")["rmse"] == pytest.approx(error)
    assert model.score(weather(), "weather")["loss_value"] == pytest.approx(
        model.summary["tensors"]["weather"]["loss_value"]
    )
    assert CliRunner().invoke(app, ["name", str(tmp_path / "m.h5"), "1="]).exit_code == 0
    assert "name" not in ht.load(tmp_path / "m.h5").summary["components"][0]


@alone
def test_a_model_opens_without_the_loss_and_the_constraint_that_were_added_to_the_package(tmp_path):
    with h5py.File(shutil.copy(STORED / "coupled.h5", tmp_path / "m.h5"), "r+") as file:
        config = file.attrs["config"].replace("loss: gaussian", "loss: {name: cauchy, scale: 2}")
        file.attrs["config"] = config.replace("constraints: {}", "constraints: {day: [{negativity: 5}]}")
    model = ht.load(tmp_path / "m.h5")
    assert model.score(sales(), "sales")["cells"] == COUNTS.size
    with pytest.raises(ht.InputError, match=r"cauchy. Pass it again as loss="):
        model.score(weather(), "weather")
    with pytest.raises(ht.InputError, match=r"negativity. Pass it again as constraints="):
        model.project(sales(), "shop")


@pytest.mark.parametrize("name", ["absent.h5", "text.h5", "other.h5"])
def test_a_file_that_is_no_model_is_named(tmp_path, name):
    (tmp_path / "text.h5").write_text("1 1 1")
    h5py.File(tmp_path / "other.h5", "w").close()
    with pytest.raises(ht.InputError, match=name):
        ht.load(tmp_path / name)


@pytest.mark.parametrize("in_any_job", ["alone"])
@pytest.mark.parametrize("how", [{"mode": "r"}, {"mode": "r+"}, {"locking": True}, {"locking": False}])
def test_a_model_that_is_open_in_h5py_opens_all_the_same(how, tmp_path):
    model = ht.fit(np.arange(6.0).reshape(2, 3), 1, backend="numpy", starts=1, output=tmp_path / "m.h5")
    with h5py.File(tmp_path / "m.h5", **how) as file:
        np.testing.assert_array_equal(ht.load(tmp_path / "m.h5").factors["mode0"], model.factors["mode0"])
        np.testing.assert_array_equal(file["weights/x"], model.weights["x"])
