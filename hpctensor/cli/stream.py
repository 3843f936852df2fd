"""hpctensor stream"""

import json
import sys
from pathlib import Path
from typing import Annotated, Any

import typer

from hpctensor.cli.job import (
    Assignments,
    Backend,
    LossName,
    Output,
    Overwrite,
    Rank,
    Restart,
    Seed,
    load_run,
    parse_assignments,
    show,
    stoppable_job,
)
from hpctensor.cli.text import printable, slice_text, summary_text


def stream(
    source: Annotated[Path, typer.Argument(help="A YAML configuration, or a tensor file.")],
    follow: Annotated[bool, typer.Option("--follow", help="Take new files as they appear, until stopped.")] = False,
    idle: Annotated[str | None, typer.Option(help="Follow, and finish once no file has come for so long.")] = None,
    mode: Annotated[str | None, typer.Option(help="The mode along which slices arrive.")] = None,
    rank: Rank = None,
    loss: LossName = None,
    seed: Seed = None,
    backend: Backend = None,
    output: Output = None,
    assignments: Assignments = None,
    overwrite: Overwrite = False,
    restart: Restart = False,
    as_json: Annotated[
        bool, typer.Option("--json", help="Print a JSON line for each slice, then the summary.")
    ] = False,
) -> None:
    """Keep a model current as slices arrive, and flag those that surprise it."""
    flags = {"rank": rank, "loss": loss, "seed": seed, "backend": backend, "output": output, "stream.mode": mode}
    with stoppable_job() as (comm, stops):
        from hpctensor.cli.progress import Lines
        from hpctensor.online import seconds_to_follow
        from hpctensor.streaming.run import Listener, run_stream

        def report(facts: dict[str, Any]) -> None:
            if comm.is_root:
                print(json.dumps(facts) if as_json else slice_text(facts), flush=True)

        def notify(message: str) -> None:
            if comm.is_root:
                print(printable([f"hpctensor: {message}"]), file=sys.stderr, flush=True)

        config = load_run(source, parse_assignments(assignments, **flags), comm)
        listener = Listener(Lines() if comm.is_root else lambda _: None, report, notify)
        model = run_stream(config, seconds_to_follow(follow, idle), overwrite, restart, stops, comm, listener)
        show({**model.summary, "output": str(config.output)}, summary_text, as_json, comm)
