"""YAML in and out."""

import copy
import io
import math
from collections.abc import Iterable
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from ruamel.yaml import YAML, YAMLError, events
from ruamel.yaml.error import MarkedYAMLError

from hpctensor.errors import InputError

DEEPEST_NESTING = 32
# In values and characters. A few lines of aliases to aliases can stand for billions.
_MOST_FROM_ALIASES = 1_000_000


def read_yaml(text: str | bytes, origin: str) -> Any:
    try:
        return copy.deepcopy(_parsed(text))
    except (YAMLError, ValueError, TypeError) as error:
        mark = getattr(error, "problem_mark", None)
        problem = str(getattr(error, "problem", None) or error).split(" with value")[0]
        raise InputError(f"{origin}{f', line {mark.line + 1}' if mark else ''}: {problem}. Correct the YAML.") from None


@lru_cache(maxsize=4)
def _parsed(text: str | bytes) -> Any:
    """Each question to a model reads its configuration, which may hold many names."""
    _check_extent(YAML(typ="safe", pure=True).parse(text))
    return YAML(typ="safe", pure=True).load(text)


def as_yaml(content: Any) -> str:
    """With the keys in their own order."""
    yaml, text = YAML(typ="safe"), io.StringIO()
    yaml.sort_base_mapping_type_on_output = False  # type: ignore[assignment]
    yaml.dump(content, text)
    return text.getvalue()


@dataclass
class _Extent:
    """How large and how deep a value is once its aliases are written out."""

    size: float = 1
    depth: int = 0
    anchor: str | None = None


def _check_extent(parsed: Iterable[events.Event]) -> None:
    """Refuses a document that expands or nests without end, as it is parsed and before any of it is built."""
    enclosing = [_Extent()]
    anchored: dict[str | None, _Extent] = {}
    from_aliases = 0.0
    for event in parsed:
        if isinstance(event, events.CollectionStartEvent):
            enclosing.append(_Extent(anchor=event.anchor))
            # Until the collection closes, an alias to it would be an alias to itself.
            anchored[event.anchor] = _Extent(size=math.inf)
            value = _Extent(size=0)
        elif isinstance(event, events.CollectionEndEvent):
            value = enclosing.pop()
            anchored[value.anchor] = value
        elif isinstance(event, events.ScalarEvent):
            value = anchored[event.anchor] = _Extent(size=1 + len(event.value))
        elif isinstance(event, events.AliasEvent):
            value = anchored.get(event.anchor, _Extent())
            from_aliases += value.size
        else:
            continue
        enclosing[-1].size += value.size
        enclosing[-1].depth = max(enclosing[-1].depth, value.depth + 1)
        if from_aliases > _MOST_FROM_ALIASES:
            problem = f"aliases expand to more than {_MOST_FROM_ALIASES:,} characters"
            raise MarkedYAMLError(problem=problem, problem_mark=event.start_mark)
        if len(enclosing) - 1 + value.depth > DEEPEST_NESTING:
            problem = f"lists and mappings nest more than {DEEPEST_NESTING} deep"
            raise MarkedYAMLError(problem=problem, problem_mark=event.start_mark)
