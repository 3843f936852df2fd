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
from hpctensor.fitting.driver import Descent, Driver, Observer, Progress
from hpctensor.fitting.problem import reconfigured, structure_of
from hpctensor.fitting.race import solve
from hpctensor.fitting.resources import check_memory, choose_backend
from hpctensor.fitting.result import components_of
from hpctensor.fitting.validation import Validation, needs_of, validation_data, with_keys
from hpctensor.io.dataset import read_dataset
from hpctensor.parallel.communicator import Communicator, threads_per_process
from hpctensor.solvers import resolve

_MOST_FITS = 4
_STARTS_IN_A_FIT = 2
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
    config, threads = _for_trials(config, ranks[-1]), threads_per_process(comm)
    backend = choose_backend(config, threads, comm)
    with threadpool_limits(1, "blas"):
        observer(Progress("reading"))
        dataset = read_dataset(config.tensors, comm, threads)
        check_memory(config, dataset, backend, comm)
        modes = dataset.modes
        for factor in (factor for factor in structure_of(config, modes).factors if factor.is_fixed):
            raise InputError(f"constraints.{factor.name}: a fixed factor has one rank. Remove it, to try several.")
        needs = needs_of(config, dataset, comm)
        objective, scorer = validation_data(config, needs, dataset, backend, comm, solver=config.solver)
        del dataset
        for term, count in zip(objective.terms, scorer.counts, strict=True):
            if not count:
                values = f"only {term.data.stats.listed} values, too few to hold some out"
                raise InputError(f"Tensor {term.data.name} has {values}. Bring more data.")
        # The penalties and the solver are settled at the highest rank, so that every rank has the same.
        found = Validation(config, needs, objective, scorer, Driver(observer)).settle(None) if needs else None
        config = with_keys(config, found)
        objective = reconfigured(objective, config)
        config = config.model_copy(update={"solver": resolve(config.solver, objective, config.rank)})
        weights = np.array([term.weight for term in objective.terms])

        def fit(rank: int, number: int) -> _Fit:
            stage = f"rank {rank}, fit {number}"
            driver = Driver(lambda now: observer(replace(now, stage=stage)))
            keys = config.model_copy(update={"rank": rank, "seed": derive_key(config.seed, number)})
            run = solve(keys, objective, driver).descent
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
            score = scorer.score(objective, run)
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
            "starts": _STARTS_IN_A_FIT if config.starts == "auto" else config.starts,
            "solver": config.solver.model_copy(update=solver),
        }
    )
