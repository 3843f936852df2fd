"""What a stream keeps of each slice: its losses, its time row, and what its anomaly score was found from."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from hpctensor.objective.objective import Objective
from hpctensor.objective.term import Term

SERIES = "local_loss", "anomaly", "seconds"

_ANOMALIES_KEPT = 10


def size_of(term: Term) -> float:
    """What a slice's loss is divided by: the squared norm for least squares, events for Poisson, else listed cells."""
    stats = term.data.stats
    return {"squares": stats.sum_of_squares, "total": stats.sum, None: stats.listed}[term.loss.zero_sum]


def weighted_size(objective: Objective) -> float:
    return objective.weighted(list(map(size_of, objective.terms)))


def normalised(objective: Objective, losses: np.ndarray) -> float | None:
    """A slice's weighted loss over its weighted size, or None if it is empty."""
    size = weighted_size(objective)
    return objective.weighted(losses) / size if size else None


@dataclass
class SliceLog:
    table: np.ndarray
    """For each slice its `SERIES` and then its time row, with room to spare."""
    labels: list[Any] = field(default_factory=list)
    totals: dict[str, dict[str, float]] = field(default_factory=dict)
    anomalies: list[dict[str, Any]] = field(default_factory=list)
    findings: np.ndarray = field(default_factory=lambda: np.zeros((0, 0)))
    """For each slice, the row that the anomaly detector has given, with room to spare."""

    def __len__(self) -> int:
        return len(self.labels)

    @property
    def time_rows(self) -> np.ndarray:
        return self.table[: len(self), len(SERIES) :]

    @property
    def series(self) -> dict[str, np.ndarray]:
        return {name: self.table[: len(self), column].copy() for column, name in enumerate(SERIES)}

    def add(
        self, report: dict[str, Any], time_row: np.ndarray, found: np.ndarray, terms: Sequence[Term], losses: np.ndarray
    ) -> None:
        if len(self) == len(self.table):
            room = (0, len(self) // 4 + 16), (0, 0)
            self.table, self.findings = np.pad(self.table, room), np.pad(self.findings, room)
        self.findings[len(self)] = found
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
        if report["anomaly"] > 0:
            entry = {key: report[key] for key in ("slice", "anomaly", "cause", "cells")}
            self.anomalies = sorted([*self.anomalies, entry], key=lambda kept: -kept["anomaly"])[:_ANOMALIES_KEPT]
