"""Finds the row of a coarse mode that each row of a fine one lies in: hours in days, or zones in boroughs."""

from dataclasses import replace
from typing import Any

import numpy as np

from hpctensor.config.modes import ListedMode, Mode
from hpctensor.errors import InputError
from hpctensor.io.labels.assigned import read_names
from hpctensor.io.labels.coupling import JoinedMode
from hpctensor.io.tables.bins import bin_grid, part_rows
from hpctensor.labels import Labels
from hpctensor.parallel.communicator import Communicator

_INSTANT = np.timedelta64(1, "us")


def nest(
    key: str,
    keys: Mode | ListedMode,
    coarse: JoinedMode,
    fine: Labels,
    fine_keys: Mode | ListedMode | None,
    comm: Communicator,
) -> tuple[JoinedMode, np.ndarray]:
    """The coarse mode without its rows that hold no fine one; and each fine row's coarse one, or -1. Collective."""
    coarse, fine = coarse.gathered(), fine.gathered()
    if keys.through:
        names = read_names(keys.through, f"{key}.through", comm)
        listed = Labels(np.array(list(names), object)).find(fine.gather(), by="spelling")
        groups = np.append(coarse.labels.find(np.array(list(names.values()), object)), -1)[listed]
    else:
        groups = _by_bins(key, keys, coarse.labels, fine, fine_keys)
    if (groups < 0).all():
        raise InputError(
            f'{key}: no row of {keys.of}, such as "{fine.item(0)}", lies in one of its own, '
            f'such as "{coarse.labels.item(0)}". '
            f"Check the data{', and the columns under `through`' if keys.through else ''}."
        )
    is_kept = np.bincount(groups[groups >= 0], minlength=len(coarse.labels)) > 0
    if is_kept.all():
        return coarse, groups
    before = np.append(0, np.cumsum(is_kept))
    places = np.where(is_kept, before[:-1], -1)
    moves = coarse.whole_rows()
    rows = {name: places[moves.get(name, slice(None))] for name in coarse.spans}
    spans = {name: range(before[span.start], before[span.stop]) for name, span in coarse.spans.items()}
    return replace(coarse, labels=Labels(coarse.labels.gather()[is_kept]), rows=rows, spans=spans), np.append(
        places, -1
    )[groups]


def _by_bins(
    key: str, keys: Mode | ListedMode, labels: Labels, fine: Labels, fine_keys: Mode | ListedMode | None
) -> np.ndarray:
    if fine.kind() != (kind := "times" if keys.is_time else "numbers"):
        raise InputError(
            f'{key}: its rows are bins of {kind}, but {keys.of} has labels such as "{fine.item(0)}". '
            "Bin both alike, or add `through`, a table that says which lies in which."
        )
    starts = _as_points(fine.gather())
    first, last = (_bins_of(keys, labels.gather(), points) for points in (starts, _last_points(starts, fine_keys)))
    if (is_split := first != last).any():
        raise InputError(
            f'{key}: the bins do not nest, since that of {keys.of} at "{fine.item(is_split.argmax())}" lies in more '
            "than one of its own. Make `every` a multiple of the finer one, and let `from` fall on one of its edges."
        )
    return labels.find(first, by="text")


def _bins_of(keys: Mode | ListedMode, labels: np.ndarray, points: np.ndarray) -> np.ndarray:
    """The label of the bin that each point lies in, whether or not the mode has that row."""
    if isinstance(keys, Mode) and keys.part:
        axis, rows = part_rows(points, keys)
        return axis.labels.take(rows)
    if isinstance(keys, Mode) and keys.edges:
        return np.array([-np.inf, *keys.edges])[np.searchsorted(keys.edges, points, side="right")]
    grid = bin_grid(keys, _first(_as_points(labels)))
    return grid.labels(grid.bin_of(points))


def _last_points(starts: np.ndarray, keys: Mode | ListedMode | None) -> np.ndarray:
    """A point just short of each bin's end. A row that is no bin is a point itself."""
    if isinstance(keys, Mode) and keys.edges:
        ends = np.array(keys.edges)[np.searchsorted(keys.edges, starts, side="right")]
    elif keys is None or keys.every is None or getattr(keys, "part", None):
        return starts
    else:
        grid = bin_grid(keys, _first(starts))
        ends = grid.starts(grid.bin_of(starts) + 1).astype(starts.dtype)
    return ends - _INSTANT if keys.is_time else np.minimum(starts + (1 - 1e-6) * (ends - starts), np.finfo(float).max)


def _as_points(labels: np.ndarray) -> np.ndarray:
    return labels.astype("datetime64[us]" if labels.dtype == object else float)


def _first(points: np.ndarray) -> Any:
    return float(points[0]) if points.dtype == float else points[0]
