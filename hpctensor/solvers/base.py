"""What a solver is."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from typing import Annotated, Any, ClassVar, Literal, TypeAlias

from pydantic import Field

from hpctensor.objective.objective import Objective, Point
from hpctensor.options import Count, Keys, Strength
from hpctensor.tensor import Array

Status: TypeAlias = Literal["converged", "max_iterations", "stalled", "interrupted"]

Samples = Annotated[Count, Field(le=10**9)]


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


class Options(Keys):
    """The keys that every solver takes. One of a solver's own that is left as None is chosen from the data."""

    max_iterations: Count = Field(default=500, description="The most iterations for each start.")
    """An iteration of `adam` or `sgd` is an epoch."""
    tolerance: Strength = Field(
        default=1e-6, description="The relative progress at which to stop. 0 runs to max_iterations."
    )
    """A run has converged when the mean gain of three iterations is below this share of the objective's height above
    that of a perfect fit, so the data's units do not matter."""


class SamplingOptions(Options):
    zero_samples: Samples | None = Field(None, description="The size of the fixed sample of zeros, or of each step's.")


class Solver(ABC):
    """Turns one state into the next, from its own rows and reduced scalars. Only `step` has to be written."""

    name: ClassVar[str]
    Options: ClassVar[type[Options]] = Options
    scope: ClassVar[str] = "any problem"
    """What `supports` accepts, in words."""
    is_stochastic: ClassVar[bool] = False
    """Whether it samples every tensor's cells."""
    tuned: ClassVar[tuple[str, ...]] = ()
    """The options that `tune` finds by trial, unless they are given."""
    warm_sweeps: ClassVar[int] = 0
    """The sweeps of ALS that a start gets first, where ALS can be used."""

    def __init__(self, objective: Objective, options: Any, seed: int = 0, start: int = 0) -> None:
        self.objective, self.options = objective, options
        self.seed, self.start_number = seed, start

    @classmethod
    def create(cls, objective: Objective, options: Any, seed: int, start: int) -> "Solver":
        return cls(objective, options, seed, start)

    @classmethod
    def supports(cls, objective: Objective) -> bool:
        return True

    @classmethod
    def is_preferred(cls, objective: Objective, rank: int) -> bool:
        """Whether `method: auto` should take it, if it supports the problem and uses every key that was given."""
        return False

    @classmethod
    def defaults(cls, objective: Objective, rank: int) -> dict[str, Any]:
        """A value for each option that it will use on this problem."""
        return {}

    def tune(self, option: str, x: Array) -> Any:
        """An option's value, by trial from the first start."""
        raise KeyError(option)

    def start(self, x: Array, memory: Frozen | None = None) -> State:
        return State(self.objective.evaluate(x))

    @abstractmethod
    def step(self, state: State) -> State: ...

    def freeze(self, state: State) -> Frozen:
        return Frozen({}, {})

    def check_convergence(self, state: State, least_gain: float) -> State:
        """Called when steps have come to gain less than this. Sets the status, unless there is more to be had."""
        return replace(state, status="converged")
