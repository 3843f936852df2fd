"""Makes one configuration of whatever the user gave: a YAML file, a dict, a tensor file or an array."""

import os
import re
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from hpctensor.config.given_data import is_dataset, with_own_modes
from hpctensor.config.keys import Config, TensorConfig
from hpctensor.config.schema import validate
from hpctensor.config.stream import StreamConfig
from hpctensor.config.values import KINDS_OF_START, Matrices
from hpctensor.config.yaml_text import read_yaml
from hpctensor.cp.ktensor import Ktensors, imported
from hpctensor.errors import InputError, argument, reading
from hpctensor.parallel.communicator import Communicator
from hpctensor.solvers import SolverConfig


class _Unset:
    def __repr__(self) -> str:
        return "UNSET"


UNSET: Any = _Unset()
"""The default of a keyword that leaves the configuration's value, or else the key's own default, in force."""


def given_keys(arguments: Mapping[str, Any]) -> dict[str, Any]:
    """From the `locals()` of a public call, the keys that it was given, by name or among its `settings`."""
    keys = {key for model in (Config, TensorConfig, SolverConfig, StreamConfig) for key in model.model_fields}
    named = {key: value for key, value in arguments.items() if key in keys and value is not UNSET}
    if named.get("rank") is None:
        named.pop("rank", None)
    return named | arguments["settings"]


def is_configuration(path: str | os.PathLike) -> bool:
    return Path(path).suffix.lower() in (".yaml", ".yml")


def load_config(source: Any, settings: Mapping[str, Any], comm: Communicator) -> Config:
    """`settings` override the source by dotted key. Every process must call it.

    A solver's key needs no `solver.` before it, and a tensor's key on its own applies to every tensor.
    """
    folder, origin = Path(), "Configuration"
    if variables := comm.broadcast(list(source) if is_dataset(source) else None):
        content: dict[str, Any] = {
            "tensors": {str(name): {"data": source[name] if comm.is_root else None} for name in variables}
        }
    elif isinstance(source, Mapping):
        content = dict(source)
    elif not isinstance(source, str | os.PathLike):
        content = {"tensors": {"x": {"data": source}}}
    elif is_configuration(source):
        content, folder, origin = _read(Path(source), comm), Path(source).parent, str(source)
    else:
        content, origin = {"tensors": {"x": {"path": source}}}, str(source)
    with comm.agreement():
        # Whole mappings first, so that they do not undo the keys set within them.
        for key, value in sorted(
            settings.items(), key=lambda setting: setting[0] not in ("solver", "stream", "tensors")
        ):
            for path in _paths(key, content):
                content = _with(content, path, _from_working_folder(key, value), key)
        if "rank" not in content and not (isinstance(source, str | os.PathLike) and is_configuration(source)):
            advice = f"Say how many components to find, as in {argument('rank', 10)}"
            raise InputError(f"{origin}: the rank is not given. {advice}.")
    if isinstance(tensors := content.get("tensors"), Mapping):
        content["tensors"] = with_own_modes(tensors, comm)
    if "init" in content:
        content["init"] = _start_from_memory(content["init"], comm)
    with comm.agreement():
        return validate(content, folder, origin)


@contextmanager
def messages_for_python(source: Any, keys: Collection[str], subject: str = "source") -> Iterator[None]:
    """Shortens the path of a key in a message to the keyword that gave it: `modes` for `tensors.x.modes`."""
    try:
        yield
    except InputError as error:
        text = str(error)
        if keys:
            places = r"(?:[^:\n]+: )?(?:tensors\.[^.:]+\.|solver\.|stream\.)?"
            text = re.sub(rf"^{places}((?:{'|'.join(map(re.escape, keys))})(?:\.[^:\s]+)?: )", r"\1", text)
        is_path = isinstance(source, str | os.PathLike)
        if not (is_configuration(source) if is_path else isinstance(source, Mapping) and not is_dataset(source)):
            text = re.sub(r"\btensors\.[^.\s]+\.data\b", subject, text.removeprefix("Configuration: "))
            text = text if source is None else re.sub(r"\btensors\.x\.(?=[a-z])", "", text)
        error.args = (text,)
        raise


def load_stream_config(source: Any, settings: Mapping[str, Any], comm: Communicator) -> Config:
    """As `load_config`, where a key under `stream` needs no `stream.` before it, and comes before a solver's."""
    dotted = {f"stream.{key}" if key in StreamConfig.model_fields else key: value for key, value in settings.items()}
    return load_config(source, dotted, comm)


def _start_from_memory(given: Any, comm: Communicator) -> Any:
    """A `Model`, or process 0's model of pyttb or TensorLy, or its matrices, made known to all."""
    if isinstance(content := getattr(given, "_content", None), Ktensors):
        given = content.gathered()
    elif isinstance(given, Mapping) and not hasattr(given, "factors"):
        # A `CPTensor` is a mapping too. Any other may be a `Model`'s factors, which all processes have to gather.
        given = dict(given)
    with comm.agreement():
        if not comm.is_root or isinstance(given, Ktensors | Matrices):
            pass
        elif (factors := getattr(given, "factor_matrices", None) or getattr(given, "factors", None)) is not None:
            given = _weighted(given.weights, factors)
        elif isinstance(given, Mapping):
            given = Matrices({mode: _matrix(matrix) for mode, matrix in given.items() if matrix is not None})
        elif isinstance(given, tuple) and len(given) == 2 and isinstance(given[1], list) and np.ndim(given[0]) < 2:
            given = _weighted(*given)
        elif isinstance(given, list | tuple):
            given = Matrices([None if matrix is None else _matrix(matrix) for matrix in given])
    return comm.broadcast(given)


def _weighted(weights: Any, factors: Any) -> Ktensors:
    matrices = list(map(_matrix, factors))
    if not matrices:
        raise InputError("init: the model has no factors. Give a matrix for each mode.")
    weights = np.ones(matrices[0].shape[1]) if weights is None else _matrix([weights])[0]
    if any(matrix.shape[1] != len(weights) for matrix in matrices):
        raise InputError("init: the matrices need a column for each weight.")
    return imported(weights, matrices)


def _matrix(given: Any) -> np.ndarray:
    try:
        matrix = np.asarray(given.get() if hasattr(given, "__cuda_array_interface__") else given)
        matrix = matrix.astype(float, casting="same_kind")
    except (TypeError, ValueError):
        matrix = np.zeros(0)
    if matrix.ndim != 2 or not np.isfinite(matrix).all():
        raise InputError("init: a factor has to be a matrix of finite numbers, with a column for each component.")
    return matrix


def _read(path: Path, comm: Communicator) -> dict[str, Any]:
    with comm.agreement(), reading(path):
        text = path.read_bytes() if comm.is_root else b""
    content = read_yaml(comm.broadcast(text), str(path))
    if not isinstance(content, dict):
        raise InputError(f"{path} is not a configuration. It needs the keys `rank` and `tensors`.")
    return content


def _from_working_folder(key: str, value: Any) -> Any:
    """An output or a start that is given beside a configuration is not found from the configuration's folder."""
    is_word = key == "init" and str(value).strip().lower() in KINDS_OF_START
    is_path = key in ("output", "init") and isinstance(value, str | os.PathLike) and not is_word
    return Path(value).expanduser().absolute() if is_path else value


def _paths(key: str, content: Mapping[str, Any]) -> list[list[str]]:
    if key in SolverConfig.model_fields:
        return [["solver", key]]
    if key in TensorConfig.model_fields and isinstance(content.get("tensors"), Mapping):
        return [["tensors", name, key] for name in content["tensors"]]
    return [key.split(".")]


def _with(content: Any, path: list[str], value: Any, key: str) -> Any:
    """A copy with one value set, which leaves the caller's dict, and YAML's aliases, as they were."""
    if not path:
        return value
    if not isinstance(content, Mapping | None):
        raise InputError(f"{key} cannot be set, because what stands above `{path[0]}` has no keys.")
    content = content or {}
    return {**content, path[0]: _with(content.get(path[0]), path[1:], value, key)}
