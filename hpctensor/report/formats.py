"""A report as one HTML page with no scripts and nothing to fetch, or as figures for a notebook, a PNG or a PDF."""

import io
import re
import warnings
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import matplotlib
from jinja2 import Environment, PackageLoader
from markupsafe import Markup
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from hpctensor.cp.ktensor import Ktensors
from hpctensor.errors import InputError
from hpctensor.report.cards import Card, component_cards, run_card, stream_card, tensor_shares
from hpctensor.report.panels import (
    GUTTER,
    MUTED,
    PANEL_HEIGHT,
    ROW_WIDTH,
    RULE,
    Panel,
    fitted,
    house_style,
    place,
    printable,
    width_of,
    write,
)

# Text stays text, to be searched and copied, and the browser sets it in a font that is no wider than this one.
_SVG: Any = {
    "svg.fonttype": "none",
    "svg.hashsalt": "hpctensor",
    "svg.image_inline": True,
    "font.family": "DejaVu Sans",
}
_BLEED = 5

_MARGIN, _HEADING, _DPI = 18, 30, 108
_PAGE_HEIGHT = 1240
_MOST_PIXELS_DOWN = 2**16 - 1


def write_html(
    path: Path, content: Ktensors, components: Iterable[int] | None, modes: Sequence[str] | None, title: str
) -> None:
    templates = Environment(loader=PackageLoader(__package__, "."), autoescape=True, trim_blocks=True)
    templates.filters.update(svg=_svg, printable=printable, formatted=format)
    with house_style(), matplotlib.rc_context(_SVG), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing|Matplotlib currently does not support")
        page = templates.get_template("page.html").render(
            title=title,
            model=content,
            shares=tensor_shares(content).mean(axis=0).tolist(),
            components=component_cards(content, components, modes),
            stream=stream_card(content),
            run=run_card(content),
        )
    path.write_text(page, encoding="utf-8", errors="backslashreplace")


def _svg(panel: Panel) -> Markup:
    figure, text = Figure(((panel.width + 2 * _BLEED) / 72, PANEL_HEIGHT / 72)), io.StringIO()
    place(panel, figure, _BLEED, 0)
    blank = dict.fromkeys(["Creator", "Date", "Format", "Type"])
    figure.savefig(text, format="svg", dpi=144, transparent=True, metadata=blank)
    drawing = text.getvalue()
    # Matplotlib has escaped the labels, so each < starts a tag. Its groups' names would repeat from plot to plot.
    drawing = re.sub(r'<g id="[^"]*"', "<g", drawing[drawing.index("<svg") :])
    return Markup(re.sub(r"<[^>]*>\s*", lambda tag: _compact(tag[0]), drawing))


def _compact(tag: str) -> str:
    """Positions to a hundredth of a point, which halves the page."""
    return re.sub(r"(\d\.\d\d)\d+", r"\1", " ".join(tag.split()))


class NotebookFigure(Figure):
    def _repr_png_(self) -> bytes:
        """A notebook shows a plain Figure only once pyplot has been used."""
        return _png(self)


def plot(content: Ktensors, components: Iterable[int] | None = None, modes: Sequence[str] | None = None) -> Figure:
    """One figure with a row of plots for each component. Collective, if the factors are spread over processes.

    Args:
        components: their numbers, from 1. By default the 50 largest, with the plots of the stream and the run.
        modes: those to show, in order. By default, all.
    """
    with house_style():
        cards = _cards(content, components, modes)
        if sum(map(_height, cards)) * _DPI / 72 > _MOST_PIXELS_DOWN - 4 * _MARGIN:
            raise InputError("That is too much for one picture. Choose fewer components or modes, or HTML or PDF.")
        return _sheet(cards)


def write_png(path: Path, content: Ktensors, components: Iterable[int] | None, modes: Sequence[str] | None) -> None:
    path.write_bytes(_png(plot(content, components, modes)))


def write_pdf(path: Path, content: Ktensors, components: Iterable[int] | None, modes: Sequence[str] | None) -> None:
    from matplotlib.backends.backend_pdf import PdfPages

    with house_style(), PdfPages(path) as document:
        pages: list[list[Card]] = [[]]
        for card in _cards(content, components, modes):
            if pages[-1] and sum(map(_height, [*pages[-1], card])) > _PAGE_HEIGHT:
                pages.append([])
            pages[-1].append(card)
        for cards in pages:
            document.savefig(_sheet(cards), dpi=200)


def _png(figure: Figure) -> bytes:
    picture = io.BytesIO()
    with house_style():
        figure.savefig(picture, format="png", dpi=_DPI)
    return picture.getvalue()


def _cards(content: Ktensors, components: Iterable[int] | None, modes: Sequence[str] | None) -> list[Card]:
    cards = list(component_cards(content, components, modes).values())
    return [card for card in (stream_card(content), *cards, run_card(content)) if card] if components is None else cards


def _height(card: Card) -> float:
    return _HEADING + len(card.rows) * (PANEL_HEIGHT + 8) + 6


def _sheet(cards: list[Card]) -> NotebookFigure:
    across, down = ROW_WIDTH + 2 * _MARGIN, sum(map(_height, cards)) + 6
    figure, top = NotebookFigure((across / 72, down / 72), _DPI), 0.0
    for card in cards:
        if top:
            ends = [_MARGIN / across, 1 - _MARGIN / across]
            figure.add_artist(Line2D(ends, [1 - top / down] * 2, color=RULE, linewidth=0.6))
        write(figure, _MARGIN, top + 21, card.title, size=11, weight="bold")
        indent = width_of(card.title, 11, "bold") + 10
        write(figure, _MARGIN + indent, top + 21, fitted(card.note, ROW_WIDTH - indent, 9.5), size=9.5, color=MUTED)
        for number, row in enumerate(card.rows):
            left: float = _MARGIN
            for panel in row:
                place(panel, figure, left, top + _HEADING + number * (PANEL_HEIGHT + 8))
                left += panel.width + GUTTER
        top += _height(card)
    return figure
