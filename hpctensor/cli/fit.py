"""hpctensor fit"""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from hpctensor.cli.job import (
    AsJson,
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
from hpctensor.cli.text import summary_text
from hpctensor.fitting.supervision import StopRequests

if TYPE_CHECKING:
    from hpctensor.parallel.communicator import Communicator


def fit(
    source: Annotated[Path, typer.Argument(help="A YAML configuration, or a tensor file.")],
    rank: Rank = None,
    loss: LossName = None,
    seed: Seed = None,
    backend: Backend = None,
    output: Output = None,
    assignments: Assignments = None,
    overwrite: Overwrite = False,
    restart: Restart = False,
    as_json: AsJson = False,
) -> None:
    """Fit a model, save it, and say what it found."""
    with stoppable_job() as (comm, stops):
        settings = parse_assignments(assignments, rank=rank, loss=loss, seed=seed, backend=backend, output=output)
        fit_and_show(source, settings, overwrite, restart, as_json, comm, stops)


def fit_and_show(
    source: Path,
    settings: dict[str, Any],
    overwrite: bool,
    restart: bool,
    as_json: bool,
    comm: "Communicator",
    stops: StopRequests,
) -> None:
    from hpctensor.api import fit_config
    from hpctensor.cli.progress import progress_display

    config = load_run(source, settings, comm)
    with progress_display(comm.is_root) as observer:
        model = fit_config(config, comm, overwrite, restart, stops, observer)
    show({**model.summary, "output": str(config.output)}, summary_text, as_json, comm)
