"""hpctensor predict"""

from pathlib import Path
from typing import Annotated

import typer

from hpctensor.cli.answers import CsvOutput, ModelFile, Tensor, give, open_model
from hpctensor.cli.job import AsJson, Assignments, Overwrite, job, parse_assignments

_WORST_BY_DEFAULT = 20


def predict(
    source: ModelFile,
    cells: Annotated[
        Path | None, typer.Argument(help="A table of labels, or a .tns file of indices. With --worst, other data.")
    ] = None,
    worst: Annotated[
        int | None, typer.Option(help="List so many observed cells that the model explains worst. With no CELLS, 20.")
    ] = None,
    tensor: Tensor = None,
    output: CsvOutput = None,
    assignments: Assignments = None,
    overwrite: Overwrite = False,
    as_json: AsJson = False,
) -> None:
    """Give a model's values at some cells, or the observed cells that it explains worst."""
    with job() as comm, open_model(source, cells, output, overwrite, comm) as model:
        settings = parse_assignments(assignments)
        if cells is None or worst is not None:
            from hpctensor.analysis.misfits import worst_cells

            table = worst_cells(model, cells, _WORST_BY_DEFAULT if worst is None else worst, tensor, settings, comm)
        else:
            from hpctensor.analysis.prediction import predictions

            table = predictions(model, cells, tensor, settings, comm)
        give(table, output, as_json, comm)
