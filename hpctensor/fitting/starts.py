"""Finds a good minimum at a few times the cost of one start.

Several starts race, and the worse half drops out after each lap. The first start has extra components,
and sheds the least useful ones: that separates components which an ordinary start would merge.
"""

import zlib
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from hpctensor.backends.hashing import derive_key
from hpctensor.config import SolverConfig
from hpctensor.fitting.driver import Descent, Driver, Limits
from hpctensor.fitting.initial import balanced, marginal_factors, random_factors, scaled_to_data
from hpctensor.fitting.method import DEFAULT_MEMORY, best_rate, make_solver
from hpctensor.fitting.problem import Problem
from hpctensor.fitting.refits import lifted, most_useful, poisson_stand_in
from hpctensor.objective.coupled import Objective
from hpctensor.solvers.als import ALS
from hpctensor.solvers.base import Solver
from hpctensor.tensor import Array

EXTRA_RANK = 0.5

_WARM_SWEEPS = 4
_LAP, _SHORT_LAP, _LAST_LAP = Limits(20, 1e-4), Limits(10, 1e-4), Limits(60, 1e-5)


@dataclass(frozen=True)
class Solution:
    descent: Descent
    starts: int
    settings: SolverConfig


def solve(problem: Problem, objective: Objective, settings: SolverConfig, driver: Driver) -> Solution:
    search, limits = _Search(problem, objective, settings, driver), Limits(settings.max_iterations, settings.tolerance)
    stand_in = None if problem.config.init == "random" or problem.saved else poisson_stand_in(problem, objective)
    if stand_in is None:
        return Solution(search.race("solving", limits), search.starts, search.settings())
    scouting = SolverConfig(method="lbfgs", memory=settings.memory or DEFAULT_MEMORY)
    scout = _Search(problem, stand_in, scouting, driver)
    fitted = scout.race("starting from a Poisson fit", Limits(limits.most_iterations, _LAST_LAP.tolerance))
    descent = search.descend("solving", lambda: lifted(objective, fitted.take(), search.key), limits)
    return Solution(descent, scout.starts, search.settings())


class _Search:
    def __init__(self, problem: Problem, objective: Objective, settings: SolverConfig, driver: Driver) -> None:
        self._problem, self._objective, self._settings, self._driver = problem, objective, settings, driver
        given = problem.config.starts
        self.starts = given if given != "auto" else 1 if problem.saved else _starts_worth_making(objective, settings)
        self.key = derive_key(problem.config.seed)

    def race(self, name: str, limits: Limits) -> Descent:
        if self.starts == 1:
            return self.descend(name, partial(self._begin, 0), limits)
        field: dict[int, Descent] = {}
        for start in range(self.starts):
            begin = partial(self._begin, start) if start or self._problem.saved else self._wide_beginning(limits)
            field[start] = self.descend(f"start {start + 1} of {self.starts}", begin, _within(limits, _LAP))
            field = _leaders(field, (self.starts + 1) // 2)
            if self._driver.hurried:
                break
        while len(field) > 1:
            lap = _LAP if len(field) > 2 else _LAST_LAP
            for start, so_far in field.items():
                stage = f"start {start + 1}, among the best {len(field)}"
                field[start] = self.descend(stage, so_far.take, _within(limits, lap, so_far), so_far)
            field = _leaders(field, (len(field) + 1) // 2)
        [winner] = field.values()
        return self.descend(name, winner.take, limits, winner)

    def descend(self, name: str, begin: Callable[[], Array], limits: Limits, earlier: Descent | None = None) -> Descent:
        def solver_at(x: Array) -> Solver:
            return make_solver(self._problem, self._objective, self.settings(x), zlib.crc32(name.encode()))

        return self._driver.descend(name, begin, solver_at, limits, earlier)

    def settings(self, x: Array = None) -> SolverConfig:
        """If the method needs a rate and none was given, the first call finds one by trial from `x`."""
        if self._settings.method not in ("adam", "sgd") or self._settings.rate:
            return self._settings
        rate = self._driver.find_once("rate", lambda: best_rate(self._problem, self._objective, self._settings, x))
        return self._settings.model_copy(update={"rate": rate})

    def _begin(self, start: int, extra_rank: int = 0) -> Array:
        objective, config = self._objective, self._problem.config
        rank, key = config.rank + extra_rank, derive_key(config.seed, start)
        if self._problem.saved and not start:
            factors = self._problem.saved.to_factors(objective, rank, key)
            return lifted(objective, objective.layout.to_unknowns(factors), key)
        if config.init == "random":
            return objective.layout.to_unknowns(scaled_to_data(objective, random_factors(objective, rank, key)))
        factors = marginal_factors(objective, rank, key)
        if self._settings.method == "lbfgs" and all(term.is_plain_least_squares for term in objective.terms):
            factors = balanced(objective, ALS(objective).sweep(factors, _WARM_SWEEPS))
        return objective.layout.to_unknowns(factors)

    def _wide_beginning(self, limits: Limits) -> Callable[[], Array]:
        rank = self._problem.config.rank
        extra = max(int(EXTRA_RANK * rank), 2)
        begin: Callable[[], Array] = partial(self._begin, 0, extra)
        for wide, narrower, lap in ((rank + extra, rank + extra // 2, _LAP), (rank + extra // 2, rank, _SHORT_LAP)):
            descent = self.descend(f"start 1 of {self.starts}, at rank {wide}", begin, _within(limits, lap))
            begin = partial(self._shed, descent, narrower)
        return begin

    def _shed(self, descent: Descent, rank: int) -> Array:
        return lifted(self._objective, most_useful(self._objective, descent.take(), rank), self.key)


def _starts_worth_making(objective: Objective, settings: SolverConfig) -> int:
    """Small tensors are cheap to try again, and their noise makes more minima."""
    if settings.method in ("adam", "sgd") or any(term.path == "fixed sample" for term in objective.terms):
        return 1
    return 8 if sum(term.data.totals.listed for term in objective.terms) <= 10**6 else 3


def _within(limits: Limits, lap: Limits, earlier: Descent | None = None) -> Limits:
    done = len(earlier.trace) if earlier else 0
    return Limits(min(limits.most_iterations, done + lap.most_iterations), max(limits.tolerance, lap.tolerance))


def _leaders(field: dict[int, Descent], count: int) -> dict[int, Descent]:
    ranked = sorted(field.items(), key=lambda entry: entry[1].value)
    for _, loser in ranked[count:]:
        loser.x = None
    return dict(ranked[:count])
