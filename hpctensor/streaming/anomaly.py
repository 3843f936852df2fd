"""Scores a slice against recent ones, by the model as it was before the slice changed it."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from hpctensor.streaming.basis import Basis
from hpctensor.streaming.terms import Term

_RECENT, _FEWEST_TO_COMPARE = 50, 3
_CELLS_NAMED = 5
# For each sign, the least spread as a share of its usual size: a very steady stream should not make much of little.
_LEAST_SPREADS = np.array([0.03, 0.15, 0.05])
_MEDIAN_TO_DEVIATION = 1.4826


class Detector:
    """Three signs are watched in each tensor: its listed cells' mean deviance, that of the worst few, and its size."""

    def __init__(self) -> None:
        self.recent: dict[str, np.ndarray] = {}

    def judge(
        self, terms: Sequence[Term], time_row: np.ndarray, labels: Mapping[str, np.ndarray], basis: Basis
    ) -> tuple[float, list[dict[str, Any]]]:
        """The most that a sign lies above its recent median, in robust deviations; and the worst cells. Collective."""
        verdicts = []
        for term in (term for term in terms if term.count):
            mean, worst = _deviances(term, time_row, basis)
            signs = np.array([mean, np.mean([cell[0] for cell in worst]), term.size])
            recent = self.recent.get(term.member.name, np.zeros((0, len(signs))))
            self.recent[term.member.name] = np.vstack([recent[1 - _RECENT :], signs])
            cells = [
                {
                    "tensor": term.member.name,
                    "labels": {
                        mode: labels[mode].item(row)
                        for mode, row in zip(term.member.modes, rows, strict=False)
                        if mode in labels
                    },
                    "value": x,
                    "expected": m,
                }
                for _, rows, x, m in worst
            ]
            verdicts.append((_score(signs, recent), cells))
        return max(verdicts, key=lambda verdict: verdict[0], default=(0.0, []))


def _deviances(term: Term, time_row: np.ndarray, basis: Basis) -> tuple[float, list[tuple]]:
    """The mean, and for each of the worst cells its deviance, rows, value and model value."""
    loss, to_host, x = term.member.loss, basis.backend.to_host, term.listed.values
    m = term.design(term.listed) @ basis.backend.xp.asarray(time_row)
    deviances = loss.value(x, m) - loss.value(x, loss.best_fit(x))
    top = np.argsort(-deviances)[:_CELLS_NAMED]
    rows = zip(*(to_host(index[top]).tolist() for index in term.listed.coords), strict=True)
    own = zip(to_host(deviances[top]).tolist(), rows, to_host(x[top]).tolist(), to_host(m[top]).tolist(), strict=True)
    sums, cells = zip(*basis.comm.allgather((float(deviances.sum()), list(own))), strict=True)
    return sum(sums) / term.count, sorted((cell for own in cells for cell in own), reverse=True)[:_CELLS_NAMED]


def _score(signs: np.ndarray, recent: np.ndarray) -> float:
    if len(recent) < _FEWEST_TO_COMPARE:
        return 0.0
    usual = np.median(recent, axis=0)
    spreads = np.maximum(_MEDIAN_TO_DEVIATION * np.median(abs(recent - usual), axis=0), _LEAST_SPREADS * abs(usual))
    # An exact fit leaves only rounding error, which is no anomaly.
    return max(float(((signs - usual) / np.maximum(spreads, 1e-9 * usual[-1] + 1e-300)).max()), 0.0)
