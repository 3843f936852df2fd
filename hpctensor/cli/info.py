"""hpctensor info"""

from pathlib import Path
from typing import Annotated

import typer

from hpctensor.cli.job import AsJson, Assignments, job, show, sources_of
from hpctensor.cli.text import dataset_text, summary_text
from hpctensor.errors import InputError


def info(
    source: Annotated[Path, typer.Argument(help="A tensor file, a model or a configuration.")],
    assignments: Assignments = None,
    as_json: AsJson = False,
) -> None:
    """Describe a tensor, a model, or the tensors of a configuration."""
    with job() as comm:
        from hpctensor.io.dataset import read_dataset
        from hpctensor.io.describe import describe
        from hpctensor.io.hdf5 import kind_of
        from hpctensor.io.result import read_summary
        from hpctensor.parallel.cores import threads_per_process

        with comm.agreement():
            summary = read_summary(source) if source.is_file() and kind_of(source) == "model" else None
        if summary is not None and assignments:
            raise InputError(f"{source} is a model, so --set would be ignored. Remove it.")
        if summary is not None:
            show(summary, summary_text, as_json, comm)
        else:
            dataset = read_dataset(sources_of(source, assignments, comm), comm, threads_per_process(comm))
            show(describe(dataset, comm), dataset_text, as_json, comm)
