"""The command line. Commands import what they need when they run, so that `--help` is quick."""

import gc
from typing import Annotated

import typer

from hpctensor.cli.analysis import anomalies, forecast, predict, project, score, select_rank, top, totals
from hpctensor.cli.cluster import check_gpu, doctor, generate, plan
from hpctensor.cli.console import standard_streams
from hpctensor.cli.evidence import compare, explain, row_fit, stability
from hpctensor.cli.files import convert, info, schema
from hpctensor.cli.fitting import example, fit, stream
from hpctensor.cli.reporting import name, report
from hpctensor.cli.scale import scale

_OBJECTS_BETWEEN_COLLECTIONS = 100_000

app = typer.Typer(
    help="Decompose sparse tensors. Every command runs alone, or unchanged under mpiexec or srun.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
for command in (
    fit,
    stream,
    report,
    name,
    select_rank,
    predict,
    totals,
    top,
    score,
    project,
    forecast,
    anomalies,
    explain,
    stability,
    compare,
    row_fit,
    info,
    convert,
    example,
    generate,
    scale,
    plan,
    doctor,
    check_gpu,
    schema,
):
    app.command()(command)


def _print_version(wanted: bool) -> None:
    if wanted:
        from importlib.metadata import version

        print(f"hpctensor {version('hpctensor')}")
        raise typer.Exit


@app.callback()
def _options(
    _: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version and exit.")] = False,
) -> None:
    pass


def main() -> None:
    # Most objects come from imports and live to the end. Searching them for cycles, above all at exit, is wasted time.
    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
    try:
        with standard_streams():
            app(prog_name="hpctensor")
    finally:
        gc.freeze()
