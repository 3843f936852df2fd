"""The kinds of plot. However many rows there are, each draws no more than the eye can tell apart."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.collections import PolyCollection

from hpctensor.report.panels import BLUE, MUTED, ORANGE, size_of
from hpctensor.report.scales import Scale, mark_across, mark_up
from hpctensor.report.text import SIZE, fitted, width_of

MOST_NAMED = 8
_MOST_POINTS = 800


def named_bars(axes: Axes, labels: Sequence[Any], values: np.ndarray, form: str = ".2f", full: float = 0) -> None:
    """Each label is written over its bar, where it has the panel's whole width. `full` fills a row."""
    room, _ = size_of(axes)
    axes.set(xlim=(0, room), ylim=(MOST_NAMED, 0))
    rows = np.arange(len(values))
    numbers = [format(value, f"z{form}") for value in values]
    longest = room - 4 - width_of(max(numbers, key=len), SIZE - 1)
    _boxes(
        axes, 0 * rows, abs(values) / (full or abs(values).max() or 1) * longest, rows + 0.06, rows + 0.94, values, 0.24
    )
    for row, (label, number) in enumerate(zip(labels, numbers, strict=True)):
        axes.text(3, row + 0.74, fitted(label, longest - 4))
        axes.text(room, row + 0.74, number, ha="right", size=SIZE - 1, color=MUTED)


def upright_bars(axes: Axes, scale: Scale, values: np.ndarray) -> None:
    step = np.diff(scale.positions).min() if len(values) > 1 else 1
    axes.set_xlim(scale.positions[0] - 0.6 * step, scale.positions[-1] + 0.6 * step)
    _boxes(axes, scale.positions - 0.4 * step, scale.positions + 0.4 * step, 0 * values, values, values, 0.9)
    mark_up(axes, min(values.min(), 0), max(values.max(), 0))
    mark_across(axes, scale.ticks, scale.names)


def area(axes: Axes, scale: Scale, values: np.ndarray) -> None:
    lines(axes, scale, {"": values}, from_zero=True)
    across, up = (np.asarray(points) for points in axes.lines[0].get_data())
    axes.fill([across[0], *across, across[-1]], [0, *up, 0], color=BLUE, alpha=0.14, linewidth=0)


def lines(axes: Axes, scale: Scale, series: Mapping[str, np.ndarray], from_zero: bool = False) -> None:
    """One or two series, with gaps where they are not finite."""
    seen = [np.zeros(int(from_zero))]
    for (name, values), colour in zip(series.items(), (BLUE, ORANGE), strict=False):
        rows = extremes(values)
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


def extremes(values: np.ndarray) -> np.ndarray:
    """The rows of the least and the greatest value in each stretch, so that a long line loses no spike.

    >>> 123_456 in extremes(1.0 * (np.arange(10**6) == 123_456))
    True
    """
    if len(values) <= _MOST_POINTS:
        return np.arange(len(values))
    length = -(-2 * len(values) // _MOST_POINTS)
    stretches = np.pad(values, (0, -len(values) % length), constant_values=np.nan).reshape(-1, length)
    known, starts = np.isfinite(stretches), np.arange(0, len(values), length)
    least, greatest = np.where(known, stretches, np.inf).argmin(1), np.where(known, stretches, -np.inf).argmax(1)
    return np.union1d(starts + least, starts + greatest)


def _boxes(axes: Axes, left: Any, right: Any, bottom: Any, top: Any, signs: np.ndarray, alpha: float) -> None:
    # One collection is many times as quick as a patch for each bar.
    corners = np.array([[left, bottom], [left, top], [right, top], [right, bottom]]).transpose(2, 0, 1)
    colours = np.where(signs < 0, ORANGE, BLUE).tolist()
    axes.add_collection(PolyCollection(list(corners), facecolors=colours, alpha=alpha, linewidths=0, clip_on=False))
