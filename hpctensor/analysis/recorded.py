"""What a model records of how its data were read and fitted, applied to other data."""

import os
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from hpctensor.config import Config, TensorConfig, read_yaml
from hpctensor.config.fields import number_in
from hpctensor.config.request import is_configuration, load_config
from hpctensor.config.sources import FILE_KEYS, MISSING_VALUES, Source
from hpctensor.cp.ktensor import Ktensors
from hpctensor.errors import InputError
from hpctensor.io.dataset import read_dataset
from hpctensor.io.files import TABLE_FORMATS, format_of
from hpctensor.io.labels import label_text
from hpctensor.objective.losses import LOSSES, Loss
from hpctensor.parallel.communicator import Communicator
from hpctensor.tensor import Standardization


def one_tensor(model: Ktensors, given: str | None, among: Collection[str] | None = None) -> str:
    """The tensor that was named, or the only one there is."""
    names = list(among or model.modes)
    if given is None and len(names) > 1:
        raise InputError(
            f"The model couples {', '.join(names)}. "
            f'Say which tensor is meant, as in --tensor {names[0]}, or tensor="{names[0]}" in Python.'
        )
    if given is not None and given not in names:
        raise InputError(f'There is no tensor "{given}" to use. Choose from {", ".join(names)}.')
    return given or names[0]


def check_mode(model: Ktensors, mode: str) -> None:
    if mode not in model.factors:
        raise InputError(f'The model has no mode "{mode}". Choose from {", ".join(model.factors)}.')


def by_tensor(model: Ktensors, data: Any, among: Collection[str], comm: Communicator) -> dict[str, Any]:
    """The data that process 0 was given, by tensor. A configuration has those of the tensors in it. Collective."""
    names = comm.broadcast(list(data) if isinstance(data, Mapping) else None)
    if names is not None:
        return {one_tensor(model, name): (data or {}).get(name) for name in names}
    kind = comm.broadcast(_kind_of(data))
    if kind == "configuration":
        named = load_config(data, {"rank": 1}, comm).tensors
        if not (given := {name: data for name in among if name in named}):
            raise InputError(f"{data} has none of the tensors {', '.join(among)}. Rename one.")
        return given
    return {} if kind == "own" else {one_tensor(model, None, among): data}


def recorded_keys(model: Ktensors) -> dict[str, Any]:
    """The keys of the model's configuration that still matter. `ktensor` text has none."""
    keys = read_yaml(model.config, "The model's configuration") or {}
    tensors = {
        name: {"modes": list(modes), "loss": model.losses[name], **keys.get("tensors", {}).get(name, {})}
        for name, modes in model.modes.items()
    }
    if not model.labels_as_written:
        tensors = {name: _migrated(own) if isinstance(own["modes"], dict) else own for name, own in tensors.items()}
    kept = {
        key: keys[key]
        for key in ("seed", "nonnegative", "ridge", "shrink", "prior", "l1", "constraints", "private")
        if key in keys
    }
    # The machine at hand need not have a GPU.
    backend = "numpy" if keys.get("backend") == "numpy" else "auto"
    return {"rank": model.rank, "backend": backend, "ridge": 0.0, "prior": 0.0, **kept, "tensors": tensors}


def _migrated(keys: dict[str, Any]) -> dict[str, Any]:
    """A table's keys from when NA was empty in typed columns too, and `where` recorded its numbers as text."""

    def restored(cell: str) -> str | float:
        return number if (number := number_in(cell)) is not None and label_text(number) == cell else cell

    where = {
        column: condition | {word: list(map(restored, condition[word])) for word in ("in", "not") if word in condition}
        for column, condition in keys.get("where", {}).items()
    }
    return keys | {"missing_values": ["", *MISSING_VALUES], "where": where or None}


def recorded_sources(model: Ktensors, settings: Mapping[str, Any], comm: Communicator) -> dict[str, TensorConfig]:
    """For reading only. Collective."""
    return load_config(recorded_keys(model), {**settings, "loss": "gaussian", "constraints": {}}, comm).tensors


def config_for(
    model: Ktensors, data: Mapping[str, Any], free: str | None, settings: Mapping[str, Any], comm: Communicator
) -> Config:
    """Reads each tensor in `data` as the model's own was read. `free` is the mode that may have new rows. Collective.

    A tensor's data are a file, an array, a table, a configuration, or None for what the model was fitted to.
    """
    keys = recorded_keys(model)
    for name in data:
        if model.losses[name] not in LOSSES and not {"loss", f"tensors.{name}.loss"} & settings.keys():
            raise InputError(f"Tensor {name} has a loss from Python, {model.losses[name]}. Pass it again as loss=.")
    if free is None:
        keys["constraints"] = {}
    # Under MPI only process 0 need have an array or a table.
    kinds = comm.broadcast({name: _kind_of(given) for name, given in data.items()})
    for name, kind in kinds.items():
        was_a_table, has_value = (
            isinstance(keys["tensors"][name]["modes"], dict),
            {"value", f"tensors.{name}.value"} & settings.keys(),
        )
        if kind == "frame" and not was_a_table and not has_value:
            raise InputError(
                f'Tensor {name} was not fitted to a table. Say what its cells hold, with value="count" or '
                'value={"sum": column}, or give an array.'
            )
    keys["tensors"] = {name: _keys_for(keys["tensors"][name], data[name], kinds[name], free) for name in data}
    paths = {name: data[name] for name in data if kinds[name] == "configuration"}
    config = load_config(
        keys, {k: v for k, v in settings.items() if not paths or k.rpartition(".")[2] in ("loss", "constraints")}, comm
    )
    for name, path in paths.items():
        own, theirs = config.tensors[name], load_config(path, {"rank": 1, **settings}, comm).tensors[name]
        config.tensors[name] = theirs.model_copy(update={"loss": own.loss, "weight": own.weight})
    for name, kind in kinds.items():
        if kind == "own" and not config.tensors[name].path:
            raise InputError(f"The model does not record a file for tensor {name}. Give its data.")
    return config.plain()


def check_signs(model: Ktensors, tensor: str, loss: Loss, factors: list[np.ndarray]) -> None:
    """It can fail only where the loss is not the one that was fitted."""
    if loss.nonnegative and any((part < 0).any() for part in (model.weights[tensor], *factors)):
        raise InputError(f"The {loss.name} loss needs a nonnegative model, and {tensor}'s is not. Choose another loss.")


def _kind_of(data: Any) -> str:
    if not isinstance(data, str | os.PathLike):
        return "own" if data is None else "frame" if hasattr(data, "columns") else "array"
    if is_configuration(data):
        return "configuration"
    return "file" if format_of(Path(data)) in (None, *TABLE_FORMATS) else "tensor file"


def _keys_for(keys: dict[str, Any], data: Any, kind: str, free: str | None) -> dict[str, Any]:
    if kind in ("own", "configuration"):
        return keys
    modes, origin = keys["modes"], {"path" if kind.endswith("file") else "data": data}
    if isinstance(modes, dict) and kind in ("file", "frame"):
        return _without(keys, "path", *FILE_KEYS * (kind == "frame")) | origin | {"modes": _open_ended(modes, free)}
    names = [mode["name"] if isinstance(mode, dict) else mode for mode in modes]
    names = [modes[name].get("factor", name) for name in names] if isinstance(modes, dict) else names
    kept = {key: keys[key] for key in ("loss", "weight", "absent", "diagonal") if key in keys}
    if isinstance(modes, dict) or kind in ("array", "frame"):
        return kept | origin | {"modes": names}
    modes = [name if name == free else mode for name, mode in zip(names, modes, strict=True)]
    return _without(keys, "shape") | origin | {"modes": modes}


def keys_for_new_rows(model: Ktensors, mode: str) -> dict[str, Any]:
    """Those of a model that has other rows of `mode`, which the fitted files say nothing of."""
    keys, tensors = recorded_keys(model), {}
    for name, own in keys["tensors"].items():
        if mode in model.modes[name]:
            modes = _open_ended(own["modes"], mode) if isinstance(own["modes"], dict) else list(model.modes[name])
            tensors[name] = _without(own, "path", "shape") | {"modes": modes}
    return {"rank": model.rank, "tensors": tensors}


def _open_ended(modes: dict[str, Any], free: str | None) -> dict[str, Any]:
    """New days come after the fit's `until`, and so do their hours."""
    uses = [name for name, mode in modes.items() if mode.get("factor", name) == free]
    columns = {modes[name].get("column") for name in uses} - {None}
    return {
        name: _without(mode, "until") if name in uses or mode.get("column") in columns else mode
        for name, mode in modes.items()
    }


def _without(keys: dict[str, Any], *dropped: str) -> dict[str, Any]:
    return {key: value for key, value in keys.items() if key not in dropped}


def recorded_standardization(
    name: str, recorded: Source, model: Ktensors, comm: Communicator
) -> Standardization | None:
    """How the tensor was standardized, if it was. Collective."""
    if stored := model.fitted_to(name).standardization:
        return stored
    if not (recorded.wide_mode and recorded.table_modes[recorded.wide_mode].standardize):
        return None
    # A file from before the means were stored has only its table to tell them.
    cause = f"Tensor {name} was standardized and its means were not stored, so the fitted table is needed as it was"
    try:
        dataset = read_dataset({name: recorded}, comm)
    except InputError as error:
        raise InputError(f"{cause}. {error}") from None
    if comm.sum([sum(map(len, dataset.tensors[0].chunks))])[0] != model.fitted_to(name).nonzeros:
        raise InputError(f"{cause}, but it has changed. Restore it, or fit again.")
    return dataset.standardizations[name]
