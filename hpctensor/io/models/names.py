"""The names that people give to components."""

from collections.abc import Mapping
from numbers import Integral
from typing import Any

from hpctensor.errors import InputError


def check_component(number: Any, rank: int) -> None:
    if not isinstance(number, Integral) or not 1 <= int(number) <= rank:
        raise InputError(f"The model has no component {number!r}. They are numbered from 1 to {rank}.")


def with_names(names: Mapping[int, str], changes: Mapping[int, str | None], rank: int) -> dict[int, str]:
    """An empty name removes the one that was there."""
    if not isinstance(changes, Mapping):
        raise InputError('names: give them by the numbers of their components, as in {1: "Commuters"}.')
    for number, name in changes.items():
        check_component(number, rank)
        if not isinstance(name, str | None):
            raise InputError(f"The name of component {number} is {name!r}. Give a text.")
    merged = {**names, **{int(number): (name or "").strip() for number, name in changes.items()}}
    return {number: name for number, name in sorted(merged.items()) if name}
