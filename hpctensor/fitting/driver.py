"""Steps a solver until it should stop, and keeps the record."""

import time
from collections.abc import Callable
from dataclasses import dataclass, replace

from hpctensor.errors import InputError
from hpctensor.objective.coupled import Point
from hpctensor.solvers.base import Solver, Status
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
class Run:
    """Where one start has got to."""

    point: Point
    status: Status
    trace: tuple[tuple[float, float, float], ...]
    """The objective, and the job's seconds and passes so far, after each iteration."""


class Driver:
    def __init__(self, max_iterations: int, tolerance: float, observer: Observer) -> None:
        self.max_iterations, self._tolerance, self._observer = max_iterations, tolerance, observer
        self._began = time.perf_counter()

    def descend(
        self,
        solver: Solver,
        x: Array,
        stage: str,
        iterations: int | None = None,
        trace: tuple = (),
        tolerance: float = 0,
    ) -> Run:
        """Runs for `iterations` at most, and never past `max_iterations` counting those in `trace`."""
        objective, state = solver.objective, solver.start(x)
        if not abs(state.point.value) < float("inf"):
            raise InputError(
                "The objective is not finite at the start. Check the loss, the weights and the data's units."
            )
        last = min(self.max_iterations, len(trace) + (iterations or self.max_iterations))
        values, tolerance = [state.point.value], max(tolerance, self._tolerance)
        while len(trace) < last and state.status is None:
            state = solver.step(state)
            least_gain = max(tolerance * (state.point.value - objective.floor), objective.noise)
            if tolerance and state.status is None and len(values) >= _PROGRESS_WINDOW:
                gain = (values[-_PROGRESS_WINDOW] - state.point.value) / _PROGRESS_WINDOW
                state = solver.judge(state, least_gain) if gain <= least_gain else state
            values.append(state.point.value)
            trace = (*trace, (values[-1], time.perf_counter() - self._began, objective.work.passes))
            self._observer(Progress(stage, len(trace), last, values[-1]))
        return Run(replace(state.point, gradient=None), state.status or "max_iterations", trace)
