"""Ways to update a stream's factors from a slice, and the choice among them."""

from hpctensor.config import Config, StreamConfig
from hpctensor.config.stream import STREAM_METHODS
from hpctensor.errors import InputError
from hpctensor.streaming.methods.base import Updater
from hpctensor.streaming.methods.gradient_steps import OnlineGCP, OnlineSGD, Rehearsal
from hpctensor.streaming.methods.running_sums import RunningSums, can_be_summed
from hpctensor.streaming.model import StreamModel
from hpctensor.tensor import mode_of

UPDATERS: dict[str, type[Updater]] = {
    "running_sums": RunningSums,
    "rehearsal": Rehearsal,
    "online_gcp": OnlineGCP,
    "online_sgd": OnlineSGD,
}

_SHORTEST_MEMORY = 100
_ENTRIES_PER_UNKNOWN = 20
_FEWEST_WARMUP_SLICES = 10


def stream_settings(config: Config) -> StreamConfig:
    """Returns the keys under `stream` with the warm-up's length resolved. It refuses keys that a stream cannot heed."""
    if config.stream is None:
        raise InputError("stream.mode: this key is needed. Name the mode along which slices arrive, as in {mode: day}.")
    if config.exchange != "auto":
        raise InputError("exchange would be ignored, since a stream chooses how rows travel for each slice. Remove it.")
    if any(constraint.is_fixed for constraint in config.constraints.get(config.stream.mode, [])):
        raise InputError(f"constraints.{config.stream.mode}: the streamed mode cannot be fixed. Remove that.")
    for mode, constraints in config.constraints.items():
        for constraint in (each for each in constraints if each.together == "factor"):
            raise InputError(
                f"constraints.{mode}: {constraint.name} takes whole columns, and a stream updates a factor row by row. "
                "Remove it, or use `hpctensor fit`."
            )
    for name, source in config.tensors.items():
        modes = list(map(mode_of, source.table_modes or source.modes or []))
        if len(set(modes)) < len(modes):
            raise InputError(f"tensors.{name}: a stream cannot use one factor twice in a tensor. Use `hpctensor fit`.")
    if config.private:
        raise InputError("private: a stream cannot tell which tensors a component belongs to. Use `hpctensor fit`.")
    for mode in config.finer_modes:
        raise InputError(
            f"Mode {mode}: a stream cannot make one mode `of` another. Remove that, or use `hpctensor fit`."
        )
    for key in (key for key in ("shrink", "prior") if getattr(config, key) not in (0, "auto")):
        raise InputError(f"{key} is for fits, and a stream would ignore it. Remove it.")
    warmup = config.stream.warmup
    if warmup == 0 and not config.starts_from_model:
        raise InputError("stream.warmup: 0 needs a model to start from. Name one as init, or give 1 or more.")
    if warmup is None:
        warmup = 0 if config.starts_from_model else max(config.rank, _FEWEST_WARMUP_SLICES)
    return config.stream.model_copy(update={"warmup": warmup})


def resolve(given: StreamConfig, model: StreamModel, entries_per_slice: float) -> StreamConfig:
    """Returns the keys with the method and its defaults filled in.

    `auto` is the first method that suits the tensors and uses every key given. The default decay is 1 - 1/n, to one
    digit, where n slices hold enough entries for each unknown.
    """
    unsuited = [tensor.name for tensor in model.tensors if not can_be_summed(tensor)]
    if given.method == "running_sums" and unsuited:
        raise InputError(
            f"stream.method: running_sums cannot take tensor {unsuited[0]}. It is for losses of nonnegative models, "
            "and for least squares with few missing cells. Use auto."
        )
    methods = [method for method in STREAM_METHODS if not given.keys_ignored_by(method)]
    method = given.method if given.method != "auto" else next(m for m in methods if m != "running_sums" or not unsuited)
    unknowns = model.rank * sum(model.lengths[n] for n in model.spatial)
    memory = max(_SHORTEST_MEMORY, _ENTRIES_PER_UNKNOWN * unknowns / max(entries_per_slice, 1))
    decay = 1 - float(f"{1 / memory:.1g}")
    defaults = {key: decay if value is None else value for key, value in STREAM_METHODS[method].items()}
    return given.model_copy(update=defaults | given.model_dump(exclude_none=True) | {"method": method})
