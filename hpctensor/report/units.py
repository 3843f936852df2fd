"""Turns a component's factor entries into the data's own units, such as trips a day, where that has a meaning."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from hpctensor.backends.base import slices
from hpctensor.config.sources import Source
from hpctensor.cp.ktensor import IMPORTED
from hpctensor.io.models.fitted import FittedModel
from hpctensor.report.attributes import is_one_signed
from hpctensor.tensor import mode_of
from hpctensor.words import shortened

_PERIODS = {"1s": "a second", "1min": "a minute", "1h": "an hour", "1d": "a day", "1w": "a week", "1mo": "a month"}
_NUMBERS_AT_ONCE = 2**20


@dataclass(frozen=True)
class Unit:
    scale: float = 1.0
    name: str = ""
    """Empty for bare factor entries."""


@dataclass(frozen=True)
class Units:
    """A row's value is what the component adds to the row's total, or to its mean where values do not add up."""

    model: FittedModel
    sources: Mapping[str, Source]

    def of(self, mode: str, r: int) -> Unit:
        """Those of the first tensor with the mode in which component `r`, counted from 0, is not slight."""
        shares = {name: self.model.shares_of(name)[r] for name in self.model.modes if mode in self._modes(name)}
        tensor = next(name for name, share in shares.items() if share >= 0.1 * max(shares.values()))
        kind = self._measure(tensor)
        sums, magnitudes = self._others(tensor, mode)[:, :, r]
        scale = float(self.model.weights[tensor][r] * sums.prod())
        if not kind or not scale or not is_one_signed(sums, magnitudes).all():
            return Unit()
        if kind == "mean":
            lengths = [len(span) for span in self.model.fitted_to(tensor).spans]
            scale *= lengths[self._modes(tensor).index(mode)] / math.prod(lengths)
        return Unit(scale, self._name(tensor, mode, kind))

    def masses(self, mode: str) -> np.ndarray:
        """What an entry of 1 in the mode's factor gives each component, in magnitude, with tensors counting alike."""
        masses = np.zeros(self.model.rank)
        for name in self.model.modes:
            if mode in self._modes(name):
                weights = abs(self.model.weights[name].astype(float))
                whole = weights @ self._sums[name][1].prod(axis=0)
                masses += weights * self._others(name, mode)[1].prod(axis=0) / (whole or 1)
        return masses

    def _measure(self, tensor: str) -> str | None:
        """Whether the tensor's values give a `total`, a `mean` or neither."""
        model, source, fitted = self.model, self.sources[tensor], self.model.fitted_to(tensor)
        loss = model.settings.tensors[tensor].loss
        is_standardized = any(keys.standardize for keys in source.table_modes.values())
        if model.status == IMPORTED or not loss.models_mean or is_standardized:
            return None
        statistic, _ = source.statistic
        is_sparse = fitted.nonzeros < math.prod(map(len, fitted.spans)) / 2
        is_countable = statistic in ("count", "sum", "any") if source.table_modes else is_sparse
        return "total" if (is_countable or model.losses[tensor] == "poisson") and fitted.observed >= 0.5 else "mean"

    def _name(self, tensor: str, mode: str, kind: str) -> str:
        source = self.sources[tensor]
        column, keys = source.statistic[1], source.mode_keys.get(mode)
        noun = shortened(column or tensor, 24)
        if kind == "total" and keys and isinstance(keys.every, str) and not getattr(keys, "part", None):
            return f"{'total' if noun == 'x' else noun} {_PERIODS.get(keys.every, f'in {keys.every}')}"
        if len(self.model.modes) > 1 and not column:
            return f"{kind} in {noun}"
        return (
            {"total": "total", "mean": "mean value"}[kind]
            if noun == "x"
            else f"mean {noun}"
            if kind == "mean"
            else noun
        )

    def _modes(self, tensor: str) -> list[str]:
        return list(map(mode_of, self.model.modes[tensor]))

    def _others(self, tensor: str, mode: str) -> np.ndarray:
        return np.delete(self._sums[tensor], self._modes(tensor).index(mode), axis=1)

    @cached_property
    def _sums(self) -> dict[str, np.ndarray]:
        """For each tensor, the sums of its columns and of their magnitudes: 2 x modes x rank."""
        sums = {}
        for name in self.model.modes:
            sums[name] = np.zeros((2, len(self.model.modes[name]), self.model.rank))
            for axis, (mode, span) in enumerate(zip(self._modes(name), self.model.fitted_to(name).spans, strict=True)):
                rows = self.model.factors[mode].whole()[span.start : span.stop]
                for part in slices(len(rows), self.model.rank, _NUMBERS_AT_ONCE):
                    sums[name][:, axis] += rows[part].sum(axis=0, dtype=float), abs(rows[part]).sum(axis=0, dtype=float)
        return sums
