"""The interface of a method that updates a stream's factors."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

from hpctensor.objective.objective import Objective
from hpctensor.streaming.model import SolvedSlice, StreamModel


class Updater(ABC):
    """Updates every factor but the streamed mode's, one slice at a time. Its methods are collective."""

    needs_all_rows = True
    """Whether an update changes every row, and not only those that the slice touches."""

    def __init__(self, model: StreamModel, options: Any, key: int) -> None:
        """`options` are the resolved keys under `stream`, and `key` seeds the random choices."""
        self.model = model
        self.options = options
        self.key = key

    @property
    def decay(self) -> float:
        """The factor by which each new slice lowers the weight of the earlier ones, in the loss and the penalties."""
        return self.options.decay

    @abstractmethod
    def initialize(self, past: Sequence[SolvedSlice]) -> None:
        """Sets up its state for factors that were fitted to these slices. All rows are in the working set."""

    @abstractmethod
    def update(self, solved: SolvedSlice, objective: Objective) -> None:
        """Changes the factors, which may have grown since the last call, and leaves the slice's time row set."""

    @abstractmethod
    def to_record(self) -> Any:
        """Returns its state for a checkpoint."""

    @abstractmethod
    def restore(self, record: Any) -> None:
        """Takes the state that `to_record` gave, in place of `initialize`."""
