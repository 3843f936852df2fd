"""What a report says of the data: their units, observed against fitted, anomalies and the forecast."""

import re
from dataclasses import replace
from functools import reduce

import numpy as np
import polars as pl
import pytest
from matplotlib.figure import Figure
from oracles import reconstruct
from reported import planted, plot, texts, words

import hpctensor as ht
from hpctensor.cp.ktensor import LocalRows
from hpctensor.errors import InputError
from hpctensor.io.models.result import read_result
from hpctensor.report.evidence import evidence_of
from hpctensor.report.subject import subject_of


def fitted(data, rank=2, **keys):
    return ht.fit(data, rank, backend="numpy", starts=1, ridge=0, prior=0, **keys)


def drawn(panel):
    axes = Figure().add_subplot()
    panel.draw(axes)
    return axes


@pytest.fixture
def trips(tmp_path):
    """A model of 60 days of trips, of which the 41st has a tenth as many."""
    rng = np.random.default_rng(0)
    rates = np.einsum("i,j,k->ijk", rng.gamma(1, 1, 6), rng.gamma(0.3, 1, 30), np.where(np.arange(60) == 40, 0.1, 1))
    counts = rng.poisson(3 * rates)
    start, end, day = np.repeat(np.argwhere(counts), counts[counts > 0], axis=0).T
    pl.DataFrame({"start": start, "end": end, "at": np.datetime64("2024-01-01") + day}).write_csv(tmp_path / "t.csv")
    modes = {"start": "start", "end": "end", "day": {"column": "at", "every": "1d"}}
    keys = {"tensors": {"trips": {"path": tmp_path / "t.csv", "modes": modes, "loss": "poisson"}}}
    return fitted(keys, 1, output=tmp_path / "m.h5"), counts


def test_counts_are_drawn_as_totals(trips):
    model, counts = trips
    figure = model.plot([1], ["start", "day"])
    start, trend, _ = figure.axes
    assert [float(word.replace(",", "")) for word in words(start)[1::2]] == pytest.approx(counts.sum((1, 2)), rel=0.01)
    assert trend.lines[1].get_ydata() == pytest.approx(counts.sum((0, 1)), rel=0.01)
    assert any(word.startswith("trips a day") for word in words(figure))


def test_a_coupled_card_has_one_total_and_the_share_that_goes_with_it():
    rng = np.random.default_rng(3)
    shop, item, hour = (rng.gamma(0.5, 3, (rows, 2)) for rows in (5, 4, 6))
    data = {"sales": rng.poisson(shop * [9, 3] @ item.T), "visits": rng.poisson(shop * [4, 8] @ hour.T)}
    modes = {"sales": ["shop", "item"], "visits": ["shop", "hour"]}
    model = fitted({"tensors": {name: {"data": data[name], "modes": modes[name], "loss": "poisson"} for name in data}})
    parts = np.einsum("r,ir,jr->rij", model.weights["sales"], model.factors["shop"], model.factors["item"])
    for r, part in enumerate(parts):
        figure = model.plot([r + 1])
        by_shop, by_item, by_hour = ([float(w.replace(",", "")) for w in words(a)[1::2]] for a in figure.axes[:3])
        assert by_shop == pytest.approx(part.sum(1), rel=0.05) and by_item == pytest.approx(part.sum(0), rel=0.05)
        assert by_hour == pytest.approx(100 * model.factors["hour"][:, r] / model.factors["hour"][:, r].sum(), rel=0.05)
        total, share = re.fullmatch(r"total (\S+) in sales, share (\S+)% there", words(figure)[1]).groups()
        assert float(total.replace(",", "")) == pytest.approx(part.sum(), rel=0.005)
        assert float(share) == pytest.approx(100 * part.sum() / parts.sum(), abs=0.051)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(12))
def test_the_product_of_a_cards_signs_is_the_models(seed):
    rng = np.random.default_rng(seed)
    modes = {"a": ("x", "y", "z"), "b": ("z", "w")} if seed % 2 else {"a": ("x", "y")}
    labels = {mode: texts("pqr") for mode in "xyzw"}
    content = planted(modes, 1, labels, weights={name: rng.choice([-2.0, 2.0], 1) for name in modes})
    columns = {mode: rng.choice([-1, 1]) * np.array([2, 1, rng.choice([-2, 2])]) / 3 for mode in content.factors}
    content = replace(content, factors={mode: LocalRows(own[:, None]) for mode, own in columns.items()})
    signs = [np.sign([float(word.rstrip("%")) for word in words(axes)[1::2]]) for axes in plot(content, [1]).axes]
    of_tensors = signs[-1] if len(signs) > len(columns) else [1]
    shown = dict(zip(columns, signs, strict=False))
    for (name, own), sign in zip(modes.items(), of_tensors, strict=True):
        values = reduce(np.multiply.outer, [columns[mode] for mode in own]) * content.weights[name]
        assert np.array_equal(sign * reduce(np.multiply.outer, [shown[mode] for mode in own]), np.sign(values))


def test_measurements_are_drawn_as_means_unless_they_cancel():
    x = np.outer([1.0, 2, 4], [3.0, 5])
    figure = fitted(x, 1).plot([1], ["mode0"])
    assert words(figure.axes[0])[1::2] == ["4", "8", "16"] and "mean value" in words(figure)
    figure = fitted(x * [1, -1], 1).plot([1], ["mode0"])
    assert words(figure.axes[0])[1::2] == ["0.22", "0.44", "0.87"] and "mean value" not in words(figure)


@pytest.mark.parametrize("bias", [1, 3])
def test_sparse_counts_lie_on_the_line_only_if_the_model_is_sound(trips, tmp_path, bias):
    content = read_result(tmp_path / "m.h5")
    content = replace(content, weights={"trips": content.weights["trips"] / bias})
    cells = evidence_of(subject_of(content), 0, True).agreement.rows[0][0]
    across, up = cells.draw.keywords["fitted_values"], cells.draw.keywords["observed"]
    assert len(up) >= 12 and up / across == pytest.approx(bias, rel=0.15)


def test_dense_cells_are_set_against_the_model(tmp_path):
    x = np.random.default_rng(0).normal(size=(4, 5, 3))
    x[0, 0, 0] = np.nan
    model = fitted(x, 1, output=tmp_path / "m.h5")
    [[cells]] = evidence_of(subject_of(replace(read_result(tmp_path / "m.h5"), data={"x": x})), 0, None).agreement.rows
    across, up = drawn(cells).lines[0].get_data()
    order = np.argsort(x.ravel())[:-1]
    assert np.sort(up) == pytest.approx(x.ravel()[order])
    assert across[np.argsort(up)] == pytest.approx(reconstruct(model).ravel()[order])


@pytest.mark.slow
def test_a_page_has_the_anomalies_and_the_forecast_with_or_without_the_data(trips, tmp_path):
    model, counts = trips
    expected = model.forecast(14).summary["forecast"]["tensors"]["trips"]["total"]
    subject = subject_of(read_result(tmp_path / "m.h5"))
    assert drawn(evidence_of(subject, None, False).forecast.rows[0][0]).lines[1].get_ydata()[-14:].tolist() == expected
    table = tmp_path / "t.csv"
    changes = {
        "with the zeros": lambda: None,
        "have changed since the fit": lambda: table.write_text(table.read_text() + table.read_text().split()[1]),
        "are not compared": table.unlink,
    }
    for remark, change in changes.items():
        change()
        model.report(tmp_path / "m.html")
        page = (tmp_path / "m.html").read_text()
        [(day, observed), *_] = re.findall(r'word">([\d-]+)<td.*\n<td class="number">(\d+)', page)
        assert (day, int(observed)) == ("2024-02-10", counts[..., 40].sum())
        assert remark in page and "the next 14 bins" in page
    with pytest.raises(InputError, match=r"t\.csv"):
        model.report(tmp_path / "m.html", read_data=True)
    numbers = re.findall(r'word">2024-03-[\d]+<td class="number">([\d,.]+)<td class="number">[\d,.]+<td', page)
    assert [float(number.replace(",", "")) for number in numbers] == pytest.approx(expected, rel=0.01)
    model.forecast(3).report(tmp_path / "m.html")
    assert "the next 3 bins" in (tmp_path / "m.html").read_text()


def test_a_fit_reports_from_any_job(in_any_job, comm, folder):
    model = fitted(np.arange(1.0, 25).reshape(2, 3, 4), 1)
    model.report(folder / "m.html")
    assert "24 of 24 cells" in (folder / "m.html").read_text()
    # A notebook's process asks alone.
    assert not comm.is_root or ">3, 2, 1<" in model._repr_html_()
    with pytest.raises(InputError, match="no component 2"):
        model.report(folder / "m.html", [2])
