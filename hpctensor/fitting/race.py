"""Finds a good minimum at a few times the cost of one start.

Several starts race, and the worse half drops out after each lap. The first start has extra components,
and sheds the least useful ones: that separates components which an ordinary start would merge.
A checkpoint knows the stages by their names, so those must stay as they are.
"""

import zlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial

from hpctensor.backends.hashing import derive_key
from hpctensor.config import Config
from hpctensor.fitting.driver import Descent, Driver, Limits
from hpctensor.fitting.feasible import feasible
from hpctensor.fitting.problem import given_weights
from hpctensor.fitting.starts import balanced, lifted, marginal_factors, most_useful, random_factors, scaled_to_data
from hpctensor.objective.losses import Poisson
from hpctensor.objective.objective import Objective
from hpctensor.objective.term import Term
from hpctensor.solvers import SOLVERS, SolverConfig, resolve
from hpctensor.solvers.als import can_sweep, sweep
from hpctensor.solvers.base import Solver
from hpctensor.solvers.lbfgs import DEFAULT_MEMORY
from hpctensor.tensor import Array

EXTRA_RANK = 0.5

_LAP, _SHORT_LAP, _LAST_LAP = Limits(20, 1e-4), Limits(10, 1e-4), Limits(60, 1e-5)

Start = Callable[[Objective, int, int, int], Array]
"""Gives the unknowns for an objective, a rank, the number of the start, and its key."""


@dataclass(frozen=True)
class Solution:
    descent: Descent
    starts: int
    settings: SolverConfig


def solve(config: Config, objective: Objective, driver: Driver, given: Start | None = None) -> Solution:
    """Searches as `rank`, `seed`, `init`, `starts` and `solver` say. Collective."""
    settings = resolve(config.solver, objective, config.rank)
    search = _Search(config, objective, settings, driver, given)
    limits = Limits(settings.max_iterations, settings.tolerance)
    weights = given_weights(config, objective.layout.structure)
    stand_in = None if config.init == "random" or given else _poisson_stand_in(objective, weights)
    if stand_in is None:
        return Solution(search.race("solving", limits), search.starts, search.tuned())
    memory = settings.model_dump()["memory"] or DEFAULT_MEMORY
    scout = _Search(config, stand_in, SolverConfig.model_validate({"method": "lbfgs", "memory": memory}), driver, None)
    fitted = scout.race("starting from a Poisson fit", Limits(limits.most_iterations, _LAST_LAP.tolerance))
    descent = search.descend("solving", lambda: lifted(objective, fitted.take(), search.key), limits)
    return Solution(descent, scout.starts, search.tuned())


class _Search:
    def __init__(
        self, config: Config, objective: Objective, settings: SolverConfig, driver: Driver, given: Start | None
    ) -> None:
        self._config, self._objective, self._settings = config, objective, settings
        self._driver, self._given = driver, given
        self._solver = SOLVERS[settings.method]
        self.starts = config.starts if config.starts != "auto" else 1 if given else self._starts_worth_making()
        self.key = derive_key(config.seed)

    def race(self, name: str, limits: Limits) -> Descent:
        if self.starts == 1:
            return self.descend(name, partial(self._begin, 0), limits)
        field: dict[int, Descent] = {}
        for start in range(self.starts):
            is_wide = not start and not self._given and self._objective.layout.structure.takes_any_rank
            begin = self._wide_beginning(limits) if is_wide else partial(self._begin, start)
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
            return self._solver.create(self._objective, self.tuned(x), self._config.seed, zlib.crc32(name.encode()))

        return self._driver.descend(name, lambda: feasible(self._objective, begin()), solver_at, limits, earlier)

    def tuned(self, x: Array = None) -> SolverConfig:
        """The settings, with the options that the solver finds by trial. The first call tries them from `x`."""
        found = {}
        for option in self._solver.tuned:
            if getattr(self._settings, option) is None:
                trial = self._solver(self._objective, self._settings, self._config.seed, -1)
                found[option] = self._driver.find_once(option, partial(trial.tune, option, x))
        return self._settings.model_copy(update=found)

    def _begin(self, start: int, extra_rank: int = 0) -> Array:
        objective, layout = self._objective, self._objective.layout
        rank = self._config.rank + extra_rank
        key = derive_key(self._config.seed, start)
        if self._given and (not start or any(factor.is_fixed for factor in layout.factors)):
            return self._given(objective, rank, start, key)
        if self._config.init == "random":
            return layout.to_unknowns(scaled_to_data(objective, random_factors(objective, rank, key)))
        factors = marginal_factors(objective, rank, key)
        if self._solver.warm_sweeps and can_sweep(objective):
            factors = balanced(objective, sweep(objective, factors, self._solver.warm_sweeps, is_start=True))
        return layout.to_unknowns(factors)

    def _wide_beginning(self, limits: Limits) -> Callable[[], Array]:
        rank = self._config.rank
        extra = max(int(EXTRA_RANK * rank), 2)
        begin: Callable[[], Array] = partial(self._begin, 0, extra)
        for wide, narrower, lap in ((rank + extra, rank + extra // 2, _LAP), (rank + extra // 2, rank, _SHORT_LAP)):
            descent = self.descend(f"start 1 of {self.starts}, at rank {wide}", begin, _within(limits, lap))
            begin = partial(self._shed, descent, narrower)
        return begin

    def _shed(self, descent: Descent, rank: int) -> Array:
        return lifted(self._objective, most_useful(self._objective, descent.take(), rank), self.key)

    def _starts_worth_making(self) -> int:
        """Small tensors are cheap to try again, and their noise makes more minima."""
        terms = self._objective.terms
        if self._solver.is_stochastic or any(term.path == "fixed sample" for term in terms):
            return 1
        return 8 if sum(term.data.stats.listed for term in terms) <= 10**6 else 3


def _poisson_stand_in(objective: Objective, weights: Sequence[float | None]) -> Objective | None:
    """Poisson finds the same patterns as the other losses of nonnegative models, sooner and with no pass over zeros."""
    terms = list(objective.terms)
    replaced = [
        t
        for t, term in enumerate(terms)
        if term.loss.nonnegative and not term.loss.zero_sum and term.data.stats.mass == term.data.stats.sum
    ]
    if not replaced or any(term.path == "fixed sample" and t not in replaced for t, term in enumerate(terms)):
        return None
    for t in replaced:
        data = terms[t].data
        terms[t] = Term.measured(data, Poisson(), weights[t], "closed form" if data.stats.zeros else "listed cells")
    return replace(objective, terms=terms)


def _within(limits: Limits, lap: Limits, earlier: Descent | None = None) -> Limits:
    done = len(earlier.trace) if earlier else 0
    return Limits(min(limits.most_iterations, done + lap.most_iterations), max(limits.tolerance, lap.tolerance))


def _leaders(field: dict[int, Descent], count: int) -> dict[int, Descent]:
    ranked = sorted(field.items(), key=lambda entry: entry[1].value)
    for _, loser in ranked[count:]:
        loser.x = None
    return dict(ranked[:count])
