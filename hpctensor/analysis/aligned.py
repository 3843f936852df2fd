"""Reads data, and numbers their rows as a model does."""

import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, replace

import numpy as np

from hpctensor.analysis.recorded import recorded_sources, recorded_standardization
from hpctensor.config.sources import Source
from hpctensor.cp.ktensor import Ktensors
from hpctensor.errors import InputError
from hpctensor.io.dataset import read_dataset
from hpctensor.io.labels import WHOLE_WITH_ZEROS, are_indices, as_text, find_rows, kind_of_labels, match_rows
from hpctensor.io.tables.spelling import ColumnSpelling, Spelling
from hpctensor.parallel.communicator import Communicator, threads_per_process
from hpctensor.tensor import Dataset, Entries, SparseTensor, mode_of


@dataclass(frozen=True)
class Aligned:
    dataset: Dataset
    """With the model's labels, in all modes but the free one. A tensor covers the rows that it did in the fit."""
    covered: dict[str, list[np.ndarray]]
    """For each tensor and mode, the rows that the data themselves have labels for."""


def read_aligned(
    model: Ktensors, sources: Mapping[str, Source], free: str | None, comm: Communicator, is_lenient: bool = False
) -> Aligned:
    """Collective. A label that the model lacks is refused, except in a table with a free mode.

    There its cells say nothing of the new rows, so they are left out and counted, as anywhere if it `is_lenient`.
    """
    recorded, threads = recorded_sources(model, {}, comm), threads_per_process(comm)
    # An array is taken as it stands.
    tables = {name: source for name, source in sources.items() if source.table_modes}
    standardizations = {
        name: found for name in tables if (found := recorded_standardization(name, recorded[name], model, comm))
    }
    dataset = read_dataset(
        {name: source.unstandardized() for name, source in sources.items()},
        comm,
        threads,
        spelling=spelling_of(model, tables),
        standardizations=standardizations,
        named_as=recorded,
    )
    tensors, covered = [], {}
    moves_of: dict[str, np.ndarray] = {}
    for tensor in dataset.tensors:
        name, source = tensor.name, sources[tensor.name]
        if tensor.modes != model.modes[name]:
            raise InputError(
                f"Tensor {name} has the modes {', '.join(tensor.modes)}, but the model's has "
                f"{', '.join(model.modes[name])}. Make them agree."
            )
        moves = [
            np.arange(len(dataset.labels[mode]))
            if mode == free
            else model_rows(dataset.labels[mode], model, mode, source, recorded[name])
            for mode in tensor.modes
        ]
        moves_of |= zip(tensor.modes, moves, strict=True)
        rows = [move[span.start : span.stop] for move, span in zip(moves, tensor.spans, strict=True)]
        covered[name] = [own[own >= 0] for own in rows]
        may_lose = bool(free and source.table_modes) or any(keys.of for keys in source.mode_keys.values())
        moved = _moved(tensor, moves, dataset.labels, may_lose or is_lenient, comm)
        tensors.append(replace(moved, spans=_spans(model, tensor, covered[name], free)))
    joined = {mode: own if mode == free else model.labels[mode] for mode, own in dataset.labels.items()}
    groups = {}
    finer = {mode_of(axis): keys.of for own in sources.values() for axis, keys in own.mode_keys.items() if keys.of}
    for mode, group in dataset.groups.items():
        fine, coarse = moves_of[finer[mode]], moves_of[mode]
        groups[mode] = np.full(len(joined[finer[mode]]), -1)
        groups[mode][fine[fine >= 0]] = np.where(group < 0, -1, coarse[group])[fine >= 0]
    return Aligned(Dataset(tensors, joined, groups=groups), covered)


def spelling_of(model: Ktensors, tables: Mapping[str, Source]) -> Spelling:
    """Where the model has a code such as 250.0, new data that hold only such codes are no numbers either."""
    codes = {
        mode
        for mode, labels in model.labels.items()
        if labels.dtype == object and any(re.match(WHOLE_WITH_ZEROS, label) for label in labels)
    }
    return Spelling(
        tensors={
            name: {
                mode.column: ColumnSpelling(labels="text")
                for key, mode in source.table_modes.items()
                if key in codes and mode.column
            }
            for name, source in tables.items()
        }
    )


def rows_of_labels(labels: np.ndarray, model: Ktensors, mode: str, fitted: Source, are_written: bool) -> np.ndarray:
    """The model's row for each label, or -1. `are_written` says that they come from text, and so have a spelling."""
    known, use = model.labels[mode], fitted.table_modes.get(mode)
    if len(labels) and kind_of_labels(labels) == kind_of_labels(known) == "times":
        # A day is its own midnight.
        with suppress(ValueError):
            if ((rows := find_rows(labels, known)) < 0).any():
                rows = np.where(rows < 0, find_rows(labels.astype("M8[us]"), known.astype("M8[us]")), rows)
            return rows
    if are_written and known.dtype == object:
        labels = as_text(labels)
    if not (are_written and model.labels_as_written and fitted.path and use and not use.is_binned):
        return match_rows(labels, known)
    # Both sides were read as they were written, so 3.10 is not 3.1, and beside 250, 250.0 is another label.
    rows, exact = match_rows(labels, known, by_value=False), find_rows(labels, known)
    return np.where((exact < 0) & np.isin(rows, exact), -1, rows)


def model_rows(labels: np.ndarray, model: Ktensors, mode: str, source: Source, recorded: Source) -> np.ndarray:
    """Rows go by position where one side merely counts them: an array from 0, and most files from 1."""
    known = model.labels[mode]
    if not source.table_modes and mode not in source.labelled_modes and are_indices(labels):
        was_an_array = not recorded.path and not recorded.table_modes
        # A .tns file cannot show that its last rows are empty.
        if len(labels) == len(known) or (source.path and was_an_array and len(labels) < len(known)):
            return np.arange(len(labels))
        if not source.path or was_an_array:
            raise InputError(f"The data have {len(labels):,} rows of {mode}, but the model has {len(known):,}.")
    rows = rows_of_labels(labels, model, mode, recorded, bool(source.table_modes and source.path))
    shared = np.flatnonzero(np.bincount(rows[rows >= 0]) > 1)
    if len(shared) and source.statistic[0] not in ("count", "sum"):
        first, second, *_ = labels[rows == shared[0]]
        raise InputError(f'The model has one row of {mode} for "{first}" and "{second}". Write them in one way.')
    return rows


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
    fitted = model.fitted_to(tensor.name).spans
    spans = []
    for mode, own, span, rows in zip(tensor.modes, tensor.spans, fitted, covered, strict=True):
        spans.append(
            own if mode == free else range(min(span.start, int(rows.min())), max(span.stop, int(rows.max()) + 1))
        )
    return tuple(spans)
