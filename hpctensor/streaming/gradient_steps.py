"""Updates the factors by Adam, on a slice's loss and on whatever a history makes of the past."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from hpctensor.streaming.basis import Basis, column_means, extended
from hpctensor.streaming.histories import History
from hpctensor.streaming.terms import Term
from hpctensor.streaming.updater import Seen
from hpctensor.tensor import Array

_MOMENTUM, _SQUARES_MOMENTUM = 0.9, 0.999
# Of its column's mean size: an entry at zero has to move too.
_SMALLEST_REACH = 0.1


class GradientSteps:
    def __init__(self, basis: Basis, history: History, steps: int, rate: float) -> None:
        self._basis, self._history, self._steps, self._rate = basis, history, steps, rate
        self._means = {mode: np.zeros_like(factor) for mode, factor in basis.factors.items()}
        self._squares = {mode: np.zeros_like(factor) for mode, factor in basis.factors.items()}
        self._ages = {mode: np.zeros_like(factor[:, :1]) for mode, factor in basis.factors.items()}

    def prime(self, past: Sequence[Seen]) -> None:
        for seen in past:
            self._history.remember(seen, None)
        for mode in self._basis.positive:
            self._bound(mode)

    def update(self, seen: Seen, terms: Sequence[Term]) -> None:
        basis, reaches = self._basis, {}
        share, caution = self._history.begin(seen)
        for mode, factor in basis.factors.items():
            for moments in (self._means, self._squares, self._ages):
                moments[mode] = extended(moments[mode], len(factor), 0, basis.backend)
            sizes = abs(factor) if mode in basis.positive else 0
            usual = column_means(abs(factor), basis.backend)
            reaches[mode] = self._rate * caution * (sizes + usual * (_SMALLEST_REACH if mode in basis.positive else 1))
        for step in range(self._steps):
            gradients = {mode: basis.backend.zeros(factor.shape) for mode, factor in basis.factors.items()}
            self._history.add_gradient(seen, terms, step, gradients)
            for mode, factor in basis.factors.items():
                gradient = basis.add_up(gradients[mode])
                if basis.ridge or basis.l1:
                    gradient += share * (2 * basis.ridge * factor + basis.l1 * np.sign(factor))
                factor -= reaches[mode] * self._adam(mode, gradient)
                self._bound(mode)
        self._history.remember(seen, terms)

    def freeze(self) -> Any:
        to_host = self._basis.backend.to_host
        adam = [{mode: to_host(rows) for mode, rows in own.items()} for own in (self._means, self._squares, self._ages)]
        return {"adam": adam, "history": self._history.freeze()}

    def thaw(self, frozen: Any) -> None:
        self._means, self._squares, self._ages = (
            {mode: self._basis.on_device(rows) for mode, rows in own.items()} for own in frozen["adam"]
        )
        self._history.thaw(frozen["history"])

    def _adam(self, mode: str, gradient: Array) -> Array:
        mean, square, age = self._means[mode], self._squares[mode], self._ages[mode]
        age += 1
        mean += (1 - _MOMENTUM) * (gradient - mean)
        square += (1 - _SQUARES_MOMENTUM) * (gradient * gradient - square)
        unbias = np.sqrt(1 - _SQUARES_MOMENTUM**age) / (1 - _MOMENTUM**age)
        return unbias * mean / np.sqrt(square + float(np.finfo(mean.dtype).tiny))

    def _bound(self, mode: str) -> None:
        basis = self._basis
        if mode in basis.nonnegative:
            np.maximum(basis.factors[mode], basis.least(mode) if mode in basis.positive else 0, out=basis.factors[mode])
