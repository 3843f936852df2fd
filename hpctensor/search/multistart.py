"""Finds a good minimum at a few times the cost of one descent.

The starts compete by successive halving (Jamieson and Talwalkar, 2016). The winner's least useful components are then
replaced by patterns of its residual, for as long as that lowers the objective. For a large tensor, both are first done
on a sample of its rows.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from itertools import count

from hpctensor.backends.hashing import derive_key
from hpctensor.objective.objective import Objective
from hpctensor.search.driver import SOLVE, Descent, Driver, Stage
from hpctensor.search.offsets import backfitted, backfitting_passes
from hpctensor.search.replacement import EXTRA_COMPONENTS, pruned, with_residual_components
from hpctensor.search.row_sample import RowSample
from hpctensor.search.spectral import spectral_start
from hpctensor.search.starts import (
    balanced,
    beside_offsets,
    marginal_factors,
    moved_off_zero,
    random_factors,
    scaled_to_data,
    signed_factors,
    warm_start,
)
from hpctensor.search.strategy import REPLACEMENT_PATIENCE, ROUND, WORTH_ANOTHER_REPLACEMENT, Limits, Strategy
from hpctensor.search.surrogate import surrogate_of
from hpctensor.solvers import SOLVERS, SolverConfig, resolve
from hpctensor.solvers.als import can_sweep, sweep
from hpctensor.tensor import Array

Start = Callable[[Objective, int, int], Array]
"""Gives the unknowns for an objective, the number of the start from 0, and its key."""


def solve(
    strategy: Strategy,
    objective: Objective,
    settings: SolverConfig,
    driver: Driver,
    given: Start | None = None,
    stage: Stage = SOLVE,
) -> Descent:
    """Searches for a minimum, and converges to it by the solver that the resolved `settings` name. Collective.

    Returns that last descent, which goes by the given `stage`.
    """
    limits = Limits(settings.max_iterations, settings.tolerance)
    descend = partial(driver.descend, stage, objective, settings, limits=limits)
    surrogate = objective if given else surrogate_of(objective, strategy)
    if surrogate is not objective:
        # A method that was named is for the loss that was named.
        own = SolverConfig(max_iterations=limits.most_iterations, tolerance=limits.tolerance)
        search = _Search(strategy, surrogate, resolve(own, surrogate, strategy.rank), driver)
        found = search.from_row_sample() or search.from_starts()
        return descend(lambda: warm_start(objective, found.take()))
    search = _Search(strategy, objective, settings, driver, given)
    best = search.from_row_sample()
    if not best and strategy.starts == 1:
        return descend(partial(search.start, 0))
    best = best or search.from_starts()
    return descend(best.take, earlier=best)


def within(settings: SolverConfig, more: Limits, earlier: Descent | None = None) -> Limits:
    """Returns the limits for more iterations after an earlier descent, unless the user's own stop it sooner."""
    done = len(earlier.trace) if earlier else 0
    most_iterations = min(settings.max_iterations, done + more.most_iterations)
    return Limits(most_iterations, max(settings.tolerance, more.tolerance), more.patience)


@dataclass(frozen=True)
class _Search:
    """The search on one objective. What it returns has converged only roughly. Its methods are collective."""

    strategy: Strategy
    objective: Objective
    settings: SolverConfig
    driver: Driver
    given: Start | None = None
    on_sample: bool = False

    def from_starts(self) -> Descent:
        return self._with_replacements(self._successive_halving())

    def from_row_sample(self) -> Descent | None:
        """Searches on a sample of the rows, and extends the winner to all of them. None if no sample will do."""
        if self.given or SOLVERS[self.settings.method].is_stochastic or not self.strategy.row_sample:
            return None
        if not (sample := RowSample.of(self.objective, self.strategy.rank)):
            return None
        best = replace(self, objective=sample.objective, on_sample=True).from_starts()
        run = self._descend(Stage("extension"), lambda: sample.extended(best.take()), self.strategy.rough)
        # A small pattern may have had no row in the sample. One that is there shows within a short round.
        return replace(self, strategy=replace(self.strategy, round=ROUND))._with_replacements(run)

    def start(self, number: int) -> Array:
        """Returns the unknowns of a start, by its number from 0."""
        objective = self.objective
        layout = objective.layout
        key = derive_key(self.driver.seed, number)
        if self.given and (not number or any(factor.is_fixed for factor in layout.factors)):
            return self.given(objective, number, key)
        if layout.offsets:
            offsets = backfitted(objective, self.strategy.rank)
            objective.work.passes += backfitting_passes(objective)
            return layout.to_unknowns(beside_offsets(objective, self._first_factors(number, key, offsets), offsets))
        if self.strategy.init == "random":
            return layout.to_unknowns(scaled_to_data(objective, random_factors(objective, self.strategy.rank, key)))
        factors = self._first_factors(number, key)
        sweeps = SOLVERS[self.settings.method].warm_sweeps
        if sweeps and can_sweep(objective, filling_in=True):
            factors = balanced(objective, sweep(objective, factors, sweeps, is_start=True))
        return layout.to_unknowns(factors)

    def _first_factors(self, number: int, key: int, offsets: Array | None = None) -> Array:
        """Mixed starts follow the marginals and ignore them in turn, but most of a completion's are spectral."""
        objective = self.objective
        rank = self.strategy.rank
        pairs = zip(objective.terms, objective.layout.offsets_of, strict=True)
        if self.strategy.init == "mixed" and all(term.models_the_data or own for term, own in pairs):
            if self.strategy.spectral and number != 1:
                return spectral_start(objective, self.strategy.spectral, rank, key, offsets)
            # What offsets leave has no marginals to follow.
            if number % 2 or offsets is not None:
                return signed_factors(objective, rank, key)
        return marginal_factors(objective, rank, key)

    def _successive_halving(self) -> Descent:
        """Runs every start for one round, and then the better half for another, until one is left."""
        runs: dict[int, Descent] = {}
        for number in range(1, self.strategy.starts + 1):
            begin = partial(self.start, number - 1)
            if self.strategy.wide_starts and self._can_resize and not self.given:
                wider = replace(self, strategy=replace(self.strategy, rank=self.strategy.rank + EXTRA_COMPONENTS))
                wide = self._descend(
                    Stage("multi-start", number), partial(wider.start, number - 1), self.strategy.round
                )
                begin = partial(self._pruned, wide)
            runs[number] = self._descend(Stage("multi-start", number, 1), begin, self.strategy.round)
            runs = _best_of(runs, (self.strategy.starts + 1) // 2)
            if self.driver.hurried:
                break
        for round in count(2):
            limits = self.strategy.round if len(runs) > 1 else self.strategy.rough
            for number, run in runs.items():
                runs[number] = self._descend(Stage("multi-start", number, round), run.take, limits, run)
            if len(runs) == 1:
                break
            runs = _best_of(runs, (len(runs) + 1) // 2)
        [winner] = runs.values()
        return winner

    def _with_replacements(self, best: Descent) -> Descent:
        """Adds components that fit the residual and prunes back to the rank, for as long as that gains."""
        objective = self.objective
        if not (self.strategy.replacement and self._can_resize):
            return best
        # As many attempts as components could replace them all.
        for attempt in range(1, self.strategy.rank + 1):
            if self.driver.hurried:
                break
            widened = partial(with_residual_components, objective, best.x, derive_key(self.driver.seed, attempt, 1))
            limits = replace(self.strategy.round, patience=REPLACEMENT_PATIENCE)
            wide = self._descend(Stage("replacement", attempt), widened, limits)
            if wide.status == "stalled" and wide.is_at_outset:
                wide.x = None
                break
            run = self._descend(Stage("replacement", attempt, 1), partial(self._pruned, wide), self.strategy.round)
            gain = best.value - run.value
            if not gain > self._least_gain(best):
                run.x = None
                break
            is_last = gain < WORTH_ANOTHER_REPLACEMENT * (best.value - wide.value)
            best.x = None
            best = run
            if is_last:
                break
        return best

    @property
    def _can_resize(self) -> bool:
        """Whether the search may try more components than were asked for. A lone start is left as it is."""
        structure = self.objective.layout.structure
        is_free = structure.takes_any_rank and not any(factor.is_fixed for factor in structure.factors)
        return is_free and self.strategy.starts > 1

    def _pruned(self, wide: Descent) -> Array:
        return moved_off_zero(self.objective, pruned(self.objective, wide.take(), self.strategy.rank))

    def _least_gain(self, best: Descent) -> float:
        """Returns the least gain that is neither rounding nor the same minimum reached more closely."""
        objective = self.objective
        unexplained = best.value - objective.floor
        explained = abs(objective.of_baseline - best.value)
        return max(self.strategy.round.tolerance * min(unexplained, explained), objective.rounding_error(best.losses))

    def _descend(
        self, stage: Stage, begin: Callable[[], Array], more: Limits, earlier: Descent | None = None
    ) -> Descent:
        stage = replace(stage, on_sample=self.on_sample)
        limits = within(self.settings, more, earlier)
        return self.driver.descend(stage, self.objective, self.settings, begin, limits, earlier)


def _best_of(runs: dict[int, Descent], count: int) -> dict[int, Descent]:
    """Returns the descents with the lowest objectives, and frees the unknowns of the others."""
    ranked = sorted(runs, key=lambda number: runs[number].value)
    for number in ranked[count:]:
        runs[number].x = None
    return {number: runs[number] for number in ranked[:count]}
