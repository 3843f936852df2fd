"""Reports, read as text and as figures."""

import re
from dataclasses import replace

import matplotlib
import numpy as np
import pytest
import typer
from hypothesis import given
from hypothesis import strategies as st
from matplotlib import dates
from reported import CONFIG, LABELS, MATHS, page_of, planted, plot, streamed, texts, ticks, words

import hpctensor as ht
from hpctensor.cli.reporting import report
from hpctensor.cp.ktensor import FittedTensor, LocalRows
from hpctensor.io.labels.order import WEEKDAYS
from hpctensor.io.models.result import write_result
from hpctensor.plots.charts import extremes
from hpctensor.plots.panels import GUTTER, ROW_WIDTH, Panel, fitted, in_rows, width_of


def test_each_mode_gets_the_plot_that_suits_it():
    content = planted({"t": ("day", "weekday", "customer", "place")}, labels=LABELS | {"day": LABELS["day"][:40]})
    day, weekday, customer, place = plot(content, [2]).axes
    column = {mode: factor.whole()[:, 1] for mode, factor in content.factors.items()}

    across, up = day.lines[0].get_data()
    assert np.array_equal(up, column["day"]) and dates.num2date(across[31]).isoformat().startswith("2023-02-01")
    assert ticks(day.xaxis)["Feb 01"] == across[31]

    assert ticks(weekday.xaxis) == dict(zip(WEEKDAYS, range(7), strict=True))
    assert [bar.vertices[1, 1] for bar in weekday.collections[0].get_paths()] == column["weekday"].tolist()

    leading = sorted(zip(LABELS["customer"], column["customer"], strict=True), key=lambda pair: -abs(pair[1]))[:8]
    assert words(customer) == [word for label, value in leading for word in (str(label), f"{value:.2f}")]

    dots = place.collections[1]
    latitude, longitude = map(float, LABELS["place"][abs(column["place"]).argmax()].split(","))
    assert dots.get_offsets()[dots.get_sizes().argmax()].tolist() == pytest.approx([longitude, latitude])
    peak = column["place"][abs(column["place"]).argmax()]
    assert float(words(place.get_legend())[0]) == pytest.approx(peak, rel=0.05)
    assert place.get_legend().legend_handles[0].get_markersize() ** 2 == pytest.approx(dots.get_sizes().max())


def test_labels_alone_suggest_the_same_plots():
    modes = {"t": ("hour", "weekday", "week", "place")}
    with_keys, without = (plot(planted(modes, 1, config=config), [1]).axes for config in (CONFIG, ""))
    assert [list(ticks(axes.xaxis)) for axes in with_keys[:3]] == [list(ticks(axes.xaxis)) for axes in without[:3]]
    assert np.array_equal(with_keys[3].collections[1].get_offsets(), without[3].collections[1].get_offsets())


def test_numbers_are_a_line_only_where_neighbours_are_alike():
    content = planted({"t": ("customer", "hour")}, 1)
    spectrum = {**content.factors, "customer": LocalRows(np.hanning(500)[:, None])}
    [smooth], [rough] = (plot(c, [1], ["customer"]).axes for c in (replace(content, factors=spectrum), content))
    assert np.array_equal(smooth.lines[0].get_xdata(), LABELS["customer"]) and not rough.lines


def test_a_card_has_one_share_and_only_the_modes_of_its_tensors():
    modes = {"a": ("hour", "weekday"), "b": ("hour", "month")}
    spans = {name: tuple(range(len(LABELS[mode])) for mode in own) for name, own in modes.items()}
    shares = {"a": np.array([0.6994, 0.3006]), "b": np.array([0.001, 0.999])}
    content = planted(
        modes,
        weights={"a": np.array([4.0, 2.0]), "b": np.array([3.0, -4.0])},
        tensors={name: FittedTensor(spans[name], shares=shares[name]) for name in modes},
        stability=[0.9, 0.456],
    )
    both, one = plot(content, [2]), plot(content, [1])
    assert words(both.axes[-1]) == ["a", "30.1%", "b", "-99.9%"]
    [heading] = [word for word in words(both) if "stability" in word]
    assert heading.endswith(" in a, share 30.1% of the squares there, stability 0.46")
    assert (
        "mean share 35.0%, stability 0.90, only in a" in words(one)
        and "month" in words(both)
        and "month" not in words(one)
    )


def test_negative_bars_point_the_other_way():
    factors = {"x": LocalRows(np.array([[0.8], [-0.4]]))}
    content = planted({"t": ("x", "hour")}, 1, LABELS | {"x": texts("ab")})
    [axes] = plot(replace(content, factors={**content.factors, **factors}, status="imported"), [1], ["x"]).axes
    (zero, right), (same_zero, left) = (bar.vertices[[0, 2], 0] for bar in axes.collections[0].get_paths())
    assert left < zero == same_zero < right and right - zero == pytest.approx(2 * (zero - left))


@pytest.mark.parametrize("hours", [24, 1])
def test_a_long_run_of_days_shows_its_trend_and_its_week(hours):
    times = np.arange("2023-01-04", "2023-04-12", hours, dtype="M8[h]")
    day, weekday = np.arange(len(times)) * hours // 24, np.array([time.weekday() for time in times.tolist()])
    week = np.array([1, 1, 1, 1, 2, -3, -3.0])
    content = planted({"t": ("day", "hour")}, 1, LABELS | {"day": texts(times.astype("M8[m]").astype(str).tolist())})
    factors = {**content.factors, "day": LocalRows((10 + day + week[weekday])[:, None])}
    trend, profile = plot(replace(content, factors=factors, status="imported"), [1], ["day"]).axes
    assert trend.lines[0].get_ydata() == pytest.approx(10 + np.arange(98).clip(3, 94))
    assert dates.num2date(ticks(trend.xaxis)["Feb"]).isoformat().startswith("2023-02-01")
    heights = (
        profile.lines[0].get_ydata()[::24]
        if hours == 1
        else [bar.vertices[1, 1] for bar in profile.collections[0].get_paths()]
    )
    assert heights == pytest.approx([(10 + day[weekday == n]).mean() + week[n] for n in range(7)])


def test_labels_are_not_mathematics_whatever_the_settings():
    content = planted({"t": ("x", "hour")}, labels=LABELS | {"x": texts([MATHS, "b"])})
    with matplotlib.rc_context({"text.usetex": True}):
        figure = plot(content, [1], ["x"])
        assert MATHS in words(figure.axes[0]) and figure._repr_png_().startswith(b"\x89PNG")


def test_a_stream_marks_only_its_significant_slices():
    content = streamed()
    losses, _, scores, *_ = plot(content, modes=["day"]).axes
    assert scores.lines[1].get_ydata().tolist() == [7.5]
    for line, name in zip(losses.lines, ("local_loss", "global_loss"), strict=True):
        assert np.array_equal(line.get_ydata(), content.stream[name], equal_nan=True)


def test_a_million_rows_make_a_small_page(tmp_path):
    labels = {"miles": np.arange(10**6) / 2, "customer": np.arange(10**6)}
    page_of(tmp_path / "m.html", planted({"t": tuple(labels)}, 1, labels))
    assert (tmp_path / "m.html").stat().st_size < 90_000


def test_every_component_has_a_line_and_the_hundred_largest_a_card(tmp_path):
    weights = {"t": np.r_[0, 1, np.zeros(1022)]}
    page = page_of(tmp_path / "m.html", planted({"t": ("hour", "month")}, 1024, weights=weights))
    assert re.findall(r"<h3>Component (\d+)", page) == list(map(str, [2, 1, *range(3, 101)]))
    assert "shows 100 of the 1024" in page and page.count("is zero") == 99 and page.count("<tr data-component") == 1024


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
    report(folder / "x.model.h5", configuration=True)
    assert capsys.readouterr().out == "Saved x.html\n" * comm.is_root
    page = (folder / "x.html").read_text()
    assert all(part in page for part in ("Component 1", ">mode2<", ">objective<", ">computing<", "backend: numpy"))
    with pytest.raises(typer.Exit) as refusal:
        report(folder / "x.model.h5")
    assert refusal.value.exit_code == 2 and ("x.html already exists" in capsys.readouterr().err) == comm.is_root


@pytest.mark.slow
@pytest.mark.parametrize(("ending", "start"), [("html", b"<!doctype"), ("PNG", b"\x89PNG"), ("pdf", b"%PDF")])
def test_ktensor_text_in_every_format(tmp_path, ending, start):
    (tmp_path / "m.ktensor").write_text("ktensor\n2\n2 1\n1\n3\nmatrix\n2\n2 1\n1\n-2\nmatrix\n2\n1 1\n1\n")
    report(tmp_path / "m.ktensor", tmp_path / f"m.{ending}")
    assert (tmp_path / f"m.{ending}").read_bytes().startswith(start)
    assert ending != "pdf" or b"/Title (m)" in (tmp_path / "m.pdf").read_bytes()


@pytest.mark.parametrize(
    ("source", "output", "options", "message"),
    [
        ("x.tns", "m.html", {}, "x.tns is not a model"),
        ("absent.h5", "m.html", {}, "absent.h5"),
        ("m.h5", "m.svg", {}, "ends in .html, .png or .pdf"),
        ("m.pdf", "m.pdf", {"overwrite": True}, "m.pdf is an input"),
        ("m.h5", "m.html", {"components": "1:999999999"}, "no component 3"),
        ("m.h5", "m.png", {"configuration": True}, "only a page can show the configuration"),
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
