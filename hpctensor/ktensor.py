"""A fitted model as plain data."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, Protocol

import numpy as np


class Rows(Protocol):
    """A factor matrix, which may be spread over the processes of a job. Its methods are then collective."""

    @property
    def shape(self) -> tuple[int, int]: ...

    def pieces(self) -> Iterator[np.ndarray]:
        """Consecutive bounded pieces. Only on the first process do they hold anything."""

    def whole(self) -> np.ndarray: ...


@dataclass(frozen=True)
class LocalRows:
    matrix: np.ndarray

    @property
    def shape(self) -> tuple[int, int]:
        return self.matrix.shape[0], self.matrix.shape[1]

    def pieces(self) -> Iterator[np.ndarray]:
        yield self.matrix

    def whole(self) -> np.ndarray:
        return self.matrix


@dataclass(frozen=True)
class Ktensors:
    """Kruskal tensors that share factors, with the record of their fit. It is what a result file holds."""

    factors: Mapping[str, Rows]
    labels: dict[str, np.ndarray]
    weights: dict[str, np.ndarray]
    modes: dict[str, tuple[str, ...]]
    losses: dict[str, str]
    history: dict[str, np.ndarray]
    status: str
    config: str
    summary: dict[str, Any]
    stream: dict[str, np.ndarray] = field(default_factory=dict)
    """After a stream, series with an entry for each row of the streamed mode."""
