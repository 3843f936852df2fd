"""Panels on how a fit or a stream went."""

from functools import partial

import numpy as np
from matplotlib.axes import Axes

from hpctensor.ktensor import Ktensors
from hpctensor.report.charts import MOST_NAMED, lines, named_bars
from hpctensor.report.panels import ORANGE, Panel
from hpctensor.report.scales import Scale, scale_of
from hpctensor.report.text import printable


def run_panels(content: Ktensors) -> list[Panel]:
    panels = []
    if len(objective := content.history.get("objective", np.zeros(0))):
        scale = scale_of(np.arange(1, len(objective) + 1))
        title = "objective of the warm-up" if content.stream else "objective"
        words = f"From {objective[0]:.8g} to {objective[-1]:.8g}"
        panels.append(Panel(title, "by iteration", partial(lines, scale=scale, series={"": objective}), 250, words))
        change = abs(np.diff(objective, prepend=np.nan)) / (abs(objective).max() or 1)
        if (change > 0).any():
            draw = partial(_powers_of_ten, scale=scale, values=change)
            panels.append(Panel("relative change", "by iteration", draw, 250))
    if seconds := dict(list(content.summary.get("seconds", {}).items())[:MOST_NAMED]):
        draw = partial(named_bars, labels=list(seconds), values=np.array(list(seconds.values())))
        words = "\n".join(f"{phase}: {spent:.3g} s" for phase, spent in seconds.items())
        panels.append(Panel("seconds", "by phase", draw, 200, words, has_ticks=False))
    return panels


def stream_panels(content: Ktensors) -> list[Panel]:
    if not content.stream:
        return []
    mode, series = content.summary["stream"]["mode"], content.stream
    labels = content.labels[mode]
    scale = scale_of(labels)
    note = f"by {printable(mode)}" + (f", {scale.note}" if scale.note else "")
    names = {"local_loss": "local: just after it", "global_loss": "global: with the final factors"}
    losses = {name: series[key] for key, name in names.items() if key in series}
    worst = [str(entry["slice"]) for entry in content.summary["stream"]["anomalies"]]
    marked = np.flatnonzero(np.isin(labels.astype(str), worst))
    anomalies = partial(_anomalies, scale=scale, scores=series["anomaly"], marked=marked)
    return [
        Panel("anomaly score", note, anomalies, 840, "Highest: " + ", ".join(map(printable, worst))),
        Panel("loss of each slice", note, partial(lines, scale=scale, series=losses), 450),
        Panel("seconds", note, partial(lines, scale=scale, series={"": series["seconds"]}, from_zero=True), 300),
    ]


def _anomalies(axes: Axes, scale: Scale, scores: np.ndarray, marked: np.ndarray) -> None:
    lines(axes, scale, {"": scores}, from_zero=True)
    axes.plot(scale.positions[marked], scores[marked], "o", color=ORANGE, markersize=3.5)


def _powers_of_ten(axes: Axes, scale: Scale, values: np.ndarray) -> None:
    powers = np.log10(np.where(values > 0, values, np.nan))
    lines(axes, scale, {"": powers})
    low, high = int(np.floor(np.nanmin(powers) - 0.1)), int(np.ceil(np.nanmax(powers) + 0.1))
    ticks = range(high, low - 1, -1 - (high - low) // 5)
    axes.set_ylim(low, high)
    axes.set_yticks(ticks, [f"1e{tick}" for tick in ticks])
