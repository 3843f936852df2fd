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
    """Ten minutes by default."""
    path: Path | None = Field(
        default=None, description="The checkpoint file. By default, the output's name and .checkpoint."
    )
    """Its folder has to exist."""


class TensorConfig(Source):
    loss: LossValue = Field(
        default=AutoLoss(),
        description="A cell's misfit. auto is poisson for counted rows, bernoulli for value: any, else gaussian.",
    )
    """A parameter goes in a mapping, as in `{name: huber, d: 2}`. `auto` is also `gaussian` if a key asks for what only
    that or signed factors allow: `als` or `gauss_newton`, `nonnegative` for fewer than all modes, `shrink`,
    `orthogonal`, a negative bound, a constraint from Python, or a start that is signed or was fitted by least squares.
    """
    weight: Annotated[Literal["auto", "equal"] | Positive, expecting("auto, equal or a number above 0")] = Field(
        default="auto",
        description="The tensor's weight in the objective. auto goes by likelihood, and equal gives each an equal say.",
    )
    """Under `auto` it is one over the noise in held-out cells, and 1 for the tensor with the most values. Under `equal`
    it is one over the deviance of a constant model, which for `gaussian` and `huber` is the model zero. Each tensor
    then adds about 1 to the objective at most, and penalties should be sized to that."""
    offsets: Annotated[
        Literal["auto"] | list[str] | dict[str, Strength], expecting("auto, a list of modes, or {mode: strength}")
    ] = Field(
        default="auto",
        description="The modes that get a term for each row, beside the components. auto goes by held-out cells.",
    )
    """`[]` is none, and `{mode: strength}` adds the penalty strength * sum((offset - mean)^2). For a list, held-out
    cells choose the strengths, which are 0 if the fit holds out none. `auto` takes the offsets of a model in `init`.
    Otherwise it tries them only in a fit that holds out cells, and not in a tensor whose factors are all nonnegative, a
    lone complete tensor under least squares, or one under least squares or Huber that is mostly unlisted zeros. A mode
    that a tensor uses twice takes no offset, and `als`, `gauss_newton` and streams refuse them."""

    @property
    def given_offsets(self) -> dict[str, float]:
        """The modes that are named for offsets, each with the strength of its penalty. An open one counts as 0."""
        if isinstance(self.offsets, dict):
            return self.offsets
        return {} if self.offsets == "auto" else dict.fromkeys(self.offsets, 0.0)


class Config(Keys):
    rank: Annotated[Count, Field(le=MAX_RANK)] = Field(description="The number of components.")
    """It is at most 1,024."""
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
    """Losses, Gram matrices and dot products add up in float64 either way. The data's largest value must lie within
    1e-77 to 1e77, or for float32 2e-10 to 4e9."""
    nonnegative: Annotated[bool | list[str], expecting("true, false or a list of modes")] = Field(
        default=False, description="Whether factors are kept at 0 or above: for all modes, or for those listed."
    )
    ridge: AutoStrengths = Field(
        default="auto",
        description="The strength of the penalty on squares, for all modes or for each. auto goes by held-out cells.",
    )
    """A mapping leaves the other modes at `auto`. A key that is given for a mode replaces only that key on that mode.
    """
    shrink: AutoStrengths = Field(
        default="auto",
        description="The same for squares about each column's mean. auto is none where ridge is 0.",
    )
    prior: AutoStrengths = Field(
        default="auto",
        description="The events that a nonnegative model adds to each row, for all modes or for each. 0 is plain.",
    )
    """A positive mode with `l1` or a bound gets no automatic prior, which would rule out its zeros."""
    l1: Strengths = Field(
        default=0.0, description="The strength of the penalty on absolute values: one number, or one for each mode."
    )
    """It gives exact zeros under every loss, except that signed factors under `adam` and `sgd` get entries near zero.
    """
    constraints: dict[str, ConstraintList] = Field(
        default_factory=dict, description="For each mode, a constraint or a list of them."
    )
    """A mode takes only one of `total_variation`, `unimodal`, `{simplex: rows}`, `group_l1`, `orthogonal` and a prox
    from Python. `smooth`, `total_variation` and `unimodal` need labels that are numbers, times or bins. A `fixed`
    mode's columns come back with unit norm, perhaps in another order and with another sign. Penalties on it have no
    effect, and a label that `init` lacks is refused."""
    private: Annotated[
        StrictBool | Annotated[Positive, Field(lt=1)] | None, expecting("true, false or a share below 1")
    ] = Field(
        default=None,
        description="Drops a component from each tensor in which it explains only noise, or less than this share.",
    )
    """A component's weight there is then exactly 0, as are its columns in that tensor's own modes. The trials about
    double the passes."""
    init: Init = Field(default="auto", description="How to start, or the path of a saved model to start from.")
    """`auto` is `mixed`: every second start ignores the data's marginal sums, and most starts of a completion are
    spectral. `marginals` are random factors whose rows follow those sums, and `random` are uniform ones.

    A saved model needs the same rank. Its tensors and modes are matched by name, or a lone tensor's by position, and
    its rows by label. Rows that it lacks start small and random. `ktensor` text goes by position, as do the pyttb and
    TensorLy models and the matrices that Python may give. Modes that those leave out start as under `marginals`.
    """
    starts: AutoCount = Field(default="auto", description="How many starts to try.")
    """`auto` is 2, or 4 for least squares with most cells missing, or 1 from a given model. With 1, no component is
    replaced."""
    exchange: Annotated[
        Literal["auto"] | Route | dict[str, Route], expecting("auto, allreduce, alltoallv, or {mode: one of those two}")
    ] = Field(default="auto", description="How processes exchange rows: for all modes, or for each.")
    """Under `allreduce` every process holds a copy of the factor. `auto` takes `alltoallv` for long, thinly touched
    modes."""
    solver: SolverConfig = Field(default=SolverConfig(), description="The method and its options.")
    checkpoint: Annotated[
        CheckpointConfig | None,
        BeforeValidator(lambda given: None if given is False else {} if given is True else given),
    ] = Field(default=CheckpointConfig(), description="When and where to write checkpoints. false writes none.")
    time_limit: AutoDuration = Field(
        default="auto",
        description="When to write a checkpoint and stop, as in 90min. auto is the end of the Slurm job.",
    )
    """It counts from the start of the command, and leaves twice the time that the last checkpoint took. `auto` also
    leaves a tenth of the job, or two minutes if that is less. It reads `SLURM_JOB_END_TIME`, or before Slurm 23.02 asks
    `squeue`."""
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
