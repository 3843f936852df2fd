"""Users' words, made to fit in a figure. Widths are in points."""

from typing import Any

from matplotlib.font_manager import FontProperties
from matplotlib.textpath import text_to_path

from hpctensor.words import escaped

SIZE = 8.5
_MOST_CHARACTERS = 200


def printable(label: Any) -> str:
    """On one line, with no control characters, and of a bounded length."""
    return escaped(_shortened(str(label), _MOST_CHARACTERS))


def width_of(text: str, size: float = SIZE, weight: str = "normal") -> float:
    font = FontProperties(size=size, weight=weight)
    return text_to_path.get_text_width_height_descent(text, font, ismath=False)[0]


def fitted(label: Any, room: float, size: float = SIZE, weight: str = "normal") -> str:
    """Cut in the middle if it is too wide, since labels often differ only at one end."""
    shown = text = printable(label)
    while len(shown) > 1 and (width := width_of(shown, size, weight)) > room:
        shown = _shortened(text, max(1, min(len(shown) - 1, int(len(shown) * room / width))))
    return shown


def _shortened(text: str, length: int) -> str:
    tail = length // 3
    return text if len(text) <= length else f"{text[: length - tail - 1]}…{text[len(text) - tail :]}"
