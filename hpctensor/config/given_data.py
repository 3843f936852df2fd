"""Takes the names and labels that xarray and pandas objects carry, and writes them out as a tensor's keys. Other
packages' types are known by their attributes, not imported.

With a DataArray or a Series, `modes` reorders the dimensions if it has their names, and otherwise renames them. Three
or more evenly spaced times become bins, as under `every`. Where a coupled tensor has labels that a DataArray lacks, its
cells there are missing. A cell that a Series does not list is zero unless `absent` is `missing`, and one that it lists
twice adds up. Data that a model is given later are matched by their names and labels if they have any, and else by
position.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from hpctensor.config.given_labels import GivenLabels, column_names, read_labels
from hpctensor.config.modes import ListedMode
from hpctensor.config.sources import Source
from hpctensor.errors import InputError
from hpctensor.parallel.communicator import Communicator
from hpctensor.tensor import Share, WeightedData, axes_of
from hpctensor.times import ISO_TIME, usual_step


def is_data_array(data: Any) -> bool:
    return hasattr(data, "dims") and hasattr(data, "indexes") and not is_dataset(data)


def is_dataset(data: Any) -> bool:
    return isinstance(data, Mapping) and hasattr(data, "data_vars")


def is_series(data: Any) -> bool:
    return hasattr(data, "iloc") and data.ndim == 1


def has_labels(data: Any) -> bool:
    return is_data_array(data) or (is_series(data) and data.index.nlevels > 1)


@dataclass(frozen=True)
class LabelledArray:
    """An array that was fitted, with the labels that it had then, which need not be in the model's order."""

    data: Any
    modes: list[ListedMode | str]


def is_share(data: Any) -> bool:
    """Returns whether what `as_fitted` gave is only this process's part of a tensor."""
    return is_share(data.data) if isinstance(data, LabelledArray | WeightedData) else isinstance(data, Share)


def as_fitted(source: Source) -> Any:
    """The source's `data`, in a form that can be given again without its keys."""
    kept = {name: keys for name, keys in source.labelled_modes.items() if keys.labels or keys.every}
    modes = [
        kept[name].model_copy(update={"of": None, "through": None}) if name in kept else name
        for name in source.modes or ()
    ]
    return LabelledArray(source.data, modes) if kept else source.data


def with_own_modes(tensors: Mapping[str, Any], comm: Communicator) -> dict[str, Any]:
    """The tensors' keys, with the `modes` that process 0's `data` imply, and those data made plain. Collective."""
    result = dict(tensors)
    described = {name: keys for name, keys in tensors.items() if isinstance(keys, Mapping)}
    for name, keys in described.items():
        if isinstance(data := keys.get("data"), LabelledArray):
            result[name] = {**keys, "data": data.data, "modes": data.modes}
        else:
            with comm.agreement():
                changes = _changes(f"tensors.{name}", data, keys.get("modes")) if comm.is_root else {}
            shared = comm.broadcast(changes | {"data": None} if "data" in changes else changes)
            result[name] = {**keys, **shared, **changes}
        with comm.agreement():
            result[name] = _with_weights_in_data(f"tensors.{name}", result[name], keys, comm.is_root)
    dense = [name for name, keys in described.items() if is_data_array(keys.get("data"))]
    for name in comm.broadcast([name for name in dense if not hasattr(result[name]["data"], "nnz")]):
        # Rows that only a coupled tensor has are not zeros of this one.
        if any(_may_add_rows(result[other].get("modes"), result[name]["modes"]) for other in described):
            result[name] = {"absent": "missing"} | result[name]
    return result


def _with_weights_in_data(key: str, keys: dict[str, Any], given: Mapping[str, Any], is_root: bool) -> dict[str, Any]:
    """Returns a tensor's keys in which `cell_weights` that are an array have joined the `data`. Local.

    `given` are the keys before the data lost their labels. Any `cell_weights` replace those that the data have.
    """
    if "cell_weights" not in keys:
        return keys
    data, weights = keys.get("data"), keys["cell_weights"]
    data = data.data if isinstance(data, WeightedData) else data
    if weights is None or np.isscalar(weights):
        return keys | {"data": data}
    if keys.get("path") or isinstance(keys.get("modes"), Mapping):
        raise InputError(f"{key}.cell_weights: an array is for an array in memory. For a table, name a column.")
    if is_root and has_labels(given.get("data")):
        weights = _in_order_of(key, weights, given["data"], given.get("modes"))
    return keys | {"data": WeightedData(data, weights), "cell_weights": None}


def _in_order_of(key: str, weights: Any, data: Any, modes: Any) -> Any:
    """Returns the weights of a DataArray or a Series, laid out as its plain data are. Labels are matched."""
    try:
        if is_series(data):
            return weights.reindex(data.index) if is_series(weights) else weights
        if is_data_array(weights):
            weights = weights.reindex_like(data).transpose(*data.dims).data
        return _changes(key, data.copy(data=weights), modes)["data"]
    except (ValueError, TypeError):
        raise InputError(f"{key}.cell_weights: give them the shape and the modes of the data.") from None


def _may_add_rows(modes: Any, entries: list[dict[str, Any]]) -> bool:
    if not isinstance(modes, list | tuple):
        return isinstance(modes, Mapping)
    own = {entry.get("name"): entry for entry in entries}
    theirs = [mode for mode in modes if isinstance(mode, Mapping) and mode.get("name") in own]
    return any(not isinstance(mode.get("labels", ()), tuple) or mode != own[mode["name"]] for mode in theirs)


def _changes(key: str, data: Any, modes: Any) -> dict[str, Any]:
    is_listed = isinstance(modes, list | tuple)
    if column_names(data):
        return {"modes": dict(_as_column(key, mode) for mode in modes)} if is_listed else {}
    if isinstance(modes, Mapping) and is_series(data):
        return {"data": data.to_frame("value" if data.name is None else data.name)}
    if isinstance(modes, Mapping) and data is not None and not any(isinstance(own, str) for own in modes.values()):
        if any(isinstance(own, Mapping) and {"column", "columns", "across"} & own.keys() for own in modes.values()):
            return {}
        listed = [{"name": name} | ({} if own is None else {"labels": own}) for name, own in modes.items()]
        return {"modes": listed} | _changes(key, data, listed)
    if (is_listed or modes is None) and has_labels(data):
        return unlabelled(key, data, modes)
    return {}


def _as_column(key: str, mode: Any) -> tuple[str, Any]:
    if not isinstance(mode, Mapping):
        return str(mode), mode
    if (name := mode.get("name", mode.get("column"))) is None:
        raise InputError(f"{key}.modes: with a table, an entry of the list needs a `column` or a `name`. Add one.")
    keys = {word: value for word, value in mode.items() if word != "name"}
    return str(name), keys if {"columns", "across"} & keys.keys() else {"column": name} | keys


def unlabelled(key: str, data: Any, modes: Sequence[Any] | None, as_bins: bool = True) -> dict[str, Any]:
    """The `data` of a DataArray or a Series, as an array or a Share; and its `modes`, in the order of those given."""
    own = list(data.dims if is_data_array(data) else data.index.names)
    own = [f"mode{n}" if name is None else str(name) for n, name in enumerate(own)]
    entries = [dict(mode) if isinstance(mode, Mapping) else {"name": mode} for mode in modes or own]
    order = axis_order(f"{key}.data", own, [str(entry.get("name")) for entry in entries])
    if is_data_array(data):
        plain = data.transpose(*(data.dims[n] for n in order)).data
        labels = [data.indexes.get(data.dims[n]) for n in order]
    else:
        plain, labels = _share_of(key, data, entries, order)
    for entry, given in zip(entries, labels, strict=True):
        if given is not None and entry.get("labels") is None and "every" not in entry:
            try:
                entry |= _bins_or_labels(read_labels(given)) if as_bins else {"labels": read_labels(given)}
            except ValueError as error:
                raise InputError(f"{key}.data: in {entry.get('name')}, {error}.") from None
    return {"data": plain, "modes": entries}


def axis_order(subject: str, own: list[str], wanted: list[str]) -> list[int]:
    """For each of the modes that are wanted, the data's axis. An axis goes by its name, or else by its place."""
    names = axes_of(wanted, "_")
    if len(own) != len(wanted):
        raise InputError(f"{subject} has the modes {', '.join(own)}, but those wanted are {', '.join(wanted)}.")
    if set(own) == set(names):
        return list(map(own.index, names))
    for place, name in enumerate(own):
        if name in names and names[place] != name:
            raise InputError(
                f"{subject} has the modes {', '.join(own)}, in which {name} stands elsewhere than in "
                f"{', '.join(wanted)}. Give them the same names, or the same order."
            )
    return list(range(len(own)))


def _share_of(key: str, series: Any, entries: list[dict[str, Any]], order: list[int]) -> tuple[Share, list[Any]]:
    """Levels that are given one name get the same rows."""
    levels = [series.index.get_level_values(n) for n in order]
    labels = []
    for level, entry in zip(levels, entries, strict=True):
        if level.hasnans:
            raise InputError(f"{key}.data, row {level.isna().argmax()}: {entry.get('name')} is empty. Remove the row.")
        alike = [own.unique() for own, other in zip(levels, entries, strict=True) if other == entry]
        labels.append(alike[0].append(alike[1:]).unique().factorize(sort=True)[1])
        if entry.get("labels") is not None or "every" in entry:
            raise InputError(f"{key}.modes: a Series has labels of its own. Remove those of {entry.get('name')}.")
    if series.dtype.kind not in "biuf":
        raise InputError(f"{key}.data: this Series holds {series.dtype}, and not numbers. Convert it.")
    coords = np.column_stack([own.get_indexer(level) for own, level in zip(labels, levels, strict=True)])
    return Share(coords, series.to_numpy(float, na_value=np.nan), list(map(len, labels))), labels


def _bins_or_labels(labels: GivenLabels) -> dict[str, Any]:
    """Evenly spaced times are bins, so that the model knows its time axis."""
    if len(labels) > 2 and all(isinstance(label, str) and ISO_TIME.fullmatch(label) for label in labels):
        try:
            times = np.array(labels, "M8[us]")
        except ValueError:
            return {"labels": labels}
        step = usual_step(times)
        unit, word = ("M", "mo") if np.asarray(step).dtype == "m8[M]" else ("s", "s")
        width = np.asarray(step).astype(f"m8[{unit}]")
        if width.astype(int) > 0 and (times[0].astype(f"M8[{unit}]") + width * np.arange(len(times)) == times).all():
            return {"from": labels[0], "every": f"{width.astype(int)}{word}"}
    return {"labels": labels}
