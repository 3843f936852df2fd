"""Saves a search's journal now and then, and when the fit is asked to stop; and takes it up again."""

from collections.abc import Callable, Mapping
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from hpctensor.config import Config
from hpctensor.errors import InputError
from hpctensor.fitting.driver import Descent, Journal
from hpctensor.fitting.identity import data_difference, fingerprints_of, settings_difference, settings_of
from hpctensor.fitting.supervision import StopRequests, Supervision
from hpctensor.io.checkpoint import read_record, read_rows, write_checkpoint
from hpctensor.objective.coupled import Objective
from hpctensor.parallel.communicator import Communicator
from hpctensor.parallel.ownership import SpreadRows
from hpctensor.solvers.base import Frozen
from hpctensor.tensor import Array

_STORED_FIELDS = "values", "trace", "losses", "status"


def open_checkpoint(config: Config, comm: Communicator, streaming: bool = False) -> dict[str, Any] | None:
    """The record of the checkpoint to resume, if there is one. Other settings are refused at once. Collective."""
    path = config.checkpoint_path
    with comm.agreement():
        record = read_record(path) if comm.is_root and path and path.exists() else None
        if path and record:
            refuse_checkpoint(
                path, "other settings", settings_difference(record["settings"], settings_of(config, streaming))
            )
    return comm.broadcast(record)


class Checkpoints:
    """Its methods are collective."""

    def __init__(
        self, config: Config, objective: Objective, labels: Mapping[str, np.ndarray], stops: StopRequests
    ) -> None:
        self._config, self._objective, self._labels = config, objective, labels
        self._path, self._comm = config.checkpoint_path, objective.comm
        self._supervision = Supervision(config, stops, self._comm)

    def resume(self, record: dict[str, Any] | None) -> Journal:
        if record is None or self._path is None:
            return Journal()
        refuse_checkpoint(
            self._path, "other data", data_difference(record["data"], self._fingerprints, self._config.dtype)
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
        return fingerprints_of(self._objective, self._labels, self._config.rank)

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
            (
                f"{name}/{n}",
                SpreadRows(
                    self._objective.backend.to_host(array[rows]),
                    factor.ownership.owned,
                    factor.ownership.length,
                    self._comm,
                ),
            )
            for name, array in matrices.items()
            for n, (factor, rows) in enumerate(zip(layout.factors, layout.rows, strict=True))
        )
        write_checkpoint(path, record, spread, self._comm)

    def _read(self, path: Path, name: str) -> Array:
        wanted = {f"{name}/{n}": factor.ownership.owned for n, factor in enumerate(self._objective.layout.factors)}
        return self._objective.on_device(np.concatenate(read_rows(path, wanted, self._comm)))


def refuse_checkpoint(path: Path, kind: str, difference: str | None) -> None:
    if difference:
        raise InputError(
            f"{path} is the checkpoint of a run with {kind}: {difference}. "
            "Undo the change to resume it, or pass --restart to discard it."
        )
