"""Scores each slice against what was expected of it, before it changes the model."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from scipy.special import ndtr

from hpctensor.cp.ktensor import khatri_rao_rows
from hpctensor.expectation.seasons import calendar_seasons, proposed_seasons
from hpctensor.expectation.smoothing import HISTORY, Smoother, smoothed
from hpctensor.expectation.surprise import Measures, Noise, Signs, component_name, explain, exposure_of
from hpctensor.labels import Labels
from hpctensor.objective.objective import Objective
from hpctensor.objective.term import Term
from hpctensor.streaming.log import SliceLog
from hpctensor.streaming.model import StreamModel
from hpctensor.streaming.slices import Slice
from hpctensor.tensor import Array, Entries

_RECENT = 100
_CELLS_NAMED = 5
_ORDINARY, _MOST_DISTRUST = 4.0, 25.0
_LONGEST_BETWEEN_SEARCHES = 1024


@dataclass(frozen=True)
class Assessment:
    report: dict[str, Any]
    """Its part of the slice's report."""
    observed: np.ndarray
    expected: np.ndarray
    statistics: np.ndarray
    cause: float
    ratio: float
    loss: float
    """The weighted loss under the factors from before the slice."""
    deviance: float
    """How far that lies above the loss of a perfect fit, or for counts at least what chance alone would give."""
    excess: float
    """The most that a tensor's misfit lies above its settled level, in standard deviations, or NaN."""
    weight: float
    """The weight that the slice should have in the update. It is below 1 for one that is far from the ordinary."""


@dataclass(frozen=True)
class DetectorRecord:
    smoother: Smoother | None
    expected: np.ndarray


class AnomalyDetector:
    """All processes keep the same state up to rounding, and the first one's verdict counts. Methods are collective."""

    def __init__(self, model: StreamModel, log: SliceLog, every: str | None) -> None:
        """`every` is the width of a slice, if that is a length of time."""
        self._model = model
        self._log = log
        self._calendar = calendar_seasons(every)
        is_positive = model.structure.factors[model.time].nonnegative
        self._signs = Signs(model.rank, [tensor.loss for tensor in model.tensors], is_positive)
        self._smoother: Smoother | None = None
        self._expected = np.zeros((0, len(self._signs.kinds)))
        """The signs that were expected of the latest slices."""

    @property
    def seasons(self) -> tuple[int, int]:
        """The length of the season that counts most, after that of the shortest which divides it."""
        if self._smoother is None:
            return 1, 1
        main = self._smoother.season_in_use(self._signs.kinds < 2)
        return min((length for length in self._smoother.seasons if main % length == 0), default=1), main

    def assess(
        self, objective: Objective, row: np.ndarray, labels: Mapping[str, Labels], is_warmup: bool = False
    ) -> Assessment:
        """The model has to have the slice's time row. The slice is then to be added to the log."""
        model, signs = self._model, self._signs
        losses = objective.losses(model.factors)
        own, worst = zip(*map(self._measure, range(len(losses)), objective.terms, losses), strict=True)
        measures = Measures(*np.array(own, float).T[:, None])
        is_present = any(term.data.stats.observed for term in objective.terms)
        series = signs.series((row * self._sizes() if is_present else row * np.nan)[None], measures)
        expected, verdict = np.full_like(series, np.nan), (0.0, np.nan, np.nan)
        excess, trust = np.nan, 1.0
        if not is_warmup:
            expected, verdict, excess, trust = model.comm.broadcast(self._judge(series, measures))
        totals = (expected[:, signs.kinds == 1] * measures.exposure)[0]
        score, sign, ratio = verdict
        t = int(sign - model.rank) % len(losses) if sign >= model.rank else 0
        report = {
            "anomaly": score,
            "p_value": float(ndtr(-score)) if sign >= 0 else None,
            "observed": _plain(measures.total[0, 0]),
            "expected": _plain(totals[0]),
            "cause": explain(verdict, partial(self._name_of, labels), model.rank, model.structure.tensors),
            "cells": [] if is_warmup else self._described(t, worst[t], labels),
        }
        of_counts = np.fmin(measures.listed, measures.size)[0] / 2 * [each.zero_sum == "total" for each in signs.losses]
        deviances = np.nan_to_num(np.fmax(measures.deviance[0], of_counts))
        loss, deviance = model.comm.broadcast((objective.weighted(losses), objective.weighted(deviances)))
        return Assessment(report, measures.total[0], totals, series[0], sign, ratio, loss, deviance, excess, trust)

    def restart(self, model: StreamModel) -> None:
        """Starts again from the log's time rows, for a model with other components."""
        self._model = model
        model.select_rows(Slice(None, {}, {}))
        activities = self._log.series.statistics[:, : self._model.rank]
        is_missing = np.isnan(activities).all(axis=1) & ~self._log.series.time_rows.any(axis=1)
        activities[:] = np.where(is_missing[:, None], np.nan, self._log.series.time_rows * self._sizes())
        self._smoother = None

    def to_record(self) -> DetectorRecord:
        return DetectorRecord(self._smoother, self._expected)

    def restore(self, record: DetectorRecord | None) -> None:
        if record is None:
            self.restart(self._model)
        else:
            self._smoother = record.smoother
            self._expected = record.expected

    def _judge(self, series: np.ndarray, measures: Measures) -> tuple[np.ndarray, tuple, float, float]:
        signs, past = self._signs, self._log.series.statistics.reshape(-1, series.shape[1])
        smoother = self._current_smoother(past if len(past) else series)
        recent = self._expected if len(past) else self._expected[:0]
        noise = Noise.of(past[len(past) - len(recent) :], recent, signs.is_positive)
        settled = smoother.settled()[None]
        expected = smoother.update(series[0])[None]
        self._expected = np.vstack([recent[1 - _RECENT :], expected])
        verdict = tuple(each.item() for each in signs.judge(series, expected, measures, noise))
        excess = float(np.fmax.reduce(signs.deviations(series, settled, measures, noise)[0, signs.kinds == 2]))
        return expected, verdict, excess, _trust(signs, series, expected, measures, noise)

    def _current_smoother(self, past: np.ndarray) -> Smoother:
        """Seasons are looked for ever more rarely, and a new one is learned from the past at once."""
        count, known = len(past), self._smoother.seasons if self._smoother else []
        interval = min(2 ** max(count.bit_length() - 3, 0), _LONGEST_BETWEEN_SEARCHES)
        if (
            self._smoother is None
            or count % interval == 0
            or count in (self._calendar or [7 * length for length in known])
        ):
            past = past[-HISTORY:]
            seasons = proposed_seasons(past[:, self._signs.kinds < 2], self._calendar)
            if self._smoother is None or not set(seasons) <= set(known):
                kept = [self._smoother.season_in_use()] if self._smoother else []
                seasons = sorted({*seasons, *kept} - {1})
                self._smoother = Smoother.starting(past, self._signs.is_positive, seasons)
                if len(self._log):
                    self._smoother, expected = smoothed(past, self._signs.is_positive, seasons)
                    # The warm-up was fitted to its slices, and will fit no later one so closely.
                    expected[np.ix_(np.isnan(self._log.series.cause[-HISTORY:]), self._signs.kinds >= 2)] = np.nan
                    # The errors of a season's first cycle say nothing of later ones.
                    self._expected = expected[min(self._smoother.season_in_use(), count // 2) :][-_RECENT:]
        return self._smoother

    def _sizes(self) -> np.ndarray:
        """What each component adds to the first tensor for a time weight of 1: to its total, or else to its norm."""
        grams, sums = self._model.factors.moments.product(0, without=self._model.time)
        return sums if self._model.tensors[0].loss.nonnegative else np.sqrt(abs(grams.diagonal()))

    def _measure(self, t: int, term: Term, loss: float) -> tuple[tuple, list[tuple]]:
        """The tensor's `Measures`, and its worst cells."""
        stats = term.data.stats
        if not stats.observed:
            return (np.nan,) * len(Measures._fields), []
        exposure = self._exposure(t, term) if stats.missing else 1.0
        floor, worst = self._deviances(t, term) if stats.listed else (0.0, [])
        size = stats.mass if term.loss.nonnegative else stats.sum_of_squares
        return (stats.sum, exposure, stats.listed, loss - floor, worst[0][0] if worst else np.nan, size), worst

    def _values(self, t: int, cells: Entries) -> Array:
        model = self._model
        factors = [model.factors.local[n] for n in model.layout.modes[t]]
        return khatri_rao_rows(factors, cells.coords) @ model.backend.xp.ones(model.rank)

    def _exposure(self, t: int, term: Term) -> float:
        assert term.data.cells is not None
        stats, has_zeros = term.data.stats, term.data.absent == "zero"
        whole = self._model.factors.moments.product(t)[1].sum()
        cells = term.data.cells.missing if has_zeros else term.data.cells.listed
        [modelled] = term.data.comm.sum([float(self._values(t, cells).sum())])
        observed = whole - modelled if has_zeros else modelled
        return float(exposure_of(stats.observed / stats.cells, observed, whole, stats.sum, stats.mass, term.loss))

    def _deviances(self, t: int, term: Term) -> tuple[float, list[tuple]]:
        """The loss of a perfect fit; and for each of the worst cells its deviance, rows, value and model value."""
        assert term.data.cells is not None
        model, listed, backend = self._model, term.data.cells.listed, term.data.backend
        modes = model.layout.modes[t]
        m = self._values(t, listed)
        with np.errstate(all="ignore"):
            floors = term.loss.value(listed.values, term.loss.best_fit(listed.values))
            deviances = term.loss.value(listed.values, m) - floors
        top = np.argsort(-deviances)[:_CELLS_NAMED]
        table = backend.to_host(np.stack([each.take(top) for each in (deviances, listed.values, m, *listed.coords)]))
        own = [
            (deviance, [int(model.layout.ownership[n].local[int(k)]) for n, k in zip(modes, at, strict=True)], x, m)
            for deviance, x, m, *at in table.T.tolist()
        ]
        sums, cells = zip(*term.data.comm.allgather((float(floors.sum()), own)), strict=True)
        return sum(sums), sorted((cell for own in cells for cell in own), reverse=True)[:_CELLS_NAMED]

    def _described(self, t: int, worst: Sequence[tuple], labels: Mapping[str, Labels]) -> list[dict[str, Any]]:
        name = self._model.structure.tensors[t]
        named = [(k, mode) for k, mode in enumerate(self._model.structure.modes_of(name)) if mode in labels]
        return [
            {
                "tensor": name,
                "labels": {mode: labels[mode].item(rows[k]) for k, mode in named},
                "value": x,
                "expected": m,
            }
            for _, rows, x, m in worst
        ]

    def _name_of(self, labels: Mapping[str, Labels], r: int) -> str:
        model, leading = self._model, {}
        for n in model.layout.modes[0]:
            if (mode := model.structure.names[n]) in labels:
                ids, _ = model.layout.spread(n, model.factors[n][:, r : r + 1]).largest(1)
                leading[mode] = labels[mode].item(ids.item())
        return component_name(r, leading)


def _trust(signs: Signs, series: np.ndarray, expected: np.ndarray, measures: Measures, noise: Noise) -> float:
    """The share of a slice that would have had a misfit, and a size, at the limits of the ordinary."""
    is_misfit, is_total = signs.kinds == 2, (signs.kinds == 1) & signs.is_positive
    z = signs.deviations(series, expected, measures, noise)[0]
    with np.errstate(all="ignore"):
        logs = np.where(is_misfit, series - expected, np.log(series / expected))[0]
        beyond = np.where((z > _ORDINARY) & (is_misfit | is_total), logs * (1 - _ORDINARY / z), 0)
    # A pattern that comes where nothing was expected has to be learned some time.
    return float(np.exp(-min(beyond.max(), _MOST_DISTRUST)))


def _plain(number: float) -> float | None:
    return None if np.isnan(number) else float(number)
