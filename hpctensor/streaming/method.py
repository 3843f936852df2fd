"""Resolves `stream.method: auto` and the stream's other keys."""

from pathlib import Path
from typing import Any

from hpctensor.config import Config, StreamConfig
from hpctensor.config.stream import STREAM_KEYS
from hpctensor.errors import InputError
from hpctensor.streaming.basis import Basis
from hpctensor.streaming.gradient_steps import GradientSteps
from hpctensor.streaming.histories import History, ModelWindow, Rehearsal
from hpctensor.streaming.running_sums import RunningSums, can_be_summed
from hpctensor.streaming.updater import Updater

_SHORTEST_MEMORY, _ENTRIES_PER_UNKNOWN = 100, 20
_FEWEST_WARMUP_SLICES = 10
_DEFAULTS: dict[str, dict[str, Any]] = {
    "running_sums": {},
    "rehearsal": {"window": 30, "steps": 20, "rate": 0.02},
    "online_gcp": {"window": 30, "steps": 20, "rate": 0.002, "decay": 1.0, "history_weight": 1.0},
    "online_sgd": {"steps": 20, "rate": 0.002},
}


def stream_settings(config: Config) -> StreamConfig:
    if config.stream is None:
        raise InputError("stream.mode: this key is needed. Name the mode along which slices arrive, as in {mode: day}.")
    for key in ("ridge", "l1"):
        if isinstance(getattr(config, key), dict):
            raise InputError(f"{key}: a stream takes one number for all the modes.")
    if config.exchange != "auto":
        raise InputError("exchange would be ignored, since in a stream every process holds the factors. Remove it.")
    warmup, is_saved = config.stream.warmup, isinstance(config.init, Path)
    if warmup == 0 and not is_saved:
        raise InputError("stream.warmup: 0 needs a model to start from. Name one as init, or give 1 or more.")
    if warmup is None:
        warmup = 0 if is_saved else max(config.rank, _FEWEST_WARMUP_SLICES)
    return config.stream.model_copy(update={"warmup": warmup})


def resolve(given: StreamConfig, basis: Basis, entries_per_slice: float) -> StreamConfig:
    """`auto` is the first method that suits the tensors and uses every key given."""
    unsuited = [member.name for member in basis.members.values() if not can_be_summed(member)]
    if given.method == "running_sums" and unsuited:
        raise InputError(
            f"stream.method: running_sums cannot take tensor {unsuited[0]}. It is for losses of nonnegative models, "
            "and for least squares with few missing cells. Use auto."
        )
    methods = [method for method in STREAM_KEYS if not given.keys_ignored_by(method)]
    method = given.method if given.method != "auto" else next(m for m in methods if m != "running_sums" or not unsuited)
    unknowns = sum(factor.size for factor in basis.factors.values())
    memory = max(_SHORTEST_MEMORY, _ENTRIES_PER_UNKNOWN * unknowns / max(entries_per_slice, 1))
    defaults = {"decay": 1 - float(f"{1 / memory:.1g}")} if "decay" in STREAM_KEYS[method] else {}
    return given.model_copy(
        update=defaults | _DEFAULTS[method] | given.model_dump(exclude_none=True) | {"method": method}
    )


def make_updater(settings: StreamConfig, basis: Basis, key: int) -> Updater:
    keys = settings.model_dump()
    if settings.method == "running_sums":
        return RunningSums(basis, keys["decay"])
    history = History()
    if settings.method == "rehearsal":
        history = Rehearsal(basis, keys["window"], keys["decay"], key)
    elif settings.method == "online_gcp":
        history = ModelWindow(basis, keys["window"], keys["decay"], key, keys["history_weight"])
    return GradientSteps(basis, history, keys["steps"], keys["rate"])
