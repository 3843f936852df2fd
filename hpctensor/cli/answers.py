"""What `predict` and `project` share: a model in, and a table out."""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from hpctensor.errors import InputError

if TYPE_CHECKING:
    import polars as pl

    from hpctensor.ktensor import Ktensors
    from hpctensor.parallel.communicator import Communicator

ModelFile = Annotated[Path, typer.Argument(metavar="MODEL", help="A result file, or ktensor text.")]
Tensor = Annotated[str | None, typer.Option(help="The tensor that is meant, in a coupled model.")]
CsvOutput = Annotated[Path | None, typer.Option(help="A CSV file to write, in place of standard output.")]


@contextmanager
def open_model(
    path: Path, data: Path | None, output: Path | None, overwrite: bool, comm: "Communicator"
) -> Iterator["Ktensors"]:
    """Yields the model, with the output claimed for the block. Entering is collective."""
    from hpctensor.analysis.recorded import recorded_sources
    from hpctensor.cli.job import sources_of
    from hpctensor.fitting.request import is_configuration
    from hpctensor.io.files import check_compression, format_of
    from hpctensor.io.models import read_model
    from hpctensor.io.outputs import claimed_outputs
    from hpctensor.parallel.communicator import threads_per_process

    # Polars looks at this once, when it is imported.
    os.environ.setdefault("POLARS_MAX_THREADS", str(threads_per_process(comm)))
    with comm.agreement():
        model = read_model(path)
    inputs = [path, data] if data else [path]
    if output:
        others = sources_of(data, None, comm) if data and is_configuration(data) else {}
        sources = [*recorded_sources(model, {}, comm).values(), *others.values()]
        inputs += [file for source in sources for file in source.inputs]
        check_compression(output)
        if format_of(output) != "csv" or ".tsv" in output.name.lower():
            raise InputError(f"{output}: end the name in .csv, or .csv.gz to compress it.")
    with claimed_outputs([output] if output else [], inputs, overwrite, comm):
        yield model


def give(table: "pl.DataFrame", output: Path | None, as_json: bool, comm: "Communicator") -> None:
    """With --json, the table is an object with a list for each column. Collective; process 0 has the table."""
    import polars.selectors as columns

    from hpctensor.io.models import write_text
    from hpctensor.io.models.labelled_csv import csv_text

    if output:
        write_text(output, [csv_text(table) if comm.is_root else ""], comm)
    if not comm.is_root:
        return
    if as_json:
        print(json.dumps(table.cast({columns.temporal(): str}).to_dict(as_series=False)), flush=True)
    elif output:
        print(f"Saved {output}", flush=True)
    else:
        # Labels must not be able to steer a terminal.
        safe = table.with_columns(columns.string().str.replace_all(r"[\p{Cc}&&[^\t\n]]", "\ufffd"))
        print(csv_text(safe), end="", flush=True)
