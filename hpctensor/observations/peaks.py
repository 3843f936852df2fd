"""Searches a CP model for its most costly cells, without forming all its values."""

from collections.abc import Callable, Sequence

import numpy as np

from hpctensor.backends.base import slices

# Limits on memory (64 MB of partial products, 8 MB for each temporary) and on the bounds computed for one mode.
_MOST_NUMBERS_KEPT = 2**23
_TRIED_AT_ONCE = 2**20
_MOST_TRIED = 2**26


def peaks(
    factors: Sequence[np.ndarray],
    weights: np.ndarray,
    rows: Sequence[np.ndarray],
    cost: Callable[[np.ndarray], np.ndarray],
    bar: float,
) -> tuple[np.ndarray, ...]:
    """Returns the coordinates of the cells among `rows` at which `cost(m)` exceeds `bar`, for the model value m.

    It is branch and bound, one mode at a time. A branch fixes the rows of the first modes, and interval arithmetic
    over the other modes' columns bounds m on it. The cost must be quasiconvex, so that its maximum over an interval
    lies at an end. The search is exact unless too many branches survive: it then keeps those with the highest bounds.
    """
    order = sorted(range(len(rows)), key=lambda n: len(rows[n]))
    matrices = [factors[n][rows[n]].astype(float) for n in order]
    places, products = np.zeros((1, 0), np.int64), weights[None].astype(float)
    for step, matrix in enumerate(matrices):
        later, (low, high) = matrices[step + 1 :], _range_of_product(matrices[step + 1 :], len(weights))
        room = max(min(_MOST_NUMBERS_KEPT // len(weights), _MOST_TRIED // (len(later[0]) if later else 1)), 1)
        branches, bounds = np.zeros(0, np.int64), np.zeros(0)
        for some in slices(len(products), len(matrix), _TRIED_AT_ONCE):
            centre = (products[some] * ((high + low) / 2)) @ matrix.T
            reach = (abs(products[some]) * ((high - low) / 2)) @ abs(matrix).T
            # fmax, since rounding may take a nonnegative model below zero, where its cost is not a number.
            bound = np.fmax(cost((centre + reach).ravel()), cost((centre - reach).ravel()))
            alive = np.flatnonzero(bound > bar)
            branches, bounds = np.append(branches, some.start * len(matrix) + alive), np.append(bounds, bound[alive])
            if len(bounds) > room:
                best = np.argpartition(-bounds, room)[:room]
                branches, bounds = branches[best], bounds[best]
        parents, children = np.divmod(branches, len(matrix))
        places, products = np.column_stack([places[parents], children]), products[parents] * matrix[children]
    return tuple(rows[n][places[:, order.index(n)]] for n in range(len(rows)))


def _range_of_product(matrices: Sequence[np.ndarray], rank: int) -> tuple[np.ndarray, np.ndarray]:
    """Returns, for each component, the least and the greatest product of one entry from each matrix."""
    low = high = np.ones(rank)
    for matrix in matrices:
        corners = [end * extreme for end in (low, high) for extreme in (matrix.min(axis=0), matrix.max(axis=0))]
        low, high = np.min(corners, axis=0), np.max(corners, axis=0)
    return low, high
