"""Takes slices one by one: first for the warm-up, and then each to update the model."""

import time
from pathlib import Path
from typing import Any

import numpy as np

from hpctensor.backends.base import Backend
from hpctensor.backends.hashing import derive_key
from hpctensor.config import Config, StreamConfig, read_yaml
from hpctensor.errors import InputError
from hpctensor.fitting.driver import Observer
from hpctensor.fitting.saved import read_start
from hpctensor.fitting.supervision import StopRequests
from hpctensor.ktensor import Ktensors
from hpctensor.parallel.communicator import Communicator
from hpctensor.streaming.anomaly import Detector
from hpctensor.streaming.basis import Outline
from hpctensor.streaming.labels import LabelBook
from hpctensor.streaming.ledger import SERIES, Ledger, normalised
from hpctensor.streaming.method import make_updater, resolve, stream_settings
from hpctensor.streaming.screening import check_values, check_zeros
from hpctensor.streaming.slices import Slice
from hpctensor.streaming.temporal import solve_time_row
from hpctensor.streaming.terms import Term, terms_of
from hpctensor.streaming.updater import Seen
from hpctensor.streaming.warmup import check_saved, fit_slices, make_basis, unpack

Report = dict[str, Any]
"""What a slice brought, as plain data that JSON can hold."""

_USUAL_DECAY = 0.9
_MEMBER_FACTS = "weight", "signs", "typical", "observed"


class Tracker:
    """Its methods are collective. A source enters its tensors in `outlines`, and their labels in `book`."""

    def __init__(
        self, config: Config, backend: Backend, stops: StopRequests, comm: Communicator, observer: Observer
    ) -> None:
        self.config, self.settings, self.backend, self.comm = config, stream_settings(config), backend, comm
        self._stops, self._observer, self._key = stops, observer, derive_key(config.seed)
        self.outlines: dict[str, Outline] = {}
        self.book, self._detector = LabelBook(), Detector()
        self.ledger = Ledger(np.zeros((0, len(SERIES) + config.rank)))
        self.waiting: list[Slice] = []
        self._filled: list[list[str]] = []
        """For each waiting slice, the tensors that have cells in it."""
        self.start: dict[str, Any] | None = None
        """The record of the warm-up, once there is a model."""

    def open_saved(self) -> None:
        """A saved model's rows come first, so this is called before any labels are entered."""
        if isinstance(self.config.init, Path) and not self.settings.warmup:
            self._saved = read_start(self.config.init, self.config.rank, self.comm)
            for mode, labels in self._saved.labels.items():
                if mode != self.settings.mode:
                    self.book.enter(mode, labels)

    def update(self, piece: Slice) -> list[Report]:
        """Gives no report until the warm-up is over, and then one for each of its slices."""
        listed = self.screen(piece)
        if self.start is None and not self.settings.warmup:
            assert isinstance(self.config.init, Path)
            self._check_all_seen()
            check_saved(self.config.init, self._saved, self.outlines)
            self._begin(self._saved)
        if self.start is not None:
            return [self._advance(piece)]
        self.waiting.append(piece)
        self._filled += [listed] if listed else []
        has_all = {name for names in self._filled for name in names} == set(self.config.tensors)
        return self.warm_up() if has_all and len(self._filled) >= (self.settings.warmup or 0) else []

    def screen(self, piece: Slice) -> list[str]:
        """Refuses a slice that a loss cannot take. Returns the tensors that have cells in it."""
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
        streamed, began = self.settings.mode, time.perf_counter()
        facts = self.outlines, self.book.labels, self.backend, self._stops, self.comm, self._observer
        observed = [piece for piece in self.waiting if piece.entries]
        return self._begin(fit_slices(self.config, streamed, observed, *facts), time.perf_counter() - began)

    def losses(self, piece: Slice, number: int) -> tuple[list[Term], np.ndarray]:
        """A past slice's losses under the factors as they are now. Sampled zeros are drawn afresh."""
        terms = terms_of(piece, derive_key(self._key, number, 1), self.basis)
        return terms, self._measure(terms, self.ledger.time_rows[number])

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
        members = self.basis.members.items()
        return frozen | {
            "settings": self.settings.model_dump(),
            "members": {name: {fact: getattr(member, fact) for fact in _MEMBER_FACTS} for name, member in members},
            "factors": {mode: self.backend.to_host(factor) for mode, factor in self.basis.factors.items()},
            "usual": self._usual,
            "updater": self._updater.freeze(),
            "recent": self._detector.recent,
            "ledger": vars(self.ledger),
        }

    def thaw(self, frozen: dict[str, Any]) -> None:
        self.outlines = {name: Outline(tuple(o["modes"]), o["absent"]) for name, o in frozen["outlines"].items()}
        self.book.labels, self.start, self._filled = frozen["labels"], frozen["start"], frozen["filled"]
        self.waiting = [Slice(**piece) for piece in frozen["waiting"]]
        if self.start is None:
            self.open_saved()
            return
        self.settings = StreamConfig.model_validate(frozen["settings"])
        self.basis = make_basis(frozen, self.config, self.settings.mode, self.outlines, self.backend, self.comm)
        self._updater = make_updater(self.settings, self.basis, self._key)
        self._updater.thaw(frozen["updater"])
        self._usual, self._detector.recent, self.ledger = frozen["usual"], frozen["recent"], Ledger(**frozen["ledger"])

    def _check_all_seen(self) -> None:
        if unseen := [name for name in self.config.tensors if name not in self.outlines]:
            raise InputError(
                f"Tensor {unseen[0]} has had no slice, and the stream cannot start without. Check its input."
            )

    def _begin(self, model: Ktensors, seconds: float = 0.0) -> list[Report]:
        unpacked, rows = unpack(model, self.config, self.settings.mode, self.outlines)
        self.basis = make_basis(unpacked, self.config, self.settings.mode, self.outlines, self.backend, self.comm)
        entries = sum(tensor.get("nonzeros", 0) for tensor in model.summary["tensors"].values())
        self.settings = resolve(self.settings, self.basis, entries / len(rows))
        self._updater = make_updater(self.settings, self.basis, self._key)
        self._usual = rows[rows.any(axis=1)].mean(axis=0)
        slices, self.waiting, self._filled = self.waiting, [], []
        if slices:
            # A slice that no tensor has was left out of the fit, and gets no weights.
            fitted, rows = rows, np.zeros((len(slices), rows.shape[1]))
            rows[[bool(piece.entries) for piece in slices]] = fitted
        past = [Seen(n, row, slices[n]) if slices else Seen(n - len(rows), row, None) for n, row in enumerate(rows)]
        self._updater.prime(past)
        resolved = read_yaml(model.config, "the warm-up") if slices else {}
        self.start = {
            "slices": len(slices),
            "seconds": seconds,
            "history": model.history if slices else {name: series[:0] for name, series in model.history.items()},
            "config": {key: resolved[key] for key in ("init", "starts", "solver") if key in resolved},
        }
        reports = []
        for number, piece in enumerate(slices):
            terms = terms_of(piece, derive_key(self._key, number), self.basis)
            self._detector.judge(terms, rows[number], self.book.labels, self.basis)
            reports.append(self._record(piece, terms, rows[number], (0.0, []), None))
        return reports

    def _advance(self, piece: Slice) -> Report:
        began, basis, number = time.perf_counter(), self.basis, len(self.ledger)
        basis.grow(piece.lengths)
        terms = terms_of(piece, derive_key(self._key, number), basis)
        row = solve_time_row(terms, self._usual, self.settings.mode in basis.nonnegative, basis)
        verdict = self._detector.judge(terms, row, self.book.labels, basis)
        # A slice with no model has no gradient either, and should not make the past fade.
        if row.any():
            self._updater.update(Seen(number, row, piece), terms)
            self._usual = _USUAL_DECAY * self._usual + (1 - _USUAL_DECAY) * row
        return self._record(piece, terms, row, verdict, began)

    def _record(
        self, piece: Slice, terms: list[Term], row: np.ndarray, verdict: tuple[float, list], began: float | None
    ) -> Report:
        losses = self._measure(terms, row)
        report = {
            "slice": piece.label,
            "warmup": began is None,
            "nonzeros": int(sum(term.count for term in terms)),
            "local_loss": normalised(terms, losses),
            "anomaly": verdict[0],
            "cells": verdict[1],
            "seconds": 0.0 if began is None else float(self.comm.max([time.perf_counter() - began])[0]),
        }
        self.ledger.add(report, row, terms, losses)
        return report

    def _measure(self, terms: list[Term], row: np.ndarray) -> np.ndarray:
        return self.comm.sum([term.loss(row) for term in terms])
