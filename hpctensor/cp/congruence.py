"""How alike components are: between two fits, and within one."""

from itertools import combinations

import numpy as np

from hpctensor.cp.ktensor import Components

_CANCELLING, _DUPLICATED, _EMPTY = -0.8, 0.98, 1e-8


def best_pairing(congruence: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns the rows and the columns of the one-to-one pairing of components with the highest total congruence."""
    from scipy.optimize import linear_sum_assignment

    return linear_sum_assignment(congruence, maximize=True)


def match_score(one: Components, other: Components) -> float:
    """Returns the factor match score: the mean congruence of two fits' best-paired components. Collective.

    The congruence of two components is the product, over the modes, of the absolute cosines between their columns.
    """
    congruence = np.prod([abs(cosines) for cosines in _cosines(one, other).values()], axis=0)
    return float(congruence[best_pairing(congruence)].mean())


def flaws(fit: Components, modes: dict[str, tuple[str, ...]], least_share: float = 0.0) -> dict[str, list]:
    """Returns the signs of too high a rank: `degenerate` pairs, `duplicated` pairs and `empty` components.

    Components are numbered from 1. Collective.
    """
    cosines = {mode: table for mode, table in _cosines(fit, fit).items() if any(mode in own for own in modes.values())}
    is_empty = np.mean([fit.tensor_shares[name] for name in modes], axis=0) < max(_EMPTY, least_share)
    overlaps = [
        np.outer(fit.weights[name], fit.weights[name]) * np.prod([cosines[mode] for mode in own], axis=0)
        for name, own in modes.items()
    ]
    overlap = np.sum([each / max(each.sum(), 1e-300) for each in overlaps], axis=0)
    norms = np.sqrt(np.where(is_empty, np.inf, overlap.diagonal()))
    congruence = overlap / np.outer(norms, norms)
    # Two components that agree in all modes but one are one component, cut in two.
    by_axis = [table for mode, table in cosines.items() for _ in range(max(own.count(mode) for own in modes.values()))]
    collinearity = np.sort(np.abs(by_axis), axis=0)[1:].prod(axis=0)
    pairs = list(combinations(np.flatnonzero(~is_empty).tolist(), 2))
    return {
        "degenerate": [[r + 1, s + 1] for r, s in pairs if congruence[r, s] < _CANCELLING],
        "duplicated": [
            [r + 1, s + 1] for r, s in pairs if collinearity[r, s] > _DUPLICATED and congruence[r, s] >= _CANCELLING
        ],
        "empty": (np.flatnonzero(is_empty) + 1).tolist(),
    }


def _cosines(one: Components, other: Components) -> dict[str, np.ndarray]:
    """Both are fits of one problem, so each process has the same rows of both."""
    return {
        mode: factor.comm.sum(factor.rows.T.astype(float) @ other.factors[mode].rows)
        for mode, factor in one.factors.items()
    }
