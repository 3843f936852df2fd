"""Resolves `stream.method: auto` and the stream's other keys."""

from typing import Any

from hpctensor.config import StreamConfig
from hpctensor.config.stream import STREAM_KEYS
from hpctensor.errors import InputError
from hpctensor.streaming.basis import Basis
from hpctensor.streaming.gradient_steps import GradientSteps
from hpctensor.streaming.histories import History, ModelWindow, Rehearsal
from hpctensor.streaming.running_sums import RunningSums, can_be_summed
from hpctensor.streaming.updater import Updater

_SHORTEST_MEMORY, _ENTRIES_PER_UNKNOWN = 100, 20
_DEFAULTS: dict[str, dict[str, Any]] = {
    "running_sums": {},
    "rehearsal": {"window": 30, "steps": 20, "rate": 0.02},
    "online_gcp": {"window": 30, "steps": 20, "rate": 0.002, "decay": 1.0, "history_weight": 1.0},
    "online_sgd": {"steps": 20, "rate": 0.002},
}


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
