"""A panel is one titled plot, with its words cut to fit. Pages are rows of panels. Lengths are in points."""

import io
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.font_manager import FontProperties
from matplotlib.textpath import text_to_path

from hpctensor.words import printable, shortened

SIZE = 8.5
DPI = 108

ROW_WIDTH, PANEL_HEIGHT, GUTTER = 840, 126, 16
INK, MUTED, RULE = "#1c2733", "#5f6b78", "#d5dae0"
# From Okabe and Ito's palette, which colour-blind readers can tell apart.
BLUE, ORANGE = "#0072b2", "#d55e00"
_TITLE_HEIGHT, _INDENT = 20, 24


def width_of(text: str, size: float = SIZE, weight: str = "normal") -> float:
    return _width_in(FontProperties(size=size, weight=weight), text)


@lru_cache(maxsize=4096)
def _width_in(font: FontProperties, text: str) -> float:
    return text_to_path.get_text_width_height_descent(text, font, ismath=False)[0]


def fitted(label: Any, room: float, size: float = SIZE, weight: str = "normal") -> str:
    """The label, shortened if it is too wide."""
    shown = text = printable(label)
    while len(shown) > 1 and (width := width_of(shown, size, weight)) > room:
        shown = shortened(text, max(1, min(len(shown) - 1, int(len(shown) * room / width))))
    return shown


@dataclass(frozen=True)
class Panel:
    title: str
    note: str
    """Its parts after a semicolon are left out where they have no room."""
    draw: Callable[[Axes], None]
    width: float
    """The least that it needs, until `in_rows` gives it its place."""
    description: str = ""
    """What it shows, in words and with labels in full."""
    has_ticks: bool = True
    height: float = PANEL_HEIGHT


def in_rows(panels: Sequence[Panel]) -> list[list[Panel]]:
    """As few rows as hold the panels, about equally full, and stretched to the page's width. Tall ones come last."""
    heights = sorted({panel.height for panel in panels})
    return [row for height in heights for row in _in_rows([panel for panel in panels if panel.height == height])]


def _in_rows(panels: Sequence[Panel]) -> list[list[Panel]]:
    rows: list[list[Panel]] = []
    # A map gains nothing from being wider than its places.
    most_stretch = 3 if panels[0].height == PANEL_HEIGHT else 1.2
    left = [panel.width + GUTTER for panel in panels]
    while left:
        even = sum(left) / math.ceil(sum(left) / (ROW_WIDTH + GUTTER))
        count = 1
        while count < len(left) and sum(left[:count]) < even and sum(left[: count + 1]) <= ROW_WIDTH + GUTTER:
            count += 1
        row, panels, left = panels[:count], panels[count:], left[count:]
        stretch = min(most_stretch, (ROW_WIDTH - GUTTER * (count - 1)) / sum(panel.width for panel in row))
        rows.append([replace(panel, width=math.floor(panel.width * stretch)) for panel in row])
    return rows


@contextmanager
def house_style() -> Iterator[None]:
    """Above all, no label is read as mathematics or given to TeX, whatever the user's own settings."""
    with matplotlib.rc_context(
        {
            "text.parse_math": False,
            "text.usetex": False,
            "axes.formatter.use_mathtext": False,
            "font.size": SIZE,
            "text.color": INK,
            "axes.facecolor": "none",
            "axes.grid": False,
            "axes.titley": 1.0,
            "figure.facecolor": "white",
            "figure.autolayout": False,
            "figure.constrained_layout.use": False,
            "savefig.facecolor": "auto",
            "savefig.bbox": "standard",
            "pdf.fonttype": 42,
        }
    ):
        yield


class NotebookFigure(Figure):
    def _repr_png_(self) -> bytes:
        """A notebook shows a plain Figure only once pyplot has been used."""
        return as_png(self)


def as_png(figure: Figure) -> bytes:
    picture = io.BytesIO()
    with house_style():
        figure.savefig(picture, format="png", dpi=DPI)
    return picture.getvalue()


def place(panel: Panel, figure: Figure, left: float, top: float, axes: Axes | None = None) -> None:
    """Margins are fixed and text is cut to fit them, which is several times as quick as a layout engine."""
    title = fitted(panel.title, panel.width, weight="bold")
    write(figure, left, top + 10, title, weight="bold")
    note, room = panel.note, panel.width - width_of(title, weight="bold") - 8
    while "; " in note and width_of(note, SIZE - 1) > room:
        note = note.rpartition("; ")[0]
    if note and room > 24:
        write(
            figure, left + panel.width, top + 10, fitted(note, room, SIZE - 1), size=SIZE - 1, color=MUTED, ha="right"
        )
    indent, foot = (_INDENT, 16) if panel.has_ticks else (0, 2)
    across, down = figure.get_size_inches() * 72
    bottom, height = down - top - panel.height + foot, panel.height - _TITLE_HEIGHT - foot
    axes = axes or blank_axes(figure)
    axes.set_position(((left + indent) / across, bottom / down, (panel.width - indent) / across, height / down))
    axes.axison = panel.has_ticks
    panel.draw(axes)


def blank_axes(figure: Figure) -> Axes:
    axes = figure.add_axes((0, 0, 1, 1))
    axes.spines[["top", "right", "left"]].set_visible(False)
    axes.spines["bottom"].set_color(RULE)
    axes.tick_params(color=RULE, labelcolor=MUTED, labelsize=SIZE - 1, length=2.5, pad=2, left=False)
    return axes


def wipe(figure: Figure) -> None:
    """Takes a panel off its axes, which can then hold another. Making axes and ticks takes as long as all the rest."""
    [axes] = figure.axes
    for artist in (*figure.texts, *axes.texts, *axes.lines, *axes.collections, *axes.patches, axes.get_legend()):
        if artist:
            artist.remove()
    axes.grid(False)


def write(figure: Figure, left: float, top: float, text: str, **style: object) -> None:
    across, down = figure.get_size_inches() * 72
    figure.text(left / across, 1 - top / down, text, None, **style)


def indent_for(axes: Axes, names: Sequence[str]) -> None:
    """Narrows the axes, if the names of the vertical ticks need more than the usual room."""
    needed = max((width_of(name, SIZE - 1) for name in names), default=0) + 5
    left, bottom, width, height = axes.get_position().bounds
    shift = max(needed - _INDENT, 0) / size_of(axes)[0] * width
    axes.set_position((left + shift, bottom, width - shift, height))


def size_of(axes: Axes) -> tuple[float, float]:
    scale = 72 / axes.figure.dpi
    return axes.bbox.width * scale, axes.bbox.height * scale
