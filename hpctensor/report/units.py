"""Turns a component's factor entries into the data's own units, such as trips a day, where that has a meaning.

A row's value is what the component adds to the row's total, for counts, sums and sparse tensors; or to its mean, for
means, dense arrays and data that are mostly missing. It is the factor's entry for standardized data and losses that do
not model the mean, and where the component's other modes have mixed signs or a unit would turn the plot over.

A card's totals are all of one tensor: the first that has totals, and in which the component has at least a tenth of its
largest share. A mode that only other tensors count is in percent of the component.
"""

import math
from collections.abc import Iterable, Mapping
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
_SLIGHT = 0.1
"""Times a component's largest share of any tensor."""


@dataclass(frozen=True)
class Unit:
    scale: float = 1.0
    """Positive, so that a plot has the signs of the factor."""
    name: str = ""
    """Empty for bare factor entries."""


@dataclass(frozen=True)
class Units:
    """A row's value is what the component adds to the row's total, or to its mean where values do not add up."""

    model: FittedModel
    sources: Mapping[str, Source]

    def of(self, mode: str, r: int) -> Unit:
        """Returns the mode's unit in component `r`, counted from 0.

        Coupled tensors give a component different totals, so all totals are those of its `counted_in`. A mode that
        only another tensor counts is in percent.
        """
        having = [name for name in self.model.modes if mode in self._modes(name)]
        counted = self.counted_in(r)
        tensor = counted if counted and counted in having else self._not_slight(having, r)[0]
        kind, axis = self._measure(tensor), self._modes(tensor).index(mode)
        sums, magnitudes = self._others(tensor, mode)[:, :, r]
        scale = float(self.model.weights[tensor][r] * sums.prod())
        if not kind or scale <= 0 or not is_one_signed(sums, magnitudes).all():
            return Unit()
        if kind == "total" and tensor != counted:
            own, magnitude = self._sums[tensor][:, axis, r]
            return Unit(100 / own, "% of the component") if own > 0 and is_one_signed(own, magnitude) else Unit()
        if kind == "mean":
            lengths = [len(span) for span in self.model.fitted_to(tensor).spans]
            scale *= lengths[axis] / math.prod(lengths)
        return Unit(scale, self._name(tensor, mode, kind))

    def counted_in(self, r: int) -> str | None:
        """Returns the first tensor whose values add up and in which the component is not slight."""
        return next((name for name in self._not_slight(self.model.modes, r) if self._measure(name) == "total"), None)

    def total(self, tensor: str, r: int) -> float | None:
        """Returns the component's sum over the tensor's cells, unless its terms cancel."""
        sums, magnitudes = self._sums[tensor][:, :, r]
        return float(self.model.weights[tensor][r] * sums.prod()) if is_one_signed(sums, magnitudes).all() else None

    def _not_slight(self, tensors: Iterable[str], r: int) -> list[str]:
        shares = {name: self.model.shares_of(name)[r] for name in tensors}
        return [name for name, share in shares.items() if share >= _SLIGHT * max(shares.values())]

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
