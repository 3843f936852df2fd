"""The keys of a configuration."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationInfo,
    model_validator,
)

from hpctensor.config.stream import StreamConfig
from hpctensor.config.values import (
    AutoCount,
    AutoDuration,
    AutoPositive,
    Count,
    Duration,
    LossValue,
    Number,
    Positive,
    Strength,
    Strengths,
    Word,
    expecting,
)
from hpctensor.config.yaml_text import as_yaml
from hpctensor.io.sources import Name, Source
from hpctensor.objective.losses import Gaussian
from hpctensor.objective.sampling import Scheme
from hpctensor.parallel.ownership import Route

MAX_RANK = 1024

SOLVER_KEYS = {
    "lbfgs": {"memory", "zeros", "zero_samples"},
    "gauss_newton": set(),
    "als": set(),
    "adam": {"sampling", "nonzero_samples", "zero_samples", "epoch_steps", "rate"},
}
SOLVER_KEYS["sgd"] = SOLVER_KEYS["adam"]


def _read_init(given: Any, info: ValidationInfo) -> str | Path:
    if not isinstance(given, str | os.PathLike) or not str(given).strip():
        raise ValueError("give auto, marginals, random, or the path of a saved model")
    if (word := str(given).strip().lower()) in ("auto", "marginals", "random"):
        return word
    return (Path((info.context or {}).get("folder", ".")) / Path(given).expanduser()).absolute()


class CheckpointConfig(BaseModel):
    model_config = ConfigDict(extra="forbid")

    every: Duration = 600.0
    path: Path | None = None


class TensorConfig(Source):
    loss: LossValue = Gaussian()
    weight: AutoPositive = "auto"


class SolverConfig(BaseModel):
    """A key left as None is chosen from the data, if the method uses it."""

    model_config = ConfigDict(extra="forbid")

    method: Annotated[Literal["auto", "lbfgs", "gauss_newton", "als", "adam", "sgd"], Word] = "auto"
    max_iterations: Count = 500
    tolerance: Strength = 1e-6
    memory: Annotated[Count, Field(le=100)] | None = None
    zeros: Annotated[Literal["all", "sample"], Word] | None = None
    sampling: Annotated[Scheme, Word] | None = None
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

    rank: Annotated[Count, Field(le=MAX_RANK)]
    seed: Annotated[int, Number] = 0
    output: Path | None = None
    backend: Annotated[Literal["auto", "cpu", "gpu", "numpy"], Word] = "auto"
    dtype: Annotated[Literal["float64", "float32"], Word] = "float64"
    nonnegative: Annotated[bool | list[str], expecting("true, false or a list of modes")] = False
    ridge: Strengths = 0.0
    l1: Strengths = 0.0
    init: Annotated[Literal["auto", "marginals", "random"] | Path, BeforeValidator(_read_init)] = "auto"
    starts: AutoCount = "auto"
    exchange: Annotated[
        Literal["auto"] | Route | dict[str, Route],
        expecting("auto, allreduce, alltoallv, or {mode: one of those two}"),
    ] = "auto"
    solver: SolverConfig = SolverConfig()
    checkpoint: Annotated[
        CheckpointConfig | None,
        BeforeValidator(lambda given: None if given is False else {} if given is True else given),
    ] = CheckpointConfig()
    time_limit: AutoDuration = "auto"
    tensors: Annotated[dict[Name, TensorConfig], Field(min_length=1)]
    stream: StreamConfig | None = None

    @property
    def checkpoint_path(self) -> Path | None:
        if self.checkpoint is None:
            return None
        return self.checkpoint.path or (self.output and self.output.with_name(f"{self.output.name}.checkpoint"))

    @property
    def inputs(self) -> list[Path]:
        return [path for tensor in self.tensors.values() for path in tensor.inputs]

    def to_yaml(self) -> str:
        """Without the keys that belong to one job, and not to its result."""
        of_the_job = {"output", "checkpoint", "time_limit"}
        return as_yaml(self.model_dump(mode="json", by_alias=True, exclude_none=True, exclude=of_the_job))
