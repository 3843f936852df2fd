"""The commands that say which components to trust and what lies behind them: stability, compare, row-fit, explain."""

import os
from pathlib import Path
from typing import Annotated, Any

import typer

from hpctensor.cli.analysis import CsvOutput, ModelFile, Tensor, give, labels_of, opened_model, settings_of
from hpctensor.cli.console import progress_display
from hpctensor.cli.job import AsJson, Assignments, Backend, Overwrite, Seed, job, show
from hpctensor.cli.text import printable
from hpctensor.errors import InputError, reading
from hpctensor.words import counted

_FIRM, _NOISE = 0.9, 0.6

Data = Annotated[
    Path | None, typer.Argument(help="The data, as a file or a configuration. By default, what was fitted.")
]


def stability(
    source: ModelFile,
    data: Data = None,
    refits: Annotated[int, typer.Option(help="How many halves of the data to fit.")] = 6,
    tensor: Tensor = None,
    seed: Seed = None,
    backend: Backend = None,
    output: Annotated[Path | None, typer.Option(help="A result file to write, which leaves MODEL as it is.")] = None,
    assignments: Assignments = None,
    overwrite: Overwrite = False,
    as_json: AsJson = False,
) -> None:
    """Measure how well each component comes back in fits to random halves of the data, and store that in the model."""
    with job() as comm:
        from hpctensor.io.models.result import store_stability
        from hpctensor.io.outputs import claimed_outputs

        with comm.agreement():
            _check_target(source, output)
        # The claim comes before the reading, so that no other job's model is replaced by what was found of this one.
        in_place = [] if output else [source.resolve()]
        with (
            claimed_outputs(in_place, [], True, comm),
            opened_model(source, [data], output, overwrite, comm, is_table=False) as model,
        ):
            settings = settings_of(assignments, seed=seed, backend=backend)
            with progress_display(comm.is_root) as observer:
                found = model.stability(data, refits, tensor=tensor, progress=observer, **settings)
            described = zip(model.summary["components"], found.to_dicts(), strict=True)
            facts = {
                "components": [own | row for own, row in described],
                "refits": refits,
                "core_consistency": model.core_consistency(data, **settings),
                "output": str(output or source),
            }
            if output:
                model.save(output)
            with comm.agreement():
                for path in in_place if comm.is_root else []:
                    store_stability(path, model._content)
        show(facts, _stability_text, as_json, comm)


def _check_target(source: Path, output: Path | None) -> None:
    import h5py

    if output and output.suffix.lower() not in (".h5", ".hdf5"):
        raise InputError(f"{output}: only a result file holds stability. End the name in .h5.")
    with reading(source):
        if not output and source.stat() and not (h5py.is_hdf5(source) and os.access(source, os.W_OK)):
            raise InputError(f"{source} is no result file that can be changed. Name a new one, as in --output m.h5.")


def _stability_text(facts: dict[str, Any]) -> str:
    lines = ["component   share  stability"]
    for component in facts["components"]:
        leading = "; ".join(f"{mode} {labels[0]}" for mode, labels in component.get("top", {}).items() if labels)
        lines += ["{component:9}  {share:6.1%}  {stability:9.2f}  ".format(**component) + leading]
    values = [component["stability"] for component in facts["components"]]
    firm, noise = sum(value > _FIRM for value in values), sum(value < _NOISE for value in values)
    lines += [
        "",
        f"In {counted(facts['refits'], 'refit')}, {firm} of {len(values)} came back firmly (above {_FIRM}), "
        f"and {noise} did not (below {_NOISE}).",
    ]
    if facts["core_consistency"] is not None:
        lines += [f"Core consistency: {facts['core_consistency']:.1f} of 100."]
    return printable([*lines, f"Saved {facts['output']}"])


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
        opened_model(source, [], output, overwrite, comm) as first,
        opened_model(other, [], output, overwrite, comm) as second,
    ):
        from hpctensor.api import compare

        give(compare(first, second), output, as_json, comm)


def row_fit(
    source: ModelFile,
    mode: Annotated[str, typer.Option(help="The mode whose rows are listed.")],
    data: Data = None,
    tensor: Tensor = None,
    output: CsvOutput = None,
    assignments: Assignments = None,
    overwrite: Overwrite = False,
    as_json: AsJson = False,
) -> None:
    """Say how well a model explains each row of a mode, and how much each row weighs in it."""
    with job() as comm, opened_model(source, [data], output, overwrite, comm) as model:
        give(model.row_fit(mode, data, tensor, **settings_of(assignments)), output, as_json, comm)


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
    with job() as comm, opened_model(source, [data], output, overwrite, comm) as model:
        settings = settings_of(assignments)
        found = model.events(
            component, count, at=labels_of(at), rows=rows, columns=columns or (), data=data, tensor=tensor, **settings
        )
        give(found, output, as_json, comm)
