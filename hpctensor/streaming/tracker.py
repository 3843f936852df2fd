"""Takes slices one by one: first for the warm-up, and then each to update the model."""

import math
import time
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from hpctensor.backends.base import Backend
from hpctensor.backends.hashing import derive_key
from hpctensor.config import Config, StreamConfig
from hpctensor.config.values import Matrices
from hpctensor.cp.ktensor import IMPORTED, Ktensors
from hpctensor.cp.structure import Structure
from hpctensor.errors import InputError
from hpctensor.fitting.pipeline import fit_dataset
from hpctensor.labels import Labels
from hpctensor.objective.domain import check_values, check_zeros
from hpctensor.objective.objective import Objective
from hpctensor.parallel.communicator import Communicator
from hpctensor.problem.formulation import structure_of
from hpctensor.runtime.checkpoints import read_checkpoint, settled_config
from hpctensor.runtime.resources import discard_checkpoint
from hpctensor.runtime.supervision import StopRequests
from hpctensor.search.driver import Observer
from hpctensor.search.given_start import read_start, refuse_new_row
from hpctensor.streaming.adaptation import BufferedSlice, ChangeDetector, may_adapt
from hpctensor.streaming.assessment import Assessment, Assessor
from hpctensor.streaming.challenger import challenge
from hpctensor.streaming.detector import DetectorState
from hpctensor.streaming.learner import Learner, LearnerRecord
from hpctensor.streaming.log import Alarm, Series, SliceLog, normalised, weighted_size
from hpctensor.streaming.methods import resolve, stream_settings
from hpctensor.streaming.model import SolvedSlice, StreamedTensor, StreamModel
from hpctensor.streaming.rows import rows_of
from hpctensor.streaming.slices import LabelBook, Slice, TensorSchema
from hpctensor.streaming.standardizing import RunningStandardization, standardized, standardized_mode
from hpctensor.streaming.warmup import (
    check_saved,
    cyclic_factors,
    dataset_of,
    matrices_for_warmup,
    typical_value,
    warmup_config,
    with_names,
)
from hpctensor.tensor import Standardization, WeightedData

Report = dict[str, Any]
"""What a slice brought, as plain data that JSON can hold."""


@dataclass(frozen=True)
class Warmup:
    """What the result tells of the fit that the stream started from."""

    slices: int
    seconds: float
    history: dict[str, np.ndarray]
    keys: dict[str, Any]
    """`starts` and `solver` as the fit resolved them. It is empty after a start from a saved model."""


@dataclass(frozen=True)
class TensorRecord:
    """What the warm-up has settled for a tensor. See `StreamedTensor`."""

    weight: float
    typical: float
    observed: float
    loss_parameters: dict[str, Any]


@dataclass(frozen=True)
class Takeover:
    """The labels of the first and the last slice of a run whose challenger won."""

    since: Any
    at: Any


@dataclass(frozen=True)
class ModelRecord:
    """The state of a stream that is past its warm-up."""

    settings: StreamConfig
    """The keys under `stream`, resolved."""
    warmup: Warmup
    tensors: dict[str, TensorRecord]
    learner: LearnerRecord
    log: SliceLog
    detector: DetectorState | None
    """None makes the detector start from the log."""
    change_detector: ChangeDetector
    takeovers: list[Takeover]
    standardizations: dict[str, RunningStandardization]


@dataclass(frozen=True)
class TrackerRecord:
    """The state of a stream, apart from its source."""

    tensors: dict[str, TensorSchema]
    labels: dict[str, np.ndarray]
    waiting: list[Slice]
    """The slices that wait for the warm-up."""
    filled: list[list[str]]
    """For each of those that is not empty, the tensors that have cells in it."""
    model: ModelRecord | None


def refuse_weights(tensor: str, is_weighted: bool) -> None:
    if is_weighted:
        raise InputError(f"Tensor {tensor} has cell_weights, which a stream cannot use. Leave them out, or use fit.")


def _start_of(config: Config, comm: Communicator) -> Ktensors:
    model = read_start(config.init, config.rank, comm)
    if model.offsets:
        raise InputError("init: the model has offsets, which a stream cannot fit. Fit it with offsets: [].")
    return model


class Tracker:
    """Runs a stream, whatever its source: the warm-up, and then for each slice its score, the update and the log.

    Its methods are collective. A source enters its tensors in `schemas`, and their labels in `book`.
    """

    def __init__(
        self, config: Config, backend: Backend, stops: StopRequests, comm: Communicator, observer: Observer
    ) -> None:
        with comm.agreement():
            for name, source in config.tensors.items():
                refuse_weights(name, bool(source.cell_weights) or isinstance(source.data, WeightedData))
                if source.given_offsets:
                    raise InputError(f"tensors.{name}.offsets: a stream cannot fit offsets. Remove them, or use fit.")
        self.config = config
        self.settings = stream_settings(config)
        self.backend = backend
        self.comm = comm
        self._stops = stops
        self._observer = observer
        self._key = derive_key(config.seed)
        self.schemas: dict[str, TensorSchema] = {}
        self.standardized_ahead: dict[str, Standardization] = {}
        """Set by a source that has all the data, and gives its slices standardized."""
        self._running: dict[str, RunningStandardization] = {}
        self.book = LabelBook()
        self.log = SliceLog()
        self.waiting: list[Slice] = []
        self._filled: list[list[str]] = []
        """For each waiting slice, the tensors that have cells in it."""
        self.warmup: Warmup | None = None
        """None until there is a model."""
        self.takeovers: list[Takeover] = []
        self.uncovered: dict[str, float] = {}
        """For each tensor, `Slice.uncovered` of the latest slice that had it."""

    @property
    def model(self) -> StreamModel:
        return self._learner.model

    @property
    def standardizations(self) -> dict[str, Standardization]:
        running = {name: each.result(self.book.labels[each.mode].gather()) for name, each in self._running.items()}
        return self.standardized_ahead | running

    def open_saved(self) -> None:
        """Reads the model to start from, if there is no warm-up. Its rows come first, so no label may precede it."""
        if not self.settings.warmup:
            self._saved = _start_of(self.config, self.comm)
            for mode, labels in self._saved.labels.items():
                if mode != self.settings.mode and self._saved.status != IMPORTED:
                    self.book.enter(mode, labels.gather())

    def update(self, piece: Slice) -> list[Report]:
        """Takes a slice, and returns its report. In the warm-up it returns none, and at the end one for each."""
        listed = self.screen(piece)
        if self.warmup is None and not self.settings.warmup:
            self._check_all_seen()
            saved = with_names(self._saved, self.config, self.schemas, self.book.labels)
            check_saved(self.config, saved, self.schemas)
            self._running = self._standardizers()
            for name, each in self._running.items():
                if (record := saved.fitted_to(name)).standardization:
                    each.start_from(record.standardization, self.book.labels[each.mode].gather(), record.nonzeros)
            self._begin(saved, [])
            self._check_fixed_modes(piece)
        if self.warmup is not None:
            return [self._advance(*standardized([piece], self._running, self.comm))]
        self.waiting.append(piece)
        self._filled += [listed] if listed else []
        has_all = {name for names in self._filled for name in names} == set(self.config.tensors)
        return self.warm_up() if has_all and len(self._filled) >= (self.settings.warmup or 0) else []

    def screen(self, piece: Slice) -> list[str]:
        """Refuses a slice that a loss cannot take. Returns the tensors that have cells in it."""
        if self.warmup is not None:
            self._check_fixed_modes(piece)
        counts = self.comm.sum([len(entries) for entries in piece.entries.values()]).tolist()
        with self.comm.agreement():
            for (name, entries), count in zip(piece.entries.items(), counts, strict=True):
                subject = f"Tensor {name}, {self.settings.mode} {piece.label}"
                loss = self.config.tensors[name].loss
                modes = [mode for mode in self.schemas[name].modes if mode != self.settings.mode]
                check_values(subject, entries, modes, loss, self.book.labels, self.config.dtype)
                if self.schemas[name].absent == "zero":
                    check_zeros(subject, count, [piece.lengths[mode] for mode in modes], loss)
        return [name for name, count in zip(piece.entries, counts, strict=True) if count]

    def warm_up(self) -> list[Report]:
        """Fits the slices that wait, however few, and returns their reports."""
        if self.warmup is not None:
            return []
        if not self._filled:
            raise InputError("The stream has had no slice with any cell in it, so there is no model. Check the input.")
        self._check_all_seen()
        began = time.perf_counter()
        config = warmup_config(self.config)
        comm = self.comm
        self._running = self._standardizers()
        slices = standardized(self.waiting, self._running, comm)
        observed = [piece for piece in slices if piece.entries]
        dataset = dataset_of(observed, self.settings.mode, self.schemas, self.book.labels)
        given = _start_of(config, comm) if config.starts_from_model else config.init
        if isinstance(given, Matrices) or (isinstance(given, Ktensors) and given.status == IMPORTED):
            config = config.model_copy(update={"init": matrices_for_warmup(given, config, dataset, self.settings.mode)})
        record = read_checkpoint(config, comm)
        config = settled_config(config, record, comm)
        fitted, keys = fit_dataset(config, dataset, self.backend, record, self._stops, comm, self._observer)
        discard_checkpoint(config, comm)
        search = keys.model_dump(mode="json", include={"starts", "solver"}, exclude_none=True)
        return self._begin(fitted, slices, search, time.perf_counter() - began)

    def losses(self, piece: Slice, number: int) -> tuple[Objective, np.ndarray]:
        """Returns a past slice's objective, and its losses under the present factors, with zeros sampled anew."""
        objective = self._learner.objective_at(piece, self.log.series.time_rows[number], number, 1)
        return objective, objective.losses(self.model.factors)

    def to_record(self) -> TrackerRecord:
        labels = {mode: own.gather() for mode, own in self.book.labels.items()}
        record = TrackerRecord(self.schemas, labels, self.waiting, self._filled, None)
        if self.warmup is None:
            return record
        model = ModelRecord(
            settings=self.settings,
            warmup=self.warmup,
            tensors={
                each.name: TensorRecord(each.weight, each.typical, each.observed, each.loss.parameters)
                for each in self.model.tensors
            },
            learner=self._learner.to_record(),
            log=self.log,
            detector=self._assessor.detector.state,
            change_detector=self._change_detector,
            takeovers=self.takeovers,
            standardizations=self._running,
        )
        return replace(record, model=model)

    def restore(self, record: TrackerRecord) -> None:
        """Goes on from a checkpoint, whose arrays it takes over."""
        self.schemas = record.tensors
        self.book.labels = {mode: Labels(own) for mode, own in record.labels.items()}
        self.waiting = record.waiting
        self._filled = record.filled
        if (stored := record.model) is None:
            self.open_saved()
            return
        self.settings = stored.settings
        self.warmup = stored.warmup
        self.log = stored.log
        self.takeovers = stored.takeovers
        self._change_detector = stored.change_detector
        self._running = stored.standardizations
        factors = {mode: rows_of(matrix, self.comm) for mode, matrix in stored.learner.factors.items()}
        self._learner = Learner(self._model(self._structure(), stored.tensors, factors), self.settings, self._key)
        self._learner.restore(stored.learner, self.log.series.time_rows)
        self._assessor = Assessor(self.config, self.model, self.log, self.book)
        self._assessor.restore(stored.detector)

    def _check_fixed_modes(self, piece: Slice) -> None:
        """Refuses a new label in a fixed mode, whose row could only stay at zero."""
        for n, factor in enumerate(self.model.structure.factors):
            if factor.is_fixed and piece.lengths[factor.name] > self.model.lengths[n]:
                refuse_new_row(factor.name, self.book.labels[factor.name].item(self.model.lengths[n]))

    def _check_all_seen(self) -> None:
        if unseen := [name for name in self.config.tensors if name not in self.schemas]:
            raise InputError(
                f"Tensor {unseen[0]} has had no slice, and the stream cannot start without. Check its input."
            )

    def _standardizers(self) -> dict[str, RunningStandardization]:
        running = {}
        for name, source in self.config.tensors.items():
            if (mode := standardized_mode(source)) and name not in self.standardized_ahead:
                if mode == self.settings.mode:
                    raise InputError(
                        f"tensors.{name}.modes.{mode}: the streamed mode cannot be standardized. Remove that."
                    )
                axes = [each for each in self.schemas[name].modes if each != self.settings.mode]
                running[name] = RunningStandardization(name, mode, axes.index(mode))
        return running

    def _structure(self) -> Structure:
        return structure_of(self.config, {name: schema.modes for name, schema in self.schemas.items()})

    def _model(
        self, structure: Structure, records: dict[str, TensorRecord], factors: dict[str, np.ndarray]
    ) -> StreamModel:
        tensors = []
        for name, schema in self.schemas.items():
            own = records[name]
            loss = self.config.tensors[name].loss.settled(**own.loss_parameters).for_models_of_size(own.typical)
            tensors.append(StreamedTensor(name, schema.absent, loss, own.weight, own.typical, own.observed))
        return StreamModel(structure, self.settings.mode, tensors, factors, self.backend, self.comm)

    def _begin(
        self, fitted: Ktensors, slices: list[Slice], search: dict[str, Any] | None = None, seconds: float = 0.0
    ) -> list[Report]:
        """Starts from a model, and returns the reports of the slices that it was fitted to, if any.

        `search` has the keys with which the warm-up found it.
        """
        structure = self._structure()
        factors, rows = cyclic_factors(fitted, structure, self.settings.mode, self.comm)
        facts = {}
        for name in self.schemas:
            record = fitted.fitted_to(name)
            weight = self.config.tensors[name].weight
            own = [factors[mode] for mode in structure.modes_of(name) if mode in factors]
            weight = record.weight if isinstance(weight, str) else weight
            if not self.comm.sum([abs(each).sum(axis=0) for each in (*own, rows)]).all(axis=0).any():
                raise InputError(
                    f"Tensor {name}: the model that the stream starts from is zero, and no update could change that. "
                    "Lower l1 and ridge, or raise stream.warmup."
                )
            typical = typical_value(own, rows, self.comm)
            facts[name] = TensorRecord(weight, typical, record.observed, record.loss_parameters)
        model = self._model(structure, self.comm.broadcast(facts), factors)
        entries = sum(fitted.fitted_to(name).nonzeros for name in self.schemas)
        self.settings = resolve(self.settings, model, entries / len(rows))
        self._learner = Learner(model, self.settings, self._key)
        self.waiting = []
        self._filled = []
        if slices:
            # A slice that no tensor has was left out of the fit, and gets no weights.
            of_observed = rows
            rows = np.zeros((len(slices), rows.shape[1]))
            rows[[bool(piece.entries) for piece in slices]] = of_observed
        past = [
            SolvedSlice(n, row, slices[n]) if slices else SolvedSlice(n - len(rows), row, None)
            for n, row in enumerate(rows)
        ]
        self._learner.initialize(past)
        history = fitted.history if slices else {name: series[:0] for name, series in fitted.history.items()}
        self.warmup = Warmup(len(slices), seconds, history, search or {})
        self._assessor = Assessor(self.config, self.model, self.log, self.book)
        reports = []
        largest = 0.0
        for number, piece in enumerate(slices):
            objective = self._learner.objective_at(piece, rows[number], number)
            largest = max(largest, weighted_size(objective))
            found = self._assessor.assess(piece, objective, rows[number], is_warmup=True)
            reports.append(self._record(piece, objective, rows[number], found, None))
        self._change_detector = ChangeDetector(self.comm.broadcast(largest) or math.inf)
        return reports

    def _advance(self, piece: Slice) -> Report:
        """Scores a slice after the warm-up, updates the model with it, and fits a challenger if one is due."""
        began = time.perf_counter()
        number = len(self.log)
        objective, row = self._learner.solve(piece, number)
        found = self._assessor.assess(piece, objective, row)
        self._learner.learn(SolvedSlice(number, row, piece, found.result.weight), objective)
        report = self._record(piece, objective, row, found, began)
        if report["nonzeros"] and may_adapt(self.settings, self.model):
            buffered = BufferedSlice(number, piece, found.result.weight, report["nonzeros"], found.loss, found.deviance)
            assert self._assessor.detector.state is not None
            size, seasons = self.comm.broadcast((weighted_size(objective), self._assessor.detector.state.seasons))
            if self._change_detector.add(buffered, found.result.lasting_misfit, size, seasons, self.model):
                report["adapted"] = self._challenge(self._change_detector.run)
                self._change_detector.conclude(report["adapted"])
                report["seconds"] = self._seconds_since(began)
                self.log.series.seconds[number] = report["seconds"]
        return report

    def _challenge(self, run: list[BufferedSlice]) -> bool:
        """Fits a challenger to the run, lets it take over if it wins, and returns whether it did."""
        found = challenge(run, self._learner, warmup_config(self.config), self.settings, self.schemas, self.book.labels)
        if found is None:
            return False
        self._learner = found.learner
        self.log.series.time_rows[:] = found.carry_over(self.log.series.time_rows)
        self._assessor = Assessor(self.config, self.model, self.log, self.book)
        self._assessor.restore(None)
        self.takeovers.append(Takeover(run[0].piece.label, run[-1].piece.label))
        return True

    def _seconds_since(self, began: float) -> float:
        return float(self.comm.max([time.perf_counter() - began])[0])

    def _record(
        self, piece: Slice, objective: Objective, row: np.ndarray, found: Assessment, began: float | None
    ) -> Report:
        """Logs a slice, and returns its report. `began` is None in the warm-up."""
        losses = objective.losses(self.model.factors)
        report = {
            "slice": piece.label,
            "warmup": began is None,
            "nonzeros": sum(term.data.stats.listed for term in objective.terms),
            "local_loss": normalised(objective, losses),
            **found.report,
            "adapted": False,
            "seconds": 0.0 if began is None else self._seconds_since(began),
        }
        entry = Series(
            time_rows=row,
            local_loss=np.array(report["local_loss"], float),
            seconds=report["seconds"],
            anomaly=report["anomaly"],
            observed=found.observed,
            expected=found.expected,
            **found.observation._asdict(),
            cause=np.array(np.nan if began is None else found.result.cause),
            row=np.array(found.row),
            ratio=np.array(found.ratio),
        )
        self.uncovered |= {name: piece.uncovered.get(name, 0.0) for name in piece.entries}
        self.log.add(piece.label, entry, objective.terms, losses, Alarm(len(self.log), report["rows"], report["cells"]))
        return report
