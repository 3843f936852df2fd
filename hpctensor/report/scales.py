"""Where the rows of an ordered mode lie along an axis, and which of them are named on it."""

import calendar
import re
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
from matplotlib import dates
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from hpctensor.io.labels import WEEKDAYS
from hpctensor.report.panels import RULE, indent_for, size_of
from hpctensor.report.text import SIZE, fitted, width_of

MOST_BARS = 31
_DATE = re.compile(r"\d{4}-\d\d-\d\d([T ][\d:.]+)?")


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
