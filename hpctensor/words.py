"""Pieces of text for people to read."""


def counted(count: int, noun: str, ending: str = "s") -> str:
    return f"{count:,} {noun}{ending * (count != 1)}"


def escaped(text: str) -> str:
    """Labels come from the user's files, and must not be able to steer a terminal or break a line."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)
