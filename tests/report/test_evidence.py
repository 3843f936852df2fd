"""What a report says of the data: their units, observed against fitted, anomalies and the forecast."""

import re
from dataclasses import replace

import numpy as np
import polars as pl
import pytest
from matplotlib.figure import Figure
from oracles import reconstruct
from reported import words

import hpctensor as ht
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
