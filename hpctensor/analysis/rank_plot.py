"""The losses and the agreement at each rank, as a picture."""

import io
from typing import TYPE_CHECKING

from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, LogLocator, MaxNLocator

from hpctensor.analysis.recommendation import AGREEMENT

if TYPE_CHECKING:
    from hpctensor.analysis.recommendation import RankSelection

_BLUE, _RED, _GREEN, _GREY = "#0072B2", "#D55E00", "#009E73", "0.55"
_LEAST_LOSS_SHOWN = 1e-12


class _Picture(Figure):
    def _repr_png_(self) -> bytes:
        """A notebook shows a plain Figure only once pyplot has been used."""
        self.savefig(picture := io.BytesIO(), format="png")
        return picture.getvalue()


def rank_figure(selection: "RankSelection") -> Figure:
    trials, figure = selection.trials, _Picture((10, 4.3), 120, layout="constrained")
    ranks, (losses, agreement) = [trial.rank for trial in trials], figure.subplots(1, 2, sharex=True)
    held_out = [max(trial.held_out_loss, _LEAST_LOSS_SHOWN) for trial in trials]
    training = [max(trial.training_loss, _LEAST_LOSS_SHOWN) for trial in trials]
    losses.plot(ranks, held_out, "o-", color=_BLUE, label="held-out cells", zorder=3)
    losses.plot(ranks, training, ".--", color=_GREY, label="fitted cells")
    losses.set(title="Loss", ylabel="share left unexplained")
    if max(held_out + training) > 30 * min(held_out + training):
        losses.set_yscale("log")
        losses.yaxis.set(major_locator=LogLocator(), major_formatter=FuncFormatter(lambda tick, _: f"{tick:g}"))

    agreement.plot(ranks, [trial.match_score for trial in trials], "o-", color=_BLUE, zorder=3)
    agreement.axhline(AGREEMENT, color=_GREY, linestyle=":", label=f"fits agree above {AGREEMENT}")
    if flawed := [trial for trial in trials if trial.is_flawed]:
        points = [trial.rank for trial in flawed], [trial.match_score for trial in flawed]
        agreement.plot(*points, "X", color=_RED, markersize=11, label="flawed components", zorder=4)
    agreement.set(title="Agreement of the two best fits", ylabel="match score", ylim=(0, 1.05))
    for axes in (losses, agreement):
        label = f"recommended: {selection.recommended}" if axes is losses else None
        axes.axvline(selection.recommended, color=_GREEN, linewidth=6, alpha=0.3, label=label)
        axes.set_xlabel("rank")
        axes.xaxis.set_major_locator(MaxNLocator(integer=True, steps=[1, 2, 5, 10], min_n_ticks=1))
        axes.spines[["top", "right"]].set_visible(False)
    figure.legend(frameon=False, loc="outside lower center", ncols=5)
    return figure
