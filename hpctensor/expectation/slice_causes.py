"""The statistics by which a stream tests each slice, their numbers in a result file, and a cause in words."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from enum import IntEnum
from functools import cached_property
from typing import Any

import numpy as np
from scipy.special import ndtr

from hpctensor.io.models.fitted import FittedModel
from hpctensor.labels import Labels
from hpctensor.words import counted

NOTABLE = 2.0
"""The score above which a slice is given a cause."""


class Kind(IntEnum):
    """The kinds of statistic. Result files number the statistics in this order, so a new kind goes at the end."""

    COMPONENT = 0
    """What a component adds to the first tensor."""
    TOTAL = 1
    MISFIT = 2
    """The deviance for each listed cell."""
    CELL = 3
    """The largest deviance of a listed cell."""
    ROW_TOTAL = 4
    """-log p of the row whose total lies furthest from the model's."""
    ROW_CELLS = 5
    """-log p of the row with the most listed cells that the model expects to be zero."""


@dataclass(frozen=True)
class Statistics:
    """Numbers the statistics: one for each component, and then for each other kind one for each tensor."""

    rank: int
    tensors: Sequence[str]

    @cached_property
    def kinds(self) -> np.ndarray:
        return np.repeat(np.arange(len(Kind)), [self.rank] + [len(self.tensors)] * (len(Kind) - 1))

    def of(self, first: Kind, last: Kind | None = None) -> slice:
        """Returns the numbers of one kind, or of all from `first` to `last`."""
        start = self.rank + (first - 1) * len(self.tensors) if first else 0
        return slice(start, self.rank + (last or first) * len(self.tensors))

    def tensor_of(self, statistic: Any) -> Any:
        """Returns the number of the tensor that a statistic is about, for one or for an array. For -1 it is 0."""
        return (statistic >= self.rank) * (statistic - self.rank) % len(self.tensors)

    def describe(self, statistic: int, ratio: float, subject: str) -> str:
        """Returns a cause in words.

        `subject` names the component or the row, for a statistic of one. `ratio` is the statistic over its
        expectation; for `ROW_TOTAL` the row's total over the model's, and for `ROW_CELLS` its number of cells.
        """
        kind = self.kinds[statistic]
        of = f" of {self.tensors[self.tensor_of(statistic)]}" if len(self.tensors) > 1 else ""
        if kind in (Kind.MISFIT, Kind.CELL):
            return (
                f"the {'shape' if kind == Kind.MISFIT else 'worst cell'}{of} is {ratio:.3g} times as far off as usual"
            )
        if kind == Kind.ROW_CELLS:
            return f"{subject} is active where that was not expected, in {counted(int(ratio), 'cell')}{of}"
        if kind != Kind.COMPONENT:
            subject = f"the total{of}" if kind == Kind.TOTAL else f"{subject}{of}"
        if ratio < 0:
            return f"{subject} has turned its sign"
        if not ratio < 1e6:
            return f"{subject} is active, which was not expected"
        return f"{subject} is at {f'{ratio:.0%} of' if ratio < 10 else f'{ratio:,.0f} times'} the expected"


def component_name(number: int, leading: dict[str, Any]) -> str:
    """Names a component by its number, counted from 0, and by the label of its largest row in each mode."""
    return f"component {number + 1} ({', '.join(f'{mode} {label}' for mode, label in leading.items())})"


def described_causes(
    series: Mapping[str, np.ndarray],
    slices: Iterable[int],
    modes: Mapping[str, Sequence[str]],
    largest_rows: Mapping[str, np.ndarray],
    labels: Mapping[str, Labels],
) -> list[str]:
    """Returns the causes of some slices in words, with "" for an ordinary one.

    `series` is a model's `stream`. `largest_rows` has each component's largest row in each mode that is to name it.
    """
    leading = {mode: labels[mode].take(rows).tolist() for mode, rows in largest_rows.items()}
    statistics = Statistics(len(next(iter(leading.values()))), list(modes))
    causes = []
    for number in slices:
        statistic = int(series["sign"][number])
        if statistic < 0 or series["anomaly"][number] <= NOTABLE:
            causes.append("")
            continue
        subject = ""
        if statistics.kinds[statistic] == Kind.COMPONENT:
            subject = component_name(statistic, {mode: own[statistic] for mode, own in leading.items()})
        elif statistics.kinds[statistic] >= Kind.ROW_TOTAL:
            mode = modes[statistics.tensors[statistics.tensor_of(statistic)]][series["row_axis"][number]]
            subject = f"{mode} {labels[mode].item(series['row'][number])}"
        causes.append(statistics.describe(statistic, series["ratio"][number], subject))
    return causes


def recorded_alarms(model: FittedModel) -> dict[str, Any]:
    """Returns what a stream found for each of its slices, as columns. Collective.

    They are `score`, `p_value` (NaN for a slice that was not tested), `cause`, the `tensor` that the cause is about,
    and that tensor's `observed` and `expected` totals.
    """
    assert model.time is not None
    series = model.stream
    statistics = Statistics(model.rank, list(model.modes))
    tensors = statistics.tensor_of(series["sign"])
    others = [mode for mode in model.modes[statistics.tensors[0]] if mode != model.time.mode]
    largest_rows = {mode: abs(model.factors[mode].whole()).argmax(axis=0) for mode in others}
    columns = {
        "score": series["anomaly"],
        "p_value": np.where(series["sign"] >= 0, ndtr(-series["anomaly"]), np.nan),
        "cause": described_causes(series, range(len(tensors)), model.modes, largest_rows, model.labels),
        "tensor": [statistics.tensors[t] for t in tensors],
    }
    for name in ("observed", "expected"):
        # The first tensor's totals are all that some result files have.
        columns[name] = series.get(f"cause_{name}", np.where(tensors == 0, series[name], np.nan))
    return columns
