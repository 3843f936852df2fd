"""What was found at each rank, and which rank that speaks for."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

if TYPE_CHECKING:
    from matplotlib.figure import Figure

AGREEMENT = 0.9

_ROUNDING_LOSS = 1e-6
_LARGE_GAIN = 0.05
# Of what the best rank explains beyond the data's mean. Real data go on yielding smaller gains at any rank.
_LEAST_GAIN = 5e-4


@dataclass(frozen=True)
class RankTrial:
    """The best fit at one rank. A loss of 1 is that of a constant model (zero, for least squares), and 0 is perfect."""

    rank: int
    held_out_loss: float
    training_loss: float
    match_score: float
    """Between the two best fits."""
    fits: int
    status: str
    degenerate: list[list[int]]
    """Pairs of components that largely cancel. Components are numbered from 1."""
    duplicated: list[list[int]]
    """Pairs that are the same in all modes but one."""
    empty: list[int]

    @property
    def is_flawed(self) -> bool:
        return bool(self.degenerate or self.duplicated or self.empty)

    @property
    def is_sound(self) -> bool:
        return self.match_score >= AGREEMENT and not self.is_flawed


@dataclass(frozen=True)
class RankSelection:
    recommended: int
    reason: str
    trials: list[RankTrial]
    held_out_cells: dict[str, int]

    def plot(self) -> "Figure":
        from hpctensor.plots.ranks import rank_figure

        return rank_figure(self.trials, self.recommended, AGREEMENT)


def recommend(
    trials: list[RankTrial], batches: list[np.ndarray], loss_of_mean: float, held_out_cells: dict[str, int]
) -> RankSelection:
    """Returns the lowest sound rank that no higher sound rank clearly beats.

    A rank is sound if its fits agree and have no flawed components. `batches` holds each rank's held-out loss in random
    parts, whose scatter gives its standard error.
    """
    sound = [n for n, trial in enumerate(trials) if trial.is_sound]
    candidates = sound or list(range(len(trials)))
    best = min(candidates, key=lambda n: np.nan_to_num(trials[n].held_out_loss, nan=np.inf))
    least_gain = _LEAST_GAIN * max(loss_of_mean - trials[best].held_out_loss, 0)

    def is_beaten(n: int) -> bool:
        higher_ranks = [m for m in candidates if n < m <= best]
        return any(
            _clearly_beats(batches[m], batches[n], trials[m].rank - trials[n].rank, least_gain) for m in higher_ranks
        )

    chosen = next(n for n in candidates if not is_beaten(n))
    reason = "It has the lowest held-out loss" if chosen == best else "No higher rank has a clearly lower held-out loss"
    if not sound:
        reason += ". But at no rank did the fits agree on components without flaws, so try lower ranks too."
    else:
        reason += ", among those whose fits agree and have no flawed components."
        if len(trials) > 1 and chosen == len(trials) - 1:
            reason += " It is the highest that was tried, so try higher ranks too."
        elif chosen == 0 and trials[0].rank > 1:
            reason += " It is the lowest that was tried, so try lower ranks too."
    return RankSelection(trials[chosen].rank, reason, trials, held_out_cells)


def _clearly_beats(higher: np.ndarray, lower: np.ndarray, extra_components: int, least_gain: float) -> bool:
    """Returns whether the higher rank's held-out loss is lower by more than chance, and by enough to matter.

    To matter, each extra component has to gain more than `least_gain`, or take a third off the loss.
    """
    gains = lower - higher
    # Both were scored on the same cells, so only the error of the difference matters.
    error = gains.std(ddof=1) * len(gains) ** 0.5
    # A large gain that lies in a few cells has a large error too, so less is asked of it.
    if gains.sum() <= (1 if gains.sum() > _LARGE_GAIN * lower.sum() else 2) * error + _ROUNDING_LOSS:
        return False
    return not gains.sum() <= least_gain * extra_components or higher.sum() < lower.sum() * (2 / 3) ** extra_components
