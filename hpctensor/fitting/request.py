"""Makes one configuration of whatever the user gave: a YAML file, a dict, a tensor file or an array."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from hpctensor.config import Config, SolverConfig, TensorConfig, read_yaml, validate
from hpctensor.errors import InputError
from hpctensor.io.files import reading
from hpctensor.parallel.communicator import Communicator


def is_configuration(path: str | os.PathLike) -> bool:
    return Path(path).suffix.lower() in (".yaml", ".yml")


def load_config(source: Any, settings: Mapping[str, Any], comm: Communicator) -> Config:
    """`settings` override the source by dotted key. Collective.

    A solver's key needs no `solver.` before it, and a tensor's key on its own applies to every tensor.
    """
    folder, origin = Path(), "Configuration"
    if isinstance(source, Mapping):
        content = dict(source)
    elif not isinstance(source, str | os.PathLike):
        content = {"tensors": {"x": {"data": source}}}
    elif is_configuration(source):
        content, folder, origin = _read(Path(source), comm), Path(source).parent, str(source)
    else:
        content, origin = {"tensors": {"x": {"path": source}}}, str(source)
    with comm.agreement():
        # Whole mappings first, so that they do not undo the keys set within them.
        for key, value in sorted(settings.items(), key=lambda setting: setting[0] not in ("solver", "tensors")):
            for path in _paths(key, content):
                content = _with(content, path, _from_working_folder(key, value), key)
        if "rank" not in content and not (isinstance(source, str | os.PathLike) and is_configuration(source)):
            raise InputError(
                f"{origin}: the rank is not given. Say how many components to find, as in --rank 10 or rank=10."
            )
        return validate(content, folder, origin)


def _read(path: Path, comm: Communicator) -> dict[str, Any]:
    with comm.agreement(), reading(path):
        text = path.read_bytes() if comm.is_root else b""
    content = read_yaml(comm.broadcast(text), str(path))
    if not isinstance(content, dict):
        raise InputError(f"{path} is not a configuration. It needs the keys `rank` and `tensors`.")
    return content


def _from_working_folder(key: str, value: Any) -> Any:
    """An output or a start that is given beside a configuration is not found from the configuration's folder."""
    is_word = key == "init" and str(value).strip().lower() in ("auto", "marginals", "random")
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
