"""Reports, read as text, as figures and in a browser."""

import os
import re
import shutil
from dataclasses import replace

import matplotlib
import numpy as np
import pytest
import typer
from hypothesis import given
from hypothesis import strategies as st
from matplotlib import dates

import hpctensor as ht
from hpctensor.cli.files import report
from hpctensor.cp.ktensor import Ktensors, LocalRows
from hpctensor.io.labels import WEEKDAYS
from hpctensor.io.models.result import write_result
from hpctensor.plots.charts import extremes
from hpctensor.plots.panels import GUTTER, ROW_WIDTH, Panel, fitted, in_rows, width_of
from hpctensor.report.formats import plot, write_html

MARKUP = '<img src=x.png><b>"&amp;'
MATHS = r"$5 or $\oops"
CONFIG = """# </pre><script>document.title = 1</script>
tensors:
  t:
    modes:
      hour: {column: at, part: hour}
      week: {column: at, part: hour_of_week}
      month: {column: at, part: month}
      miles: {column: miles, every: 0.5}
      place: {columns: [lat, long], every: 0.002}
"""


def texts(labels):
    return np.array(list(labels), dtype=object)


LABELS = {
    "day": texts(np.arange("2023-01-01", "2023-05-01", dtype="datetime64[D]").astype(str).tolist()),
    "hour": np.arange(24),
    "weekday": texts(WEEKDAYS),
    "week": texts(f"{day} {hour:02}:00" for day in WEEKDAYS for hour in range(24)),
    "month": np.arange(1, 13),
    "miles": 1e6 + np.arange(60) / 2,
    "place": texts(f"{36 + 0.002 * i:.3f}, {24.8 + 0.002 * j:.3f}" for i in range(20) for j in range(0, 40, 1 + i % 3)),
    MARKUP: texts([MARKUP, MATHS, "W" * 300, "two\nlines\0", "東京都千代田区" * 4, "1.23456"]),
    "customer": np.arange(1000, 1500),
}


def planted(modes, rank=2, labels=LABELS, **changes):
    """`modes` maps tensors to their modes."""
    rng = np.random.default_rng(0)
    names = dict.fromkeys(mode for own in modes.values() for mode in own)
    factors = {mode: rng.normal(0.5, 1, (len(labels[mode]), rank)) ** 3 for mode in names}
    content = Ktensors(
        factors={mode: LocalRows(rows / np.linalg.norm(rows, axis=0)) for mode, rows in factors.items()},
        labels={mode: labels[mode] for mode in names},
        weights={name: np.arange(rank, 0.0, -1) ** (1 + n) for n, name in enumerate(modes)},
        modes=modes,
        losses=dict.fromkeys(modes, "gaussian"),
        history={"objective": 1e6 + 0.5 ** np.arange(30)},
        status="converged",
        config=CONFIG,
        summary={"seconds": {"reading": 1234.5, "computing": 0.25}},
    )
    return replace(content, **changes)


def streamed():
    series = np.where(np.arange(120) % 7 == 3, np.nan, np.random.default_rng(1).uniform(1, 2, (4, 120)))
    cells = [{"tensor": "t", "labels": {MARKUP: label}, "value": 9.0, "expected": 0.1} for label in LABELS[MARKUP]][::2]
    anomalies = [{"slice": "2023-02-05", "anomaly": 7.5, "cells": cells}, {"slice": MARKUP, "anomaly": 3, "cells": []}]
    facts = {"mode": "day", "method": "online_gcp", "slices": 120, "warmup_slices": 14, "anomalies": anomalies}
    stream = dict(zip(("local_loss", "global_loss", "anomaly", "seconds"), series, strict=True))
    return planted({"t": (MARKUP, "day")}, 1, status="streamed", history={}, stream=stream, summary={"stream": facts})


def words(artist):
    return [text.get_text() for text in artist.texts]


def ticks(axis):
    return dict(zip([name.get_text() for name in axis.get_ticklabels()], axis.get_ticklocs(), strict=True))


def test_each_mode_gets_the_plot_that_suits_it():
    content = planted({"t": ("day", "weekday", "customer", "place")})
    day, weekday, customer, place = plot(content, [2]).axes
    column = {mode: factor.whole()[:, 1] for mode, factor in content.factors.items()}

    across, up = day.lines[0].get_data()
    assert np.array_equal(up, column["day"]) and dates.num2date(across[31]).isoformat().startswith("2023-02-01")
    assert ticks(day.xaxis)["Feb"] == across[31]

    assert ticks(weekday.xaxis) == dict(zip(WEEKDAYS, range(7), strict=True))
    assert [bar.vertices[1, 1] for bar in weekday.collections[0].get_paths()] == column["weekday"].tolist()

    leading = sorted(zip(LABELS["customer"], column["customer"], strict=True), key=lambda pair: -abs(pair[1]))[:8]
    assert words(customer) == [word for label, value in leading for word in (str(label), f"{value:.2f}")]

    dots = place.collections[1]
    latitude, longitude = map(float, LABELS["place"][abs(column["place"]).argmax()].split(","))
    assert dots.get_offsets()[dots.get_sizes().argmax()].tolist() == pytest.approx([longitude, latitude])


def test_labels_alone_suggest_the_same_plots():
    content = planted({"t": ("hour", "weekday", "week", "place")}, 1)
    with_keys, without = (plot(replace(content, config=config), [1]).axes for config in (CONFIG, ""))
    assert [list(ticks(axes.xaxis)) for axes in with_keys[:3]] == [list(ticks(axes.xaxis)) for axes in without[:3]]
    assert np.array_equal(with_keys[3].collections[1].get_offsets(), without[3].collections[1].get_offsets())


def test_numbers_are_a_line_only_where_neighbours_are_alike():
    content = planted({"t": ("customer", "hour")}, 1)
    spectrum = {"customer": LocalRows(np.hanning(500)[:, None])}
    [smooth], [rough] = (plot(c, [1], ["customer"]).axes for c in (replace(content, factors=spectrum), content))
    assert np.array_equal(smooth.lines[0].get_xdata(), LABELS["customer"]) and not rough.lines


def test_shares_of_coupled_tensors_and_of_counts():
    factors = {"hour": LocalRows(np.eye(24)[:, :2]), "weekday": LocalRows(np.triu(np.ones((7, 2))) / [1, 2**0.5])}
    weights = {"a": np.array([4.0, 3 / 2**0.5]), "b": np.array([3.0, -4.0])}
    content = planted(dict.fromkeys("ab", ("hour", "weekday")), factors=factors, weights=weights)
    figure = plot(replace(content, losses={"a": "poisson", "b": "gaussian"}), [2])
    assert words(figure.axes[-1]) == ["a", f"{4.5 / 20.5:.1%}", "b", "-64.0%"]
    assert f"{(4.5 / 20.5 + 0.64) / 2:.1%} of the model; {3 / 7:.1%} of the counts in a" in words(figure)


def test_labels_are_not_mathematics_whatever_the_settings():
    content = planted({"t": ("x", "hour")}, labels=LABELS | {"x": texts([MATHS, "b"])})
    with matplotlib.rc_context({"text.usetex": True}):
        figure = plot(content, [1], ["x"])
        assert MATHS in words(figure.axes[0]) and figure._repr_png_().startswith(b"\x89PNG")


def test_a_stream_marks_its_anomalies():
    content = streamed()
    scores, losses, *_ = plot(content, modes=["day"]).axes
    assert scores.lines[1].get_ydata().tolist() == [content.stream["anomaly"][35]]
    for line, name in zip(losses.lines, ("local_loss", "global_loss"), strict=True):
        assert np.array_equal(line.get_ydata(), content.stream[name], equal_nan=True)


def test_a_million_rows_make_a_small_page(tmp_path):
    labels = {"miles": np.arange(10**6) / 2, "customer": np.arange(10**6)}
    write_html(tmp_path / "m.html", planted({"t": tuple(labels)}, 1, labels), None, None, "m")
    assert (tmp_path / "m.html").stat().st_size < 80_000


def test_the_fifty_largest_are_shown_and_the_rest_are_mentioned(tmp_path):
    weights = {"t": np.r_[0, 1, np.zeros(1022)]}
    write_html(tmp_path / "m.html", planted({"t": ("hour", "month")}, 1024, weights=weights), None, None, "m")
    page = (tmp_path / "m.html").read_text()
    assert re.findall(r"<h3>Component (\d+)", page) == list(map(str, [2, 1, *range(3, 51)]))
    assert "shows 50 of the 1024" in page and page.count("is zero") == 49


@given(st.integers(1, 20_000), st.integers(0, 2**32))
def test_thinning_a_line_keeps_its_extremes(length, seed):
    rng = np.random.default_rng(seed)
    values = np.where(rng.random(length) < 0.3, np.nan, rng.normal(size=length))
    values[0] = 0
    rows = extremes(values)
    assert len(rows) <= 800 and (np.diff(rows) > 0).all()
    assert {np.nanargmin(values), np.nanargmax(values)} <= set(rows)


@given(st.text("iW $<\n\0é", max_size=300), st.integers(20, 300))
def test_a_label_fits_its_room(label, room):
    shown = fitted(label, room)
    assert width_of(shown) <= room and shown.isprintable()
    assert shown == label or "…" in shown or not label.isprintable()


@given(st.lists(st.integers(90, ROW_WIDTH), max_size=20))
def test_rows_hold_every_panel_in_order(widths):
    rows = in_rows([Panel(str(n), "", print, width) for n, width in enumerate(widths)])
    assert [int(panel.title) for row in rows for panel in row] == list(range(len(widths)))
    assert all(sum(panel.width + GUTTER for panel in row) <= ROW_WIDTH + GUTTER for row in rows)
    assert all(panel.width >= widths[int(panel.title)] for row in rows for panel in row)


def test_one_process_reports_on_a_fit(in_any_job, comm, folder, capsys, monkeypatch):
    monkeypatch.chdir(folder)
    ht.fit(np.arange(1.0, 25).reshape(2, 3, 4), 1, backend="numpy", starts=1, output="x.model.h5")
    report(folder / "x.model.h5")
    assert capsys.readouterr().out == "Saved x.html\n" * comm.is_root
    page = (folder / "x.html").read_text()
    assert all(part in page for part in ("Component 1", ">mode2<", ">objective<", ">computing<", "backend: numpy"))
    with pytest.raises(typer.Exit) as refusal:
        report(folder / "x.model.h5")
    assert refusal.value.exit_code == 2 and ("x.html already exists" in capsys.readouterr().err) == comm.is_root


@pytest.mark.parametrize(("ending", "start"), [("html", b"<!doctype"), ("PNG", b"\x89PNG"), ("pdf", b"%PDF")])
def test_ktensor_text_in_every_format(tmp_path, ending, start):
    (tmp_path / "m.ktensor").write_text("ktensor\n2\n2 1\n1\n3\nmatrix\n2\n2 1\n1\n-2\nmatrix\n2\n1 1\n1\n")
    report(tmp_path / "m.ktensor", tmp_path / f"m.{ending}")
    assert (tmp_path / f"m.{ending}").read_bytes().startswith(start)


@pytest.mark.parametrize(
    ("source", "output", "options", "message"),
    [
        ("x.tns", "m.html", {}, "x.tns is not a model"),
        ("absent.h5", "m.html", {}, "absent.h5"),
        ("m.h5", "m.svg", {}, "ends in .html, .png or .pdf"),
        ("m.pdf", "m.pdf", {"overwrite": True}, "m.pdf is an input"),
        ("m.h5", "m.html", {"components": "1:999999999"}, "no component 3"),
        ("m.h5", "m.png", {"components": "2:1"}, "--components 2:1"),
        ("m.h5", "m.pdf", {"modes": "hour, day", "overwrite": True}, 'no mode "day"'),
    ],
)
def test_bad_input_is_named_and_changes_nothing(tmp_path, comm, capsys, source, output, options, message):
    (tmp_path / "x.tns").write_text("1 1 1\n")
    for name in ("m.h5", "m.pdf"):
        write_result(tmp_path / name, planted({"t": ("hour", "month")}), comm)
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    with pytest.raises(typer.Exit) as refusal:
        report(tmp_path / source, tmp_path / output, **options)
    assert refusal.value.exit_code == 2 and message in capsys.readouterr().err
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


# Boxes of text may share 3 pixels up and down, since they are taller than their letters.
LAYOUT_FAULTS = """() => {
  const faults = [], box = element => element.getBoundingClientRect();
  const leaves = (a, b) => a.left < b.left - 1 || a.right > b.right + 1 || a.top < b.top - 1 || a.bottom > b.bottom + 1;
  const meet = (a, b) => a.left < b.right && b.left < a.right && a.top + 3 < b.bottom && b.top + 3 < a.bottom;
  const check = (parent, children) => children.forEach((one, n) => {
    if (leaves(box(one), box(parent))) faults.push(`cut off: ${one.textContent}`);
    for (const other of children.slice(0, n))
      if (meet(box(one), box(other))) faults.push(`${one.textContent} overlaps ${other.textContent}`);
  });
  for (const plot of document.querySelectorAll("svg")) {
    const texts = [...plot.querySelectorAll("text")];
    check(plot, texts);
    if (texts.length < 3) faults.push(`too few labels: ${plot.textContent}`);
  }
  for (const card of document.querySelectorAll("section")) check(card, [...card.querySelectorAll("h3, svg, pre")]);
  if (document.documentElement.scrollWidth > innerWidth) faults.push("the page scrolls sideways");
  return faults;
}"""


def test_in_a_browser_nothing_overlaps_or_is_cut_off_or_fetched(tmp_path):
    from playwright.sync_api import sync_playwright

    chromium = shutil.which("chromium") or shutil.which("chromium-browser")
    if not chromium:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("Chromium is not installed")
    models = {
        "coupled": planted({MARKUP: tuple(LABELS)[:7], "W" * 90: tuple(LABELS)[6:]}),
        "streamed": streamed(),
        "rank 50": planted({"t": (MARKUP, "customer")}, 50, labels=LABELS | {MARKUP: LABELS[MARKUP][:1]}),
    }
    with sync_playwright() as playwright:
        page, requests = playwright.chromium.launch(executable_path=chromium).new_page(), []
        page.on("request", lambda request: requests.append(request.url))
        for name, content in models.items():
            path = tmp_path / f"{name}.html"
            write_html(path, content, None, [MARKUP] if name == "rank 50" else None, MARKUP)
            requests.clear()
            page.goto(path.as_uri())
            for width in (1280, 400):
                page.set_viewport_size({"width": width, "height": 800})
                assert page.evaluate(LAYOUT_FAULTS) == [], name
            assert [url for url in requests if not url.startswith("data:")] == [path.as_uri()]
            assert page.locator("img, b, script").count() == 0 and page.title() == MARKUP
            assert MARKUP in page.locator("svg text").all_text_contents()
            assert page.locator("pre").text_content() == CONFIG
            assert page.locator("nav a").count() == len(next(iter(content.weights.values())))
