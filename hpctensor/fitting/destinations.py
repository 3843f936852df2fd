"""The files that a run will write."""

from hpctensor.config import Config
from hpctensor.errors import InputError
from hpctensor.io.atomic import check_writable, remove_leftovers
from hpctensor.io.models import model_paths
from hpctensor.parallel.communicator import Communicator


def claim_destinations(config: Config, may_replace_output: bool, restart: bool, comm: Communicator) -> None:
    """Refuses, before any work, an output or a checkpoint that could not be written. Collective."""
    with comm.agreement():
        if comm.is_root:
            _check(config, may_replace_output)
    if restart:
        discard_checkpoint(config, comm)


def discard_checkpoint(config: Config, comm: Communicator) -> None:
    if comm.is_root and (path := config.checkpoint_path):
        path.unlink(missing_ok=True)
        remove_leftovers(path)


def _check(config: Config, may_replace_output: bool) -> None:
    taken = [
        path.resolve() for tensor in config.tensors.values() for path in [*(tensor.path or []), *tensor.label_files]
    ]
    if "checkpoint" in config.model_fields_set and config.checkpoint and not config.checkpoint_path:
        raise InputError("checkpoint would be ignored, since there is no output. Give checkpoint.path, or an output.")
    outputs = model_paths(config.output, config.tensors) if config.output else []
    for path, may_replace in (*((output, may_replace_output) for output in outputs), (config.checkpoint_path, True)):
        if path and path.resolve() in taken:
            raise InputError(f"{path} is an input, or is named twice. Choose another name to write to.")
        if path:
            check_writable(path, may_replace)
            taken.append(path.resolve())
