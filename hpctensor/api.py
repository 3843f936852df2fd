"""The calls that Python users make."""

import os
from pathlib import Path
from typing import Any

from hpctensor.config import Config
from hpctensor.errors import InputError
from hpctensor.fitting.checkpoints import open_checkpoint
from hpctensor.fitting.driver import Observer
from hpctensor.fitting.interruptions import BATCH_SIGNALS, StopRequests
from hpctensor.fitting.pipeline import run_fit
from hpctensor.fitting.request import load_config
from hpctensor.io.atomic import check_writable, remove_leftovers
from hpctensor.io.models import model_paths, read_model
from hpctensor.model import Model
from hpctensor.parallel.communicator import Communicator, world


def fit(
    source: Any,
    rank: int | None = None,
    *,
    comm: Any = None,
    overwrite: bool = False,
    restart: bool = False,
    progress: Observer | None = None,
    **settings: Any,
) -> Model:
    """Fits a CP model. Under MPI, every process must call it.

    Args:
        source: a YAML configuration, the same content as a dict, a tensor file, an array or a `Share`.
        rank: the number of components.
        comm: an mpi4py communicator. By default, all the processes of the job.
        overwrite: whether the `output`, if there is one, may replace a file.
        restart: whether to discard a checkpoint, instead of resuming it.
        progress: called on every process with a `Progress`, at each stage and iteration.
        settings: any keys of the configuration, of its `solver`, or of its tensors, such as `loss`.

    Raises:
        InputError: on every process, for bad input or settings.
        Interrupted: on every process, if the fit was stopped and a checkpoint written.
    """
    job = world() if comm is None else Communicator(comm)
    with job.abort_on_fault():
        config = load_config(source, settings if rank is None else {"rank": rank, **settings}, job)
        stops = StopRequests()
        # With nowhere to put the work, a signal to end the program should simply end it.
        with stops.listening(*(BATCH_SIGNALS if config.output or config.checkpoint_path else ())):
            return fit_config(config, job, overwrite, restart, stops, progress or (lambda _: None))


def fit_config(
    config: Config, comm: Communicator, overwrite: bool, restart: bool, stops: StopRequests, observer: Observer
) -> Model:
    record = None if restart else open_checkpoint(config, comm)
    with comm.agreement():
        if comm.is_root:
            _check_destinations(config, may_replace_output=overwrite or record is not None)
            if restart:
                _discard_checkpoint(config)
    model = Model(run_fit(config, record, stops, comm, observer), comm)
    if config.output:
        model.save(config.output)
    if comm.is_root:
        _discard_checkpoint(config)
    return model


def _check_destinations(config: Config, may_replace_output: bool) -> None:
    taken = [path.resolve() for tensor in config.tensors.values() for path in tensor.path or []]
    if "checkpoint" in config.model_fields_set and config.checkpoint and not config.checkpoint_path:
        raise InputError("checkpoint would be ignored, since there is no output. Give checkpoint.path, or an output.")
    outputs = model_paths(config.output, config.tensors) if config.output else []
    for path, may_replace in (*((output, may_replace_output) for output in outputs), (config.checkpoint_path, True)):
        if path and path.resolve() in taken:
            raise InputError(f"{path} is an input, or is named twice. Choose another name to write to.")
        if path:
            check_writable(path, may_replace)
            taken.append(path.resolve())


def _discard_checkpoint(config: Config) -> None:
    if path := config.checkpoint_path:
        path.unlink(missing_ok=True)
        remove_leftovers(path)


def load(path: str | os.PathLike) -> Model:
    """Reads a result file, or `ktensor` text. Each process that calls it gets the whole model."""
    return Model(read_model(Path(path)))
