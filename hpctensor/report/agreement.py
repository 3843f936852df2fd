"""Plots what was observed against what a model gives: cell by cell, and in totals over time."""

import math
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np
from matplotlib.axes import Axes

from hpctensor.analysis.aligned import read_aligned
from hpctensor.analysis.recorded import config_for
from hpctensor.analysis.row_measures import sizes_of
from hpctensor.cp.ktensor import Ktensors, values_at
from hpctensor.errors import InputError
from hpctensor.io.cells import distinct_cells
from hpctensor.parallel.communicator import Communicator
from hpctensor.plots.charts import against, lines, scale_of
from hpctensor.plots.panels import Panel
from hpctensor.tensor import mode_of
from hpctensor.words import printable

_CELLS_SHOWN, _CELLS_DRAWN, _BANDS = 3000, 40_000, 16


def cells_panel(model: Ktensors, name: str, data: Any) -> Panel | None:
    """`data` is what was fitted, or None for its files. Data that have changed since are refused. Local."""
    fitted, rng = model.fitted_to(name), np.random.default_rng(0)
    factors = [model.factors[mode_of(axis)].whole() for axis in model.modes[name]]
    modelled, observed, has_zeros = _listed_cells(model, name, data, factors)
    is_listed = ~np.isnan(observed) & ((observed != 0) | (not has_zeros))
    recorded = model.summary.get("tensors", {}).get(name, {}).get("sum", np.nansum(observed))
    # A stream may have left out rows that came late.
    is_same = is_listed.sum() == fitted.nonzeros and abs(np.nansum(observed) - recorded) <= 1e-5 * np.nansum(
        abs(observed)
    )
    if not (is_same or model.stream):
        raise InputError(f"The data of {name} have changed since the fit.")
    if not is_listed.any() or not model.weights[name].any():
        return None
    if has_zeros and fitted.nonzeros < 0.9 * fitted.observed * math.prod(map(len, fitted.spans)):
        spanned = [factor[span.start : span.stop] for factor, span in zip(factors, fitted.spans, strict=True)]
        across, up = _bands(spanned, model.weights[name], modelled, observed, rng)
        note = "mean observed, by fitted value; with the zeros"
    else:
        rows = rng.permutation(np.flatnonzero(is_listed))[:_CELLS_SHOWN]
        across, up = modelled[rows], observed[rows]
        note = f"observed, by fitted value; {len(rows):,} of {is_listed.sum():,} cells"
    return Panel(name, note, partial(against, fitted_values=across, observed=up), 260, note) if len(up) else None


def totals_panel(model: Ktensors, name: str) -> Panel | None:
    observed = model.fitted_to(name).totals
    if observed is None or not model.time:
        return None
    mode = model.time.mode
    fitted = np.where(np.isnan(observed), np.nan, model.factors[mode].whole() @ sizes_of(model, name, mode))
    scale = scale_of(model.labels[mode])

    def draw(axes: Axes) -> None:
        lines(axes, scale, {"observed": observed, "fitted": fitted}, beside=0)
        # Under the Poisson loss the two all but coincide.
        axes.lines[0].set(linewidth=3, alpha=0.3)

    return Panel(name, f"total by {printable(mode)}; {scale.note}".removesuffix("; "), draw, 500)


def _listed_cells(
    model: Ktensors, name: str, data: Any, factors: Sequence[np.ndarray]
) -> tuple[np.ndarray, np.ndarray, bool]:
    """The model and the data at each listed cell, with NaN for a missing one; and whether other cells are zeros."""
    comm = Communicator()
    [tensor] = read_aligned(model, config_for(model, {name: data}, None, {}, comm).tensors, None, comm).dataset.tensors
    parts = filter(None, distinct_cells(tensor.chunks, list(map(len, factors)), comm))
    pairs = [np.array([values_at(factors, model.weights[name], cells.coords), cells.values]) for cells in parts]
    modelled, observed = np.hstack([np.zeros((2, 0)), *pairs])
    return modelled, observed, tensor.absent == "zero"


def _bands(
    factors: Sequence[np.ndarray],
    weights: np.ndarray,
    modelled: np.ndarray,
    observed: np.ndarray,
    rng: np.random.Generator,
) -> tuple[np.ndarray, np.ndarray]:
    """A typical fitted value in each band of them, and that value times the band's observed total over its fitted one.

    Nonzeros alone would all lie above a sound model. The fitted totals take in the zeros too, by importance sampling.
    """
    values, masses = map(np.concatenate, zip(*_drawn_cells(factors, weights, rng), strict=True))
    edges = np.union1d(np.quantile(values, np.arange(1, _BANDS) / _BANDS), [0])
    drawn, listed = np.searchsorted(edges, values), np.searchsorted(edges, modelled)
    count = len(edges) + 1
    fitted = np.bincount(drawn, masses, count) - np.bincount(listed, modelled * np.isnan(observed), count)
    totals = np.bincount(listed, np.nan_to_num(observed), count)
    bands = np.flatnonzero((np.bincount(drawn, minlength=count) > len(values) / (4 * _BANDS)) & (fitted != 0))
    typical = np.array([np.median(values[drawn == band]) for band in bands])
    return typical, typical * totals[bands] / fitted[bands]


def _drawn_cells(
    factors: Sequence[np.ndarray], weights: np.ndarray, rng: np.random.Generator
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yields the model at cells drawn by the magnitudes of its components, and each one's part in its total."""
    magnitudes = [abs(factor) for factor in factors]
    sizes = abs(weights) * np.prod([own.sum(axis=0, dtype=float) for own in magnitudes], axis=0)
    for r, count in enumerate(rng.multinomial(_CELLS_DRAWN, sizes / sizes.sum())):
        ladders = (np.cumsum(own[:, r], dtype=float) for own in magnitudes)
        coords = [np.searchsorted(ladder, ladder[-1] * (1 - rng.random(count))) for ladder in ladders]
        values = values_at(factors, weights, coords)
        yield values, values / values_at(magnitudes, abs(weights), coords) * sizes.sum() / _CELLS_DRAWN
