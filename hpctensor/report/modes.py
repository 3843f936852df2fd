"""Chooses the plot that suits each mode: bars, a line, or a map of a grid's cells."""

import re
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
from matplotlib.axes import Axes

from hpctensor.config import read_yaml
from hpctensor.report.charts import (
    MOST_BARS,
    MOST_NAMED,
    area,
    is_rising,
    mark_across,
    named_bars,
    round_numbers,
    scale_of,
    times_of,
    upright_bars,
)
from hpctensor.report.panels import BLUE, ORANGE, Panel, indent_for, printable, size_of, width_of

_UPWARDS = re.compile(r"(?<![a-z])lat|latitude|north|(?<![a-z])y$|^first$", re.IGNORECASE)
_PLACE = re.compile(r"-?\d+(\.\d+)?, -?\d+\.\d+|-?\d+\.\d+, -?\d+")
_MOST_CELLS_ACROSS = 80


def mode_settings(config: str) -> dict[str, dict[str, Any]]:
    """What the configuration says about each mode. A model read from text has none."""
    settings: dict[str, dict[str, Any]] = {}
    for tensor in (read_yaml(config, "The model's configuration") or {}).get("tensors", {}).values():
        modes = tensor.get("modes") or []
        named = modes.items() if isinstance(modes, dict) else [(m["name"], m) for m in modes if isinstance(m, dict)]
        for name, keys in named:
            settings[name] = (keys if isinstance(keys, dict) else {}) | settings.get(name, {})
    return settings


def view_of(mode: str, labels: np.ndarray, factor: np.ndarray, keys: dict[str, Any]) -> Callable[[np.ndarray], Panel]:
    """From a column of the factor to its panel. All columns get one kind of plot, so that they can be compared."""
    draw: Callable[..., None]
    part = keys.get("part") or _part_of(labels)
    if grid := map_of(labels, keys):
        draw, note, width = grid.draw, printable(grid.note), 190
    elif part or _is_ordered(labels, factor, keys):
        scale = scale_of(labels, part)
        is_short = len(labels) <= MOST_BARS and times_of(labels) is None
        draw, note = partial(upright_bars if is_short else area, scale=scale), scale.note
        width = 172 if is_short else 180 if len(labels) < 100 and not note else 230
    else:
        sample = labels[:: max(1, len(labels) // 50)]
        longest = np.percentile([width_of(printable(label)) for label in sample], 80)
        return partial(_leading_labels, mode, labels, float(np.clip(longest + 40, 92, 200)))
    return lambda values: Panel(mode, note, partial(draw, values=values), width, _in_words(labels, values))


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


def _is_ordered(labels: np.ndarray, factor: np.ndarray, keys: dict[str, Any]) -> bool:
    if times_of(labels) is not None:
        return True
    if labels.dtype == object or not is_rising(labels):
        return False
    if keys.get("every") or keys.get("edges"):
        return True
    # Other numbers may be wavelengths or customers. Along the first, neighbouring rows are alike.
    if len(labels) <= MOST_NAMED:
        return False
    middle = factor[max(0, len(factor) // 2 - 5000) :][:10_000]
    centred = middle - middle.mean(axis=0)
    return bool((centred[1:] * centred[:-1]).sum() > 0.5 * (centred**2).sum())


def _leading_labels(mode: str, labels: np.ndarray, width: float, values: np.ndarray) -> Panel:
    is_whole = len(labels) <= MOST_NAMED
    rows = np.arange(len(labels)) if is_whole else _leading(values)
    note = "" if is_whole else f"top of {len(labels):,}"
    form = ".2f" if abs(values[rows]).max() >= 0.1 else ".3f"
    draw = partial(named_bars, labels=labels[rows].tolist(), values=values[rows], form=form)
    return Panel(mode, note, draw, width, _in_words(labels, values), has_ticks=False)


def _leading(values: np.ndarray) -> np.ndarray:
    """The rows of the largest entries, without those that are all but zero."""
    sizes = abs(values)
    rows = np.sort(np.argpartition(-sizes, min(MOST_NAMED, len(sizes) - 1))[:MOST_NAMED])
    rows = rows[np.argsort(-sizes[rows], kind="stable")]
    return rows[sizes[rows] >= 0.005 * sizes[rows[0]]]


def _in_words(labels: np.ndarray, values: np.ndarray) -> str:
    return "\n".join(f"{printable(labels[row])}: {values[row]:.3g}" for row in _leading(values))


def map_of(labels: np.ndarray, keys: dict[str, Any]) -> "Map | None":
    """A tensor file keeps a grid's labels, such as "36.048, 24.88", but not the keys that made them."""
    if "columns" in keys:
        is_grid = len(keys["columns"]) == 2 and (keys.get("every") or keys.get("edges"))
    else:
        is_grid = "column" not in keys and _PLACE.fullmatch(str(labels[0]))
    if not is_grid:
        return None
    try:
        points = np.loadtxt(labels.tolist(), delimiter=",", comments=None, ndmin=2)
    except ValueError:
        return None
    if points.shape != (len(labels), 2) or not np.isfinite(points).all():
        return None
    return Map(points, keys.get("columns", ("first", "second")))


class Map:
    def __init__(self, points: np.ndarray, columns: Sequence[str]) -> None:
        order = [1, 0] if _UPWARDS.search(columns[0]) else [0, 1]
        points, (across, up) = points[:, order], (columns[n] for n in order)
        self.note = f"{up} against {across}"
        self._low, self._high = points.min(axis=0), points.max(axis=0)
        # A degree of longitude is shorter than one of latitude.
        on_earth = "lat" in up.lower() and abs(points[:, 1]).max() < 90
        self._shrink = np.cos(np.radians(points[:, 1].mean())) if on_earth else None
        steps = np.array([np.diff(np.unique(column)).min(initial=np.inf) for column in points.T])
        steps = np.where(np.isfinite(steps), steps, 1)
        merged = np.maximum(np.ceil((self._high - self._low) / steps / _MOST_CELLS_ACROSS), 1)
        self._cell = steps * merged
        cells = (np.rint((points - self._low) / steps) // merged).astype(int)
        used, self._cell_of = np.unique(cells @ [_MOST_CELLS_ACROSS + 2, 1], return_inverse=True)
        self._places = self._low + np.column_stack(np.divmod(used, _MOST_CELLS_ACROSS + 2)) * self._cell

    def draw(self, axes: Axes, values: np.ndarray) -> None:
        """Every cell in grey, and over it a dot whose area is its value: the largest, where cells were merged."""
        highs, lows = np.zeros((2, len(self._places)))
        np.maximum.at(highs, self._cell_of, values)
        np.minimum.at(lows, self._cell_of, values)
        peaks = np.where(highs >= -lows, highs, lows)
        sizes = abs(peaks) / (abs(peaks).max() or 1)
        shown = np.flatnonzero(sizes > 0.01)
        side = self._frame(axes)
        # The more dots, the smaller, so that they do not hide each other.
        largest = np.clip(900 / max(sizes.sum(), 1), 1.5 * side**2, max(45, 1.5 * side**2))
        across, up = self._places.T
        axes.scatter(across, up, side**2, "#dfe3e8", marker="s", linewidths=0, rasterized=True)
        colours = np.where(peaks[shown] < 0, ORANGE, BLUE).tolist()
        axes.scatter(across[shown], up[shown], largest * sizes[shown], colours, linewidths=0, rasterized=True)

    def _frame(self, axes: Axes) -> float:
        """Sets the limits and ticks, and returns the side of a cell in points."""
        indent_for(axes, round_numbers(self._low[1] - self._cell[1], self._high[1] + self._cell[1], 8)[1])
        room = np.array(size_of(axes))
        per_point = (self._high - self._low + self._cell) / (room - 6)
        if self._shrink:
            per_point = max(per_point[0] * self._shrink, per_point[1]) / np.array([self._shrink, 1])
        low, high = (self._low + self._high + np.outer([-1, 1], per_point * room)) / 2
        axes.set(xlim=(low[0], high[0]), ylim=(low[1], high[1]))
        mark_across(axes, *round_numbers(low[0], high[0], 4))
        axes.set_yticks(*round_numbers(low[1], high[1], 4))
        return min(float((self._cell / per_point).min()), 12)
