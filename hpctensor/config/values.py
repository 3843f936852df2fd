"""The kinds of value that a configuration holds, as users write them."""

import copy
import dataclasses
import math
import re
from collections.abc import Mapping
from numbers import Real
from typing import Annotated, Any, Literal

from pydantic import (
    BeforeValidator,
    Field,
    PlainSerializer,
    PlainValidator,
    ValidationError,
    ValidatorFunctionWrapHandler,
    WithJsonSchema,
    WrapValidator,
)

from hpctensor.backends.formulas import spell
from hpctensor.io.durations import SECONDS, counted_in
from hpctensor.io.fields import Word as Word
from hpctensor.objective.loss import Loss
from hpctensor.objective.losses import LOSSES

_LOSS_NAME: dict[str, Any] = {"enum": list(LOSSES)}
_LOSS_WITH_PARAMETER = {"type": "object", "properties": {"name": _LOSS_NAME}, "required": ["name"]}
_LOSS_FORMS = {"anyOf": [_LOSS_NAME, _LOSS_WITH_PARAMETER | {"additionalProperties": {"type": "number"}}]}


def expecting(forms: str) -> WrapValidator:
    """One message for a key that takes several forms, where pydantic would give one for each."""

    def validate(given: Any, handler: ValidatorFunctionWrapHandler) -> Any:
        try:
            return handler(given)
        except ValidationError:
            raise ValueError(f"give {forms}, not {given!r}") from None

    return WrapValidator(validate)


def _not_a_truth_value(given: Any) -> Any:
    if isinstance(given, bool):
        raise ValueError(f"give a number, not {str(given).lower()}")
    return given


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
    if name not in LOSSES:
        raise ValueError(f"{given!r} is not a loss. Choose from {', '.join(LOSSES)}, or write {{name: huber, d: 2}}")
    known = [field.name for field in dataclasses.fields(LOSSES[name])] if dataclasses.is_dataclass(LOSSES[name]) else []
    for key, number in parameters.items():
        if key not in known or isinstance(number, bool) or not isinstance(number, Real) or not math.isfinite(number):
            raise ValueError(f"{name} takes {f'one parameter, the number {known[0]}' if known else 'no parameter'}")
    return LOSSES[name](**{key: float(number) for key, number in parameters.items()})


def _write_loss(loss: Loss) -> Any:
    if type(loss) not in LOSSES.values():
        return type(loss).__name__
    return {"name": loss.name, **dataclasses.asdict(loss)} if dataclasses.is_dataclass(loss) else loss.name


Number = BeforeValidator(_not_a_truth_value)
Count = Annotated[int, Field(gt=0, lt=2**63), Number]
Positive = Annotated[float, Field(gt=0, allow_inf_nan=False), Number]
Strength = Annotated[float, Field(ge=0, allow_inf_nan=False), Number]
Strengths = Annotated[Strength | dict[str, Strength], expecting("a number of 0 or more, or {mode: number}")]
AutoCount = Annotated[Literal["auto"] | Count, expecting("auto or a whole number above 0")]
AutoPositive = Annotated[Literal["auto"] | Positive, expecting("auto or a number above 0")]


def _read_duration(given: Any) -> float:
    if clock := re.fullmatch(r"(?:(\d+)-)?(\d+):(\d\d):(\d\d)", str(given).strip()):
        units = ("d", "h", "min", "s")
        return sum(float(count or 0) * SECONDS[unit] for count, unit in zip(clock.groups(), units, strict=True))
    if (seconds := counted_in(SECONDS, str(given))) is None:
        raise ValueError(f"give a duration such as 90s, 10min, 1.5h or 01:30:00, not {given!r}")
    return float(seconds)


Duration = Annotated[float, PlainValidator(_read_duration, json_schema_input_type=str)]
AutoDuration = Annotated[
    Any, PlainValidator(lambda given: given if given == "auto" else _read_duration(given), json_schema_input_type=str)
]
LossValue = Annotated[Any, PlainValidator(_read_loss), PlainSerializer(_write_loss), WithJsonSchema(_LOSS_FORMS)]
