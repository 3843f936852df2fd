"""Collects a scaling study: a table with one row for each run, and a plot for each series."""

import csv
import io
import json
from pathlib import Path
from statistics import median
from typing import Any, TypeAlias

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from hpctensor.cluster.scaling_study import Run, Study, write_text
from hpctensor.errors import InputError, reading
from hpctensor.io.outputs import claimed_outputs, whole_file
from hpctensor.parallel.communicator import Communicator

Row: TypeAlias = dict[str, Any]

PHASES = ("reading", "distributing", "computing", "communicating")

_TITLES = {
    "strong": "Strong scaling",
    "weak": "Weak scaling, on planted tensors",
    "nonzeros": "Scaling in nonzeros, on planted tensors",
    "tensors": "Scaling in coupled tensors",
}
# From Okabe and Ito's palette, which colour-blind readers can tell apart.
_PHASE_COLOURS = ("#999999", "#56B4E9", "#0072B2", "#E69F00")


def collect_rows(study: Study) -> list[Row]:
    """The runs with a finished fit. Speed-up is in nonzeros per second, against the first row of each series."""
    rows = []
    firsts: dict[str, Row] = {}
    for run in study.runs:
        if fits := [_read_summary(path) for path in study.summaries(run) if path.exists()]:
            rows.append(_row(run, fits))
    for row in rows:
        first = firsts.setdefault(row["series"], row)
        row["speed_up"] = first["ns_per_nonzero"] / row["ns_per_nonzero"]
        row["efficiency"] = row["speed_up"] * first["processes"] / row["processes"]
    return rows


def write_csv(path: Path, rows: list[Row]) -> None:
    text = io.StringIO()
    writer = csv.writer(text)
    writer.writerow(rows[0])
    writer.writerows([_inert(cell) for cell in row.values()] for row in rows)
    write_text(path, text.getvalue())


def _inert(cell: Any) -> Any:
    """A spreadsheet would run text that starts like a formula."""
    return f"'{cell}" if isinstance(cell, str) and not cell[:1].isalnum() else cell


def _read_summary(path: Path) -> dict[str, Any]:
    with reading(path):
        lines = path.read_text(errors="replace").splitlines()
    # Launchers and MPI libraries write their warnings to standard output too.
    for line in lines:
        try:
            if isinstance(summary := json.loads(line), dict) and "per_iteration" in summary:
                return summary
        except ValueError:
            continue
    raise InputError(f"{path} does not hold the summary of a fit. Remove it, and make that run again.")


def _row(run: Run, fits: list[dict[str, Any]]) -> Row:
    fit, seconds = fits[0], [each["per_iteration"]["seconds"] for each in fits]
    nonzeros = sum(tensor["nonzeros"] for tensor in fit["tensors"].values())
    return {
        "series": run.series,
        "run": run.name,
        "data": "real" if run.size is None else "planted",
        "processes": fit["processes"],
        "hardware": fit["hardware"],
        "tensors": len(fit["tensors"]),
        "names": " ".join(fit["tensors"]),
        "shapes": " ".join("x".join(map(str, tensor["shape"])) for tensor in fit["tensors"].values()),
        "nonzeros": nonzeros,
        "rank": fit["rank"],
        "method": fit["solver"]["method"],
        "iterations": min(each["iterations"] for each in fits),
        "passes": fit["passes"],
        "objective": fit["objective"],
        "imbalance": max(tensor["imbalance"] for tensor in fit["tensors"].values()),
        "collective_calls": fit["per_iteration"]["collective_calls"],
        "bytes_sent": fit["per_iteration"]["bytes_sent"],
        "repeats": len(fits),
        **{f"seconds_{phase}": median(each["seconds"][phase] for each in fits) for phase in PHASES},
        "seconds_per_iteration": median(seconds),
        "fastest": min(seconds),
        "slowest": max(seconds),
        "ns_per_nonzero": 1e9 * median(seconds) / nonzeros,
    }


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


def collect_study(study: Study, overwrite: bool) -> dict[str, Any]:
    rows = collect_rows(study)
    if not rows:
        raise InputError(f"No run in {study.folder} has finished. Wait for its jobs, or look at their logs there.")
    table = study.folder / "scaling.csv"
    plots = {row["series"]: study.folder / f"{row['series']}.png" for row in rows}
    with claimed_outputs([table, *plots.values()], [], overwrite, Communicator()):
        write_csv(table, rows)
        for series, path in plots.items():
            plot_series(path, [row for row in rows if row["series"] == series])
    finished = {row["run"] for row in rows if row["repeats"] == study.repeats}
    return {
        "rows": rows,
        "unfinished": [run.name for run in study.runs if run.name not in finished],
        "files": [str(path) for path in (table, *plots.values())],
    }
