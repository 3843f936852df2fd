"""hpctensor fit"""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from hpctensor.cli.job import AsJson, Assignments, Overwrite, Restart, parse_assignments, show, stoppable_job
from hpctensor.cli.text import summary_text
from hpctensor.errors import InputError
from hpctensor.fitting.interruptions import StopRequests

if TYPE_CHECKING:
    from hpctensor.parallel.communicator import Communicator


def fit(
    source: Annotated[Path, typer.Argument(help="A YAML configuration, or a tensor file.")],
    rank: Annotated[int | None, typer.Option(help="The number of components.")] = None,
    loss: Annotated[str | None, typer.Option(help="The loss of every tensor, such as poisson.")] = None,
    seed: Annotated[int | None, typer.Option(help="The same seed gives the same starts.")] = None,
    backend: Annotated[str | None, typer.Option(help="auto, cpu, gpu or numpy.")] = None,
    output: Annotated[Path | None, typer.Option(help="The result file. By default, NAME.model.h5 here.")] = None,
    assignments: Assignments = None,
    overwrite: Overwrite = False,
    restart: Restart = False,
    as_json: AsJson = False,
) -> None:
    """Fit a model, save it, and say what it found."""
    flags = {"rank": rank, "loss": loss, "seed": seed, "backend": backend, "output": output}
    with stoppable_job() as (comm, stops):
        settings = {key: value for key, value in flags.items() if value is not None} | parse_assignments(assignments)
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
    from hpctensor.fitting.request import load_config
    from hpctensor.io.files import stem_of

    config = load_config(source, settings, comm)
    output = config.output or Path(f"{stem_of(source)}.model.h5")
    if output.resolve() == source.resolve():
        raise InputError(f"{output} is an input. Choose another name to write to.")
    with progress_display(comm.is_root) as observer:
        model = fit_config(config.model_copy(update={"output": output}), comm, overwrite, restart, stops, observer)
    show({**model.summary, "output": str(output)}, summary_text, as_json, comm)
