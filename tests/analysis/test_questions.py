"""`totals`, `top` and `score` against dense brute force, and predictions in the data's units."""

import json
import tracemalloc
from datetime import date

import numpy as np
import polars as pl
import pytest
import scipy.sparse
from oracles import LOSS_TABLE, draw, reconstruct
from scipy.special import expit
from typer.testing import CliRunner

import hpctensor as ht
from hpctensor.analysis import totals
from hpctensor.cli import app

QUICK = {"backend": "numpy", "starts": 1, "max_iterations": 5, "ridge": 0, "prior": 0}
MODES, SHAPE = ["user", "item", "day"], (7, 6, 5)
MEANS = {
    "gaussian": lambda m: m,
    "poisson": lambda m: m,
    "poisson_log": np.exp,
    "bernoulli": lambda m: m / (1 + m),
    "bernoulli_logit": expit,
    "negative_binomial": lambda m: 3 * m,
}


def fitted(name):
    loss, _, kind = LOSS_TABLE[name]
    x = draw(kind, SHAPE, np.random.default_rng(0))
    model = ht.fit(x, 2, loss=loss, modes=MODES, **QUICK)
    return x, model, reconstruct(model)


@pytest.fixture
def small_blocks(monkeypatch):
    monkeypatch.setattr(totals, "_NUMBERS_AT_ONCE", 13)


@pytest.mark.parametrize("name", MEANS)
def test_totals_and_means_are_those_of_brute_force(in_any_job, small_blocks, name):
    _, model, m = fitted(name)
    means = MEANS[name](m)
    np.testing.assert_allclose(model.predict(np.argwhere(np.ones(SHAPE)), units="data"), means.ravel())
    for modes, letters in ([], ""), ("item", "j"), (["day", "user"], "ki"), (MODES, "ijk"):
        found, expected = model.totals(modes), np.einsum(f"ijk->{letters}", means)
        np.testing.assert_allclose(found["total"], expected.ravel(), atol=1e-10)
        assert not letters or found.drop("total").rows() == list(np.ndindex(expected.shape))
    np.testing.assert_allclose(model.totals("day", units="model")["total"], m.sum(axis=(0, 1)), atol=1e-10)


@pytest.mark.parametrize("name", ["gaussian", "bernoulli_logit"])
def test_top_is_that_of_brute_force(in_any_job, small_blocks, comm, name):
    x, model, m = fitted(name)
    cells = np.argwhere(x)
    table = pl.DataFrame(np.vstack([cells, [[0, 99, 0], [99, 0, 0]]]), MODES)
    for given in ({"user": [6, 0, 3, 0], "day": [1, 4, 2, 4]}, {"day": [2, 0]}):
        for exclude in (None, True, x, cells, table):
            found = model.top("item", given if comm.is_root else None, 3, exclude=exclude, units="data")
            expected = []
            for row in zip(*given.values(), strict=True):
                at = np.ix_([row[0]] if "user" in given else range(7), range(6), [row[-1]])
                values, is_known = MEANS[name](m)[at].sum(axis=(0, 2)), x[at].any(axis=(0, 2)) & (exclude is not None)
                expected += [(*row, j, values[j]) for j in np.argsort(-values) if not is_known[j]][:3]
            np.testing.assert_allclose(found.rows(), expected)
    assert model.top("day", count=99)["day"].to_list() == np.argsort(-m.sum(axis=(0, 1))).tolist()


@pytest.mark.slow
def test_top_and_totals_form_few_of_the_values():
    x = scipy.sparse.random_array((20_000, 20_000), density=1e-4, rng=np.random.default_rng(0))
    model = ht.fit(x, 2, modes=["user", "item"], init="random", **QUICK | {"max_iterations": 1})
    tracemalloc.start()
    assert len(model.top("item", {"user": range(2_000)}, 2, exclude=x)) == 4_000 and len(model.totals("user")) == 20_000
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 8 * 2_000 * 20_000
    with pytest.raises(ht.InputError, match="400,000,000 rows"):
        model.totals(["user", "item"])


@pytest.mark.parametrize(
    ("ask", "words"),
    [
        (lambda m: m.top("item", {"usr": [1], "day": [1]}), 'given: "usr" is none of the other modes'),
        (lambda m: m.top("item", {"user": [9]}), 'given, row 0: user "9" is not in the model'),
        (lambda m: m.top("item", [7]), "given: give a table"),
        (lambda m: m.top("item", {"user": 1}, exclude={"user": [1]}), "exclude has no column for mode item"),
        (lambda m: m.top("item", count=0), "count: give a whole number"),
        (lambda m: m.totals(["week"]), 'no mode "week"'),
        (lambda m: m.totals(["day", "day"]), "one mode twice"),
        (lambda m: m.predict([[0, 0, 0]], units="mean"), "units: give model or data"),
    ],
)
def test_a_bad_question_is_refused(in_any_job, ask, words):
    with pytest.raises(ht.InputError, match=words):
        ask(fitted("gaussian")[1])


@pytest.mark.parametrize("name", [*MEANS, "gamma", "huber"])
@pytest.mark.parametrize("absent", ["zero", "missing"])
def test_score_is_that_of_brute_force(in_any_job, name, absent):
    (_, model, m), (_, formula, kind), rng = fitted(name), LOSS_TABLE[name], np.random.default_rng(1)
    x = np.where(rng.random(SHAPE) < 0.3, np.nan, draw(kind, SHAPE, rng))
    x[2] = np.nan if name == "gamma" else 0
    found, is_seen = model.score(x, absent=absent), ~np.isnan(x)
    x, m = x[is_seen], m[is_seen]
    assert (found["cells"], found["exact"]) == (len(x), True)
    assert found["loss_value"] == pytest.approx(formula(x, m).sum())
    assert found["rmse"] == pytest.approx(np.sqrt(np.mean((x - MEANS.get(name, np.array)(m)) ** 2)))
    if name in ("gaussian", "poisson"):
        excess = [(formula(x, each) - formula(x, x)).sum() for each in (m, x.mean() * (name == "poisson"))]
        assert found["unexplained"] == pytest.approx(excess[0] / excess[1], 1e-3)


@pytest.mark.slow
def test_score_samples_zeros_that_are_too_many():
    x = (scipy.sparse.random_array((2_000, 1_500), density=1e-3, rng=np.random.default_rng(0)) > 0).astype(float)
    model = ht.fit(x, 1, loss="bernoulli", **QUICK | {"max_iterations": 1, "backend": "cpu"})
    found, m = model.score(), reconstruct(model)
    assert not found["exact"]
    assert found["loss_value"] == pytest.approx(LOSS_TABLE["bernoulli"][1](x.toarray(), m).sum(), 0.01)
    assert found["rmse"] == pytest.approx(np.sqrt(np.mean((x.toarray() - m / (1 + m)) ** 2)), 0.01)


@pytest.fixture(scope="module")
def mail():
    rng = np.random.default_rng(0)
    people = rng.choice(list("abcd"), (2, 200))
    table = pl.DataFrame(
        {"src": people[0], "dst": people[1], "sent": [date(2023, 1, d) for d in rng.integers(1, 6, 200)]}
    )
    modes = {role: {"column": column, "factor": "person"} for role, column in (("sender", "src"), ("receiver", "dst"))}
    modes["sent"] = {"column": "sent", "every": "1d", "until": "2023-01-06", "factor": "day"}
    return table, ht.fit(table, 2, loss="poisson", modes=modes, diagonal="missing", **QUICK)


def test_a_factor_that_is_used_twice(mail):
    model, m = mail[1], reconstruct(mail[1])
    np.testing.assert_allclose(model.totals("receiver")["total"], m.sum(axis=(0, 2)))
    best = model.top("receiver", {"sender": "b"})["receiver"].to_list()
    assert best == ["abcd"[j] for j in np.argsort(-m[1].sum(axis=1)) if j != 1]
    assert model.score()["loss_value"] == pytest.approx(model.summary["tensors"]["x"]["loss_value"])


def test_the_command_scores_the_days_of_a_table_and_counts_unknown_labels(mail, tmp_path):
    mail[1].save(tmp_path / "m.h5")
    (tmp_path / "test.csv").write_text("src,dst,sent\na,b,2023-01-02\nb,a,2023-01-03\nz,a,2023-01-03\n")
    arguments = [str(tmp_path / name) for name in ("m.h5", "test.csv")]
    found = json.loads(CliRunner().invoke(app, ["score", *arguments, "--json"]).stdout)
    x, m = np.zeros((4, 4, 2)), reconstruct(mail[1])[..., 1:3]
    x[0, 1, 0] = x[1, 0, 1] = 1
    assert found["loss_value"] == pytest.approx(LOSS_TABLE["poisson"][1](x, m)[~np.eye(4, dtype=bool)].sum())
    assert (found["cells"], found["left_out"]["cells of an unknown person"]) == (24, 1)
    assert "24 cells" in CliRunner().invoke(app, ["score", *arguments]).stdout
    done = CliRunner().invoke(app, ["predict", *arguments, "--unknown", "nan", "--json"])
    assert json.loads(done.stdout)["prediction"] == [pytest.approx(m[0, 1, 0]), pytest.approx(m[1, 0, 1]), None]


def test_unknown_and_empty_labels_give_nan_on_request(mail):
    model, value = mail[1], reconstruct(mail[1])[0, 1, 2]
    days = ["2023-01-03 08:00", "2023-01-03", "2023-01-03", "2024-01-01", None]
    for cells in ({"src": ["a", "z", None, "a", "a"], "dst": "b", "sent": days}, [[0, 1, 2], *[[0, 4, 0]] * 4]):
        np.testing.assert_allclose(model.predict(cells, unknown="nan"), [value] + [np.nan] * 4)
    assert np.isnan(model.predict({"src": "a", "dst": "b", "sent": ["2024-01-01"]}, unknown="nan")).all()


def test_standardization_is_undone_on_request(in_any_job):
    table = pl.DataFrame({"day": range(6), "temp": [11.0, 14, 12, 19, 15, 13], "rain": [0.5, 0, 0.1, 0, 0.9, 0.2]})
    modes = {"day": "day", "variable": {"across": ["temp", "rain"], "standardize": True}}
    model = ht.fit(table, 2, modes=modes, backend="numpy", ridge=0, tolerance=1e-12)
    assert model.predict({"day": [3, 4], "variable": ["temp", "rain"]}, units="data") == pytest.approx([19, 0.9], 1e-4)
    assert dict(model.totals("variable").rows()) == pytest.approx({"temp": 84, "rain": 1.7}, 1e-4)


def test_projected_rows_answer_questions(in_any_job, mail, folder):
    table, model = mail
    found = model.project(table.with_columns(pl.col("sent").dt.offset_by("31d")), "day")
    new, person = model.with_rows(found), model.factors["person"]
    expected = (person[0] * person[1] * found.rows[1]) @ model.weights["x"]
    assert new.predict({"src": "a", "dst": "b", "sent": ["2023-02-02 09:30"]}) == pytest.approx([expected])
    assert new.score({"src": ["a"], "dst": ["b"], "sent": ["2023-02-02"]}, absent="missing")["rmse"] == pytest.approx(
        abs(1 - expected)
    )
    new.save(folder / "new.h5")
    assert CliRunner().invoke(app, ["info", str(folder / "new.h5")]).exit_code == 0
    assert new.totals("day")["day"].to_list() == found.labels.tolist()
