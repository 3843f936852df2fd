"""The keys of a configuration."""

from pathlib import Path
from typing import Annotated, Literal

from pydantic import BeforeValidator, Field, StrictBool

from hpctensor.config.fields import AutoCount, AutoDuration, Duration, Name, Strengths, expecting
from hpctensor.config.sources import Source
from hpctensor.config.stream import StreamConfig
from hpctensor.config.values import AutoLoss, ConstraintList, Init, LossValue
from hpctensor.config.yaml_text import as_yaml
from hpctensor.cp.ktensor import Ktensors
from hpctensor.options import Count, Keys, Number, Positive, Strength, Word
from hpctensor.parallel.ownership import Route
from hpctensor.solvers import SolverConfig
from hpctensor.tensor import mode_of

MAX_RANK = 1024

AutoStrengths = Annotated[Literal["auto"] | Strengths, expecting("auto, a number of 0 or more, or {mode: number}")]


class CheckpointConfig(Keys):
    every: Duration = Field(default=600.0, description="The time between two checkpoints.")
    path: Path | None = Field(
        default=None, description="The checkpoint file. By default, the output's name and .checkpoint."
    )


class TensorConfig(Source):
    loss: LossValue = Field(
        default=AutoLoss(),
        description="A cell's misfit. auto is poisson for counted rows, bernoulli for value: any, else gaussian.",
    )
    weight: Annotated[Literal["auto", "equal"] | Positive, expecting("auto, equal or a number above 0")] = Field(
        default="auto",
        description="The tensor's weight in the objective. auto goes by likelihood, and equal gives each an equal say.",
    )
    offsets: Annotated[
        Literal["auto"] | list[str] | dict[str, Strength], expecting("auto, a list of modes, or {mode: strength}")
    ] = Field(
        default="auto",
        description="The modes that get a term for each row, beside the components. auto goes by held-out cells.",
    )

    @property
    def given_offsets(self) -> dict[str, float]:
        """The modes that are named for offsets, each with the strength of its penalty. An open one counts as 0."""
        if isinstance(self.offsets, dict):
            return self.offsets
        return {} if self.offsets == "auto" else dict.fromkeys(self.offsets, 0.0)


class Config(Keys):
    rank: Annotated[Count, Field(le=MAX_RANK)] = Field(description="The number of components.")
    seed: Annotated[int, Number] = Field(
        default=0, description="The same seed gives the same start, on any number of processes."
    )
    output: Path | None = Field(default=None, description="The model file to write.")
    backend: Annotated[Literal["auto", "cpu", "gpu", "numpy"], Word] = Field(
        default="auto",
        description="Where to compute. auto is the CPU, and numpy is the slow reference.",
    )
    dtype: Annotated[Literal["float64", "float32"], Word] = Field(
        default="float64", description="The factors' precision. float32 halves their memory."
    )
    nonnegative: Annotated[bool | list[str], expecting("true, false or a list of modes")] = Field(
        default=False, description="Whether factors are kept at 0 or above: for all modes, or for those listed."
    )
    ridge: AutoStrengths = Field(
        default="auto",
        description="The strength of the penalty on squares, for all modes or for each. auto goes by held-out cells.",
    )
    shrink: AutoStrengths = Field(
        default="auto",
        description="The same for squares about each column's mean. auto is none where ridge is 0.",
    )
    prior: AutoStrengths = Field(
        default="auto",
        description="The events that a nonnegative model adds to each row, for all modes or for each. 0 is plain.",
    )
    l1: Strengths = Field(
        default=0.0, description="The strength of the penalty on absolute values: one number, or one for each mode."
    )
    constraints: dict[str, ConstraintList] = Field(
        default_factory=dict, description="For each mode, a constraint or a list of them."
    )
    private: Annotated[
        StrictBool | Annotated[Positive, Field(lt=1)] | None, expecting("true, false or a share below 1")
    ] = Field(
        default=None,
        description="Drops a component from each tensor in which it explains only noise, or less than this share.",
    )
    init: Init = Field(default="auto", description="How to start, or the path of a saved model to start from.")
    starts: AutoCount = Field(default="auto", description="How many starts to try.")
    exchange: Annotated[
        Literal["auto"] | Route | dict[str, Route], expecting("auto, allreduce, alltoallv, or {mode: one of those two}")
    ] = Field(default="auto", description="How processes exchange rows: for all modes, or for each.")
    solver: SolverConfig = Field(default=SolverConfig(), description="The method and its options.")
    checkpoint: Annotated[
        CheckpointConfig | None,
        BeforeValidator(lambda given: None if given is False else {} if given is True else given),
    ] = Field(default=CheckpointConfig(), description="When and where to write checkpoints. false writes none.")
    time_limit: AutoDuration = Field(
        default="auto",
        description="When to write a checkpoint and stop, as in 90min. auto is the end of the Slurm job.",
    )
    tensors: Annotated[dict[Name, TensorConfig], Field(min_length=1)] = Field(
        description="The tensors, by name. Modes with the same name are coupled."
    )
    stream: StreamConfig | None = Field(default=None, description="How slices are taken. Only streams read it.")

    @property
    def checkpoint_path(self) -> Path | None:
        if self.checkpoint is None:
            return None
        return self.checkpoint.path or (self.output and self.output.with_name(f"{self.output.name}.checkpoint"))

    @property
    def starts_from_model(self) -> bool:
        return isinstance(self.init, Path | Ktensors)

    @property
    def finer_modes(self) -> dict[str, str]:
        """For each mode that has `of`, the mode that it is made of."""
        uses = [use for tensor in self.tensors.values() for use in tensor.mode_keys.items()]
        return {mode_of(axis): keys.of for axis, keys in uses if keys.of}

    @property
    def inputs(self) -> list[Path]:
        return [path for tensor in self.tensors.values() for path in tensor.inputs]

    def plain(self) -> "Config":
        """The keys of a fit that needs no held-out cells: no penalty or offset is added, and tensors count alike."""
        tensors = {
            name: keys.model_copy(
                update={
                    "weight": "equal" if keys.weight == "auto" else keys.weight,
                    "loss": keys.loss.settled(),
                    "offsets": keys.given_offsets or [],
                }
            )
            for name, keys in self.tensors.items()
        }
        plain = {"ridge": 0.0, "shrink": 0.0, "prior": 0.0}
        return self.model_copy(
            update={key: value for key, value in plain.items() if getattr(self, key) == "auto"} | {"tensors": tensors}
        )

    def to_yaml(self) -> str:
        """Without the keys that belong to one job, and not to its result."""
        of_the_job = {"output", "checkpoint", "time_limit"}
        return as_yaml(self.model_dump(mode="json", by_alias=True, exclude_none=True, exclude=of_the_job))
