"""The calls that Python users make."""

import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from hpctensor.analysis.recommendation import RankSelection
from hpctensor.config import Config
from hpctensor.config.request import load_config
from hpctensor.errors import InputError
from hpctensor.fitting.driver import Observer
from hpctensor.fitting.pipeline import run_fit
from hpctensor.fitting.resources import claimed_files, discard_checkpoint
from hpctensor.fitting.supervision import BATCH_SIGNALS, StopRequests
from hpctensor.io.models import read_model
from hpctensor.model import Model
from hpctensor.parallel.communicator import Communicator, job_of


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
    job = job_of(comm)
    with job.abort_on_fault():
        config = load_config(source, settings if rank is None else {"rank": rank, **settings}, job)
        stops = StopRequests()
        # With nowhere to put the work, a signal to end the program should simply end it.
        with stops.listening(*(BATCH_SIGNALS if config.output or config.checkpoint_path else ())):
            return fit_config(config, job, overwrite, restart, stops, progress or (lambda _: None))


def fit_config(
    config: Config, comm: Communicator, overwrite: bool, restart: bool, stops: StopRequests, observer: Observer
) -> Model:
    with claimed_files(config, overwrite, restart, comm) as record:
        model = Model(run_fit(config, record, stops, comm, observer), comm)
        if config.output:
            model.save(config.output)
        discard_checkpoint(config, comm)
    return model


def select_rank(
    source: Any,
    ranks: Iterable[int] = range(1, 11),
    *,
    comm: Any = None,
    progress: Observer | None = None,
    **settings: Any,
) -> RankSelection:
    """Judges each rank on held-out cells and by agreement between starts. Under MPI, every process must call it.

    The other arguments are those of `fit`. The result has `recommended`, `reason`, `trials` and `plot()`.
    """
    from hpctensor.analysis.selection import checked_ranks, try_ranks

    job = job_of(comm)
    with job.abort_on_fault():
        for key in settings.keys() & {"rank", "output"}:
            raise InputError(f"select_rank would ignore `{key}`. Remove it.")
        tried = checked_ranks(ranks)
        return try_ranks(
            load_config(source, {**settings, "rank": tried[-1]}, job), tried, job, progress or (lambda _: None)
        )


def load(path: str | os.PathLike) -> Model:
    """Reads a result file, or `ktensor` text. Each process that calls it gets the whole model."""
    return Model(read_model(Path(path)))
