"""A report as one HTML page, which fetches nothing and runs no script but its own search."""

import base64
import hashlib
import io
import re
import warnings
from dataclasses import replace
from functools import partial
from importlib.resources import files
from typing import Any

import matplotlib
from markupsafe import Markup
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from hpctensor.plots.panels import Panel, blank_axes, house_style, place, wipe
from hpctensor.report.cards import component_cards, component_line, run_card
from hpctensor.report.configuration import shown_configuration
from hpctensor.report.evidence import Evidence
from hpctensor.report.offsets import offsets_card
from hpctensor.report.overview import largest_first, overview_of, templates
from hpctensor.report.search import search_index
from hpctensor.report.subject import Subject

_MOST_CARDS = 100
# A wide plot is drawn again at this width for a phone, where shrinking it would make its words too small.
_NARROW = 270
# Text stays text, to be searched and copied, and the browser sets it in a font that is no wider than this one.
_SVG: Any = {
    "svg.fonttype": "none",
    "svg.hashsalt": "hpctensor",
    "svg.image_inline": True,
    "font.family": "DejaVu Sans",
}
_BLEED = 5


def page_of(subject: Subject, evidence: Evidence, title: str) -> str:
    script = files(__package__).joinpath("search.js").read_text(encoding="utf-8")
    lines = [component_line(subject, number) for number in largest_first(subject.model)]
    configuration = shown_configuration(subject.model.config, subject.hidden) if subject.shows_configuration else ""
    with house_style(), matplotlib.rc_context(_SVG), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing|Matplotlib currently does not support")
        figure = Figure()
        return (
            templates()
            .get_template("page.html")
            .render(
                overview_of(subject.model, lines, subject.warnings),
                title=title,
                configuration=configuration,
                attributes=subject.attributes,
                evidence=evidence,
                cards=component_cards(subject, _MOST_CARDS),
                offsets=offsets_card(subject),
                run=run_card(subject.model),
                index=search_index(subject),
                svg=partial(_svg, figure, blank_axes(figure)),
                narrow=_NARROW,
                script=Markup(script),
                script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
            )
        )


def _svg(figure: Figure, axes: Axes, panel: Panel, width: float | None = None) -> Markup:
    panel = replace(panel, width=width or panel.width)
    wipe(figure)
    figure.set_size_inches((panel.width + 2 * _BLEED) / 72, panel.height / 72)
    place(panel, figure, _BLEED, 0, axes)
    text = io.StringIO()
    blank = dict.fromkeys(["Creator", "Date", "Format", "Type"])
    figure.savefig(text, format="svg", dpi=144, transparent=True, metadata=blank)
    drawing = text.getvalue()
    # Matplotlib has escaped the labels, so each < starts a tag. Its groups' names would repeat from plot to plot.
    drawing = re.sub(r'<g id="[^"]*"', "<g", drawing[drawing.index("<svg") :])
    # The page has this rule once: hundreds of style sheets would slow it.
    drawing = re.sub(r"<style.*?</style>", "", drawing, count=1)
    return Markup(re.sub(r"<[^>]*>\s*", lambda tag: _compact(tag[0]), drawing))


def _compact(tag: str) -> str:
    """Positions to a hundredth of a point, and those of paths to a tenth, which more than halves the page."""
    tag = re.sub(r"(\d\.\d\d)\d+", r"\1", " ".join(tag.split()))
    return re.sub(r'(?<= d=")[^"]*', lambda path: re.sub(r"(\.\d)\d| (?=L)|(?<=L) ", r"\1", path[0]), tag)
