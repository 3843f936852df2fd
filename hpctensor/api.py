"""The calls that Python users make."""

import os
from pathlib import Path
from typing import Any

from hpctensor.config import Config
from hpctensor.fitting.driver import Observer
from hpctensor.fitting.pipeline import run_fit
from hpctensor.fitting.request import load_config
from hpctensor.io.atomic import check_writable
from hpctensor.io.result import read_result
from hpctensor.model import Model
from hpctensor.parallel.communicator import Communicator, world


def fit(
    source: Any,
    rank: int | None = None,
    *,
    comm: Any = None,
    overwrite: bool = False,
    progress: Observer | None = None,
    **settings: Any,
) -> Model:
    """Fits a CP model. Under MPI, every process must call it.

    Args:
        source: a YAML configuration, the same content as a dict, a tensor file, an array or a `Share`.
        rank: the number of components.
        comm: an mpi4py communicator. By default, all the processes of the job.
        overwrite: whether the `output`, if there is one, may replace a file.
        progress: called on every process with a `Progress`, at each stage and iteration.
        settings: any keys of the configuration, of its `solver`, or of its tensors, such as `loss`.

    Raises:
        InputError: on every process, for bad input or settings.
    """
    job = world() if comm is None else Communicator(comm)
    with job.abort_on_fault():
        config = load_config(source, settings if rank is None else {"rank": rank, **settings}, job)
        return fit_config(config, job, overwrite, progress or (lambda _: None))


def fit_config(config: Config, comm: Communicator, overwrite: bool, observer: Observer) -> Model:
    with comm.agreement():
        if config.output and comm.is_root:
            check_writable(config.output, overwrite)
    model = Model(run_fit(config, comm, observer), comm)
    if config.output:
        model.save(config.output)
    return model


def load(path: str | os.PathLike) -> Model:
    """Reads a result file. Each process that calls it gets the whole model."""
    return Model(read_result(Path(path)))
