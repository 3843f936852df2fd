"""hpctensor select-rank"""

from pathlib import Path
from typing import Annotated, Any

import typer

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
    show,
)
from hpctensor.errors import InputError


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
        from hpctensor.cli.progress import progress_display
        from hpctensor.fitting.request import load_config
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
        show({**asdict(selection), "output": str(output)}, _text, as_json, comm)


def _text(facts: dict[str, Any]) -> str:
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
