"""The commands that ask questions of data or a model: ranks, values, scores, new rows, forecasts and anomalies."""

import json
import os
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, NamedTuple

import typer

from hpctensor.cli.console import progress_display
from hpctensor.cli.job import (
    AsJson,
    Assignments,
    Backend,
    LossName,
    Overwrite,
    Seed,
    job,
    parse_assignments,
    parse_ranges,
    refuse_options,
    show,
    sources_of,
)
from hpctensor.cli.text import forecast_text, printable
from hpctensor.errors import InputError

if TYPE_CHECKING:
    import polars as pl

    from hpctensor.model import Model
    from hpctensor.parallel.communicator import Communicator

_WORST_BY_DEFAULT = 20
# Those of the methods of `Model`, which a key of the same name would be taken for.
_ARGUMENTS = {
    "self",
    "data",
    "tensor",
    "mode",
    "count",
    "given",
    "exclude",
    "units",
    "fdr",
    "refits",
    "progress",
    "component",
    "at",
    "rows",
    "columns",
}

ModelFile = Annotated[Path, typer.Argument(metavar="MODEL", help="A result file, or ktensor text.")]
Tensor = Annotated[str | None, typer.Option(help="The tensor that is meant, in a coupled model.")]
Units = Annotated[
    str, typer.Option(help="model, or data for probabilities and means, with any standardization undone.")
]
CsvOutput = Annotated[Path | None, typer.Option(help="A CSV file to write, in place of standard output.")]


def select_rank(
    source: Annotated[Path, typer.Argument(help="A YAML configuration, or a tensor file.")],
    ranks: Annotated[str, typer.Option(help="As in 2:20, with both ends; 5:50:5, with a step; or 2,4,8.")] = "1:10",
    loss: LossName = None,
    seed: Seed = None,
    backend: Backend = None,
    output: Annotated[
        Path | None, typer.Option(help="The plot, as .png or .pdf. By default, NAME.ranks.png here.")
    ] = None,
    assignments: Assignments = None,
    overwrite: Overwrite = False,
    as_json: AsJson = False,
) -> None:
    """Fit several ranks, judge each on held-out cells and by agreement between starts, and recommend one."""
    with job() as comm:
        from dataclasses import asdict

        from hpctensor.analysis.selection import checked_ranks, try_ranks
        from hpctensor.config.request import load_config
        from hpctensor.io.files import stem_of
        from hpctensor.io.outputs import claimed_outputs, whole_file

        tried, output = checked_ranks(parse_ranges(ranks, "--ranks")), output or Path(f"{stem_of(source)}.ranks.png")
        settings = parse_assignments(assignments, loss=loss, seed=seed, backend=backend)
        if "rank" in settings:
            raise InputError("--set rank would be ignored. Give --ranks.")
        config = load_config(source, settings | {"rank": tried[-1]}, comm)
        if output.suffix.lower() not in (".png", ".pdf"):
            raise InputError(f"{output}: end the plot's name in .png or .pdf.")
        with claimed_outputs([output], [source, *config.inputs], overwrite, comm):
            with progress_display(comm.is_root) as observer:
                selection = try_ranks(config, tried, comm, observer)
            with comm.agreement():
                if comm.is_root:
                    with whole_file(output) as temporary:
                        selection.plot().savefig(temporary, format=output.suffix.lower()[1:])
        show({**asdict(selection), "output": str(output)}, _trials_text, as_json, comm)


def _trials_text(facts: dict[str, Any]) -> str:
    lines = ["rank  held-out loss  fitted loss  match score"]
    for trial in facts["trials"]:
        notes = [f"{flaw} {_some(trial[flaw])}" for flaw in ("degenerate", "duplicated", "empty") if trial[flaw]]
        notes += ["recommended"] * (trial["rank"] == facts["recommended"])
        figures = "{rank:4}  {held_out_loss:#13.4g}  {training_loss:#11.4g}  {match_score:11.3f}".format(**trial)
        lines.append(f"{figures}  {'; '.join(notes)}".rstrip())
    held_out = f"{sum(facts['held_out_cells'].values()):,} cells were held out"
    return "\n".join(
        [
            *lines,
            f"A loss is the share that is left unexplained; {held_out}.",
            "",
            f"Recommended rank: {facts['recommended']}. {facts['reason']}",
            f"Saved {facts['output']}",
        ]
    )


def _some(components: list[Any]) -> str:
    shown = [" and ".join(map(str, each)) if isinstance(each, list) else str(each) for each in components[:3]]
    return ", ".join(shown + ["..."] * (len(components) > 3))


def predict(
    context: typer.Context,
    source: ModelFile,
    cells: Annotated[
        Path | None, typer.Argument(help="A table of labels, or a .tns file of indices. With --worst, other data.")
    ] = None,
    worst: Annotated[
        int | None, typer.Option(help="List so many observed cells that the model explains worst. With no CELLS, 20.")
    ] = None,
    tensor: Tensor = None,
    units: Units = "model",
    unknown: Annotated[str, typer.Option(help="refuse a label that the model lacks, or give nan for it.")] = "refuse",
    output: CsvOutput = None,
    assignments: Assignments = None,
    overwrite: Overwrite = False,
    as_json: AsJson = False,
) -> None:
    """Give a model's values at some cells, or the observed cells that it explains worst.

    It prints CSV, in the order of the rows. A file is answered a few megabytes at a time, so memory does not grow with
    the cells, except under --json. A mistake far down a file leaves no --output, but standard output has the rows
    before it.
    """
    with job() as comm, opened_model(source, [cells], output, overwrite, comm) as model:
        settings = settings_of(assignments)
        if cells is None or worst is not None:
            refuse_options(context, ("units", "unknown"), "on the worst cells")
            table = model.worst_cells(cells, _WORST_BY_DEFAULT if worst is None else worst, tensor, **settings)
            give(table, output, as_json, comm)
        else:
            from hpctensor.analysis.prediction import predictions

            # `Model.predict` joins these same batches, which would take memory for all the cells.
            write = partial(_written, output=output, as_json=as_json)
            batches = predictions(
                model._content, cells, tensor, settings, comm, units, unknown, lambda t: write(t.fill_nan(None))
            )
            _give_batches(batches, output, as_json, comm)


def totals(
    source: ModelFile,
    modes: Annotated[
        list[str] | None, typer.Option("--mode", help="A mode to keep. It may be repeated. With none, the grand total.")
    ] = None,
    tensor: Tensor = None,
    units: Units = "data",
    output: CsvOutput = None,
    overwrite: Overwrite = False,
    as_json: AsJson = False,
) -> None:
    """Add a model's values up over all modes but some."""
    with job() as comm, opened_model(source, [], output, overwrite, comm) as model:
        give(model.totals(modes or (), tensor, units=units).fill_nan(None), output, as_json, comm)


def top(
    source: ModelFile,
    mode: Annotated[str, typer.Option(help="The mode whose rows are ranked.")],
    given: Annotated[
        Path | None, typer.Argument(help="A table with labels of other modes. Each of its rows gets an answer.")
    ] = None,
    at: Annotated[
        list[str] | None, typer.Option(metavar="MODE=LABEL", help="A label of another mode, in place of a table.")
    ] = None,
    count: Annotated[int, typer.Option(help="How many rows to give for each question.")] = 10,
    exclude: Annotated[Path | None, typer.Option(help="A file of cells to pass over.")] = None,
    exclude_fitted: Annotated[bool, typer.Option("--exclude-fitted", help="Pass over the fitted cells.")] = False,
    tensor: Tensor = None,
    units: Units = "model",
    output: CsvOutput = None,
    assignments: Assignments = None,
    overwrite: Overwrite = False,
    as_json: AsJson = False,
) -> None:
    """List the rows of a mode in which a model is largest, such as the items to offer to some users."""
    with job() as comm, opened_model(source, [given, exclude], output, overwrite, comm) as model:
        if given and at:
            raise InputError("Give a table of questions or --at, not both.")
        if exclude and exclude_fitted:
            raise InputError("Give --exclude or --exclude-fitted, not both.")
        questions = given or {name: [label] for name, label in labels_of(at).items()}
        barred = exclude or exclude_fitted
        found = model.top(
            mode, questions, count, exclude=barred, tensor=tensor, units=units, **settings_of(assignments)
        )
        give(found, output, as_json, comm)


def score(
    source: ModelFile,
    data: Annotated[
        Path | None,
        typer.Argument(help="A file like the one that was fitted, or a configuration. By default, that one."),
    ] = None,
    tensor: Tensor = None,
    assignments: Assignments = None,
    as_json: AsJson = False,
) -> None:
    """Measure how well a model predicts data, such as some that were held out of the fit."""
    with job() as comm, opened_model(source, [data], None, False, comm) as model:
        show(model.score(data, tensor, **settings_of(assignments)), _score_text, as_json, comm)


def _score_text(facts: dict[str, Any]) -> str:
    zeros = f", of which {facts['zeros']:,} are not listed and so zero" * bool(facts["zeros"])
    lines = [
        f"{facts['tensor']}: {facts['cells']:,} cells{zeros}",
        f"  unexplained  {facts['unexplained']:.4g}",
        f"  RMS error    {facts['rmse']:.4g}",
        f"  loss         {facts['loss_value']:.6g} ({facts['loss']}, {'exact' if facts['exact'] else 'estimated'})",
    ]
    return printable(lines + [f"  left out     {count:,} {cause}" for cause, count in facts["left_out"].items()])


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
    with job() as comm, opened_model(source, [data], output, overwrite, comm) as model:
        from hpctensor.io.models.labelled_csv import labelled_frame

        with progress_display(comm.is_root) as observer:
            found = model.project(data, mode, tensor, progress=observer, **settings_of(assignments))
        notes = [
            f"{name}: left out " + ", ".join(f"{count:,} {cause}" for cause, count in causes.items())
            for name, causes in found.left_out.items()
        ]
        notes += [f"The rows are approximate: the status is {found.status}."] * (found.status != "converged")
        if notes and comm.is_root:
            print(printable(notes), file=sys.stderr, flush=True)
        offsets = {f"offset_{name}": values for name, values in found.offsets.items()}
        give(labelled_frame(found.mode, found.labels, found.rows).with_columns(**offsets), output, as_json, comm)


def forecast(
    source: ModelFile,
    steps: Annotated[int, typer.Option(help="How many bins to forecast.")] = 1,
    mode: Annotated[str | None, typer.Option(help="The mode that is time, if the model does not know.")] = None,
    coverage: Annotated[float, typer.Option(help="The share of totals that their intervals are to cover.")] = 0.9,
    output: Annotated[Path | None, typer.Option(help="A file for the new bins' model: .h5, .csv or .ktensor.")] = None,
    overwrite: Overwrite = False,
    as_json: AsJson = False,
) -> None:
    """Forecast the next bins of time, with intervals for their totals and a backtest."""
    with job() as comm, opened_model(source, [], None, overwrite, comm) as model:
        from hpctensor.io.models import model_paths
        from hpctensor.io.outputs import claimed_outputs

        future = model.forecast(steps, mode, coverage)
        if output:
            with claimed_outputs(model_paths(output, future.modes), [source], True, comm):
                future.save(output, overwrite)
        show(future.summary | ({"output": str(output)} if output else {}), forecast_text, as_json, comm)


def anomalies(
    source: ModelFile,
    data: Annotated[
        Path | None, typer.Argument(help="The data, as a file or a configuration. By default, what was fitted.")
    ] = None,
    mode: Annotated[
        list[str] | None,
        typer.Option(
            help="The mode whose rows are scored. By default, time. Repeat it for pairs, such as host and hour."
        ),
    ] = None,
    fdr: Annotated[float | None, typer.Option(help="List only the discoveries at this false discovery rate.")] = None,
    tensor: Tensor = None,
    output: CsvOutput = None,
    assignments: Assignments = None,
    overwrite: Overwrite = False,
    as_json: AsJson = False,
) -> None:
    """Score the rows of a mode, such as days or stations, against what was to be expected of them."""
    with job() as comm, opened_model(source, [data], output, overwrite, comm) as model:
        give(model.anomalies(mode, data, fdr, tensor=tensor, **settings_of(assignments)), output, as_json, comm)


def settings_of(assignments: list[str] | None, **flags: Any) -> dict[str, Any]:
    """Returns the keys that `--set` and the flags give, as keywords for a method of `Model`."""
    settings = parse_assignments(assignments, **flags)
    for key in settings.keys() & _ARGUMENTS:
        raise InputError(f"--set {key}: that is no key of a configuration. See --help for the command's own options.")
    return settings


def labels_of(at: list[str] | None) -> dict[str, str]:
    """Returns the label that `--at` gives each mode."""
    labels = {}
    for each in at or []:
        mode, equals, label = each.partition("=")
        if not equals or mode.strip() in labels:
            raise InputError(f"--at {each}: give one label for a mode, as in --at day=2023-02-23.")
        labels[mode.strip()] = label
    return labels


@contextmanager
def opened_model(
    path: Path,
    data: list[Path | None],
    output: Path | None,
    overwrite: bool,
    comm: "Communicator",
    is_table: bool = True,
) -> Iterator["Model"]:
    """Yields the model, with the output claimed for the block. `data` are the other inputs. Entering is collective."""
    from hpctensor.parallel.communicator import threads_per_process

    # Polars looks at this once, when it is imported.
    os.environ.setdefault("POLARS_MAX_THREADS", str(threads_per_process(comm)))
    from hpctensor.config.request import is_configuration
    from hpctensor.io.files import check_compression, format_of
    from hpctensor.io.models import read_model
    from hpctensor.io.outputs import claimed_outputs, with_matches
    from hpctensor.io.same_files import check_same_files
    from hpctensor.model import Model

    inputs = [path, *filter(None, data)]
    check_same_files(with_matches(inputs), comm)
    with comm.agreement():
        content = read_model(path)
    if output:
        for configuration in list(filter(is_configuration, inputs[1:])):
            inputs += [file for source in sources_of(configuration, None, comm).values() for file in source.inputs]
        inputs += content.inputs
        check_compression(output)
        if is_table and (format_of(output) != "csv" or ".tsv" in output.name.lower()):
            raise InputError(f"{output}: end the name in .csv, or .csv.gz to compress it.")
    with claimed_outputs([output] if output else [], inputs, overwrite, comm):
        yield Model(content, comm)


def give(table: "pl.DataFrame", output: Path | None, as_json: bool, comm: "Communicator") -> None:
    """With --json, the table is an object with a list for each column. Collective; process 0 has the table."""
    _give_batches([_written(table, output, as_json) if comm.is_root else None], output, as_json, comm)


class _Written(NamedTuple):
    """Some rows of a table, in the forms that were asked for."""

    header: str
    lines: str
    items: dict[str, str]
    """For each column, JSON without the brackets."""


def _written(table: "pl.DataFrame", output: Path | None, as_json: bool) -> _Written:
    import polars.selectors as columns

    from hpctensor.io.models.labelled_csv import csv_text

    plain = table.cast({columns.temporal(): str}) if as_json else ()
    items = {column.name: json.dumps(column.to_list())[1:-1] for column in plain}
    if not output:
        if as_json:
            return _Written("", "", items)
        # Labels must not be able to steer a terminal.
        table = table.with_columns(columns.string().str.replace_all(r"[\p{Cc}&&[^\t\n]]", "\ufffd"))
    return _Written(csv_text(table.clear()), csv_text(table, header=False), items)


def _give_batches(batches: Iterable[_Written | None], output: Path | None, as_json: bool, comm: "Communicator") -> None:
    """Collective. Process 0 has the batches, and the others have as many times None."""
    from hpctensor.io.models import write_text

    lists: dict[str, list[str]] = {}

    def texts() -> Iterator[str]:
        for number, batch in enumerate(batches):
            for name, items in batch.items.items() if batch else ():
                lists.setdefault(name, []).append(items)
            yield batch.header * (number == 0) + batch.lines if batch else ""

    if output:
        write_text(output, texts(), comm)
    else:
        sys.stdout.writelines(texts())
    if comm.is_root and as_json:
        members = (f"{json.dumps(name)}: [{', '.join(filter(None, parts))}]" for name, parts in lists.items())
        print("{", ", ".join(members), "}", sep="")
    elif comm.is_root and output:
        print(f"Saved {output}")
    sys.stdout.flush()
