"""Reads data, and numbers their rows as a model does."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np

from hpctensor.analysis.recorded import recorded_sources
from hpctensor.analysis.units import in_recorded_units, unstandardized
from hpctensor.errors import InputError
from hpctensor.io.dataset import read_dataset, shown
from hpctensor.io.numbering import are_indices, find_rows
from hpctensor.io.sources import Source
from hpctensor.ktensor import Ktensors
from hpctensor.parallel.communicator import Communicator, threads_per_process
from hpctensor.tensor import Dataset, Entries, SparseTensor


@dataclass(frozen=True)
class Aligned:
    dataset: Dataset
    """With the model's labels, in all modes but the free one. A tensor covers the rows that it did in the fit."""
    covered: dict[str, list[np.ndarray]]
    """For each tensor and mode, the rows that the data themselves have labels for."""


def read_aligned(model: Ktensors, sources: Mapping[str, Source], free: str | None, comm: Communicator) -> Aligned:
    """Collective. A label that the model lacks is refused, except in a table with a free mode.

    There its cells say nothing of the new rows, so they are left out and counted.
    """
    recorded, threads = recorded_sources(model, {}, comm), threads_per_process(comm)
    dataset = read_dataset({name: unstandardized(source) for name, source in sources.items()}, comm, threads)
    for mode, labels in dataset.labels.items():
        if not any(source.table_modes[mode].names for source in sources.values() if mode in source.table_modes):
            is_raw = any(mode in source.table_modes for source in sources.values())
            dataset.labels[mode] = shown(mode, labels, recorded, comm) if is_raw else labels
    tensors, covered = [], {}
    for tensor in dataset.tensors:
        name, source = tensor.name, sources[tensor.name]
        if tensor.modes != model.modes[name]:
            raise InputError(
                f"Tensor {name} has the modes {', '.join(tensor.modes)}, but the model's has "
                f"{', '.join(model.modes[name])}. Make them agree."
            )
        in_recorded_units(tensor, dataset.labels, source, recorded[name], model, comm)
        moves = [
            np.arange(len(dataset.labels[mode]))
            if mode == free
            else _model_rows(dataset.labels[mode], model.labels[mode], mode, source, recorded[name])
            for mode in tensor.modes
        ]
        rows = [move[span.start : span.stop] for move, span in zip(moves, tensor.spans, strict=True)]
        covered[name] = [own[own >= 0] for own in rows]
        moved = _moved(tensor, moves, dataset.labels, bool(free and source.table_modes), comm)
        tensors.append(replace(moved, spans=_spans(model, tensor, covered[name], free)))
    joined = {mode: own if mode == free else model.labels[mode] for mode, own in dataset.labels.items()}
    return Aligned(Dataset(tensors, joined), covered)


def _model_rows(labels: np.ndarray, known: np.ndarray, mode: str, source: Source, recorded: Source) -> np.ndarray:
    """Rows go by position where one side merely counts them: an array from 0, and most files from 1."""
    if not source.table_modes and are_indices(labels):
        was_an_array = not recorded.path and not recorded.table_modes
        # A .tns file cannot show that its last rows are empty.
        if len(labels) == len(known) or (source.path and was_an_array and len(labels) < len(known)):
            return np.arange(len(labels))
        if not source.path or was_an_array:
            raise InputError(f"The data have {len(labels):,} rows of {mode}, but the model has {len(known):,}.")
    return find_rows(labels, known)


def _moved(
    tensor: SparseTensor, moves: list[np.ndarray], labels: dict[str, np.ndarray], may_lose: bool, comm: Communicator
) -> SparseTensor:
    left_out, chunks = dict(tensor.left_out), tensor.chunks
    for n, (mode, move) in enumerate(zip(tensor.modes, moves, strict=True)):
        lost, first = 0, len(move)
        for c, chunk in enumerate(chunks if (move < 0).any() else []):
            is_known = move[chunk.coords[n]] >= 0
            lost, first = lost + int((~is_known).sum()), int(chunk.coords[n][~is_known].astype(int).min(initial=first))
            chunks[c] = chunk[is_known]
        lost, kept = comm.sum([lost, sum(map(len, chunks))]).tolist()
        if lost and not (may_lose and kept):
            label = labels[mode][min(comm.allgather(first))]
            raise InputError(f'Tensor {tensor.name}: the model has no {mode} "{label}". Check that these are its data.')
        left_out |= {f"cells of an unknown {mode}": lost} if lost else {}
    for c, chunk in enumerate(chunks):
        chunks[c] = Entries(tuple(map(np.take, moves, chunk.coords)), chunk.values).narrowed()
    return replace(tensor, chunks=[chunk for chunk in chunks if len(chunk)], left_out=left_out)


def _spans(model: Ktensors, tensor: SparseTensor, covered: list[np.ndarray], free: str | None) -> tuple[range, ...]:
    everything = [(0, len(model.labels[mode])) for mode in tensor.modes]
    fitted = model.summary.get("tensors", {}).get(tensor.name, {}).get("spans", everything)
    spans = []
    for mode, own, (start, stop), rows in zip(tensor.modes, tensor.spans, fitted, covered, strict=True):
        spans.append(own if mode == free else range(min(start, int(rows.min())), max(stop, int(rows.max()) + 1)))
    return tuple(spans)
