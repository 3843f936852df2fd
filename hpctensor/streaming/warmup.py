"""The model that a stream starts from, and its basis."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from hpctensor.backends.base import Backend
from hpctensor.backends.tiling import effective_length
from hpctensor.config import Config
from hpctensor.config.keys import CheckpointConfig
from hpctensor.errors import InputError
from hpctensor.fitting.checkpoints import open_checkpoint
from hpctensor.fitting.driver import Observer
from hpctensor.fitting.pipeline import fit_dataset
from hpctensor.fitting.placement import WEIGHTS_PREFIX, for_each_mode
from hpctensor.fitting.resources import discard_checkpoint
from hpctensor.fitting.supervision import StopRequests
from hpctensor.ktensor import Ktensors, LocalRows
from hpctensor.parallel.communicator import Communicator
from hpctensor.streaming.basis import Basis, Member, Outline, slice_modes
from hpctensor.streaming.slices import Slice
from hpctensor.tensor import Dataset, Entries, SparseTensor


def warmup_config(config: Config) -> Config:
    """A long warm-up has a checkpoint of its own, beside the stream's."""
    if not (config.checkpoint and (path := config.checkpoint_path)):
        return config
    own = CheckpointConfig(path=path.with_name(f"{path.name}.warmup")).model_copy(
        update={"every": config.checkpoint.every}
    )
    return config.model_copy(update={"checkpoint": own})


def fit_slices(
    config: Config,
    streamed: str,
    slices: Sequence[Slice],
    outlines: Mapping[str, Outline],
    labels: Mapping[str, np.ndarray],
    backend: Backend,
    stops: StopRequests,
    comm: Communicator,
    observer: Observer,
) -> Ktensors:
    """Collective."""
    labels = {mode: labels[mode][:rows] for mode, rows in slices[-1].lengths.items()}
    labels[streamed], tensors = np.array([piece.label for piece in slices], _label_type(slices)), []
    for name, outline in outlines.items():
        present, at = [n for n, piece in enumerate(slices) if name in piece.entries], outline.modes.index(streamed)
        if not present:
            raise InputError(f"Tensor {name} has no slice to warm up on. Check its input.")
        chunks = [_with_time(slices[n].entries[name], at, n) for n in present if len(slices[n].entries[name])]
        spans = [range(len(labels[mode])) for mode in outline.modes]
        spans[at] = range(present[0], present[-1] + 1)
        tensors.append(SparseTensor(name, outline.modes, chunks, outline.absent, tuple(spans)))
    config = warmup_config(config)
    model = fit_dataset(config, Dataset(tensors, labels), backend, open_checkpoint(config, comm), stops, comm, observer)
    discard_checkpoint(config, comm)
    return replace(model, factors={mode: LocalRows(factor.whole()) for mode, factor in model.factors.items()})


def check_saved(path: Path, model: Ktensors, outlines: Mapping[str, Outline]) -> None:
    for name, outline in outlines.items():
        if set(model.modes.get(name, ())) != set(outline.modes):
            has = "; ".join(f"{tensor} ({', '.join(modes)})" for tensor, modes in model.modes.items())
            raise InputError(
                f"init: {path} has no tensor {name} with the modes {', '.join(outline.modes)}, but {has}. "
                "Start from a model of the same configuration."
            )


def unpack(
    model: Ktensors, config: Config, streamed: str, outlines: Mapping[str, Outline]
) -> tuple[dict[str, Any], np.ndarray]:
    """The model as `make_basis` takes it, and its time rows. Each component's columns get equal norms."""
    modes, rank = slice_modes(outlines, streamed), config.rank
    names = list(dict.fromkeys([streamed, *(mode for own in modes.values() for mode in own)]))
    units = [np.ones((1, rank)) if n.startswith(WEIGHTS_PREFIX) else model.factors[n].whole() for n in names]
    weights = np.array([model.weights[name] for name in outlines])
    sizes = np.maximum(abs(weights), 1e-12 * abs(weights).max(axis=1, keepdims=True) + 1e-300)
    incidence = np.array([[name == streamed or name in own for name in names] for own in modes.values()], float)
    scales = np.exp(np.linalg.pinv(incidence) @ np.log(sizes))
    factors = {name: unit * scale for name, unit, scale in zip(names, units, scales, strict=True)}
    members = {}
    for (name, outline), own, size in zip(outlines.items(), weights, sizes, strict=True):
        facts, given = model.summary["tensors"][name], config.tensors[name]
        cells, columns = math.prod(facts["shape"]), [abs(model.factors[mode].whole()) for mode in outline.modes]
        mass = size @ np.prod([column.sum(axis=0) for column in columns], axis=0)
        members[name] = {
            "weight": facts.get("weight", 1.0) if given.weight == "auto" else given.weight,
            "signs": np.where((own < 0) & (not given.loss.nonnegative), -1.0, 1.0),
            "typical": float(mass / math.prod(effective_length(column @ size) for column in columns)),
            "observed": (cells - facts.get("missing", 0)) / cells,
        }
    for mode in _nonnegative_modes(config, streamed, outlines):
        factors[mode] = abs(factors[mode])
    time_rows = factors.pop(streamed)
    return {"members": members, "factors": factors}, time_rows


def make_basis(
    unpacked: dict[str, Any],
    config: Config,
    streamed: str,
    outlines: Mapping[str, Outline],
    backend: Backend,
    comm: Communicator,
) -> Basis:
    members = {}
    for name, modes in slice_modes(outlines, streamed).items():
        facts = unpacked["members"][name]
        loss = config.tensors[name].loss.for_models_of_size(facts["typical"])
        members[name] = Member(name, modes, outlines[name].absent, loss, **facts)
    factors = {mode: backend.xp.asarray(rows.astype(backend.dtype)) for mode, rows in unpacked["factors"].items()}
    assert isinstance(config.ridge, float) and isinstance(config.l1, float)
    nonnegative = _nonnegative_modes(config, streamed, outlines)
    return Basis(members, factors, nonnegative, config.ridge, config.l1, backend, comm)


def _nonnegative_modes(config: Config, streamed: str, outlines: Mapping[str, Outline]) -> set[str]:
    named = list(dict.fromkeys(mode for outline in outlines.values() for mode in outline.modes))
    found = {mode for mode, is_so in for_each_mode("nonnegative", config.nonnegative, named).items() if is_so}
    for name, modes in slice_modes(outlines, streamed).items():
        if config.tensors[name].loss.nonnegative or found >= set(outlines[name].modes):
            found |= {streamed, *modes}
    return found


def _label_type(slices: Sequence[Slice]) -> type | None:
    return object if isinstance(slices[0].label, str) else None


def _with_time(entries: Entries, at: int, row: int) -> Entries:
    coords = list(entries.coords)
    coords.insert(at, np.full(len(entries), row, np.uint32))
    return Entries(tuple(coords), entries.values)
