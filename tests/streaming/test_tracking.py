"""Streams of planted tensors: what they find, and what they flag."""

import pickle
from dataclasses import replace

import numpy as np
import pytest
from oracles import LOSS_TABLE, dense, match_score, planted, reconstruct

import hpctensor as ht
from hpctensor.streaming import detector

QUICK = {"rank": 3, "backend": "numpy", "starts": 1}


def counts(seed=0, shape=(12, 10, 40)):
    rng = np.random.default_rng(seed)
    truth = planted(shape, 3, rng)
    return rng.poisson(dense(truth)).astype(float), truth


def replayed(x, **settings):
    return ht.stream(x, **{**QUICK, "mode": f"mode{x.ndim - 1}", "warmup": 8, **settings})


def loss_of(name, x, model):
    return np.nansum(LOSS_TABLE[name][1](x, reconstruct(model)))


@pytest.mark.slow
@pytest.mark.parametrize("method", ["auto", "rehearsal", "online_gcp", "online_sgd"])
@pytest.mark.parametrize("loss", ["gaussian", "poisson"])
def test_every_method_finds_the_planted_model_and_reports_its_true_losses(loss, method):
    x, truth = counts()
    model = replayed(x, loss=loss, method=method)
    assert match_score(list(model.factors.values()), truth) > 0.97
    per_slice = LOSS_TABLE[loss][1](x, reconstruct(model)).sum(axis=(0, 1))
    sizes = (x * x if loss == "gaussian" else x).sum(axis=(0, 1))
    np.testing.assert_allclose(model.stream["global_loss"][sizes > 0], (per_slice / sizes)[sizes > 0], rtol=1e-8)
    assert model.stream["local_loss"][-1] == pytest.approx(model.stream["global_loss"][-1])
    assert model.status == "streamed" and {len(series) for series in model.stream.values()} == {40}


@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name in LOSS_TABLE if name not in ("beta0", "beta1")])
def test_every_loss_ends_near_a_static_fit_and_ahead_of_frozen_factors(name):
    rng = np.random.default_rng(1)
    is_log = "log" in name
    m = dense([rng.uniform(-1.5, 1.5, (n, 2)) if is_log else rng.uniform(0.1, 1.3, (n, 2)) ** 2 for n in (24, 20, 50)])
    m = np.exp(m) if is_log else m
    x = {
        "real": lambda: m + rng.normal(0, 0.3, m.shape),
        "counts": lambda: rng.poisson(m),
        "binary": lambda: rng.random(m.shape) < m / (1 + m),
        "positive": lambda: m * rng.gamma(4, 1 / 4, m.shape),
    }[LOSS_TABLE[name][2]]().astype(float)
    settings = {"rank": 2, "loss": LOSS_TABLE[name][0], "max_iterations": 60, "starts": 3}
    static = loss_of(name, x, ht.fit(x, **QUICK | settings))
    streamed = loss_of(name, x, replayed(x, warmup=10, **settings))
    frozen = loss_of(name, x, replayed(x, warmup=10, method="online_sgd", rate=1e-12, steps=1, **settings))
    assert streamed - static < 0.6 * (frozen - static)


@pytest.mark.slow
def test_a_drift_is_tracked_better_with_decay():
    rng = np.random.default_rng(2)
    before, after = (planted((12, 10), 3, rng) for _ in range(2))
    moving = [[(1 - t) * a + t * b for a, b in zip(before, after, strict=True)] for t in np.linspace(0, 1, 150)]
    x = rng.poisson(np.stack([dense(factors, rng.uniform(2, 8, 3)) for factors in moving], axis=-1)).astype(float)
    for loss in ("poisson", "gaussian"):
        with_decay, without = (replayed(x, loss=loss, decay=decay) for decay in (0.9, 1.0))
        scores = [match_score(list(model.factors.values())[:2], after) for model in (with_decay, without)]
        assert scores[0] > scores[1] + 0.03
        assert with_decay.stream["local_loss"][-30:].mean() < without.stream["local_loss"][-30:].mean()


@pytest.mark.parametrize("loss", ["gaussian", "poisson"])
def test_a_burst_gets_the_top_score_with_its_cells_named(loss):
    x, _ = counts(3)
    x[..., 20], reports = 0, []
    x[[1, 4, 7], [2, 2, 9], 25] += 40
    model = replayed(x, loss=loss, on_slice=reports.append)
    assert model.stream["anomaly"].argmax() == 25 and model.summary["stream"]["anomalies"][0]["slice"] == 25
    assert {tuple(cell["labels"].values()) for cell in reports[25]["cells"][:3]} == {(1, 2), (4, 2), (7, 9)}
    assert reports[20]["local_loss"] is None and not model.factors["mode2"][20].any()


@pytest.mark.slow
def test_a_component_comes_back_after_a_long_absence():
    rng = np.random.default_rng(5)
    a, b = np.kron(np.eye(2), np.ones((3, 1))), rng.uniform(1, 2, (4, 2))
    times = rng.uniform(5, 9, (420, 2))
    times[10:-1, 1] = 0
    x = dense([a, b, times])
    np.testing.assert_allclose(reconstruct(replayed(x, rank=2, loss="poisson"))[..., -1], x[..., -1], rtol=0.02)


def coupled(**settings):
    rng = np.random.default_rng(4)
    a, b, time, c = planted((12, 10, 30, 6), 3, rng)
    sizes = dense([time, c]) + rng.normal(0, 0.05, (30, 6))
    sizes[12, 3] = np.nan
    tensors = {
        "events": {"data": rng.poisson(dense([a, b, time])), "modes": ["a", "b", "time"], "loss": "poisson"},
        "sizes": {"data": sizes, "modes": ["time", "c"]},
        "sums": {"data": dense([a, time], [3, 1, 2]), "modes": ["a", "time"]},
    }
    return ht.stream({"tensors": tensors, "stream": {"mode": "time"}}, **QUICK | settings), [a, b, time, c], tensors


@pytest.mark.slow
def test_coupled_streams_share_their_modes():
    model, truth, tensors = coupled()
    assert match_score([model.factors[mode] for mode in ("a", "b", "time", "c")], truth) > 0.97
    sums = tensors["sums"]["data"]
    assert np.linalg.norm(reconstruct(model, "sums") - sums) < 0.05 * np.linalg.norm(sums)


@pytest.mark.mpi
def test_the_number_of_processes_does_not_matter():
    from mpi4py import MPI

    x, _ = counts(shape=(12, 10, 16))
    runs = [
        lambda **keys: replayed(x, loss="poisson", max_iterations=10, **keys),
        lambda **keys: replayed(x, loss="gaussian", max_iterations=10, **keys),
        lambda **keys: coupled(max_iterations=10, **keys)[0],
    ]
    for run in runs:
        together, alone = run(), run(comm=MPI.COMM_SELF)
        for name in alone.weights:
            found, expected = reconstruct(together, name), reconstruct(alone, name)
            assert np.linalg.norm(found - expected) < 1e-8 * np.linalg.norm(expected)
        np.testing.assert_allclose(together.stream["anomaly"], alone.stream["anomaly"], atol=1e-6)


@pytest.mark.parametrize("method", ["auto", "online_gcp"])
def test_the_back_ends_agree(method, fast_backend):
    x, _ = counts(shape=(12, 10, 14))
    found, expected = (
        reconstruct(replayed(x, loss="poisson", method=method, backend=name, max_iterations=10))
        for name in (fast_backend, "numpy")
    )
    np.testing.assert_allclose(found, expected, rtol=1e-5, atol=1e-8)


@pytest.mark.slow
@pytest.mark.parametrize("settings", [{"dtype": "float32"}, {"nonnegative": True}, {"ridge": 0.5, "l1": 0.2}])
@pytest.mark.parametrize("loss", ["gaussian", "poisson"])
def test_types_bounds_and_penalties(loss, settings):
    x, truth = counts()
    model = replayed(x, loss=loss, **settings)
    assert match_score(list(model.factors.values()), truth) > 0.95
    assert "nonnegative" not in settings or min(factor.min() for factor in model.factors.values()) >= 0


@pytest.mark.parametrize("loss", ["gaussian", "poisson"])
def test_a_saved_model_stands_in_for_the_warmup(loss, tmp_path):
    x, truth = counts()
    ht.fit(x[..., :10], loss=loss, output=tmp_path / "m.h5", **QUICK)
    model = ht.stream(x[..., 10:], mode="mode2", loss=loss, init=tmp_path / "m.h5", **QUICK)
    assert match_score(list(model.factors.values()), [*truth[:2], truth[2][10:]]) > 0.97
    assert model.summary["stream"]["warmup_slices"] == 0
    with pytest.raises(ht.InputError, match="has no tensor x with the modes"):
        ht.stream(x[0], mode="mode1", init=tmp_path / "m.h5", **QUICK)


@pytest.mark.usefixtures("in_any_job")
def test_updates_from_python_equal_a_replay_and_may_grow(folder, comm):
    x, _ = counts(shape=(12, 10, 14))
    settings = {**QUICK, "loss": "poisson", "warmup": 8, "max_iterations": 10, "mode": "mode2"}
    stream = ht.Stream(**settings, checkpoint={"path": folder / "state"})
    for t in range(14):
        report = stream.update(x[..., t] if comm.is_root else None)
        assert (report is None) == (t < 7)
        if t in (3, 10):
            stream.save()
            stream = ht.Stream(**settings, checkpoint={"path": folder / "state"})
    np.testing.assert_allclose(reconstruct(stream.model()), reconstruct(replayed(x, **settings)), rtol=1e-6, atol=1e-9)
    for bad, label, complaint in (
        (-np.ones((30, 10)), None, "0 or more"),
        (x, None, "this one has 3"),
        (x[..., 0], 5, "closed"),
    ):
        with pytest.raises(ht.InputError, match=complaint):
            stream.update(bad, label)
    stream.update(np.vstack([x[..., 0], x[:1, :, 0]]))
    model = stream.model()
    assert len(stream) == 15 and model.labels["mode0"].tolist() == list(range(13)) and model.factors["mode0"][12].any()


def test_tables_and_vectors_from_python():
    import polars as pl

    modes = {"user": "user", "item": "item", "day": {"column": "when", "every": "1d"}}
    stream = ht.Stream(**QUICK | {"rank": 1}, modes=modes, mode="day", warmup=2, loss="poisson")
    for day, users in enumerate([["b", "c"], ["b", "c"], ["a10", "b", "a2"]], 1):
        report = stream.update(pl.DataFrame({"user": users, "item": 7, "when": f"2023-01-0{day} 08:00"}))
    assert report["slice"] == "2023-01-03" and stream.update(pl.DataFrame(), "2023-01-04")["local_loss"] is None
    assert stream.model().labels["user"].tolist() == ["a2", "a10", "b", "c"]
    vectors = ht.Stream(**QUICK | {"rank": 1}, warmup=2)
    for size in (1, 2, 3):
        vectors.update(size * np.array([1.0, -2.0, 3.0]))
    np.testing.assert_allclose(reconstruct(vectors.model()), np.outer([1, -2, 3], [1, 2, 3]), rtol=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize("method", ["running_sums", "rehearsal"])
def test_nothing_but_the_log_grows(method, monkeypatch):
    monkeypatch.setattr(detector, "_REFERENCE", 50)
    x, _ = counts(shape=(6, 5, 220))
    keys = {"window": 5, "steps": 2} if method == "rehearsal" else {}
    stream, sizes = ht.Stream(**QUICK, loss="poisson", method=method, **keys), []
    for t in range(220):
        stream.update(x[..., t] + 1)
        if t in (119, 219):
            record = replace(stream._tracker.to_record().model, log=None, change_detector=None)
            sizes.append(len(pickle.dumps(record)))
    assert sizes[1] < 1.02 * sizes[0]


@pytest.mark.parametrize(
    "settings, complaint",
    [
        ({"mode": "day"}, 'no mode "day"'),
        ({"method": "online_sgd", "decay": 0.9}, "would ignore stream.decay"),
        ({"method": "running_sums", "loss": "huber"}, "cannot take tensor x"),
        ({"warmup": 0}, "needs a model to start from"),
        ({"ridge": {"day": 1}}, 'no mode "day"'),
        ({"constraints": {"mode2": "fixed"}}, "cannot be fixed"),
        ({"loss": "bernoulli"}, "mode2 0: the value at mode0 = .* must be 0 or 1"),
        ({"loss": "gamma"}, "since they are not listed"),
    ],
)
def test_bad_settings_are_refused(settings, complaint):
    with pytest.raises(ht.InputError, match=complaint):
        replayed(counts()[0], **settings)


def test_a_resolved_configuration_runs_as_it_is(tmp_path):
    x, _ = counts(shape=(6, 5, 14))
    np.save(tmp_path / "x.npy", x)
    first = ht.stream(tmp_path / "x.npy", mode="mode2", loss="poisson", rank=2, backend="numpy", starts=2)
    (tmp_path / "again.yaml").write_text(first.config)
    assert "auto" not in first.config.replace("exchange: auto", "")
    np.testing.assert_array_equal(reconstruct(ht.stream(tmp_path / "again.yaml")), reconstruct(first))
