"""Finds a good minimum at a few times the cost of one start.

Several starts race, and the worse half drops out after each lap. The first start has extra components,
and sheds the least useful ones: that separates components which an ordinary start would merge. Under
`init: mixed` the others differ in kind, and the winner is then mended from its residual.
A checkpoint knows the stages by their names, so those must stay as they are.
"""

import zlib
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from hpctensor.backends.hashing import derive_key
from hpctensor.config import Config
from hpctensor.cp.constraints import L1
from hpctensor.fitting.driver import Descent, Driver, Limits
from hpctensor.fitting.feasible import feasible
from hpctensor.fitting.few_rows import FewRows
from hpctensor.fitting.resizing import most_useful, widened, without_most_redundant
from hpctensor.fitting.stand_ins import stand_in_for, thinned
from hpctensor.fitting.starts import (
    balanced,
    lifted,
    marginal_factors,
    random_factors,
    scaled_to_data,
    signed_factors,
    spectral_start,
    spectral_tensor,
)
from hpctensor.objective.objective import Objective
from hpctensor.solvers import SOLVERS, SolverConfig, resolve
from hpctensor.solvers.als import can_sweep, sweep
from hpctensor.solvers.base import Solver
from hpctensor.solvers.lbfgs import DEFAULT_MEMORY
from hpctensor.tensor import Array

EXTRA_RANK = 0.5

_LAP, _SHORT_LAP, _LAST_LAP = Limits(20, 1e-4), Limits(10, 1e-4), Limits(60, 1e-5)
# Of what the winner on few entries gains there, so much has to hold on all of them.
_KEPT_GAIN = 0.7
# A winner on few rows needs no mending if some steps on all leave at most so many times as much unexplained.
_FIRST_STEPS, _AS_WELL = Limits(3, 1e-4), 1.1
# Of what is explained: where the draw lets so much noise be fitted, its starts have raced for that.
_MOST_NOISE = 0.05
# Of the baseline's loss: a model that leaves less has nothing to mend.
_EXACT = 1e-12
# Mending goes on while it gains this share of what is explained, or of what is not.
_PROBES, _MOST_MENDS, _GAIN_OF_A_MEND = 4, 5, 2e-3
_SHARES_OF_NO_ACCOUNT = 1e-3, 1e-4, 1e-6, 1e-9

Start = Callable[[Objective, int, int, int], Array]
"""Gives the unknowns for an objective, a rank, the number of the start, and its key."""


@dataclass(frozen=True)
class Solution:
    descent: Descent
    starts: int
    settings: SolverConfig


def solve(
    config: Config,
    objective: Objective,
    driver: Driver,
    given: Start | None = None,
    most_starts: int | None = None,
    prefix: str = "",
) -> Solution:
    """Searches as `rank`, `seed`, `init`, `starts` and `solver` say. The stages' names get the prefix. Collective."""
    settings = resolve(config.solver, objective, config.rank)
    search = _Search(config, objective, settings, driver, given, most_starts, prefix)
    limits = Limits(settings.max_iterations, settings.tolerance)
    if given or config.init == "random" or not (found := stand_in_for(config, objective)):
        return Solution(search.race("solving", limits), search.starts, search.tuned())
    stage, stand_in = found
    scouting = SolverConfig.model_validate(
        {"method": "lbfgs", "memory": settings.model_dump()["memory"] or DEFAULT_MEMORY}
    )
    scout = _Search(config, stand_in, scouting, driver, None, most_starts, prefix)
    fitted = scout.race(stage, Limits(limits.most_iterations, _LAST_LAP.tolerance), is_for_a_start=True)
    return Solution(search.descend("solving", partial(search.taken_over, fitted), limits), scout.starts, search.tuned())


def go_on(
    config: Config, objective: Objective, driver: Driver, name: str, run: Descent, before: Objective, limits: Limits
) -> Descent:
    """A descent from where another ended, whose objective had other weights, penalties or parameters. Collective."""

    def begin() -> Array:
        layout = objective.layout
        factors = layout.to_factors(run.take())
        if any(
            new.loss.parameters != old.loss.parameters for new, old in zip(objective.terms, before.terms, strict=True)
        ):
            factors = scaled_to_data(objective, factors, only_nonnegative=True)
        return layout.to_unknowns(balanced(objective, factors) if layout.structure.is_penalised else factors)

    return _Search(config, objective, config.solver, driver, None).descend(name, begin, limits)


def with_exact_zeros(objective: Objective, run: Descent) -> Descent:
    """Square roots only tend to zero, so under L1 those that are all but there are set to it, if that costs nothing."""
    layout = objective.layout
    roots = [
        rows
        for factor, rows in zip(layout.factors, layout.rows, strict=True)
        if factor.sqrt_parametrized and any(isinstance(each, L1) for each in factor.penalties)
    ]
    if not roots:
        return run
    point = objective.evaluate(run.x)
    for share in _SHARES_OF_NO_ACCOUNT:
        x = point.x.copy()
        for rows in roots:
            own = point.x[rows] * point.x[rows]
            is_falling = point.gradient[rows] * point.x[rows] > 0
            x[rows] *= ~(is_falling & (own < share * own.sum(axis=1, keepdims=True)))
        with np.errstate(all="ignore"):
            trial = objective.evaluate(x, with_gradient=False)
        if trial.value <= point.value + objective.noise(point):
            return replace(run, x=x, values=[*run.values[:-1], trial.value], losses=trial.losses.tolist())
    return run


class _Search:
    def __init__(
        self,
        config: Config,
        objective: Objective,
        settings: SolverConfig,
        driver: Driver,
        given: Start | None,
        most_starts: int | None = None,
        prefix: str = "",
    ) -> None:
        self._config, self._objective, self._settings = config, objective, settings
        self._driver, self._given = driver, given
        self._solver = SOLVERS[settings.method]
        self._prefix, self._is_mixed = prefix, config.init in ("auto", "mixed")
        self._is_positive = any(term.loss.nonnegative for term in objective.terms)
        self._is_of_logarithms = any(term.is_of_logarithms for term in objective.terms)
        self._is_sampled = self._solver.is_stochastic or any(term.path == "fixed sample" for term in objective.terms)
        starts = config.starts if config.starts != "auto" else 1 if given else self._starts_worth_making()
        self.starts = min(starts, most_starts or starts)
        self.key = derive_key(config.seed)

    def race(self, name: str, limits: Limits, is_for_a_start: bool = False) -> Descent:
        may_draw, found = self._is_mixed and not self._given and not self._is_sampled, None
        if may_draw and (self.starts > 1 or self._objective.terms[0].data.array is not None):
            found = self._winner_on_few_rows(limits, _FIRST_STEPS if is_for_a_start else _LAST_LAP)
        if self.starts == 1 and not found:
            return self.descend(name, partial(self._begin, 0), limits)
        winner, is_mended = found or (self._winner_on_few_entries(limits) if may_draw else None, False)
        if winner and is_mended and is_for_a_start:
            return winner
        winner = winner or self._winner(limits)
        winner = winner if is_mended else self._mend(winner, limits)
        return self.descend(name, winner.take, limits, winner)

    def taken_over(self, run: Descent) -> Array:
        """A start from where a descent on a stand-in has ended."""
        x = lifted(self._objective, run.take(), self.key)
        return x if any(factor.positive for factor in self._objective.layout.factors) else balanced(self._objective, x)

    def _winner_on_few_rows(self, limits: Limits, lap: Limits) -> tuple[Descent, bool] | None:
        """It is mended there. That will do if it fits all the rows about as well as it did those, which is told too."""
        if not (few := FewRows.of(self._objective, self._config.rank)):
            return None
        prefix = self._prefix + "few rows: "

        def begin() -> Array:
            driver = self._driver.on_other_rows(prefix, few.cut, few.padded)
            scout = _Search(self._config, few.objective, self._settings, driver, None, self.starts, prefix)
            rough = replace(limits, tolerance=max(limits.tolerance, _LAST_LAP.tolerance))
            best = scout._mend(scout._winner(rough), rough)
            best = scout.descend("winner", best.take, rough, best)
            self._driver.find_once(prefix, lambda: [best.value - few.objective.floor, scout.starts])
            return lifted(self._objective, few.filled_in(best.take()), self.key)

        run = self.descend("winner, on all rows", begin, _within(limits, lap))
        unexplained, starts = self._driver.find_once(prefix, list)
        if few.freedom(self._config.rank) * unexplained > _MOST_NOISE * (self._objective.of_baseline - run.value):
            run.x = None
            return None
        self.starts = starts
        return run, run.value - self._objective.floor <= _AS_WELL * unexplained

    def _winner_on_few_entries(self, limits: Limits) -> Descent | None:
        """None where there is no such draw, or where its winner has fitted the draw's own noise."""
        if not (few := thinned(self._objective)):
            return None
        scout = _Search(
            self._config, few, self._settings, self._driver, None, self.starts, self._prefix + "few entries: "
        )
        best = scout._winner(limits)
        best = scout.descend("winner", best.take, _within(limits, _LAST_LAP, best), best)
        run = self.descend("winner, on all entries", partial(self.taken_over, best), _within(limits, _SHORT_LAP))
        if self._objective.of_baseline - run.value < _KEPT_GAIN * (few.of_baseline - best.value):
            run.x = None
            return None
        self.starts = scout.starts
        return run

    def _winner(self, limits: Limits) -> Descent:
        field: dict[int, Descent] = {}
        can_widen = self._objective.layout.structure.takes_any_rank
        agree = self._is_mixed and self._config.starts == "auto"
        for start in range(self.starts):
            is_wide = can_widen and not start and not self._given
            begin = self._wide_beginning(limits) if is_wide else partial(self._begin, start)
            field[start] = self.descend(f"start {start + 1} of {self.starts}", begin, _within(limits, _LAP))
            agree = agree and all(self._are_twins(field[start], other) for other in field.values())
            field = self._leaders(field, half := (self.starts + 1) // 2)
            if agree and start + 1 == half > 1:
                # Starts of every kind have met, so the other half would tell nothing new.
                self.starts = half
                break
            if self._driver.hurried:
                break
        while len(field) > 1:
            lap = _LAP if len(field) > 2 else _LAST_LAP
            for start, so_far in field.items():
                stage = f"start {start + 1}, among the best {len(field)}"
                field[start] = self.descend(stage, so_far.take, _within(limits, lap, so_far), so_far)
            field = self._leaders(field, (len(field) + 1) // 2)
        [winner] = field.values()
        return winner

    def descend(self, name: str, begin: Callable[[], Array], limits: Limits, earlier: Descent | None = None) -> Descent:
        def solver_at(x: Array) -> Solver:
            return self._solver.create(self._objective, self.tuned(x), self._config.seed, zlib.crc32(name.encode()))

        return self._driver.descend(
            self._prefix + name, lambda: feasible(self._objective, begin()), solver_at, limits, earlier
        )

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
        factors = self._factors_of_kind(start, rank, key)
        if self._solver.warm_sweeps and can_sweep(objective, filling_in=self._is_mixed):
            factors = balanced(objective, sweep(objective, factors, self._solver.warm_sweeps, is_start=True))
        return layout.to_unknowns(factors)

    def _factors_of_kind(self, start: int, rank: int, key: int) -> Array:
        objective = self._objective
        if not self._is_mixed:
            return marginal_factors(objective, rank, key)
        if start % 3 < 2 and (t := spectral_tensor(objective, rank)) is not None and (start or self.starts == 1):
            return spectral_start(objective, t, rank, key)
        # Counts, and the large tensors that have few starts, have skewed rows that only the marginals suit.
        if self.starts > 3 and start % 2 and not (self._is_positive or self._is_of_logarithms):
            if start % 4 == 1 or all(factor.nonnegative for factor in objective.layout.factors):
                return scaled_to_data(objective, random_factors(objective, rank, key))
            return signed_factors(objective, rank, key)
        return marginal_factors(objective, rank, key)

    def _mend(self, best: Descent, limits: Limits) -> Descent:
        """Gives the winner a component from its residual and takes its most redundant one, while that gains."""
        objective, rank, layout = self._objective, self._config.rank, self._objective.layout
        is_free = layout.structure.takes_any_rank and not any(factor.is_fixed for factor in layout.factors)
        if not (self._is_mixed and is_free and (self._is_of_logarithms or not self._is_sampled)):
            return best
        for attempt in range(1, _MOST_MENDS + 1):
            if self._driver.hurried or best.value - objective.floor <= _EXACT * (
                objective.of_baseline - objective.floor
            ):
                break
            wider = partial(widened, objective, best.x, _PROBES, derive_key(self._config.seed, attempt, 1))
            wide = self.descend(f"mend {attempt}, at rank {rank + 1}", wider, _within(limits, _SHORT_LAP))
            mended = self.descend(f"mend {attempt}", partial(self._merge, wide), _within(limits, _LAP))
            scale = min(best.value - objective.floor, abs(objective.of_baseline - best.value))
            gain = best.value - mended.value
            best, loser = (mended, best) if gain > _LAP.tolerance * scale else (best, mended)
            loser.x = None
            if not gain > _GAIN_OF_A_MEND * scale:
                break
        return best

    def _merge(self, descent: Descent) -> Array:
        return lifted(self._objective, without_most_redundant(self._objective, descent.take()), self.key)

    def _leaders(self, field: dict[int, Descent], count: int) -> dict[int, Descent]:
        """The best so many. Mixed starts that have come to rest at one value count as one."""
        kept: dict[int, Descent] = {}
        for start, run in sorted(field.items(), key=lambda entry: entry[1].value):
            is_twin = any(self._are_twins(run, other) for other in kept.values())
            if len(kept) < count and not (is_twin and self._is_mixed):
                kept[start] = run
            else:
                run.x = None
        return kept

    def _are_twins(self, run: Descent, other: Descent) -> bool:
        near = _LAP.tolerance * (run.value - self._objective.floor)
        return run.status == "converged" and abs(run.value - other.value) <= near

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
        if self._is_sampled:
            # A model of logarithms has no Poisson fit to start from, and a lone start often loses a component.
            return 2 if self._is_mixed and self._is_of_logarithms else 1
        return 8 if sum(term.data.stats.listed for term in self._objective.terms) <= 10**6 else 3


def _within(limits: Limits, lap: Limits, earlier: Descent | None = None) -> Limits:
    done = len(earlier.trace) if earlier else 0
    return Limits(min(limits.most_iterations, done + lap.most_iterations), max(limits.tolerance, lap.tolerance))
