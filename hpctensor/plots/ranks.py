"""The losses and the agreement at each rank, as a picture."""

from collections.abc import Sequence
from typing import Any

from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, LogLocator, MaxNLocator

from hpctensor.plots.panels import NotebookFigure

_BLUE, _RED, _GREEN, _GREY = "#0072B2", "#D55E00", "#009E73", "0.55"
_LEAST_LOSS_SHOWN = 1e-12


def rank_figure(trials: Sequence[Any], recommended: int, threshold: float) -> Figure:
    """Draws what `select-rank` found. Two fits agree where their match score is above the threshold."""
    figure = NotebookFigure((10, 4.3), 120, layout="constrained")
    losses, agreement = figure.subplots(1, 2, sharex=True)
    ranks = [trial.rank for trial in trials]
    held_out = [max(trial.held_out_loss, _LEAST_LOSS_SHOWN) for trial in trials]
    training = [max(trial.training_loss, _LEAST_LOSS_SHOWN) for trial in trials]
    losses.plot(ranks, held_out, "o-", color=_BLUE, label="held-out cells", zorder=3)
    losses.plot(ranks, training, ".--", color=_GREY, label="fitted cells")
    losses.set(title="Loss", ylabel="share left unexplained")
    if max(held_out + training) > 30 * min(held_out + training):
        losses.set_yscale("log")
        losses.yaxis.set(major_locator=LogLocator(), major_formatter=FuncFormatter(lambda tick, _: f"{tick:g}"))

    agreement.plot(ranks, [trial.match_score for trial in trials], "o-", color=_BLUE, zorder=3)
    agreement.axhline(threshold, color=_GREY, linestyle=":", label=f"fits agree above {threshold}")
    if flawed := [trial for trial in trials if trial.is_flawed]:
        points = [trial.rank for trial in flawed], [trial.match_score for trial in flawed]
        agreement.plot(*points, "X", color=_RED, markersize=11, label="flawed components", zorder=4)
    agreement.set(title="Agreement of the two best fits", ylabel="match score", ylim=(0, 1.05))
    for axes in (losses, agreement):
        label = f"recommended: {recommended}" if axes is losses else None
        axes.axvline(recommended, color=_GREEN, linewidth=6, alpha=0.3, label=label)
        axes.set_xlabel("rank")
        axes.xaxis.set_major_locator(MaxNLocator(integer=True, steps=[1, 2, 5, 10], min_n_ticks=1))
        axes.spines[["top", "right"]].set_visible(False)
    figure.legend(frameon=False, loc="outside lower center", ncols=5)
    return figure
