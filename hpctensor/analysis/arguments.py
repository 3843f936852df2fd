"""Checks the arguments that questions to a model have in common."""

import os
from collections.abc import Collection, Iterable
from numbers import Integral
from pathlib import Path
from typing import Any

from hpctensor.cp.ktensor import Ktensors
from hpctensor.errors import InputError, argument

MOST_CELLS = 10**6
"""The most lines in an answer that lists cells."""


def one_tensor(model: Ktensors, given: Any, among: Collection[str] | None = None) -> str:
    """Returns the tensor that was named, or else the only one there is `among` those that would do."""
    names = list(among or model.modes)
    if given is None and len(names) > 1:
        example = argument("tensor", names[0])
        raise InputError(f"The model couples {', '.join(names)}. Say which tensor is meant, as in {example}.")
    if given is not None and not _is_among(given, names):
        raise InputError(f'There is no tensor "{given}" to use. Choose from {", ".join(names)}.')
    return given or names[0]


def checked_mode(model: Ktensors, mode: Any, purpose: str = "which mode is meant") -> str:
    """Returns `mode` if the model has it. `purpose` completes the sentence "Say ..." where none was given."""
    if not _is_among(mode, model.factors):
        cause = f"Say {purpose}, with {argument('mode')}" if mode is None else f'The model has no mode "{mode}"'
        raise InputError(f"{cause}. Choose from {', '.join(model.factors)}.")
    return mode


def tensors_with(model: Ktensors, mode: str, tensor: str | None = None) -> list[str]:
    """Returns the tensors that have the mode, or the one of them that was named."""
    names = [name for name, modes in model.modes.items() if mode in modes]
    return names if tensor is None else [one_tensor(model, tensor, names)]


def is_whole(number: Any, least: int, most: float) -> bool:
    return isinstance(number, Integral) and not isinstance(number, bool) and least <= int(number) <= most


def checked_path(path: Any) -> Path:
    if not isinstance(path, str | os.PathLike):
        raise InputError(f"path: give the name of a file, not {path!r}.")
    return Path(path)


def as_list(given: Any) -> list[Any]:
    """Returns the items of a collection, or a list of the one item that was given in its place."""
    return list(given) if isinstance(given, Iterable) and not isinstance(given, str) else [given]


def check_count(count: Any) -> None:
    if not is_whole(count, 1, MOST_CELLS):
        raise InputError(f"Ask for 1 to {MOST_CELLS:,} cells, not {count!r}.")


def _is_among(name: Any, names: Collection[str]) -> bool:
    return isinstance(name, str) and name in names
