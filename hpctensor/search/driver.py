"""Steps solvers until they should stop, and keeps a journal from which an interrupted search can go on.

A search is a deterministic sequence of descents, each known by its `Stage`. Run again from a checkpoint, it passes over
those that are finished, and takes up the one that is not.
"""

import time
import typing
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial

from hpctensor.backends.hashing import derive_key
from hpctensor.errors import InputError
from hpctensor.objective.objective import Objective
from hpctensor.search.feasible import feasible
from hpctensor.search.strategy import Limits, Step
from hpctensor.solvers import SOLVERS, SolverConfig
from hpctensor.solvers.base import Frozen, Solver, State, Status
from hpctensor.tensor import Array

# One short step of a quasi-Newton method proves nothing, so progress is averaged over a few.
_PROGRESS_WINDOW = 3


@dataclass(frozen=True)
class Progress:
    """What an observer is told: the stage in words, and while solving, how far it has come."""

    stage: str
    iteration: int = 0
    most_iterations: int = 0
    objective: float | None = None


Observer = Callable[[Progress], None]

Cost = tuple[float, int, int]
"""Seconds, collective calls and bytes sent."""


@dataclass(frozen=True)
class Stage:
    """One descent's place in the search. Checkpoints store it, and it seeds a solver that samples."""

    step: Step
    number: int = 0
    """Which start, attempt or trial it is."""
    round: int = 0
    on_sample: bool = False

    def __str__(self) -> str:
        words = {
            "multi-start": f"start {self.number}"
            + {0: ", with more components", 1: ""}.get(self.round, f", round {self.round}"),
            "replacement": f"replacement {self.number}, {'pruned' if self.round else 'with more components'}",
            "extension": "extending to all rows",
            "tuning": f"tuning, trial {self.number + 1}",
            "solve": "solving",
            "private": f"private components, trial {self.number}",
        }
        return "on a sample of rows: " * self.on_sample + words[self.step]


SOLVE = Stage("solve")
"""The descent that converges on all the data."""


@dataclass
class Descent:
    """One run of a solver on one objective."""

    objective: Objective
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

    @property
    def is_at_outset(self) -> bool:
        """Whether it has gained nothing."""
        return self.value >= self.values[0]

    def take(self) -> Array:
        """Hands the unknowns over, so that they are held once."""
        x = self.x
        self.x = None
        return x


@dataclass
class Journal:
    """What a search has done so far."""

    descents: dict[Stage, Descent] = field(default_factory=dict)
    passes: dict[Step, float] = field(default_factory=dict)
    """The passes over the data that each step took, in the order in which the steps began."""
    seconds: float = 0.0
    solver_options: dict[str, float] = field(default_factory=dict)
    """Those that a solver has found by trial."""
    components_by_size: list[list[int]] = field(default_factory=list)
    """For each tensor, the order in which `private` tries to do without them."""


Supervisor = Callable[[Callable[[], Journal]], bool]
"""Called after each iteration, with a way to get the journal. Returns whether to wind the search up."""

Restorer = Callable[[Stage, Objective], Descent | None]
"""Returns a stage's descent from the checkpoint that is being resumed, if that has it."""


class Driver:
    """Runs the descents of one search. Its methods are collective."""

    def __init__(
        self,
        observer: Observer,
        seed: int,
        journal: Journal | None = None,
        supervisor: Supervisor = lambda _: False,
        restorer: Restorer = lambda *_: None,
    ) -> None:
        self.seed = seed
        self.journal = journal or Journal()
        self.hurried = False
        """Whether the search has been asked to stop, and has nowhere to save a checkpoint."""
        self.iteration_costs: list[Cost] = []
        """For each iteration of the latest descent that made any."""
        self.within: Step | None = None
        """The step that the search is a part of, if it is not the fit's own."""
        self._observer = observer
        self._supervisor = supervisor
        self._restorer = restorer
        self._began = time.perf_counter() - self.journal.seconds

    def descend(
        self,
        stage: Stage,
        objective: Objective,
        settings: SolverConfig,
        begin: Callable[[], Array],
        limits: Limits,
        earlier: Descent | None = None,
    ) -> Descent:
        """Runs a solver from the unknowns that `begin` gives, which is not called if a checkpoint has this stage.

        The trace goes on from that of an `earlier` descent.
        """
        if descent := self._restorer(stage, objective):
            self.journal.descents[stage] = descent
            if descent.status:
                return descent
            x = descent.take()
        else:
            x = feasible(objective, begin())
            descent = Descent(objective, None, [], list(earlier.trace) if earlier else [])
        solver = self._solver(stage, descent.objective, settings, x)
        state = solver.start(x, descent.memory)
        del x
        if not abs(state.point.value) < float("inf"):
            raise InputError(
                "The objective is not finite at the start. Check the loss, the weights and the data's units."
            )
        descent.values = descent.values or [state.point.value]
        descent.memory = None
        self.journal.descents[stage] = descent
        costs: list[Cost] = []
        self._account(stage, objective)
        words = str(stage) if self.within in (None, stage.step) else f"{self.within}: {stage}"
        while len(descent.trace) < limits.most_iterations and state.status is None:
            state = self._iterate(solver, state, descent, limits.tolerance, costs)
            if len(descent.values) - 1 == limits.patience and descent.is_at_outset:
                state = replace(state, status="stalled")
            self._account(stage, objective)
            self._observer(Progress(words, len(descent.trace), limits.most_iterations, descent.value))
            self.hurried |= self._supervisor(partial(self._snapshot, stage, solver, state))
            if self.hurried:
                state = replace(state, status="interrupted")
        self.iteration_costs = costs or self.iteration_costs
        descent.x = state.point.x
        descent.losses = state.point.losses.tolist()
        descent.status = state.status or "max_iterations"
        return descent

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Leaves the block's time out of the search's seconds."""
        since = time.perf_counter()
        yield
        self._began += time.perf_counter() - since

    def tuned(self, settings: SolverConfig) -> SolverConfig:
        """Returns the settings with the options that their solver has found by trial."""
        options = self.journal.solver_options
        return settings.model_copy(
            update={key: options[key] for key in SOLVERS[settings.method].tuned if key in options}
        )

    def _solver(self, stage: Stage, objective: Objective, settings: SolverConfig, x: Array) -> Solver:
        kind = SOLVERS[settings.method]
        for option in kind.tuned:
            if getattr(self.tuned(settings), option) is None:
                self.journal.solver_options[option] = kind(objective, settings, self.seed, -1).tune(option, x)
        key = derive_key(typing.get_args(Step).index(stage.step), stage.number, stage.round)
        return kind.create(objective, self.tuned(settings), self.seed, key)

    def _account(self, stage: Stage, objective: Objective) -> None:
        """Books to a stage's step the passes that no step has yet."""
        passes = self.journal.passes
        step = self.within or stage.step
        passes[step] = passes.get(step, 0.0) + objective.work.passes - sum(passes.values())

    def _iterate(self, solver: Solver, state: State, descent: Descent, tolerance: float, costs: list[Cost]) -> State:
        objective = solver.objective
        before = _meters(objective)
        state = solver.step(state)
        least_gain = max(tolerance * (state.point.value - objective.floor), objective.noise(state.point))
        if tolerance and state.status is None and len(descent.values) >= _PROGRESS_WINDOW:
            gain = (descent.values[-_PROGRESS_WINDOW] - state.point.value) / _PROGRESS_WINDOW
            state = solver.check_convergence(state, least_gain) if gain <= least_gain else state
        now = _meters(objective)
        costs.append((now[0] - before[0], now[1] - before[1], now[2] - before[2]))
        descent.values.append(state.point.value)
        descent.trace.append((state.point.value, now[0] - self._began, objective.work.passes))
        return state

    def _snapshot(self, stage: Stage, solver: Solver, state: State) -> Journal:
        current = replace(
            self.journal.descents[stage],
            x=state.point.x,
            losses=state.point.losses.tolist(),
            status=state.status,
            memory=solver.freeze(state),
        )
        return replace(self.journal, descents=self.journal.descents | {stage: current}, seconds=current.trace[-1][1])


def _meters(objective: Objective) -> Cost:
    return time.perf_counter(), objective.comm.calls, objective.comm.row_bytes_sent
