"""Offsets: the objective against dense sums, planted models, every question and export, and rows known by a table."""

import h5py
import numpy as np
import polars as pl
import pytest
from oracles import LOSS_TABLE, dense, draw
from rigs import Rig

import hpctensor as ht
from hpctensor.report.offsets import offsets_card
from hpctensor.report.subject import subject_of

SHAPE = 24, 9, 7
MODES = ["day", "shop", "item"]


def everywhere(model, shape, **options):
    return model.predict(np.argwhere(np.ones(shape)), **options).reshape(shape)


def error(found, truth):
    return np.linalg.norm(found - truth) / np.linalg.norm(truth)


def check_objective(comm, backend, name, absent):
    """The side table has two rows more than x, where x's offsets must not count."""
    loss, formula, kind = LOSS_TABLE[name]
    rng = np.random.default_rng(0)
    x, y = draw(kind, (7, 5, 6), rng), draw("real", (9, 4), rng)
    x[rng.random(x.shape) < 0.2] = np.nan
    weights = rng.choice([1, 1, 3], x.shape)
    of_x = {"loss": loss, "absent": absent, "cell_weights": weights, "offsets": {"a": 0.7, "c": 0}, "weight": 1}
    days = [{"name": "a", "from": "2024-01-01", "every": "1d"}]
    tensors = {
        "x": {"data": x, "modes": [*days, "b", "c"], **of_x},
        "y": {"data": y, "modes": [*days, "d"], "offsets": ["d"], "weight": 2},
    }
    rig = Rig({"tensors": tensors}, comm, backend)

    def expected(a, b, c, d, of_a, of_c, of_d):
        m = dense([a[:7], b, c]) + of_a[:7, None, None] + of_c
        return np.nansum(weights * formula(x, m)) + 2 * ((y - a @ d.T - of_d) ** 2).sum() + 0.7 * 9 * of_a.var()

    def buffer_of(arrays):
        buffer = rig.scatter(arrays[:4])
        for placed, whole in zip(rig.layout.offsets, arrays[4:], strict=True):
            rig.layout.set_offset(buffer, placed, whole)
        return buffer

    shapes = (9, 3), (5, 3), (6, 3), (4, 3), 9, 6, 4
    at, direction = ([rng.normal(0, 0.5, shape) for shape in shapes] for _ in range(2))
    point = rig.objective.evaluate(buffer_of(at))
    assert point.value == pytest.approx(expected(*at), rel=1e-11)
    above, below = (expected(*(p + step * d for p, d in zip(at, direction, strict=True))) for step in (1e-6, -1e-6))
    slope = comm.sum([float((point.gradient * buffer_of(direction)).sum())])[0]
    assert slope == pytest.approx((above - below) / 2e-6, rel=1e-5)


@pytest.mark.usefixtures("in_any_job")
@pytest.mark.parametrize("absent", ["zero", "missing"])
@pytest.mark.parametrize("name", ["gaussian", "poisson_log"])
def test_the_objective_equals_its_dense_sum_and_has_its_gradient(comm, name, absent):
    check_objective(comm, "numpy", name, absent)


def test_the_compiled_kernels_take_offsets(comm, fast_backend):
    check_objective(comm, fast_backend, "gaussian", "zero")


@pytest.fixture(scope="module")
def planted():
    rng = np.random.default_rng(1)
    by_day, by_shop = 10 + np.arange(SHAPE[0]) / 4, rng.normal(0, 2, SHAPE[1])
    truth = dense([rng.normal(size=(rows, 2)) for rows in SHAPE]) + by_day[:, None, None] + by_shop[:, None]
    x = truth + rng.normal(0, 0.01, SHAPE)
    return ht.fit(x, 2, modes=MODES, offsets=["day", "shop"], backend="numpy"), x, by_day, by_shop


@pytest.mark.usefixtures("in_any_job")
def test_planted_offsets_are_found_beside_the_components(planted):
    model, _, by_day, by_shop = planted
    assert model.rank == 2 and model.factors["day"].shape == (24, 2)
    np.testing.assert_allclose(model.offsets["x"]["day"], by_day + by_shop.mean(), atol=0.01)
    np.testing.assert_allclose(model.offsets["x"]["shop"], by_shop - by_shop.mean(), atol=0.01)


def test_questions_include_the_offsets(planted):
    model, x, by_day, by_shop = planted
    assert error(everywhere(model, SHAPE), x) < 2e-3
    assert model.score()["loss_value"] == pytest.approx(model.summary["tensors"]["x"]["loss_value"])
    np.testing.assert_allclose(model.totals("shop")[:, -1], x.sum(axis=(0, 2)), rtol=1e-3)
    assert model.worst_cells(count=1)["loss"][0] < 0.01
    assert model.anomalies("day")["expected"].mean() == pytest.approx(x.sum() / 24, rel=0.02)
    ahead = everywhere(model.forecast(2, "day"), (2, *SHAPE[1:]))
    np.testing.assert_allclose(ahead.mean(axis=(0, 2)), by_day[-1] + 1.5 / 4 + by_shop, atol=1)
    assert model.core_consistency() is None


def test_projected_rows_get_offsets_of_their_own(planted):
    model, x, *_ = planted
    new = model.with_rows(model.project(x[:5] + 3, "day"))
    np.testing.assert_allclose(new.offsets["x"]["day"], model.offsets["x"]["day"][:5] + 3, atol=0.01)
    assert error(everywhere(new, (5, *SHAPE[1:])), x[:5] + 3) < 2e-3


def test_a_program_that_reads_only_factors_and_weights_gets_the_whole_model(planted, tmp_path):
    model, *_ = planted
    values = everywhere(model, SHAPE)
    for name in ("m.h5", "m.ktensor", "m.csv"):
        model.save(tmp_path / name)
    with h5py.File(tmp_path / "m.h5") as file:
        np.testing.assert_allclose(dense([file["factors"][m][:] for m in MODES], file["weights/x"][:]), values)
    table = pl.read_csv(tmp_path / "m.csv", schema_overrides={"label": pl.String})
    weights, *factors = (table.filter(mode=mode)[:, 2:].to_numpy() for mode in ("weights/x", *MODES))
    np.testing.assert_allclose(dense(factors, weights[0]), values)
    np.testing.assert_allclose(everywhere(ht.load(tmp_path / "m.ktensor"), SHAPE), values)
    np.testing.assert_allclose(model.to_polars("day")[:, 1:].to_numpy(), factors[0])
    loaded = ht.load(tmp_path / "m.h5")
    assert loaded.rank == 2 and list(loaded.offsets["x"]) == ["day", "shop"]
    np.testing.assert_allclose(everywhere(loaded, SHAPE), values)


def test_a_fit_goes_on_from_a_model_with_offsets_and_a_stream_does_not(planted):
    model, x, *_ = planted
    assert error(everywhere(ht.fit(x, 2, modes=MODES, init=model, max_iterations=1), SHAPE), x) < 2e-3
    for keys in ({"init": model}, {"offsets": ["shop"]}):
        with pytest.raises(ht.InputError, match=r"a stream cannot fit"):
            ht.stream(x, 2, modes=MODES, mode="day", **keys)


def test_the_report_shows_the_offsets(planted):
    model, _, _, by_shop = planted
    card = offsets_card(subject_of(model._content, None, None, None))
    [_, shops] = (panel for row in card.rows for panel in row)
    assert shops.description.startswith(f"{by_shop.argmax()}: +")


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ({"offsets": ["mode0"], "loss": "poisson"}, "poisson loss needs a nonnegative model"),
        ({"offsets": ["user"]}, 'no mode "user"'),
        ({"offsets": ["a"], "modes": ["a", "a"]}, "uses a twice"),
        ({"offsets": ["mode0"], "method": "als"}, "no cell_weights or offsets"),
    ],
)
def test_offsets_that_cannot_be_fitted_are_refused(keys, cause):
    with pytest.raises(ht.InputError, match=cause):
        ht.fit(np.ones((3, 3)), 1, **keys)


@pytest.mark.slow
@pytest.mark.usefixtures("in_any_job")
@pytest.mark.parametrize("is_relevant", [True, False])
def test_a_side_table_with_means_helps_new_rows_if_it_is_relevant(is_relevant):
    rng = np.random.default_rng(2)
    a, other, b, c = (rng.normal(size=(rows, 2)) for rows in (150, 150, 6, 5))
    truth = dense([a, b, c])
    x = truth + rng.normal(0, 0.3, truth.shape)
    y = (a if is_relevant else other) @ rng.normal(size=(2, 6)) + rng.uniform(5, 20, 6) + rng.normal(0, 0.2, (150, 6))
    x[:30] = np.nan
    tensors = {"x": {"data": x, "modes": list("ijk")}, "y": {"data": y, "modes": list("iv")}}
    model = ht.fit({"tensors": tensors}, 2)
    found = everywhere(model, x.shape, tensor="x")
    assert {name: list(own) for name, own in model.offsets.items()} == {"x": [], "y": ["v"]}
    assert model.summary["tensors"]["x"]["held_out_by"] == "rows"
    assert error(found[30:], truth[30:]) < 0.15
    assert error(found[:30], truth[:30]) < (0.25 if is_relevant else 1.05)
