"""Settles the keys that are `auto` on held-out cells: weights, `ridge`, `prior`, `smooth`, and losses' parameters.

One race on the other cells finds a model. Each trial after it goes on from the last, under other keys. The fit proper
then starts afresh on all the cells, so the settled keys repeat it.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from hpctensor.backends.base import Backend
from hpctensor.config import Config
from hpctensor.cp.constraints import Constraint, Ridge, Smooth
from hpctensor.cp.ktensor import Components
from hpctensor.cp.penalties import weigh
from hpctensor.cp.structure import Factor, Structure
from hpctensor.fitting.driver import Descent, Driver, Limits
from hpctensor.fitting.holdout import FEWEST_LISTED, Score, Scorer, split
from hpctensor.fitting.problem import build_objective, reconfigured, structure_of
from hpctensor.fitting.race import Start, go_on, solve
from hpctensor.fitting.result import components_of
from hpctensor.objective.losses import Poisson
from hpctensor.objective.objective import Objective
from hpctensor.parallel.blocks import count_rows
from hpctensor.parallel.communicator import Communicator
from hpctensor.solvers import SolverConfig
from hpctensor.tensor import Dataset, SparseTensor

# Counts are sparse below so many events for each unknown.
_EVENTS_PER_UNKNOWN = 100
# With so many entries, and events for each unknown, any small prior does as well as the best.
_MANY_ENTRIES, _AMPLE_EVENTS = 2**21, 10
# Nor does a tensor that is mostly observed need any ridge, with so many values for each unknown.
_AMPLE_CELLS = 200
_STARTS, _FIRST_ITERATIONS = 4, 100
_TRIAL = Limits(40, 1e-5)
_MOST_ROUNDS, _MOST_STEPS, _STEP = 4, 6, 3.0
# A ridge is first set to this share of the unknowns for each observed cell, and then to this times what is unexplained.
_FIRST_RIDGE, _RIDGE_PER_NOISE = 0.03, 2.0
_FIRST_PRIOR = 0.5
# Of the strength about the mean row. A mean that was free of all cost could take a component's whole scale.
_RIDGE_ON_THE_MEAN = 0.01
# Of a tensor's variance. It keeps the weights finite for data with no noise.
_LEAST_NOISE = 1e-6
# Of the held-out loss: a smaller gain is not worth a stronger penalty, or another trial.
_LEAST_GAIN = 1e-3
# The width that smoothing averages over is the fourth root of its strength, and it can gain only one mode's noise.
_MOST_SMOOTHING_STEPS, _SMOOTHING_STEP, _LEAST_GAIN_OF_SMOOTHING = 12, 10.0, 1e-5


@dataclass(frozen=True)
class Needs:
    """What held-out cells have to settle, for each tensor by its name."""

    ridge: dict[str, list[str]] = field(default_factory=dict)
    """The modes whose ridge it decides."""
    prior: dict[str, list[str]] = field(default_factory=dict)
    is_incomplete: frozenset[str] = frozenset()
    """Those with missing cells, whose rows are drawn towards their mean, and not towards zero."""
    other: bool = False
    """Whether there is a weight or a loss's parameter to find."""
    smooth: tuple[str, ...] = ()
    """The modes that have `smooth: auto`."""
    presumed: dict[str, Any] | None = None
    """What `Validation.settle` would give, where the data are so many that it need not be run."""

    def __bool__(self) -> bool:
        return bool(self.ridge or self.prior or self.other or self.smooth)

    def placing(self, config: Config) -> Config:
        """Keys under which the data are distributed as every trial needs them."""
        shrunk = [mode for name in self.is_incomplete for mode in self.ridge.get(name, [])]
        prior = [mode for modes in self.prior.values() for mode in modes]
        keys = {
            "shrink": dict.fromkeys(shrunk, 1.0) or config.shrink,
            "prior": dict.fromkeys(prior, 1.0) or config.prior,
        }
        # A method that was named is for the fit proper, and may not take missing cells.
        solver = SolverConfig(
            max_iterations=min(config.solver.max_iterations, _FIRST_ITERATIONS), tolerance=_TRIAL.tolerance
        )
        return config.model_copy(update=keys | {"solver": solver})


def needs_of(config: Config, dataset: Dataset, comm: Communicator) -> Needs:
    """Least squares of one complete tensor needs nothing, nor do ample counts, nor data too few to spare any."""
    structure, tensors = structure_of(config, dataset.modes), dataset.tensors
    listed, unknown, mass = comm.sum([_survey(tensor) for tensor in tensors]).T
    ridge, prior, is_incomplete = {}, {}, set()
    for t, tensor in enumerate(tensors):
        keys, numbers = config.tensors[tensor.name], [structure.names.index(mode) for mode in tensor.modes]
        cells, roots = math.prod(map(len, tensor.spans)), [structure.roots[n] for n in numbers]
        if listed[t] < FEWEST_LISTED:
            continue
        if unknown[t] or (tensor.absent == "missing" and listed[t] < cells):
            is_incomplete.add(tensor.name)
        # A shared mode follows the largest tensor that has it. One with a penalty of the user's is left to that.
        led = [n for n in dict.fromkeys(numbers) if np.argmax((structure.incidence[:, n] > 0) * listed) == t]
        led = [n for n in led if not ((f := structure.factors[n]).is_fixed or f.penalties or f.source)]
        if keys.loss.nonnegative:
            unknowns = config.rank * sum(map(len, tensor.spans))
            is_sparse = keys.loss.counts_events and mass[t] < _EVENTS_PER_UNKNOWN * unknowns and listed[t] < cells / 2
            if config.prior == "auto" and (is_sparse or tensor.name in is_incomplete):
                prior[tensor.name] = [structure.names[n] for n in led if structure.factors[n].sqrt_parametrized]
        elif config.ridge == "auto" and not any(p.degree for n in roots for p in structure.factors[n].penalties):
            own = [n for n in led if structure.is_private(n) and len(tensors) > 1]
            chosen = [n for n in led if not structure.factors[n].positive] if tensor.name in is_incomplete else own
            ridge[tensor.name] = [structure.names[n] for n in chosen]
    other = any(keys.loss.is_open or (keys.weight == "auto" and len(tensors) > 1) for keys in config.tensors.values())
    ridge, prior = ({name: modes for name, modes in each.items() if modes} for each in (ridge, prior))
    smooth = tuple(factor.name for factor in structure.factors if any(map(_is_open, factor.constraints)))
    if len(tensors) == 1 and listed[0] >= _MANY_ENTRIES and (ridge or prior) and not (other or smooth):
        [keys], [tensor] = config.tensors.values(), tensors
        unknowns = config.rank * sum(map(len, tensor.spans))
        has_ample_events = not is_incomplete and mass[0] >= _AMPLE_EVENTS * unknowns
        if has_ample_events or (listed[0] >= _AMPLE_CELLS * unknowns and _is_well_observed(tensor, listed[0], comm)):
            found = {key: dict[str, float]() for key in ("ridge", "shrink", "held_out")}
            found["prior"] = dict.fromkeys(prior.get(tensor.name, []), _FIRST_PRIOR)
            weights = [1.0 if keys.weight == "auto" else keys.weight]
            return Needs(prior=prior, presumed={**found, "weights": weights, "parameters": [{}]})
    return Needs(ridge, prior, frozenset(is_incomplete), other, smooth)


def _is_well_observed(tensor: SparseTensor, listed: float, comm: Communicator) -> bool:
    """Whether it lists half of its cells, and lacks no more than three quarters of any row's. Collective."""
    shape = [span.stop for span in tensor.spans]
    if 2 * listed < (cells := math.prod(shape)):
        return False
    lacking = [np.full(rows, cells // rows * (tensor.absent == "missing")) for rows in shape]
    changes = [np.zeros(rows, np.int64) for rows in shape]
    for chunk in (chunk.on_host() for chunk in tensor.chunks):
        marked, sign = (np.isnan(chunk.values), 1) if tensor.absent == "zero" else (~np.isnan(chunk.values), -1)
        for total, counts in zip(changes, count_rows([chunk[np.flatnonzero(marked)]], shape), strict=True):
            total += sign * counts
    return all(
        (own + comm.sum(change)).max() <= 0.75 * cells / len(own) for own, change in zip(lacking, changes, strict=True)
    )


def _is_open(constraint: Constraint) -> bool:
    return isinstance(constraint, Smooth) and constraint.strength == "auto"


def _survey(tensor: SparseTensor) -> list[float]:
    """This process's known values, those that are NaN, and the sum of the first."""
    unknown = sum(int(np.isnan(chunk.values).sum()) for chunk in tensor.chunks)
    total = sum(float((np.nansum if unknown else np.sum)(chunk.values, dtype=float)) for chunk in tensor.chunks)
    return [sum(map(len, tensor.chunks)) - unknown, unknown, float(total)]


def validation_data(
    config: Config,
    needs: Needs,
    dataset: Dataset,
    backend: Backend,
    comm: Communicator,
    solver: SolverConfig | None = None,
) -> tuple[Objective, Scorer]:
    """The objective without the held-out cells, and their scorer. The dataset is left as it is. Collective."""
    losses, config = [config.tensors[tensor.name].loss for tensor in dataset.tensors], needs.placing(config)
    config = config.model_copy(update={"solver": solver or config.solver})
    training, held = split(dataset, losses, config.seed, comm)
    objective = build_objective(config, structure_of(config, dataset.modes), training, backend, comm)
    return objective, Scorer(objective.layout, held, losses)


@dataclass(frozen=True)
class Trial:
    """One choice of the keys. A strength is a share of a tensor's loss for a ridge, and events a row for a prior."""

    strengths: dict[str, float]
    noises: list[float]
    """For each tensor, what its loss is divided by to be a negative log-likelihood."""
    parameters: list[dict[str, float]]
    smoothing: dict[str, float]
    """For each mode, the strength of `smooth` over the loss's curvature in a row."""


class Validation:
    """Finds the keys for an objective whose held-out cells a scorer has. Its methods are collective."""

    def __init__(self, config: Config, needs: Needs, objective: Objective, scorer: Scorer, driver: Driver) -> None:
        self._config = config.model_copy(update={"solver": needs.placing(config).solver})
        self._needs, self._scorer, self._driver = needs, scorer, driver
        self._objective = self._first = objective
        self._names = objective.layout.structure.tensors
        self._trials = 0

    def settle(self, given: Start | None) -> dict[str, Any]:
        """The keys, as plain data that `with_keys` takes; and under `held_out`, what they left unexplained there."""
        trial = self._first_trial()
        if not any(self._scorer.counts):
            return self._keys(trial) | {"held_out": {}}
        score = self._race(trial, given)
        for _ in range(_MOST_ROUNDS):
            better = self._reestimated(trial, score)
            if self._driver.hurried or self._first.comm.broadcast(_is_close(better, trial)):
                break
            trial, score = better, self._try(better)
        for mode in self._needs.smooth:
            trial, score = self._smoothed(trial, score, mode)
        searches = {name: _LineSearch(strength) for name, strength in trial.strengths.items()}
        scores = []
        for step in range(_MOST_STEPS + 1):
            scores.append(score)
            for name, search in searches.items():
                search.tell(self._feared_loss(score, name))
            if step == _MOST_STEPS or self._driver.hurried or all(search.is_done for search in searches.values()):
                break
            score = self._try(replace(trial, strengths={name: search.ask() for name, search in searches.items()}))
        held_out = {}
        for t, name in enumerate(self._names):
            best = scores[searches[name].best_step] if name in searches else min(scores, key=lambda s: s.deviances[t])
            if best.cells[t]:
                held_out[name] = {
                    "loss": best.deviances[t] / best.of_baseline[t],
                    "of_mean": best.of_mean[t] / best.of_baseline[t],
                }
        final = replace(trial, strengths={name: search.best for name, search in searches.items()})
        return self._keys(final) | {"held_out": held_out}

    def components(self) -> Components:
        """Those of the last trial."""
        return components_of(self._objective, self._run.x)

    def _feared_loss(self, score: Score, name: str) -> float:
        """A small coupled table has so few held-out cells that noise may pass for a gain, so it gets one error less."""
        t = self._names.index(name)
        is_in_doubt = len(self._names) > 1 and name in self._needs.ridge
        return score.deviances[t] + (min(score.errors[t], score.deviances[t]) if is_in_doubt else 0)

    def _first_trial(self) -> Trial:
        terms = self._first.terms
        strengths = {name: _FIRST_RIDGE * min(self._freedom(name), 1) for name in self._needs.ridge}
        parameters = [self._scorer.parameters(term, t) for t, term in enumerate(terms)]
        noises = [term.loss.dispersion(term.variation / term.data.stats.observed) for term in terms]
        smoothing = dict.fromkeys(self._needs.smooth, 1.0)
        return Trial(strengths | dict.fromkeys(self._needs.prior, _FIRST_PRIOR), noises, parameters, smoothing)

    def _reestimated(self, trial: Trial, score: Score) -> Trial:
        strengths, noises = dict(trial.strengths), list(trial.noises)
        for t, (name, term) in enumerate(zip(self._names, self._objective.terms, strict=True)):
            if score.cells[t]:
                variance = term.variation / term.data.stats.observed
                noises[t] = term.loss.dispersion(
                    min(max(score.deviances[t] / score.cells[t], _LEAST_NOISE * variance), variance)
                )
                unexplained = min(max(score.deviances[t] / score.of_mean[t], _LEAST_NOISE), 1)
                if name in self._needs.ridge:
                    strengths[name] = _RIDGE_PER_NOISE * unexplained * min(self._freedom(name), 0.5)
        return Trial(strengths, noises if len(noises) > 1 else trial.noises, score.parameters, trial.smoothing)

    def _smoothed(self, trial: Trial, score: Score, mode: str) -> tuple[Trial, Score]:
        """The trial with the best smoothing of one mode, and its score."""
        search = _LineSearch(trial.smoothing[mode], _SMOOTHING_STEP, _LEAST_GAIN_OF_SMOOTHING)
        for step in range(_MOST_SMOOTHING_STEPS + 1):
            search.tell(math.fsum(own / noise for own, noise in zip(score.deviances, trial.noises, strict=True)))
            is_last = search.is_done or step == _MOST_SMOOTHING_STEPS or self._driver.hurried
            trial = replace(trial, smoothing=trial.smoothing | {mode: search.best if is_last else search.ask()})
            score = self._try(trial)
            if is_last:
                break
        return trial, score

    def _freedom(self, name: str) -> float:
        """The unknowns that a tensor's ridge holds, for each of its observed cells."""
        layout = self._first.layout
        rows = sum(layout.row_counts[layout.structure.names.index(mode)] for mode in self._needs.ridge[name])
        return self._config.rank * rows / self._first.terms[self._names.index(name)].data.stats.observed

    def _race(self, trial: Trial, given: Start | None) -> Score:
        config = self._configure(trial)
        solution = solve(config, self._objective, self._driver, given, most_starts=_STARTS, prefix="validating: ")
        self._solver = solution.settings
        return self._scored(solution.descent)

    def _try(self, trial: Trial) -> Score:
        before, config = self._objective, self._configure(trial)
        config = config.model_copy(update={"solver": self._solver})
        name = f"validating: trial {self._trials}"
        limits = replace(_TRIAL, most_iterations=min(_TRIAL.most_iterations, self._config.solver.max_iterations))
        return self._scored(go_on(config, self._objective, self._driver, name, self._run, before, limits))

    def _scored(self, run: Descent) -> Score:
        """A resumed search has the scores in its journal, since the factors of earlier trials are gone."""
        self._run, self._trials = run, self._trials + 1
        found = self._driver.find_once(f"score {self._trials}", lambda: vars(self._scorer.score(self._objective, run)))
        return Score(**found)

    def _configure(self, trial: Trial) -> Config:
        config = with_keys(self._config, self._keys(trial))
        # Poisson finds the same rates, and needs no sample of the zeros.
        tensors = {
            name: keys.model_copy(update={"loss": Poisson()})
            if term.path == "fixed sample" and keys.loss.nonnegative
            else keys
            for (name, keys), term in zip(config.tensors.items(), self._first.terms, strict=True)
        }
        config = config.model_copy(update={"tensors": tensors})
        self._objective = reconfigured(self._objective, config)
        return config

    def _keys(self, trial: Trial) -> dict[str, Any]:
        weights = self._weights(trial)
        ridges = self._ridges(trial, weights)
        about_mean = {mode for name in self._needs.is_incomplete for mode in self._needs.ridge.get(name, [])}
        keys = {
            "ridge": {
                mode: _rounded(r * (_RIDGE_ON_THE_MEAN if mode in about_mean else 1)) for mode, r in ridges.items()
            },
            "shrink": {mode: _rounded(ridge) for mode, ridge in ridges.items() if mode in about_mean},
            "prior": {
                mode: _rounded(trial.strengths[name]) for name, modes in self._needs.prior.items() for mode in modes
            },
            "smooth": {mode: _rounded(own * self._curvature(mode, weights)) for mode, own in trial.smoothing.items()},
            "weights": weights,
            "parameters": [{key: _rounded(value) for key, value in own.items()} for own in trial.parameters],
        }
        return self._first.comm.broadcast(keys)

    def _curvature(self, mode: str, weights: Sequence[float]) -> float:
        """About half the losses' second derivative in one of its entries, if the other columns have unit norm."""
        structure = self._first.layout.structure
        uses = structure.incidence[:, structure.names.index(mode)]
        return sum(
            use
            * weight
            * term.scales.stiffness
            * term.data.stats.observed
            / term.data.stats.cells
            / (2 * term.scales.baseline if term.loss.nonnegative else 2)
            for use, weight, term in zip(uses.tolist(), weights, self._first.terms, strict=True)
        )

    def _weights(self, trial: Trial) -> list[float]:
        """By likelihood. The largest tensor keeps the weight that it has alone, and with it a ridge's meaning."""
        terms = self._first.terms
        given = [self._config.tensors[name].weight for name in self._names]
        largest = max(range(len(terms)), key=lambda t: terms[t].data.stats.listed)
        weights = [1.0 if weight == "auto" else term.weight for weight, term in zip(given, terms, strict=True)]
        unit = weights[largest] * trial.noises[largest]
        return [
            _rounded(unit / noise) if g == "auto" else w
            for g, w, noise in zip(given, weights, trial.noises, strict=True)
        ]

    def _ridges(self, trial: Trial, weights: Sequence[float]) -> dict[str, float]:
        """Those that cost each tensor its share of its loss, for a model of the data's size with equal components."""
        structure, terms = self._first.layout.structure, self._first.terms
        chosen = {mode for modes in self._needs.ridge.values() for mode in modes}
        factors = {mode: Factor(mode, (Ridge(1.0),) * (mode in chosen)) for mode in structure.names}
        unit = Structure({name: structure.modes_of(name) for name in self._names}, factors)
        squared_weights = [[term.data.stats.cells * term.model_variance / self._config.rank] for term in terms]
        squares = unit.balanced(np.log(squared_weights))
        _, multipliers, _ = weigh(
            unit, squares, [[own] * (mode in chosen) for mode, own in zip(unit.names, squares, strict=True)]
        )
        ridges = {}
        for name, modes in self._needs.ridge.items():
            t = self._names.index(name)
            cost = trial.strengths[name] * weights[t] * terms[t].variation / (len(modes) * self._config.rank)
            for mode, n in zip(modes, map(unit.names.index, modes), strict=True):
                ridges[mode] = cost / float(multipliers[n][0][0] * squares[n, 0])
        return ridges


class _LineSearch:
    """Walks a strength up, or else down, in equal ratios, for as long as the held-out loss falls."""

    def __init__(self, first: float, step: float = _STEP, least_gain: float = _LEAST_GAIN) -> None:
        self._first, self._step, self._least_gain = first, step, least_gain
        self._tried: dict[int, tuple[float, int]] = {}
        """For each number of steps from the first strength, the loss and the step of the search that found it."""
        self._asked: int | None = 0
        self._best = self._told = 0

    @property
    def is_done(self) -> bool:
        return self._best - 1 in self._tried and self._best + 1 in self._tried

    @property
    def best(self) -> float:
        """The best, or a third of a step from it if the parabola through it and its neighbours is lower there."""
        shift = 0.0
        if self.is_done:
            below, at, above = (self._tried[self._best + n][0] for n in (-1, 0, 1))
            if 2 * self._least_gain * at < (bend := below - 2 * at + above) < math.inf:
                shift = min(max(round(3 * (below - above) / (2 * bend)), -1), 1) / 3
        return self._first * self._step ** (self._best + shift)

    @property
    def best_step(self) -> int:
        return self._tried[self._best][1]

    def ask(self) -> float:
        self._asked = next((n for n in (self._best + 1, self._best - 1) if n not in self._tried), None)
        return self.best if self._asked is None else self._first * self._step**self._asked

    def tell(self, loss: float) -> None:
        if self._asked is not None:
            self._tried[self._asked] = loss, self._told
            if loss < (1 - self._least_gain) * self._tried[self._best][0]:
                self._best = self._asked
        self._told += 1


def with_keys(config: Config, found: dict[str, Any] | None) -> Config:
    """The configuration under what a validation found. With none, whatever is `auto` is left out of the fit."""
    if found is None:
        return config.plain(starts=False)
    update: dict[str, Any] = {"tensors": {}}
    for (name, keys), weight, parameters in zip(
        config.tensors.items(), found["weights"], found["parameters"], strict=True
    ):
        update["tensors"][name] = keys.model_copy(update={"weight": weight, "loss": keys.loss.settled(**parameters)})
    update["constraints"] = {
        mode: [
            replace(each, strength=found["smooth"][mode]) if _is_open(each) and mode in found["smooth"] else each
            for each in own
        ]
        for mode, own in config.constraints.items()
    }
    if config.ridge == "auto":
        update |= {"ridge": found["ridge"] or 0.0, "shrink": config.shrink or found["shrink"] or 0.0}
    return config.model_copy(update=update | ({"prior": found["prior"] or 0.0} if config.prior == "auto" else {}))


def _is_close(one: Trial, other: Trial) -> bool:
    """Whether another round would change too little to matter."""

    def numbers(trial: Trial) -> list[float]:
        parameters = [number for own in trial.parameters for number in own.values()]
        return [*(math.sqrt(strength) for strength in trial.strengths.values()), *trial.noises, *parameters]

    return all(2 / 3 < a / b < 3 / 2 for a, b in zip(numbers(one), numbers(other), strict=True))


def _rounded(number: float) -> float:
    """To two digits, which is all that held-out cells tell, and keeps rounding errors out of the keys."""
    return float(f"{number:.2g}")
