"""Chooses the hyperparameters on held-out data: penalties, the tensors' weights, smoothing, and losses' parameters.

One search finds a model of the training data. Its held-out residuals give each tensor's noise, from which follow the
weights and a first strength for each penalty. A line search then adjusts each strength. Every trial starts from the
best before it. The fit of all the data then searches afresh, so that the chosen numbers alone repeat it.

The model with all the candidate offsets has to beat the one without them by a clear gain, and each is then dropped
unless it gains as clearly. An offset's strength is the noise's variance over its own. In a matrix with offsets, the
components get a plain `ridge` in place of `shrink`.

Where some rows are known only through another tensor, a tenth of that mode's rows is held out too, and a line search
sets the other tensor's weight. That needs `weight: auto`, and is not done where zeros are sampled.
"""

import copy
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np

from hpctensor.backends.base import Backend
from hpctensor.backends.hashing import derive_key
from hpctensor.config import Config
from hpctensor.cp.constraints import Ridge
from hpctensor.cp.penalties import weigh
from hpctensor.cp.structure import Factor, Offset, Structure
from hpctensor.objective.objective import Objective, Work
from hpctensor.parallel.communicator import Communicator
from hpctensor.problem.formulation import build_objective, reconfigured, structure_of
from hpctensor.problem.hyperparameters import Hyperparameters, given_strength
from hpctensor.search.driver import Descent, Driver, Stage
from hpctensor.search.multistart import Start, solve, within
from hpctensor.search.offsets import backfitted, offsets_of, set_offsets, variances_left
from hpctensor.search.starts import balanced, scaled_to_data
from hpctensor.search.strategy import (
    AMPLE,
    CLEAR_GAIN,
    MOST_TRIALS,
    RIDGE_ON_THE_MEAN,
    SHRINKAGE,
    TRIAL_STEP,
    UNIT_PRIOR,
    HeldOutBy,
    Limits,
    Strategy,
    modes_to_smooth,
)
from hpctensor.solvers import SolverConfig, resolve
from hpctensor.tensor import Array, Dataset
from hpctensor.tuning.scores import Score, Scorer
from hpctensor.tuning.splits import HeldOut, split

# Of a tensor's variance. It keeps the weights finite for data with no noise.
_LEAST_NOISE = 1e-6
# Of the variance that noise gives a row's offset. With less the offsets are all but equal, and would shrink for ever.
_LEAST_OFFSET_VARIANCE = 0.1
# Of a tensor's sum of squares. Less variation than this is the rounding error of its sums.
_CONSTANT = 1e-11
# Of a held-out loss: a tenth of what ample data leave a penalty to gain.
_LEAST_GAIN = 0.1 / AMPLE


@dataclass(frozen=True)
class HeldOutLoss:
    """A tensor's held-out deviance, as shares of that of the constant which fits are measured against."""

    loss: float
    of_mean: float
    """That of the data's mean."""
    by: HeldOutBy = "cells"


@dataclass(frozen=True)
class Tuning:
    """What held-out data have settled."""

    hyperparameters: Hyperparameters
    held_out: dict[str, HeldOutLoss] = field(default_factory=dict)


def training_problem(
    config: Config, strategy: Strategy, dataset: Dataset, backend: Backend, comm: Communicator, work: Work
) -> tuple[Objective, Scorer]:
    """Returns the objective without the held-out cells, and their scorer. The dataset stays as it is. Collective."""
    losses = [config.tensors[tensor.name].loss for tensor in dataset.tensors]
    training = dataset
    of_rows: list[HeldOut] = []
    if strategy.new_rows:
        across = {name: tuple(np.delete(range(len(dataset.modes[name])), n)) for name, n in strategy.new_rows.items()}
        training, of_rows = split(dataset, losses, across, derive_key(config.seed, 1), comm)
    training, held = split(training, losses, strategy.held_along, config.seed, comm)
    widest = replace(strategy.untuned, offsets=_by_tensor(dict.fromkeys(strategy.offsets, 0.0)))
    placed = widest.applied_to(config, dataset.labels)
    objective = build_objective(placed, structure_of(placed, dataset.modes), training, backend, comm)
    new_rows = Scorer(objective.layout, of_rows, losses) if of_rows else None
    return replace(objective, work=work), Scorer(objective.layout, held, losses, new_rows)


@dataclass(frozen=True)
class _Estimates:
    """What the hyperparameters follow from."""

    noise: list[float]
    """For each tensor, the mean deviance of a cell."""
    dispersion: list[float]
    """For each tensor, what its loss is divided by to be a negative log-likelihood."""
    loss_parameters: list[dict[str, float]]
    signal: list[float]
    """For each tensor, about how much the sum of its components varies."""
    offsets: dict[tuple[str, str], float]
    """For each tensor and mode that has offsets, their variance."""
    multiples: dict[str, float] = field(default_factory=dict)
    """For each tensor, what the line search has multiplied its penalty by."""
    trust: dict[str, float] = field(default_factory=dict)
    """For each tensor, what the line search has multiplied its weight by."""
    smoothing: dict[str, float] = field(default_factory=dict)
    """For each mode, the strength of `smooth` over the loss's curvature in an entry."""


@dataclass(frozen=True)
class _Trial:
    estimates: _Estimates
    run: Descent
    score: Score


class Tuner:
    """Tunes on an objective whose held-out cells a scorer has. Its methods are collective."""

    def __init__(
        self,
        config: Config,
        strategy: Strategy,
        objective: Objective,
        scorer: Scorer,
        driver: Driver,
        scores: list[Score],
    ) -> None:
        """`scores` has those of the trials in a checkpoint that is being resumed, and receives the others."""
        self._config = config
        self._strategy = strategy
        self._objective = objective
        self._scorer = scorer
        self._driver = driver
        self._scores = scores
        self._structure = objective.layout.structure
        self._trials = 0

    def tune(self, given: Start | None) -> tuple[Tuning, Descent | None]:
        """Returns what was settled, and the best model of the training data."""
        named = [(name, mode) for name, keys in self._config.tensors.items() for mode in keys.given_offsets]
        estimates = self._first_estimates(named)
        if not any(self._scorer.counts):
            return Tuning(self._hyperparameters(estimates)), None
        objective, settings = self._problem(estimates)
        self._driver.within = "tuning"
        run = solve(self._strategy, objective, settings, self._driver, given, Stage("tuning"))
        best = self._with_best_strengths(self._with_measured_noise(self._scored(estimates, run)))
        if self._strategy.offsets and not given and not self._driver.hurried and not self._is_exact(best.score):
            best = self._with_offsets(best)
        for name, axis in self._strategy.new_rows.items():
            best = self._for_new_rows(best, self._structure.tensors.index(name), axis)
        self._driver.within = None
        held_out = {}
        for t, name in enumerate(self._structure.tensors):
            score, by = best.score, self._scorer.by[t]
            if name in self._strategy.judged_by_rows and score.new_rows and score.new_rows.cells[t]:
                score, by = score.new_rows, "rows"
            if score.cells[t]:
                whole = score.of_baseline[t]
                held_out[name] = HeldOutLoss(score.deviances[t] / whole, score.of_mean[t] / whole, by)
        return Tuning(self._hyperparameters(best.estimates), held_out), best.run

    def _with_best_strengths(self, best: _Trial, step: float = 1.0) -> _Trial:
        for mode in modes_to_smooth(self._structure):
            best = self._smoothed(best, mode)
        for t, name in enumerate(self._structure.tensors):
            # Held-out rows would favour any penalty that flattens the model, however it harms the other rows.
            if self._strategy.line_search and name in self._strategy.regularised and self._scorer.by[t] != "rows":
                best = self._regularised(best, t, step)
        return best

    def _with_offsets(self, plain: _Trial) -> _Trial:
        """Returns the trial with those of the strategy's offsets that clearly gain, by backward elimination.

        The model with all of them has two starts. One is the plain model under its tuned penalties. The other is new,
        since that model may have spent components on the offsets' work, and taken what it missed for noise.
        """
        first = self._first_estimates([*plain.estimates.offsets, *self._strategy.offsets])
        objective, settings = self._problem(first)
        lone = replace(self._strategy, starts=1, surrogate=False)
        run = solve(lone, objective, settings, self._driver, stage=Stage("tuning", self._trials))
        best = self._with_measured_noise(self._scored(first, run))
        estimates = replace(plain.estimates, signal=first.signal, offsets=first.offsets)
        other = self._with_measured_noise(self._try(estimates, plain))
        if not self._beats(best, other):
            best, other = other, best
        other.run.x = None
        if not self._beats(best, plain):
            best.run.x = None
            return plain
        plain.run.x = None
        signal = dict(zip(self._structure.tensors, first.signal, strict=True))
        for key in sorted(self._strategy.offsets, key=lambda key: best.estimates.offsets[key] / signal[key[0]]):
            if self._driver.hurried:
                break
            fewer = {other: variance for other, variance in best.estimates.offsets.items() if other != key}
            trial = self._try(replace(best.estimates, offsets=fewer), best)
            if not self._beats(best, trial):
                best, trial = trial, best
            trial.run.x = None
        # Beside offsets the components gain in a narrow range of strengths, above which they vanish.
        return self._with_best_strengths(self._with_measured_noise(best), step=0.5)

    def _is_exact(self, score: Score) -> bool:
        """Returns whether the held-out cells leave offsets nothing to gain but the bias of the least penalty."""
        for t, term in enumerate(self._objective.terms):
            is_constant = term.variation <= _CONSTANT * term.data.stats.sum_of_squares
            if score.cells[t] and not is_constant and score.deviances[t] > _LEAST_NOISE * score.of_mean[t]:
                return False
        return True

    def _beats(self, trial: _Trial, other: _Trial) -> bool:
        """Returns whether a trial gains clearly over all tensors, or over those that the others are there to inform."""
        names = self._structure.tensors
        informed = list(map(names.index, self._strategy.new_rows))
        return any(_gains_clearly(trial.score, other.score, own) for own in (range(len(names)), informed) if own)

    def _with_measured_noise(self, best: _Trial) -> _Trial:
        """Estimates the noise from a trial's residuals and fits again, until the hyperparameters stand still."""
        for _ in range(MOST_TRIALS):
            estimates = self._reestimated(best)
            if self._driver.hurried or _are_close(*map(self._hyperparameters, (estimates, best.estimates))):
                break
            trial = self._try(estimates, best)
            best.run.x = None
            best = trial
        return best

    def _regularised(self, best: _Trial, t: int, step: float) -> _Trial:
        """Returns the trial with the best strength of one tensor's penalty, in steps of this share of the usual."""
        first = best.estimates

        name = self._structure.tensors[t]

        def multiplied(multiple: float) -> _Estimates:
            return replace(first, multiples=first.multiples | {name: multiple**step * first.multiples.get(name, 1.0)})

        def loss(score: Score) -> float:
            # A coupled tensor may be a small table, whose few cells can mislead. So it is judged one error worse.
            is_coupled = len(self._structure.tensors) > 1
            return score.deviances[t] + is_coupled * min(score.errors[t], score.deviances[t])

        return self._line_search(best, multiplied, loss, MOST_TRIALS, _LEAST_GAIN)

    def _for_new_rows(self, best: _Trial, t: int, axis: int) -> _Trial:
        """Returns the trial with the best weights of the tensors through which alone some rows of tensor t are known.

        Such rows are free to fit the other tensor's noise, which its likelihood does not allow for.
        """

        def loss(score: Score) -> float:
            # Held-out rows are few, and can favour a table by chance. So they are judged one error worse.
            rows = score.new_rows or score
            return score.deviances[t] + rows.deviances[t] + min(rows.errors[t], rows.deviances[t])

        structure = self._structure
        for u in np.flatnonzero(structure.incidence[:, structure.roots[structure.modes[t][axis]]]).tolist():
            name = structure.tensors[u]
            if u != t and self._config.tensors[name].weight == "auto":
                best = self._line_search(best, partial(_trusting, best.estimates, name), loss, MOST_TRIALS, _LEAST_GAIN)
        return best

    def _smoothed(self, best: _Trial, mode: str) -> _Trial:
        """Returns the trial with the best smoothing of one mode.

        The width that it averages over is only the fourth root of its strength, so the steps are squared and twice as
        many. It can gain only that mode's part of the noise, so the least gain is squared too.
        """
        first = best.estimates

        def multiplied(multiple: float) -> _Estimates:
            return replace(first, smoothing=first.smoothing | {mode: multiple**2 * first.smoothing.get(mode, 1.0)})

        def loss(score: Score) -> float:
            return math.fsum(np.divide(score.deviances, first.dispersion))

        return self._line_search(best, multiplied, loss, 2 * MOST_TRIALS, _LEAST_GAIN**2)

    def _first_estimates(self, offsets: Sequence[tuple[str, str]]) -> _Estimates:
        """Returns the estimates from the data alone, for a model with offsets in these tensors and modes."""
        terms = self._objective.terms
        structure = copy.copy(self._structure)
        structure.offsets = tuple(Offset(*key) for key in offsets)
        objective = replace(self._objective, layout=self._objective.layout.with_constraints_of(structure))
        signal = objective.comm.broadcast(variances_left(objective, backfitted(objective, 1) if offsets else None))
        variances = [
            term.variation / term.data.stats.observed * (left / term.model_variance)
            for term, left in zip(terms, signal, strict=True)
        ]
        return _Estimates(
            # A weak penalty comes first, since components that a strong one has wiped out do not return.
            [variance / AMPLE for variance in variances],
            [term.loss.dispersion(variance) for term, variance in zip(terms, variances, strict=True)],
            [self._scorer.parameters(term, t) for t, term in enumerate(terms)],
            signal,
            {key: terms[structure.tensors.index(key[0])].model_variance for key in offsets},
        )

    def _reestimated(self, trial: _Trial) -> _Estimates:
        """Returns the noise that a trial's residuals show, and the parameters that they give the losses."""
        score = trial.score
        noise = list(trial.estimates.noise)
        dispersion = list(trial.estimates.dispersion)
        for t, term in enumerate(trial.run.objective.terms):
            if score.cells[t]:
                variance = term.variation / term.data.stats.observed
                residual = score.deviances[t] / score.cells[t]
                if self._scorer.by[t] == "rows":
                    residual = min(residual, self._fitted_noise(trial.run, t))
                noise[t] = min(max(residual, _LEAST_NOISE * variance), variance)
                dispersion[t] = term.loss.dispersion(noise[t])
        offsets = dict(trial.estimates.offsets)
        layout = trial.run.objective.layout
        for placed, variance in zip(layout.offsets, score.offset_variances, strict=True):
            term = trial.run.objective.terms[placed.tensor]
            curvature = term.scales.stiffness * term.data.stats.total_weight / layout.row_counts[placed.factor]
            least = _LEAST_OFFSET_VARIANCE * dispersion[placed.tensor] / curvature
            offsets[placed.offset.tensor, placed.offset.mode] = max(variance, least)
        return replace(
            trial.estimates, noise=noise, dispersion=dispersion, loss_parameters=score.parameters, offsets=offsets
        )

    def _fitted_noise(self, run: Descent, t: int) -> float:
        """Returns the training deviance for each degree of freedom. A held-out row's also has that row's own error."""
        layout = run.objective.layout
        term = run.objective.terms[t]
        freedom = term.data.stats.observed - self._strategy.rank * sum(layout.row_counts[n] for n in layout.modes[t])
        return (run.losses[t] - term.scales.floor) / freedom if freedom > 0 else math.inf

    def _line_search(
        self,
        best: _Trial,
        multiplied: Callable[[float], _Estimates],
        loss: Callable[[Score], float],
        most_trials: int,
        least_gain: float,
    ) -> _Trial:
        """Raises a strength in equal ratios, or else lowers it, while a held-out loss falls by `least_gain`."""
        losses = {0: loss(best.score)}
        at = 0
        while len(losses) <= most_trials and not self._driver.hurried:
            if at + 1 in losses and abs(losses[at + 1] - losses[at]) < least_gain * losses[at]:
                # The loss is flat here, or has its minimum in between.
                return replace(best, estimates=multiplied(TRIAL_STEP ** (at + 1 / 3)))
            ahead = next((steps for steps in (at + 1, at - 1) if steps not in losses), None)
            if ahead is None:
                shift = _vertex(losses[at - 1], losses[at], losses[at + 1])
                return replace(best, estimates=multiplied(TRIAL_STEP ** (at + shift)))
            trial = self._try(multiplied(TRIAL_STEP**ahead), best)
            losses[ahead] = loss(trial.score)
            if losses[ahead] < (1 - least_gain) * losses[at]:
                best, trial = trial, best
                at = ahead
            trial.run.x = None
        return best

    def _try(self, estimates: _Estimates, last: _Trial) -> _Trial:
        objective, settings = self._problem(estimates)

        def begin() -> Array:
            layout = objective.layout
            earlier = last.run.objective.layout.to_factors(last.run.x)
            factors = layout.backend.zeros((layout.size, earlier.shape[1]))
            own = slice(layout.offset_rows.start)
            factors[own] = earlier[own]
            set_offsets(objective, factors, offsets_of(last.run.objective, last.run.x))
            if estimates.loss_parameters != last.estimates.loss_parameters:
                factors = scaled_to_data(objective, factors, only_nonnegative=True)
            return layout.to_unknowns(balanced(objective, factors) if layout.structure.is_penalised else factors)

        limits = Limits(settings.max_iterations, settings.tolerance)
        return self._scored(
            estimates, self._driver.descend(Stage("tuning", self._trials), objective, settings, begin, limits)
        )

    def _scored(self, estimates: _Estimates, run: Descent) -> _Trial:
        if len(self._scores) == self._trials:
            self._scores.append(self._scorer.score(run))
        self._trials += 1
        return _Trial(estimates, run, self._scores[self._trials - 1])

    def _problem(self, estimates: _Estimates) -> tuple[Objective, SolverConfig]:
        """Returns the training objective under some estimates, and a solver for it."""
        modes = dict.fromkeys(mode for own in self._objective.modes.values() for mode in own)
        config = self._hyperparameters(estimates).applied_to(self._config, modes)
        objective = reconfigured(self._objective, config)
        if any(term.path == "fixed sample" for term in objective.terms):
            objective = objective.with_poisson_losses()
        limits = within(config.solver, self._strategy.rough)
        brief = {"max_iterations": limits.most_iterations, "tolerance": limits.tolerance}
        if any(term.path == "fixed sample" for term in objective.terms):
            brief |= config.solver.model_dump(
                include={"zeros", "zero_samples"} if config.solver.model_dump()["zeros"] else set()
            )
        # A method that was named is for the fit proper, and may not take missing cells.
        return objective, resolve(SolverConfig.model_validate(brief), objective, config.rank)

    def _hyperparameters(self, estimates: _Estimates) -> Hyperparameters:
        names = self._structure.tensors
        by_likelihood = zip(names, self._weights(estimates.dispersion), strict=True)
        weights = [weight * estimates.trust.get(name, 1.0) for name, weight in by_likelihood]
        gaussian = self._gaussian_strengths(estimates, weights)
        shrunk = [mode for each in self._strategy.regularised.values() if each.key == "shrink" for mode in each.modes]
        for name, each in self._strategy.regularised.items():
            # In a matrix, `shrink` would make a component a cheaper offset than the real one. A plain ridge does not.
            if len(self._objective.modes[name]) == 2 and any(name == own for own, _ in estimates.offsets):
                shrunk = [m for m in shrunk if m not in each.modes or given_strength(self._config, "ridge", m)]
        prior = {
            mode: UNIT_PRIOR * each.mean_weight * estimates.multiples.get(name, 1.0)
            for name, each in self._strategy.regularised.items()
            for mode in each.modes
            if each.key == "prior"
        }
        smooth = {
            mode: self._curvature(mode, weights) * estimates.smoothing.get(mode, 1.0)
            for mode in modes_to_smooth(self._structure)
        }
        # A Gaussian prior costs b^2 / (2 variance) of log-likelihood.
        units = dict(zip(names, np.multiply(weights, estimates.dispersion).tolist(), strict=True))
        offsets = _by_tensor({key: units[key[0]] / (2 * variance) for key, variance in estimates.offsets.items()})
        found = Hyperparameters(
            offsets={name: _rounded(own) for name, own in offsets.items()},
            ridge=_rounded(gaussian | {mode: RIDGE_ON_THE_MEAN * gaussian[mode] for mode in shrunk}),
            shrink=_rounded({mode: gaussian[mode] for mode in shrunk}),
            prior=_rounded(prior),
            smooth=_rounded(smooth),
            weights=_rounded(dict(zip(names, weights, strict=True))),
            loss_parameters=dict(zip(names, map(_rounded, estimates.loss_parameters), strict=True)),
        )
        return self._objective.comm.broadcast(found)

    def _weights(self, dispersion: Sequence[float]) -> list[float]:
        """Returns weights in inverse proportion to the dispersions, which make the objective a log-likelihood.

        The largest tensor keeps the weight that it has alone, and with it the meaning of a penalty's strength.
        """
        terms = self._objective.terms
        is_open = [self._config.tensors[name].weight == "auto" for name in self._structure.tensors]
        largest = max(range(len(terms)), key=lambda t: terms[t].data.stats.listed)
        unit = dispersion[largest] * (1.0 if is_open[largest] else terms[largest].weight)
        return [unit / dispersion[t] if is_open[t] else term.weight for t, term in enumerate(terms)]

    def _gaussian_strengths(self, estimates: _Estimates, weights: Sequence[float]) -> dict[str, float]:
        """Returns the strengths of a Gaussian prior under which the model varies as much as the data.

        Such a prior costs one noise variance for each unknown: strength * |column|^2 = weight * noise * rows, where
        the columns are those of equal components with the data's variance.
        """
        layout = self._objective.layout
        rank = self._strategy.rank
        terms = self._objective.terms
        shrunk = {name: each.modes for name, each in self._strategy.regularised.items() if each.key != "prior"}
        chosen = {mode for modes in shrunk.values() for mode in modes}
        names = self._structure.names
        factors = {f.name: Factor(f.name, (Ridge(1.0),) * (f.name in chosen), source=f.source) for f in layout.factors}
        unit = Structure({name: self._structure.modes_of(name) for name in self._structure.tensors}, factors)
        squares = unit.balanced(
            np.log([[term.data.stats.cells * own / rank] for term, own in zip(terms, estimates.signal, strict=True)])
        )
        _, multipliers, *_ = weigh(
            unit, squares, [[own] * (mode in chosen) for mode, own in zip(names, squares, strict=True)]
        )
        strengths: dict[str, float] = {}
        for name, modes in shrunk.items():
            t = unit.tensors.index(name)
            numbers = list(map(names.index, modes))
            # There cannot be more unknowns to pay for than the data determine.
            rows = min(
                sum(layout.row_counts[n] for n in numbers), self._objective.terms[t].data.stats.observed / (2 * rank)
            ) / len(modes)
            cost = SHRINKAGE * estimates.multiples.get(name, 1.0) * weights[t] * estimates.noise[t] * rows
            strengths |= {names[n]: cost / float(multipliers[n][0][0] * squares[n, 0]) for n in numbers}
        return strengths

    def _curvature(self, mode: str, weights: Sequence[float]) -> float:
        """Returns about half the losses' second derivative in one entry of a mode, if other columns have unit norm."""
        uses = self._structure.incidence[:, self._structure.names.index(mode)].tolist()
        total = 0.0
        for use, weight, term in zip(uses, weights, self._objective.terms, strict=True):
            stiffness = term.scales.stiffness / (term.scales.baseline if term.loss.nonnegative else 1)
            total += use * weight * stiffness * term.data.stats.total_weight / term.data.stats.cells / 2
        return total


def _trusting(estimates: _Estimates, tensor: str, multiple: float) -> _Estimates:
    return replace(estimates, trust=estimates.trust | {tensor: multiple})


def _gains_clearly(trial: Score, other: Score, tensors: Sequence[int]) -> bool:
    """Returns whether one model's held-out loss is clearly below another's in one of these tensors, and over all.

    Over all, n held-out units count by n log(deviance), which is -2 log-likelihood if their noise is unknown. That has
    to fall by log(n), as in the Bayesian information criterion.
    """
    is_clear = False
    total = 0.0
    for (ours, units), (theirs, _) in zip(trial.parts(tensors), other.parts(tensors), strict=True):
        if not np.isfinite(ours + theirs).all():
            return bool(np.isfinite(ours).all())
        gains = theirs - ours
        error = gains.std(ddof=1) * math.sqrt(len(gains))
        is_clear |= bool(gains.sum() > max(CLEAR_GAIN * error, _LEAST_GAIN * ours.sum()))
        total += units * math.log(max(theirs.sum(), 1e-300) / max(ours.sum(), 1e-300))
    return is_clear and total > math.log(sum(units for _, units in trial.parts(tensors)))


def _by_tensor(numbers: dict[tuple[str, str], float]) -> dict[str, dict[str, float]]:
    nested: dict[str, dict[str, float]] = {}
    for (tensor, mode), number in numbers.items():
        nested.setdefault(tensor, {})[mode] = number
    return nested


def _are_close(one: Hyperparameters, other: Hyperparameters) -> bool:
    """Returns whether no number differs by half a step of the line search."""
    pairs = [(one.ridge, other.ridge), (one.weights, other.weights)]
    pairs += [(own, other.loss_parameters[name]) for name, own in one.loss_parameters.items()]
    pairs += [(own, other.offsets[name]) for name, own in one.offsets.items()]
    return all(abs(math.log(own[key] / theirs[key], TRIAL_STEP)) < 0.5 for own, theirs in pairs for key in own)


def _vertex(below: float, middle: float, above: float) -> float:
    """Returns where the parabola through three equally spaced values is lowest: at -1/3, 0 or 1/3 of a step."""
    bend = below - 2 * middle + above
    return min(max(round(3 * (below - above) / (2 * bend)), -1), 1) / 3 if 0 < bend < math.inf else 0.0


def _rounded(numbers: dict[str, float]) -> dict[str, float]:
    """Keeps two digits, which is all that held-out cells tell. It also keeps rounding errors out of the keys."""
    return {key: float(f"{number:.2g}") for key, number in numbers.items()}
