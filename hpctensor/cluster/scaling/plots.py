"""Draws a series of a scaling study."""

from pathlib import Path

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from hpctensor.cluster.scaling.table import PHASES, Row
from hpctensor.io.outputs import whole_file

_TITLES = {
    "strong": "Strong scaling",
    "weak": "Weak scaling, on planted tensors",
    "nonzeros": "Scaling in nonzeros, on planted tensors",
    "tensors": "Scaling in coupled tensors",
}
# From Okabe and Ito's palette, which colour-blind readers can tell apart.
_PHASE_COLOURS = ("#999999", "#56B4E9", "#0072B2", "#E69F00")


def plot_series(path: Path, rows: list[Row]) -> None:
    first, series = rows[0], rows[0]["series"]
    varied = "processes" if series in ("strong", "weak") else series
    columns = {key: np.array([row[key] for row in rows]) for key in first}
    steps, labels = columns[varied], [_short(step) for step in columns[varied]]
    # Each as a multiple of the median time.
    quickest, slowest = (columns[key] / columns["seconds_per_iteration"] for key in ("fastest", "slowest"))

    figure = Figure(figsize=(13, 4), layout="constrained")
    constant = f"{first['processes']} processes" if varied != "processes" else f"{_short(first['nonzeros'])} nonzeros"
    constant += f" on {first['processes']}" if series == "weak" else ""
    figure.suptitle(f"{_TITLES[series]} ({constant}; rank {first['rank']}; {first['method']}; {first['hardware']})")
    growth, efficiency, phases = figure.subplots(1, 3)
    if varied == "processes":
        _curve(growth, steps, columns["speed_up"], 1 / slowest, 1 / quickest, steps / steps[0])
        growth.set_ylabel("scaled speed-up" if series == "weak" else "speed-up")
    else:
        times = 1e3 * columns["seconds_per_iteration"]
        _curve(growth, steps, times, quickest, slowest, times[0] * columns["nonzeros"] / first["nonzeros"])
        growth.set_ylabel("ms per iteration")
    _curve(efficiency, steps, columns["efficiency"], 1 / slowest, 1 / quickest, np.ones(len(rows)))
    efficiency.set(ylabel="efficiency", ylim=(0, 1.1 * max(efficiency.get_ylim()[1], 1)))
    efficiency.yaxis.set_major_formatter(PercentFormatter(1))
    if series != "tensors":
        growth.set(xscale="log", yscale="log")
        efficiency.set_xscale("log")
        ticks = growth.get_lines()[0].get_ydata()
        growth.set_yticks(ticks, [f"{tick:.3g}" if tick < 1000 else f"{tick:,.0f}" for tick in np.asarray(ticks)])
    for axes in (growth, efficiency):
        axes.set_xticks(steps, labels)
        axes.minorticks_off()
    _stack_phases(phases, labels, rows)
    for axes in figure.axes:
        axes.set_xlabel(varied)
        axes.spines[["top", "right"]].set_visible(False)
    with whole_file(path) as temporary:
        figure.savefig(temporary, format="png", dpi=150)


def _curve(
    axes: Axes, steps: np.ndarray, medians: np.ndarray, low: np.ndarray, high: np.ndarray, linear: np.ndarray
) -> None:
    """`low` and `high` are the range of the repeats, as multiples of the medians."""
    axes.plot(steps, linear, "--", color="0.5", label="linear")
    bars = np.abs([medians * (1 - low), medians * (high - 1)])
    axes.errorbar(steps, medians, bars, marker="o", capsize=3, color="#0072B2", label="median and range")
    axes.grid(alpha=0.25)
    axes.legend(frameon=False)


def _stack_phases(axes: Axes, labels: list[str], rows: list[Row]) -> None:
    below = np.zeros(len(rows))
    for phase, colour in zip(PHASES, _PHASE_COLOURS, strict=True):
        seconds = [row[f"seconds_{phase}"] for row in rows]
        axes.bar(range(len(rows)), seconds, 0.6, below, color=colour, label=phase)
        below = below + seconds
    axes.set_xticks(range(len(rows)), labels)
    axes.set(ylabel="seconds of a fit, by phase", ylim=(0, 1.3 * below.max()))
    axes.legend(frameon=False, ncols=2, loc="upper center")


def _short(count: int) -> str:
    for unit, suffix in ((1e9, "G"), (1e6, "M"), (1e3, "k")):
        if count >= max(unit, 1e5):
            return f"{count / unit:.3g}{suffix}"
    return f"{count:,}"
