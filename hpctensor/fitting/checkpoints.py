"""Saves a search now and then, and when the fit is asked to stop; and takes it up again if the run is the same."""

import math
from collections.abc import Callable, Iterator, Mapping
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from hpctensor.backends.base import INNER_PRODUCT
from hpctensor.backends.formulas import spell
from hpctensor.config import Config
from hpctensor.cp.factors import Factors
from hpctensor.errors import InputError, argument
from hpctensor.fitting.driver import Descent, Journal
from hpctensor.fitting.migrations import migrated
from hpctensor.fitting.starts import random_factors
from hpctensor.fitting.supervision import StopRequests, Supervision
from hpctensor.io.checkpoint import read_record, read_rows, write_checkpoint
from hpctensor.labels import Labels
from hpctensor.objective.losses import LOSSES
from hpctensor.objective.objective import Objective
from hpctensor.objective.sums import OverEntries
from hpctensor.parallel.communicator import Communicator
from hpctensor.solvers.base import Frozen
from hpctensor.tensor import Array

_STORED_FIELDS = "values", "trace", "losses", "status"
# Where and on what a run takes place does not change its result. Nor does how its data were read.
_FREE_KEYS = {"output", "backend", "exchange", "checkpoint", "time_limit", "tensors"}


def open_checkpoint(config: Config, comm: Communicator, streaming: bool = False) -> dict[str, Any] | None:
    """The record of the checkpoint to resume, if there is one. Other settings are refused at once. Collective.

    That of a plain fit goes on as one: `config` is then changed, in the keys that are `auto`, to be that fit's.
    """
    path = config.checkpoint_path
    with comm.agreement():
        record = read_record(path) if comm.is_root and path and path.exists() else None
    if path and (record := comm.broadcast(record)):
        record = migrated(record)
        stored = record["settings"]
        if not settings_difference(stored, settings_of(plain := config.plain(), streaming)):
            vars(config).update(vars(plain))
        refuse_checkpoint(path, "other settings", settings_difference(stored, settings_of(config, streaming)))
    return record


class Checkpointer:
    """Writes and reads the checkpoints of a fit. Its methods are collective."""

    def __init__(self, config: Config, objective: Objective, labels: Mapping[str, Labels], stops: StopRequests) -> None:
        self._config, self._objective, self._labels = config, objective, labels
        self._path, self._comm = config.checkpoint_path, objective.comm
        self._supervision = Supervision(config, stops, self._comm)

    def resume(self, record: dict[str, Any] | None) -> Journal:
        if record is None or self._path is None:
            return Journal()
        refuse_checkpoint(
            self._path, "other data", _data_difference(record["data"], self._fingerprints, self._config.dtype)
        )
        journal = Journal({}, record["findings"], record["seconds"], record["passes"])
        for number, stored in enumerate(record["descents"]):
            arrays = {name: self._read(self._path, f"{number}/{name}") for name in stored["arrays"]}
            x, memory = arrays.pop("x", None), Frozen(arrays, stored["solver"])
            journal.descents[stored["name"]] = Descent(x, **{key: stored[key] for key in _STORED_FIELDS}, memory=memory)
        self._objective.work.passes = journal.passes
        return journal

    def supervise(self, snapshot: Callable[[], Journal]) -> bool:
        return self._supervision.check(lambda path: self._save(path, snapshot()))

    @cached_property
    def _fingerprints(self) -> dict[str, Any]:
        return _fingerprints_of(self._objective, self._labels, self._config.rank)

    def _save(self, path: Path, journal: Journal) -> None:
        layout, descents = self._objective.layout, []
        matrices: dict[str, Array] = {}
        for number, (name, descent) in enumerate(journal.descents.items()):
            memory = descent.memory or Frozen({}, {})
            arrays = memory.arrays | ({} if descent.x is None else {"x": descent.x})
            fields = {key: getattr(descent, key) for key in _STORED_FIELDS}
            descents.append({"name": name, **fields, "solver": memory.facts, "arrays": list(arrays)})
            matrices |= {f"{number}/{key}": array for key, array in arrays.items()}
        record: dict[str, Any] = {
            "settings": settings_of(self._config),
            "data": self._fingerprints,
            "descents": descents,
        }
        record |= {"findings": journal.findings, "seconds": journal.seconds, "passes": journal.passes}
        # One at a time, so that a GPU's arrays are never all on the host.
        spread = (
            (f"{name}/{n}", layout.spread(n, array[rows]))
            for name, array in matrices.items()
            for n, rows in enumerate(layout.rows)
        )
        write_checkpoint(path, record, spread, self._comm)

    def _read(self, path: Path, name: str) -> Array:
        wanted = {f"{name}/{n}": each.owned for n, each in enumerate(self._objective.layout.ownership)}
        return self._objective.backend.to_device(np.concatenate(read_rows(path, wanted, self._comm)))[0]


def refuse_checkpoint(path: Path, kind: str, difference: str | None) -> None:
    if difference:
        raise InputError(
            f"{path} is the checkpoint of a run with {kind}: {difference}. "
            f"Undo the change to resume it, or pass {argument('restart', True)} to discard it."
        )


def settings_of(config: Config, streaming: bool = False) -> dict[str, Any]:
    settings = config.model_dump(mode="json", exclude=_FREE_KEYS | (set() if streaming else {"stream"}))
    for name, tensor in config.tensors.items():
        own = tensor.model_dump(mode="json", include={"loss", "weight"})
        custom = {} if type(tensor.loss) in LOSSES.values() else {"loss": spell(tensor.loss.value)}
        settings[f"tensors.{name}"] = own | custom
    return dict(flattened(settings))


def _fingerprints_of(objective: Objective, labels: Mapping[str, Labels], rank: int) -> dict[str, dict[str, Any]]:
    """For each tensor, facts that do not depend on how it is distributed. Collective."""
    # The inner product with a fixed model of random signs changes with any cell's value or place.
    probe = 2 * random_factors(objective, rank, key=0) - 1
    objective.layout.derive(probe)
    parts = [
        [OverEntries(objective.backend, term.data.listed, INNER_PRODUCT, 1 / term.weight)] for term in objective.terms
    ]
    modes_of = objective.layout.structure.modes_of
    products = objective.sums(parts, Factors(objective.layout, probe)).tolist()
    return {
        term.data.name: {
            "modes": list(modes_of(term.data.name)),
            "labels": [labels[mode].digest() for mode in modes_of(term.data.name) if mode in labels],
            "nonzeros": term.data.stats.listed,
            "missing cells": term.data.stats.missing,
            "values": product / math.sqrt(term.data.stats.sum_of_squares),
        }
        for term, product in zip(objective.terms, products, strict=True)
    }


def settings_difference(stored: Mapping[str, Any], present: Mapping[str, Any]) -> str | None:
    for key in {**stored, **present}:
        if stored.get(key) != present.get(key):
            then, now = ("not set" if (value := side.get(key)) is None else value for side in (stored, present))
            return f"{key} was {then}, and is now {now}"
    return None


def _data_difference(stored: Mapping[str, Any], present: Mapping[str, Any], dtype: str) -> str | None:
    if list(stored) != list(present):
        return f"its tensors were {', '.join(stored)}"
    for name, facts in present.items():
        for fact, now in facts.items():
            then = stored[name][fact]
            if fact in ("nonzeros", "missing cells") and then != now:
                return f"tensor {name} had {then:,} {fact}, and now has {now:,}"
            if abs(then - now) > np.finfo(dtype).eps ** 0.6 if fact == "values" else then != now:
                return f"tensor {name} had other {fact}"
    return None


def flattened(settings: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in settings.items():
        yield from flattened(value, f"{prefix}{key}.") if isinstance(value, dict) else [(prefix + key, value)]
