"""What a fit will run and why, as a pure function of the problem's statistics; and the search's tuned numbers.

A number's source is a paper, a derivation, or `benchmarks/ablation.py`, which has a row that varies it.
"""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal, TypeAlias

from hpctensor.config import Config
from hpctensor.cp.constraints import L1, Smooth
from hpctensor.cp.structure import Factor, Structure
from hpctensor.objective.losses import Gaussian, Loss
from hpctensor.problem.hyperparameters import AUTOMATIC_PENALTIES, Hyperparameters, given_strength
from hpctensor.problem.statistics import TensorStatistics
from hpctensor.solvers import SOLVERS

Step: TypeAlias = Literal["multi-start", "replacement", "extension", "tuning", "solve", "private"]
Penalty: TypeAlias = Literal["ridge", "shrink", "prior"]
HeldOutBy: TypeAlias = Literal["cells", "fibers", "rows"]

AMPLE = 100
"""Observations for each unknown. A plain fit then takes up 1% of the noise, the most that a penalty could save."""

LARGE = 2**21
"""Observations. Above it, work on one process or on a second copy of the entries would cost seconds."""

FEWEST_VALUES = 100
"""A tensor with fewer has under ten to hold out, which say too little."""

STARTS = 2
"""One of each kind. Twice as many where most cells are missing. Ablation: `one start` and `eight starts`."""

WORTH_ANOTHER_REPLACEMENT = 0.1
"""The share of the added components' gain that has to outlast the pruning. Ablation: `replace to the end`."""

REPLACEMENT_PATIENCE = 2
"""Epochs of a stochastic method, each at a tenth of the last one's rate. Lower rates cannot grow a component."""

SEED_SIZE = 0.3
"""An added component's first size, beside the smallest other one. Ablation: `small seeds`."""

CANDIDATES = 3
"""The components that each of two measures of redundancy puts up for pruning. Ablation: `one candidate`."""

REFIT_SWEEPS = 20
"""Of ALS on the model itself, after a component has been pruned. Ablation: `no refit`."""

REFIT_COMPONENTS = 24
"""The most that such a refit moves. With all of 200, it took as long as the rest of a fit in `benchmarks/survey.py`."""

SAMPLE_ENTRIES = 2**19
"""The least in a sample of rows: a pass over fewer takes no longer than the rest of an iteration."""

LARGEST_SAMPLE = 1 / 8
"""Of the entries. Making and extending a sample costs some 50 passes, and a search on it 150 of its own."""

DAMPING = 0.05
"""The share by which a completion's surrogate shrinks each component. Ablation: `no damping`."""

UNIT_PRIOR = 1.0
"""One event for each row, as in Laplace's rule of succession; or a `shrink` of 1 on a model of logarithms."""

SHRINKAGE = 4.0
"""The first `shrink` that is tried, over that of the Bayesian prior. Ablation: `Bayesian shrinkage`."""

RIDGE_ON_THE_MEAN = 0.01
"""Of `shrink`: the mean row's prior is ten times as wide as a row's. With none it could take a component's scale."""

CLEAR_GAIN = 2.0
"""In standard errors of a held-out loss: what an offset has to gain. By chance one in 44 does."""

TRIAL_STEP = 3.0
"""Between the strengths that a line search tries. A parabola through three of them gives thirds of a step."""

MOST_TRIALS = 6
"""Of one line search, which then spans three orders of magnitude."""


@dataclass(frozen=True)
class Limits:
    """When a descent stops."""

    most_iterations: int
    """Counting those of the descent that it continues."""
    tolerance: float
    patience: int = 0
    """If it is not 0, a descent that has gained nothing in its first so many iterations has stalled."""


ROUND = Limits(10, 1e-4)
"""Enough to tell good starts from bad. Under a bound it takes twice as many iterations. Ablation: `long rounds`."""


@dataclass(frozen=True)
class Regularisation:
    """The automatic penalty of one tensor."""

    key: Penalty
    modes: tuple[str, ...]
    mean_weight: float = 1.0
    """Of the tensor's listed cells. A prior's events weigh as much."""


@dataclass(frozen=True)
class Strategy:
    """What a fit runs. `benchmarks/ablation.py` turns its devices off one by one."""

    rank: int
    init: str
    """The kind of start: `mixed`, `marginals` or `random`."""
    starts: int
    regularised: dict[str, Regularisation] = field(default_factory=dict)
    """For each tensor whose data say too little of its unknowns."""
    to_tune: tuple[str, ...] = ()
    """What held-out data have to settle, in words. If there is nothing, none are held out."""
    held_along: dict[str, tuple[int, ...]] = field(default_factory=dict)
    """For each tensor, the axes along which cells are held out together."""
    new_rows: dict[str, int] = field(default_factory=dict)
    """For each tensor that has rows known only through another, their axis. Some rows there are held out as well."""
    judged_by_rows: tuple[str, ...] = ()
    """Those of them in which such rows make up most of what is missing."""
    offsets: tuple[tuple[str, str], ...] = ()
    """The tensors and modes whose offsets held-out data are to try."""
    spectral: str | None = None
    """The tensor whose unfoldings give the starts."""
    damped: str | None = None
    """The tensor that is completed from too few cells, and whose components are damped during the search."""
    surrogate: bool = True
    """Whether the search is made on an easier objective, where there is one."""
    row_sample: bool = True
    wide_starts: bool = False
    """Whether each start has more components for one round, and is then pruned. Only positive models gain by it."""
    replacement: bool = True
    line_search: bool = True
    round: Limits = ROUND
    """One round of successive halving, or one descent of a replacement."""
    rough: Limits = Limits(40, 1e-5)
    """The winner's last round, or one trial of hyperparameters. Ablation: `short trials`."""

    @property
    def untuned(self) -> Hyperparameters:
        """The hyperparameters of a fit that holds nothing out. Rows are distributed under them as under any others."""
        strengths: dict[str, Any] = {key: {} for key in AUTOMATIC_PENALTIES}
        for each in self.regularised.values():
            strengths[each.key] |= dict.fromkeys(each.modes, UNIT_PRIOR * each.mean_weight)
        strengths["ridge"] |= {mode: own * RIDGE_ON_THE_MEAN for mode, own in strengths["shrink"].items()}
        return Hyperparameters(**strengths)

    def reason(self, step: Step) -> str:
        """Returns in words why the fit takes a step."""
        if step == "multi-start" and self.starts == 1:
            return "One start is run on an easier problem first."
        prior = " The counts are sparse, but so many that their penalty is not tuned."
        return {
            "multi-start": f"The objective has several minima, so {self.starts} starts compete.",
            "replacement": "A start may split one pattern in two and miss another, which the residual then shows.",
            "extension": "The tensor is large, so the search was first made on a sample of its rows.",
            "tuning": f"Held-out data choose {', '.join(self.to_tune)}.",
            "solve": "The model converges on all the data." + prior * bool(self.regularised and not self.to_tune),
            "private": "Each tensor is to keep only the components that it needs.",
        }[step]


def choose_strategy(config: Config, structure: Structure, tensors: Sequence[TensorStatistics]) -> Strategy:
    """Returns the strategy for a configuration, its structure, and the statistics of its tensors."""
    regularised = {}
    for t, tensor in enumerate(tensors):
        own = _regularisation(config, structure, tensors, t)
        if own.modes and tensor.listed >= FEWEST_VALUES and _added_variance(config, structure, tensor) > 1 / AMPLE:
            regularised[tensor.name] = own
    init = config.init if config.init in ("marginals", "random") else "mixed"
    completions = [tensor for tensor in tensors if init == "mixed" and _is_completion(config, structure, tensor)]
    largest = max(completions, key=lambda tensor: tensor.observed, default=None)
    spectral = largest.name if largest and _suits_spectral_start(largest, config.rank) else None
    to_tune = tuple(_open_questions(config, structure, tensors, regularised))
    offsets = tuple(_offsets_to_try(config, structure, tensors)) if to_tune else ()
    held_along = {tensor.name: _held_along(structure, tensor) for tensor in tensors}
    new_rows = dict(_axes_with_new_rows(config, structure, tensors))
    judged_by_rows = tuple(
        tensor.name
        for tensor in tensors
        if tensor.name in new_rows
        and {*range(len(tensor.shape))} - {*held_along[tensor.name]} == {new_rows[tensor.name]}
    )
    is_bounded = any(factor.nonnegative for factor in structure.factors)
    return Strategy(
        rank=config.rank,
        init=init,
        starts=_starts(config, is_hard=bool(spectral)),
        regularised=regularised,
        to_tune=to_tune + ("the offsets",) * bool(offsets),
        offsets=offsets,
        new_rows=new_rows,
        judged_by_rows=judged_by_rows,
        held_along=held_along | dict.fromkeys(judged_by_rows, ()),
        spectral=spectral,
        damped=largest.name if largest and largest.missing else None,
        surrogate=init != "random",
        row_sample=init == "mixed",
        wide_starts=any(factor.positive for factor in structure.factors),
        round=replace(ROUND, most_iterations=ROUND.most_iterations * (1 + is_bounded)),
    )


def _starts(config: Config, is_hard: bool) -> int:
    """Returns the number of starts. A stochastic method that is named gets one, unless a surrogate can have more."""
    if config.starts != "auto":
        return config.starts
    solver = SOLVERS.get(config.solver.method)
    has_surrogate = any(keys.loss.nonnegative and not keys.loss.zero_sum for keys in config.tensors.values())
    is_stochastic = solver and solver.is_stochastic and not has_surrogate
    return 1 if is_stochastic or not isinstance(config.init, str) else STARTS * (1 + is_hard)


def least_sample(listed: int, loss: Loss) -> float:
    """Returns the fewest entries in a sample of rows, for a tensor that lists so many.

    A positive model has many minima, which a small sample ranks wrongly, so it gets half of the largest sample. With
    `SAMPLE_ENTRIES` alone, six Poisson fits of `benchmarks/defaults.py` ended 0.4% higher in the mean, and no sooner.
    """
    return max(SAMPLE_ENTRIES, listed * LARGEST_SAMPLE / 2 if loss.nonnegative else 0)


def _observations(tensor: TensorStatistics, loss: Loss) -> float:
    """Returns the observed cells, or for counts their events: a zero says next to nothing."""
    return tensor.total if loss.counts_events else tensor.observed


def _added_variance(config: Config, structure: Structure, tensor: TensorStatistics) -> float:
    """Returns the variance that a plain fit's unknowns add to its predictions, as a share of the noise's.

    That is p / n for p unknowns and n observations. At missing cells it is multiplied by the odds of being missing, and
    is taken twice: for the row with the fewest cells, and overall, where cells that go missing together count as one.
    Uneven weights count as missing cells.

    Least squares is a projection, which cannot stray at observed cells. There the only unknowns that count in the whole
    are a coupled tensor's own, through which it could bend the shared rows to its noise.
    """
    loss = config.tensors[tensor.name].loss
    rows = sum(tensor.shape)
    if isinstance(loss, Gaussian):
        modes = structure.modes[structure.tensors.index(tensor.name)]
        own = [length for length, n in zip(tensor.shape, modes, strict=False) if structure.is_private(n)]
        rows = sum(own) if len(structure.tensors) > 1 else 0
    variances = [config.rank * rows / max(_observations(tensor, loss), 1)]
    for length, observed in zip(tensor.shape, tensor.least_observed, strict=True):
        variances.append((tensor.cells // length - observed) * config.rank / max(observed, 1) ** 2)
    along = _held_along(structure, tensor)
    effective = tensor.observed * tensor.evenness
    independent = effective / math.prod(tensor.shape[axis] for axis in along)
    others = sum(length for axis, length in enumerate(tensor.shape) if axis not in along)
    variances.append((tensor.cells - effective) / max(effective, 1) * config.rank * others / max(independent, 1))
    return max(variances)


def _leader(config: Config, structure: Structure, tensors: Sequence[TensorStatistics], n: int) -> int:
    """Returns the tensor that says or asks most of factor n. What is chosen for a shared mode follows that one."""
    users = (user for user, own in enumerate(structure.modes) if n in own)
    return max(
        users, key=lambda t: _observations(tensors[t], config.tensors[tensors[t].name].loss) + tensors[t].missing
    )


def _axes_with_new_rows(
    config: Config, structure: Structure, tensors: Sequence[TensorStatistics]
) -> Iterator[tuple[str, int]]:
    """Yields each tensor that leads a shared mode, but has no cell in some of its rows, with the first such axis."""
    for t, tensor in enumerate(tensors):
        for axis, mode in enumerate(tensor.modes):
            others = [
                other.shape[other.modes.index(mode)] for other in tensors if other is not tensor and mode in other.modes
            ]
            lacks_rows = not tensor.least_observed[axis] or tensor.shape[axis] < max(others, default=0)
            if others and lacks_rows and _leader(config, structure, tensors, structure.modes[t][axis]) == t:
                yield tensor.name, axis
                break


def _regularisation(
    config: Config, structure: Structure, tensors: Sequence[TensorStatistics], t: int
) -> Regularisation:
    """Returns the penalty that suits a tensor's loss, on those modes that can take it and are left to the fit."""
    loss = config.tensors[tensors[t].name].loss
    factors = []
    for n in dict.fromkeys(structure.modes[t]):
        factor = structure.factors[n]
        if _leader(config, structure, tensors, n) == t and not (factor.is_weights or factor.is_fixed or factor.source):
            factors.append(factor)

    def left_open(key: Penalty, factors: Iterable[Factor]) -> Regularisation:
        modes = tuple(f.name for f in factors if given_strength(config, key, f.name) is None)
        return Regularisation(key, modes, tensors[t].mean_weight)

    if loss.nonnegative:
        # A prior rules out the zeros that L1, a bound or a corner asks for.
        smooth = (f for f in factors if f.sqrt_parametrized and not any(isinstance(p, L1) for p in f.penalties))
        return left_open("prior", smooth)
    if isinstance(loss, Gaussian) and not tensors[t].missing and tensors[t].evenness == 1:
        # No row has to be guessed, so the components only have to be kept small. A ridge on one mode does that. Beside
        # a penalty of the user's, it leaves the meaning of that as it is.
        own = [f for f in factors if structure.is_private(structure.names.index(f.name))]
        return left_open("ridge", sorted(own, key=lambda f: not f.penalties)[:1])
    return left_open("shrink", (f for f in factors if not f.positive and given_strength(config, "ridge", f.name) != 0))


def _open_questions(
    config: Config, structure: Structure, tensors: Sequence[TensorStatistics], regularised: dict[str, Regularisation]
) -> Iterator[str]:
    for tensor in tensors:
        keys = config.tensors[tensor.name]
        if tensor.name in regularised and not _needs_no_tuning(tensor, keys.loss, config.rank):
            yield f"the {regularised[tensor.name].key} of {tensor.name}"
        if keys.loss.is_open:
            yield f"the parameter of {tensor.name}'s loss"
    if len(tensors) > 1 and any(keys.weight == "auto" for keys in config.tensors.values()):
        yield "the tensors' weights"
    for mode in modes_to_smooth(structure):
        yield f"the smoothing of {mode}"


def _needs_no_tuning(tensor: TensorStatistics, loss: Loss, rank: int) -> bool:
    """Returns whether tuning would be slow, and gain little on a unit prior.

    A likelihood has no noise to be measured, and with a tenth of ample events any weak prior does as well as the best.
    """
    is_large = (tensor.total if loss.zero_sum else tensor.cells) >= LARGE
    has_enough = tensor.total >= AMPLE / 10 * rank * sum(tensor.shape)
    return loss.counts_events and is_large and has_enough and not tensor.missing


def _offsets_to_try(
    config: Config, structure: Structure, tensors: Sequence[TensorStatistics]
) -> Iterator[tuple[str, str]]:
    """Yields each tensor and mode that may have offsets, where they are left to a fit that makes its own starts."""
    if not isinstance(config.init, str) or config.solver.method in ("als", "gauss_newton"):
        return
    for t, (tensor, modes) in enumerate(zip(tensors, structure.modes, strict=True)):
        keys = config.tensors[tensor.name]
        is_signed = not all(structure.factors[structure.roots[n]].nonnegative for n in modes)
        is_plain = isinstance(keys.loss, Gaussian) and len(tensors) == 1 and not tensor.missing
        # A model that is to be zero at most cells has no level.
        is_sparse = keys.loss.favours_zero and 2 * tensor.listed < tensor.observed
        if keys.offsets == "auto" and is_signed and tensor.listed >= FEWEST_VALUES and not (is_plain or is_sparse):
            for mode, n in zip(tensor.modes, modes, strict=False):
                # Elsewhere an offset would keep to itself what a side table has to tell of the rows.
                if tensor.modes.count(mode) == 1 and _leader(config, structure, tensors, n) == t:
                    yield tensor.name, mode


def modes_to_smooth(structure: Structure) -> list[str]:
    """Returns the modes that have `smooth: auto`."""
    return [
        factor.name
        for factor in structure.factors
        if any(isinstance(each, Smooth) and each.is_open for each in factor.constraints)
    ]


def _held_along(structure: Structure, tensor: TensorStatistics) -> tuple[int, ...]:
    """Returns the axes along which cells are missing together, unless that leaves rows of which nothing else tells."""
    modes = structure.modes[structure.tensors.index(tensor.name)]
    others = [modes[axis] for axis in range(len(tensor.shape)) if axis not in tensor.missing_along]
    if len(others) > 1:
        return tensor.missing_along
    root = structure.roots[others[0]]
    is_shared = (structure.incidence[:, root] > 0).sum() > 1
    return tensor.missing_along if is_shared or structure.factors[root].is_linked else ()


def _is_completion(config: Config, structure: Structure, tensor: TensorStatistics) -> bool:
    """Returns whether it is least squares of signed factors, with so many cells missing that a fit may stray there."""
    factors = [structure.factors[n] for n in structure.modes[structure.tensors.index(tensor.name)]]
    is_signed = not any(factor.nonnegative or factor.source for factor in factors)
    is_uneven = tensor.missing > 0 or tensor.evenness < 1
    is_scarce = tensor.missing >= tensor.observed or _added_variance(config, structure, tensor) > 1 / AMPLE
    return is_signed and config.tensors[tensor.name].loss.zero_sum == "squares" and is_uneven and is_scarce


def _suits_spectral_start(tensor: TensorStatistics, rank: int) -> bool:
    """Returns whether most cells are missing, and one process can decompose the others in about a second."""
    # The core has rank^order cells, and each observed cell adds to all of them.
    is_affordable = tensor.observed <= LARGE and rank ** len(tensor.shape) * max(tensor.observed, 2**15) <= 2**33
    return (tensor.missing >= tensor.observed or tensor.evenness < 1) and is_affordable
