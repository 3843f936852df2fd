"""The command line. Commands import what they need when they run, so that `--help` is quick."""

import gc
import io
import sys
from contextlib import ExitStack, redirect_stderr, redirect_stdout
from typing import Annotated

import typer

from hpctensor.cli.convert import convert
from hpctensor.cli.doctor import doctor
from hpctensor.cli.example import example
from hpctensor.cli.fit import fit
from hpctensor.cli.generate import generate
from hpctensor.cli.info import info
from hpctensor.cli.plan import plan
from hpctensor.cli.predict import predict
from hpctensor.cli.project import project
from hpctensor.cli.report import report
from hpctensor.cli.scale import scale
from hpctensor.cli.schema import schema
from hpctensor.cli.select_rank import select_rank
from hpctensor.cli.stream import stream
from hpctensor.parallel.launcher import this_launch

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
    select_rank,
    predict,
    project,
    info,
    convert,
    example,
    generate,
    scale,
    plan,
    doctor,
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
    # Labels may hold characters that a batch job's locale cannot write.
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    # Most objects come from imports and live to the end. Searching them for cycles, above all at exit, is wasted time.
    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
    with ExitStack() as stack:
        stack.callback(gc.freeze)
        # Help and usage errors come before MPI starts, and should be printed once all the same.
        if this_launch().index > 0:
            stack.enter_context(redirect_stdout(io.StringIO()))
            stack.enter_context(redirect_stderr(io.StringIO()))
        app(prog_name="hpctensor")
