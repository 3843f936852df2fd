"""What the driver asks of a solver."""

from dataclasses import dataclass
from typing import Any, Literal, Protocol, TypeAlias

from hpctensor.objective.coupled import Objective, Point
from hpctensor.tensor import Array

Status: TypeAlias = Literal["converged", "max_iterations", "stalled", "interrupted"]


@dataclass(frozen=True)
class State:
    point: Point
    memory: Any = None
    """Whatever else the solver carries from step to step."""
    status: Status | None = None
    """Set when the solver can go no further."""


@dataclass(frozen=True)
class Frozen:
    """A solver's memory as a checkpoint holds it."""

    arrays: dict[str, Array]
    """Each has the shape of the unknowns."""
    facts: dict[str, Any]
    """The same on every process, and such as JSON can hold."""


class Solver(Protocol):
    objective: Objective

    def start(self, x: Array, memory: Frozen | None = None) -> State: ...

    def freeze(self, state: State) -> Frozen: ...

    def step(self, state: State) -> State: ...

    def judge(self, state: State, least_gain: float) -> State:
        """Called when steps have come to gain less than this. Sets the status, unless there is more to be had."""
