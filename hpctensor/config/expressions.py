"""The SQL expressions of `derive`, taken apart into their syntax and their columns.

Polars opens the files that a subquery names while it parses it, and a stored model may come from anyone. So the text
is checked here, before Polars sees it, and Polars gets it put together anew from the tokens that passed.
"""

import re
from dataclasses import dataclass
from typing import Self

from hpctensor.times import ISO_TIME

MAX_CHARACTERS = 10_000

_TEXT = r"'(?:[^']|'')*+'"
_QUOTED = r'"(?:[^"]|"")*+"'
_NAME = rf"{_QUOTED}|[^\W\d]\w*"
_KEYWORDS = "and|or|xor|not|is|in|null|true|false|i?like|rlike|regexp|between|distinct|from|for|both|leading|trailing"
_SYNTAX = (
    r"(?:::|as\b)\s*\w+(?:\s+(?:precision|varying)\b)?"  # a type
    r"|extract\s*\(\s*\w+"  # a part of a time
    r"|\w++(?=\s*[('])"  # a function, or the type of a constant
    r"|similar\s+to\b|array(?=\s*\[)|\d[\w.]*|[-+*/%<>=!|~^&:.,()\[\]\s]"
)
_BEYOND_THE_ROW = {
    "a subquery": r"\bselect\b|\(\s*(from|with|table|values|insert|update|delete|merge)\b|\bread_\w+\s*\(",
    "a window": r"\)\s*over\b",
    "the clock or chance": r"\b(?!pi\b)\w+\s*\(\s*\)|\bcurrent_(date|time|timestamp)\b|\blocaltime\w*\s*\(",
}
# A column, {0}, beside arithmetic or an order, in a strict cast, or with a number in place of its blanks.
_AS_QUANTITY = (
    r"(?:(?:[-+*/%<]|(?<![-<>])>|[<>]=|\bbetween)\s*|\b(?:greatest|least)\s*\([^()]*){0}(?!\s*::)"
    r"|{0}\s*(?:[+*/%>]|-(?!>)|<(?!>)|(?:not\s+)?between\b|::\s*{1})"
    r"|\bcast\s*\(\s*{0}\s+as\s+{1}|\b(?:coalesce|ifnull)\s*\(\s*{0}\s*,\s*-?\d"
)
_NO_TEXT_TYPE = r"(?!\s|text|string|varchar|char)"


@dataclass(frozen=True)
class Expression:
    """An expression that names no file, no other row and no time but its row's."""

    tokens: tuple[str | int, ...]
    """A column stands here as its place in `paths`."""
    paths: tuple[tuple[str, ...], ...]
    """Each column that is read, followed by the fields that lead into it."""

    @classmethod
    def parse(cls, text: str) -> Self:
        """Raises a `ValueError` that says what is wrong. Aggregates are left for Polars to find."""
        if not text.strip() or len(text) > MAX_CHARACTERS:
            raise ValueError(f"give an SQL expression of at most {MAX_CHARACTERS:,} characters")
        unquoted = re.sub(f"{_TEXT}|{_QUOTED}", "''", text)
        if "--" in unquoted or "/*" in unquoted:
            raise ValueError("an expression has no comments. Remove them")
        for what, pattern in _BEYOND_THE_ROW.items():
            if re.search(pattern, unquoted, re.IGNORECASE):
                raise ValueError(f"an expression can read its row and nothing else, so it cannot use {what}")
        # Outside a CASE, `when` and `end` are usual names of columns.
        keywords = _KEYWORDS + "|case|when|then|else|end" * bool(re.search(r"\bcase\b", unquoted, re.IGNORECASE))
        token = rf"(?P<text>{_TEXT})|{_SYNTAX}|(?:{keywords})\b|(?P<path>(?:{_NAME})(?:\.(?:{_NAME}))*)|(?P<other>.)"
        # Polars' DATE would guess the order of day and month, where a cast leaves it to our reader.
        text = re.sub(rf"(?i)({_TEXT}|{_QUOTED})|\b(date|timestamp)\s*\(\s*([\w.]+|{_QUOTED})\s*\)", _as_cast, text)
        tokens: list[str | int] = []
        paths: dict[tuple[str, ...], int] = {}
        for found in re.finditer(token, text, re.IGNORECASE):
            if found["other"]:
                raise ValueError(f"{found[0]} is out of place. Put text in single quotes, and odd names in double ones")
            if found["path"]:
                path = tuple(map(_unquoted, re.findall(_NAME, found[0])))
                tokens.append(paths.setdefault(path, len(paths)))
            else:
                # Directly after a letter, a quote would open another kind of text, such as E'\''.
                tokens.append(f" {found[0]} " if found["text"] else found[0])
        return cls(tuple(tokens), tuple(paths))

    @property
    def columns(self) -> list[str]:
        return [path[0] for path in self.paths]

    @property
    def has_text(self) -> bool:
        return any(str(token).startswith(" '") for token in self.tokens)

    def sql(self, with_times: bool = False) -> str:
        """The text, with the columns c0, c1, ... for `paths`, and perhaps with texts such as '2023-01-31' as times."""

        def written(token: str | int) -> str:
            if isinstance(token, int):
                return f" c{token} "
            is_time = with_times and token.startswith(" '") and ISO_TIME.fullmatch(token[2:-2])
            return f"{token}::timestamp " if is_time else token

        return "".join(map(written, self.tokens))

    def uses_as_quantity(self, place: int) -> bool:
        """Whether one of `paths` stands where a number or a time is meant, although SQL might take text."""
        pattern = _AS_QUANTITY.format(rf"\bc{place}\b", _NO_TEXT_TYPE)
        return bool(re.search(pattern, re.sub(_TEXT, "''", self.sql()), re.IGNORECASE))


def without_plus(sql: str) -> str:
    """An expression that takes the same numbers and times, and no texts in their place."""
    return re.sub(rf"({_TEXT})|\+", lambda found: found[1] or " - ", sql)


def _as_cast(found: re.Match[str]) -> str:
    return found[1] or f"CAST({found[3]} AS {found[2]})"


def _unquoted(name: str) -> str:
    return name[1:-1].replace('""', '"').strip() if name.startswith('"') else name
