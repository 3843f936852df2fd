"""Every public call on drawn problems, before and after saving, against dense brute force.

`PROBLEM_SEEDS=100:600 pytest tests/analysis/test_random_problems.py` draws others. Any refusal that is not asked for
below fails, and so does a warning of NumPy.
"""

import os
import pickle

import numpy as np
import polars as pl
import pytest
import pyttb
import tensorly
from oracles import dense
from random_problems import FILES, LOSSES, SIGNED, TABLES, draw_problem, pick, row_of

import hpctensor as ht

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")

GIVEN = [int(end) for end in os.environ.get("PROBLEM_SEEDS", "").split(":") if end]
# Drawing a page takes as long as all the other calls together.
REPORTED_EVERY = 25


def close(found, expected, size=1.0):
    np.testing.assert_allclose(np.asarray(found, float), expected, rtol=1e-6, atol=1e-7 * size)


class Subject:
    """One tensor of a model, with its data and the model as dense arrays."""

    def __init__(self, model, tensor, given, is_saved):
        self.model, self.tensor, self.given = model, tensor, given
        self.factors = [model.factors[mode].astype(float) for mode in tensor.modes]
        self.weights = model.weights[tensor.name].astype(float)
        self.m = dense(self.factors, self.weights)
        self.x, self.spans = tensor.observed(tensor.x, model.labels)
        self.is_listed = ~np.isnan(self.x) & ((self.x != 0) | (tensor.absent == "missing"))
        self.size = 1 + dense(list(map(abs, self.factors)), abs(self.weights)).sum()
        self.loss = {"loss": given["loss"]} if is_saved and tensor.loss == "cauchy" else {}
        self.keys = {"tensor": tensor.name, **self.loss}
        # A saved model has to be given data that were in memory.
        self.data = {"tensors": {tensor.name: given}} if is_saved and tensor.source not in FILES else None

    def cells(self, frame):
        pairs = zip(self.tensor.axes, self.tensor.modes, strict=True)
        return tuple(np.array([self.row(mode, each) for each in frame[axis]], int) for axis, mode in pairs)

    def row(self, mode, label):
        return row_of(self.model.labels[mode], label)

    def losses(self, x):
        """The loss and the deviance of each cell of `x`, with NaN for a missing one."""
        formula = LOSSES[self.tensor.loss][1]
        best = {
            "poisson_log": lambda: np.log(x + 1e-300),
            "bernoulli": lambda: np.where(x, 1e18, 0.0),
            "bernoulli_logit": lambda: np.where(x, 50.0, -50.0),
            "negative_binomial": lambda: x / 3,
            "rayleigh": lambda: x * np.sqrt(np.pi / 4),
        }.get(self.tensor.loss, lambda: x)()
        return formula(x, self.m), formula(x, self.m) - formula(x, best)

    def expected_data(self):
        if self.tensor.source != "wide":
            return self.tensor.mean(self.m)
        order = [self.tensor.labels[1].index(label) for label in self.model.labels["v"]]
        return self.m * np.nanstd(self.tensor.x, axis=0)[order] + np.nanmean(self.tensor.x, axis=0)[order]


def check_values(s, rng):
    model, tensor = s.model, s.tensor
    cells = np.argwhere(np.ones(s.m.shape))[rng.permutation(s.m.size)[:9]]
    table = {axis: model.labels[mode][index] for axis, mode, index in zip(tensor.axes, tensor.modes, cells.T)}  # noqa: B905
    close(model.predict(cells, **s.keys), s.m[tuple(cells.T)], s.size)
    close(model.predict(table, units="data", **s.keys), s.expected_data()[tuple(cells.T)], s.size)
    kept = rng.permutation(s.m.ndim)[: rng.integers(3)].tolist()
    sums = np.einsum(s.expected_data()[np.ix_(*s.spans)], range(s.m.ndim), kept)
    close(model.totals([tensor.axes[n] for n in kept], **s.keys)["total"], sums.ravel(), s.size)


def check_summary(s, problem):
    facts, (loss, _) = s.model.summary["tensors"][s.tensor.name], s.losses(s.x)
    assert facts["nonzeros"] == s.is_listed.sum()
    assert facts["sum"] == pytest.approx(np.nansum(s.x), abs=1e-5 * np.nansum(abs(s.x)))
    assert facts["missing"] == np.isnan(s.x[np.ix_(*s.spans)]).sum()
    precision = 1e-4 if problem.keys["dtype"] == "float32" else 1e-7
    assert facts["loss_value"] == pytest.approx(
        np.nansum(loss), abs=precision * (s.size + np.nansum(abs(loss) + s.x**2))
    )


def check_top(s, rng):
    along, fixed = rng.permutation(s.m.ndim)[:2]
    axes, row = s.tensor.axes, pick(rng, s.spans[fixed])
    given = {axes[fixed]: s.model.labels[s.tensor.modes[fixed]][[row]]}
    at = np.ix_(*({along: range(s.m.shape[n]), fixed: [row]}.get(n, span) for n, span in enumerate(s.spans)))
    values = np.einsum(s.m[at], range(s.m.ndim), [along])
    is_barred = np.einsum(s.is_listed[at] * 1, range(s.m.ndim), [along]) > 0
    if s.tensor.diagonal and {along, fixed} == {0, 1}:
        is_barred[row] = True
    found = s.model.top(axes[along], given, 3, exclude=s.data or True, **s.keys)
    close(found["prediction"], np.sort(values[~is_barred])[::-1][:3], s.size)
    close(values[[s.row(s.tensor.modes[along], each) for each in found[axes[along]]]], found["prediction"], s.size)


def check_misfits(s, x, data, rng):
    model, (loss, deviance), is_seen = s.model, s.losses(x), ~np.isnan(x)
    size = s.size**2 + np.nansum(abs(loss))
    found = model.score(data, **s.keys)
    assert (found["cells"], found["exact"]) == (is_seen.sum(), True)
    close([found["loss_value"], found["deviance"]], [np.nansum(loss), np.nansum(deviance)], size)
    close(found["rmse"] ** 2, np.nanmean((x - s.tensor.mean(s.m)) ** 2), size)
    worst = model.worst_cells(data, 4, **s.keys)
    close(worst["loss"], np.sort(deviance[is_seen])[::-1][:4], size)
    close([worst["observed"], worst["prediction"]], [x[s.cells(worst)], s.m[s.cells(worst)]], s.size)
    mode = pick(rng, s.tensor.modes)
    others = tuple(n for n in range(x.ndim) if n != s.tensor.modes.index(mode))
    rows = model.row_fit(mode, data, **s.keys)
    assert rows["label"].to_list() == model.labels[mode][is_seen.any(axis=others)].tolist()
    close(rows["loss"], np.nansum(deviance, axis=others)[is_seen.any(axis=others)], size)


def check_events(s, rng):
    r, formula, x = rng.integers(s.model.rank), LOSSES[s.tensor.loss][1], s.x
    own = dense([factor[:, [r]] for factor in s.factors], s.weights[r])
    scores = formula(x, s.m - own) - formula(x, s.m) if s.tensor.loss in SIGNED else x * own / np.maximum(s.m, 1e-300)
    found = s.model.events(int(r) + 1, 3, data=s.data, **s.keys)
    close(found["score"], np.sort(scores[s.is_listed])[::-1][:3], s.size**2)
    close(found["contribution"], own[s.cells(found)], s.size)
    assert s.tensor.source not in TABLES or (found["rows"].to_numpy() == s.tensor.rows_in(x[s.cells(found)])).all()


def check_projection(s, problem, rng):
    """New rows that are free of penalties fit their data at least as well as the model's own, under a convex loss."""
    model, tensor = s.model, s.tensor
    mode = pick(rng, [mode for mode in tensor.modes if tensor.modes.count(mode) == 1])
    found = model.project(s.data, mode, **s.keys, max_iterations=60)
    new, axis = model.with_rows(found), tensor.modes.index(mode)
    factors = [found.rows if n == axis else factor for n, factor in enumerate(s.factors)]
    m = dense(factors, s.weights)
    close(new.predict(np.argwhere(np.ones(m.shape)), tensor.name), m.ravel(), s.size + abs(m).sum())
    rows = [s.row(mode, label) for label in found.labels]
    assert {s.row(mode, label) for label in tensor.labels[axis]} <= set(rows)
    is_plain = problem.keys.get("ridge") == 0 and "constraints" not in problem.keys
    if is_plain and tensor.loss in ("gaussian", "poisson") and found.status == "converged":
        x = s.x.take(rows, axis)
        before, after = (np.nansum(LOSSES[tensor.loss][1](x, each)) for each in (s.m.take(rows, axis), m))
        assert after <= before + 1e-4 * (1 + abs(before))


def check_conversions(s, folder, comm):
    model, name = s.model, s.tensor.name
    close(model.to_pyttb(name).full().data, s.m, s.size)
    close(tensorly.cp_to_tensor(model.to_tensorly(name)), s.m, s.size)
    for mode, factor in zip(s.tensor.modes, s.factors, strict=True):
        for matrix in model.to_pandas(mode), model.to_polars(mode).drop(mode), model.to_xarray()[f"{mode}_factor"]:
            close(matrix.to_numpy(), factor)
    path = folder / ("m.ktensor" if len(model.modes) == 1 else f"m.{name}.ktensor")
    close(pyttb.import_data(str(path)).full().data, s.m, 10 * s.size)


def check_whole_model(model, problem, subjects, rng):
    data = {"tensors": {s.tensor.name: s.given for s in subjects}} if any(s.data for s in subjects) else None
    losses = {f"tensors.{s.tensor.name}.loss": s.loss["loss"] for s in subjects if s.loss}
    first, time = subjects[0], problem.time
    axis = first.tensor.modes.index(time)

    stability = model.stability(data, 1, max_iterations=2, starts=1, **losses)["stability"]
    assert stability.is_between(0, 1).all() and model.summary["components"][0]["stability"] == stability[0]
    is_alive = np.array([component["share"] > 1e-6 for component in model.summary["components"]])
    close(ht.compare(model, model)["similarity"].to_numpy()[is_alive], 1, 100)

    consistency = model.core_consistency(data, **losses)
    if consistency is not None and max(map(np.linalg.cond, first.factors)) < 100:
        core = first.x
        for factor in first.factors:
            core = np.tensordot(core, np.linalg.pinv(factor * abs(first.weights) ** (1 / 3)), (0, 1))
        core[np.diag_indices(model.rank, 3)] -= np.where(first.weights < 0, -1, 1)
        assert consistency == pytest.approx(100 - 100 * np.square(core).sum() / model.rank, 1e-3, 1e-2)

    for mode in time, "a":
        found = model.anomalies(mode, data, **losses)
        assert sorted(found["label"]) == sorted(model.labels[mode].tolist())
        assert found["p_value"].is_between(0, 1).all()
    label = pick(rng, first.tensor.labels[axis])
    found = model.events(at={time: label}, count=3, data=data, **losses)
    close(found["observed"], first.x[first.cells(found)])
    assert set(found[time]) <= {label}

    future = model.forecast(2, time)
    for s in (s for s in subjects if time in s.tensor.modes):
        m = dense([future.factors[mode] for mode in s.tensor.modes], future.weights[s.tensor.name])
        close(future.totals(units="model", **s.keys)["total"], m.sum(), s.size + abs(m).sum())
    assert future.labels[time].tolist()[0] > model.labels[time].tolist()[-1]
    assert "Component" in model._repr_html_()


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(*GIVEN or [22, 32]))
def test_every_call_agrees_with_brute_force(seed, comm, folder):
    problem, rng = draw_problem(seed), np.random.default_rng([seed, 1])
    given = {tensor.name: tensor.keys(tensor.x, folder / tensor.name, comm) for tensor in problem.tensors}
    if problem.is_streamed:
        keys = {key: value for key, value in problem.keys.items() if key != "max_iterations"}
        fitted = ht.stream({"tensors": given}, **keys, mode=problem.time, warmup=8, solver={"max_iterations": 4})
    else:
        fitted = ht.fit({"tensors": given}, **problem.keys)
    fitted.name_components({1: "First"})
    for ending in ("h5", "ktensor", "csv"):
        fitted.save(folder / f"m.{ending}")
    assert len(pl.read_csv(folder / "m.csv", infer_schema=False)) == len(given) + sum(map(len, fitted.labels.values()))
    loaded = ht.load(folder / "m.h5") if seed % 2 else pickle.loads(pickle.dumps(fitted))
    np.testing.assert_equal(loaded.summary, fitted.summary)

    for model in fitted, loaded:
        subjects = [Subject(model, tensor, given[tensor.name], model is loaded) for tensor in problem.tensors]
        for s in subjects:
            check_values(s, rng)
            check_summary(s, problem)
            check_top(s, rng)
            check_misfits(s, s.x, s.data, rng)
            check_events(s, rng)
            check_projection(s, problem, rng)
            check_conversions(s, folder, comm)
            # Other data of the same form, given as a user would give them.
            other = s.tensor.draw_values(rng)
            keys = s.tensor.keys(other, folder / f"other_{s.tensor.name}", comm)
            data = keys["path"] if "path" in keys else keys["data"]
            check_misfits(s, s.tensor.observed(other, model.labels, s.tensor.x)[0], data, rng)
        check_whole_model(model, problem, subjects, rng)
    if seed % REPORTED_EVERY == 0:
        fitted.report(folder / "m.html")
        assert "have changed" not in (folder / "m.html").read_text() and loaded.plot([1]).axes

    for tensor in (tensor for tensor in problem.tensors if tensor.source in FILES):
        changed = tensor.x.copy()
        changed[(0, 1, 0)[: changed.ndim]] += -1 if tensor.statistic == "any" else 1
        tensor.keys(changed, folder / tensor.name, comm)
        with pytest.raises(ht.InputError, match="have changed since the fit"):
            fitted.score(tensor=tensor.name)


@pytest.mark.mpi
@pytest.mark.parametrize("seed", range(*GIVEN or [37, 39]))
def test_every_call_agrees_on_several_processes(seed, comm, folder):
    test_every_call_agrees_with_brute_force(seed, comm, folder)
