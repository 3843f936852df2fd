"""Opens the checkpoint of a fit or a stream, and checks that the run is the same."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from hpctensor.backends.formulas import spell
from hpctensor.config import Config
from hpctensor.config.values import KINDS_OF_START, AutoLoss
from hpctensor.errors import InputError, argument
from hpctensor.io.checkpoint import read_record
from hpctensor.objective.losses import LOSSES
from hpctensor.parallel.communicator import Communicator
from hpctensor.problem.losses import with_default_losses
from hpctensor.runtime.migrations import migrated

# Where and on what a run takes place does not change its result. Nor does how its data were read.
_FREE_KEYS = {"output", "backend", "exchange", "checkpoint", "time_limit", "tensors"}


def read_checkpoint(config: Config, comm: Communicator) -> dict[str, Any] | None:
    """Returns the record of a run's checkpoint, in the current layout, or None if there is none. Collective."""
    path = config.checkpoint_path
    with comm.agreement():
        record = read_record(path) if comm.is_root and path and path.exists() else None
    record = comm.broadcast(record)
    return record and migrated(record)


def settled_config(
    config: Config, record: dict[str, Any] | None, comm: Communicator, streaming: bool = False
) -> Config:
    """Returns the keys under which a run begins or goes on, and refuses a checkpoint of other ones. Collective.

    A loss, a penalty, a weight or `init` that is `auto` takes the value that the checkpoint has, so that a run keeps
    the defaults that it began with.
    """
    if record is None:
        return with_default_losses(config, comm)
    stored = record["settings"]
    update = {
        key: stored[key] for key in ("ridge", "shrink", "prior") if getattr(config, key) == "auto" and key in stored
    }
    update |= {"init": stored["init"]} if config.init == "auto" and stored["init"] in KINDS_OF_START else {}
    update["tensors"] = dict(config.tensors)
    for name, keys in config.tensors.items():
        own = {"weight": stored.get(f"tensors.{name}.weight", "auto")} if keys.weight == "auto" else {}
        if isinstance(keys.loss, AutoLoss) and (loss := stored.get(f"tensors.{name}.loss")) in LOSSES:
            own["loss"] = LOSSES[loss]()
        update["tensors"][name] = keys.model_copy(update=own)
    config = with_default_losses(config.model_copy(update=update), comm)
    assert config.checkpoint_path is not None
    refuse_checkpoint(
        config.checkpoint_path, "other settings", settings_difference(stored, settings_of(config, streaming))
    )
    return config


def refuse_checkpoint(path: Path, kind: str, difference: str | None) -> None:
    if difference:
        raise InputError(
            f"{path} is the checkpoint of a run with {kind}: {difference}. "
            f"Undo the change to resume it, or pass {argument('restart', True)} to discard it."
        )


def settings_of(config: Config, streaming: bool = False) -> dict[str, Any]:
    settings = config.model_dump(mode="json", exclude=_FREE_KEYS | (set() if streaming else {"stream"}))
    for name, tensor in config.tensors.items():
        own = tensor.model_dump(mode="json", include={"loss", "weight"})
        own |= {"offsets": str(tensor.offsets)} if tensor.given_offsets else {}
        custom = {} if type(tensor.loss) in LOSSES.values() else {"loss": spell(tensor.loss.value)}
        settings[f"tensors.{name}"] = own | custom
    return dict(flattened(settings))


def settings_difference(stored: Mapping[str, Any], present: Mapping[str, Any]) -> str | None:
    for key in {**stored, **present}:
        if stored.get(key) != present.get(key):
            then, now = ("not set" if (value := side.get(key)) is None else value for side in (stored, present))
            return f"{key} was {then}, and is now {now}"
    return None


def flattened(settings: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in settings.items():
        yield from flattened(value, f"{prefix}{key}.") if isinstance(value, dict) else [(prefix + key, value)]
