"""The configuration of a run: its keys, and reading it from YAML."""

import copy
import dataclasses
import io
import math
import re
from collections.abc import Mapping
from numbers import Real
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    PlainSerializer,
    PlainValidator,
    ValidationError,
    ValidatorFunctionWrapHandler,
    WrapValidator,
    model_validator,
)
from ruamel.yaml import YAML, YAMLError

from hpctensor.backends.formulas import spell
from hpctensor.errors import InputError
from hpctensor.io.sources import Name, Source
from hpctensor.objective.loss import Loss
from hpctensor.objective.losses import LOSSES, Gaussian
from hpctensor.objective.sampling import Scheme
from hpctensor.parallel.ownership import Route

_SECONDS = {"d": 86_400, "h": 3600, "min": 60, "s": 1}

SOLVER_KEYS = {
    "lbfgs": {"memory", "zeros", "zero_samples"},
    "als": set(),
    "adam": {"sampling", "nonzero_samples", "zero_samples", "epoch_steps", "rate"},
}
SOLVER_KEYS["sgd"] = SOLVER_KEYS["adam"]


def _expecting(forms: str) -> WrapValidator:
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


_Number = BeforeValidator(_not_a_truth_value)
Count = Annotated[int, Field(gt=0), _Number]
Positive = Annotated[float, Field(gt=0, allow_inf_nan=False), _Number]
Strength = Annotated[float, Field(ge=0, allow_inf_nan=False), _Number]
Strengths = Annotated[Strength | dict[str, Strength], _expecting("a number of 0 or more, or {mode: number}")]
AutoCount = Annotated[Literal["auto"] | Count, _expecting("auto or a whole number above 0")]
AutoPositive = Annotated[Literal["auto"] | Positive, _expecting("auto or a number above 0")]


def _read_duration(given: Any) -> float:
    match = re.fullmatch(r"(\d+(?:\.\d+)?) ?(s|min|h|d)|(?:(\d+)-)?(\d+):(\d\d):(\d\d)", str(given).strip().lower())
    if not match:
        raise ValueError(f"give a duration such as 90s, 10min, 1.5h or 01:30:00, not {given!r}")
    if match[2]:
        return float(match[1]) * _SECONDS[match[2]]
    return sum(float(count or 0) * _SECONDS[unit] for count, unit in zip(match.groups()[2:], _SECONDS, strict=True))


class CheckpointConfig(BaseModel):
    model_config = ConfigDict(extra="forbid")

    every: Annotated[float, PlainValidator(_read_duration)] = 600.0
    path: Path | None = None


class TensorConfig(Source):
    loss: Annotated[Any, PlainValidator(_read_loss), PlainSerializer(_write_loss)] = Gaussian()
    weight: AutoPositive = "auto"


class SolverConfig(BaseModel):
    """A key left as None is chosen from the data, if the method uses it."""

    model_config = ConfigDict(extra="forbid")

    method: Literal["auto", "lbfgs", "als", "adam", "sgd"] = "auto"
    max_iterations: Count = 500
    tolerance: Strength = 1e-6
    memory: Annotated[Count, Field(le=100)] | None = None
    zeros: Literal["all", "sample"] | None = None
    sampling: Scheme | None = None
    nonzero_samples: Annotated[Count, Field(le=10**9)] | None = None
    zero_samples: Annotated[Count, Field(le=10**9)] | None = None
    epoch_steps: Count | None = None
    rate: Positive | None = None

    @model_validator(mode="before")
    @classmethod
    def _drop_auto(cls, given: Any) -> Any:
        optional = set().union(*SOLVER_KEYS.values())
        if isinstance(given, Mapping):
            return {key: value for key, value in given.items() if not (key in optional and value == "auto")}
        return given

    @model_validator(mode="after")
    def _refuse_ignored_keys(self) -> "SolverConfig":
        if self.method != "auto" and (ignored := self.keys_ignored_by(self.method)):
            raise ValueError(f"method {self.method} would ignore solver.{ignored[0]}. Remove it")
        return self

    def keys_ignored_by(self, method: str) -> list[str]:
        others = set().union(*SOLVER_KEYS.values()) - SOLVER_KEYS[method]
        return sorted(key for key in others if getattr(self, key) is not None)


class Config(BaseModel):
    model_config = ConfigDict(extra="forbid")

    rank: Count
    seed: Annotated[int, _Number] = 0
    output: Path | None = None
    backend: Literal["auto", "cpu", "gpu", "numpy"] = "auto"
    dtype: Literal["float64", "float32"] = "float64"
    nonnegative: Annotated[bool | list[str], _expecting("true, false or a list of modes")] = False
    ridge: Strengths = 0.0
    l1: Strengths = 0.0
    init: Literal["auto", "marginals", "random"] = "auto"
    starts: AutoCount = "auto"
    exchange: Annotated[
        Literal["auto"] | Route | dict[str, Route],
        _expecting("auto, allreduce, alltoallv, or {mode: one of those two}"),
    ] = "auto"
    solver: SolverConfig = SolverConfig()
    checkpoint: Annotated[
        CheckpointConfig | None,
        BeforeValidator(lambda given: None if given is False else {} if given is True else given),
    ] = CheckpointConfig()
    time_limit: Annotated[Any, PlainValidator(lambda given: given if given == "auto" else _read_duration(given))] = (
        "auto"
    )
    tensors: Annotated[dict[Name, TensorConfig], Field(min_length=1)]

    @property
    def checkpoint_path(self) -> Path | None:
        if self.checkpoint is None:
            return None
        return self.checkpoint.path or (self.output and self.output.with_name(f"{self.output.name}.checkpoint"))

    def to_yaml(self) -> str:
        """Without the keys that belong to one job, and not to its result."""
        yaml, text = YAML(typ="safe"), io.StringIO()
        yaml.sort_base_mapping_type_on_output = False  # type: ignore[assignment]
        yaml.dump(
            self.model_dump(
                mode="json", by_alias=True, exclude_none=True, exclude={"output", "checkpoint", "time_limit"}
            ),
            text,
        )
        return text.getvalue()


def read_yaml(text: str | bytes, origin: str) -> Any:
    try:
        return YAML(typ="safe", pure=True).load(text)
    except (YAMLError, ValueError) as error:
        mark = getattr(error, "problem_mark", None)
        problem = str(getattr(error, "problem", None) or error).split(" with value")[0]
        raise InputError(f"{origin}{f', line {mark.line + 1}' if mark else ''}: {problem}. Correct the YAML.") from None


def validate(content: Mapping[str, Any], folder: Path, origin: str) -> Config:
    """Paths start at `folder`. `origin` names the configuration in messages."""
    try:
        config = Config.model_validate(content, context={"folder": folder})
    except ValidationError as error:
        # A misspelt key is also a missing one, and the misspelling is the more useful to hear of.
        first = min(error.errors(), key=lambda mistake: mistake["type"] != "extra_forbidden")
        key = ".".join(str(part) for part in first["loc"] if part != "[key]")
        known = {
            "extra_forbidden": "there is no such key. Remove it, or correct its spelling",
            "model_type": "give a mapping of keys to values",
            "missing": "this key is needed. Add it",
        }
        message = known.get(first["type"], first["msg"].removeprefix("Value error, "))
        raise InputError(f"{origin}: {key}: {message.rstrip('.')}.") from None
    config.output = config.output and folder / config.output.expanduser()
    if config.checkpoint and config.checkpoint.path:
        config.checkpoint.path = folder / config.checkpoint.path.expanduser()
    return config
