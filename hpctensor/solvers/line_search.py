"""Backtracking until the objective falls by a fair part of what the slope promises."""

from collections.abc import Callable

import numpy as np

from hpctensor.objective.coupled import Point

_SUFFICIENT_DECREASE = 1e-4
_MOST_TRIALS = 30


def backtrack(evaluate: Callable[[float], Point], value: float, slope: float, noise: float) -> Point | None:
    """Tries a whole step first. Gives up when the gain to be had is lost in rounding."""
    step = 1.0
    for _ in range(_MOST_TRIALS):
        if not -step * slope > noise:
            break
        with np.errstate(all="ignore"):
            trial = evaluate(step)
        finite = np.isfinite(trial.value) and np.isfinite(trial.moments.table).all()
        if finite and trial.value <= value + _SUFFICIENT_DECREASE * step * slope:
            return trial
        # The minimum of the parabola through what is known, kept within sensible limits.
        shrink = -step * slope / (2 * (trial.value - value - step * slope)) if finite else 0.0
        step *= min(max(shrink, 0.1), 0.5)
    return None
