"""hpctensor info"""

from pathlib import Path
from typing import Annotated, Any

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
        from hpctensor.io.describe import describe, describe_model
        from hpctensor.io.models import IMPORTED, is_model
        from hpctensor.parallel.communicator import threads_per_process

        with comm.agreement():
            summary = describe_model(source) if comm.is_root and is_model(source) else None
        summary = comm.broadcast(summary)
        if summary is None:
            dataset = read_dataset(sources_of(source, assignments, comm), comm, threads_per_process(comm))
            show(describe(dataset, comm), dataset_text, as_json, comm)
        elif assignments:
            raise InputError(f"{source} is a model, so --set would be ignored. Remove it.")
        else:
            show(summary, _imported_text if summary["status"] == IMPORTED else summary_text, as_json, comm)


def _imported_text(summary: dict[str, Any]) -> str:
    [tensor] = summary["tensors"].values()
    shape = " x ".join(f"{rows:,}" for rows in tensor["shape"])
    weights = ", ".join(f"{weight:.6g}" for weight in tensor["weights"])
    return f"A model of rank {summary['rank']} for a tensor of {shape}, from ktensor text\n  weights {weights}"
