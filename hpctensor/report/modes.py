"""Chooses the plot that suits each mode."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from hpctensor.config import read_yaml
from hpctensor.report.charts import MOST_NAMED, area, named_bars, upright_bars
from hpctensor.report.maps import map_of
from hpctensor.report.panels import Panel
from hpctensor.report.scales import MOST_BARS, is_rising, scale_of, times_of
from hpctensor.report.text import printable, width_of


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
