"""The files that a run will write."""

from contextlib import suppress
from pathlib import Path

from hpctensor.config import Config
from hpctensor.errors import InputError
from hpctensor.io.atomic import check_writable, remove_leftovers
from hpctensor.io.checkpoint import read_record
from hpctensor.io.models import is_model, model_paths
from hpctensor.io.outputs import check_not_an_input, with_matches
from hpctensor.parallel.communicator import Communicator


def claim_destinations(
    config: Config, may_replace_output: bool, restart: bool, comm: Communicator, reads_every_match: bool = True
) -> None:
    """Refuses, before any work, an output or a checkpoint that could not be written. Collective.

    A stream that follows files does not read every match of a pattern: it passes over those that it wrote.
    """
    with comm.agreement():
        if comm.is_root:
            has_own_files = not reads_every_match and _has_run_before(config)
            _check(config, config.inputs if has_own_files else with_matches(config.inputs), may_replace_output)
    if restart:
        discard_checkpoint(config, comm)


def discard_checkpoint(config: Config, comm: Communicator) -> None:
    if comm.is_root and (path := config.checkpoint_path):
        path.unlink(missing_ok=True)
        remove_leftovers(path)


def _has_run_before(config: Config) -> bool:
    if config.checkpoint_path and config.checkpoint_path.exists():
        with suppress(InputError):
            return "stream" in read_record(config.checkpoint_path)
        return False
    return bool(config.output and is_model(config.output))


def _check(config: Config, inputs: list[Path], may_replace_output: bool) -> None:
    checkpoint = config.checkpoint_path
    if "checkpoint" in config.model_fields_set and config.checkpoint and not checkpoint:
        raise InputError("checkpoint would be ignored, since there is no output. Give checkpoint.path, or an output.")
    outputs = model_paths(config.output, config.tensors) if config.output else []
    for output in outputs:
        check_not_an_input(output, inputs)
        check_writable(output, may_replace_output)
    if checkpoint:
        if checkpoint.resolve() in (output.resolve() for output in outputs):
            raise InputError(f"{checkpoint} is named twice, as the output and the checkpoint. Rename one.")
        check_not_an_input(checkpoint, inputs)
        check_writable(checkpoint, overwrite=True)
