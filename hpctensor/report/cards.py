"""What a report shows, whatever its format: a card of panels for each component, the stream and the run."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
from matplotlib.axes import Axes

from hpctensor.cp.ktensor import Ktensors
from hpctensor.errors import InputError
from hpctensor.report.charts import MOST_NAMED, Scale, lines, named_bars, scale_of
from hpctensor.report.modes import mode_settings, view_of
from hpctensor.report.panels import ORANGE, Panel, in_rows, printable
from hpctensor.words import counted

DEFAULT_COMPONENTS = 50


@dataclass(frozen=True)
class Card:
    title: str
    note: str
    rows: list[list[Panel]]


def tensor_shares(content: Ktensors) -> np.ndarray:
    """Tensors x rank: each component's part of the tensor's squared weights."""
    squares = np.array(list(content.weights.values()), float) ** 2
    return squares / np.maximum(squares.sum(axis=1, keepdims=True), 1e-300)


def component_cards(
    content: Ktensors, components: Iterable[int] | None, modes: Sequence[str] | None
) -> dict[int, Card]:
    """By the components' numbers, which count from 1. Collective, if the factors are spread over processes."""
    shares = tensor_shares(content)
    numbers = _chosen_numbers(shares.mean(axis=0), components)
    if unknown := [mode for mode in modes or () if mode not in content.factors]:
        raise InputError(f'The model has no mode "{unknown[0]}". Its modes are {", ".join(content.factors)}.')
    settings = mode_settings(content.config)
    factors = {mode: content.factors[mode].whole() for mode in modes or content.factors}
    views = {mode: view_of(mode, content.labels[mode], rows, settings.get(mode, {})) for mode, rows in factors.items()}
    counts, cards = _count_shares(content), {}
    for number in numbers:
        share, weights = shares[:, number - 1], {name: w[number - 1] for name, w in content.weights.items()}
        if not any(weights.values()):
            cards[number] = Card(f"Component {number}", "is zero", [])
            continue
        panels = [view(factors[mode][:, number - 1]) for mode, view in views.items()]
        note = f"{share.mean():.1%} of the model"
        if len(weights) > 1:
            panels.append(_share_panel(weights, share, shares.max()))
        else:
            note += f", weight {sum(weights.values()):,.6g}"
        note += "".join(f"; {part[number - 1]:.1%} of the counts in {name}" for name, part in counts.items())
        cards[number] = Card(f"Component {number}", note, in_rows(panels))
    return cards


def stream_card(content: Ktensors) -> Card | None:
    panels = stream_panels(content)
    note = "{slices:,} slices, {warmup_slices:,} of them in the warm-up; {method}"
    return Card("The stream", note.format(**content.summary["stream"]), in_rows(panels)) if panels else None


def run_card(content: Ktensors) -> Card | None:
    summary, panels = content.summary, run_panels(content)
    facts = [content.status.replace("max_iterations", "stopped at the limit of iterations")]
    if "solver" in summary and not content.stream:
        facts += [f"{summary['iterations']} iterations of {summary['solver']['method']}"]
        facts += [f"the best of {summary['starts']} starts"] * (summary["starts"] > 1)
    if "processes" in summary:
        facts += [counted(summary["processes"], "process", "es")]
    return Card("The run", ", ".join(facts), in_rows(panels)) if panels else None


def _chosen_numbers(shares: np.ndarray, components: Iterable[int] | None) -> list[int]:
    if components is None:
        return (np.argsort(-shares.round(12), kind="stable")[:DEFAULT_COMPONENTS] + 1).tolist()
    numbers: dict[int, None] = {}
    for number in components:
        if not 1 <= number <= len(shares):
            raise InputError(f"The model has no component {number}. They are numbered from 1 to {len(shares)}.")
        numbers[number] = None
    return list(numbers)


def _count_shares(content: Ktensors) -> dict[str, np.ndarray]:
    """A diffuse component has a small weight, and may still hold many of a Poisson tensor's events."""
    counted = [name for name, loss in content.losses.items() if loss == "poisson"]
    totals = {
        printable(name): content.weights[name]
        * np.prod([content.factors[mode].whole().sum(axis=0) for mode in content.modes[name]], axis=0)
        for name in counted[:3]
    }
    return {name: total / (total.sum() or 1) for name, total in totals.items()}


def _share_panel(weights: dict[str, float], shares: np.ndarray, full: float) -> Panel:
    """A share is drawn as negative where the weight is, since the component then counts against the tensor."""
    rows = np.sort(np.argsort(-shares, kind="stable")[:MOST_NAMED])
    signed, names = np.copysign(shares, list(weights.values())), list(weights)
    draw = partial(named_bars, labels=[names[row] for row in rows], values=signed[rows], form=".1%", full=full)
    note = f"top of {len(names)}" if len(names) > MOST_NAMED else ""
    words = "\n".join(
        f"{printable(name)}: {share:.1%}, weight {weights[name]:.4g}" for name, share in zip(names, shares, strict=True)
    )
    return Panel("share of tensor", note, draw, 110, words, has_ticks=False)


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
