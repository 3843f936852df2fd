"""What the driver asks of a solver."""

from dataclasses import dataclass
from typing import Any, Literal, Protocol, TypeAlias

from hpctensor.objective.coupled import Objective, Point
from hpctensor.tensor import Array

Status: TypeAlias = Literal["converged", "max_iterations", "stalled"]


@dataclass(frozen=True)
class State:
    point: Point
    memory: Any = None
    """Whatever else the solver carries from step to step."""
    status: Status | None = None
    """Set when the solver can go no further."""


class Solver(Protocol):
    objective: Objective

    def start(self, x: Array) -> State: ...

    def step(self, state: State) -> State: ...

    def judge(self, state: State, least_gain: float) -> State:
        """Called when steps have come to gain less than this. Sets the status, unless there is more to be had."""
