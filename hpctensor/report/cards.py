"""What a report shows, whatever its format: cards of panels."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from hpctensor.errors import InputError
from hpctensor.ktensor import Ktensors
from hpctensor.report.charts import MOST_NAMED, named_bars
from hpctensor.report.modes import mode_settings, view_of
from hpctensor.report.panels import Panel, in_rows
from hpctensor.report.run import run_panels, stream_panels
from hpctensor.report.text import printable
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
