"""Saves a fit now and then, and when it is asked to stop; and takes it up again.

The fields of the records here, and of the dataclasses that they hold, are the file's format.
"""

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from hpctensor.backends.base import INNER_PRODUCT, Integrand
from hpctensor.config import Config
from hpctensor.cp.factors import Factors
from hpctensor.cp.ktensor import Rows
from hpctensor.io.checkpoint import checked, read_rows, write_checkpoint
from hpctensor.labels import Labels
from hpctensor.objective.objective import Objective
from hpctensor.objective.sums import OverEntries
from hpctensor.parallel.communicator import Communicator
from hpctensor.runtime.checkpoints import refuse_checkpoint, settings_of
from hpctensor.runtime.supervision import StopRequests, Supervision
from hpctensor.search.driver import Descent, Driver, Journal, Observer, Stage
from hpctensor.search.multistart import Start
from hpctensor.search.replacement import pruned
from hpctensor.search.starts import moved_off_zero, random_factors
from hpctensor.search.strategy import Step
from hpctensor.solvers.base import Frozen, Status
from hpctensor.tensor import Array
from hpctensor.tuning.scores import Score
from hpctensor.tuning.tuner import Tuning

_MODEL = Integrand(lambda x, m: m, lambda x, m: 1.0)


@dataclass(frozen=True)
class TensorFacts:
    """Facts of a tensor that do not depend on how it is distributed. One that is None is not known."""

    modes: list[str]
    labels: list[str]
    """A digest for each mode."""
    nonzeros: int | None = None
    missing: int | None = None
    values: float | None = None
    """The inner product with a fixed model of random signs, which changes with any cell's value or place."""


@dataclass(frozen=True)
class DescentRecord:
    stage: Stage
    values: list[float]
    trace: list[tuple[float, float, float]]
    losses: list[float]
    status: Status | None
    solver: dict[str, Any]
    """The scalars of the solver's memory."""
    arrays: dict[str, str]
    """For the unknowns `x` and each vector of the solver's memory, the group that has its rows."""


@dataclass(frozen=True)
class FitRecord:
    settings: dict[str, Any]
    data: dict[str, TensorFacts]
    """Those of the training data, until the tuning is over."""
    descents: list[DescentRecord] = field(default_factory=list)
    scores: list[Score] = field(default_factory=list)
    """Those of the tuning's trials, until it is over."""
    tuning: Tuning | None = None
    passes: dict[Step, float] = field(default_factory=dict)
    seconds: float = 0.0
    solver_options: dict[str, float] = field(default_factory=dict)
    components_by_size: list[list[int]] = field(default_factory=list)
    start: str | None = None
    """If the fit began in an older kind of search, the group in which that had left its best point."""


class Checkpointer:
    """Writes and reads the checkpoints of a fit. Its methods are collective."""

    def __init__(
        self,
        config: Config,
        record: dict[str, Any] | None,
        labels: Mapping[str, Labels],
        stops: StopRequests,
        comm: Communicator,
    ) -> None:
        self._config = config
        self._labels = labels
        self._comm = comm
        self._path = config.checkpoint_path or Path()
        self._supervision = Supervision(config, stops, comm)
        self._record = checked(self._path, record, FitRecord) if record else FitRecord({}, {})
        self._stored = {descent.stage: descent for descent in self._record.descents}
        self._unchecked = self._record.data
        self._objective: Objective | None = None
        self._data: dict[str, TensorFacts] = {}
        self.scores = list(self._record.scores)
        self.tuning = self._record.tuning
        self.start: Start | None = self._stored_start if self._record.start else None

    def driver(self, observer: Observer) -> Driver:
        """Returns a driver that goes on from the checkpoint, if there is one, and that saves the next."""
        record = self._record
        journal = Journal({}, record.passes, record.seconds, record.solver_options, record.components_by_size)
        return Driver(observer, self._config.seed, journal, self._supervise, self._restore)

    def use(self, objective: Objective) -> None:
        """Names the objective that is searched from now on. The first has to have the data of the checkpoint."""
        self._objective = objective
        self._data = {}
        if self._unchecked:
            refuse_checkpoint(self._path, "other data", _difference(self._unchecked, self._facts(), self._config.dtype))
            self._unchecked = {}

    def end_tuning(self, tuning: Tuning, driver: Driver) -> None:
        """Keeps the tuning's result, and lets go of its descents and their data."""
        self.tuning = tuning
        self.scores = []
        self._objective = None
        driver.journal.descents.clear()
        driver.journal.solver_options.clear()

    def _supervise(self, snapshot: Callable[[], Journal]) -> bool:
        return self._supervision.after_iteration(lambda path: self._save(path, snapshot()))

    def _save(self, path: Path, journal: Journal) -> None:
        descents = []
        arrays: list[tuple[str, Objective, Array]] = []
        for number, (stage, run) in enumerate(journal.descents.items()):
            memory = run.memory or Frozen({}, {})
            own = memory.arrays | ({} if run.x is None else {"x": run.x})
            groups = {name: f"{number}/{name}" for name in own}
            arrays += [(groups[name], run.objective, array) for name, array in own.items()]
            descents.append(DescentRecord(stage, run.values, run.trace, run.losses, run.status, memory.facts, groups))
        record = FitRecord(
            settings=settings_of(self._config),
            data=self._facts(),
            descents=descents,
            scores=self.scores,
            tuning=self.tuning,
            passes=journal.passes,
            seconds=journal.seconds,
            solver_options=journal.solver_options,
            components_by_size=journal.components_by_size,
            start=self._record.start,
        )
        write_checkpoint(path, asdict(record), _matrices(arrays), self._comm)

    def _restore(self, stage: Stage, objective: Objective) -> Descent | None:
        if (stored := self._stored.pop(stage, None)) is None:
            return None
        arrays = {name: self._read(group, objective) for name, group in stored.arrays.items()}
        x = arrays.pop("x", None)
        memory = Frozen(arrays, stored.solver) if arrays or stored.solver else None
        return Descent(objective, x, stored.values, stored.trace, stored.losses, stored.status, memory)

    def _stored_start(self, objective: Objective, *_: int) -> Array:
        x = self._read(str(self._record.start), objective)
        return moved_off_zero(objective, pruned(objective, x, self._config.rank))

    def _read(self, group: str, objective: Objective) -> Array:
        wanted = {f"{group}/{n}": objective.layout.ownership[m].owned for n, m in enumerate(_owners(objective))}
        return objective.backend.to_device(np.concatenate(read_rows(self._path, wanted, self._comm)))[0]

    def _facts(self) -> dict[str, TensorFacts]:
        assert self._objective is not None
        self._data = self._data or _tensor_facts(self._objective, self._labels, self._config.rank)
        return self._data


def _matrices(arrays: list[tuple[str, Objective, Array]]) -> Iterator[tuple[str, Rows]]:
    """Yields each factor's part of each array on the host."""
    for group, objective, array in arrays:
        for n, (m, rows) in enumerate(zip(_owners(objective), objective.layout.parts_of(array), strict=True)):
            yield f"{group}/{n}", objective.layout.spread(m, rows)


def _owners(objective: Objective) -> list[int]:
    """Returns for each factor, and then for each offset, the factor whose rows it has."""
    layout = objective.layout
    return [*range(len(layout.factors)), *(placed.factor for placed in layout.offsets)]


def _tensor_facts(objective: Objective, labels: Mapping[str, Labels], rank: int) -> dict[str, TensorFacts]:
    probe = 2 * random_factors(objective, rank, key=0) - 1
    objective.layout.derive(probe)
    parts = [
        [OverEntries(objective.backend, term.data.listed, INNER_PRODUCT, 1 / term.weight)] for term in objective.terms
    ]
    for own, term in zip(parts, objective.terms, strict=True):
        stats = term.data.stats
        if stats.is_weighted:
            # The inner product does not see the weights of zeros.
            size = math.sqrt(stats.sum_of_squares / stats.total_weight)
            own.append(OverEntries(objective.backend, term.data.listed, _MODEL, size / term.weight))
    products = objective.sums(parts, Factors(objective.layout, probe)).tolist()
    records = {}
    for term, product in zip(objective.terms, products, strict=True):
        modes = objective.layout.structure.modes_of(term.data.name)
        stats = term.data.stats
        digests = [labels[mode].digest() for mode in modes if mode in labels]
        values = product / math.sqrt(stats.sum_of_squares)
        records[term.data.name] = TensorFacts(list(modes), digests, stats.listed, stats.missing, values)
    return records


def _difference(stored: Mapping[str, TensorFacts], present: Mapping[str, TensorFacts], dtype: str) -> str | None:
    """Returns in words the first way in which the data differ from the stored, if they do."""
    if list(stored) != list(present):
        return f"its tensors were {', '.join(stored)}"
    for name, now in present.items():
        then = stored[name]
        for fact in ("modes", "labels"):
            if getattr(then, fact) != getattr(now, fact):
                return f"tensor {name} had other {fact}"
        for fact, old, new in (("nonzeros", then.nonzeros, now.nonzeros), ("missing cells", then.missing, now.missing)):
            if old is not None and old != new:
                return f"tensor {name} had {old:,} {fact}, and now has {new:,}"
        if then.values is not None and abs(then.values - (now.values or 0)) > np.finfo(dtype).eps ** 0.6:
            return f"tensor {name} had other values or cell weights"
    return None
