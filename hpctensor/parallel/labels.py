"""The labels of a long mode, of which each process of a job holds one consecutive part.

They stay so in `fit`, `plan` and `info`, from reading to saving. Every process holds all the labels of bins, of a mode
that has `names`, `labels` or `of`, and of a shared mode unless they are all numbers or all text from tables and every
tensor covers all of its own. It also does while a saved model in `init` is matched to the data.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np

from hpctensor.labels import Labels
from hpctensor.parallel.communicator import Communicator
from hpctensor.parallel.spread_array import SpreadArray, own_share

MOST_HELD_WHOLE = 2**16
"""In a job of several processes, the labels of a longer mode are spread over them."""


class SpreadLabels(Labels):
    """Labels whose length, type and own part are known locally. Every method is collective."""

    def __init__(self, parts: SpreadArray) -> None:
        super().__init__(parts.own)
        self.parts = parts

    def __len__(self) -> int:
        return len(self.parts)

    def __reduce__(self) -> Any:
        raise TypeError("Labels that are spread over a job have to be gathered before they are pickled.")

    def gather(self) -> np.ndarray:
        return self.parts.gather()

    def gathered(self) -> Labels:
        return Labels(self.gather())

    def take(self, rows: Any) -> np.ndarray:
        return self.parts.take(rows)

    def pieces(self) -> Iterator[np.ndarray]:
        return self.parts.pieces()

    def kind(self) -> str:
        kinds = self.parts.comm.allgather(super().kind())
        return "text" if "text" in kinds else kinds[0]

    def digest(self) -> str:
        return self.parts.comm.broadcast(super().digest())


def is_spread(length: int, comm: Communicator) -> bool:
    return comm.size > 1 and length > MOST_HELD_WHOLE


def held_rows(length: int, comm: Communicator) -> range:
    """Returns the rows whose labels this process has to make or read: all of a short mode, or its share of a long."""
    return own_share(length, comm) if is_spread(length, comm) else range(length)


def from_held_rows(own: np.ndarray, length: int, comm: Communicator) -> Labels:
    """Returns a mode's labels, from those of each process's `held_rows`. Collective."""
    return SpreadLabels(SpreadArray.of_parts(own, comm)) if is_spread(length, comm) else Labels(own)


def from_parts(parts: SpreadArray) -> Labels:
    """Returns labels that are spread if the mode is long, and else whole on every process. Collective."""
    return SpreadLabels(parts) if is_spread(len(parts), parts.comm) else Labels(parts.gather())
