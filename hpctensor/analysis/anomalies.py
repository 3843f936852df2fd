"""Scores the rows of a mode, such as days or stations, against what the other rows lead one to expect."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import polars as pl
from scipy.special import ndtr
from scipy.stats import false_discovery_control

from hpctensor.analysis.row_measures import fitted_measures, observed_measures, recorded_losses, sizes_of
from hpctensor.cp.ktensor import FORECAST
from hpctensor.errors import InputError, argument
from hpctensor.expectation.seasons import calendar_seasons, has_memory, proposed_seasons
from hpctensor.expectation.smoothing import smoothed
from hpctensor.expectation.surprise import Measures, Noise, Signs, Verdicts, component_name, explain
from hpctensor.io.models.fitted import FittedModel
from hpctensor.labels import label_series
from hpctensor.objective.losses import Loss
from hpctensor.parallel.communicator import Communicator

_FEWEST_ROWS = 6
_ROWS_OF_LIKE_SIZE = 200
# Of the median: if rows differ by more than this, a row's size is its own affair.
_MOST_VARIATION = 1.0


def anomalies(
    model: FittedModel,
    mode: str | None,
    data: Any,
    fdr: float | None,
    settings: Mapping[str, Any],
    comm: Communicator,
) -> pl.DataFrame:
    """`label`, `score`, `p_value`, `observed`, `expected`, `q_value` and `cause`, highest first. Collective."""
    mode = _checked_mode(model, mode)
    if fdr is not None and not 0 < fdr <= 1:
        raise InputError(f"The false discovery rate is a share above 0, such as 0.05, not {fdr}.")
    model = model.gathered()
    tensors = [name for name, modes in model.modes.items() if mode in modes]
    if "sign" in model.stream and model.time and model.time.mode == mode and comm.broadcast(data is None):
        verdicts = Verdicts(*(model.stream[name] for name in ("anomaly", "sign", "ratio")))
        observed, expected = model.stream["observed"], model.stream["expected"]
    else:
        losses = recorded_losses(model, tensors, settings, comm)
        measures = observed_measures(model, mode, tensors, data, settings, comm) or fitted_measures(model, mode, losses)
        found: Any = _judged(model, mode, losses, measures) if comm.is_root else None
        verdicts, expected = comm.broadcast(found and found[:2])
        observed = measures.total[:, 0]
        if (verdicts.sign < 0).all() and np.isnan(measures.listed).all():
            raise InputError(f"The rows of {mode} can be judged only by their data, and the model has none. Give them.")
    frame = _frame(model, mode, tensors, verdicts, observed, expected)
    return frame if fdr is None else frame.filter(pl.col("q_value") <= fdr)


def _checked_mode(model: FittedModel, mode: str | None) -> str:
    if model.status == FORECAST:
        raise InputError("A forecast has no data to be surprised by. Ask the model that it was made from.")
    mode = mode or (model.time.mode if model.time else None)
    if mode is None or mode not in model.factors:
        cause = (
            f"Say whose rows to score, with {argument('mode')}" if mode is None else f'The model has no mode "{mode}"'
        )
        raise InputError(f"{cause}. Choose from {', '.join(model.factors)}.")
    if (rows := len(model.labels[mode])) < _FEWEST_ROWS:
        raise InputError(f"Mode {mode} has {rows} rows, and it takes {_FEWEST_ROWS} to tell what is usual.")
    return mode


def expected_rows(model: FittedModel, mode: str, settings: Mapping[str, Any], comm: Communicator) -> np.ndarray:
    """A gathered model's factor as the other rows lead one to expect it, and as it is where they do not. Collective."""
    if len(model.labels[mode]) < _FEWEST_ROWS:
        return model.factors[mode].whole()
    losses = recorded_losses(model, [name for name, modes in model.modes.items() if mode in modes], settings, comm)
    found: Any = _judged(model, mode, losses, fitted_measures(model, mode, losses))[2] if comm.is_root else None
    return comm.broadcast(found)


def _judged(
    model: FittedModel, mode: str, losses: Mapping[str, Loss], measures: Measures
) -> tuple[Verdicts, np.ndarray, np.ndarray]:
    """The verdicts, the first tensor's expected totals, and the expected factor."""
    first, factor = next(iter(losses)), model.factors[mode].whole()
    sizes = sizes_of(model, first, mode, losses[first].nonnegative)
    signs = Signs(model.rank, list(losses.values()), bool((factor * sizes >= 0).all()))
    series, usual = signs.series(factor * sizes, measures), np.zeros(factor.shape)
    series[np.ix_(_is_thin(measures, factor), signs.kinds < 2)] = np.nan
    time = model.time if model.time and model.time.mode == mode else None
    kind = model.labels[mode].kind()
    if time or kind == "times" or (kind == "numbers" and has_memory(series[:, signs.kinds < 2])):
        groups, expect = (
            [np.arange(len(series))],
            _from_neighbours(signs, calendar_seasons(time.every if time else None)),
        )
    else:
        by_size = np.argsort(np.nansum(measures.listed, axis=1), kind="stable")
        groups, expect = np.array_split(by_size, max(len(series) // _ROWS_OF_LIKE_SIZE, 1)), _from_peers(signs, series)
    verdicts, totals = np.zeros((3, len(series))), np.zeros(len(series))
    for rows in groups:
        own = Measures(*(each[rows] for each in measures))
        expected = expect(series[rows], own)
        verdicts[:, rows] = signs.judge(
            series[rows], expected, own, Noise.of(series[rows], expected, signs.is_positive)
        )
        totals[rows] = expected[:, signs.rank] * own.exposure[:, 0]
        usual[rows] = expected[:, : signs.rank] / np.where(sizes == 0, np.nan, sizes)
    totals = np.where(np.isnan(totals) & signs.losses[0].models_mean, factor @ sizes_of(model, first, mode), totals)
    return Verdicts(*verdicts), totals, np.where(np.isnan(usual), factor, usual)


def _is_thin(measures: Measures, factor: np.ndarray) -> np.ndarray:
    """The rows that lack so many cells, beside the others, that their weights come from the fit's prior."""
    if np.isnan(measures.listed).all():
        return np.isnan(measures.total).all(axis=1) & ~factor.any(axis=1)
    exposure = np.where(np.isnan(measures.total), 0, np.nan_to_num(measures.exposure, nan=1.0)).max(axis=1)
    return exposure <= np.median(exposure) / 2


def _from_neighbours(signs: Signs, calendar: list[int]) -> Any:
    def expect(series: np.ndarray, _: Measures) -> np.ndarray:
        """The mean of what the rows before lead one to expect, and the rows after. Near an end, one counts more."""
        seasons = proposed_seasons(series[:, signs.kinds < 2], calendar)
        smoother, forward = smoothed(series, signs.is_positive, seasons)
        backward = smoothed(series[::-1], signs.is_positive, seasons)[1][::-1]
        season = smoother.season_in_use()
        # A season has to come round twice before it has proved itself.
        experience = np.minimum((np.arange(len(series))[:, None] + 1) / max(4 * season, 10), 1) ** 6
        sides = np.array([forward, backward])
        weights = np.array([experience, experience[::-1]]) * ~np.isnan(sides)
        with np.errstate(invalid="ignore"):
            return (weights * np.nan_to_num(sides)).sum(axis=0) / weights.sum(axis=0)

    return expect


def _from_peers(signs: Signs, everyone: np.ndarray) -> Any:
    usual = np.full(everyone.shape[1], np.nan)
    for sign in np.flatnonzero((signs.kinds < 2) & ~np.isnan(everyone).all(axis=0)):
        low, median, high = np.nanquantile(everyone[:, sign], [0.1, 0.5, 0.9])
        usual[sign] = median if high - low < _MOST_VARIATION * abs(median) else np.nan

    def expect(series: np.ndarray, measures: Measures) -> np.ndarray:
        """The median row where rows are alike; and the misfits that go with a row's size."""
        expected = np.tile(usual, (len(series), 1))
        with np.errstate(divide="ignore"):
            sizes = np.tile(np.log(measures.size), 2)
        for sign, size in zip(np.flatnonzero(signs.kinds >= 2), sizes.T, strict=True):
            expected[:, sign] = _resistant_curve(size, series[:, sign])
        return expected

    return expect


def _resistant_curve(x: np.ndarray, y: np.ndarray) -> np.ndarray:
    """At each `x`, a broken line through the medians of groups of neighbours, which outliers do not bend."""
    known = np.flatnonzero(np.isfinite(x + y))
    if len(known) < _FEWEST_ROWS:
        return np.full(len(x), np.nan)
    groups = np.array_split(known[np.argsort(x[known], kind="stable")], min(max(len(known) // 7, 2), 12))
    xs, ys = np.array([(np.median(x[group]), np.median(y[group])) for group in groups]).T
    slopes = np.diff(ys) / np.maximum(np.diff(xs), 1e-9)
    # Beyond the ends its course is a guess, so it takes the highest that the two nearest pieces suggest.
    low, high = np.clip(-slopes[:2].min(), 0, 1), np.clip(slopes[-2:].max(), 0, 1)
    with np.errstate(invalid="ignore"):
        return np.interp(x, xs, ys) + low * np.maximum(xs[0] - x, 0) + high * np.maximum(x - xs[-1], 0)


def _frame(
    model: FittedModel, mode: str, tensors: list[str], verdicts: Verdicts, observed: np.ndarray, expected: np.ndarray
) -> pl.DataFrame:
    others = [other for other in model.modes[tensors[0]] if other != mode]
    leading = {other: model.labels[other].take(abs(model.factors[other].whole()).argmax(axis=0)) for other in others}
    names = [component_name(r, {other: labels.item(r) for other, labels in leading.items()}) for r in range(model.rank)]
    is_judged = verdicts.sign >= 0
    p, q = np.where(is_judged, ndtr(-verdicts.score), 1.0), np.ones(len(is_judged))
    q[is_judged] = false_discovery_control(p[is_judged])
    causes = [explain(each, names.__getitem__, model.rank, tensors) for each in zip(*verdicts, strict=True)]
    columns = {"score": verdicts.score, "p_value": p, "observed": observed, "expected": expected, "q_value": q}
    frame = pl.DataFrame({"label": label_series(mode, model.labels[mode].gather()), **columns, "cause": causes})
    return frame.fill_nan(None).sort("score", descending=True, maintain_order=True)
