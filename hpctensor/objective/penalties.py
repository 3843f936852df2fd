"""Ridge and L1 penalties.

If only some modes had a penalty, the others would absorb the scale and the penalty would do nothing. So a
penalised factor is measured as it would be if its tensor's unpenalised columns had unit norm, and their
scale were shared equally among the penalised ones. Where every mode has a penalty, nothing is adjusted.
"""

from dataclasses import dataclass

import numpy as np

from hpctensor.objective.moments import Moments


@dataclass(frozen=True)
class Penalty:
    """Its value, and the ridge and L1 strengths (factors by components) that have the same gradient."""

    value: float
    ridge: np.ndarray
    l1: np.ndarray


def penalty(moments: Moments) -> Penalty:
    layout = moments.layout
    ridge, l1 = np.zeros((2, len(layout.factors), moments.rank))
    penalised = {n for n, factor in enumerate(layout.factors) if factor.penalised}
    if not penalised:
        return Penalty(0.0, ridge, l1)
    squares, value = moments.squared_norms(), 0.0
    for n in sorted(penalised):
        factor, tensors = layout.factors[n], [modes for modes in layout.modes if n in modes]
        for modes in tensors:
            free = [mode for mode in modes if mode not in penalised]
            power = 1 / (2 * (len(modes) - len(free)))
            scale = squares[free].prod(axis=0) ** power
            ridge_here, l1_here = factor.ridge * scale**2 / len(tensors), factor.l1 * scale / len(tensors)
            from_ridge, from_l1 = ridge_here * squares[n], l1_here * moments.of(n)[-1]
            value += from_ridge.sum() + from_l1.sum()
            ridge[n] += ridge_here
            l1[n] += l1_here
            ridge[free] += power * (2 * from_ridge + from_l1) / np.maximum(squares[free], 1e-300)
    return Penalty(float(value), ridge, l1)
