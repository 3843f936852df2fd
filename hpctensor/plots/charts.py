"""The kinds of plot, and their axes. However many rows there are, each draws no more than the eye can tell apart."""

import calendar
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np
from matplotlib import dates
from matplotlib.axes import Axes
from matplotlib.collections import PolyCollection
from matplotlib.ticker import MaxNLocator
from numpy.typing import ArrayLike

from hpctensor.io.labels.order import WEEKDAYS
from hpctensor.plots.panels import BLUE, MUTED, ORANGE, RULE, SIZE, fitted, indent_for, size_of, width_of
from hpctensor.words import rounded

MOST_BARS = 31
_DATE = re.compile(r"\d{4}-\d\d-\d\d([T ][\d:.]+)?")

MOST_NAMED = 8
_MOST_POINTS = 800


@dataclass(frozen=True)
class Scale:
    positions: np.ndarray
    ticks: Sequence[float]
    names: Sequence[str]
    note: str = ""


def scale_of(labels: np.ndarray, part: str | None = None) -> Scale:
    """Dates and numbers lie where they belong, and anything else in the order given."""
    if (times := times_of(labels)) is not None:
        return _dates(labels, times)
    rows = np.arange(len(labels))
    if part == "month" and labels.dtype != object:
        return Scale(rows, rows.tolist(), [calendar.month_abbr[month] for month in labels])
    if part == "hour_of_week":
        return Scale(rows, rows[::24].tolist(), WEEKDAYS)
    if part in ("hour", "time_of_day") and len(rows) % 4 == 0:
        step = len(rows) // (4 if len(rows) % 8 else 8)
    elif labels.dtype != object and is_rising(labels) and _needs_a_ruler(labels):
        return Scale(labels.astype(float), *round_numbers(float(labels[0]), float(labels[-1]), 6))
    else:
        step = -(-len(rows) // 12)
    return Scale(rows, rows[::step].tolist(), [fitted(label, 70) for label in labels[::step]])


def times_of(labels: np.ndarray) -> np.ndarray | None:
    """The labels as times, if they are times in order, and too many to name one by one."""
    if len(labels) <= 8 or not _DATE.fullmatch(str(labels[0])):
        return None
    try:
        times = labels.astype("datetime64[ms]")
    except ValueError:
        return None
    return times if is_rising(times) and times[0] >= np.datetime64("0001-01-01") else None


def is_rising(values: np.ndarray) -> bool:
    return bool((values[1:] > values[:-1]).all())


def mark_across(axes: Axes, ticks: Sequence[float], names: Sequence[str]) -> None:
    """Names every tick, or every second or third, so that none touches another or passes the panel's edge."""
    (low, high), (room, _) = axes.get_xlim(), size_of(axes)
    marks = [
        (tick, name, centre, half)
        for tick, name in zip(ticks, names, strict=True)
        for centre, half in [((tick - low) / (high - low) * room, width_of(name, SIZE - 1) / 2)]
        if low <= tick <= high and half - 24 <= centre <= room - half + 4
    ]
    for step in range(1, len(marks) + 2):
        kept = marks[::step]
        if all(a[2] + a[3] + 4 <= b[2] - b[3] for a, b in pairwise(kept)):
            break
    axes.set_xticks([mark[0] for mark in kept], [mark[1] for mark in kept])


def mark_up(axes: Axes, low: float, high: float) -> None:
    """Sets the vertical limits, and rules a few round numbers between them."""
    if high - low <= 1e-12 * abs(high):
        low, high = (min(low, 0), max(high, 0)) if high else (0, 1)
    margin = 0.04 * (high - low)
    low, high = low - margin * (low != 0), high + margin
    ticks, names = round_numbers(low, high, 4)
    axes.set_ylim(low, high)
    axes.set_yticks(ticks, names)
    indent_for(axes, names)
    axes.grid(axis="y", color=RULE, linewidth=0.4)
    axes.set_axisbelow(True)


def round_numbers(low: float, high: float, most: int) -> tuple[list[float], list[str]]:
    """A few between the limits, and their names."""
    ticks = [tick for tick in MaxNLocator(most, steps=[1, 2, 5, 10]).tick_values(low, high) if low <= tick <= high]
    if 1e6 <= max(-low, high) < 1e15 and high - low > 0.5 * max(-low, high):
        return ticks, [re.sub(r"\.0(?=[A-Z])", "", rounded(tick)) for tick in ticks]
    form = "z,.12g" if max(-low, high) >= 1e4 else "z.12g"  # A year has no comma.
    return ticks, [re.sub(r"e\+?(-?)0?", r"e\1", format(tick, form)) for tick in ticks]


def _needs_a_ruler(numbers: np.ndarray) -> bool:
    """Few bars are named one by one, and so are bars that would be unevenly spaced."""
    steps = np.diff(numbers)
    return len(numbers) > MOST_BARS or (len(numbers) > 12 and np.allclose(steps, steps[0], atol=0))


def _dates(labels: np.ndarray, times: np.ndarray) -> Scale:
    positions = dates.date2num(times)
    locator = dates.AutoDateLocator(tz="UTC", minticks=3, maxticks=12)
    ticks = list(locator.tick_values(*dates.num2date(positions[[0, -1]], tz="UTC")))
    formats = ["%Y", "%b", "%b %d", "%H:%M", "%H:%M", "%H:%M:%S"]
    firsts = ["", "%Y", "%b %d", "%b %d", "%H:%M", "%H:%M:%S"]
    names = dates.ConciseDateFormatter(locator, "UTC", formats, zero_formats=firsts).format_ticks(ticks)
    return Scale(positions, ticks, names, " to ".join(dict.fromkeys(label[:10] for label in labels[[0, -1]])))


def named_bars(
    axes: Axes, labels: Sequence[Any], values: np.ndarray, form: Callable[[float], str] = rounded, full: float = 0
) -> None:
    """Each label is written over its bar, where it has the panel's whole width. A value of `full` fills a row."""
    room, _ = size_of(axes)
    axes.set(xlim=(0, room), ylim=(MOST_NAMED, 0))
    rows = np.arange(len(values))
    numbers = list(map(form, values))
    longest = room - 4 - max(width_of(number, SIZE - 1) for number in numbers)
    low, high = min(values.min(), 0), max(values.max(), full)
    zero, ends = ((each - low) / (high - low or 1) * longest for each in (0 * values, values))
    _boxes(axes, zero, ends, rows + 0.06, rows + 0.94, values, 0.24)
    for row, (label, number) in enumerate(zip(labels, numbers, strict=True)):
        axes.text(3, row + 0.74, fitted(label, longest - 4))
        axes.text(room, row + 0.74, number, ha="right", size=SIZE - 1, color=MUTED)


def upright_bars(axes: Axes, scale: Scale, values: np.ndarray) -> None:
    step = np.diff(scale.positions).min() if len(values) > 1 else 1
    axes.set_xlim(scale.positions[0] - 0.6 * step, scale.positions[-1] + 0.6 * step)
    _boxes(axes, scale.positions - 0.4 * step, scale.positions + 0.4 * step, 0 * values, values, values, 0.9)
    mark_up(axes, min(values.min(), 0), max(values.max(), 0))
    mark_across(axes, scale.ticks, scale.names)


def area(axes: Axes, scale: Scale, values: np.ndarray, beside: np.ndarray | float = 0) -> None:
    lines(axes, scale, {"": values}, np.append(beside, 0))
    across, up = (np.asarray(points) for points in axes.lines[0].get_data())
    axes.fill([across[0], *across, across[-1]], [0, *up, 0], color=BLUE, alpha=0.14, linewidth=0)


def trend(axes: Axes, scale: Scale, values: np.ndarray, smooth: np.ndarray) -> None:
    """A line for the trend, over a faint dot for each value, so that a single odd one still shows."""
    area(axes, scale, smooth, values)
    rows = extremes(values)
    axes.plot(scale.positions[rows], values[rows], ".", color=MUTED, alpha=0.7, ms=3.2, mew=0, rasterized=True)


def against(axes: Axes, fitted_values: np.ndarray, observed: np.ndarray) -> None:
    """A dot for each pair, with the line on which the two would agree. Positive values of many sizes go by powers."""
    both = np.array([fitted_values, observed])
    by_powers = observed.min() > 0 and fitted_values.min() >= 0 and both.max() > 30 * np.quantile(both, 0.1)
    if by_powers:
        both = np.log10(np.maximum(both, 1e-3 * observed.min()))
    low, high = both.min(), both.max()
    are_few = len(observed) < 200
    axes.plot(
        *both, ".", color=BLUE, alpha=1 if are_few else 0.35, ms=7 if are_few else 3, mew=0, rasterized=not are_few
    )
    axes.plot([low, high], [low, high], color=ORANGE, linewidth=0.7)
    (mark_powers if by_powers else mark_up)(axes, low, high)
    axes.set_xlim(axes.get_ylim())
    mark_across(axes, axes.get_yticks().tolist(), [name.get_text() for name in axes.get_yticklabels()])


def mark_powers(axes: Axes, low: float, high: float) -> None:
    """Like `mark_up`, for the logarithms of the values."""
    first, last = int(np.floor(low)), int(np.ceil(high))
    ticks = [tick for tick in range(last, first - 1, -1 - (last - first) // 6)[::-1] if low - 1 < tick < high + 0.2]
    names = [f"{10.0**tick:g}" if abs(tick) <= 3 else f"1e{tick}" for tick in ticks]
    axes.set_ylim(min([low, *ticks]) - 0.1, high + 0.2)
    axes.set_yticks(ticks, names)
    indent_for(axes, names)


def lines(axes: Axes, scale: Scale, series: Mapping[str, np.ndarray], beside: ArrayLike = ()) -> None:
    """One or two series, with gaps where they are not finite. The axis also takes in the values `beside` them."""
    others = np.ravel(beside)
    seen = [others[np.isfinite(others)]]
    for (name, values), colour in zip(series.items(), (BLUE, ORANGE), strict=False):
        rows = extremes(values, min(_MOST_POINTS, 2 * int(0.7 * size_of(axes)[0])))
        shown = np.where(np.isfinite(values[rows]), values[rows], np.nan)
        known = np.pad(np.isfinite(shown), 1)
        alone = np.flatnonzero(known[1:-1] & ~known[:-2] & ~known[2:]).tolist()
        dots: dict[str, Any] = {"marker": "o", "markersize": 2, "markevery": alone} if alone else {}
        axes.plot(scale.positions[rows], shown, color=colour, linewidth=0.9, label=name, **dots)
        seen.append(shown[known[1:-1]])
    first, last = scale.positions[[0, -1]]
    margin = 0.015 * (last - first) or 1
    axes.set_xlim(first - margin, last + margin)
    heights = np.concatenate(seen)
    low, high = (heights.min(), heights.max()) if len(heights) else (0, 1)
    mark_up(axes, low, high + 0.2 * (high - low) * (len(series) > 1))
    mark_across(axes, scale.ticks, scale.names)
    if len(series) > 1:
        axes.legend(loc="upper right", ncols=2, frameon=False, fontsize=SIZE - 1, borderaxespad=0)


def extremes(values: np.ndarray, most: int = _MOST_POINTS) -> np.ndarray:
    """The rows of the least and the greatest value in each stretch, so that a long line loses no spike.

    >>> 123_456 in extremes(1.0 * (np.arange(10**6) == 123_456))
    True
    """
    if len(values) <= most:
        return np.arange(len(values))
    length = -(-2 * len(values) // most)
    stretches = np.pad(values, (0, -len(values) % length), constant_values=np.nan).reshape(-1, length)
    known, starts = np.isfinite(stretches), np.arange(0, len(values), length)
    least, greatest = np.where(known, stretches, np.inf).argmin(1), np.where(known, stretches, -np.inf).argmax(1)
    return np.union1d(starts + least, starts + greatest)


def _boxes(axes: Axes, left: Any, right: Any, bottom: Any, top: Any, signs: np.ndarray, alpha: float) -> None:
    # One collection is many times as quick as a patch for each bar.
    corners = np.array([[left, bottom], [left, top], [right, top], [right, bottom]]).transpose(2, 0, 1)
    colours = np.where(signs < 0, ORANGE, BLUE).tolist()
    axes.add_collection(PolyCollection(list(corners), facecolors=colours, alpha=alpha, linewidths=0, clip_on=False))
