"""Resolves `method: auto` and the solver's other keys from the data."""

import math

from hpctensor.backends.hashing import derive_key
from hpctensor.config import SolverConfig
from hpctensor.errors import InputError
from hpctensor.fitting.problem import Problem
from hpctensor.objective.coupled import Objective
from hpctensor.objective.data import Totals
from hpctensor.objective.loss import Loss
from hpctensor.objective.sums import Path
from hpctensor.solvers.als import ALS
from hpctensor.solvers.base import Solver
from hpctensor.solvers.lbfgs import LBFGS
from hpctensor.solvers.stochastic import Schedule, Stochastic
from hpctensor.tensor import Array

DEFAULT_MEMORY = 5

# Zeros are summed one by one while that takes no longer than sampling them would.
_ZEROS_ALWAYS_SUMMED = 2_000_000
_ZEROS_SUMMED_PER_NONZERO = 10
_MOST_ZEROS_SUMMED = 10**13


def plan(problem: Problem) -> tuple[SolverConfig, Objective]:
    """The solver's settings, all but the rate, and the objective that it is to be judged by."""
    given, totals = problem.config.solver, [tensor.totals for tensor in problem.tensors]
    open_sums = [t for t, loss in zip(totals, problem.losses, strict=True) if t.zeros and not loss.zero_sum]
    zeros = given.zeros or ("all" if all(map(_has_few_zeros, open_sums)) else "sample")
    method = given.method
    if method == "auto":
        method = "adam" if zeros == "sample" and not given.keys_ignored_by("adam") else "lbfgs"
        if ignored := given.keys_ignored_by(method):
            raise InputError(
                f"solver.{ignored[0]} would be ignored, since method: auto chose {method}. Remove it, or name a method."
            )
    if zeros == "all" and any(t.zeros > _MOST_ZEROS_SUMMED for t in open_sums):
        raise InputError(f"solver.zeros: all cannot visit more than {_MOST_ZEROS_SUMMED:.0e} cells. Use sample.")

    listed = max(t.listed for t in totals)
    fixed_sample = min(max(10 * listed, 10**6), max(2 * listed, 10**7))
    chosen: dict = {}
    if method == "lbfgs":
        chosen = {"memory": DEFAULT_MEMORY}
        chosen |= {"zeros": zeros} if open_sums else {}
        chosen |= {"zero_samples": fixed_sample} if open_sums and zeros == "sample" else {}
        fixed_sample = given.zero_samples or fixed_sample
    elif method != "als":
        samples = _samples_per_step(listed, sum(factor.ownership.length for factor in problem.layout.factors))
        chosen = {"sampling": "semi_stratified", "nonzero_samples": samples, "epoch_steps": 100}
        chosen |= {"zero_samples": samples} if any(t.zeros for t in totals) else {}
    for key in ("zeros", "zero_samples"):
        if getattr(given, key) is not None and key not in chosen:
            raise InputError(
                f"solver.{key} would be ignored, since no zeros are sampled or summed one by one. Remove it."
            )
    settings = given.model_copy(
        update={"method": method, **{k: v for k, v in chosen.items() if getattr(given, k) is None}}
    )

    paths = [_path(t, loss, zeros) for t, loss in zip(totals, problem.losses, strict=True)]
    objective = problem.objective(problem.losses, paths, fixed_sample)
    if method == "als" and not all(term.is_plain_least_squares for term in objective.terms):
        raise InputError("solver.method: als is for the gaussian loss with no missing cells. Use auto or lbfgs.")
    return settings, objective


def make_solver(problem: Problem, objective: Objective, settings: SolverConfig, start: int) -> Solver:
    if settings.method == "lbfgs":
        return LBFGS(objective, settings.memory or DEFAULT_MEMORY)
    if settings.method == "als":
        return ALS(objective)
    return _stochastic(problem, objective, settings, start)


def with_rate(problem: Problem, objective: Objective, settings: SolverConfig, x: Array) -> SolverConfig:
    """Finds a rate by trial from `x`, if the method needs one and none was given."""
    if settings.method not in ("adam", "sgd") or settings.rate:
        return settings
    return settings.model_copy(update={"rate": _stochastic(problem, objective, settings, -1).best_rate(x)})


def _stochastic(problem: Problem, objective: Objective, settings: SolverConfig, start: int) -> Stochastic:
    keys = settings.model_dump(include={"sampling", "nonzero_samples", "epoch_steps", "tolerance"})
    schedule = Schedule(
        "sgd" if settings.method == "sgd" else "adam",
        zero_samples=settings.zero_samples or 0,
        rate=settings.rate or 0,
        **keys,
    )
    return Stochastic(objective, problem.samplers, schedule, derive_key(problem.config.seed, start))


def _has_few_zeros(totals: Totals) -> bool:
    return totals.zeros <= max(_ZEROS_ALWAYS_SUMMED, _ZEROS_SUMMED_PER_NONZERO * totals.listed)


def _samples_per_step(listed: int, rows: int) -> int:
    """Enough to outweigh the step's work on the factors, and to reach most rows."""
    return max(math.ceil(listed / 20), 4 * rows, 10_000)


def _path(totals: Totals, loss: Loss, zeros: str) -> Path:
    if loss.zero_sum and (totals.zeros or not totals.missing):
        return "closed form"
    if not totals.zeros:
        return "listed cells"
    return "all cells" if zeros == "all" else "fixed sample"
