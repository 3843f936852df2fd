"""What a model leads one to expect of sums over a tensor's cells, and how much chance alone makes them vary."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from scipy.special import gammaln, softmax

from hpctensor.backends.base import slices
from hpctensor.backends.reference import NUMBERS_IN_CACHE
from hpctensor.cp.ktensor import khatri_rao_rows, values_at
from hpctensor.expectation.calibration import LARGE_SAMPLE, RESOLUTION, Residuals, total_residuals
from hpctensor.objective.losses import Loss
from hpctensor.observations import Observations, slope_of_mean
from hpctensor.parallel.spread_array import own_share

Function = Callable[[np.ndarray], np.ndarray]

FEWEST_DRAWS = 2**18
"""The least size of a sample of cells or of groups. It takes a few milliseconds, so a smaller one saves nothing."""

_MEANS = np.geomspace(1e-12, 30, 200)
_COUNTS = np.arange(512.0)
"""The table of a count's deviance. At the highest mean it has reached its limit, a chi-square's."""


class Noise(NamedTuple):
    """The least noise that a tensor's totals have."""

    is_positive: bool
    """Whether no value is negative."""
    size: float
    """If so, the size of one event: totals vary at least as Poisson counts of those. Otherwise a cell's variance."""
    are_counts: bool = False
    """Whether the values are whole numbers, and either have zeros among them or were fitted as counts."""

    @classmethod
    def of(cls, observations: Observations) -> "Noise":
        """Estimate it from the nonzero cells, by geometric means, which outliers hardly move. Collective.

        An event's size is that of (x - m)^2 / max(x, m). It is near x where events are rare, and near the ratio of
        variance to mean where they are many. For counts it is at least 1.
        """
        loss = observations.loss
        sums = np.zeros(6)
        for cells, modelled in observations.listed():
            is_nonzero = cells.values != 0
            x, mean = cells.values[is_nonzero], loss.mean(modelled[is_nonzero])
            log_squares = 2 * np.log(np.maximum(abs(x - mean), RESOLUTION * abs(x)))
            log_sizes = np.log(np.maximum(abs(x), mean))
            sums += [len(x), len(cells) - len(x), np.sum(x < 0), np.sum(x % 1 != 0), log_squares.sum(), log_sizes.sum()]
        nonzeros, listed_zeros, negatives, fractions, log_squares, log_sizes = observations.comm.sum(sums)
        has_zeros = listed_zeros + observations.counts()[1] > 0
        if negatives:
            # The mean logarithm of a chi-square with one degree of freedom is -log(2) - Euler's constant.
            return cls(False, 2 * math.exp(log_squares / nonzeros + np.euler_gamma))
        are_counts = not fractions and (loss.counts_events or has_zeros)
        return cls(
            True, max(math.exp((log_squares - log_sizes) / max(nonzeros, 1)), float(are_counts)), bool(are_counts)
        )

    def residuals(
        self, observed: np.ndarray, expected: np.ndarray, cells: np.ndarray, given_any: bool = False
    ) -> Residuals:
        """Compare totals, each over so many cells, with their expectations. See `total_residuals`."""
        if self.is_positive:
            return total_residuals(observed / self.size, expected / self.size, True, True, given_any)
        value, variance = total_residuals(observed, expected, False, False)
        return Residuals(value, variance + cells * self.size)


def sum_over_cells(
    observations: Observations, axes: Sequence[int], coords: Sequence[np.ndarray], function: Function, draws: int
) -> np.ndarray:
    """For groups with these rows in `axes`, the sum of `function(m)` over all their cells. It is not collective.

    The function may give several values, along a first axis. Where the other axes have more combinations than
    `draws`, all groups share one sample of them. Under a logarithmic link it is uniform. Otherwise it is drawn from
    each component in turn. With M the sum of the components' absolute values, and function(0) = 0, the sum is then

        sum over r of (component r's absolute total in the group) * (the mean of function(m) / M over its draws),

    which for a nonnegative model is exact where the function is linear.
    """
    weights = observations.weights.astype(float)
    others = [n for n in range(len(observations.factors)) if n not in axes]
    matrices = [observations.factors[n][observations.rows[n]].astype(float) for n in others]
    shape = [len(matrix) for matrix in matrices]
    fibers, rank = math.prod(shape), len(weights)
    draws = -(-draws // rank)
    rng = np.random.default_rng(observations.seed)
    by_component = fibers > draws * rank and observations.loss.mean(np.zeros(1))[0] == 0
    if by_component:
        sample = [_drawn_by_column(abs(matrix), draws, rng) for matrix in matrices]
    elif fibers > draws * rank:
        sample = [rng.integers(length, size=draws * rank) for length in shape]
    else:
        sample = list(np.indices(shape).reshape(len(shape), fibers))
    products = khatri_rao_rows(matrices, sample).T if others else np.ones((rank, 1))
    column_sums = np.prod([abs(matrix).sum(axis=0) for matrix in matrices], axis=0)
    sums = np.zeros((*function(np.ones(1)).shape[:-1], len(coords[0])))
    for part in slices(len(coords[0]), products.shape[1], NUMBERS_IN_CACHE) if len(coords[0]) else ():
        own = khatri_rao_rows([observations.factors[n] for n in axes], [index[part] for index in coords]) * weights
        modelled = own @ products
        if by_component:
            sizes = modelled if observations.loss.nonnegative else abs(own) @ abs(products)
            ratios = function(modelled) / (sizes + np.finfo(float).tiny)
            means = ratios.reshape(*ratios.shape[:-1], rank, draws).mean(axis=-1)
            sums[..., part] = (abs(own) * column_sums * means).sum(axis=-1)
        else:
            sums[..., part] = function(modelled).mean(axis=-1) * float(fibers)
    return sums


def draws_for(observations: Observations, groups: float) -> int:
    """How many cells of each group `sum_over_cells` is to visit, for so many groups in the whole job. Collective.

    In all they are as many as are listed, so that the sample's error is below the data's own noise.
    """
    return max(int(max(observations.counts()[0], FEWEST_DRAWS) / max(groups, 1)), LARGE_SAMPLE)


def _drawn_by_column(matrix: np.ndarray, draws: int, rng: np.random.Generator) -> np.ndarray:
    """For each column in turn, so many rows in proportion to its entries, by systematic sampling."""
    quantiles = (np.arange(draws) + rng.random()) / draws
    rows = [np.searchsorted(running, quantiles * running[-1]) for running in np.cumsum(matrix, axis=0).T]
    return rng.permuted(rows, axis=1).ravel()


def expected_totals(
    observations: Observations, axes: Sequence[int], coords: Sequence[np.ndarray], groups: float
) -> np.ndarray:
    """The expected sum over all the cells of this process's groups, of so many in the job. Collective."""
    slope = slope_of_mean(observations.loss)
    if slope is None:
        return sum_over_cells(observations, axes, coords, observations.loss.mean, draws_for(observations, groups))
    weights = slope * marginal_weights(observations, axes)
    return values_at([observations.factors[n] for n in axes], weights, coords) if len(coords[0]) else np.zeros(0)


def marginal_weights(observations: Observations, axes: Sequence[int]) -> np.ndarray:
    """The weights of the model's sum over all other axes, which is a CP model with the factors of `axes`."""
    weights = observations.weights.astype(float)
    for n, (factor, rows) in enumerate(zip(observations.factors, observations.rows, strict=True)):
        if n not in axes:
            weights = weights * factor[rows].sum(axis=0, dtype=float)
    return weights


def sum_over_rows(observations: Observations, axis: int, function: Function) -> np.ndarray:
    """For each row of an axis, the sum of `function(m)` over its observed cells, zeros included. Collective."""
    sums = np.zeros((*function(np.ones(1)).shape[:-1], len(observations.factors[axis])))
    if observations.counts()[1]:
        covered = observations.rows[axis]
        rows = covered[own_share(len(covered), observations.comm)]
        sums[..., rows] = sum_over_cells(observations, [axis], [rows], function, draws_for(observations, len(covered)))
        parts = [(cells, -function(observations.values_at(cells.coords))) for cells in observations.missing()]
    else:
        parts = [(cells, function(modelled)) for cells, modelled in observations.listed()]
    for cells, values in parts:
        for total, addends in zip(np.atleast_2d(sums), np.atleast_2d(values), strict=True):
            np.add.at(total, cells.coords[axis], addends)
    return observations.comm.sum(sums)


def deviance_moments(loss: Loss, event: float) -> Function:
    """The function of m that gives the mean and the variance of a cell's deviance, were the data drawn from the model.

    The loss has to count events. Poisson counts are taken to be of events of the given size.
    """

    def of_yes_or_no(m: np.ndarray) -> np.ndarray:
        chance, of_no = loss.mean(m), loss.value(0.0, m)
        step = loss.value(1.0, m) - of_no
        return np.stack([of_no + chance * step, chance * (1 - chance) * step**2])

    if not loss.admits(np.array([2.0])).all():
        return of_yes_or_no
    model = loss.best_fit(_MEANS)[:, None]
    # A loss is a negative log-likelihood, but for a term in the count alone.
    log_base = -gammaln(_COUNTS + 1)
    if shape := loss.parameters.get("r"):
        log_base += gammaln(_COUNTS + shape)
        event = 1.0
    chances = softmax(log_base - loss.value(_COUNTS, model), axis=1)
    deviances = loss.deviance(_COUNTS, model)
    means = (chances * deviances).sum(axis=1)
    variances = (chances * np.square(deviances - means[:, None])).sum(axis=1)
    # Both are tabulated per event, which is smooth in the logarithm of the mean.
    table = np.array([event * means, event**2 * variances]) / _MEANS
    steps = np.diff(table, append=table[:, -1:])

    def of_counts(m: np.ndarray) -> np.ndarray:
        mean = np.clip(loss.mean(m) / event, 0, _MEANS[-1])
        place = np.log(np.maximum(mean / _MEANS[0], 1)) / np.log(_MEANS[1] / _MEANS[0])
        below = place.astype(np.intp)
        return mean * (table.take(below, axis=1) + (place - below) * steps.take(below, axis=1))

    return of_counts
