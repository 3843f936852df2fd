"""hpctensor project"""

import sys
from pathlib import Path
from typing import Annotated

import typer

from hpctensor.cli.answers import CsvOutput, ModelFile, Tensor, give, open_model
from hpctensor.cli.job import AsJson, Assignments, Overwrite, job, parse_assignments
from hpctensor.cli.text import printable


def project(
    source: ModelFile,
    data: Annotated[
        Path | None,
        typer.Argument(help="A file like the one that was fitted, or a configuration. By default, that one."),
    ] = None,
    mode: Annotated[str | None, typer.Option(help="The mode that has the new rows. After a stream, its mode.")] = None,
    tensor: Tensor = None,
    output: CsvOutput = None,
    assignments: Assignments = None,
    overwrite: Overwrite = False,
    as_json: AsJson = False,
) -> None:
    """Find factor rows for new data, with a model's other modes held fixed."""
    with job() as comm, open_model(source, data, output, overwrite, comm) as model:
        from hpctensor.analysis import projection
        from hpctensor.cli.progress import progress_display
        from hpctensor.io.models.labelled_csv import labelled_frame

        settings = parse_assignments(assignments)
        with progress_display(comm.is_root) as observer:
            found = projection.project(model, data, mode, tensor, settings, comm, observer)
        notes = [
            f"{name}: left out " + ", ".join(f"{count:,} {cause}" for cause, count in causes.items())
            for name, causes in found.left_out.items()
        ]
        notes += [f"The rows are approximate: the status is {found.status}."] * (found.status != "converged")
        if notes and comm.is_root:
            print(printable(notes), file=sys.stderr, flush=True)
        give(labelled_frame(found.mode, found.labels, found.rows), output, as_json, comm)
