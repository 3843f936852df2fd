"""Takes slices one by one: first for the warm-up, and then each to update the model."""

import time
from typing import Any

import numpy as np

from hpctensor.backends.base import Backend
from hpctensor.backends.hashing import derive_key
from hpctensor.config import Config, StreamConfig
from hpctensor.config.values import Matrices
from hpctensor.cp.ktensor import IMPORTED, Ktensors
from hpctensor.cp.structure import Structure
from hpctensor.errors import InputError
from hpctensor.fitting.checkpoints import open_checkpoint
from hpctensor.fitting.driver import Observer
from hpctensor.fitting.pipeline import fit_dataset
from hpctensor.fitting.problem import structure_of
from hpctensor.fitting.resources import discard_checkpoint
from hpctensor.fitting.result import time_axis
from hpctensor.fitting.starts import read_start, refuse_new_row
from hpctensor.fitting.supervision import StopRequests
from hpctensor.objective.domain import check_values, check_zeros
from hpctensor.objective.objective import Objective
from hpctensor.parallel.communicator import Communicator
from hpctensor.streaming.detector import AnomalyDetector, Assessment
from hpctensor.streaming.log import SERIES, SliceLog, normalised
from hpctensor.streaming.methods import UPDATERS, resolve, stream_settings
from hpctensor.streaming.model import Seen, StreamedTensor, StreamModel
from hpctensor.streaming.slices import LabelBook, Outline, Slice
from hpctensor.streaming.time_row import solve_time_row
from hpctensor.streaming.warmup import (
    check_saved,
    dataset_of,
    matrices_for_warmup,
    tensor_facts,
    warmup_config,
    with_names,
)
from hpctensor.tensor import Standardization

Report = dict[str, Any]
"""What a slice brought, as plain data that JSON can hold."""

_USUAL_DECAY = 0.9
_TENSOR_FACTS = "weight", "typical", "observed"


class Tracker:
    """Its methods are collective. A source enters its tensors in `outlines`, and their labels in `book`."""

    def __init__(
        self, config: Config, backend: Backend, stops: StopRequests, comm: Communicator, observer: Observer
    ) -> None:
        self.config, self.settings, self.backend, self.comm = config, stream_settings(config), backend, comm
        self._stops, self._observer, self._key = stops, observer, derive_key(config.seed)
        self.outlines: dict[str, Outline] = {}
        self.standardizations: dict[str, Standardization] = {}
        self.book = LabelBook()
        self.log = SliceLog(np.zeros((0, len(SERIES) + config.rank)))
        self.waiting: list[Slice] = []
        self._filled: list[list[str]] = []
        """For each waiting slice, the tensors that have cells in it."""
        self.start: dict[str, Any] | None = None
        """The record of the warm-up, once there is a model."""

    def open_saved(self) -> None:
        """A saved model's rows come first, so this is called before any labels are entered."""
        if not self.settings.warmup:
            self._saved = read_start(self.config.init, self.config.rank, self.comm)
            for mode, labels in self._saved.labels.items():
                if mode != self.settings.mode and self._saved.status != IMPORTED:
                    self.book.enter(mode, labels)

    def update(self, piece: Slice) -> list[Report]:
        """Gives no report until the warm-up is over, and then one for each of its slices."""
        listed = self.screen(piece)
        if self.start is None and not self.settings.warmup:
            self._check_all_seen()
            saved = with_names(self._saved, self.config, self.outlines, self.book.labels)
            check_saved(self.config, saved, self.outlines)
            self._begin(saved)
            self._check_fixed_modes(piece)
        if self.start is not None:
            return [self._advance(piece)]
        self.waiting.append(piece)
        self._filled += [listed] if listed else []
        has_all = {name for names in self._filled for name in names} == set(self.config.tensors)
        return self.warm_up() if has_all and len(self._filled) >= (self.settings.warmup or 0) else []

    def screen(self, piece: Slice) -> list[str]:
        """Refuses a slice that a loss cannot take. Returns the tensors that have cells in it."""
        if self.start is not None:
            self._check_fixed_modes(piece)
        counts = self.comm.sum([len(entries) for entries in piece.entries.values()]).tolist()
        with self.comm.agreement():
            for (name, entries), count in zip(piece.entries.items(), counts, strict=True):
                subject, loss = f"Tensor {name}, {self.settings.mode} {piece.label}", self.config.tensors[name].loss
                modes = [mode for mode in self.outlines[name].modes if mode != self.settings.mode]
                check_values(subject, entries, modes, loss, self.book.labels, self.config.dtype)
                if self.outlines[name].absent == "zero":
                    check_zeros(subject, count, [piece.lengths[mode] for mode in modes], loss)
        return [name for name, count in zip(piece.entries, counts, strict=True) if count]

    def warm_up(self) -> list[Report]:
        """Fits the slices that wait, however few."""
        if self.start is not None:
            return []
        if not self._filled:
            raise InputError("The stream has had no slice with any cell in it, so there is no model. Check the input.")
        self._check_all_seen()
        began = time.perf_counter()
        config, comm = warmup_config(self.config), self.comm
        observed = [piece for piece in self.waiting if piece.entries]
        dataset = dataset_of(observed, self.settings.mode, self.outlines, self.book.labels)
        given = read_start(config.init, config.rank, comm) if config.starts_from_model else config.init
        if isinstance(given, Matrices) or (isinstance(given, Ktensors) and given.status == IMPORTED):
            config = config.model_copy(update={"init": matrices_for_warmup(given, config, dataset, self.settings.mode)})
        record = open_checkpoint(config, comm)
        fitted, keys = fit_dataset(config, dataset, self.backend, record, self._stops, comm, self._observer)
        discard_checkpoint(config, comm)
        search = keys.model_dump(mode="json", include={"starts", "solver"}, exclude_none=True)
        return self._begin(fitted.gathered(), search, time.perf_counter() - began)

    def losses(self, piece: Slice, number: int) -> tuple[Objective, np.ndarray]:
        """A past slice's objective, and its losses under the factors as they are now. Zeros are sampled afresh."""
        objective = self.model.objective_of(piece, derive_key(self._key, number, 1))
        self.model.set_time_row(self.log.time_rows[number])
        return objective, objective.losses(self.model.factors)

    def freeze(self) -> dict[str, Any]:
        frozen = {
            "outlines": {name: vars(outline) for name, outline in self.outlines.items()},
            "labels": self.book.labels,
            "waiting": [vars(piece) for piece in self.waiting],
            "filled": self._filled,
            "start": self.start,
        }
        if self.start is None:
            return frozen
        model = self.model
        return frozen | {
            "settings": self.settings.model_dump(),
            "members": {each.name: {fact: getattr(each, fact) for fact in _TENSOR_FACTS} for each in model.tensors},
            "factors": {model.structure.names[n]: model.gathered(n, model.factors[n]) for n in model.spatial},
            "time_sums": model.time_sums,
            "usual": self._usual,
            "updater": self._updater.freeze(),
            "detector": self.detector.freeze(),
            "ledger": vars(self.log),
        }

    def thaw(self, frozen: dict[str, Any]) -> None:
        self.outlines = {name: Outline(tuple(o["modes"]), o["absent"]) for name, o in frozen["outlines"].items()}
        self.book.labels, self.start, self._filled = frozen["labels"], frozen["start"], frozen["filled"]
        self.waiting = [Slice(**piece) for piece in frozen["waiting"]]
        if self.start is None:
            self.open_saved()
            return
        self.settings = StreamConfig.model_validate(frozen["settings"])
        structure = self._structure()
        _fold_signs_into_factors(frozen, structure, self.settings.mode)
        self.model = self._model(structure, frozen["members"], frozen["factors"])
        self._updater = UPDATERS[self.settings.method](self.model, self.settings, self._key)
        self._updater.thaw(frozen["updater"])
        self._usual = frozen["usual"]
        self.log = SliceLog(**frozen["ledger"])
        self.detector = self._detector()
        if "detector" in frozen:
            self.detector.thaw(frozen["detector"])
        else:
            self.detector.restart()
        if "time_sums" in frozen:
            self.model.time_sums = frozen["time_sums"]
        else:
            self._count_time_rows([self._usual, *self.log.time_rows])

    def _check_fixed_modes(self, piece: Slice) -> None:
        """Refuses a new label in a fixed mode, whose row could only stay at zero."""
        for n, factor in enumerate(self.model.structure.factors):
            if factor.is_fixed and piece.lengths[factor.name] > self.model.length(n):
                refuse_new_row(factor.name, self.book.labels[factor.name][self.model.length(n)])

    def _check_all_seen(self) -> None:
        if unseen := [name for name in self.config.tensors if name not in self.outlines]:
            raise InputError(
                f"Tensor {unseen[0]} has had no slice, and the stream cannot start without. Check its input."
            )

    def _structure(self) -> Structure:
        return structure_of(self.config, {name: outline.modes for name, outline in self.outlines.items()})

    def _model(self, structure: Structure, facts: dict[str, Any], factors: dict[str, np.ndarray]) -> StreamModel:
        tensors = []
        for name, outline in self.outlines.items():
            loss = self.config.tensors[name].loss.for_models_of_size(facts[name]["typical"])
            tensors.append(StreamedTensor(name, outline.absent, loss, **facts[name]))
        return StreamModel(structure, self.settings.mode, tensors, factors, self.backend, self.comm)

    def _detector(self) -> AnomalyDetector:
        time = time_axis(self.config, is_streamed=True)
        return AnomalyDetector(self.model, self.log, time.every if time else None)

    def _begin(self, fitted: Ktensors, search: dict[str, Any] | None = None, seconds: float = 0.0) -> list[Report]:
        """Starts from a model. `search` has the keys with which the warm-up found it, if it did."""
        structure = self._structure()
        factors = {
            factor.name: abs(whole) if factor.nonnegative else whole
            for factor, whole in zip(structure.factors, fitted.as_fitted(structure), strict=True)
        }
        rows = self.comm.broadcast(factors.pop(self.settings.mode))
        facts = self.comm.broadcast({name: tensor_facts(fitted, self.config, name) for name in self.outlines})
        self.model = self._model(structure, facts, factors)
        entries = sum(fitted.fitted_to(name).nonzeros for name in self.outlines)
        self.settings = resolve(self.settings, self.model, entries / len(rows))
        self._updater = UPDATERS[self.settings.method](self.model, self.settings, self._key)
        self._usual = rows[rows.any(axis=1)].mean(axis=0)
        self._count_time_rows(rows)
        slices, self.waiting, self._filled = self.waiting, [], []
        if slices:
            # A slice that no tensor has was left out of the fit, and gets no weights.
            of_observed, rows = rows, np.zeros((len(slices), rows.shape[1]))
            rows[[bool(piece.entries) for piece in slices]] = of_observed
        past = [Seen(n, row, slices[n]) if slices else Seen(n - len(rows), row, None) for n, row in enumerate(rows)]
        self._updater.prime(past)
        self.start = {
            "slices": len(slices),
            "seconds": seconds,
            "history": fitted.history if slices else {name: series[:0] for name, series in fitted.history.items()},
            "config": search or {},
        }
        self.detector = self._detector()
        reports = []
        for number, piece in enumerate(slices):
            objective = self.model.objective_of(piece, derive_key(self._key, number))
            self.model.set_time_row(rows[number])
            found = self.detector.assess(objective, rows[number], self.book.labels, is_warmup=True)
            reports.append(self._record(piece, objective, rows[number], found, None))
        return reports

    def _advance(self, piece: Slice) -> Report:
        began = time.perf_counter()
        model, number = self.model, len(self.log)
        model.grow(piece.lengths)
        objective = model.objective_of(piece, derive_key(self._key, number))
        row = solve_time_row(objective, model, self._usual)
        model.set_time_row(row)
        found = self.detector.assess(objective, row, self.book.labels)
        # A slice with no model has no gradient either, and should not make the past fade.
        if row.any():
            self._count_time_rows([row])
            self._updater.update(Seen(number, row, piece), objective)
            self._usual = _USUAL_DECAY * self._usual + (1 - _USUAL_DECAY) * row
        return self._record(piece, objective, row, found, began)

    def _count_time_rows(self, rows: Any) -> None:
        """Enters them in the penalties."""
        for row in rows if self.model.structure.is_penalised else ():
            if row.any():
                self.model.time_sums = self._updater.decay * self.model.time_sums + self.model.sums_of(row[None])

    def _record(
        self, piece: Slice, objective: Objective, row: np.ndarray, found: Assessment, began: float | None
    ) -> Report:
        losses = objective.losses(self.model.factors)
        report = {
            "slice": piece.label,
            "warmup": began is None,
            "nonzeros": sum(term.data.stats.listed for term in objective.terms),
            "local_loss": normalised(objective, losses),
            **found.report,
            "seconds": 0.0 if began is None else float(self.comm.max([time.perf_counter() - began])[0]),
        }
        self.log.add(report, row, found.findings, objective.terms, losses)
        return report


def _fold_signs_into_factors(frozen: dict[str, Any], structure: Structure, streamed: str) -> None:
    """Migrates the state of a release in which each tensor had a sign for each component, beside its factors."""
    signs = [frozen["members"][name].pop("signs", None) for name in structure.tensors]
    if signs[0] is None:
        return
    turns = dict(zip(structure.names, structure.signs(np.array(signs) < 0), strict=True))
    updater = frozen["updater"]
    is_adam = frozen["settings"]["method"] != "running_sums"
    for mode, factor in frozen["factors"].items():
        factor *= turns[mode]
        (updater["adam"][0][mode] if is_adam else updater[mode]["linear"])[:] *= turns[mode]
        if not is_adam:
            updater[mode]["quadratic"] *= np.outer(turns[mode], turns[mode])
    kept = [row for _, row, _ in updater["history"]["kept"]] if is_adam and updater["history"] else []
    for rows in (frozen["usual"], frozen["ledger"]["table"][:, len(SERIES) :], *kept):
        rows *= turns[streamed]
