"""The keys of a configuration."""

from pathlib import Path
from typing import Annotated, Literal

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
)

from hpctensor.config.stream import StreamConfig
from hpctensor.config.values import (
    AutoCount,
    AutoDuration,
    AutoPositive,
    ConstraintList,
    Duration,
    Init,
    LossValue,
    Strengths,
    expecting,
)
from hpctensor.config.yaml_text import as_yaml
from hpctensor.cp.ktensor import Ktensors
from hpctensor.io.sources import Name, Source
from hpctensor.objective.losses import Gaussian
from hpctensor.options import Count, Number, Word
from hpctensor.parallel.ownership import Route
from hpctensor.solvers import SolverConfig

MAX_RANK = 1024


class CheckpointConfig(BaseModel):
    model_config = ConfigDict(extra="forbid")

    every: Duration = 600.0
    path: Path | None = None


class TensorConfig(Source):
    loss: LossValue = Gaussian()
    weight: AutoPositive = "auto"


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
    constraints: dict[str, ConstraintList] = Field(default_factory=dict)
    init: Init = "auto"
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
    def starts_from_model(self) -> bool:
        return isinstance(self.init, Path | Ktensors)

    @property
    def inputs(self) -> list[Path]:
        return [path for tensor in self.tensors.values() for path in tensor.inputs]

    def to_yaml(self) -> str:
        """Without the keys that belong to one job, and not to its result."""
        of_the_job = {"output", "checkpoint", "time_limit"}
        return as_yaml(self.model_dump(mode="json", by_alias=True, exclude_none=True, exclude=of_the_job))
