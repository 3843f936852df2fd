"""Plots what was observed against what a model gives: cell by cell, and in totals over time."""

from collections.abc import Iterator, Sequence
from functools import partial

import numpy as np
from matplotlib.axes import Axes

from hpctensor.analysis.data import observe
from hpctensor.analysis.row_measures import sizes_of
from hpctensor.cp.ktensor import values_at
from hpctensor.errors import InputError
from hpctensor.io.models.fitted import FittedModel
from hpctensor.parallel.communicator import Communicator
from hpctensor.plots.charts import against, lines, scale_of
from hpctensor.plots.panels import Panel
from hpctensor.words import printable

_CELLS_SHOWN, _CELLS_DRAWN, _BANDS = 3000, 40_000, 16


def cells_panel(model: FittedModel, name: str) -> Panel | None:
    """Returns the plot of the data that were fitted against the model. Data that have changed are refused. Local."""
    model = model.expanded()
    fitted, rng = model.fitted_to(name), np.random.default_rng(0)
    observations = observe(model, name, None, {}, Communicator())
    listed, zeros = observations.counts()
    # A model from before fingerprints knows how many values it had, unless a stream left some out for coming late.
    if name not in model.fingerprints and not model.stream and listed != fitted.nonzeros:
        raise InputError(f"The data of {name} have changed since the fit.")
    if not listed or not model.weights[name].any():
        return None
    # The listed cells come first, and then any that are missing.
    observed, modelled = np.hstack([np.array([cells.values, values]) for cells, values in observations.cells()])
    if zeros > 0.1 * (listed + zeros):
        spanned = [factor[rows] for factor, rows in zip(observations.factors, observations.rows, strict=True)]
        across, up = _bands(spanned, model.weights[name], modelled, observed, rng)
        note = "mean observed, by fitted value; with the zeros"
    else:
        shown = rng.permutation(listed)[:_CELLS_SHOWN]
        across, up = modelled[shown], observed[shown]
        note = f"observed, by fitted value; {len(shown):,} of {listed:,} cells"
    return Panel(name, note, partial(against, fitted_values=across, observed=up), 260, note) if len(up) else None


def totals_panel(model: FittedModel, name: str) -> Panel | None:
    model = model.expanded()
    observed = model.fitted_to(name).totals
    if observed is None or not model.time:
        return None
    mode = model.time.mode
    fitted = np.where(np.isnan(observed), np.nan, model.factors[mode].whole() @ sizes_of(model, name, mode))
    scale = scale_of(model.labels[mode].gather())

    def draw(axes: Axes) -> None:
        lines(axes, scale, {"observed": observed, "fitted": fitted}, beside=0)
        # Under the Poisson loss the two all but coincide.
        axes.lines[0].set(linewidth=3, alpha=0.3)

    return Panel(name, f"total by {printable(mode)}; {scale.note}".removesuffix("; "), draw, 500)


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
