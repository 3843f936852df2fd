"""The commands that say which components to trust and what lies behind them: stability, compare, row-fit, explain."""

from pathlib import Path
from typing import Annotated

import typer

from hpctensor.cli.analysis import CsvOutput, ModelFile, give, opened_model
from hpctensor.cli.job import AsJson, Assignments, Overwrite, job, parse_assignments
from hpctensor.errors import InputError

Data = Annotated[
    Path | None, typer.Argument(help="The data, as a file or a configuration. By default, what was fitted.")
]


def compare(
    source: ModelFile,
    other: Annotated[Path, typer.Argument(help="Another model.")],
    output: CsvOutput = None,
    overwrite: Overwrite = False,
    as_json: AsJson = False,
) -> None:
    """Pair the components of two models, whose rows are matched by label, and say how alike each pair is."""
    with (
        job() as comm,
        opened_model(source, None, output, overwrite, comm) as first,
        opened_model(other, None, output, overwrite, comm) as second,
    ):
        from hpctensor.analysis.comparison import comparison

        give(comparison(first, second), output, as_json, comm)


def row_fit(
    source: ModelFile,
    mode: Annotated[str, typer.Option(help="The mode whose rows are listed.")],
    data: Data = None,
    output: CsvOutput = None,
    assignments: Assignments = None,
    overwrite: Overwrite = False,
    as_json: AsJson = False,
) -> None:
    """Say how well a model explains each row of a mode, and how much each row weighs in it."""
    with job() as comm, opened_model(source, data, output, overwrite, comm) as model:
        from hpctensor.analysis import adequacy

        give(adequacy.row_fit(model, mode, data, parse_assignments(assignments), comm), output, as_json, comm)


def explain(
    source: ModelFile,
    data: Data = None,
    component: Annotated[int | None, typer.Option(help="The component, from 1.")] = None,
    at: Annotated[
        list[str] | None,
        typer.Option(metavar="MODE=LABEL", help="Look there alone. With no component, explain the anomaly there."),
    ] = None,
    count: Annotated[int, typer.Option(help="How many cells to list.")] = 20,
    rows: Annotated[int, typer.Option(help="List up to so many of the table's own rows for each cell.")] = 0,
    columns: Annotated[
        list[str] | None, typer.Option("--column", help="Another column of the table to show with its rows.")
    ] = None,
    tensor: Annotated[
        str | None, typer.Option(help="The tensor. By default, the first with the modes of --at.")
    ] = None,
    output: CsvOutput = None,
    assignments: Assignments = None,
    overwrite: Overwrite = False,
    as_json: AsJson = False,
) -> None:
    """List the cells, and the source rows, that a component accounts for most or that lie behind an anomaly."""
    with job() as comm, opened_model(source, data, output, overwrite, comm) as model:
        from hpctensor.analysis import explanation

        labels = {}
        for each in at or []:
            mode, equals, label = each.partition("=")
            if not equals or mode.strip() in labels:
                raise InputError(f"--at {each}: give one label for a mode, as in --at day=2023-02-23.")
            labels[mode.strip()] = label
        question = explanation.Question(component, count, labels, rows, columns or (), tensor)
        give(explanation.explain(model, question, data, parse_assignments(assignments), comm), output, as_json, comm)
