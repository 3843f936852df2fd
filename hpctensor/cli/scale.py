"""The command that makes a scaling study: scale."""

import math
import os
import shlex
import sys
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, TypeVar

import typer

from hpctensor.cli.job import (
    AsJson,
    Assignments,
    Launcher,
    Overwrite,
    lone_job,
    parse_assignments,
    refuse_options,
    show,
)
from hpctensor.errors import InputError

if TYPE_CHECKING:
    from hpctensor.cluster.scaling_study import Study

Number = TypeVar("Number", int, float)


def scale(
    context: typer.Context,
    source: Annotated[Path, typer.Argument(help="A configuration or a tensor file; or a study's folder, to collect.")],
    processes: Annotated[str | None, typer.Option(help="The numbers of processes, as in 1,2,4.")] = None,
    series: Annotated[str, typer.Option(help="Any of strong, weak, nonzeros and tensors, with commas.")] = "strong",
    sizes: Annotated[str, typer.Option(help="For the series nonzeros: multiples of the data's.")] = "0.125,0.25,0.5,1",
    iterations: Annotated[int, typer.Option(min=1, help="For each fit.")] = 10,
    repeats: Annotated[int, typer.Option(min=1, help="Fits for each point, of which the median counts.")] = 3,
    threads: Annotated[int, typer.Option(min=1, help="For each process.")] = 1,
    timeout: Annotated[int, typer.Option(min=1, help="Seconds allowed to each launch.")] = 900,
    launcher: Launcher = "mpiexec",
    slurm: Annotated[bool, typer.Option("--slurm", help="Write a Slurm job for each point, and run none.")] = False,
    rank: Annotated[int | None, typer.Option(help="The number of components.")] = None,
    output: Annotated[Path | None, typer.Option(help="The study's folder. By default, NAME.scaling here.")] = None,
    assignments: Assignments = None,
    overwrite: Overwrite = False,
    as_json: AsJson = False,
) -> None:
    """Measure how an iteration's time scales, and write a table and plots. Run it alone: it launches the fits.

    The series `strong` adds processes for your data. `weak` adds processes, with one mode and the nonzeros in
    proportion. `nonzeros` adds nonzeros in one shape, and `tensors` adds your coupled tensors one by one, both on the
    most processes. Every point of `weak` and `nonzeros` is planted, the first too.

    Each fit has one random start, no tolerance and no checkpoint. In scaling.csv, `seconds_per_iteration` is the median
    of the repeats, without reading, distributing and the first evaluation. `speed_up` is the nonzeros per second over
    those of the series' first row, and `efficiency` is that over the growth in processes. The seconds of each phase are
    of a whole fit, and `collective_calls` and `bytes_sent` are for each iteration.

    Open MPI needs --launcher "mpiexec --bind-to none" for more than one thread. The jobs of --slurm hold absolute
    paths, so write them on the cluster.
    """
    with lone_job("scale") as comm:
        from hpctensor.cluster.launching import find_launcher
        from hpctensor.cluster.scaling_results import collect_study
        from hpctensor.cluster.scaling_study import (
            FIXED_SETTINGS,
            Study,
            claimed_study,
            plan_runs,
            read_study,
            write_jobs,
        )
        from hpctensor.config.request import load_config
        from hpctensor.io.files import find_files

        if source.is_dir():
            refuse_options(
                context, set(context.params) - {"source", "overwrite", "as_json"}, "when a study is collected"
            )
            return show(collect_study(read_study(source), overwrite), _results_text, as_json, comm)
        if processes is None:
            raise InputError("Say how many processes to try, as in --processes 1,2,4.")
        names = [name.strip() for name in series.split(",")]
        refuse_options(context, set() if "nonzeros" in names else {"sizes"}, "without --series nonzeros")
        refuse_options(context, {"launcher"} if slurm else set(), "with --slurm")
        settings = FIXED_SETTINGS | {"solver.max_iterations": iterations}
        config = load_config(source, settings | parse_assignments(assignments, rank=rank), comm)
        find_files([path for tensor in config.tensors.values() for path in tensor.path or []])
        counts, multiples = _numbers(processes, int, "--processes"), _numbers(sizes, float, "--sizes")
        folder = (output or Path(f"{source.stem}.scaling")).absolute()
        study = Study(folder, plan_runs(names, counts, multiples, len(config.tensors)), threads, repeats)
        command = None if slurm else find_launcher(launcher)
        with claimed_study(study, config, overwrite):
            if command:
                _make_runs(study, command, timeout)
                show(collect_study(study, overwrite), _results_text, as_json, comm)
            else:
                facts = {"folder": str(folder), "submit": str(write_jobs(study, timeout)), "jobs": len(study.runs)}
                show(facts, _jobs_text, as_json, comm)


def _numbers(text: str, kind: Callable[[str], Number], flag: str) -> list[Number]:
    try:
        numbers = sorted(set(map(kind, text.split(","))))
    except ValueError:
        numbers = []
    if not numbers or not all(0 < number < math.inf for number in numbers):
        raise InputError(f"{flag} {text}: give numbers above 0, parted by commas, as in 1,2,4.")
    return numbers


def _make_runs(study: "Study", launcher: list[str], timeout: int) -> None:
    from hpctensor.cluster.scaling_study import make_run

    cores = os.cpu_count() or 1
    for number, run in enumerate(study.runs, 1):
        threads = run.processes * study.threads
        caveat = f" ({threads} threads, and this node has {cores} cores)" if threads > cores else ""
        print(f"Run {number} of {len(study.runs)}: {run.name}{caveat}", file=sys.stderr, flush=True)
        make_run(study, run, launcher, timeout)


def _jobs_text(facts: dict[str, Any]) -> str:
    return (
        f"Wrote {facts['jobs']} jobs. Submit them, with any options for sbatch, and collect them when they end:\n"
        f"  bash {shlex.quote(facts['submit'])}\n  hpctensor scale {shlex.quote(facts['folder'])}"
    )


def _results_text(facts: dict[str, Any]) -> str:
    lines = ["series    processes  tensors        nonzeros  ms/iteration  speed-up  efficiency"]
    lines += [
        f"{row['series']:9} {row['processes']:9,} {row['tensors']:8} {row['nonzeros']:15,} "
        f"{1e3 * row['seconds_per_iteration']:13,.2f} {row['speed_up']:9.2f} {row['efficiency']:11.0%}"
        for row in facts["rows"]
    ]
    if facts["unfinished"]:
        lines += [f"Not finished: {', '.join(facts['unfinished'])}. Collect again with --overwrite when they are."]
    return "\n".join(lines + [f"Saved {path}" for path in facts["files"]])
