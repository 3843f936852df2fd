"""Writes a report in the format that its name asks for, and lays out those that are pictures."""

import textwrap
from collections.abc import Sequence
from pathlib import Path

from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from hpctensor.errors import InputError
from hpctensor.io.outputs import claimed_outputs, whole_file
from hpctensor.parallel.communicator import Communicator
from hpctensor.plots.panels import (
    DPI,
    GUTTER,
    MUTED,
    ROW_WIDTH,
    RULE,
    NotebookFigure,
    as_png,
    fitted,
    house_style,
    place,
    width_of,
    write,
)
from hpctensor.report.cards import Card, component_cards, run_card
from hpctensor.report.evidence import Evidence, evidence_of
from hpctensor.report.offsets import offsets_card
from hpctensor.report.page import page_of
from hpctensor.report.subject import Subject
from hpctensor.words import escaped

_MOST_CARDS = 50
_MARGIN, _HEADING, _LINE = 18, 30, 13
_BETWEEN_ROWS = 8
_LETTERS_A_LINE = 160
_PAGE_HEIGHT = 1240
_KEY = (
    "A component is the product of its plots, in which blue is positive and orange negative. Its share is its part of "
    "all that the components add up to: in values under a positive loss such as Poisson's, and otherwise in squares."
)
_MOST_PIXELS_DOWN = 2**16 - 1


def write_report(
    output: Path,
    subject: Subject,
    title: str,
    steps: int | None,
    read_data: bool | None,
    inputs: Sequence[Path],
    overwrite: bool,
) -> None:
    """`steps` and `read_data` are as `evidence_of` takes them. `inputs` may not be written over. Local."""
    ending = output.suffix.lower()
    if ending not in (".html", ".htm", ".png", ".pdf"):
        raise InputError(f"{output}: a report's name ends in .html, .png or .pdf. Choose one of those.")
    if subject.shows_configuration and ending in (".png", ".pdf"):
        raise InputError(f"{output}: only a page can show the configuration. End the name in .html.")
    tables = [own.path for own in subject.attributes.values() if own.path]
    inputs = [*inputs, *tables, *subject.model.inputs]
    with claimed_outputs([output], inputs, overwrite, Communicator()), whole_file(output) as temporary:
        is_cards_alone = ending in (".png", ".pdf") and subject.chosen is not None
        evidence = Evidence() if is_cards_alone else evidence_of(subject, steps, read_data)
        if ending == ".png":
            temporary.write_bytes(as_png(plot(subject, evidence)))
        elif ending == ".pdf":
            _write_pdf(temporary, subject, evidence, title)
        else:
            temporary.write_text(page_of(subject, evidence, title), encoding="utf-8", errors="backslashreplace")


def plot(subject: Subject, evidence: Evidence | None = None) -> Figure:
    """One figure with a row of plots for each component. By default it reads no data and makes no forecast."""
    with house_style():
        cards = _cards(subject, evidence)
        if sum(map(_height, cards)) * DPI / 72 > _MOST_PIXELS_DOWN - 4 * _MARGIN:
            raise InputError("That is too much for one picture. Choose fewer components or modes, or HTML or PDF.")
        return _sheet(cards)


def _write_pdf(path: Path, subject: Subject, evidence: Evidence, title: str) -> None:
    from matplotlib.backends.backend_pdf import PdfPages

    with house_style(), PdfPages(path, metadata={"Title": escaped(title)}) as document:
        pages = [[Card(escaped(title), f"a CP model of rank {subject.model.rank}", [], [_KEY])]]
        for card in _cards(subject, evidence):
            if sum(map(_height, [*pages[-1], card])) > _PAGE_HEIGHT:
                pages.append([])
            pages[-1].append(card)
        for cards in pages:
            document.savefig(_sheet(cards), dpi=200)


def _cards(subject: Subject, evidence: Evidence | None) -> list[Card]:
    cards = list(component_cards(subject, _MOST_CARDS).values())
    if subject.chosen is not None:
        return cards
    evidence = evidence or evidence_of(subject, 0, False)
    doubts = Card("Warnings", "", [], messages) if (messages := subject.warnings) else None
    around = doubts, evidence.stream, evidence.agreement, evidence.anomalies, evidence.forecast, offsets_card(subject)
    return list(filter(None, (*around, *cards, run_card(subject.model))))


def _text_of(card: Card) -> list[str]:
    return [line for remark in card.remarks for line in textwrap.wrap(escaped(remark), _LETTERS_A_LINE)]


def _height(card: Card) -> float:
    return _HEADING + sum(row[0].height + _BETWEEN_ROWS for row in card.rows) + len(_text_of(card)) * _LINE + 6


def _sheet(cards: list[Card]) -> NotebookFigure:
    across, down = ROW_WIDTH + 2 * _MARGIN, sum(map(_height, cards)) + 6
    figure, top = NotebookFigure((across / 72, down / 72), DPI), 0.0
    for card in cards:
        if top:
            ends = [_MARGIN / across, 1 - _MARGIN / across]
            figure.add_artist(Line2D(ends, [1 - top / down] * 2, color=RULE, linewidth=0.6))
        title = fitted(card.title, ROW_WIDTH / 2, 11, "bold")
        write(figure, _MARGIN, top + 21, title, size=11, weight="bold")
        indent = width_of(title, 11, "bold") + 10
        write(figure, _MARGIN + indent, top + 21, fitted(card.note, ROW_WIDTH - indent, 9.5), size=9.5, color=MUTED)
        above = top + _HEADING
        for row in card.rows:
            left: float = _MARGIN
            for panel in row:
                place(panel, figure, left, above)
                left += panel.width + GUTTER
            above += row[0].height + _BETWEEN_ROWS
        top += _height(card)
        for number, line in enumerate(reversed(_text_of(card))):
            write(figure, _MARGIN, top - 10 - number * _LINE, fitted(line, ROW_WIDTH))
    return figure
