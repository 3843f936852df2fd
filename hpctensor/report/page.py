"""A report as one HTML page, with no scripts and nothing to fetch."""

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

from hpctensor.ktensor import Ktensors
from hpctensor.report.cards import component_cards, run_card, stream_card, tensor_shares
from hpctensor.report.panels import PANEL_HEIGHT, Panel, house_style, place
from hpctensor.report.text import printable

# Text stays text, to be searched and copied, and the browser sets it in a font that is no wider than this one.
_SVG: Any = {
    "svg.fonttype": "none",
    "svg.hashsalt": "hpctensor",
    "svg.image_inline": True,
    "font.family": "DejaVu Sans",
}
_BLEED = 5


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
