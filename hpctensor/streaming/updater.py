"""What the tracker asks of a way to update the factors."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np

from hpctensor.streaming.slices import Slice
from hpctensor.streaming.terms import Term


class Seen(NamedTuple):
    number: int
    time_row: np.ndarray
    piece: Slice | None
    """None for a row of a saved model."""


class Updater(Protocol):
    def prime(self, past: Sequence[Seen]) -> None:
        """Takes the factors as fitted to these slices."""

    def update(self, seen: Seen, terms: Sequence[Term]) -> None:
        """Changes the basis, whose factors may have grown since the last call. Collective."""

    def freeze(self) -> Any:
        """Its memory, as a tree that `state.save_state` can write."""

    def thaw(self, frozen: Any) -> None: ...
