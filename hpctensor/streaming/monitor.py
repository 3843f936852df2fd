"""What a stream reports and keeps of each slice: its loss, its anomaly score, and the cells that surprise it most."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from hpctensor.cp.ktensor import khatri_rao_rows
from hpctensor.objective.objective import Objective
from hpctensor.objective.term import Term
from hpctensor.streaming.model import StreamModel

SERIES = "local_loss", "anomaly", "seconds"

_ANOMALIES_KEPT = 10
_RECENT, _FEWEST_TO_COMPARE = 50, 3
_CELLS_NAMED = 5
# For each sign, the least spread as a share of its usual size: a very steady stream should not make much of little.
_LEAST_SPREADS = np.array([0.03, 0.15, 0.05])
_MEDIAN_TO_DEVIATION = 1.4826


def size_of(term: Term) -> float:
    """What a slice's loss is divided by: the squared norm for least squares, events for Poisson, else listed cells."""
    stats = term.data.stats
    return {"squares": stats.sum_of_squares, "total": stats.sum, None: stats.listed}[term.loss.zero_sum]


def normalised(objective: Objective, losses: np.ndarray) -> float | None:
    """A slice's weighted loss over its weighted size, or None if it is empty."""
    size = objective.weighted(list(map(size_of, objective.terms)))
    return objective.weighted(losses) / size if size else None


@dataclass
class SliceLog:
    table: np.ndarray
    """For each slice its `SERIES` and then its time row, with room to spare."""
    labels: list[Any] = field(default_factory=list)
    totals: dict[str, dict[str, float]] = field(default_factory=dict)
    anomalies: list[dict[str, Any]] = field(default_factory=list)

    def __len__(self) -> int:
        return len(self.labels)

    @property
    def time_rows(self) -> np.ndarray:
        return self.table[: len(self), len(SERIES) :]

    @property
    def series(self) -> dict[str, np.ndarray]:
        return {name: self.table[: len(self), column].copy() for column, name in enumerate(SERIES)}

    def add(self, report: dict[str, Any], time_row: np.ndarray, terms: Sequence[Term], losses: np.ndarray) -> None:
        if len(self) == len(self.table):
            self.table = np.vstack([self.table, np.zeros((len(self) // 4 + 16, self.table.shape[1]))])
        self.table[len(self)] = *(np.nan if report[name] is None else report[name] for name in SERIES), *time_row
        self.labels.append(report["slice"])
        for term, loss in zip(terms, losses.tolist(), strict=True):
            stats = term.data.stats
            own = {
                "nonzeros": stats.listed,
                "missing": stats.missing,
                "sum": stats.sum,
                "size": size_of(term),
                "loss": loss,
            }
            totals = self.totals.setdefault(term.data.name, dict.fromkeys(own, 0.0))
            totals |= {name: totals[name] + float(more) for name, more in own.items()}
        if report["anomaly"]:
            entry = {key: report[key] for key in ("slice", "anomaly", "cells")}
            self.anomalies = sorted([*self.anomalies, entry], key=lambda kept: -kept["anomaly"])[:_ANOMALIES_KEPT]


class AnomalyDetector:
    """Three signs are watched in each tensor: its listed cells' mean deviance, that of the worst few, and its size."""

    def __init__(self) -> None:
        self.recent: dict[str, np.ndarray] = {}

    def score(
        self, objective: Objective, model: StreamModel, labels: Mapping[str, np.ndarray]
    ) -> tuple[float, list[dict[str, Any]]]:
        """The most that a sign lies above its recent median, in robust deviations; and the worst cells. Collective."""
        verdicts = []
        for term, modes in zip(objective.terms, model.layout.modes, strict=True):
            if not term.data.stats.listed:
                continue
            name = term.data.name
            mean, worst = _deviances(term, [model.factors.local[n] for n in modes])
            signs = np.array([mean, np.mean([cell[0] for cell in worst]), size_of(term)])
            recent = self.recent.get(name, np.zeros((0, len(signs))))
            self.recent[name] = np.vstack([recent[1 - _RECENT :], signs])
            named = [(k, mode) for k, mode in enumerate(model.structure.modes_of(name)) if mode in labels]
            cells = [
                {
                    "tensor": name,
                    "labels": {mode: labels[mode].item(rows[k]) for k, mode in named},
                    "value": x,
                    "expected": m,
                }
                for _, rows, x, m in worst
            ]
            verdicts.append((_score(signs, recent), cells))
        return max(verdicts, key=lambda verdict: verdict[0], default=(0.0, []))


def _deviances(term: Term, factors: Sequence[Any]) -> tuple[float, list[tuple]]:
    """The mean, and for each of the worst cells its deviance, rows, value and model value."""
    assert term.data.cells is not None
    listed, backend = term.data.cells.listed, term.data.backend
    m = khatri_rao_rows(factors, listed.coords) @ backend.xp.ones(factors[0].shape[1])
    deviances = term.loss.deviance(listed.values, m)
    top = np.argsort(-deviances)[:_CELLS_NAMED]
    table = backend.to_host(np.stack([each.take(top) for each in (deviances, listed.values, m, *listed.coords)]))
    own = [(deviance, tuple(map(int, rows)), x, m) for deviance, x, m, *rows in table.T.tolist()]
    sums, cells = zip(*term.data.comm.allgather((float(deviances.sum()), own)), strict=True)
    worst = sorted((cell for own in cells for cell in own), reverse=True)[:_CELLS_NAMED]
    return sum(sums) / term.data.stats.listed, worst


def _score(signs: np.ndarray, recent: np.ndarray) -> float:
    if len(recent) < _FEWEST_TO_COMPARE:
        return 0.0
    usual = np.median(recent, axis=0)
    spreads = np.maximum(_MEDIAN_TO_DEVIATION * np.median(abs(recent - usual), axis=0), _LEAST_SPREADS * abs(usual))
    # An exact fit leaves only rounding error, which is no anomaly.
    return max(float(((signs - usual) / np.maximum(spreads, 1e-9 * usual[-1] + 1e-300)).max()), 0.0)
