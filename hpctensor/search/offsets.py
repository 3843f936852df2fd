"""The offsets of a start, and those of a fit as plain arrays.

During a fit, an offset takes as much memory as its mode's factor. In a result, every process holds the offsets whole.
"""

import numpy as np

from hpctensor.cp.factors import Factors
from hpctensor.objective.objective import Objective
from hpctensor.tensor import Array

# Each mode's offsets are then fitted once more, knowing the others'.
_SWEEPS = 2
# The curvature of a loss with a logarithm for its link changes by a factor of e over such a step.
_LONGEST_LOG_STEP = 1.0

Offsets = dict[str, dict[str, np.ndarray]]
"""For each tensor that has offsets, and each of their modes, a value for every row."""


def backfitted(objective: Objective, rank: int) -> Array:
    """Returns a buffer whose components are zero, and whose offsets are roughly fitted to the data. Collective.

    They start at each tensor's level, and take Newton steps in turn: backfitting (Buja, Hastie and Tibshirani, 1989).
    """
    layout = objective.layout
    buffer = objective.backend.zeros((layout.size, rank))
    for term, own in zip(objective.terms, layout.offsets_of, strict=True):
        for placed in own[:1]:
            buffer[placed.rows, 0] = term.scales.baseline or term.data.stats.mean
    first = layout.offset_rows.start
    for placed in layout.offsets * _SWEEPS:
        factors = Factors(layout, buffer)
        gradient = objective.loss_gradient(factors, [placed.number])
        factors.offset_moments.add_penalty_gradient(gradient)
        step = gradient[placed.rows] * objective.offset_steps[placed.rows.start - first : placed.rows.stop - first]
        if objective.terms[placed.tensor].is_of_logarithms:
            step = np.clip(step, -_LONGEST_LOG_STEP, _LONGEST_LOG_STEP)
        buffer[placed.rows] -= step
    return buffer


def backfitting_passes(objective: Objective) -> int:
    return _SWEEPS * len(objective.layout.offsets)


def variances_left(objective: Objective, offsets: Array | None) -> list[float]:
    """Returns for each tensor about how much the components have to vary, beside `backfitted` offsets. Collective."""
    variances = [term.model_variance for term in objective.terms]
    if offsets is not None:
        losses = objective.losses(Factors(objective.layout, offsets))
        for t, term in enumerate(objective.terms):
            if objective.layout.offsets_of[t] and term.models_the_data:
                # Offsets that fit perfectly would leave the components no size.
                variances[t] *= float(np.clip(losses[t] / term.variation, 1e-12, 1))
    return variances


def offsets_of(objective: Objective, x: Array) -> Offsets:
    """Returns the offsets among a fit's unknowns, whole on every process. Collective.

    A tensor's first one carries its level, and the others have a mean of zero. A row with no data has the mean.
    """
    layout = objective.layout
    found: Offsets = {}
    for placed, curvature in zip(layout.offsets, objective.offset_curvatures, strict=True):
        ownership = layout.ownership[placed.factor]
        own = np.zeros((2, ownership.length))
        own[:, ownership.owned] = layout.backend.to_host(x[placed.rows])[:, 0], curvature > 0
        values, is_observed = layout.comm.sum(own)
        mean = values[is_observed > 0].mean()
        values = np.where(is_observed > 0, values, mean)
        if others := found.setdefault(placed.offset.tensor, {}):
            next(iter(others.values()))[:] += mean
            values -= mean
        others[placed.offset.mode] = values
    return found


def set_offsets(objective: Objective, buffer: Array, offsets: Offsets) -> None:
    """Puts into a buffer those of the `offsets` that the objective has. The level of any other goes to one of them."""
    layout = objective.layout
    for name, own in zip(layout.structure.tensors, layout.offsets_of, strict=True):
        given = dict(offsets.get(name, {}))
        wholes = [given.pop(placed.offset.mode, np.zeros(layout.ownership[placed.factor].length)) for placed in own]
        level = sum(values.mean() for values in given.values())
        for placed, whole in zip(own, wholes, strict=True):
            layout.set_offset(buffer, placed, whole + level * (placed is own[0]))
