"""The cards of plots that show each component, and the run that found them."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
from matplotlib.axes import Axes

from hpctensor.io.models.fitted import FittedModel
from hpctensor.plots.charts import MOST_NAMED, Scale, lines, mark_powers, named_bars, scale_of
from hpctensor.plots.panels import Panel, in_rows
from hpctensor.report.modes import column_of, views_of
from hpctensor.report.overview import MOST_LABELS, Line, leading_labels, leading_rows, line_of
from hpctensor.report.subject import Subject
from hpctensor.tensor import mode_of
from hpctensor.words import counted, printable, rounded


@dataclass(frozen=True)
class Card:
    title: str
    note: str
    rows: list[list[Panel]]
    remarks: Sequence[str] = ()


def component_line(subject: Subject, number: int) -> Line:
    leading = {}
    for mode in _modes_of(subject, number):
        attributes, rows = subject.attributes[mode], subject.leading[mode][number - 1]
        entries = subject.model.factors[mode].whole()[:, number - 1]
        # Of many bins, the second and third highest say nothing that the first does not.
        rows = rows[:1] if (keys := subject.keys_of(mode)) and keys.is_binned and len(entries) > MOST_NAMED else rows
        leading[mode] = leading_labels(attributes.labels[rows], entries[rows])
        for name, grouping in attributes.groupings.items():
            shares = grouping.shares(entries.astype(float))
            groups = leading_rows(shares, MOST_LABELS)
            names = leading_labels(grouping.names[groups], shares[groups])
            words = [f"{label} {abs(share):.0%}" for label, share in zip(names, shares[groups], strict=False)]
            is_taken = (
                name in subject.attributes or sum(name in own.groupings for own in subject.attributes.values()) > 1
            )
            leading[f"{mode} {name}" if is_taken else name] = words
    return line_of(subject.model, number, leading)


def component_cards(subject: Subject, most: int) -> dict[int, Card]:
    """By the components' numbers, which count from 1. Unless some were chosen, the `most` largest."""
    model, cards = subject.model, {}
    views = {mode: list(views_of(subject, mode)) for mode in subject.attributes}
    for number in subject.numbers(most):
        line = line_of(model, number, {})
        title = f"Component {number}" + f": {printable(line.name)}" * bool(line.name)
        if not any(weights[number - 1] for weights in model.weights.values()):
            cards[number] = Card(title, "is zero", [])
            continue
        columns = {mode: column_of(subject, mode, number) for mode in _modes_of(subject, number)}
        panels = [view(column) for mode, column in columns.items() for view in views[mode]]
        if len(model.modes) > 1 or any(weights[number - 1] < 0 for weights in model.weights.values()):
            panels.append(_share_panel(model, number))
        facts = _size_in_words(subject, number - 1)
        facts += [] if line.stability is None else [f"stability {line.stability:.2f}"]
        facts += [f"only in {', '.join(map(printable, line.tensors))}"] if line.tensors else []
        cards[number] = Card(title, ", ".join(facts), in_rows(panels))
    return cards


def _size_in_words(subject: Subject, r: int) -> list[str]:
    """Returns a component's total, if it has one, with its share of the same tensor; and its share of the model."""
    model, tensor = subject.model, subject.units.counted_in(r)
    is_coupled = len(model.modes) > 1
    total = subject.units.total(tensor, r) if tensor else None
    if tensor is None or total is None:
        return [f"{'mean share' if is_coupled else 'share'} {model.shares[r]:.1%}"]
    share = f"share {model.shares_of(tensor)[r]:.1%}"
    if not model.settings.tensors[tensor].loss.nonnegative:
        share += " of the squares"
    if not is_coupled:
        return [f"total {rounded(total)}", share]
    return [f"total {rounded(total)} in {printable(tensor)}", f"{share} there"]


def _modes_of(subject: Subject, number: int) -> list[str]:
    """The modes that are shown, less those of the tensors in which the component is negligible."""
    model = subject.model
    own = {mode_of(axis) for name in model.tensors_of(number - 1) for axis in model.modes[name]}
    return [mode for mode in subject.attributes if mode in own]


def _share_panel(model: FittedModel, number: int) -> Panel:
    """A share is drawn as negative where the weight is, since the component then counts against the tensor."""
    names = list(model.modes)
    everyone = np.array([model.shares_of(name) for name in names])
    shares = np.copysign(everyone[:, number - 1], [model.weights[name][number - 1] for name in names])
    rows = np.sort(np.argsort(-abs(shares), kind="stable")[:MOST_NAMED])
    labels = [names[row] for row in rows]
    draw = partial(named_bars, labels=labels, values=shares[rows], form="{:z.1%}".format, full=everyone.max())
    note = f"top of {len(names)}" if len(names) > MOST_NAMED else ""
    words = "\n".join(f"{printable(name)}: {share:z.1%}" for name, share in zip(names, shares, strict=True))
    return Panel("share by tensor", note, draw, 110, words, has_ticks=False)


def run_card(model: FittedModel) -> Card | None:
    run, panels = model.run, _run_panels(model)
    facts = [model.status.replace("max_iterations", "stopped at the limit of iterations")]
    if run.solver and not model.stream:
        facts += [f"{run.iterations} iterations of {run.solver['method']}"]
        facts += [f"the best of {run.starts} starts"] * (run.starts > 1)
    if run.processes:
        facts += [counted(run.processes, "process", "es")]
    return Card("The run", ", ".join(facts), in_rows(panels)) if panels else None


def _run_panels(model: FittedModel) -> list[Panel]:
    panels = []
    if len(objective := model.history.get("objective", np.zeros(0))):
        scale = scale_of(np.arange(1, len(objective) + 1))
        title = "objective of the warm-up" if model.stream else "objective"
        words = f"From {objective[0]:.8g} to {objective[-1]:.8g}"
        panels.append(Panel(title, "by iteration", partial(lines, scale=scale, series={"": objective}), 250, words))
        change = abs(np.diff(objective, prepend=np.nan)) / (abs(objective).max() or 1)
        if (change > 0).any():
            draw = partial(_powers_of_ten, scale=scale, values=change)
            panels.append(Panel("relative change", "by iteration", draw, 250))
    if seconds := dict(list(model.run.seconds.items())[:MOST_NAMED]):
        draw = partial(named_bars, labels=list(seconds), values=np.array(list(seconds.values())))
        words = "\n".join(f"{phase}: {spent:.3g} s" for phase, spent in seconds.items())
        panels.append(Panel("seconds", "by phase", draw, 200, words, has_ticks=False))
    return panels


def _powers_of_ten(axes: Axes, scale: Scale, values: np.ndarray) -> None:
    powers = np.log10(np.where(values > 0, values, np.nan))
    lines(axes, scale, {"": powers})
    mark_powers(axes, np.nanmin(powers), np.nanmax(powers))
