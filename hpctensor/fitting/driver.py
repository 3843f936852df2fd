"""Steps solvers until they should stop, and keeps a journal from which an interrupted search can go on.

A search is a fixed sequence of named descents. Run again with its journal, it passes over those that are
finished, and takes up the one that is not.
"""

import time
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from hpctensor.errors import InputError
from hpctensor.objective.objective import Objective
from hpctensor.solvers.base import Frozen, Solver, State, Status
from hpctensor.tensor import Array

# One short step of a quasi-Newton method proves nothing, so progress is averaged over a few.
_PROGRESS_WINDOW = 3


@dataclass(frozen=True)
class Progress:
    """What an observer is told: the stage's name, and while solving, how far it has come."""

    stage: str
    iteration: int = 0
    most_iterations: int = 0
    objective: float | None = None


Observer = Callable[[Progress], None]


@dataclass(frozen=True)
class Limits:
    most_iterations: int
    """Counting those of the descent that this one continues."""
    tolerance: float


@dataclass
class Descent:
    x: Array | None
    """None once nothing more will be made of it."""
    values: list[float]
    """The objective at the outset and after each iteration."""
    trace: list[tuple[float, float, float]]
    """The objective, and the search's seconds and passes, after each iteration of this start so far."""
    losses: list[float] = field(default_factory=list)
    status: Status | None = None
    memory: Frozen | None = None

    @property
    def value(self) -> float:
        return self.values[-1]

    def take(self) -> Array:
        x, self.x = self.x, None
        return x

    def mapped(self, change: Callable[[Array], Array]) -> "Descent":
        """With a change to each array that has the shape of the unknowns."""
        memory = self.memory and Frozen({k: change(each) for k, each in self.memory.arrays.items()}, self.memory.facts)
        return replace(self, x=None if self.x is None else change(self.x), memory=memory)


@dataclass
class Journal:
    descents: dict[str, Descent] = field(default_factory=dict)
    findings: dict[str, Any] = field(default_factory=dict)
    seconds: float = 0.0
    passes: float = 0.0


Supervisor = Callable[[Callable[[], Journal]], bool]
"""Called after each iteration, with a way to get the journal. Returns whether to wind the search up."""


class Driver:
    def __init__(
        self, observer: Observer, journal: Journal | None = None, supervisor: Supervisor = lambda _: False
    ) -> None:
        journal = journal or Journal()
        self._journal, self._observer, self._supervisor = journal, observer, supervisor
        self._began = time.perf_counter() - journal.seconds
        self.hurried = False
        self.iteration_costs: list[tuple[float, int, int]] = []
        """Seconds, collective calls and bytes sent, for each iteration of the latest descent."""

    def descend(
        self,
        name: str,
        begin: Callable[[], Array],
        make_solver: Callable[[Array], Solver],
        limits: Limits,
        earlier: Descent | None = None,
    ) -> Descent:
        """`begin` gives the unknowns, and is not called if the journal has this descent already."""
        descent = self._journal.descents.get(name)
        if descent and descent.status:
            return descent
        x = descent.take() if descent else begin()
        solver = make_solver(x)
        state = solver.start(x, descent.memory if descent else None)
        if not abs(state.point.value) < float("inf"):
            raise InputError(
                "The objective is not finite at the start. Check the loss, the weights and the data's units."
            )
        descent = descent or Descent(None, [state.point.value], list(earlier.trace) if earlier else [])
        self._journal.descents[name], descent.memory, self.iteration_costs = descent, None, []
        del x
        while len(descent.trace) < limits.most_iterations and state.status is None:
            state = self._iterate(solver, state, descent, limits.tolerance)
            self._observer(Progress(name, len(descent.trace), limits.most_iterations, descent.value))
            self.hurried |= self._supervisor(partial(self._snapshot, name, solver, state))
            if self.hurried:
                state = replace(state, status="interrupted")
        descent.x, descent.losses = state.point.x, state.point.losses.tolist()
        descent.status = state.status or "max_iterations"
        return descent

    def on_other_rows(self, prefix: str, cut: Callable[[Array], Array], pad: Callable[[Array], Array]) -> "Driver":
        """For the descents with this prefix, whose unknowns are `cut` from the fit's. A checkpoint has them padded."""
        descents = self._journal.descents
        own = {name: descents.pop(name).mapped(cut) for name in list(descents) if name.startswith(prefix)}

        def padded(snapshot: Callable[[], Journal]) -> Journal:
            journal = snapshot()
            return replace(journal, descents=descents | {k: each.mapped(pad) for k, each in journal.descents.items()})

        def supervise(snapshot: Callable[[], Journal]) -> bool:
            self.hurried |= self._supervisor(partial(padded, snapshot))
            return self.hurried

        return Driver(
            self._observer, Journal(own, self._journal.findings, time.perf_counter() - self._began), supervise
        )

    def find_once(self, name: str, find: Callable[[], Any]) -> Any:
        if name not in self._journal.findings:
            self._journal.findings[name] = find()
        return self._journal.findings[name]

    def _iterate(self, solver: Solver, state: State, descent: Descent, tolerance: float) -> State:
        objective, before = solver.objective, _meters(solver.objective)
        state = solver.step(state)
        least_gain = max(tolerance * (state.point.value - objective.floor), objective.noise(state.point))
        if tolerance and state.status is None and len(descent.values) >= _PROGRESS_WINDOW:
            gain = (descent.values[-_PROGRESS_WINDOW] - state.point.value) / _PROGRESS_WINDOW
            state = solver.check_convergence(state, least_gain) if gain <= least_gain else state
        now = _meters(objective)
        self.iteration_costs.append((now[0] - before[0], now[1] - before[1], now[2] - before[2]))
        descent.values.append(state.point.value)
        descent.trace.append((state.point.value, now[0] - self._began, objective.work.passes))
        return state

    def _snapshot(self, name: str, solver: Solver, state: State) -> Journal:
        current = replace(
            self._journal.descents[name],
            x=state.point.x,
            losses=state.point.losses.tolist(),
            status=state.status,
            memory=solver.freeze(state),
        )
        seconds, passes = current.trace[-1][1:]
        return Journal(self._journal.descents | {name: current}, self._journal.findings, seconds, passes)


def _meters(objective: Objective) -> tuple[float, int, int]:
    return time.perf_counter(), objective.comm.calls, objective.comm.row_bytes_sent
