"""Bins of one width, numbered from an origin."""

from datetime import datetime
from decimal import Decimal
from typing import Any
from zoneinfo import ZoneInfo

import numpy as np

from hpctensor.errors import InputError
from hpctensor.io.bin_keys import Bins
from hpctensor.io.durations import DAY

A_MONDAY = np.datetime64("1970-01-05", "us")
_A_JANUARY = np.datetime64("2000-01", "M")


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
