"""Scores a slice before it changes the model, and names the rows and cells behind its score.

Under a log link, rows' totals are tested only where no cell is an unlisted zero. In a mode that is updated lazily, a
row that falls silent is seen only in its turn.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy.special import ndtr

from hpctensor.config import Config
from hpctensor.expectation.calibration import RESOLUTION
from hpctensor.expectation.slice_causes import NOTABLE, Kind, Statistics, component_name
from hpctensor.expectation.timeline import PEAK_RATE, bin_exposure
from hpctensor.fitting.result import time_axis
from hpctensor.objective.objective import Objective
from hpctensor.solvers.preconditioner import damped_inverse
from hpctensor.streaming.detector import AnomalyDetector, DetectorState, Observation, TestResult
from hpctensor.streaming.log import SliceLog
from hpctensor.streaming.measures import Cell, Measures, Row, SliceComparison
from hpctensor.streaming.model import StreamModel
from hpctensor.streaming.slices import LabelBook, Slice
from hpctensor.times import MONTHS, counted_in

_ROWS_NAMED = 3


@dataclass(frozen=True)
class Assessment:
    """How a slice compares with the model from before it."""

    report: dict[str, Any]
    """Its part of the slice's report."""
    observation: Observation
    result: TestResult
    observed: np.ndarray
    """Each tensor's total."""
    expected: np.ndarray
    ratio: float
    """What `Statistics.describe` takes for the cause."""
    row: tuple[int, int]
    """The factor and the row that the cause is about, or -1 twice."""
    loss: float
    deviance: float
    """How far the loss lies above that of a perfect fit, or for counts at least what chance alone would give."""


class Assessor:
    """Its methods are collective, and the first process's result counts."""

    def __init__(self, config: Config, model: StreamModel, log: SliceLog, book: LabelBook) -> None:
        self._config = config
        self._model = model
        self._log = log
        self._book = book
        self._layout = Statistics(model.rank, model.structure.tensors)
        time = time_axis(config, is_streamed=True)
        self._every = time.every if time else None
        self._uneven = {
            t: source.timezone
            for t, source in enumerate(config.tensors[name] for name in self._layout.tensors)
            if self._every and (source.timezone or counted_in(MONTHS, self._every))
            if source.table_modes and source.statistic[0] in ("count", "sum")
        }
        """The time zones of the tensors whose values grow with a slice's length, where those lengths may differ."""
        loss = model.tensors[0].loss
        self.detector = AnomalyDetector(self._layout, log, self._every, loss.models_mean and not loss.nonnegative)

    def restore(self, state: DetectorState | None) -> None:
        """Takes a checkpoint's state. With None, it starts from the log's time rows under the present components."""
        self.detector.state = state
        if state is None and len(self._log):
            self._model.select_rows(Slice(None, {}, {}))
            series = self._log.series
            components = self._layout.of(Kind.COMPONENT)
            is_known = series.time_rows.any(axis=1) | ~np.isnan(series.statistics[:, components]).all(axis=1)
            exposures = np.where(series.exposures[:, components] > 0, series.exposures[:, components], np.nan)
            activities = series.time_rows * self._component_sizes() / exposures
            series.statistics[:, components] = np.where(is_known[:, None], activities, np.nan)

    def assess(self, piece: Slice, objective: Objective, time_row: np.ndarray, is_warmup: bool = False) -> Assessment:
        """Returns a slice's assessment. The model has its time row, and the log does not have the slice yet."""
        model = self._model
        layout = self._layout
        losses = objective.losses(model.factors)
        comparisons = [SliceComparison(model, t, term, len(self._log)) for t, term in enumerate(objective.terms)]
        measures = [each.measures(loss) for each, loss in zip(comparisons, losses, strict=True)]
        is_present = any(term.data.stats.observed for term in objective.terms)
        sizes = self._component_sizes()
        activities = time_row * (sizes if is_present else np.nan)
        lengths, limits = self._lengths(piece)
        observation = self.detector.observe(activities, measures, lengths)
        result = self.detector.untested() if is_warmup else self.detector.test(piece.label, observation, limits)
        chance = [each.zero_sum == "total" for each in (tensor.loss for tensor in model.tensors)]
        deviances = [
            np.fmax(each.deviance, is_count * min(each.listed, each.size) / 2)
            for each, is_count in zip(measures, chance, strict=True)
        ]
        sums = objective.weighted(losses), objective.weighted(np.nan_to_num(deviances))
        result, measures, (loss, deviance) = model.comm.broadcast((result, measures, sums))

        t = layout.tensor_of(result.cause)
        ratio, row = self._ratio(result, observation, measures[t])
        expected = result.expected[: observation.exposures.size] * observation.exposures
        totals = expected[layout.of(Kind.TOTAL)]
        report = {
            "anomaly": result.score,
            "p_value": float(ndtr(-result.score)) if result.cause >= 0 else None,
            "observed": _plain(measures[0].total),
            "expected": _plain(totals[0]),
            "cause": "",
            "rows": [],
            "cells": [] if is_warmup else [self._described_cell(t, cell) for cell in measures[t].worst_cells],
        }
        if result.score > NOTABLE:
            report["cause"] = layout.describe(result.cause, ratio, self._subject(result.cause, row))
            with np.errstate(all="ignore"):
                expected_row = expected[layout.of(Kind.COMPONENT)] / sizes
            model.set_time_row(model.comm.broadcast(np.where(np.isfinite(expected_row), expected_row, time_row)))
            report["rows"] = self._rows_behind(t, result, measures[t], comparisons[t])
            model.set_time_row(time_row)
        observed = np.array([each.total for each in measures])
        place = (-1, -1) if row is None else (int(row.factor), int(row.row))
        return Assessment(report, observation, result, observed, totals, ratio, place, loss, deviance)

    def _component_sizes(self) -> np.ndarray:
        """Returns what each component adds to the first tensor for a time weight of 1.

        That is its total. For a signed model it is the norm of its part that is orthogonal to the other components,
        1 / sqrt(inv(G)[r, r]) for their Gram matrix G, so that two that nearly cancel do not magnify the noise.
        """
        grams, sums = self._model.factors.moments.product(0, without=self._model.time)
        if self._model.tensors[0].loss.nonnegative:
            return sums
        inflation = damped_inverse(grams, RESOLUTION**2).diagonal()
        return 1 / np.sqrt(np.where(inflation > 0, inflation, np.inf))

    def _lengths(self, piece: Slice) -> tuple[np.ndarray, np.ndarray]:
        """Returns for each tensor the slice's length over the nominal one, and 2 x tensors limits as shares of that.

        Where the clocks change, the hour may or may not be busy. Where a table ends, the rest may hold many events.
        """
        lengths = np.ones(len(self._layout.tensors))
        limits = np.ones((2, len(lengths)))
        for t, zone in self._uneven.items():
            assert self._every is not None
            lengths[t] = bin_exposure(piece.label, self._every, zone)
            if lengths[t] and not counted_in(MONTHS, self._every):
                limits[:, t] = sorted([1, 1 / lengths[t]])
        for name, share in piece.uncovered.items():
            limits[0, self._layout.tensors.index(name)] *= max(1 - PEAK_RATE * share, 0)
        return lengths, limits

    def _ratio(self, result: TestResult, observation: Observation, measures: Measures) -> tuple[float, Row | None]:
        """Returns the number with which the cause is described, and the row that it is about."""
        if result.cause < 0:
            return np.nan, None
        kind = self._layout.kinds[result.cause]
        value = observation.statistics[result.cause]
        expected = result.expected[result.cause]
        with np.errstate(all="ignore"):
            if kind == Kind.ROW_CELLS and (row := measures.row_cells.row):
                return float(row.cells), row
            if kind == Kind.ROW_TOTAL and (row := measures.row_total.row):
                return float(row.observed / (max(row.expected, 0.0) if measures.is_count else row.expected)), row
            return float(value / expected if kind <= Kind.TOTAL else np.exp(value - expected)), None

    def _subject(self, cause: int, row: Row | None) -> str:
        model = self._model
        labels = self._book.labels
        if row is not None:
            mode = model.structure.names[row.factor]
            return f"{mode} {labels[mode].item(int(row.row))}"
        if cause >= model.rank:
            return ""
        leading = {}
        for n in model.layout.modes[0]:
            if (mode := model.structure.names[n]) in labels:
                ids, _ = model.layout.spread(n, model.factors[n][:, cause : cause + 1]).largest(1)
                leading[mode] = labels[mode].item(ids.item())
        return component_name(cause, leading)

    def _rows_behind(
        self, t: int, result: TestResult, measures: Measures, comparison: SliceComparison
    ) -> list[dict[str, Any]]:
        """Returns the rows that are notable by their own tests, and then those furthest from their expected totals."""
        extremes = {Kind.ROW_TOTAL: measures.row_total.row, Kind.ROW_CELLS: measures.row_cells.row}
        p_values = {kind: result.p_values[self._layout.of(kind)][t] for kind in extremes}
        notable = sorted((kind for kind, p in p_values.items() if p < ndtr(-NOTABLE)), key=p_values.__getitem__)
        rows, order = comparison.rows_by_deviation()
        first = [
            index
            for row in filter(None, map(extremes.get, notable))
            for index in np.flatnonzero((rows.factor == row.factor) & (rows.row == row.row))
        ]
        chosen = list(dict.fromkeys([*first, *order[:_ROWS_NAMED]]))[:_ROWS_NAMED]
        return self._model.comm.broadcast([self._described_row(t, rows.at(index)) for index in chosen])

    def _described_row(self, t: int, row: Row) -> dict[str, Any]:
        mode = self._model.structure.names[row.factor]
        return {
            "tensor": self._layout.tensors[t],
            "mode": mode,
            "label": self._book.labels[mode].item(int(row.row)),
            "nonzeros": int(row.cells),
            "observed": float(row.observed),
            "expected": _plain(float(row.expected)),
        }

    def _described_cell(self, t: int, cell: Cell) -> dict[str, Any]:
        name = self._layout.tensors[t]
        labels = self._book.labels
        rows = zip(self._model.structure.modes_of(name), cell.rows, strict=True)
        own = {mode: labels[mode].item(row) for mode, row in rows if mode in labels}
        return {"tensor": name, "labels": own, "value": cell.value, "expected": cell.model}


def _plain(number: float) -> float | None:
    return None if np.isnan(number) else float(number)
