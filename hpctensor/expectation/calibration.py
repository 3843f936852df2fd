"""P-values whose null distribution comes from a model's sampling noise and from the bulk of the data.

Each statistic is turned into a residual r, with the variance v that sampling alone would give it. Real data vary more
than that. The excess is taken to be logistic, and its scale b is estimated from the bulk of comparable residuals (an
empirical null; Efron, JASA 2004). The residual that has the standard normal score w is then

    (r - center)^2 = v w^2 + b^2 (8 w^2 / pi + w^4 / 4).

The bracket is the square of logit(Phi(w)): its first term is exact for small w, and its second for large w. So data
that follow the model get the model's tails, and others get exponential tails, which on a logarithm are a power law's.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
from scipy.special import gammainc, gammaln, ndtri, stdtr, xlogy

BULK = 0.85
"""The quantile at which the null is matched to the data, so 15% may be outliers on each side. For normal data the
distance from the median to this quantile is close to the most efficient such measure of scale."""

FEWEST_RESIDUALS = int(1 / (1 - BULK))
"""With fewer, the `BULK` quantile would be the largest residual."""

RESOLUTION = 1e-3
"""A relative difference that a fit's tolerance can leave. No residual is taken to be more precise than this."""

_SMALLEST_STRATUM = round(3 / (1 - BULK))
"""It has three residuals above its `BULK` quantile."""

LARGE_SAMPLE = 200
"""So many values give a scale to about a tenth, which is all that an estimate here needs."""

_SMALLEST_P = np.finfo(float).tiny


class Residuals(NamedTuple):
    """Two arrays of one shape. NaN marks a statistic that is unknown."""

    value: np.ndarray
    variance: np.ndarray
    """The part of the value's variance that the model's sampling noise accounts for."""

    def negated(self) -> "Residuals":
        """The residuals whose upper tail is the lower tail of these."""
        return Residuals(-self.value, self.variance)

    def at(self, index: Any) -> "Residuals":
        return Residuals(self.value[index], self.variance[index])


def total_residuals(
    observed: np.ndarray, expected: np.ndarray, is_positive: Any, is_count: Any, given_any: bool = False
) -> Residuals:
    """Compare totals with their expectations. The two flags are booleans, or arrays of them that broadcast.

    Signed totals are subtracted. Those that cannot be negative are divided, and a ratio t gives log(t) above 1 and
    3 (t^(1/3) - 1) below, which is finite for a total of 0 (Wilson and Hilferty). The variance of a count is such
    that value / sqrt(variance) is the normal score of its Poisson mid-p-value.

    With `given_any`, only nonzero totals were selected, so a count is compared with the zero-truncated Poisson law.
    """
    with np.errstate(all="ignore"):
        chance_of_any = np.where(np.logical_and(is_count, given_any), -np.expm1(-expected), 1.0)
        half_event = 0.5 * np.asarray(is_count)
        ratio = (observed + half_event) / (expected / chance_of_any + half_event)
        ratio = np.where(observed == expected, 1.0, np.minimum(ratio, 1 / np.finfo(float).eps))
        relative = np.where(ratio > 1, np.log(ratio), 3 * (np.cbrt(ratio) - 1))
        value = np.where(is_positive, relative, observed - expected)
        score = _poisson_score(observed, expected, chance_of_any)
        # Near the mean the two may differ in sign, and their ratio is that of the delta method.
        sampling = np.where(score * np.sign(value) > 1, np.square(value / score), 1 / (expected + 0.5))
        least = np.square(RESOLUTION * np.where(is_positive, 1.0, expected))
    return Residuals(value, np.where(is_count, sampling, 0.0) + least)


def _poisson_score(count: np.ndarray, mean: np.ndarray, chance_of_any: np.ndarray) -> np.ndarray:
    """The normal score of a count's mid-p-value. Where that underflows, it is the signed root of the deviance."""
    mid_p = gammainc(count + 1, mean) + np.exp(xlogy(count, mean) - mean - gammaln(count + 1)) / 2
    below = np.where(mid_p < 1 - RESOLUTION**3, 1 - mid_p, 0)
    score = np.where(count > mean, -ndtri(mid_p / chance_of_any), ndtri(below))
    root_deviance = np.sign(count - mean) * np.sqrt(2 * (xlogy(count, count / mean) - count + mean))
    return np.where(np.isfinite(score), score, root_deviance)


def misfit_residuals(deviance: np.ndarray, expected: np.ndarray, freedom: Any) -> Residuals:
    """Compare deviances with their expectations, as multiples of chi-squares with these degrees of freedom.

    The value is log(deviance / expected). Its variance is 2 / freedom, which errs on the safe side in the upper tail.
    """
    with np.errstate(all="ignore"):
        value = np.log(np.maximum(deviance / expected, RESOLUTION))
        variance = np.broadcast_to(2 / np.asarray(freedom, float) + RESOLUTION**2, value.shape)
    return Residuals(np.where(np.isfinite(value), value, np.nan), variance)


@dataclass(frozen=True)
class EmpiricalNull:
    """The upper tail of ordinary residuals. Each field has an entry for each statistic."""

    center: np.ndarray
    excess: np.ndarray
    """b^2, in the formula above."""
    count: np.ndarray
    """How many residuals it was estimated from."""

    @classmethod
    def fit(cls, reference: Residuals) -> "EmpiricalNull":
        """Estimate it along the first axis, from residuals of which most are ordinary.

        Each residual is given the b^2 that would put it at the `BULK` quantile, and b^2 is that quantile of those.
        Neither it nor the center goes below 0, so the null is never narrower than the model's own.
        """
        center = np.maximum(quantile(reference.value, 0.5), 0)
        square = ndtri(BULK) ** 2
        beyond_noise = np.square(np.maximum(reference.value - center, 0)) / square - reference.variance
        excess = np.maximum(quantile(beyond_noise, BULK), 0) / (8 / np.pi + square / 4)
        return cls(center, excess, np.count_nonzero(~np.isnan(beyond_noise), axis=0))

    def scores(self, residuals: Residuals) -> np.ndarray:
        """The normal score w of each residual, or NaN where it or the null is unknown."""
        distance = residuals.value - self.center
        linear = residuals.variance + 8 / np.pi * self.excess + _SMALLEST_P
        with np.errstate(all="ignore"):
            square = 2 * distance**2 / (linear + np.hypot(linear, np.sqrt(self.excess) * distance))
        return np.where(self.count >= FEWEST_RESIDUALS, np.sign(distance) * np.sqrt(square), np.nan)

    def limit(self, score: float, variance: np.ndarray) -> np.ndarray:
        """The residual that has this positive normal score, given its sampling variance. It inverts `scores`."""
        square = variance * score**2 + self.excess * (8 / np.pi * score**2 + score**4 / 4)
        return np.where(self.count >= FEWEST_RESIDUALS, self.center + np.sqrt(square), np.nan)

    def p_values(self, residuals: Residuals) -> np.ndarray:
        """The chance of a residual as high as each. Student's t allows for the null's being an estimate.

        A scale from two quantiles of n normal values has the relative variance 2.1 / n, as a standard deviation with
        n / 4 degrees of freedom has. The model's own noise, which is a floor, adds a few.
        """
        return stdtr(np.minimum(self.count - 1, FEWEST_RESIDUALS + self.count / 4), -self.scores(residuals))


def one_sided(residuals: Residuals, reference: Residuals) -> np.ndarray:
    """The p-value of each residual as a rise, under a null that is fitted to `reference`."""
    return EmpiricalNull.fit(reference).p_values(residuals)


def two_sided(residuals: Residuals, reference: Residuals) -> np.ndarray:
    """The p-value of each residual as a rise or as a drop. Each side has a null of its own, fitted to `reference`."""
    rise = one_sided(residuals, reference)
    drop = one_sided(residuals.negated(), reference.negated())
    return np.minimum(2 * np.minimum(rise, drop), 1)


def stratified(
    test: Callable[[Residuals, Residuals], np.ndarray],
    residuals: Residuals,
    sizes: np.ndarray,
    reference: tuple[Residuals, np.ndarray] | None = None,
    enough: int = _SMALLEST_STRATUM,
) -> np.ndarray:
    """Apply a test such as `two_sided` to a vector of residuals, each against those of about its size.

    Quiet rows and busy ones vary differently. From the largest down, a stratum spans a factor of 4 in size, over
    which a count's deviation doubles. It spans more until it has as many members as all above it, or `enough`.
    `reference` has the residuals and sizes that the nulls are fitted to, by default the same.
    """
    known, known_sizes = reference or (residuals, sizes)
    is_known = ~np.isnan(known.value + known_sizes)
    ordered = np.sort(known_sizes[is_known])
    edges: list[float] = []
    top = len(ordered)
    while top >= 2 * (members := min(max(len(ordered) - top, _SMALLEST_STRATUM), enough)):
        edge = min(ordered[top - 1] / 4, ordered[top - members])
        top = int(np.searchsorted(ordered, edge))
        if top >= members:
            edges.insert(0, edge)
    strata = np.searchsorted(edges, sizes, "right")
    known_strata = np.where(is_known, np.searchsorted(edges, known_sizes, "right"), -1)
    p_values = np.full(len(sizes), np.nan)
    for stratum in range(len(edges) + 1):
        p_values[strata == stratum] = test(residuals.at(strata == stratum), known.at(known_strata == stratum))
    return p_values


def heavy_tailed(residuals: Residuals, reference: Residuals) -> np.ndarray:
    """`one_sided`, for a statistic whose noise the fit's loss does not describe.

    The tail of its excess is exponential from the median on, as a power law's logarithm is. For the same quantile q,
    its scale is logit(q) / -log(2 (1 - q)) times the logistic's.
    """
    null = EmpiricalNull.fit(reference)
    widening = np.log(BULK / (1 - BULK)) / np.log(2 * (1 - BULK))
    return replace(null, excess=null.excess * widening**2).p_values(residuals)


def size_p_values(residuals: Residuals) -> np.ndarray:
    """Two-sided p-values for the totals of rows that may differ in size by nature, from their ratios to the median.

    Sampling noise explains none of that spread. The upper tail is that of a power law through the largest rows.
    """
    known = np.sort(residuals.value[~np.isnan(residuals.value)])
    largest = known[-2 * LARGE_SAMPLE :]
    rise = heavy_tailed(residuals, Residuals(largest, np.zeros_like(largest))) * len(largest) / max(len(known), 1)
    rise = np.where(residuals.value > quantile(largest, 0.5), rise, 1)
    drop = one_sided(residuals.negated(), Residuals(-known, np.zeros_like(known)))
    return np.minimum(2 * np.minimum(rise, drop), 1)


def detrended(residuals: Residuals, log_sizes: np.ndarray) -> Residuals:
    """Misfit residuals less the level that is usual at their rows' sizes.

    That level is a broken line through the medians of groups of like size, which are smallest at the two ends. Past
    the last it rises in proportion to the size, which is the fastest that multiplicative noise can make it.
    """
    known = np.flatnonzero(np.isfinite(residuals.value + log_sizes))
    if len(known) < FEWEST_RESIDUALS:
        return Residuals(np.full_like(log_sizes, np.nan), residuals.variance)
    known = known[np.argsort(log_sizes[known], kind="stable")]
    cuts = (FEWEST_RESIDUALS + 1) * 3 ** np.arange(len(known).bit_length() // 2)
    cuts = cuts[3 * cuts <= len(known)]
    groups = np.split(known, np.concatenate([cuts, len(known) - cuts[::-1]]))
    knots, levels = np.array([np.median([log_sizes[rows], residuals.value[rows]], axis=1) for rows in groups]).T
    usual = np.interp(log_sizes, knots, levels) + np.maximum(log_sizes - knots[-1], 0)
    return Residuals(residuals.value - usual, residuals.variance)


def combined(*families: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """One p-value from many, and the statistic that decides it, counted along the families laid end to end.

    Each family has its statistics along the last axis, with NaN for those that were not tested. The families share
    the false alarms equally, as do the statistics of a family (Bonferroni's bound, in Sidak's form). With nothing
    tested, the p-value is NaN and the statistic -1.
    """
    counts = [np.count_nonzero(~np.isnan(family), axis=-1, keepdims=True) for family in families]
    tested = sum(count > 0 for count in counts)
    with np.errstate(all="ignore"):
        hazards = [-np.log1p(-family) * count * tested for family, count in zip(families, counts, strict=True)]
    hazard = np.concatenate(hazards, axis=-1)
    least = np.fmin.reduce(hazard, axis=-1)
    statistic = np.argmax(hazard == least[..., None], axis=-1)
    return -np.expm1(-least), np.where(np.isnan(least), -1, statistic)


def normal_score(p_value: Any) -> np.ndarray:
    """The standard normal quantile that is exceeded with this probability. It is finite, and 0 for NaN."""
    return np.nan_to_num(-ndtri(np.clip(p_value, _SMALLEST_P, 1 - np.finfo(float).eps)))


def quantile(values: np.ndarray, share: float) -> np.ndarray:
    """Along the first axis, without the NaNs, at the rank share * (n + 1). `np.nanquantile` loops over the columns."""
    if not len(values):
        return np.full(values.shape[1:], np.nan)
    ordered = np.sort(values, axis=0)
    count = np.count_nonzero(~np.isnan(ordered), axis=0)
    rank = np.clip(share * (count + 1) - 1, 0, np.maximum(count - 1, 0))
    low, high = np.take_along_axis(ordered, np.array([np.floor(rank), np.ceil(rank)], int), axis=0)
    return low + rank % 1 * (high - low)
