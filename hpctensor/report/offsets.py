"""The card of a model's offsets."""

from functools import partial

import numpy as np

from hpctensor.plots.charts import named_bars
from hpctensor.plots.panels import Panel, in_rows
from hpctensor.report.cards import Card
from hpctensor.report.subject import Subject
from hpctensor.words import printable

_SHOWN_AT_EACH_END = 3
_WIDTH = 260


def offsets_card(subject: Subject) -> Card | None:
    """Returns the highest and the lowest rows of each offset, as differences from its mean."""
    panels = []
    for tensor, own in subject.model.offsets.items():
        for mode in (mode for mode in own if mode in subject.attributes):
            mean = own[mode].mean()
            rows = np.argsort(-own[mode], kind="stable")
            note = f"in {printable(tensor)}"
            if len(rows) > 2 * _SHOWN_AT_EACH_END:
                note += f"; the ends of {len(rows):,}"
                rows = np.r_[rows[:_SHOWN_AT_EACH_END], rows[-_SHOWN_AT_EACH_END:]]
            labels = subject.attributes[mode].labels[rows].tolist()
            values = own[mode][rows] - mean
            words = "\n".join(
                f"{printable(str(label))}: {value:+.3g}" for label, value in zip(labels, values, strict=True)
            )
            draw = partial(named_bars, labels=labels, values=values, form="{:+z.3g}".format)
            panels.append(Panel(mode, note, draw, _WIDTH, words, has_ticks=False))
    levels = [
        f"{printable(tensor)} has the level {sum(values.mean() for values in own.values()):.4g}, to which a cell's "
        "offsets and the components are added."
        for tensor, own in subject.model.offsets.items()
    ]
    return Card("Offsets", "about their means", in_rows(panels), levels) if levels else None
