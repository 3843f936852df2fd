"""The result file. Its layout is in docs/reference/stored.md, and every later version must read this one."""

import json
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict, astuple, replace
from itertools import starmap
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from hpctensor.config import Config, read_yaml
from hpctensor.cp.ktensor import FittedTensor, Ktensors, LocalRows, TimeAxis
from hpctensor.errors import InputError, reading
from hpctensor.io.files import check_format_version
from hpctensor.io.fingerprint import Fingerprint
from hpctensor.io.hdf5 import mapped_matrix, open_hdf5, read_matrix, write_matrices
from hpctensor.io.models import migrations
from hpctensor.io.models.fitted import FittedModel, Forecast, Run, annotated, typed
from hpctensor.io.models.names import with_names
from hpctensor.io.models.settings import settings_from
from hpctensor.io.outputs import ShieldedFile, claimed_outputs, whole_file
from hpctensor.labels import Labels
from hpctensor.parallel.communicator import Communicator
from hpctensor.parallel.labels import SpreadLabels
from hpctensor.parallel.launcher import this_launch
from hpctensor.parallel.ownership import NUMBERS_IN_A_PIECE
from hpctensor.parallel.spread_array import SpreadArray
from hpctensor.tensor import Standardization

FORMAT_VERSION = 2


def write_result(path: Path, model: FittedModel, comm: Communicator) -> None:
    """Writes a result file, whole or not at all. Collective."""
    spread: dict[str, Any] = {}
    with comm.agreement():
        for mode, labels in model.labels.items():
            _check_storable(path, mode, labels.own)
            if isinstance(labels, SpreadLabels):
                spread[f"labels/{mode}"] = _encoded(labels.parts)
    # A program that reads only the factors and the weights gets the whole model.
    wide = model.expanded()
    spread |= {f"factors/{mode}": factor for mode, factor in wide.factors.items()}
    write_matrices(path, lambda file: _write_record(file, model, wide.weights), spread.items(), comm)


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


def store_stability(path: Path, model: FittedModel) -> None:
    """Puts the model's stabilities into the result file that it was read from. Local."""
    _replace_attributes(path, stability=model.stability, summary=model.summary)


def _replace_attributes(path: Path, **values: Any) -> None:
    """Changes a copy, which then takes the file's place, so all else in it stays and a failure loses nothing. Local."""
    with whole_file(path) as temporary:
        shutil.copymode(path, temporary)
        with path.open("rb") as original, ShieldedFile(temporary) as copy:
            shutil.copyfileobj(original, copy)
            copy.check()
            with h5py.File(copy, "r+") as file:
                file.attrs.update({name: json.dumps(value) for name, value in values.items()})


def read_summary(path: Path) -> dict[str, Any]:
    """Returns the summary without reading the factors."""
    with _opened(path) as file:
        summary, names = _read_facts(file), _read_names(file)
        return annotated(summary, names, _read_stability(file))


def rename_components(path: Path, names: Mapping[int, str]) -> dict[int, str]:
    """Changes the names in a result file and nothing else, and returns them all. Local."""
    if not h5py.is_hdf5(path):
        raise InputError(f"{path} is no result file, and only those hold names. `hpctensor convert` makes one of text.")
    with claimed_outputs([path.resolve()], [], True, Communicator()):
        with _opened(path) as file:
            merged = with_names(_read_names(file), names, _read_rank(file))
        _replace_attributes(path.resolve(), component_names=merged)
    return merged


def read_result(path: Path) -> FittedModel:
    with _opened(path) as file:
        facts = _read_facts(file)
        fit = file["fit"].attrs if "fit" in file else {}
        # Version 1 has these in its summary alone.
        run = json.loads(fit["run"]) if "run" in fit else facts
        forecast = json.loads(fit["forecast"]) if "forecast" in fit else facts.get("forecast")
        content = _read_ktensors(file, facts)
        labels_as_written = bool(file.attrs.get("labels_as_written"))
        return FittedModel(
            **vars(content),
            settings=_read_settings(file.attrs["config"], content, labels_as_written),
            config=file.attrs["config"],
            facts=facts,
            run=typed(Run, run),
            warnings=tuple(json.loads(fit.get("warnings", "[]"))),
            stream={name: series[:] for name, series in file.get("stream", {}).items()},
            forecast=forecast and typed(Forecast, forecast),
            stability=_read_stability(file),
            component_names=_read_names(file),
            fingerprints={
                name: Fingerprint(*stored.attrs["fingerprint"].tolist())
                for name, stored in file.get("fit/tensors", {}).items()
                if "fingerprint" in stored.attrs
            },
            labels_as_written=labels_as_written,
        )


def _read_rank(file: h5py.File) -> int:
    """Returns the number of components. The columns after those are the offsets'."""
    return len(next(iter(file["weights"].values()))) - sum(map(len, file.get("offsets", {}).values()))


def _read_names(file: h5py.File) -> dict[int, str]:
    return {int(number): name for number, name in json.loads(file.attrs.get("component_names", "{}")).items()}


def _read_stability(file: h5py.File) -> list[float] | None:
    if "stability" in file.attrs:
        return json.loads(file.attrs["stability"])
    return migrations.stability_in(json.loads(file.attrs["summary"]))


def _read_facts(file: h5py.File) -> dict[str, Any]:
    """Returns the stored summary without the names, which may have changed since it was written."""
    summary = json.loads(file.attrs["summary"])
    for component in summary.get("components", ()):
        component.pop("name", None)
    return summary


def _read_settings(text: str, model: Ktensors, labels_as_written: bool) -> Config:
    keys = read_yaml(text, "The model's configuration") or {}
    tensors = {name: {"loss": loss, **keys.get("tensors", {}).get(name, {})} for name, loss in model.losses.items()}
    if not labels_as_written:
        tensors = {name: migrations.keys_before_written_labels(own) for name, own in tensors.items()}
    return settings_from(keys | {"rank": model.rank, "tensors": tensors}, model.modes)


def _read_ktensors(file: h5py.File, facts: dict[str, Any]) -> Ktensors:
    weights = dict(file["weights"].items())
    rank = _read_rank(file)
    if (fit := file.get("fit")) is None:
        scales = {}
        tensors, time = migrations.fit_in(facts)
    else:
        scales = dict(zip(fit["scales"].attrs["factors"], fit["scales"][:], strict=True))
        tensors = {name: _read_tensor(stored) for name, stored in fit["tensors"].items()}
        time = TimeAxis(**fit["time"].attrs) if "time" in fit else None
    return Ktensors(
        factors={mode: LocalRows(_read_factor(factor)[:, :rank]) for mode, factor in file["factors"].items()},
        labels={mode: Labels(_read_labels(file["labels"][mode])) for mode in file["factors"]},
        weights={name: stored[:rank] for name, stored in weights.items()},
        modes={name: tuple(stored.attrs["modes"]) for name, stored in weights.items()},
        losses={name: stored.attrs["loss"] for name, stored in weights.items()},
        history={name: series[:] for name, series in file["history"].items()},
        status=file.attrs["status"],
        scales=scales,
        tensors=tensors,
        time=time,
        offsets={name: {mode: own[mode][:] for mode in own} for name, own in file.get("offsets", {}).items()},
    )


def _read_factor(stored: h5py.Dataset) -> np.ndarray:
    """Under a launcher a long factor is mapped, so that a node holds it once, and not once for each process."""
    is_shared = stored.size > NUMBERS_IN_A_PIECE and not this_launch().is_alone
    return mapped_matrix(stored) if is_shared else read_matrix(stored)


def _read_tensor(stored: h5py.Group) -> FittedTensor:
    standardization = None
    if (own := stored.get("standardization")) is not None:
        standardization = Standardization(
            own.attrs["mode"], _read_labels(own["labels"]), own["means"][:], own["deviations"][:]
        )
    return FittedTensor(
        spans=tuple(starmap(range, stored.attrs["spans"].tolist())),
        weight=stored.attrs["weight"].item(),
        nonzeros=stored.attrs["nonzeros"].item(),
        observed=stored.attrs["observed"].item(),
        standardization=standardization,
        totals=stored["totals"][:] if "totals" in stored else None,
        shares=stored["shares"][:] if "shares" in stored else None,
        loss_parameters=json.loads(stored.attrs.get("loss_parameters", "{}")),
        uncovered=tuple(np.asarray(stored.attrs.get("uncovered", (0.0, 0.0))).tolist()),
    )


def _write_fit(group: h5py.Group, model: FittedModel) -> None:
    group["scales"] = np.array(list(model.scales.values()))
    group["scales"].attrs["factors"] = np.array(list(model.scales), h5py.string_dtype())
    group.attrs["warnings"] = json.dumps(model.warnings)
    group.attrs["run"] = json.dumps(asdict(model.run))
    group.attrs["forecast"] = json.dumps(model.forecast and asdict(model.forecast))
    group.create_group("tensors", track_order=True)
    for name, tensor in model.tensors.items():
        stored = group["tensors"].create_group(name)
        stored.attrs["spans"] = [(span.start, span.stop) for span in tensor.spans]
        stored.attrs.update(weight=tensor.weight, nonzeros=tensor.nonzeros, observed=tensor.observed)
        if name in model.fingerprints:
            stored.attrs["fingerprint"] = astuple(model.fingerprints[name])
        if any(tensor.uncovered):
            stored.attrs["uncovered"] = tensor.uncovered
        if tensor.totals is not None:
            stored["totals"] = tensor.totals
        stored.attrs["loss_parameters"] = json.dumps(tensor.loss_parameters)
        stored.update({} if tensor.shares is None else {"shares": tensor.shares})
        if standardization := tensor.standardization:
            own = stored.create_group("standardization")
            own.attrs["mode"] = standardization.mode
            own.update(means=standardization.means, deviations=standardization.deviations)
            _write_labels(own, "labels", Labels(standardization.labels))
    if model.time:
        group.create_group("time").attrs.update({key: value for key, value in vars(model.time).items() if value})


def _read_labels(stored: h5py.Dataset) -> np.ndarray:
    return stored.asstr()[:] if h5py.check_string_dtype(stored.dtype) else read_matrix(stored)


def _write_labels(group: h5py.Group, name: str, labels: Labels) -> None:
    """Those that are spread are left to `write_matrices`, which needs the room for text."""
    dtype = h5py.string_dtype() if labels.dtype == object else labels.dtype
    if not isinstance(labels, SpreadLabels):
        group.create_dataset(name, (len(labels),), dtype, labels.own)
    elif labels.dtype == object:
        group.create_dataset(name, (len(labels),), dtype)


@contextmanager
def _opened(path: Path) -> Iterator[h5py.File]:
    with reading(path), open_hdf5(path) as file:
        if file.attrs.get("kind") != "model":
            raise InputError(f"{path} is not a fitted model. `hpctensor fit` writes those.")
        check_format_version(path, file.attrs["format_version"], FORMAT_VERSION)
        yield file


def _write_record(file: h5py.File, model: FittedModel, wide_weights: dict[str, np.ndarray]) -> None:
    file.attrs.update(
        kind="model",
        format_version=FORMAT_VERSION,
        status=model.status,
        config=model.config,
        summary=json.dumps(model.summary),
        component_names=json.dumps(model.component_names),
        stability=json.dumps(model.stability),
        labels_as_written=int(model.labels_as_written),
    )
    file.create_group("factors", track_order=True)
    labels, weights, history = (file.create_group(name, track_order=True) for name in ("labels", "weights", "history"))
    for mode, names in model.labels.items():
        _write_labels(labels, mode, names)
    for name, own in model.offsets.items():
        if "offsets" not in file:
            file.create_group("offsets", track_order=True)
        file["offsets"].create_group(name, track_order=True).update(own)
    for name, values in wide_weights.items():
        weights[name] = values
        weights[name].attrs.update(modes=np.array(model.modes[name], h5py.string_dtype()), loss=model.losses[name])
    history.update(model.history)
    _write_fit(file.create_group("fit"), model)
    if model.stream:
        file.create_group("stream", track_order=True).update(model.stream)
