"""Tests each row of one mode, such as a day or a host, by its totals, its misfits and its component weights."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from hpctensor.analysis.row_measures import Misfits, RowTotals, row_misfits
from hpctensor.analysis.time_modes import Activities, ExpectedRows, expected_rows
from hpctensor.errors import InputError
from hpctensor.expectation.calibration import (
    RESOLUTION,
    Residuals,
    combined,
    heavy_tailed,
    normal_score,
    quantile,
    size_p_values,
    stratified,
    two_sided,
)
from hpctensor.expectation.slice_causes import NOTABLE, Kind, Statistics, component_name
from hpctensor.io.models.fitted import FittedModel
from hpctensor.observations import Observations
from hpctensor.parallel.communicator import Communicator
from hpctensor.tensor import axes_of


def tested_rows(model: FittedModel, mode: str, data: Mapping[str, Observations], comm: Communicator) -> dict[str, Any]:
    """The columns `p_value` (NaN if untested), `tensor`, `observed`, `expected` and `cause`, by row. Collective.

    `data` has those of the mode's tensors whose data are at hand. One that has the mode twice is tested in both.
    """
    uses = [(name, axis) for name, modes in model.modes.items() for axis, each in enumerate(modes) if each == mode]
    totals, misfits = [], []
    for name, axis in uses:
        totals.append(RowTotals.measured(data[name], axis) if name in data else RowTotals.stored(model, name, mode))
        misfits.append(row_misfits(data[name], axis, totals[-1]) if name in data else None)
    # One process decides, since another's rounding could choose another season.
    with comm.agreement():
        columns = _tested(model, mode, uses, totals, misfits) if comm.is_root else {}
    return comm.broadcast(columns)


def _tested(
    model: FittedModel,
    mode: str,
    uses: list[tuple[str, int]],
    totals: list[RowTotals],
    misfits: list[Misfits | None],
) -> dict[str, Any]:
    tensors, count = [name for name, _ in uses], len(model.labels[mode])
    statistics = Statistics(model.rank, axes_of(tensors, ", use "))
    of_components, of_totals, of_misfits = (statistics.of(kind) for kind in (Kind.COMPONENT, Kind.TOTAL, Kind.MISFIT))
    p_values, ratios = np.full((2, of_misfits.stop, count), np.nan)
    sources = statistics.tensor_of(np.arange(of_misfits.stop))
    observed = np.array([own.observed for own in totals])

    if sequence := expected_rows(model, mode, tensors, totals):
        expected = compared = np.array([each.mean for each in sequence.totals])
        for own, (mean, inflation), p in zip(totals, sequence.totals, p_values[of_totals], strict=True):
            value, variance = own.noise.residuals(own.observed, mean, own.cells)
            sizes = mean if own.noise.is_positive else own.cells
            p[:] = stratified(two_sided, Residuals(value / np.sqrt(inflation), variance), sizes)
        p_values[of_components] = _component_p_values(sequence, totals)
        ratios[of_components] = _ratios(sequence.activities.values, sequence.weights.mean).T
        sources[of_components] = sequence.activities.sources
    elif any(misfits) or Activities.of(model, mode, tensors, totals).are_near():
        expected = np.array([own.modelled for own in totals])
        compared = np.array([own.over_observed_cells(quantile(own.completed, 0.5)) for own in totals])
        for own, median, p in zip(totals, compared, p_values[of_totals], strict=True):
            p[:] = size_p_values(own.noise.residuals(own.over_observed_cells(own.completed), median, own.cells))
    else:
        raise InputError(f"The rows of {mode} can be judged only by their data, and the model has none. Give them.")
    ratios[of_totals] = _ratios(observed, compared)
    for statistic, misfit in enumerate(misfits, of_misfits.start):
        if misfit:
            p_values[statistic], ratios[statistic] = misfit

    p_value, deciding = combined(p_values[of_components].T, p_values[of_totals].T, p_values[of_misfits].T)
    rows = np.arange(count)
    source = np.where(deciding < 0, 0, sources[deciding])
    total_statistic = of_totals.start + source
    # A total and a component often move together. The component is the cause if it has moved over twice as far.
    component = np.nan_to_num(p_values[of_components], nan=1).argmin(axis=0)
    is_apart = _ratios(ratios[total_statistic, rows] - 1, ratios[component, rows] - 1) < 1 / 2
    is_apart &= (normal_score(p_values[component, rows]) > NOTABLE) & (sources[component] == source)
    is_apart |= np.isnan(p_values[total_statistic, rows])
    deciding = np.where(deciding < of_misfits.start, np.where(is_apart, component, total_statistic), deciding)
    is_notable = normal_score(p_value) > NOTABLE
    expected = np.where(is_notable & (deciding == total_statistic), compared, expected)[source, rows]
    observed = observed[source, rows]

    names = [_component_name(model, tensors[t], mode, r) for r, t in enumerate(sources[of_components])]
    causes = np.full(count, "", object)
    shares = _ratios(observed, expected)
    for row in np.flatnonzero(is_notable):
        statistic = deciding[row]
        causes[row] = statistics.describe(statistic, ratios[statistic, row], names[statistic % model.rank])
        if statistic != total_statistic[row] and not np.isnan(shares[row]):
            causes[row] += "; " + statistics.describe(total_statistic[row], shares[row], "")
    tensor = np.array(tensors, object)[source]
    return {"p_value": p_value, "tensor": tensor, "observed": observed, "expected": expected, "cause": causes}


def _component_p_values(sequence: ExpectedRows, totals: list[RowTotals]) -> np.ndarray:
    """Rank x rows.

    Nonnegative components are tested one by one. Signed ones can cancel and mix, so a row has one test: of the
    distance between its slice and the expected one. It is put down to the component that is furthest off.
    """
    activities, (expected, inflation) = sequence.activities, sequence.weights
    changes = (activities.values - expected) / np.sqrt(inflation)
    p_values = np.full(changes.T.shape, np.nan)
    if activities.is_positive:
        collinearity = np.linalg.inv(activities.cosines + RESOLUTION**2 * np.eye(len(p_values))).diagonal()
        for r, t in enumerate(activities.sources):
            noise = totals[t].noise
            value, variance = noise.residuals(activities.values[:, r], expected[:, r], totals[t].cells)
            value /= np.sqrt(inflation[:, r])
            # Components that overlap trade events. So a weight may have the variance of the row's whole total, times
            # its variance inflation factor.
            least = np.square(_ratios(value, changes[:, r])) * noise.size * sequence.totals[t].mean * collinearity[r]
            tested = Residuals(value, np.fmax(variance, least))
            p_values[r] = stratified(two_sided, tested, expected[:, r], (Residuals(value, variance), expected[:, r]))
        return p_values
    sizes = activities.norms(expected)
    usual = quantile(sizes, 0.5)
    # Noise grows with the size of nonnegative data, and an empty row still has some.
    scales = sizes + usual / 10 if all(own.noise.is_positive for own in totals) else usual
    distances = _ratios(activities.norms(changes), scales)
    reference = Residuals(distances, np.full(len(sizes), RESOLUTION**2))
    # One event in a cell that has a component to itself moves the slice by that event's size.
    event = max(own.noise.size * own.noise.is_positive for own in totals)
    tested = Residuals(distances, reference.variance + np.square(_ratios(event, scales)))
    p_value = stratified(heavy_tailed, tested, sizes, (reference, sizes))
    p_values[np.nan_to_num(abs(changes)).argmax(axis=1), np.arange(len(sizes))] = p_value
    return p_values


def _ratios(observed: Any, expected: np.ndarray) -> np.ndarray:
    with np.errstate(all="ignore"):
        return np.divide(observed, expected)


def _component_name(model: FittedModel, tensor: str, mode: str, r: int) -> str:
    others = [other for other in model.modes[tensor] if other != mode]
    leading = {other: model.labels[other].item(abs(model.factors[other].whole()[:, r]).argmax()) for other in others}
    return component_name(r, leading)
