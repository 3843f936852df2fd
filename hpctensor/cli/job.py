"""What the commands have in common: their shared options, and how they end."""

import json
import re
import sys
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from hpctensor.errors import InputError, Interrupted, on_command_line
from hpctensor.runtime.supervision import BATCH_SIGNALS, StopRequests

if TYPE_CHECKING:
    from hpctensor.config import Config
    from hpctensor.config.sources import Source
    from hpctensor.parallel.communicator import Communicator

Rank = Annotated[int | None, typer.Option(help="The number of components.")]
LossName = Annotated[str | None, typer.Option(help="The loss of every tensor, such as poisson.")]
Seed = Annotated[int | None, typer.Option(help="The same seed gives the same starts.")]
Backend = Annotated[str | None, typer.Option(help="auto, cpu, gpu or numpy.")]
Output = Annotated[Path | None, typer.Option(help="The result file. By default, NAME.model.h5 here.")]
Overwrite = Annotated[bool, typer.Option("--overwrite", help="Replace the output if it exists.")]
Restart = Annotated[bool, typer.Option("--restart", help="Discard a checkpoint, instead of resuming it.")]
Launcher = Annotated[str, typer.Option(help="With its options; -n and a number are added.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print one JSON object.")]
Assignments = Annotated[
    list[str] | None,
    typer.Option("--set", metavar="KEY=VALUE", help="Set any key, as in solver.max_iterations=50."),
]


@contextmanager
def job() -> Iterator["Communicator"]:
    """Bad input or an interruption ends every process with one message. Any other error aborts the job."""
    from hpctensor.parallel.communicator import world

    comm = None
    try:
        comm = world()
        with comm.abort_on_fault(), on_command_line():
            yield comm
    except (InputError, Interrupted) as error:
        if comm is None or comm.is_root:
            print(f"hpctensor: {error}", file=sys.stderr, flush=True)
        if comm is not None:
            # Some launchers kill the job at the first exit, so no process leaves before the message is out.
            comm.allgather(None)
        raise typer.Exit(2 if isinstance(error, InputError) else 75) from None


@contextmanager
def stoppable_job() -> Iterator[tuple["Communicator", StopRequests]]:
    stops = StopRequests()
    # Before MPI starts, since a signal may come that early; and after, since MPI may set its own handlers.
    with stops.listening(*BATCH_SIGNALS), job() as comm, stops.listening(*BATCH_SIGNALS):
        yield comm, stops


@contextmanager
def lone_job(command: str) -> Iterator["Communicator"]:
    """The job of a command that launches others, which it cannot do from under a launcher."""
    with job() as comm:
        if comm.size > 1:
            raise InputError(f"`{command}` launches its processes itself. Run it without mpiexec or srun.")
        yield comm


def refuse_options(context: typer.Context, names: Collection[str], when: str) -> None:
    """Refuses those of the named parameters that were given on the command line."""
    for option in context.command.params:
        source = context.get_parameter_source(option.name or "")
        if option.name in names and source and source.name == "COMMANDLINE":
            raise InputError(f"{option.opts[0]} has no effect {when}. Remove it.")


def parse_assignments(assignments: list[str] | None, **flags: Any) -> dict[str, Any]:
    """The keys that `--set` gives, over those of the flags that were given."""
    from hpctensor.config.yaml_text import DEEPEST_NESTING, read_yaml

    settings = {key: value for key, value in flags.items() if value is not None}
    for assignment in assignments or []:
        key, equals, value = assignment.partition("=")
        if not equals:
            raise InputError(f"--set {assignment}: write a key, an equals sign and a value, as in --set rank=10.")
        if key.count(".") >= DEEPEST_NESTING:
            raise InputError(f"--set {key[:40]}...: keys nest more than {DEEPEST_NESTING} deep. Correct the key.")
        settings[key.strip()] = read_yaml(value, f"--set {key}")
    return settings


def parse_ranges(text: str, flag: str) -> Iterator[int]:
    """Numbers and ranges with commas between. A range includes both its ends, and may have a step."""
    ranges = []
    for part in text.split(","):
        found = re.fullmatch(r"\s*(\d{1,9}) *(?:[:-] *(\d{1,9}) *(?:: *([1-9]\d{0,8}))?)?\s*", part)
        if not found or int(found[2] or found[1]) < int(found[1]):
            raise InputError(f"{flag} {text}: give a range such as 2:20 or 5:50:5, or a list such as 2,4,8.")
        ranges.append(range(int(found[1]), int(found[2] or found[1]) + 1, int(found[3] or 1)))
    return chain(*ranges)


def load_run(source: Path, settings: dict[str, Any], comm: "Communicator") -> "Config":
    """The configuration of a command that writes a model."""
    from hpctensor.config.request import load_config
    from hpctensor.io.files import stem_of
    from hpctensor.io.outputs import check_outputs

    config = load_config(source, settings, comm)
    output = config.output or Path(f"{stem_of(source)}.model.h5")
    check_outputs([output], [source], overwrite=True)
    return config.model_copy(update={"output": output})


def sources_of(path: Path, assignments: list[str] | None, comm: "Communicator") -> "Mapping[str, Source]":
    from hpctensor.config.request import load_config

    # Reading needs no rank, so none is asked for.
    return load_config(path, {"rank": 1, **parse_assignments(assignments)}, comm).tensors


def show(facts: dict[str, Any], as_text: Callable[[dict[str, Any]], str], as_json: bool, comm: "Communicator") -> None:
    if comm.is_root:
        print(json.dumps(facts) if as_json else as_text(facts), flush=True)
