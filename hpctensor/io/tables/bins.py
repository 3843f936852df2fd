"""Modes whose rows are bins of numbers or times, or parts of the calendar."""

from typing import Any

import numpy as np

from hpctensor.errors import InputError
from hpctensor.io.bin_keys import Bins
from hpctensor.io.durations import DAY
from hpctensor.io.labels import WEEKDAYS, label_text
from hpctensor.io.modes import Mode
from hpctensor.io.reading import NUMBER_BYTES, TEXT_BYTES, Axis, check_length
from hpctensor.io.tables.grids import A_MONDAY, bin_grid
from hpctensor.parallel.communicator import Communicator

MAX_BINS = 50_000_000
_SECOND = np.timedelta64(1, "s")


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
    return Axis(labels, bins=bins), rows % len(labels)


def edge_rows(values: np.ndarray, edges: list[float]) -> tuple[Axis, np.ndarray]:
    labels = np.array(edges[:-1])
    labels = labels.astype(np.int64) if (labels % 1 == 0).all() and abs(labels).max() < 2**53 else labels
    axis = Axis(labels, bins=f"bins with the edges {', '.join(map(label_text, edges))}")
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
    with comm.agreement():
        low, high = (limit.astype("datetime64[s]") if mode.is_time else limit for limit in (low, high))
        cause = f"{subject} every {mode.every} from {low} to {high}"
        advice = "Leave stray values out with `from` and `until`, set empty_bins: drop, or widen `every`."
        _check_count(last - first + 1 if used is None else len(used), mode, cause, advice, comm)
        if max(abs(first), abs(last)) > 2**50:
            raise InputError(f"{cause} is finer than the numbers can tell apart. Widen `every`.")
    axis = Axis(grid.labels(np.arange(first, last + 1) if used is None else used), bins=f"bins of {mode.every}")
    return axis, (bins - first if used is None else np.searchsorted(used, bins)).astype(np.uint32)


def counted_bins(mode: Bins, start: Any, count: int, key: str, comm: Communicator) -> Axis:
    """So many bins from `start` on. Local."""
    _check_count(count, mode, f"{key}.every", "Check the tensor's largest index.", comm)
    grid = bin_grid(mode, start)
    if mode.is_time and count - 1 > grid.bin_of(np.array([np.datetime64("9999-12-31", "us")]))[0]:
        raise InputError(f"{key}: {count:,} bins of {mode.every} run past the year 9999. Correct `every`.")
    labels = grid.labels(np.arange(count))
    if not mode.is_time and not (np.diff(labels) > 0).all():
        raise InputError(f"{key}.every is finer than the numbers can tell apart. Widen it.")
    return Axis(labels, bins=f"bins of {mode.every}")


def _check_count(count: float, mode: Bins, cause: str, advice: str, comm: Communicator) -> None:
    if count > MAX_BINS:
        raise InputError(f"{cause} makes {count:,.15g} bins, and a mode can have at most {MAX_BINS:,}. {advice}")
    check_length(count, TEXT_BYTES if mode.is_time else NUMBER_BYTES, cause, advice, comm)
