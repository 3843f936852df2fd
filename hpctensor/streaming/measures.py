"""Sets one tensor's part of a slice beside the model: as a whole, row by row, and cell by cell."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from scipy.special import kl_div

from hpctensor.cp.ktensor import khatri_rao_rows
from hpctensor.expectation.calibration import (
    RESOLUTION,
    EmpiricalNull,
    Residuals,
    total_residuals,
)
from hpctensor.objective.term import Term
from hpctensor.streaming.model import StreamModel
from hpctensor.tensor import Array, Entries

_CELLS_NAMED = 5


class Cell(NamedTuple):
    deviance: float
    rows: list[int]
    """Its row in each of the tensor's factors."""
    value: float
    model: float


class Row(NamedTuple):
    """One row's part of a slice. Where it holds arrays, they have an entry for each of several rows."""

    factor: np.ndarray
    row: np.ndarray
    cells: np.ndarray
    """How many it lists."""
    observed: np.ndarray
    expected: np.ndarray
    """The model's total over its observed cells, or NaN if that has no closed form."""
    surprisal: np.ndarray
    """The sum over its listed cells of -log P, where P is the model's chance that the cell is not zero."""

    def at(self, index: int | np.integer) -> "Row":
        return Row(*(column[index] for column in self))


class Extreme(NamedTuple):
    """The row that stands out most in some respect."""

    score: float
    """-log p, with Bonferroni's correction for the number of rows. NaN if none was tested."""
    row: Row | None = None


@dataclass(frozen=True)
class Measures:
    """What one tensor's part of a slice holds. NaN stands for what is not known."""

    total: float = np.nan
    exposure: float = np.nan
    """The share of the total that the observed cells can be expected to hold."""
    listed: float = np.nan
    deviance: float = np.nan
    """How far the loss lies above that of a perfect fit."""
    size: float = np.nan
    """The sum of squares under a signed loss, and else of the values. Beside it, a deviance may be negligible."""
    is_count: bool = False
    worst_cells: tuple[Cell, ...] = ()
    row_total: Extreme = Extreme(np.nan)  # noqa: RUF009
    row_cells: Extreme = Extreme(np.nan)  # noqa: RUF009


class SliceComparison:
    """Compares a slice with the model at its present time row. Methods are collective, and agree on all processes."""

    def __init__(self, model: StreamModel, t: int, term: Term, slices_seen: int) -> None:
        """`term` is the part of the slice's objective for tensor number `t`."""
        assert term.data.cells is not None
        self._model = model
        self._t = t
        self._loss = term.loss
        self._data = term.data
        self._cells = term.data.cells
        self._modes = model.layout.modes[t]
        # Half an event in all the slices so far is the Jeffreys estimate for a row that has had none.
        self._least_count = 0.5 / (slices_seen + 1)
        stats = term.data.stats
        self._has_events = term.data.absent == "zero" and stats.sum >= (1 - RESOLUTION) * stats.mass
        """Whether the data are amounts on a background of zeros."""
        self._usual_value = stats.mass / stats.listed if stats.mass else 1.0

    def measures(self, loss_value: float) -> Measures:
        stats = self._data.stats
        if not stats.observed:
            return Measures()
        m = self._values(self._cells.listed)
        least_loss, worst_cells = self._worst_cells(m)
        rows = self._rows(m)
        row_total, row_cells = self._extreme_rows(rows, self._event_size(m, self._is_count(rows)))
        return Measures(
            total=stats.sum,
            exposure=self._exposure(m) if stats.missing else 1.0,
            listed=stats.listed,
            deviance=loss_value - least_loss,
            size=stats.mass if self._loss.nonnegative else stats.sum_of_squares,
            is_count=self._is_count(rows),
            worst_cells=worst_cells,
            row_total=row_total,
            row_cells=row_cells,
        )

    def rows_by_deviation(self) -> tuple[Row, np.ndarray]:
        """Returns the rows, and their order by how far their totals lie from the model's."""
        rows = self._rows(self._values(self._cells.listed))
        distances = abs(rows.observed - rows.expected)
        if self._has_events:
            distances = kl_div(rows.observed, np.maximum(rows.expected, self._least_count * self._usual_value))
        return rows, np.argsort(-np.nan_to_num(distances).round(6), kind="stable")

    def _values(self, cells: Entries) -> Array:
        factors = [self._model.factors.local[n] for n in self._modes]
        return khatri_rao_rows(factors, cells.coords) @ self._model.backend.xp.ones(self._model.rank)

    def _exposure(self, m: Array) -> float:
        """Returns the model's share in the observed cells, or NaN where values cancel, so that a total says nothing."""
        stats = self._data.stats
        share = cells = stats.observed / stats.cells
        whole = self._model.factors.moments.product(self._t)[1].sum()
        has_zeros = self._data.absent == "zero"
        [part] = self._data.comm.sum([float((self._values(self._cells.missing) if has_zeros else m).sum())])
        if self._loss.models_mean and whole:
            share = 1 - part / whole if has_zeros else part / whole
        is_sound = stats.sum >= 0.9 * stats.mass and 0.01 * cells < share < 1.1
        return float(share) if is_sound else np.nan

    def _worst_cells(self, m: Array) -> tuple[float, tuple[Cell, ...]]:
        """Returns the loss of a perfect fit, and the listed cells with the largest deviances."""
        listed = self._cells.listed
        with np.errstate(all="ignore"):
            least = self._loss.value(listed.values, self._loss.best_fit(listed.values))
            deviances = self._loss.value(listed.values, m) - least
        top = np.argsort(-deviances)[:_CELLS_NAMED]
        table = np.stack([each.take(top) for each in (deviances, listed.values, m, *listed.coords)])
        local = [self._model.layout.ownership[n].local for n in self._modes]
        own = [
            Cell(deviance, [int(rows[int(k)]) for rows, k in zip(local, at, strict=True)], value, model)
            for deviance, value, model, *at in self._data.backend.to_host(table).T.tolist()
        ]
        sums, cells = zip(*self._data.comm.allgather((float(least.sum()), own)), strict=True)
        return sum(sums), tuple(sorted((cell for each in cells for cell in each), reverse=True)[:_CELLS_NAMED])

    def _rows(self, m: Array) -> Row:
        """Returns the rows of all modes that list a cell, or of which the model expects as much as one."""
        model = self._model
        to_host = self._data.backend.to_host
        listed = self._cells.listed
        missing = self._cells.missing
        m = to_host(m)
        mean = self._loss.mean(m)
        of_listed = [None, m, to_host(listed.values), mean, self._surprisal(mean)]
        of_missing = [None, to_host(self._values(missing))] if self._data.absent == "zero" and len(missing) else []
        tables = []
        for k, n in enumerate(self._modes):
            if n == model.time or model.structure.factors[n].is_weights:
                continue
            ids = model.layout.ownership[n].local
            [others] = model.backend.to_device(model.factors.moments.product(self._t, without=n)[1])
            table = np.zeros((10, len(ids)))
            table[0] = n
            table[1] = ids
            table[2] = to_host(model.factors.local[n] @ others)
            for first, entries, columns in ((3, listed, of_listed), (8, missing, of_missing)):
                index = to_host(entries.coords[k]).astype(np.intp)
                for line, column in enumerate(columns, first):
                    table[line] = np.bincount(index, column, len(ids))
            tables.append(table[:, (table[3] + table[8] > 0) | self._is_large(table[2])])
        table = self._merged(np.hstack(tables))
        table = table[:, (table[3] > 0) | self._is_large(table[2])]
        factor, row, whole, cells, at_listed, observed, expected, surprisal, gaps, at_gaps = table
        if self._data.absent == "zero":
            zeros = self._data.stats.cells / np.array(model.lengths)[factor.astype(int)] - cells - gaps
            expected = expected + self._mean_over_zeros(whole - at_listed - at_gaps, zeros)
        return Row(factor.astype(int), row.astype(int), cells, observed, expected, surprisal)

    def _is_large(self, model_totals: np.ndarray) -> np.ndarray:
        return (abs(model_totals) >= self._usual_value) & (self._data.absent == "zero")

    def _mean_over_zeros(self, model_sums: np.ndarray, zeros: np.ndarray) -> np.ndarray:
        """Returns the expected total of some zeros, as if all had their average model value.

        That is exact where the mean is linear in the model, and a little high for odds. Under a log link it is NaN.
        """
        if not (self._loss.models_mean or self._loss.nonnegative):
            return np.where(zeros > 0, np.nan, 0.0)
        if self._loss.nonnegative:
            model_sums = np.maximum(model_sums, 0)
        return zeros * self._loss.mean(model_sums / np.maximum(zeros, 1))

    def _surprisal(self, mean: np.ndarray) -> np.ndarray:
        """Returns -log(1 - exp(-mean / u)), as if events of the usual listed value u came by a Poisson process."""
        stats = self._data.stats
        density = max(stats.listed, 1) / stats.cells
        rate = mean / self._usual_value
        least: Any = RESOLUTION**2 * density
        if not self._loss.is_likelihood:
            # Least squares resolves small means poorly, and may make them negative. Only rows with no past get 0.
            least = np.where(abs(rate) < least, least, RESOLUTION**0.5 * density)
        return -np.log(-np.expm1(-np.maximum(rate, least)))

    def _merged(self, table: np.ndarray) -> np.ndarray:
        """Joins all processes' tables, whose first three lines describe a row and whose others are partial sums."""
        if self._data.comm.size == 1:
            return table
        table = np.hstack(self._data.comm.allgather(table))
        keys = table[0].astype(np.int64) << 40 | table[1].astype(np.int64)
        _, first, group = np.unique(keys, return_index=True, return_inverse=True)
        return np.vstack([table[:3, first], *(np.bincount(group, line, len(first)) for line in table[3:])])

    def _is_count(self, rows: Row) -> bool:
        return self._has_events and bool((rows.observed == np.rint(rows.observed)).all())

    def _event_size(self, m: Array, is_count: bool) -> float | None:
        """Returns the dispersion, variance over mean, if the data are counts or amounts on a background of zeros.

        It is sum (x - m)^2 / sum max(x, m) over the listed cells, and for counts at least 1.
        """
        if not (is_count or (self._has_events and self._data.stats.zeros)):
            return None
        x = self._cells.listed.values
        mean = self._loss.mean(m)
        squares, size = self._data.comm.sum([float(np.square(x - mean).sum()), float(np.maximum(x, mean).sum())])
        return max(squares / size if size > 0 else 0.0, 1.0 if is_count else RESOLUTION**2 * self._usual_value)

    def _total_residuals(self, rows: Row, event_size: float | None) -> Residuals:
        """Amounts are tested as counts of events of that size (quasi-Poisson). Other sums are scaled to one cell."""
        if event_size is not None:
            # A negative total of least squares shows how far off its totals can be.
            expected = np.maximum(abs(rows.expected) / event_size, self._least_count)
            return total_residuals(rows.observed / event_size, expected, True, True, given_any=True)
        if self._loss.nonnegative:
            value, variance = total_residuals(rows.observed, rows.expected, True, False)
            return Residuals(value * np.sqrt(rows.cells), variance * np.fmax(rows.cells, 1))
        value = (rows.observed - rows.expected) / np.sqrt(np.fmax(rows.cells, 1)) / self._usual_value
        return Residuals(value, RESOLUTION**2 * np.fmax(rows.cells, 1))

    def _extreme_rows(self, rows: Row, event_size: float | None) -> tuple[Extreme, Extreme]:
        """Tests each row's total, and its surprisal, against an empirical null of all the slice's rows.

        The statistic of a row with n listed cells is sqrt(n - 1) times the excess of their mean surprisal over the
        slice's. So many improbable cells stand out from many ordinary ones, and from one, which has its own test.
        """
        total = self._total_residuals(rows, event_size)
        excess = np.full(len(rows.cells), np.nan)
        if self._has_events and self._data.stats.zeros and self._data.stats.listed:
            centred = rows.surprisal - rows.cells * rows.surprisal.sum() / rows.cells.sum()
            np.divide(centred * np.sqrt(np.fmax(rows.cells - 1, 0)), rows.cells, out=excess, where=rows.cells > 1)
        # The negative logarithm of a uniform p-value has the variance 1.
        variances = total.variance, total.variance, np.ones(len(excess))
        residuals = Residuals(np.column_stack([total.value, -total.value, excess]), np.column_stack(variances))
        null = EmpiricalNull.fit(residuals)
        scores = np.nan_to_num(null.scores(residuals), nan=-np.inf).round(6)
        if not len(scores):
            return Extreme(np.nan), Extreme(np.nan)
        best = scores.argmax(axis=0)
        columns = np.arange(len(best))
        p_values = null.p_values(residuals.at((best, columns)))
        corrected = -np.log(np.clip(p_values * null.count * [2, 2, 1], np.finfo(float).tiny, 1))
        rise, drop, cells = (
            Extreme(np.nan) if np.isnan(p) else Extreme(float(score), rows.at(index))
            for p, score, index in zip(p_values, corrected, best, strict=True)
        )
        return drop if p_values[1] < p_values[0] else rise, cells
