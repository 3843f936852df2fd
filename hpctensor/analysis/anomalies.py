"""Lists the rows of a mode, or the combinations of rows in several, by how unusual they are."""

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from numbers import Real
from typing import Any

import numpy as np
import polars as pl

from hpctensor.analysis.arguments import as_list, checked_mode
from hpctensor.analysis.data import observe_all
from hpctensor.analysis.group_tests import MOST_LISTED, tested_groups
from hpctensor.analysis.row_measures import RowTotals
from hpctensor.analysis.row_tests import tested_rows
from hpctensor.analysis.time_modes import expected_rows, is_time
from hpctensor.cp.ktensor import FORECAST
from hpctensor.errors import InputError, by_front_end
from hpctensor.expectation.calibration import FEWEST_RESIDUALS, normal_score
from hpctensor.expectation.slice_causes import NOTABLE, Kind, Statistics, recorded_alarms
from hpctensor.io.models.fitted import FittedModel
from hpctensor.labels import Labels, label_series
from hpctensor.observations import Observations
from hpctensor.parallel.communicator import Communicator
from hpctensor.tensor import axes_of
from hpctensor.words import HIDDEN

_COLUMNS = "score", "p_value", "observed", "expected", "q_value", "cause", "tensor"


def anomalies(
    model: FittedModel,
    mode: str | Sequence[str] | None,
    data: Any,
    fdr: float | None,
    settings: Mapping[str, Any],
    comm: Communicator,
    hidden: Collection[str] = (),
) -> pl.DataFrame:
    """Returns the labels and then `_COLUMNS`, highest score first. No cause names a `hidden` mode's row. Collective."""
    modes = _checked_modes(model, mode)
    if fdr is not None and not (isinstance(fdr, Real) and 0 < fdr <= 1):
        raise InputError(f"The false discovery rate is a share above 0, such as 0.05, not {fdr!r}.")
    model = model.gathered().expanded()
    tensors = [name for name, own in model.modes.items() if Counter(modes) <= Counter(own)]
    if not tensors:
        raise InputError(f"No tensor has the modes {', '.join(modes)} together. Choose from the modes of one.")
    if len(modes) > 1:
        frame, tests = _groups(model, modes, _observed(model, tensors, data, settings, comm), comm)
    else:
        [mode] = modes
        masks = {name: Labels(np.full(len(model.labels[name]), HIDDEN, object)) for name in hidden}
        masked = replace(model, labels=model.labels | masks)
        if "sign" in model.stream and model.time and model.time.mode == mode and comm.broadcast(data is None):
            columns = recorded_alarms(masked)
        else:
            columns = tested_rows(masked, mode, _observed(model, tensors, data, settings, comm), comm)
        frame = _frame([label_series("label", model.labels[mode].gather())], columns)
        tests = frame["p_value"].count()
    frame = _with_q_values(frame, tests)
    frame = frame.head(MOST_LISTED) if len(modes) > 1 else frame
    return frame if fdr is None else frame.filter(pl.col("q_value") <= fdr)


def _observed(
    model: FittedModel, tensors: list[str], data: Any, settings: Mapping[str, Any], comm: Communicator
) -> dict[str, Observations]:
    """Returns the tensors' data beside the model. The null distributions hold for cells that count alike."""
    found = observe_all(model, tensors, data, settings, comm)
    for name in (name for name, observations in found.items() if observations.tensor.is_weighted):
        how = by_front_end("--set cell_weights=null", "cell_weights=None")
        raise InputError(
            f"anomalies cannot use the cell_weights of {name}. To count all cells alike, pass {how}, "
            "or for a tensor file give data that have none."
        )
    return found


def _checked_modes(model: FittedModel, mode: Any) -> list[str]:
    if model.status == FORECAST:
        raise InputError("A forecast has no data to be surprised by. Ask the model that it was made from.")
    given = [model.time.mode] if model.time and mode is None else as_list(mode) or [None]
    modes = [checked_mode(model, each, "whose rows to score") for each in given]
    if (rows := np.prod([float(len(model.labels[each])) for each in modes])) < FEWEST_RESIDUALS:
        subject = f"Mode {modes[0]} has {rows:.0f} rows" if len(modes) == 1 else f"These modes make {rows:.0f} groups"
        raise InputError(f"{subject}, and it takes {FEWEST_RESIDUALS} to tell what is usual.")
    return modes


def _groups(
    model: FittedModel, modes: list[str], data: Mapping[str, Observations], comm: Communicator
) -> tuple[pl.DataFrame, float]:
    """The most unusual combinations in each tensor, and how many there are in all."""
    if not data:
        raise InputError("Combinations of rows can be judged only by their data, and the model has none. Give them.")
    statistics = Statistics(model.rank, list(data))
    names = [f"{name}_label" if name in _COLUMNS else name for name in axes_of(modes, "_")]
    frames, tests = [], 0.0
    for number, (tensor, observations) in enumerate(data.items()):
        axes = [axes_of(model.modes[tensor]).index(axis) for axis in axes_of(modes)]
        found = tested_groups(observations, axes, _sequence_among(model, observations, axes))
        with np.errstate(all="ignore"):
            ratios = found.observed / found.expected
        statistic = statistics.of(Kind.TOTAL).start + number
        is_notable = normal_score(found.p_value) > NOTABLE
        causes = [
            statistics.describe(statistic, ratio, "") if is_it else ""
            for ratio, is_it in zip(ratios, is_notable, strict=True)
        ]
        labels = [
            label_series(name, model.labels[mode].take(rows))
            for name, mode, rows in zip(names, modes, found.coords, strict=True)
        ]
        columns = {"p_value": found.p_value, "observed": found.observed, "expected": found.expected}
        frames.append(_frame(labels, columns | {"cause": causes, "tensor": [tensor] * len(causes)}))
        tests += found.tests
    return pl.concat(frames), tests


def _sequence_among(model: FittedModel, observations: Observations, axes: list[int]) -> tuple[int, np.ndarray] | None:
    """The axis that is time, or else the last whose rows are a sequence, with its expected factor. Collective."""
    name, comm = observations.tensor.name, observations.comm
    modes = model.modes[name]
    for axis in sorted(axes, key=lambda n: (is_time(model, modes[n]), n), reverse=True):
        totals = RowTotals.measured(observations, axis)
        found = expected_rows(model, modes[axis], [name], [totals]) if comm.is_root else None
        if (factor := comm.broadcast(found.factor if found else None)) is not None:
            return axis, factor
    return None


def _frame(labels: list[pl.Series], columns: Mapping[str, Any]) -> pl.DataFrame:
    numbers = {"score": normal_score(columns["p_value"])} | {
        name: columns[name] for name in ("score", "p_value", "observed", "expected") if name in columns
    }
    values = [pl.Series(name, own, pl.Float64).fill_nan(None) for name, own in numbers.items()]
    texts = [pl.Series(name, list(columns[name]), pl.String) for name in ("cause", "tensor")]
    return pl.DataFrame([*labels, *values, *texts])


def _with_q_values(frame: pl.DataFrame, tests: float) -> pl.DataFrame:
    """Sorts it, and adds Benjamini and Hochberg's q-values for so many tests, of which it has the least p-values."""
    rates = pl.col("p_value") * tests / pl.col("p_value").cum_count()
    frame = frame.sort("score", descending=True, maintain_order=True)
    frame = frame.with_columns(q_value=rates.cum_min(reverse=True).clip(upper_bound=1).fill_null(1))
    return frame.select(*frame.columns[: -len(_COLUMNS)], *_COLUMNS).with_columns(pl.col("p_value").fill_null(1))
