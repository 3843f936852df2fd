"""A stream outgrows its model when the data change, and not for one odd slice."""

import numpy as np
import pytest
from oracles import dense, reconstruct

import hpctensor as ht
from hpctensor.streaming import adaptation

QUICK = {"rank": 2, "backend": "numpy", "mode": "mode2", "loss": "poisson"}


def rates(change, slices=70, seed=0):
    rng = np.random.default_rng(seed)
    rows, columns = (rng.gamma(0.4, 2, (n, 4)) for n in (18, 14))
    weights = rng.gamma(30, 1 / 15, (slices, 4))
    weights[:30, 2:] = 0
    weights[30:, slice(2) if change == "regime" else slice(2, 4)] = 0
    weights[:10] *= 0.004 if change == "quiet" else 1
    return dense([rows, columns, weights]), rng


def error(model, truth, last=10):
    return np.linalg.norm((reconstruct(model) - truth)[..., -last:]) / np.linalg.norm(truth[..., -last:])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("change", "keys"), [("regime", {}), ("quiet", {}), ("regime", {"loss": "gaussian"}), ("regime", {"steps": 4})]
)
def test_a_challenger_takes_over_where_updates_alone_stay_wrong(change, keys):
    truth, rng = rates(change)
    x, reports = rng.poisson(truth), []
    model = ht.stream(x, on_slice=reports.append, **QUICK | keys)
    assert error(model, truth) < 0.1 < error(ht.stream(x, decay=1, **QUICK | keys), truth)
    changes = model.summary["stream"]["adapted"]
    assert [change["at"] for change in changes] == [report["slice"] for report in reports if report["adapted"]]
    assert abs(changes[0]["since"] - (30 if change == "regime" else 10)) <= 3


@pytest.mark.slow
def test_an_audit_finds_what_raises_no_alarm(monkeypatch):
    monkeypatch.setattr(adaptation, "_ALLOWANCE", 1e3)
    truth, rng = rates("regime", slices=180)
    model = ht.stream(rng.poisson(truth), **QUICK)
    assert model.summary["stream"]["adapted"] == [{"since": 110, "at": 173}] and error(model, truth) < 0.1


@pytest.mark.slow
@pytest.mark.parametrize("loss", ["poisson", "gaussian"])
def test_one_odd_slice_does_not_bend_the_model(loss):
    truth, rng = rates("none")
    x = rng.poisson(truth).astype(float)
    clean = ht.stream(x, **QUICK | {"loss": loss})
    x[:3, :2, 40] += 1e5
    model = ht.stream(x, **QUICK | {"loss": loss})
    assert model.stream["anomaly"].argmax() == 40 and not model.summary["stream"]["adapted"]
    assert error(model, truth) < 1.3 * error(clean, truth)


@pytest.mark.slow
@pytest.mark.usefixtures("in_any_job")
def test_a_stream_that_is_saved_during_a_run_adapts_alike(folder, comm):
    truth, rng = rates("regime", slices=46)
    x, settings = rng.poisson(truth), QUICK | {"starts": 1, "max_iterations": 12}
    stream = ht.Stream(**settings, checkpoint={"path": folder / "state"})
    for t in range(46):
        stream.update(x[..., t])
        if t in (31, 37, 43):
            stream.save()
            stream = ht.Stream(**settings, checkpoint={"path": folder / "state"})
    model, unbroken = stream.model(), ht.stream(x, **settings)
    assert model.summary["stream"]["adapted"] == unbroken.summary["stream"]["adapted"] != []
    np.testing.assert_allclose(reconstruct(model), reconstruct(unbroken), rtol=1e-5, atol=1e-8)
    np.testing.assert_allclose(model.stream["anomaly"], unbroken.stream["anomaly"], atol=1e-5)
    if comm.size > 1:
        from mpi4py import MPI

        alone = ht.stream(x, comm=MPI.COMM_SELF, **settings)
        np.testing.assert_allclose(reconstruct(model), reconstruct(alone), rtol=1e-5, atol=1e-8)
