"""Turns the data that a question was given into sources, which read them as the model's own were read."""

import os
from collections.abc import Collection, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, Literal

import polars as pl

from hpctensor.analysis.arguments import one_tensor
from hpctensor.config import Config, TensorConfig
from hpctensor.config.given_data import is_dataset, is_series
from hpctensor.config.given_labels import column_names
from hpctensor.config.request import is_configuration, load_config
from hpctensor.config.sources import FILE_KEYS, Source
from hpctensor.errors import InputError
from hpctensor.io.files import TABLE_FORMATS, format_of
from hpctensor.io.models.fitted import FittedModel
from hpctensor.io.models.settings import UnsavedConstraint, UnsavedLoss, plain_keys
from hpctensor.objective.losses import Loss
from hpctensor.parallel.communicator import Communicator

_Kind = Literal["own", "configuration", "table file", "tensor file", "frame", "array"]


def data_by_tensor(
    model: FittedModel, data: Any, among: Collection[str], comm: Communicator, default: str | None = None
) -> dict[str, Any]:
    """Returns process 0's `data` for each tensor `among` those wanted that they are for. Collective.

    They are a file, an array or a table, which is for the `default` tensor or else the only one; a mapping of those by
    tensor; a configuration, which is for the tensors that it names; or None, which is for none.
    """
    kind = comm.broadcast(_kind_of(model, data))
    if kind == "own":
        return {}
    if kind == "configuration":
        given = dict.fromkeys(load_config(data, {"rank": 1}, comm).tensors, data)
    elif (names := comm.broadcast(list(data) if _is_by_tensor(model, data) else None)) is not None:
        given = {one_tensor(model, name): (data or {}).get(name) for name in names}
    else:
        return {one_tensor(model, default, among): data}
    wanted = {name: given[name] for name in among if name in given}
    if given and not wanted:
        subject = data if isinstance(data, str | os.PathLike) else "data"
        raise InputError(f"{subject} has none of the tensors {', '.join(among)}. Rename one.")
    return wanted


def tensor_and_data(model: FittedModel, data: Any, tensor: str | None, comm: Communicator) -> tuple[str, Any]:
    """Returns the one tensor that a question is about, and its data: None for those that were fitted. Collective."""
    among = list(model.modes) if tensor is None else [one_tensor(model, tensor)]
    given = data_by_tensor(model, data, among, comm)
    name = one_tensor(model, tensor, given or among)
    return name, given.get(name)


def has_own_data(model: FittedModel, tensor: str) -> bool:
    """Returns whether the model holds the data that the tensor was fitted to, or names their files."""
    return tensor in model.data or bool(model.settings.tensors[tensor].path)


def settings_for(
    model: FittedModel, data: Mapping[str, Any], changes: Mapping[str, Any], comm: Communicator, free: str | None = None
) -> Config:
    """Returns the model's settings with the caller's `changes`, for the tensors in `data` alone. Collective.

    Each tensor's source reads its data, or for None those that were fitted. `free` is a mode that may have new rows.
    """
    # Under MPI only process 0 need have an array or a table.
    are_own = comm.broadcast({name: given is None for name, given in data.items()})
    for name in (name for name in data if are_own[name] and not has_own_data(model, name)):
        if not {"path", f"tensors.{name}.path"} & changes.keys():
            raise InputError(f"The model does not record a file for tensor {name}. Give its data.")
    data = {name: model.data.get(name) if are_own[name] else given for name, given in data.items()}
    kinds = comm.broadcast({name: _kind_of(model, given) for name, given in data.items()})
    keys = plain_keys(model.settings)
    with comm.agreement():
        tensors = {name: _keys_for(keys["tensors"][name], data[name], kinds[name], free) for name in data}
    for name in (name for name in data if kinds[name] == "frame" and not model.settings.tensors[name].table_modes):
        if not {"value", f"tensors.{name}.value"} & changes.keys():
            raise InputError(
                f'Tensor {name} was not fitted to a table. Say what its cells hold, with value="count" or '
                'value={"sum": column}, or give an array.'
            )
    configured = [name for name in data if kinds[name] == "configuration"]
    # Keys that say how to read are then those of the configuration's tensors.
    own_changes = {key: value for key, value in changes.items() if not (configured and is_about_reading(key))}
    config = _changed(model, keys | {"tensors": tensors}, own_changes, comm)
    for name in configured:
        theirs = load_config(data[name], {"rank": 1, **changes}, comm).tensors[name]
        own = config.tensors[name]
        config.tensors[name] = theirs.model_copy(
            update={"loss": own.loss, "weight": own.weight, "offsets": own.offsets}
        )
    for name, source in config.tensors.items():
        _check_saved(name, source.loss)
        if source.given_offsets.keys() != model.settings.tensors[name].given_offsets.keys():
            raise InputError(f"The offsets of tensor {name} are a part of the model. To change them, fit again.")
    return config


def sources_with(model: FittedModel, changes: Mapping[str, Any], comm: Communicator) -> dict[str, TensorConfig]:
    """Returns the sources of the fit with the caller's `changes`, whether or not they name any data. Collective."""
    return (_changed(model, plain_keys(model.settings), changes, comm) if changes else model.settings).tensors


def loss_of(model: FittedModel, tensor: str, changes: Mapping[str, Any], comm: Communicator) -> Loss:
    """Returns the tensor's loss: the one among `changes`, or else the one that was fitted. Collective."""
    given = {key: value for key, value in changes.items() if "loss" in key.split(".")[:3:2]}
    loss = sources_with(model, given, comm)[tensor].loss
    _check_saved(tensor, loss)
    return loss


def with_fitted_sources(model: FittedModel, config: Config) -> Config:
    """Returns the settings for all the model's tensors, with the fit's sources and any loss and weight of `config`.

    Those sources say which modes are sums of finer ones, which a source for an array that is given later does not.
    """
    tensors = dict(model.settings.tensors)
    for name, keys in config.tensors.items():
        tensors[name] = tensors[name].model_copy(update={"loss": keys.loss, "weight": keys.weight})
    return config.model_copy(update={"tensors": tensors})


def check_constraints_saved(config: Config) -> None:
    """Refuses to fit under a constraint of which the model has only the name."""
    for constraint in (each for own in config.constraints.values() for each in own):
        if isinstance(constraint, UnsavedConstraint):
            name = type(constraint).__name__
            raise InputError(f"The model has a constraint from Python, {name}. Pass it again as constraints=.")


def is_about_reading(key: str) -> bool:
    """Returns whether a key such as `where` or `tensors.trips.where` changes what is read."""
    first, *rest = key.split(".")
    return (len(rest) < 2 or rest[1] in Source.model_fields) if first == "tensors" else first in Source.model_fields


def open_ended(modes: dict[str, Any], free: str | None) -> dict[str, Any]:
    """Returns a table's `modes` with no `until` on the free mode's column: new days, and their hours, come later."""
    uses = [name for name, mode in modes.items() if mode.get("factor", name) == free]
    columns = {modes[name].get("column") for name in uses} - {None}
    return {
        name: without(mode, "until") if name in uses or mode.get("column") in columns else mode
        for name, mode in modes.items()
    }


def without(keys: dict[str, Any], *dropped: str) -> dict[str, Any]:
    return {key: value for key, value in keys.items() if key not in dropped}


def as_frame(cells: Any, subject: str) -> Any:
    """Returns a data frame of a frame, a pandas index or Series, or a dict of columns. Messages call it `subject`."""
    cells = cells.index if is_series(cells) else cells
    if hasattr(cells, "get_level_values"):  # an index of pandas
        return cells.to_frame(index=False)
    if _is_frame(cells):
        return cells
    with suppress(pl.exceptions.PolarsError, TypeError, ValueError):
        if isinstance(cells, Mapping):
            # An array of objects, such as a model's own labels, would become a column of no known type.
            lists = {name: list(own) if getattr(own, "dtype", 0) == "O" else own for name, own in cells.items()}
            return pl.DataFrame(lists, strict=False)
    raise InputError(f"{subject}: give a table, or a dict with a list of labels for each mode, all of one length.")


def _changed(model: FittedModel, keys: dict[str, Any], changes: Mapping[str, Any], comm: Communicator) -> Config:
    """Returns the settings that `keys` give once `changes` are made. A loss that a file lacks is left as it is."""
    unsaved = {name: own["loss"] for name, own in keys["tensors"].items() if isinstance(own["loss"], UnsavedLoss)}
    tensors = {name: without(own, "loss") if name in unsaved else own for name, own in keys["tensors"].items()}
    config = load_config(keys | {"tensors": tensors}, changes, comm)
    for name in config.tensors:
        one_tensor(model, name)
    kept = {name: config.tensors[name] for name in tensors}
    for name in (name for name in unsaved if "loss" not in kept[name].model_fields_set):
        kept[name].loss = unsaved[name]
    return config.model_copy(update={"tensors": kept}).plain()


def _check_saved(tensor: str, loss: Loss) -> None:
    if isinstance(loss, UnsavedLoss):
        raise InputError(f"Tensor {tensor} has a loss from Python, {loss.name}. Pass it again as loss=.")


def _is_frame(data: Any) -> bool:
    return bool(column_names(data)) or hasattr(data, "columns")


def _is_by_tensor(model: FittedModel, data: Any) -> bool:
    """Returns whether `data` maps tensors to their data, where another mapping is a table of columns."""
    if not isinstance(data, Mapping):
        return False
    if is_dataset(data) or data.keys() <= model.modes.keys():
        return True
    return not any(
        isinstance(own, list | tuple | range) or len(getattr(own, "shape", ())) == 1 for own in data.values()
    )


def _kind_of(model: FittedModel, data: Any) -> _Kind:
    if data is None:
        return "own"
    if isinstance(data, str | os.PathLike):
        if is_configuration(data):
            return "configuration"
        return "table file" if format_of(Path(data)) in (None, *TABLE_FORMATS) else "tensor file"
    if isinstance(data, Mapping):
        is_configured = isinstance(data.get("tensors"), Mapping) and "tensors" not in model.modes
        return "configuration" if is_configured else "frame"
    return "frame" if _is_frame(data) else "array"


def _keys_for(keys: dict[str, Any], data: Any, kind: _Kind, free: str | None) -> dict[str, Any]:
    """Returns those of a fitted tensor's keys that apply to data of this kind, with their `path` or `data`."""
    if kind in ("own", "configuration"):
        return keys
    data = as_frame(data, "data") if isinstance(data, Mapping) else data
    origin = {"path" if kind.endswith("file") else "data": data}
    modes = keys["modes"]
    was_a_table = isinstance(modes, dict)
    if was_a_table and kind in ("table file", "frame"):
        return without(keys, "path", *FILE_KEYS * (kind == "frame")) | origin | {"modes": open_ended(modes, free)}
    if was_a_table:
        names = [mode.get("factor", name) for name, mode in modes.items()]
    else:
        names = [mode["name"] if isinstance(mode, dict) else mode for mode in modes]
    if was_a_table or kind in ("array", "frame"):
        kept = {key: keys[key] for key in ("loss", "weight", "offsets", "absent", "diagonal") if key in keys}
        return kept | origin | {"modes": names}
    listed = [name if name == free else mode for name, mode in zip(names, modes, strict=True)]
    return without(keys, "shape") | origin | {"modes": listed}
