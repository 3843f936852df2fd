"""Losses, constraints and starts, read from a configuration and written back to one."""

import copy
import dataclasses
import hashlib
import math
import os
from collections.abc import Iterable, Mapping, Sequence
from numbers import Real
from pathlib import Path
from typing import Annotated, Any

import numpy as np
from pydantic import (
    PlainSerializer,
    PlainValidator,
    TypeAdapter,
    ValidationError,
    ValidationInfo,
    WithJsonSchema,
)

from hpctensor.backends.formulas import spell
from hpctensor.cp.constraints import CONSTRAINTS, Constraint
from hpctensor.cp.ktensor import Ktensors
from hpctensor.errors import InputError
from hpctensor.objective.losses import LOSSES, Gaussian, Loss

_LOSS_NAME: dict[str, Any] = {"enum": list(LOSSES)}
_LOSS_WITH_PARAMETER = {"type": "object", "properties": {"name": _LOSS_NAME}, "required": ["name"]}
_LOSS_FORMS = {
    "anyOf": [{"enum": ["auto", *LOSSES]}, _LOSS_WITH_PARAMETER | {"additionalProperties": {"type": "number"}}]
}


class AutoLoss(Gaussian):
    """`loss: auto`, until `problem.losses` has replaced it with the loss that suits the data."""

    def settled(self, **parameters: float) -> Any:
        return Gaussian()


def _read_loss(given: Any) -> Loss:
    if isinstance(given, Loss):
        # A copy, since its formulas are compiled once. Traced now, so that every process meets any mistake.
        loss = copy.deepcopy(given)
        spell(loss.value), spell(loss.slope)
        return loss
    if isinstance(given, type):
        raise ValueError(f"give an instance of the loss: {given.__name__}()")
    parameters = dict(given) if isinstance(given, Mapping) else {"name": given}
    name = str(parameters.pop("name", "")).strip().lower()
    if name == "auto" and not parameters:
        return AutoLoss()
    if name not in LOSSES:
        raise ValueError(
            f"{given!r} is not a loss. Choose from auto, {', '.join(LOSSES)}, or write {{name: huber, d: 2}}"
        )
    known = [field.name for field in dataclasses.fields(LOSSES[name])] if dataclasses.is_dataclass(LOSSES[name]) else []
    parameters = {key: n for key, n in parameters.items() if not (key in known and name != "beta" and n == "auto")}
    for key, number in parameters.items():
        if key not in known or isinstance(number, bool) or not isinstance(number, Real) or not math.isfinite(number):
            raise ValueError(f"{name} takes {f'one parameter, the number {known[0]}' if known else 'no parameter'}")
    return LOSSES[name](**{key: float(number) for key, number in parameters.items()})


def _write_loss(loss: Loss) -> Any:
    if isinstance(loss, AutoLoss):
        return "auto"
    if type(loss) not in LOSSES.values():
        return type(loss).__name__
    return {"name": loss.name, **loss.parameters} if loss.parameters and not loss.is_open else loss.name


def _read_constraint(given: Any) -> Constraint:
    """From a name, or from a mapping that gives a name its first parameter, and the others by their own names."""
    if isinstance(given, Constraint):
        return given
    if isinstance(given, type):
        raise ValueError(f"give an instance of the constraint: {given.__name__}()")
    if isinstance(given, str) and " from Python: " in given:
        raise ValueError(
            f"the model has a constraint from Python, {given[1:].split()[0]}. Pass it again as constraints="
        )
    keys = {
        str(key).strip().lower(): value
        for key, value in (given.items() if isinstance(given, Mapping) else [(given, None)])
    }
    if (name := next((key for key in keys if key in CONSTRAINTS), None)) is None:
        raise ValueError(
            f"{given!r} is not a constraint. Choose from {', '.join(CONSTRAINTS)}, or pass a ht.Constraint"
        )
    first, fields = keys.pop(name), [field.name for field in dataclasses.fields(CONSTRAINTS[name])]
    if first is not None and first is not True:
        keys[fields[0] if fields else name] = first
    try:
        if keys.keys() <= set(fields):
            return TypeAdapter(CONSTRAINTS[name]).validate_python(keys)
        raise ValueError(f"{name} takes {' and '.join(fields) or 'no parameter'}")
    except ValidationError as error:
        mistake = error.errors()[0]
        raise ValueError(f"{name}: {'. '.join(map(str, mistake['loc']))}: {mistake['msg']}") from None


def _write_constraint(constraint: Constraint) -> Any:
    if type(constraint) not in CONSTRAINTS.values() or not dataclasses.is_dataclass(constraint):
        # A checkpoint has to tell two strengths apart. Other objects may print their addresses, which change.
        plain = [item for item in vars(constraint).items() if isinstance(item[1], Real | str | tuple | np.ndarray)]
        return f"<{type(constraint).__name__} from Python: {_digest(plain)}>"
    parameters = dataclasses.asdict(constraint)
    return {constraint.name: parameters.pop(next(iter(parameters))), **parameters} if parameters else constraint.name


@dataclasses.dataclass(frozen=True)
class Matrices:
    """Factor matrices to start from, by the names of their modes or in their order. None is a mode left out."""

    given: Mapping[str, np.ndarray] | Sequence[np.ndarray | None]

    def by_name(self, modes: Sequence[str]) -> dict[str, np.ndarray]:
        if isinstance(self.given, Mapping) and self.given.keys() <= set(modes):
            return dict(self.given)
        if isinstance(self.given, Mapping) or len(self.given) != len(modes):
            raise InputError(f"init: give a matrix, or None, for each of the modes {', '.join(modes)}.")
        return {mode: matrix for mode, matrix in zip(modes, self.given, strict=True) if matrix is not None}


KINDS_OF_START = "auto", "mixed", "marginals", "random"


def _read_init(given: Any, info: ValidationInfo) -> str | Path | Ktensors | Matrices:
    if isinstance(given, Ktensors | Matrices):
        return given
    if not isinstance(given, str | os.PathLike) or not str(given).strip():
        raise ValueError(
            "give auto, mixed, marginals, random, the path of a saved model, or in Python a model or matrices"
        )
    if (word := str(given).strip().lower()) in KINDS_OF_START:
        return word
    return (Path((info.context or {}).get("folder", ".")) / Path(given).expanduser()).absolute()


def _write_init(init: str | Path | Ktensors | Matrices) -> str:
    """A start from memory gets a digest, so that a checkpoint can tell it from another."""
    if isinstance(init, str | Path):
        return str(init)
    if isinstance(init, Matrices):
        parts = init.given.items() if isinstance(init.given, Mapping) else enumerate(init.given)
        return f"<from memory: {_digest(parts)}>"
    factors = ((mode, factor.whole()) for mode, factor in init.factors.items())
    return f"<from memory: {_digest([*init.weights.items(), *factors])}>"


def _digest(parts: Iterable[tuple[Any, Any]]) -> str:
    """Stands for named arrays and plain values."""
    digest = hashlib.sha256()
    for name, part in parts:
        digest.update(repr(name).encode())
        digest.update(part.tobytes() if isinstance(part, np.ndarray) else repr(part).encode())
    return digest.hexdigest()[:16]


_CONSTRAINT_FORMS = [{"enum": list(CONSTRAINTS)}, {"type": "object"}]
ConstraintList = Annotated[
    Any,
    PlainValidator(lambda given: list(map(_read_constraint, given if isinstance(given, list | tuple) else [given]))),
    PlainSerializer(lambda constraints: list(map(_write_constraint, constraints))),
    WithJsonSchema({"anyOf": [*_CONSTRAINT_FORMS, {"type": "array", "items": {"anyOf": _CONSTRAINT_FORMS}}]}),
]
Init = Annotated[
    Any,
    PlainValidator(_read_init),
    PlainSerializer(_write_init),
    WithJsonSchema({"anyOf": [{"enum": list(KINDS_OF_START)}, {"type": "string", "format": "path"}]}),
]
LossValue = Annotated[Any, PlainValidator(_read_loss), PlainSerializer(_write_loss), WithJsonSchema(_LOSS_FORMS)]
