"""Reads data, and numbers their rows as a model does."""

import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace

import numpy as np

from hpctensor.config.sources import Source
from hpctensor.errors import InputError
from hpctensor.io.dataset import read_dataset
from hpctensor.io.diagonal import leave_out_diagonal
from hpctensor.io.models.fitted import FittedModel
from hpctensor.io.tables.spelling import ColumnSpelling, Spelling
from hpctensor.labels import WHOLE_WITH_ZEROS, Labels, as_text
from hpctensor.parallel.communicator import Communicator, threads_per_process
from hpctensor.tensor import Dataset, SparseTensor, Standardization, index_type, mode_of


class LabelMismatch(InputError):
    """A tensor's data have rows that the model lacks, or other modes. Every process raises it."""

    def __init__(self, tensor: str, message: str) -> None:
        super().__init__(message)
        self.tensor = tensor


@dataclass(frozen=True)
class Aligned:
    dataset: Dataset
    """It has the model's labels, except in the free mode. A tensor spans at least the rows that it did in the fit."""
    labelled: dict[str, list[np.ndarray]]
    """For each tensor and axis, the model's rows that the data themselves have labels for."""
    own: Collection[str]
    """The tensors whose data are those that were fitted."""


def read_aligned(
    model: FittedModel,
    sources: Mapping[str, Source],
    comm: Communicator,
    free: str | None = None,
    own: Collection[str] = (),
    is_lenient: bool = False,
) -> Aligned:
    """Reads the sources, and moves each index to the model's row of the same label. Collective.

    `free` is a mode in which the data keep their own rows. A label that the model lacks is refused. But its cells are
    left out and counted if the reading `is_lenient`, and in a table with a free mode, where they say nothing of the
    new rows. `own` are the tensors whose sources are the fit's.
    """
    fitted = model.settings.tensors
    tables = {name: source for name, source in sources.items() if source.table_modes}
    # An array is taken as it stands.
    standardizations = {name: found for name in tables if (found := standardization_of(model, name, comm))}
    dataset = read_dataset(
        # The diagonal is left out last, since it has to cover the rows that the data do not name.
        {name: source.unstandardized().model_copy(update={"diagonal": None}) for name, source in sources.items()},
        comm,
        threads_per_process(comm),
        spelling=spelling_of(model, tables),
        standardizations=standardizations,
        named_as=fitted,
    )
    tensors, labelled = [], {}
    moves_of: dict[str, np.ndarray] = {}
    for tensor in dataset.tensors:
        name = tensor.name
        source = sources[name]
        if tensor.modes != model.modes[name]:
            theirs, ours = ", ".join(tensor.modes), ", ".join(model.modes[name])
            raise LabelMismatch(
                name, f"Tensor {name} has the modes {theirs}, but the model's has {ours}. Make them agree."
            )
        moves = [
            np.arange(len(dataset.labels[mode]))
            if mode == free
            else model_rows(dataset.labels[mode], model, name, mode, source)
            for mode in tensor.modes
        ]
        is_streamed = name in own and bool(model.stream)
        if is_streamed:
            # The stream did not take the stray times in its files, nor what has been added to them since.
            for mode, move, span in zip(tensor.modes, moves, model.fitted_to(name).spans, strict=True):
                move[(mode != free) & ((move < span.start) | (move >= span.stop))] = -1
        moves_of |= zip(tensor.modes, moves, strict=True)
        rows = [move[span.start : span.stop] for move, span in zip(moves, tensor.spans, strict=True)]
        labelled[name] = [each[each >= 0] for each in rows]
        may_lose = bool(free and source.table_modes) or any(keys.of for keys in source.mode_keys.values())
        moved = _moved(tensor, moves, dataset.labels, may_lose or is_lenient or is_streamed, comm)
        moved.spans = _spans(model, tensor, labelled[name], free)
        if source.diagonal == "missing":
            leave_out_diagonal(moved, comm)
        tensors.append(moved)
    labels = {mode: each if mode == free else model.labels[mode] for mode, each in dataset.labels.items()}
    groups = {}
    finer = {mode_of(axis): keys.of for each in sources.values() for axis, keys in each.mode_keys.items() if keys.of}
    for mode, group in dataset.groups.items():
        fine, coarse = moves_of[finer[mode]], moves_of[mode]
        groups[mode] = np.full(len(labels[finer[mode]]), -1)
        groups[mode][fine[fine >= 0]] = np.where(group < 0, -1, coarse[group])[fine >= 0]
    return Aligned(Dataset(tensors, labels, groups=groups), labelled, own)


def standardization_of(model: FittedModel, tensor: str, comm: Communicator) -> Standardization | None:
    """Returns how the tensor was standardized in the fit, if it was. Collective."""
    source = model.settings.tensors[tensor]
    if stored := model.fitted_to(tensor).standardization:
        return stored
    if not (source.wide_mode and source.table_modes[source.wide_mode].standardize):
        return None
    # A file from before the means were stored has only its table to tell them.
    cause = f"Tensor {tensor} was standardized and its means were not stored, so the fitted table is needed as it was"
    try:
        dataset = read_dataset({tensor: source}, comm)
    except InputError as error:
        raise InputError(f"{cause}. {error}") from None
    if comm.sum([sum(map(len, dataset.tensors[0].chunks))])[0] != model.fitted_to(tensor).nonzeros:
        raise InputError(f"{cause}, but it has changed. Restore it, or fit again.")
    return dataset.standardizations[tensor]


def spelling_of(model: FittedModel, tables: Mapping[str, Source]) -> Spelling:
    """Returns the spelling that reads a column as text where the model has a code such as 250.0 among its labels.

    New data that hold only such codes would otherwise be read as numbers.
    """
    is_code = re.compile(WHOLE_WITH_ZEROS).match
    used = {key for source in tables.values() for key in source.table_modes} & model.labels.keys()
    codes = {
        mode for mode in used if model.labels[mode].dtype == object and any(map(is_code, model.labels[mode].gather()))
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


def rows_of_labels(labels: np.ndarray, model: FittedModel, mode: str, fitted: Source, are_written: bool) -> np.ndarray:
    """Returns the model's row for each label, or -1. Labels that `are_written` come from text, and have a spelling."""
    known, use = model.labels[mode], fitted.table_modes.get(mode)
    if are_written and known.dtype == object:
        labels = as_text(labels)
    if not (are_written and model.labels_as_written and fitted.path and use and not use.is_binned):
        return known.find(labels)
    # Both sides were read as they were written, so 3.10 is not 3.1, and beside 250, 250.0 is another label.
    exact = known.find(labels, by="text")
    if (exact >= 0).all():
        return exact
    rows = known.find(labels, by="spelling")
    return np.where((exact < 0) & np.isin(rows, exact), -1, rows)


def model_rows(labels: Labels, model: FittedModel, tensor: str, mode: str, source: Source) -> np.ndarray:
    """Returns the model's row for each of the `labels` that a source gave a mode, or -1.

    Rows go by position where the source merely counts them: an array from 0, and most files from 1. They are then
    all the model's rows, or those that the tensor spanned in the fit.
    """
    fitted, length = model.settings.tensors[tensor], len(model.labels[mode])
    if not source.table_modes and mode not in source.labelled_modes and labels.are_indices():
        was_an_array = not fitted.path and not fitted.table_modes
        span = model.fitted_to(tensor).spans[model.modes[tensor].index(mode)]
        if len(labels) == length:
            return np.arange(length)
        if not source.path and len(labels) == len(span):
            return np.arange(span.start, span.stop)
        # A .tns file cannot show that its last rows are empty.
        if source.path and was_an_array and len(labels) < length:
            return np.arange(len(labels))
        if not source.path or was_an_array:
            raise LabelMismatch(tensor, f"The data have {len(labels):,} rows of {mode}, but the model has {length:,}.")
    rows = rows_of_labels(labels.gather(), model, mode, fitted, bool(source.table_modes and source.path))
    shared = np.flatnonzero(np.bincount(rows[rows >= 0]) > 1)
    if len(shared) and source.statistic[0] not in ("count", "sum"):
        first, second, *_ = labels.gather()[rows == shared[0]]
        raise LabelMismatch(
            tensor, f'The model has one row of {mode} for "{first}" and "{second}". Write them in one way.'
        )
    return rows


def _moved(
    tensor: SparseTensor, moves: list[np.ndarray], labels: dict[str, Labels], may_lose: bool, comm: Communicator
) -> SparseTensor:
    """Returns the tensor with each index put through its axis's `moves`, in which -1 is a row that the model lacks."""
    if all(np.array_equal(move, np.arange(len(move))) for move in moves):
        return replace(tensor)
    left_out, chunks = dict(tensor.left_out), tensor.chunks
    for axis, (mode, move) in enumerate(zip(tensor.modes, moves, strict=True)):
        lost, first = 0, len(move)
        for c, chunk in enumerate(chunks if (move < 0).any() else []):
            is_known = move[chunk.coords[axis]] >= 0
            lost += int((~is_known).sum())
            first = int(chunk.coords[axis][~is_known].astype(int).min(initial=first))
            chunks[c] = chunk[is_known]
        lost, kept = comm.sum([lost, sum(map(len, chunks))]).tolist()
        if lost and not (may_lose and kept):
            cause = f'the model has no {mode} "{labels[mode].item(min(comm.allgather(first)))}"'
            raise LabelMismatch(tensor.name, f"Tensor {tensor.name}: {cause}. Check that these are its data.")
        left_out |= {f"cells of an unknown {mode}": lost} if lost else {}
    narrow = [move.astype(index_type(int(move.max()) + 1)) for move in moves]
    for c, chunk in enumerate(chunks):
        chunks[c] = chunk.with_coords(map(np.take, narrow, chunk.coords))
    return replace(tensor, chunks=[chunk for chunk in chunks if len(chunk)], left_out=left_out)


def _spans(model: FittedModel, tensor: SparseTensor, labelled: list[np.ndarray], free: str | None) -> tuple[range, ...]:
    """Returns the rows that the tensor spanned in the fit, widened to all that it has labels for now."""
    fitted = model.fitted_to(tensor.name).spans
    spans = []
    for mode, own, span, rows in zip(tensor.modes, tensor.spans, fitted, labelled, strict=True):
        spans.append(
            own if mode == free else range(min(span.start, int(rows.min())), max(span.stop, int(rows.max()) + 1))
        )
    return tuple(spans)
