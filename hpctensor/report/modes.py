"""Chooses the plots that suit each mode: bars, a line, a trend with its week, a map, or its rows in groups."""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

import numpy as np
from matplotlib.axes import Axes

from hpctensor.config.modes import ListedMode, Mode
from hpctensor.io.labels.order import WEEKDAYS
from hpctensor.plots.charts import (
    MOST_BARS,
    MOST_NAMED,
    Scale,
    area,
    is_rising,
    named_bars,
    scale_of,
    times_of,
    trend,
    upright_bars,
)
from hpctensor.plots.maps import MAP_HEIGHT, MAP_WIDTH, Map
from hpctensor.plots.panels import PANEL_HEIGHT, SIZE, Panel, width_of
from hpctensor.report.attributes import Grouping
from hpctensor.report.overview import leading_rows
from hpctensor.report.subject import Subject
from hpctensor.report.units import Unit
from hpctensor.times import usual_step
from hpctensor.words import printable, rounded

_UPWARDS = re.compile(r"(?<![a-z])lat|latitude|north|(?<![a-z])y$|^first$", re.IGNORECASE)
_PLACE = re.compile(r"-?\d+(\.\d+)?, -?\d+\.\d+|-?\d+\.\d+, -?\d+")
_FEWEST_DAYS_OF_A_TREND, _MOST_DAYS_A_ROW = 42, 2


@dataclass(frozen=True)
class Column:
    """One component's entries in a mode."""

    entries: np.ndarray
    unit: Unit
    leading: np.ndarray
    words: str

    @property
    def values(self) -> np.ndarray:
        return self.entries.astype(float) * self.unit.scale


View = Callable[[Column], Panel]


def column_of(subject: Subject, mode: str, number: int) -> Column:
    entries, unit = subject.model.factors[mode].whole()[:, number - 1], subject.units.of(mode, number - 1)
    rows = _noticeable(subject.leading[mode][number - 1], entries)
    labels = subject.attributes[mode].labels
    return Column(entries, unit, rows, _in_words(labels[rows], entries[rows].astype(float) * unit.scale))


def views_of(subject: Subject, mode: str) -> Iterator[View]:
    """The plots of a mode. All components get the same kinds, so that they can be compared."""
    labels, attributes, keys = subject.model.labels[mode].gather(), subject.attributes[mode], subject.keys_of(mode)
    part, times = getattr(keys, "part", None) or _part_of(labels), times_of(labels)
    is_described = attributes.labels is not labels or attributes.groupings or attributes.places is not None
    if grid := _grid_of(labels, keys):
        yield _view(mode, grid[1], grid[0].draw, MAP_WIDTH, MAP_HEIGHT)
    elif times is not None and (weeks := Weeks.of(times)):
        yield _view(mode, f"with its weekly mean; {weeks.days.note}", weeks.draw_trend, 230)
        yield _view(f"{mode} by weekday", "", weeks.draw_profile, 172)
    elif (
        part
        or times is not None
        or _is_ordered(labels, keys, None if is_described else subject.model.factors[mode].whole())
    ):
        scale = scale_of(labels, part)
        is_short = len(labels) <= MOST_BARS and times is None
        width = 172 if is_short else 180 if len(labels) < 100 and not scale.note else 230
        yield _view(mode, scale.note, partial(upright_bars if is_short else area, scale=scale), width)
    else:
        yield partial(_leading_labels, mode, attributes.labels, _width_for(attributes.labels))
    for name, grouping in attributes.groupings.items():
        yield partial(_groups, name, grouping, _width_for(grouping.names))
    if attributes.places is not None:
        yield _view(mode, "map", Map(attributes.places, on_earth=True).draw, MAP_WIDTH, MAP_HEIGHT)


def _view(title: str, note: str, draw: Callable[..., None], width: float, height: float = PANEL_HEIGHT) -> View:
    def panel(column: Column) -> Panel:
        notes = _joined(column.unit.name, note)
        return Panel(title, notes, lambda axes: draw(axes, values=column.values), width, column.words, height=height)

    return panel


def _leading_labels(mode: str, labels: np.ndarray, width: float, column: Column) -> Panel:
    is_whole = len(labels) <= MOST_NAMED or not len(column.leading)
    rows = np.arange(len(labels[:MOST_NAMED])) if is_whole else column.leading
    values = column.entries[rows].astype(float) * column.unit.scale
    form = rounded if column.unit.name else ("{:z.2f}" if abs(values).max() >= 0.1 else "{:z.3f}").format
    draw = partial(named_bars, labels=labels[rows].tolist(), values=values, form=form)
    note = _joined(column.unit.name, "" if is_whole else f"top of {len(labels):,}")
    return Panel(mode, note, draw, max(width, _heading_width(mode, column.unit.name)), column.words, has_ticks=False)


def _groups(name: str, grouping: Grouping, width: float, column: Column) -> Panel:
    shares = grouping.shares(column.values)
    rows = _noticeable(leading_rows(shares, MOST_NAMED), shares) if shares.any() else np.arange(1)
    draw = partial(named_bars, labels=grouping.names[rows].tolist(), values=shares[rows], form="{:z.0%}".format)
    note = _joined("share", f"top of {len(shares):,}" * (len(shares) > len(rows)))
    words = "\n".join(f"{printable(grouping.names[row])}: {shares[row]:.1%}" for row in rows)
    return Panel(name, note, draw, max(width, _heading_width(name, "share")), words, has_ticks=False)


@dataclass(frozen=True)
class Weeks:
    """Parts a long run of days or hours into its course from week to week, and its profile within the week."""

    days: Scale
    day_of_row: np.ndarray
    slots: Scale
    slot_of_row: np.ndarray

    @staticmethod
    def of(times: np.ndarray) -> "Weeks | None":
        days, day_of_row = np.unique(times.astype("M8[D]"), return_inverse=True)
        if len(days) < _FEWEST_DAYS_OF_A_TREND or usual_step(days.astype(int)) >= _MOST_DAYS_A_ROW:
            return None
        # Times count from a Thursday.
        hours = (times.astype("M8[h]").astype(np.int64) + 3 * 24) % (7 * 24)
        slots, slot_of_row = np.unique(hours // 24 if len(days) == len(times) else hours / 24, return_inverse=True)
        scale = Scale(slots, range(7), WEEKDAYS)
        return Weeks(scale_of(days.astype(str).astype(object)), day_of_row, scale, slot_of_row)

    def draw_trend(self, axes: Axes, values: np.ndarray) -> None:
        daily, days = _means(self.day_of_row, values), self.days.positions
        # At either end the week moves inwards, since a part of a week would bring its weekdays back.
        middles = np.clip(days, days[0] + 3, days[-1] - 3)
        first, last = np.searchsorted(days, middles - 3.5), np.searchsorted(days, middles + 3.5)
        sums = np.append(0, np.cumsum(daily))
        trend(axes, self.days, daily, (sums[last] - sums[first]) / (last - first))

    def draw_profile(self, axes: Axes, values: np.ndarray) -> None:
        is_daily = len(self.days.positions) == len(values)
        (upright_bars if is_daily else area)(axes, self.slots, _means(self.slot_of_row, values))


def _means(groups: np.ndarray, values: np.ndarray) -> np.ndarray:
    return np.bincount(groups, values) / np.bincount(groups)


def _part_of(labels: np.ndarray) -> str | None:
    """A tensor file keeps the labels of a part of the calendar, but not the keys that made them."""
    match len(labels), str(labels[0]), str(labels[-1]):
        case 7, "Mon", "Sun":
            return "weekday"
        case 168, "Mon 00:00", "Sun 23:00":
            return "hour_of_week"
        case 24, "0", "23":
            return "hour"
        case _, "00:00" | "00:00:00", _:
            return "time_of_day"
    return None


def _is_ordered(labels: np.ndarray, keys: Mode | ListedMode | None, factor: np.ndarray | None) -> bool:
    if labels.dtype == object or not is_rising(labels):
        return False
    if keys and keys.is_binned:
        return True
    # Other numbers may be wavelengths or customers. Along the first, neighbouring rows are alike.
    if factor is None or len(labels) <= MOST_NAMED:
        return False
    middle = factor[max(0, len(factor) // 2 - 5000) :][:10_000]
    centred = middle - middle.mean(axis=0)
    return bool((centred[1:] * centred[:-1]).sum() > 0.5 * (centred**2).sum())


def _grid_of(labels: np.ndarray, keys: Mode | ListedMode | None) -> tuple[Map, str] | None:
    """The map and its note. A tensor file keeps labels such as "36.048, 24.88", but not the keys that made them."""
    columns = getattr(keys, "columns", None) or ["first", "second"]
    is_grid = (
        len(keys.own_columns) == 2 and keys.is_binned if isinstance(keys, Mode) else _PLACE.fullmatch(str(labels[0]))
    )
    if not is_grid:
        return None
    try:
        points = np.loadtxt(labels.tolist(), delimiter=",", comments=None, ndmin=2)
    except ValueError:
        return None
    if points.shape != (len(labels), 2) or not np.isfinite(points).all():
        return None
    order = [1, 0] if _UPWARDS.search(columns[0]) else [0, 1]
    across, up = (columns[n] for n in order)
    return Map(points[:, order], "lat" in up.lower()), printable(f"{up} against {across}")


def _noticeable(rows: np.ndarray, values: np.ndarray) -> np.ndarray:
    """As many leading rows as a plot names, without those that are all but zero."""
    sizes = abs(values[rows[:MOST_NAMED]])
    return rows[:MOST_NAMED][sizes >= 0.005 * sizes[:1]]


def _in_words(labels: np.ndarray, values: np.ndarray) -> str:
    return "\n".join(f"{printable(label)}: {rounded(value)}" for label, value in zip(labels, values, strict=True))


def _width_for(labels: np.ndarray) -> float:
    sample = labels[:: max(1, len(labels) // 50)]
    return float(np.clip(np.percentile([width_of(printable(label)) for label in sample], 80) + 44, 96, 220))


def _heading_width(title: str, unit: str) -> float:
    return min(width_of(printable(title), weight="bold") + width_of(printable(unit), SIZE - 1) + 10, 220)


def _joined(*notes: str) -> str:
    return "; ".join(filter(None, notes))
