"""Proposes the lengths of a series' seasons. The smoother then weighs them by how well they predict."""

from collections.abc import Sequence

import numpy as np

from hpctensor.times import DAY, MONTHS, SECONDS, counted_in

LONGEST_SEASON = 2016
"""In bins: a week of five minutes."""

_LEAST_RISE = 0.15
"""A peak of the autocorrelation that rises less than this above its trough explains too little to be a season."""
_USUAL_DAYS = 24, 48, 96, 144, 288
"""A day in bins of 60, 30, 15, 10 and 5 minutes."""


def calendar_seasons(every: str | float | None) -> list[int]:
    """The lengths of the day and the week, or for long bins of the year, as numbers of bins of this width."""
    if months := counted_in(MONTHS, str(every)):
        lengths = [12 / months]
    elif seconds := counted_in(SECONDS, str(every)):
        lengths = [DAY / seconds, (52 if seconds == 7 * DAY else 1) * 7 * DAY / seconds]
    else:
        return []
    return [int(length) for length in lengths if length.denominator == 1 and 1 < length <= LONGEST_SEASON]


def seasons_in(series: np.ndarray) -> list[int]:
    """The lags at which the columns' autocorrelation peaks: the clearest, and a divisor and a multiple of that."""
    longest = min(len(series) // 2, LONGEST_SEASON)
    if longest < 2:
        return []
    correlation = _autocorrelation(series)
    lags = np.arange(2, longest + 1)
    # A trend makes every lag correlate, so a peak counts by its rise above the trough before it.
    rise = correlation - np.minimum.accumulate(correlation)
    is_peak = (correlation[lags] > correlation[lags - 1]) & (correlation[lags] >= correlation[lags + 1])
    # This is about the largest of so many sample autocorrelations of white noise.
    noise = (1.6 + 0.35 * np.log(longest)) / np.sqrt(len(series) - lags)
    peaks = lags[is_peak & (rise[lags] > np.maximum(noise, _LEAST_RISE)) & (correlation[lags] > noise / 2)]
    if not len(peaks):
        return []
    overlap = 1 - np.arange(len(correlation)) / len(series)
    clearest = peaks[np.argmax((correlation * overlap)[peaks])]
    divisors = peaks[(clearest % peaks == 0) & (peaks < clearest)]
    others = [divisors[np.argmax((correlation * overlap)[divisors])]] if len(divisors) else []
    # Beside a strong day, a week hardly shows in the hours. It does in the days' sums.
    cycles = series[len(series) % clearest :].reshape(-1, clearest, series.shape[1])
    means = np.nansum(cycles, axis=1) / np.where(np.isnan(cycles).all(axis=1), np.nan, (~np.isnan(cycles)).sum(axis=1))
    others += [clearest * length for length in seasons_in(means)[:1] if clearest * length <= LONGEST_SEASON]
    return sorted(map(int, [clearest, *others]))


def proposed_seasons(series: np.ndarray, calendar: Sequence[int]) -> list[int]:
    """The season lengths worth trying for steps x series: those that they show, and the calendar's that they span."""
    found = seasons_in(series)
    # With no calendar, what looks like a day is likely to have a week, which would take two more to show.
    likely = calendar or [7 * length for length in found if length in _USUAL_DAYS]
    return sorted({*found, *(length for length in likely if length <= len(series))})


def _autocorrelation(series: np.ndarray) -> np.ndarray:
    """The autocorrelation at each lag of the winsorized columns, in a mean that favours those which repeat most."""
    is_known = ~np.isnan(series)
    ordered, last = np.sort(series, axis=0), np.maximum(is_known.sum(axis=0) - 1, 0)
    low, high = (ordered[np.rint(share * last).astype(int), np.arange(len(last))] for share in (0.02, 0.98))
    cut = np.where(is_known, np.clip(series, low, high), 0)
    centred = (cut - cut.sum(axis=0) / (last + 1)) * is_known
    centred *= centred.std(axis=0) > 1e-9 * abs(cut).max(axis=0)
    sums = np.fft.irfft(abs(np.fft.rfft(centred, 2 * len(series), axis=0)) ** 2, axis=0)[: len(series)]
    each = sums / np.maximum(sums[0], 1e-300) / (1 - np.arange(len(series)) / len(series))[:, None]
    weights = np.square(each[1 : len(series) // 2 + 1]).mean(axis=0)
    return each @ weights / max(weights.sum(), 1e-300)
