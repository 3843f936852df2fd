"""The result file. Its layout is in docs/results.md, and every later version must read this one."""

import json
import math
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from itertools import starmap
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from hpctensor.cp.ktensor import FittedTensor, Ktensors, LocalRows, TimeAxis
from hpctensor.errors import InputError, reading
from hpctensor.io.files import check_format_version
from hpctensor.io.hdf5 import open_hdf5, write_matrices
from hpctensor.io.models.names import show_names, with_names
from hpctensor.io.outputs import ShieldedFile, claimed_outputs, whole_file
from hpctensor.parallel.communicator import Communicator
from hpctensor.parallel.spread_array import SpreadArray
from hpctensor.tensor import Standardization

FORMAT_VERSION = 1


def write_result(path: Path, model: Ktensors, comm: Communicator) -> None:
    """Writes the file from the first process, to which the others send their rows."""
    spread: dict[str, Any] = {}
    with comm.agreement():
        for mode, labels in model.labels.items():
            _check_storable(path, mode, labels.own if isinstance(labels, SpreadArray) else labels)
            if isinstance(labels, SpreadArray):
                spread[f"labels/{mode}"] = _encoded(labels)
    spread |= {f"factors/{mode}": factor for mode, factor in model.factors.items()}
    write_matrices(path, lambda file: _write_record(file, model), spread.items(), comm)


def _check_storable(path: Path, mode: str, labels: np.ndarray) -> None:
    if labels.dtype == object and (label := next((text for text in labels if "\0" in text), None)):
        raise InputError(
            f"{path} cannot hold the label {label!r} of mode {mode}, since HDF5 ends a text at NUL. "
            "Remove that character from the data, or end the name in .csv."
        )


def _encoded(labels: SpreadArray) -> SpreadArray:
    """Each process encodes its own text, which spares the one that writes."""
    if labels.dtype != object:
        return labels
    return replace(labels, own=np.fromiter(map(str.encode, labels.own), object, len(labels.own)))


def replace_summary(path: Path, summary: dict[str, Any]) -> None:
    _replace_attribute(path, "summary", summary)


def _replace_attribute(path: Path, name: str, value: Any) -> None:
    """Changes a copy, which then takes the file's place, so all else in it stays and a failure loses nothing. Local."""
    with whole_file(path) as temporary:
        shutil.copymode(path, temporary)
        with path.open("rb") as original, ShieldedFile(temporary) as copy:
            shutil.copyfileobj(original, copy)
            copy.check()
            with h5py.File(copy, "r+") as file:
                file.attrs[name] = json.dumps(value)


def read_summary(path: Path) -> dict[str, Any]:
    with _opened(path) as file:
        return _named_summary(file)


def rename_components(path: Path, names: Mapping[int, str]) -> dict[int, str]:
    """Changes the names in a result file and nothing else, and returns them all. Local."""
    if not h5py.is_hdf5(path):
        raise InputError(f"{path} is no result file, and only those hold names. `hpctensor convert` makes one of text.")
    with claimed_outputs([path.resolve()], [], True, Communicator()):
        with _opened(path) as file:
            merged = with_names(_read_names(file), names, len(next(iter(file["weights"].values()))))
        _replace_attribute(path.resolve(), "component_names", merged)
    return merged


def _read_names(file: h5py.File) -> dict[int, str]:
    return {int(number): name for number, name in json.loads(file.attrs.get("component_names", "{}")).items()}


def _named_summary(file: h5py.File) -> dict[str, Any]:
    summary = json.loads(file.attrs["summary"])
    show_names(summary, _read_names(file))
    return summary


def read_result(path: Path) -> Ktensors:
    with _opened(path) as file:
        weights = dict(file["weights"].items())
        summary = _named_summary(file)
        scales, tensors, time = _read_fit(file["fit"]) if "fit" in file else _migrated_fit(summary)
        return Ktensors(
            factors={mode: LocalRows(factor[:]) for mode, factor in file["factors"].items()},
            labels={mode: _read_labels(stored) for mode, stored in file["labels"].items()},
            weights={name: stored[:] for name, stored in weights.items()},
            modes={name: tuple(stored.attrs["modes"]) for name, stored in weights.items()},
            losses={name: stored.attrs["loss"] for name, stored in weights.items()},
            history={name: series[:] for name, series in file["history"].items()},
            status=file.attrs["status"],
            config=file.attrs["config"],
            summary=summary,
            component_names=_read_names(file),
            stream={name: series[:] for name, series in file.get("stream", {}).items()},
            scales=scales,
            tensors=tensors,
            time=time,
            labels_as_written=bool(file.attrs.get("labels_as_written")),
            warnings=tuple(json.loads(file["fit"].attrs.get("warnings", "[]"))) if "fit" in file else (),
        )


_Fit = tuple[dict[str, np.ndarray], dict[str, FittedTensor], TimeAxis | None]


def _read_fit(group: h5py.Group) -> _Fit:
    tensors = {}
    for name, stored in group["tensors"].items():
        standardization = None
        if (own := stored.get("standardization")) is not None:
            standardization = Standardization(
                own.attrs["mode"], _read_labels(own["labels"]), own["means"][:], own["deviations"][:]
            )
        weight, nonzeros, observed = (stored.attrs[fact].item() for fact in ("weight", "nonzeros", "observed"))
        shares = stored["shares"][:] if "shares" in stored else None
        parameters = json.loads(stored.attrs.get("loss_parameters", "{}"))
        spans = tuple(starmap(range, stored.attrs["spans"].tolist()))
        totals = stored["totals"][:] if "totals" in stored else None
        tensors[name] = FittedTensor(spans, weight, nonzeros, observed, standardization, totals, shares, parameters)
    scales = dict(zip(group["scales"].attrs["factors"], group["scales"][:], strict=True))
    return scales, tensors, TimeAxis(**group["time"].attrs) if "time" in group else None


def _migrated_fit(summary: dict[str, Any]) -> _Fit:
    """Files from before the group `fit` have most of it in their summaries, but no scales and no standardization."""
    tensors = {}
    for name, facts in summary.get("tensors", {}).items():
        spans = starmap(range, facts["spans"]) if "spans" in facts else map(range, facts["shape"])
        observed = 1 - facts.get("missing", 0) / math.prod(facts["shape"])
        tensors[name] = FittedTensor(tuple(spans), facts.get("weight", 1.0), facts.get("nonzeros", 0), observed)
    return {}, tensors, TimeAxis(summary["stream"]["mode"]) if "stream" in summary else None


def _write_fit(group: h5py.Group, model: Ktensors) -> None:
    group["scales"] = np.array(list(model.scales.values()))
    group["scales"].attrs["factors"] = np.array(list(model.scales), h5py.string_dtype())
    group.attrs["warnings"] = json.dumps(model.warnings)
    group.create_group("tensors", track_order=True)
    for name, tensor in model.tensors.items():
        stored = group["tensors"].create_group(name)
        stored.attrs["spans"] = [(span.start, span.stop) for span in tensor.spans]
        stored.attrs.update(weight=tensor.weight, nonzeros=tensor.nonzeros, observed=tensor.observed)
        if tensor.totals is not None:
            stored["totals"] = tensor.totals
        stored.attrs["loss_parameters"] = json.dumps(tensor.loss_parameters)
        stored.update({} if tensor.shares is None else {"shares": tensor.shares})
        if standardization := tensor.standardization:
            own = stored.create_group("standardization")
            own.attrs["mode"] = standardization.mode
            own.update(means=standardization.means, deviations=standardization.deviations)
            _write_labels(own, "labels", standardization.labels)
    if model.time:
        group.create_group("time").attrs.update({key: value for key, value in vars(model.time).items() if value})


def _read_labels(stored: h5py.Dataset) -> np.ndarray:
    return (stored.asstr() if h5py.check_string_dtype(stored.dtype) else stored)[:]


def _write_labels(group: h5py.Group, name: str, labels: np.ndarray) -> None:
    """Those that are spread only get their room."""
    dtype = h5py.string_dtype() if labels.dtype == object else labels.dtype
    group.create_dataset(name, labels.shape, dtype, None if isinstance(labels, SpreadArray) else labels)


@contextmanager
def _opened(path: Path) -> Iterator[h5py.File]:
    with reading(path), open_hdf5(path) as file:
        if file.attrs.get("kind") != "model":
            raise InputError(f"{path} is not a fitted model. `hpctensor fit` writes those.")
        check_format_version(path, file.attrs["format_version"], FORMAT_VERSION)
        yield file


def _write_record(file: h5py.File, model: Ktensors) -> None:
    file.attrs.update(
        kind="model",
        format_version=FORMAT_VERSION,
        status=model.status,
        config=model.config,
        summary=json.dumps(model.summary),
        component_names=json.dumps(model.component_names),
        labels_as_written=int(model.labels_as_written),
    )
    file.create_group("factors", track_order=True)
    labels, weights, history = (file.create_group(name, track_order=True) for name in ("labels", "weights", "history"))
    for mode, names in model.labels.items():
        _write_labels(labels, mode, names)
    for name, values in model.weights.items():
        weights[name] = values
        weights[name].attrs.update(modes=np.array(model.modes[name], h5py.string_dtype()), loss=model.losses[name])
    history.update(model.history)
    _write_fit(file.create_group("fit"), model)
    if model.stream:
        file.create_group("stream", track_order=True).update(model.stream)
