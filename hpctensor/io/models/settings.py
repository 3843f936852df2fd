"""The settings that a model keeps of its fit: each tensor's source, loss and weight, and the penalties."""

from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any, NoReturn

from hpctensor.config import Config, TensorConfig, validate
from hpctensor.cp.constraints import CONSTRAINTS, Constraint
from hpctensor.errors import InputError
from hpctensor.objective.losses import LOSSES, Loss
from hpctensor.tensor import Array

# These keys say how one run searched and where it wrote, and have no bearing on a question to its model.
_OF_THE_RUN = {"output", "checkpoint", "time_limit", "dtype", "init", "starts", "exchange", "solver", "stream"}


class UnsavedLoss(Loss):
    """Stands for a loss that was written in Python, of which a file holds only the name."""

    def value(self, x: Array, m: Array) -> NoReturn:
        raise InputError(f"The model has a loss from Python, {self.name}. Pass it again as loss=.")

    slope = value


class UnsavedConstraint(Constraint):
    """Stands for a constraint that was written in Python, of which a file holds only the name."""


def plain_keys(config: Config) -> dict[str, Any]:
    """Returns the keys that bear on a model, as `settings_from` takes them. Losses and constraints stay objects."""
    keys = config.model_dump(mode="json", by_alias=True, exclude_none=True, exclude=_OF_THE_RUN)
    for name, tensor in config.tensors.items():
        keys["tensors"][name]["loss"] = tensor.loss
    return keys | {"constraints": config.constraints}


def settings_from(keys: Mapping[str, Any], modes: Mapping[str, Sequence[str]]) -> Config:
    """Returns the settings of a model whose tensors have these `modes`, from the keys of its run.

    Keys of any other tensor or mode are dropped, and so are data in memory.
    """
    kept = {key: value for key, value in keys.items() if key not in _OF_THE_RUN}
    # The machine at hand need not have a GPU.
    kept["backend"] = "numpy" if keys.get("backend") == "numpy" else "auto"
    kept["constraints"] = {mode: list(map(_constraint, own)) for mode, own in keys.get("constraints", {}).items()}
    kept["tensors"] = {name: {"modes": list(own), **keys["tensors"][name]} for name, own in modes.items()}
    losses = {name: _loss_from_python(tensor["loss"]) for name, tensor in kept["tensors"].items()}
    for name in filter(losses.get, losses):
        del kept["tensors"][name]["loss"]
    config = validate({"ridge": 0.0, "prior": 0.0, **kept}, Path(), "The model's configuration")
    for name in filter(losses.get, losses):
        config.tensors[name].loss = losses[name]
    return restricted(config.plain(), modes)


def restricted(config: Config, modes: Mapping[str, Sequence[str]]) -> Config:
    """Returns the settings of some of the tensors alone, without the keys of the modes that those do not have."""
    names = {mode for own in modes.values() for mode in own}
    changes: dict[str, Any] = {}
    for key, value in config:
        if isinstance(value, dict):
            changes[key] = {mode: each for mode, each in value.items() if mode in names}
        elif isinstance(value, list):
            changes[key] = [mode for mode in value if mode in names]
    changes["tensors"] = {name: _nested_within(config.tensors[name], names) for name in modes}
    # Made-up events are for the modes of nonnegative models alone.
    positive = {mode for name, own in modes.items() if config.tensors[name].loss.nonnegative for mode in own}
    if isinstance(config.prior, dict):
        changes["prior"] = {mode: events for mode, events in config.prior.items() if mode in positive}
    elif not positive:
        changes["prior"] = 0.0
    changes["private"] = config.private if len(modes) > 1 else None
    return config.model_copy(update=changes)


def _nested_within(tensor: TensorConfig, modes: Collection[str]) -> TensorConfig:
    """Returns the tensor's keys, in which a mode that is made of one outside `modes` stands on its own."""
    if all(keys.of in (None, *modes) for keys in tensor.mode_keys.values()):
        return tensor
    tensor = tensor.model_copy(update={"data": None}).model_copy(deep=True)
    for keys in tensor.mode_keys.values():
        if keys.of not in modes:
            keys.of = keys.through = None
    return tensor


def _loss_from_python(given: Any) -> Loss | None:
    """Returns the loss if it needs no parsing: it is an object, or has a name that this package lacks."""
    if isinstance(given, Loss):
        return given
    name = given["name"] if isinstance(given, Mapping) else given
    return None if name in LOSSES else type(name, (UnsavedLoss,), {})()


def _constraint(given: Any) -> Any:
    """Returns a constraint as it was given, or a placeholder for one whose name this package lacks."""
    if isinstance(given, Constraint):
        return given
    name = next(iter(given)) if isinstance(given, Mapping) else given
    # One that is in no table is written as <Name from Python: digest>.
    return given if name in CONSTRAINTS else type(name.removeprefix("<").split()[0], (UnsavedConstraint,), {})()
