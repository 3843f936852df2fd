"""The one way from a model to its data, or to other data like them."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from hpctensor.analysis.aligned import Aligned, LabelMismatch, read_aligned
from hpctensor.analysis.sources import data_by_tensor, has_own_data, is_about_reading, settings_for
from hpctensor.config import Config, TensorConfig
from hpctensor.errors import InputError, by_front_end
from hpctensor.io.fingerprint import fingerprint_of
from hpctensor.io.models.fitted import FittedModel
from hpctensor.objective.losses import Loss
from hpctensor.observations import Observations
from hpctensor.parallel.communicator import Communicator
from hpctensor.tensor import SparseTensor


def read_data(
    model: FittedModel,
    data: Mapping[str, Any],
    changes: Mapping[str, Any],
    comm: Communicator,
    free: str | None = None,
    is_lenient: bool = False,
) -> tuple[Config, Aligned]:
    """Reads each tensor in `data` by the model's rows, and returns the settings that did so and the data. Collective.

    None stands for the data that were fitted. Those are refused if they no longer have the fit's fingerprint, unless
    `changes` ask to read them in another way. `free` and `is_lenient` are as for `read_aligned`.
    """
    own = comm.broadcast([name for name, given in data.items() if given is None])
    checked = [] if any(map(is_about_reading, changes)) else [name for name in own if name in model.fingerprints]
    if len(checked) == len(data):
        # The data that were fitted have no new rows.
        free = None
    elif free and checked:
        # Beside new data their rows get other numbers, so they are checked in a reading of their own.
        read_data(model, dict.fromkeys(checked), changes, comm)
        checked = []
    config = settings_for(model, data, changes, comm, free)
    try:
        aligned = read_aligned(model, config.tensors, comm, free, own, is_lenient and not checked)
    except LabelMismatch as mismatch:
        if mismatch.tensor not in checked:
            raise
        raise _changed_since(model, mismatch.tensor) from None
    for tensor in aligned.dataset.tensors:
        if tensor.name in checked and not _is_fitted(model, tensor, comm):
            raise _changed_since(model, tensor.name)
    for name, source in config.tensors.items():
        _check_signs(model, name, source.loss)
    return config, aligned


def observe(
    model: FittedModel, tensor: str, data: Any, changes: Mapping[str, Any], comm: Communicator, is_lenient: bool = False
) -> Observations:
    """Returns one tensor's data beside a gathered model. None stands for the data that were fitted. Collective."""
    config, aligned = read_data(model, {tensor: data}, changes, comm, is_lenient=is_lenient)
    return observations_of(model, config, aligned, comm)[tensor]


def observe_all(
    model: FittedModel, tensors: Sequence[str], data: Any, changes: Mapping[str, Any], comm: Communicator
) -> dict[str, Observations]:
    """Returns the same for each of the tensors that has data: in `data`, or else those that were fitted. Collective."""
    given = data_by_tensor(model, data, tensors, comm)
    wanted = {name: given.get(name) for name in tensors if name in given or has_own_data(model, name)}
    return observations_of(model, *read_data(model, wanted, changes, comm), comm) if wanted else {}


def observations_of(
    model: FittedModel, config: Config, aligned: Aligned, comm: Communicator
) -> dict[str, Observations]:
    """Returns what `read_data` has read beside a gathered model, by tensor. Collective."""
    model = model.expanded()
    found = {}
    for tensor in aligned.dataset.tensors:
        name = tensor.name
        source = config.tensors[name]
        rows = _rows_covered(model, tensor, source, aligned, comm)
        factors = [model.factors[mode].whole() for mode in tensor.modes]
        found[name] = Observations(
            _within(tensor, rows),
            rows,
            factors,
            model.weights[name],
            source.loss,
            comm,
            config.solver.model_dump()["zeros"],
            config.seed,
        )
    return found


def rows_with_values(tensor: SparseTensor, axis: int, comm: Communicator) -> range:
    """Returns the range from the first row of an axis that lists a value to the last; or else its span. Collective."""
    indices = (chunk.coords[axis][~np.isnan(chunk.values)] for chunk in tensor.chunks)
    own = [int(end) for index in indices if len(index) for end in (index.min(), index.max())]
    ends = [end for each in comm.allgather(own) for end in each]
    return range(min(ends), max(ends) + 1) if ends else tensor.spans[axis]


def _rows_covered(
    model: FittedModel, tensor: SparseTensor, source: TensorConfig, aligned: Aligned, comm: Communicator
) -> list[np.ndarray]:
    """Returns, for each axis, the rows in which a cell that is not listed is a zero.

    A zone that a table never names had no trips. But other data than those fitted say nothing of other times than
    their own, nor a labelled array of other rows.
    """
    spanned = [np.arange(span.start, span.stop) for span in tensor.spans]
    if tensor.name in aligned.own:
        return spanned
    rows = list(spanned)
    for axis, mode in enumerate(tensor.modes):
        is_time = model.time is not None and model.time.mode == mode
        if is_time or (mode in source.labelled_modes and not source.path):
            rows[axis] = np.unique(aligned.labelled[tensor.name][axis])
        if is_time and source.table_modes:
            # Its bins run from the fit's `from` to its `until`, wherever these data lie.
            used = rows_with_values(tensor, axis, comm)
            rows[axis] = rows[axis][(rows[axis] >= used.start) & (rows[axis] < used.stop)]
    # The fitted data get the same answer when they are passed again, as they must be after a model is loaded.
    is_narrower = list(map(len, rows)) != list(map(len, spanned))
    return spanned if is_narrower and _is_fitted(model, tensor, comm) else rows


def _is_fitted(model: FittedModel, tensor: SparseTensor, comm: Communicator) -> bool:
    """Returns whether the tensor has the fingerprint of the data that were fitted. Collective."""
    return tensor.name in model.fingerprints and model.fingerprints[tensor.name].matches(fingerprint_of(tensor, comm))


def _within(tensor: SparseTensor, rows: Sequence[np.ndarray]) -> SparseTensor:
    """Returns the tensor without the missing cells of its diagonal that lie outside `rows`."""
    chunks = tensor.chunks
    for axis, (own, span) in enumerate(zip(rows, tensor.spans, strict=True)):
        if len(set(tensor.modes)) < len(tensor.modes) and (len(own) < len(span) or len(set(tensor.spans)) > 1):
            chunks = [kept for chunk in chunks if len(kept := chunk[np.isin(chunk.coords[axis], own)])]
    return replace(tensor, chunks=chunks)


def _check_signs(model: FittedModel, tensor: str, loss: Loss) -> None:
    """Refuses a loss that needs a nonnegative model where that is not the loss which was fitted, and made one."""
    if loss.nonnegative and not model.settings.tensors[tensor].loss.nonnegative:
        model = model.expanded()
        parts = [model.weights[tensor], *(model.factors[mode].whole() for mode in model.modes[tensor])]
        if any((part < 0).any() for part in parts):
            cause = f"The {loss.name} loss needs a nonnegative model, and {tensor}'s is not"
            raise InputError(f"{cause}. Choose another loss.")


def _changed_since(model: FittedModel, tensor: str) -> InputError:
    paths = model.settings.tensors[tensor].path
    where = f", in {paths[0]}{' and others' * (len(paths) > 1)}," if paths else ""
    how = by_front_end("name their file or configuration after the model's", "pass them as data=")
    return InputError(
        f"The data of tensor {tensor}{where} have changed since the fit. Restore them, or fit again. "
        f"To ask about them as they are now, {how}."
    )
