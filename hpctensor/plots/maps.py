"""Draws a mode whose rows are places: the cells of a grid, or scattered points."""

import numpy as np
from matplotlib.axes import Axes
from matplotlib.lines import Line2D

from hpctensor.plots.charts import mark_across, round_numbers
from hpctensor.plots.panels import BLUE, ORANGE, SIZE, indent_for, size_of
from hpctensor.words import rounded

MAP_WIDTH, MAP_HEIGHT = 400, 300
_MOST_CELLS_ACROSS = 80
_KEY_HEIGHT = 18
_GREY = "#d5dae0"


class Map:
    """`points` has each row's place across and upwards, or NaN where it has none."""

    def __init__(self, points: np.ndarray, on_earth: bool) -> None:
        self._is_placed = np.isfinite(points).all(axis=1)
        points = points[self._is_placed]
        self._low, self._high = points.min(axis=0), points.max(axis=0)
        # A degree of longitude is shorter than one of latitude.
        on_earth = on_earth and abs(points[:, 1]).max() < 90
        self._shrink = np.cos(np.radians(points[:, 1].mean())) if on_earth else None
        steps = np.array([np.diff(np.unique(column)).min(initial=np.inf) for column in points.T])
        steps = np.where(np.isfinite(steps), steps, steps.min() if np.isfinite(steps.min()) else 1)
        merged = np.maximum(np.ceil((self._high - self._low) / steps / _MOST_CELLS_ACROSS), 1)
        self._cell = steps * merged
        cells = (np.rint((points - self._low) / steps) // merged).astype(int)
        used, self._cell_of = np.unique(cells @ [_MOST_CELLS_ACROSS + 2, 1], return_inverse=True)
        self._places = self._low + np.column_stack(np.divmod(used, _MOST_CELLS_ACROSS + 2)) * self._cell

    def draw(self, axes: Axes, values: np.ndarray) -> None:
        """Every cell in grey, and over it a dot whose area is its value: the largest, where cells were merged."""
        values = values[self._is_placed]
        highs, lows = np.zeros((2, len(self._places)))
        np.maximum.at(highs, self._cell_of, values)
        np.minimum.at(lows, self._cell_of, values)
        peaks = np.where(highs >= -lows, highs, lows)
        sizes = abs(peaks) / (abs(peaks).max() or 1)
        shown = np.flatnonzero(sizes > 0.01)
        side = self._frame(axes)
        # The more dots, the smaller, so that they do not hide each other.
        largest = np.clip(5000 / max(sizes.sum(), 1), 1.5 * side**2, max(150, 1.5 * side**2))
        across, up = self._places.T
        axes.scatter(across, up, max(side, 1.8) ** 2, _GREY, marker="s", linewidths=0, rasterized=True)
        colours = np.where(peaks[shown] < 0, ORANGE, BLUE).tolist()
        axes.scatter(across[shown], up[shown], largest * sizes[shown], colours, linewidths=0, rasterized=True)
        _draw_key(axes, peaks, largest)

    def _frame(self, axes: Axes) -> float:
        """Sets the limits and ticks, and returns the side of a cell in points."""
        indent_for(axes, round_numbers(self._low[1] - self._cell[1], self._high[1] + self._cell[1], 8)[1])
        room = np.array(size_of(axes)) - [0, _KEY_HEIGHT]
        per_point = (self._high - self._low + self._cell) / (room - 6)
        if self._shrink:
            per_point = max(per_point[0] * self._shrink, per_point[1]) / np.array([self._shrink, 1])
        low, high = (self._low + self._high + np.outer([-1, 1], per_point * room)) / 2
        high[1] += _KEY_HEIGHT * per_point[1]
        axes.set(xlim=(low[0], high[0]), ylim=(low[1], high[1]))
        mark_across(axes, *round_numbers(low[0], high[0], 4))
        axes.set_yticks(*round_numbers(low[1], high[1], 4))
        return min(float((self._cell / per_point).min()), 12)


def _draw_key(axes: Axes, peaks: np.ndarray, largest: float) -> None:
    """Dots for the extreme values and for a quarter of the largest, whose area is `largest`; and the grey of none."""
    peak = peaks[abs(peaks).argmax()]
    opposite = peaks.min() if peak > 0 else peaks.max()
    values = [peak, peak / 4] * bool(peak) + [opposite] * bool(opposite * peak < -0.01 * peak**2)
    marks = [
        (rounded(value), "o", np.sqrt(largest * abs(value / peak)), ORANGE if value < 0 else BLUE) for value in values
    ]
    handles = [
        Line2D([], [], linestyle="", label=label, marker=marker, markersize=size, color=colour, markeredgewidth=0)
        for label, marker, size, colour in [*marks, ("about 0", "s", 4, _GREY)]
    ]
    axes.legend(
        handles=handles,
        loc="upper right",
        ncols=len(handles),
        frameon=False,
        fontsize=SIZE - 1,
        borderaxespad=0,
        handletextpad=0.3,
        columnspacing=1,
    )
