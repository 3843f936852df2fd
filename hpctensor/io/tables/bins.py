"""Modes whose rows are bins of numbers or times, or parts of the calendar."""

from datetime import datetime
from decimal import Decimal
from typing import Any
from zoneinfo import ZoneInfo

import numpy as np

from hpctensor.config.modes import Bins, Mode
from hpctensor.errors import InputError
from hpctensor.io.labels.order import WEEKDAYS
from hpctensor.io.reading import NUMBER_BYTES, TEXT_BYTES, Axis, check_length
from hpctensor.labels import Labels, label_text
from hpctensor.parallel.communicator import Communicator
from hpctensor.times import DAY

MAX_BINS = 50_000_000
A_MONDAY = np.datetime64("1970-01-05", "us")
_A_JANUARY = np.datetime64("2000-01", "M")
_SECOND = np.timedelta64(1, "s")


def bin_grid(mode: Bins, start: Any) -> "TimeGrid | NumberGrid":
    """`start` is `from` as a NumPy time or a number, or None."""
    return TimeGrid(mode, start) if mode.is_time else NumberGrid(mode, start)


def on_clock(limit: float | datetime | None, zone: str | None, key: str) -> Any:
    """`from` or `until` in the type of a column, and in the tensor's time zone."""
    if not isinstance(limit, datetime):
        return limit
    if limit.tzinfo and not zone:
        raise InputError(f"{key}: {limit} has an offset from UTC. Remove it, or set the tensor's timezone.")
    local = limit.astimezone(ZoneInfo(zone)) if zone and limit.tzinfo else limit
    return np.datetime64(local.replace(tzinfo=None), "us")


class TimeGrid:
    def __init__(self, mode: Bins, start: np.datetime64 | None) -> None:
        origin = start if start is not None else _A_JANUARY if mode.months else A_MONDAY
        self._origin = origin.astype("datetime64[M]" if mode.months else "datetime64[us]")
        self._width = np.timedelta64(mode.months, "M") if mode.months else np.timedelta64(mode.seconds, "s")
        self._whole_days = mode.seconds % DAY == 0 and origin == origin.astype("datetime64[D]")

    def bin_of(self, times: np.ndarray) -> np.ndarray:
        return (times.astype(self._origin.dtype) - self._origin) // self._width

    def starts(self, bins: np.ndarray) -> np.ndarray:
        return self._origin + bins * self._width

    def labels(self, bins: np.ndarray) -> np.ndarray:
        return np.datetime_as_string(self.starts(bins), "D" if self._whole_days else "s").astype(object)


class NumberGrid:
    def __init__(self, mode: Bins, start: float | None) -> None:
        self._origin, self._width = start or 0.0, float(mode.every or 1)
        exponents = (Decimal(str(number)).normalize().as_tuple().exponent for number in (self._origin, self._width))
        self._decimals = max(0, *(-int(exponent) for exponent in exponents))

    def bin_of(self, numbers: np.ndarray) -> np.ndarray:
        # The quotient alone would put 0.3 below the bin that starts at 3 x 0.1.
        with np.errstate(over="ignore", invalid="ignore"):
            nearest = np.rint((numbers - self._origin) / self._width)
            return nearest - (numbers < self.starts(nearest))

    def starts(self, bins: np.ndarray) -> np.ndarray:
        return np.round(self._origin + bins * self._width, self._decimals) + 0.0

    def labels(self, bins: np.ndarray) -> np.ndarray:
        starts = self.starts(bins)
        return starts if self._decimals or abs(starts).max() >= 2**53 else starts.astype(np.int64)


def part_rows(times: np.ndarray, mode: Mode) -> tuple[Axis, np.ndarray]:
    """All the rows of a part of the calendar, and the row of each time."""
    seconds = (times - A_MONDAY) // _SECOND
    labels: Any
    match mode.part:
        case "hour":
            labels, rows = np.arange(24), seconds // 3600
        case "weekday":
            labels, rows = WEEKDAYS, seconds // DAY
        case "hour_of_week":
            labels, rows = [f"{day} {hour:02}:00" for day in WEEKDAYS for hour in range(24)], seconds // 3600
        case "month":
            labels, rows = np.arange(1, 13), times.astype("datetime64[M]").astype(np.int64)
        case _:
            clocks = np.datetime_as_string(A_MONDAY + np.arange(0, DAY, mode.seconds) * _SECOND, "s")
            labels = [str(clock[11 : 19 if mode.seconds % 60 else 16]) for clock in clocks]
            rows = seconds // mode.seconds
    labels = labels if isinstance(labels, np.ndarray) else np.array(labels, dtype=object)
    bins = f"a row for each {mode.part}" + (f" bin of {mode.every}" if mode.every else "")
    return Axis(Labels(labels), bins=bins), rows % len(labels)


def edge_rows(values: np.ndarray, edges: list[float]) -> tuple[Axis, np.ndarray]:
    labels = np.array(edges[:-1])
    labels = labels.astype(np.int64) if (labels % 1 == 0).all() and abs(labels).max() < 2**53 else labels
    axis = Axis(Labels(labels), bins=f"bins with the edges {', '.join(map(label_text, edges))}")
    return axis, np.searchsorted(edges, values, side="right") - 1


def bin_rows(
    values: np.ndarray, mode: Mode, start: Any, until: Any, keep_empty: bool, subject: str, comm: Communicator
) -> tuple[Axis, np.ndarray]:
    """The bins that become rows, and the row of each value. Collective."""
    grid = bin_grid(mode, start)
    bins = grid.bin_of(values)
    used = None if keep_empty else np.unique(np.concatenate(comm.allgather(np.unique(bins))))
    extremes = np.concatenate(comm.allgather(values[[values.argmin(), values.argmax()] if len(values) else []]))
    low, high = extremes.min() if start is None else start, extremes.max() if until is None else until
    first, last = grid.bin_of(np.array([low, high]))
    if until is not None and grid.starts(np.array([last]))[0] >= until:
        last = max(last - 1, grid.bin_of(extremes).max())
    # A table whose times are all the starts of bins, as one of daily totals has, covers its bins whole.
    uncovered = 0.0, 0.0
    if isinstance(grid, TimeGrid) and len(extremes):
        are_starts = all((grid.starts(grid.bin_of(some)) == some).all() for some in (extremes, values))
        if not all(comm.allgather(are_starts)):
            uncovered = _uncovered(grid, [first, last] if used is None else used, low, high)
    with comm.agreement():
        low, high = (limit.astype("datetime64[s]") if mode.is_time else limit for limit in (low, high))
        cause = f"{subject} every {mode.every} from {low} to {high}"
        advice = "Leave stray values out with `from` and `until`, set empty_bins: drop, or widen `every`."
        _check_count(last - first + 1 if used is None else len(used), mode, cause, advice, comm)
        if max(abs(first), abs(last)) > 2**50:
            raise InputError(f"{cause} is finer than the numbers can tell apart. Widen `every`.")
    labels = Labels(grid.labels(np.arange(first, last + 1) if used is None else used))
    axis = Axis(labels, bins=f"bins of {mode.every}", uncovered=uncovered)
    return axis, (bins - first if used is None else np.searchsorted(used, bins)).astype(np.uint32)


def _uncovered(grid: TimeGrid, bins: Any, low: np.datetime64, high: np.datetime64) -> tuple[float, float]:
    """The share of the first of these bins that lies before `low`, and of the last that lies after `high`."""
    begin, second, latest, end = grid.starts(np.array([bins[0], bins[0] + 1, bins[-1], bins[-1] + 1])).astype("M8[us]")
    return max(float((low - begin) / (second - begin)), 0.0), max(float((end - high) / (end - latest)), 0.0)


def counted_bins(mode: Bins, start: Any, count: int, key: str, comm: Communicator) -> Axis:
    """So many bins from `start` on. Local."""
    _check_count(count, mode, f"{key}.every", "Check the tensor's largest index.", comm)
    grid = bin_grid(mode, start)
    if mode.is_time and count - 1 > grid.bin_of(np.array([np.datetime64("9999-12-31", "us")]))[0]:
        raise InputError(f"{key}: {count:,} bins of {mode.every} run past the year 9999. Correct `every`.")
    labels = grid.labels(np.arange(count))
    if not mode.is_time and not (np.diff(labels) > 0).all():
        raise InputError(f"{key}.every is finer than the numbers can tell apart. Widen it.")
    return Axis(Labels(labels), bins=f"bins of {mode.every}")


def _check_count(count: float, mode: Bins, cause: str, advice: str, comm: Communicator) -> None:
    if count > MAX_BINS:
        raise InputError(f"{cause} makes {count:,.15g} bins, and a mode can have at most {MAX_BINS:,}. {advice}")
    check_length(count, TEXT_BYTES if mode.is_time else NUMBER_BYTES, cause, advice, comm)
