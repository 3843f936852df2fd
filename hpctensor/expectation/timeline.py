"""Where the rows of a mode lie in time, how long each lasts, and which rows would follow them.

A bin is placed by its label, so gaps shift no season. Bins that `empty_bins: drop` removed in every cycle, such as
weekends, are forecast empty. Months may be labelled by their starts, their ends, or any one day of each. Labels with an
offset from UTC that are a day or more apart are taken for local midnights, and hours keep their phase in UTC.
"""

from bisect import bisect_left
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta, timezone
from zoneinfo import ZoneInfo

import numpy as np

from hpctensor.config.modes import Bins
from hpctensor.io.tables.bins import NumberGrid, TimeGrid, bin_grid
from hpctensor.times import DAY, clock_times, usual_step

PEAK_RATE = 3
"""The part of a bin that a log does not cover is taken to hold events at up to so many times the bin's mean rate."""

MEAN_MONTH = 365.2425 / 12 * DAY
"""Seconds, in the Gregorian calendar."""
_SECOND = np.timedelta64(1, "s")


@dataclass(frozen=True)
class Timeline:
    """A regular grid of bins, of which a mode's rows are some."""

    positions: np.ndarray
    """The bin of each row, counted from the first. A row's phase in a season is its position modulo the length."""
    every: str | float
    """The width of a bin, as a configuration writes it."""
    grid: TimeGrid | NumberGrid
    into_month: np.timedelta64 | None = None
    """For bins of months, how far the labels lie after their month's start, or if negative before its end."""
    offset: timedelta | None = None
    """The offset from UTC that new labels are written with, if the rows have one."""

    @classmethod
    def of(cls, labels: np.ndarray, every: str | float | None = None) -> "Timeline | None":
        """From two or more numbers or ISO times, and their bins' width if it is known. None if they fit no grid."""
        is_time = labels.dtype == object
        starts, offset = _local_times(labels) if is_time else (labels.astype(float), None)
        if (np.diff(starts) <= 0).any():
            return None
        if every is None or isinstance(every, str) != is_time:
            every = _width(usual_step(starts))
        bins = Bins.model_validate({"every": every})
        grid = bin_grid(bins, starts[0] if is_time else float(starts[0]))
        into_month = None
        if bins.months:
            positions = grid.bin_of(starts)
            months = starts.astype("M8[M]")
            is_from_start = len(np.unique(starts - months)) == 1
            into_month = starts[-1] - (months[-1] if is_from_start else months[-1] + 1)
        else:
            positions = np.rint((starts - starts[0]) / (bins.seconds * _SECOND if is_time else every))
        if (np.diff(positions) <= 0).any():
            return None
        return cls(positions.astype(np.int64), every, grid, into_month, offset)

    def following(self, count: int) -> np.ndarray:
        """The positions of the bins after the last row."""
        return self.positions[-1] + 1 + np.arange(count)

    def labels(self, positions: np.ndarray) -> np.ndarray:
        """Labels for these bins, in the manner of the rows' own."""
        if not self.into_month and self.offset is None:
            return self.grid.labels(positions)
        times = self.grid.starts(positions)
        if self.into_month:
            times = times + int(self.into_month < 0) + self.into_month
        if self.offset is not None:
            zone = timezone(self.offset)
            return np.array([time.replace(tzinfo=zone).isoformat() for time in times.astype("M8[us]").tolist()], object)
        return np.datetime_as_string(times, "D" if (times == times.astype("M8[D]")).all() else "s").astype(object)

    def exposure(self, positions: np.ndarray, zone: str | None) -> np.ndarray:
        """The length of each of these bins over the nominal one, on the clock of a time zone.

        It is 0 for the hour that the clocks skip, 2 for the one that they repeat, and 0.92 for most Februaries.
        """
        if not isinstance(self.every, str):
            return np.ones(len(positions))
        edges = np.array([self.grid.starts(positions), self.grid.starts(positions + 1)], "M8[us]")
        return _exposure(edges, Bins.model_validate({"every": self.every}), zone)


def bin_exposure(label: str, every: str, zone: str | None) -> float:
    """`Timeline.exposure` for the one bin that starts at this ISO time."""
    bins = Bins.model_validate({"every": every})
    edges = TimeGrid(bins, clock_times([label])[0]).starts(np.array([[0], [1]]))
    return float(_exposure(edges.astype("M8[us]"), bins, zone)[0])


def _exposure(edges: np.ndarray, bins: Bins, zone: str | None) -> np.ndarray:
    """From the bins' starts and ends on the local clock, as 2 x bins."""
    seconds = (edges[1] - edges[0]) / _SECOND
    for start, end, times in _clock_changes(edges.min().item(), edges.max().item(), ZoneInfo(zone)) if zone else []:
        overlap = np.minimum(edges[1], np.datetime64(end)) - np.maximum(edges[0], np.datetime64(start))
        seconds += (times - 1) * np.maximum(overlap / _SECOND, 0)
    return seconds / (bins.seconds or bins.months * MEAN_MONTH)


def _clock_changes(first: datetime, last: datetime, zone: ZoneInfo) -> list[tuple[datetime, datetime, int]]:
    """The spans of local time about these two that do not occur once: their limits, and whether 0 or 2 times."""

    def offset(second: int) -> timedelta:
        return datetime.fromtimestamp(second, zone).utcoffset() or timedelta()

    changes = []
    begin, end = (int(time.replace(tzinfo=UTC).timestamp()) for time in (first, last))
    for day in range(begin - DAY, end + DAY, DAY):
        before, after = offset(day), offset(day + DAY)
        if before != after:
            second = bisect_left(range(day, day + DAY), True, key=lambda at: offset(at) != before)
            instant = datetime.fromtimestamp(day + second, UTC).replace(tzinfo=None)
            changes.append((instant + min(before, after), instant + max(before, after), 2 * (after < before)))
    return changes


def _local_times(labels: np.ndarray) -> tuple[np.ndarray, timedelta | None]:
    """The labels as times without a zone, and the offset from UTC of the last, if they have offsets.

    Such labels are instants. Those that are days apart are taken for local midnights, which move as the clocks change.
    """
    offsets = [datetime.fromisoformat(label).utcoffset() for label in labels]
    if None in offsets:
        return clock_times(labels), None
    instants = clock_times(labels) - np.array(offsets, "m8[us]")
    if np.diff(instants).min() < np.timedelta64(23, "h"):
        return instants, timedelta()
    # The last label's offset is applied first, so that all round to the same side of noon.
    noon = np.timedelta64(12, "h")
    offset = (instants[-1] + noon).astype("M8[D]") - instants[-1]
    return (instants + offset + noon).astype("M8[D]").astype("M8[us]"), offset.item()


def _width(step: np.timedelta64 | float) -> str | float:
    if not isinstance(step, np.timedelta64):
        return float(f"{step:.10g}")
    return f"{step.astype(int)}mo" if step.dtype == "m8[M]" else f"{max(step // _SECOND, 1)}s"
