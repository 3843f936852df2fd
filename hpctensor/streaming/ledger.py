"""What a stream keeps of each slice, and its totals."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from hpctensor.streaming.terms import Term

SERIES = "local_loss", "anomaly", "seconds"

_ANOMALIES_KEPT = 10


@dataclass
class Ledger:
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
            own = {"nonzeros": term.count, "missing": term.missing, "sum": term.sum, "size": term.size, "loss": loss}
            totals = self.totals.setdefault(term.member.name, dict.fromkeys(own, 0.0))
            totals |= {name: totals[name] + float(more) for name, more in own.items()}
        if report["anomaly"]:
            entry = {key: report[key] for key in ("slice", "anomaly", "cells")}
            self.anomalies = sorted([*self.anomalies, entry], key=lambda kept: -kept["anomaly"])[:_ANOMALIES_KEPT]


def normalised(terms: Sequence[Term], losses: np.ndarray) -> float | None:
    """None for an empty slice."""
    weights = np.array([term.member.weight for term in terms])
    size = weights @ [term.size for term in terms]
    return float(weights @ losses / size) if size else None
