"""Finds a good minimum at a few times the cost of one start.

Several starts race, and the worse half drops out after each lap. The first start has extra components,
and sheds the least useful ones: that separates components which an ordinary start would merge.
"""

from dataclasses import dataclass

import numpy as np

from hpctensor.backends.hashing import derive_key
from hpctensor.config import SolverConfig
from hpctensor.fitting.driver import Driver, Observer, Run
from hpctensor.fitting.initial import balanced, marginal_factors, random_factors, scaled_to_data
from hpctensor.fitting.method import DEFAULT_MEMORY, make_solver, with_rate
from hpctensor.fitting.problem import Problem
from hpctensor.objective.coupled import Objective
from hpctensor.objective.losses import Poisson
from hpctensor.solvers.als import ALS
from hpctensor.tensor import Array

EXTRA_RANK = 0.5

_WARM_SWEEPS = 4
_LAP_ITERATIONS, _LAP_TOLERANCE = 20, 1e-4
_LAST_LAP_ITERATIONS, _LAST_LAP_TOLERANCE = 60, 1e-5
_LIFT = 0.01


@dataclass(frozen=True)
class Solution:
    run: Run
    starts: int
    settings: SolverConfig


def solve(problem: Problem, objective: Objective, settings: SolverConfig, observer: Observer) -> Solution:
    config, driver = problem.config, Driver(settings.max_iterations, settings.tolerance, observer)
    stand_in = _poisson_stand_in(problem, objective) if config.init != "random" else None
    if stand_in is None:
        race = _Race(problem, objective, settings, driver)
        return Solution(race.run("solving"), race.starts, race.settings)
    scouting = SolverConfig(method="lbfgs", memory=settings.memory or DEFAULT_MEMORY)
    race = _Race(problem, stand_in, scouting, Driver(settings.max_iterations, _LAST_LAP_TOLERANCE, observer))
    x = _lifted(objective, race.run("starting from a Poisson fit").point.x, derive_key(config.seed))
    settings = with_rate(problem, objective, settings, x)
    return Solution(driver.descend(make_solver(problem, objective, settings, 0), x, "solving"), race.starts, settings)


class _Race:
    def __init__(self, problem: Problem, objective: Objective, settings: SolverConfig, driver: Driver) -> None:
        self._problem, self._objective, self._driver, self.settings = problem, objective, driver, settings
        given = problem.config.starts
        self.starts = _starts_worth_making(objective, settings) if given == "auto" else given

    def run(self, stage: str) -> Run:
        if self.starts == 1:
            return self._descend(self._begin(0, self._problem.config.rank), 0, stage)
        runs: list[tuple[int, Run]] = []
        for start in range(self.starts):
            x = self._begin(start, self._problem.config.rank) if start else self._begin_wide()
            runs.append((start, self._lap(x, start, f"start {start + 1} of {self.starts}")))
            runs = _best(runs, (self.starts + 1) // 2)
        while len(runs) > 1:
            length = (_LAP_ITERATIONS, _LAP_TOLERANCE) if len(runs) > 2 else (_LAST_LAP_ITERATIONS, _LAST_LAP_TOLERANCE)
            lap = f"the best {len(runs)} starts"
            runs = [(start, self._descend(run.point.x, start, lap, run.trace, *length)) for start, run in runs]
            runs = _best(runs, (len(runs) + 1) // 2)
        [(start, winner)] = runs
        return self._descend(winner.point.x, start, stage, winner.trace)

    def _begin(self, start: int, rank: int) -> Array:
        objective, config = self._objective, self._problem.config
        key = derive_key(config.seed, start)
        if config.init == "random":
            return objective.layout.to_unknowns(scaled_to_data(objective, random_factors(objective, rank, key)))
        factors = marginal_factors(objective, rank, key)
        if self.settings.method == "lbfgs" and all(term.is_plain_least_squares for term in objective.terms):
            factors = balanced(objective, ALS(objective).sweep(factors, _WARM_SWEEPS))
        return objective.layout.to_unknowns(factors)

    def _begin_wide(self) -> Array:
        rank = self._problem.config.rank
        extra = max(int(EXTRA_RANK * rank), 2)
        x = self._begin(0, rank + extra)
        for narrower, iterations in ((rank + extra // 2, _LAP_ITERATIONS), (rank, _LAP_ITERATIONS // 2)):
            x = self._descend(
                x, 0, f"start 1 of {self.starts}, at rank {x.shape[1]}", (), iterations, _LAP_TOLERANCE
            ).point.x
            x = _lifted(
                self._objective,
                _most_useful(self._objective, x, narrower),
                derive_key(self._problem.config.seed),
            )
        return x

    def _lap(self, x: Array, start: int, stage: str) -> Run:
        return self._descend(x, start, stage, (), _LAP_ITERATIONS, _LAP_TOLERANCE)

    def _descend(
        self,
        x: Array,
        start: int,
        stage: str,
        trace: tuple = (),
        iterations: int | None = None,
        tolerance: float = 0,
    ) -> Run:
        self.settings = with_rate(self._problem, self._objective, self.settings, x)
        solver = make_solver(self._problem, self._objective, self.settings, derive_key(start, len(trace)))
        return self._driver.descend(solver, x, stage, iterations, trace, tolerance)


def _starts_worth_making(objective: Objective, settings: SolverConfig) -> int:
    """Small tensors are cheap to try again, and their noise makes more minima."""
    if settings.method in ("adam", "sgd") or any(term.path == "fixed sample" for term in objective.terms):
        return 1
    return 8 if sum(term.data.totals.listed for term in objective.terms) <= 10**6 else 3


def _best(runs: list[tuple[int, Run]], count: int) -> list[tuple[int, Run]]:
    return sorted(runs, key=lambda pair: pair[1].point.value)[:count]


def _poisson_stand_in(problem: Problem, objective: Objective) -> Objective | None:
    """Poisson finds the same patterns as the other losses of nonnegative models, sooner and with no pass over zeros."""
    losses, paths = [], []
    for term in objective.terms:
        totals = term.data.totals
        replaced = term.loss.nonnegative and not term.loss.zero_sum and totals.mass == totals.sum
        losses.append(Poisson() if replaced else term.loss)
        paths.append("closed form" if replaced and totals.zeros else term.path)
    return None if losses == problem.losses or "fixed sample" in paths else problem.objective(losses, paths)


def _most_useful(objective: Objective, x: Array, rank: int) -> Array:
    """Drops, one by one, the component that the others come closest to making up."""
    moments = objective.moments(x)
    grams = [moments.product(t)[0] for t in range(len(objective.terms))]
    overlap, kept = np.sum([gram / max(gram.trace(), 1e-300) for gram in grams], axis=0), list(range(x.shape[1]))
    while len(kept) > rank:
        gram = overlap[np.ix_(kept, kept)]
        kept.pop(int(np.argmax(np.linalg.inv(gram + np.diag(1e-6 * gram.diagonal() + 1e-30)).diagonal())))
    return x.take(objective.backend.xp.asarray(kept), axis=1)


def _lifted(objective: Objective, x: Array, key: int) -> Array:
    """Makes a start of another fit's result, by moving square roots off zero, where they would stay."""
    layout = objective.layout
    if not any(factor.rooted for factor in layout.factors):
        return x
    factors, lift = balanced(objective, layout.to_factors(x)), marginal_factors(objective, x.shape[1], key)
    for factor, rows in zip(layout.factors, layout.rows, strict=True):
        if factor.rooted:
            factors[rows] += _LIFT * lift[rows]
    return layout.to_unknowns(scaled_to_data(objective, factors, only_nonnegative=True))
