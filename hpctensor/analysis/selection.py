"""Fits a range of ranks to data that are loaded once, and judges each on cells that it has not seen."""

from collections.abc import Iterable
from dataclasses import dataclass, replace

import numpy as np
from threadpoolctl import threadpool_limits

from hpctensor.analysis.recommendation import AGREEMENT, RankSelection, RankTrial, recommend
from hpctensor.backends.hashing import derive_key
from hpctensor.config import Config
from hpctensor.config.keys import MAX_RANK
from hpctensor.cp.congruence import flaws, match_score
from hpctensor.cp.ktensor import Components
from hpctensor.errors import InputError
from hpctensor.fitting.result import components_of
from hpctensor.io.dataset import read_dataset
from hpctensor.objective.objective import Work
from hpctensor.parallel.communicator import Communicator, threads_per_process
from hpctensor.problem.formulation import reconfigured, structure_of
from hpctensor.problem.losses import with_default_losses
from hpctensor.problem.statistics import statistics_of
from hpctensor.runtime.resources import check_memory, choose_backend
from hpctensor.search.driver import Descent, Driver, Observer, Progress
from hpctensor.search.multistart import solve
from hpctensor.search.strategy import choose_strategy
from hpctensor.solvers import resolve
from hpctensor.tuning.tuner import Tuner, training_problem

_MOST_FITS = 4
# Ranks that are too high creep on for ever, and would take most of the time.
_SOLVER = {"max_iterations": 200, "tolerance": 1e-5}


@dataclass(frozen=True)
class _Fit:
    run: Descent
    components: Components


def checked_ranks(ranks: Iterable[int]) -> list[int]:
    """Each once, in order."""
    if not isinstance(ranks, Iterable):
        raise InputError(f"ranks: give several, as in range(2, 21), not {ranks!r}.")
    found = set()
    for rank in ranks:
        if not hasattr(rank, "__index__") or not 1 <= rank <= MAX_RANK:
            raise InputError(f"ranks: {rank!r} is not a whole number from 1 to {MAX_RANK}. Correct it.")
        found.add(int(rank))
    if not found:
        raise InputError("ranks: there is none to try. Give the lowest first.")
    return sorted(found)


def try_ranks(config: Config, ranks: list[int], comm: Communicator, observer: Observer) -> RankSelection:
    """`ranks` are in order. Collective."""
    config = _for_trials(with_default_losses(config, comm), ranks[-1])
    threads = threads_per_process(comm)
    backend = choose_backend(config, threads, comm)
    with threadpool_limits(1, "blas"):
        observer(Progress("reading"))
        dataset = read_dataset(config.tensors, comm, threads)
        check_memory(config, dataset, backend, comm)
        modes = dataset.modes
        structure = structure_of(config, modes)
        for factor in (factor for factor in structure.factors if factor.is_fixed):
            raise InputError(f"constraints.{factor.name}: a fixed factor has one rank. Remove it, to try several.")
        strategy = choose_strategy(config, structure, statistics_of(dataset, comm))
        objective, scorer = training_problem(config, strategy, dataset, backend, comm, Work())
        del dataset
        for term, count in zip(objective.terms, scorer.counts, strict=True):
            if not count:
                values = f"only {term.data.stats.listed} values, too few to hold some out"
                raise InputError(f"Tensor {term.data.name} has {values}. Bring more data.")
        # The penalties and the solver are settled at the highest rank, so that every rank has the same.
        found = strategy.untuned
        if strategy.to_tune:
            tuning, _ = Tuner(config, strategy, objective, scorer, Driver(observer, config.seed), []).tune(None)
            found = tuning.hyperparameters
        config = found.applied_to(config, {mode: None for own in modes.values() for mode in own})
        objective = reconfigured(objective, config)
        settings = resolve(config.solver, objective, config.rank)
        weights = np.array([term.weight for term in objective.terms])

        def fit(rank: int, number: int) -> _Fit:
            stage = f"rank {rank}, fit {number}"
            driver = Driver(lambda now: observer(replace(now, stage=stage)), derive_key(config.seed, number))
            run = solve(replace(strategy, rank=rank), objective, settings, driver)
            return _Fit(run, components_of(objective, run.x))

        trials, batches = [], []
        for rank in ranks:
            fits = [fit(rank, 1)]
            # One poor minimum should not count against a rank, so fits go on until the best is found again.
            for number in range(2, _MOST_FITS + 1):
                fits = sorted([*fits, fit(rank, number)], key=lambda each: each.run.value)[:2]
                if (agreement := match_score(fits[0].components, fits[1].components)) >= AGREEMENT:
                    break
            run, best = fits[0].run, fits[0].components
            score = scorer.score(run)
            batches.append(weights @ score.batches / (weights @ score.of_baseline))
            excess = max(objective.weighted(run.losses) - objective.floor, 0.0)
            training = excess / objective.weighted([term.scales.spread for term in objective.terms])
            trials.append(
                RankTrial(
                    rank, float(batches[-1].sum()), training, agreement, number, str(run.status), **flaws(best, modes)
                )
            )
    loss_of_mean = float(weights @ score.of_mean / (weights @ score.of_baseline))
    return comm.broadcast(recommend(trials, batches, loss_of_mean, dict(zip(modes, scorer.counts, strict=True))))


def _for_trials(config: Config, rank: int) -> Config:
    """A saved start has one rank, and ALS takes no missing cells."""
    method = "auto" if config.solver.method == "als" else config.solver.method
    solver = _SOLVER | config.solver.model_dump(exclude_unset=True) | {"method": method}
    return config.model_copy(
        update={
            "rank": rank,
            "init": config.init if isinstance(config.init, str) else "auto",
            "solver": config.solver.model_copy(update=solver),
        }
    )
