"""Pieces of text for people to read."""

_MOST_CHARACTERS = 200

HIDDEN = "(hidden)"
"""What stands for a label that its reader is not to see."""


def counted(count: int, noun: str, ending: str = "s") -> str:
    return f"{count:,} {noun}{ending * (count != 1)}"


def escaped(text: str) -> str:
    """Labels come from the user's files, and must not be able to steer a terminal or break a line."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)


def printable(label: object) -> str:
    """On one line, with no control characters, and of a bounded length."""
    return escaped(shortened(str(label), _MOST_CHARACTERS))


def shortened(text: str, length: int) -> str:
    """Cut in the middle if it is too long, since labels often differ only at one end."""
    tail = length // 3
    return text if len(text) <= length else f"{text[: length - tail - 1]}…{text[len(text) - tail :]}"


def rounded(number: float) -> str:
    """A number in few characters, to be read at a glance.

    >>> [rounded(number) for number in (0.01234, -1.5, 1234.5, 56_789_000, 4e-7)]
    ['0.012', '-1.5', '1,234', '56.8M', '4e-07']
    """
    size = abs(number)
    if 1e6 <= size < 1e15:
        power, letter = next((power, letter) for power, letter in ((12, "T"), (9, "G"), (6, "M")) if size >= 10**power)
        return f"{number / 10**power:.1f}{letter}"
    return format(number, ",.0f" if 100 <= size < 1e6 else "z.3g" if size >= 1 else "z.2g")
