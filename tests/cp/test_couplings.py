"""One factor used twice, and modes that are made of finer ones."""

import numpy as np
import polars as pl
import pytest
from oracles import LOSS_TABLE, dense, draw, match_score, planted, reconstruct
from rigs import Rig, launch

import hpctensor as ht

BRIEF = {"starts": 1, "max_iterations": 4, "tolerance": 0, "ridge": 0, "prior": 0}
HOURS = {"name": "hour", "from": "2024-03-01", "every": "4h"}
DAYS = {"name": "day", "from": "2024-03-01", "every": "1d", "of": "hour"}


def links(x, **keys):
    return {"tensors": {"x": {"data": x, "modes": ["person", "person", "topic"], **keys}}}


def nested(fine, coarse, hours=HOURS, days=DAYS, **keys):
    return {
        "tensors": {
            "trips": {"data": fine, "modes": [hours, "zone", "kind"], **keys},
            "sales": {"data": coarse, "modes": [days, "item"], **keys},
        }
    }


def by_day(hours):
    return hours.reshape(-1, 6, hours.shape[1]).sum(axis=1)


def both(loss="gaussian", **keys):
    """A factor that is used twice, and summed for another tensor. Some of its rows have data on one side only."""
    rng, kind = np.random.default_rng(0), LOSS_TABLE[loss][2]
    x, y = draw(kind, (12, 12, 3), rng), draw(kind, (2, 4), rng, 1)
    if kind != "positive":
        x[2] = x[:, 5] = x[7] = x[:, 7] = 0
    tensors = {"x": {"data": x, "modes": [HOURS, "hour", "kind"], **keys}, "y": {"data": y, "modes": [DAYS, "item"]}}
    return {"tensors": {name: own | {"loss": LOSS_TABLE[loss][0], "weight": 1} for name, own in tensors.items()}}


@pytest.mark.usefixtures("in_any_job")
@pytest.mark.parametrize("diagonal", ["keep", "missing"])
@pytest.mark.parametrize("loss", LOSS_TABLE)
def test_the_objective_is_the_dense_sum_and_has_its_gradient(comm, loss, diagonal):
    source, rng = both(loss, diagonal=diagonal), np.random.default_rng(1)
    rig = Rig(source, comm, exchange="alltoallv")
    x, direction = rig.random_factors(rng), rig.random_factors(rng)
    hour, kind, item = (x[rig.layout.structure.names.index(name)] for name in ("hour", "kind", "item"))
    cells = [LOSS_TABLE[loss][1](source["tensors"]["x"]["data"], dense([hour, hour, kind]))]
    cells[0] *= 1 - np.eye(12)[..., None] * (diagonal == "missing")
    cells.append(LOSS_TABLE[loss][1](source["tensors"]["y"]["data"], dense([by_day(hour), item])))
    start = rig.unknowns(x)
    point = rig.objective.evaluate(start)
    assert point.value == pytest.approx(sum(each.sum() for each in cells), rel=1e-7)
    ahead, behind = (rig.objective.evaluate(start + h * rig.scatter(direction)).value for h in (1e-6, -1e-6))
    assert sum(map(np.vdot, rig.gather(point.gradient), direction)) == pytest.approx((ahead - behind) / 2e-6, rel=1e-5)


def test_penalties_on_such_factors_have_their_gradient(comm):
    rng = np.random.default_rng(1)
    for keys in ({"constraints": {"hour": {"smooth": 2}}}, {"ridge": {"kind": 2, "item": 3}}):
        rig = Rig(both(), comm, **keys)
        x, direction = (rig.scatter(rig.random_factors(rng)) for _ in range(2))
        ahead, behind = (rig.objective.evaluate(x + h * direction).value for h in (1e-6, -1e-6))
        assert np.vdot(rig.objective.evaluate(x).gradient, direction) == pytest.approx(
            (ahead - behind) / 2e-6, rel=1e-6
        )


@pytest.mark.slow
@pytest.mark.usefixtures("in_any_job")
@pytest.mark.parametrize("settings", [{}, {"method": "adam", "epoch_steps": 2}], ids=["lbfgs", "adam"])
def test_back_ends_and_checkpoints_agree(guard, folder, settings):
    keys = {"rank": 2, "constraints": {"hour": {"smooth": 0.1}}, **BRIEF, **settings}
    expected, model = ht.fit(both("poisson"), backend="numpy", **keys), None
    for _ in range(100):
        try:
            model = ht.fit(
                both("poisson"), backend="gpu", checkpoint={"path": folder / "saved"}, time_limit="0s", **keys
            )
            break
        except ht.Interrupted:
            continue
    for name in "xy":
        np.testing.assert_allclose(reconstruct(model, name), reconstruct(expected, name), atol=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize("loss", ["gaussian", "poisson"])
def test_one_factor_twice_recovers_more_than_two_factors(loss):
    gains = []
    for seed in range(3):
        rng = np.random.default_rng(seed)
        person, topic = planted((30, 5), 3, rng, share=0.5)
        mean = dense([person, person, topic]) / 3
        x = rng.poisson(mean).astype(float) if loss == "poisson" else mean + rng.normal(size=mean.shape)
        tied, free = ht.fit(links(x), 3, loss=loss, starts=2), ht.fit(x, 3, loss=loss, starts=2)
        assert list(tied.factors) == ["person", "topic"] and tied.modes["x"] == ("person", "person", "topic")
        gains.append(np.linalg.norm(reconstruct(free) - mean) / np.linalg.norm(reconstruct(tied) - mean))
    assert min(gains) > 1.1


def test_the_diagonal_can_be_left_out(tmp_path):
    truth = planted((12, 4), 2, np.random.default_rng(0))
    mean = dense([truth[0], *truth])
    x = mean * (1 - np.eye(12)[..., None])
    np.savetxt(tmp_path / "x.tns", np.column_stack([np.argwhere(x) + 1, x[x != 0]]), "%d %d %d %.17g")
    source = {"tensors": {"x": {"path": tmp_path / "x.tns", "modes": ["person", "person", "topic"]}}}
    model = ht.fit(source, 2, diagonal="missing", tolerance=1e-10)
    np.testing.assert_allclose(reconstruct(model), mean, atol=0.02 * mean.max())
    assert abs(reconstruct(ht.fit(source, 2)) - mean).max() > 0.1 * mean.max()


@pytest.mark.slow
def test_a_tensor_file_remembers_the_factor_that_it_uses_twice(tmp_path):
    (tmp_path / "log.csv").write_text("src,dst\nann,bob\nbob,cy\nann,cy\ncy,ann\n")
    modes = "{sender: {column: src, factor: person}, receiver: {column: dst, factor: person}}"
    (tmp_path / "c.yaml").write_text(f"rank: 1\ntensors:\n  x: {{path: log.csv, modes: {modes}}}\n")
    assert launch("-m", "hpctensor", "convert", "c.yaml", "x.h5", folder=tmp_path).returncode == 0
    stored, direct = (ht.fit(tmp_path / name, 1, starts=1) for name in ("x.h5", "c.yaml"))
    assert stored.modes["x"] == ("person", "person")
    assert stored.summary["objective"] == pytest.approx(direct.summary["objective"])


@pytest.mark.usefixtures("in_any_job")
def test_a_table_of_messages(comm, folder):
    rows = ["ann,bob,1", "bob,ann,1", "ann,cy,2", "dee,bob,2", "bob,bob,1", "ann,bob,2"]
    if comm.is_root:
        (folder / "log.csv").write_text("\n".join(["src,dst,topic", *rows]))
    modes = {"sender": {"column": "src", "factor": "person"}, "receiver": {"column": "dst", "factor": "person"}}
    source = {"path": folder / "log.csv", "modes": modes | {"topic": "topic"}, "diagonal": "missing", "loss": "poisson"}
    ht.fit({"tensors": {"x": source}}, 1, starts=1).save(folder / "m.h5")
    model = ht.load(folder / "m.h5")
    assert model.labels["person"].tolist() == ["ann", "bob", "cy", "dee"]
    assert model.summary["tensors"]["x"]["left_out"] == {"cells on the diagonal": 1}
    for first, second in (("src", "dst"), ("sender", "receiver"), ("person", "person_2")):
        found = model.predict({first: ["cy", "ann"], second: ["dee", "bob"], "topic": [1, 2]})
        np.testing.assert_allclose(found, reconstruct(model)[[2, 0], [3, 1], [0, 1]])
    assert model.worst_cells(count=3).columns[:3] == ["person", "person_2", "topic"]
    np.testing.assert_allclose(model.project(mode="topic").rows, model.factors["topic"], rtol=1e-2)
    with pytest.raises(ht.InputError, match="uses mode person twice"):
        model.project(mode="person")


@pytest.mark.slow
@pytest.mark.parametrize("loss", ["gaussian", "poisson"])
def test_days_are_sums_of_hours_and_are_recovered_better_for_it(loss):
    rng = np.random.default_rng(4)
    hour, zone, kind, item = planted((120, 8, 6, 5), 3, rng, share=0.8)
    hour *= 3 * np.repeat(planted([20], 3, rng)[0], 6, axis=0)
    means = dense([hour, zone, kind]), dense([by_day(hour), item]) / 3
    data = [rng.poisson(m).astype(float) if loss == "poisson" else m + rng.normal(size=m.shape) for m in means]
    model = ht.fit(nested(*data, loss=loss, weight=1), 3, starts=2, ridge=0)
    sums = by_day(model.factors["hour"])
    np.testing.assert_allclose(model.factors["day"], sums / np.linalg.norm(sums, axis=0), atol=1e-12)
    assert match_score([model.factors["hour"], model.factors["item"]], [hour, item]) > 0.9
    alone = reconstruct(ht.fit(data[1], 3, loss=loss, starts=2))
    assert np.linalg.norm(reconstruct(model, "sales") - means[1]) < 0.7 * np.linalg.norm(alone - means[1])
    again = ht.fit(nested(*data, loss=loss, weight=1), 3, init=model, max_iterations=1, ridge=0)
    assert again.summary["objective"] == pytest.approx(model.summary["objective"], rel=1e-3)


@pytest.mark.usefixtures("in_any_job")
def test_groups_come_from_a_table_and_may_be_chained(comm, folder):
    if comm.is_root:
        (folder / "people.csv").write_text("id,team,floor\n1,red,up\n2,red,up\n3,blue,up\n4,green,down\n9,grey,down\n")
    person = np.array([1.0, 2, 4, 8, 3])
    through = {"path": folder / "people.csv", "key": "id", "show": "team"}

    def tensor(mode, labels, values, **keys):
        frame = pl.DataFrame({"who": labels * 2, "item": [0] * len(labels) + [1] * len(labels), "v": values * 2})
        return {
            "data": frame,
            "value": {"sum": "v"},
            "modes": {mode: {"column": "who", **keys}, f"{mode}_item": "item"},
        }

    tensors = {
        "floors": tensor(
            "floor", ["up", "down"], [7, 8], of="team", through=through | {"key": "team", "show": "floor"}
        ),
        "teams": tensor("team", ["blue", "green", "grey", "red"], [4, 8, 99, 3], of="person", through=through),
        "people": tensor("person", [1, 2, 3, 4, 5], person.tolist()),
    }
    model = ht.fit({"tensors": tensors}, 1, tolerance=1e-12, ridge=0, weight=1, starts=1)
    assert model.labels["team"].tolist() == ["blue", "green", "red"]
    assert model.summary["tensors"]["teams"]["left_out"] == {"cells of a team that holds no finer row": 2}
    for name, expected in {"floors": [8, 7], "teams": [4, 8, 3], "people": person}.items():
        np.testing.assert_allclose(reconstruct(model, name)[:, 0], expected, rtol=1e-4)


@pytest.mark.parametrize(
    ("fine", "coarse", "sizes"),
    [
        ({"from": "2024-01-20", "every": "1d"}, {"from": "2024-01-01", "every": "1mo"}, [12, 29, 7]),
        ({"from": "2024-01-01", "every": "1mo"}, {"from": "2024-01-01", "every": "2y"}, [24, 24]),
        ({"from": 0.1, "every": 0.1}, {"from": 0, "every": 0.3}, [2, 3, 3]),
        ({}, {"from": 0, "every": 5}, [5, 5, 2]),
    ],
)
def test_bins_that_nest(fine, coarse, sizes):
    hours, days = {"name": "hour", **fine}, {"name": "day", "of": "hour", **coarse}
    model = ht.fit(
        nested(np.ones((sum(sizes), 2, 2)), np.outer(sizes, [1.0, 2]), hours, days), 1, tolerance=1e-12, ridge=0
    )
    np.testing.assert_allclose(model.factors["day"][:, 0], sizes / np.linalg.norm(sizes), rtol=1e-4)
    np.testing.assert_allclose(reconstruct(model, "trips"), 1, rtol=1e-4)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"hours": HOURS | {"every": "5h"}}, "the bins do not nest"),
        ({"hours": HOURS | {"from": "2024-03-01 01:00"}}, "the bins do not nest"),
        ({"hours": HOURS | {"every": "1w"}, "days": DAYS | {"every": "1mo"}}, "the bins do not nest"),
        ({"hours": HOURS | {"from": "2020-01-01"}}, "no row of hour"),
        ({"hours": "hour"}, "its rows are bins of times"),
        ({"hours": HOURS | {"of": "day"}}, "is made of itself"),
        ({"days": DAYS | {"of": "minute"}}, 'is made of "minute"'),
        ({"days": {"name": "day", "of": "hour"}}, "`of` needs bins"),
        ({"diagonal": "missing"}, "uses one factor twice"),
    ],
)
def test_refusals(change, message):
    with pytest.raises(ht.InputError, match=message):
        ht.fit(nested(np.ones((12, 2, 2)), np.ones((2, 2)), **change), 1)


def test_a_coarse_mode_takes_no_constraint_of_its_own():
    with pytest.raises(ht.InputError, match="follows from that of hour"):
        ht.fit(nested(np.ones((12, 2, 2)), np.ones((2, 2))), 1, constraints={"day": "unimodal"})
