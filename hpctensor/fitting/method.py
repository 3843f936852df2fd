"""Resolves `method: auto` and the solver's other keys from the data."""

from typing import Any

from hpctensor.backends.hashing import derive_key
from hpctensor.config import SolverConfig
from hpctensor.errors import InputError
from hpctensor.fitting.problem import Problem
from hpctensor.objective.coupled import Objective
from hpctensor.objective.loss import Loss
from hpctensor.objective.sums import Summation
from hpctensor.objective.tally import Totals
from hpctensor.solvers.als import ALS
from hpctensor.solvers.base import Solver
from hpctensor.solvers.gauss_newton import GaussNewton
from hpctensor.solvers.lbfgs import LBFGS
from hpctensor.solvers.stochastic import Schedule, Stochastic
from hpctensor.solvers.validated import Validated
from hpctensor.tensor import Array

DEFAULT_MEMORY = 5
# Where the unknowns outnumber the nonzeros, and fill the cache, the remembered vectors cost more than the pass.
_SHORT_MEMORY, _UNKNOWNS_IN_CACHE = 3, 2**20

# Gauss-Newton takes half the passes of L-BFGS, but its inner steps cost the rank cubed for each factor.
_RANK_OF_NO_ACCOUNT, _NONZEROS_PER_RANK_SQUARED = 16, 50

# Zeros are summed one by one while that takes no longer than sampling them would.
_ZEROS_ALWAYS_SUMMED = 2_000_000
_ZEROS_SUMMED_PER_NONZERO = 10
_MOST_ZEROS_SUMMED = 10**13


def plan(problem: Problem) -> tuple[SolverConfig, Objective]:
    """The solver's settings, all but the rate, and the objective that it is to be judged by."""
    given, totals = problem.config.solver, [tensor.totals for tensor in problem.tensors]
    without_closed_form = [t for t, loss in zip(totals, problem.losses, strict=True) if t.zeros and not loss.zero_sum]
    zeros = given.zeros or ("all" if all(map(_has_few_zeros, without_closed_form)) else "sample")
    if zeros == "all" and any(t.zeros > _MOST_ZEROS_SUMMED for t in without_closed_form):
        raise InputError(f"solver.zeros: all cannot visit more than {_MOST_ZEROS_SUMMED:.0e} cells. Use sample.")
    paths = [_path(t, loss, zeros) for t, loss in zip(totals, problem.losses, strict=True)]
    objective = problem.objective(problem.losses, paths, _fixed_sample_size(totals))
    method = _best_method(problem, objective, zeros) if given.method == "auto" else given.method
    if method == "als" and not all(term.is_plain_least_squares for term in objective.terms):
        raise InputError("solver.method: als is for the gaussian loss with no missing cells. Use auto or lbfgs.")
    if method == "gauss_newton" and not _suits_gauss_newton(objective):
        raise InputError(
            "solver.method: gauss_newton is for the gaussian loss with no missing cells, nonnegative or l1. "
            "Use auto or lbfgs."
        )
    defaults = _defaults(problem, method, zeros if without_closed_form else None)
    for key in given.model_dump(exclude_none=True, exclude={"method", "max_iterations", "tolerance"}):
        if key not in defaults:
            raise InputError(
                f"solver.{key} would be ignored by {method} on these data. Remove it, or name another method."
            )
    settings = SolverConfig.model_validate(defaults | given.model_dump(exclude_none=True) | {"method": method})
    return settings, objective


def _best_method(problem: Problem, objective: Objective, zeros: str) -> str:
    given, rank = problem.config.solver, problem.config.rank
    if zeros == "sample" and not given.keys_ignored_by("adam"):
        return "adam"
    listed = sum(term.data.totals.listed for term in objective.terms)
    is_quick = (
        rank <= _RANK_OF_NO_ACCOUNT or listed >= _NONZEROS_PER_RANK_SQUARED * len(problem.layout.factors) * rank**2
    )
    suits = _suits_gauss_newton(objective) and not given.keys_ignored_by("gauss_newton")
    return "gauss_newton" if suits and is_quick else "lbfgs"


def _suits_gauss_newton(objective: Objective) -> bool:
    is_smooth = not any(factor.nonnegative or factor.l1 for factor in objective.layout.factors)
    return is_smooth and all(term.is_plain_least_squares for term in objective.terms)


def _defaults(problem: Problem, method: str, zeros: str | None) -> dict[str, Any]:
    """A value for each key that the method will use on these data."""
    totals = [tensor.totals for tensor in problem.tensors]
    rows = sum(factor.ownership.length for factor in problem.layout.factors)
    defaults: dict[str, Any] = {}
    if method == "lbfgs":
        is_long = rows * problem.config.rank > max(sum(t.listed for t in totals), _UNKNOWNS_IN_CACHE)
        defaults = {"memory": _SHORT_MEMORY if is_long else DEFAULT_MEMORY} | ({"zeros": zeros} if zeros else {})
        if zeros == "sample":
            defaults["zero_samples"] = _fixed_sample_size(totals)
    elif method in ("adam", "sgd"):
        # Enough to outweigh a step's work on the factors, and to reach most rows.
        samples = min(max(max(t.listed for t in totals) // 20, 4 * rows, 10_000), 10**9)
        defaults = {"nonzero_samples": samples, "epoch_steps": 100, "rate": None}
        if any(t.zeros for t in totals):
            # Semi-stratified sampling subtracts missing cells, where nothing keeps the loss small.
            scheme = "stratified" if any(t.zeros and t.missing for t in totals) else "semi_stratified"
            defaults |= {"zero_samples": samples, "sampling": scheme}
    return defaults


def make_solver(problem: Problem, objective: Objective, settings: SolverConfig, start: int) -> Solver:
    if settings.method == "als":
        return ALS(objective)
    if settings.method == "gauss_newton":
        return GaussNewton(objective)
    if settings.method != "lbfgs":
        return _stochastic(problem, objective, settings, start)
    memory = settings.memory or DEFAULT_MEMORY
    if settings.zero_samples:
        return Validated(objective, LBFGS(problem.resampled(objective, settings.zero_samples, key=1), memory))
    return LBFGS(objective, memory)


def best_rate(problem: Problem, objective: Objective, settings: SolverConfig, x: Array) -> float:
    return _stochastic(problem, objective, settings, -1).best_rate(x)


def _stochastic(problem: Problem, objective: Objective, settings: SolverConfig, start: int) -> Stochastic:
    keys = settings.model_dump(exclude={"max_iterations"}, exclude_none=True)
    return Stochastic(objective, problem.samplers, Schedule(**keys), derive_key(problem.config.seed, start))


def _has_few_zeros(totals: Totals) -> bool:
    return totals.zeros <= max(_ZEROS_ALWAYS_SUMMED, _ZEROS_SUMMED_PER_NONZERO * totals.listed)


def _fixed_sample_size(totals: list[Totals]) -> int:
    """Ten zeros for each nonzero and a million at least, falling to two for each as tensors grow large."""
    listed = max(t.listed for t in totals)
    return min(max(10 * listed, 10**6), max(2 * listed, 10**7), 10**9)


def _path(totals: Totals, loss: Loss, zeros: str) -> Summation:
    if not totals.zeros:
        return "listed cells"
    return "closed form" if loss.zero_sum else "all cells" if zeros == "all" else "fixed sample"
