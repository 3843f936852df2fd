"""The commands that prepare a job on a cluster: generate, plan, doctor and check-gpu."""

import math
import sys
from collections.abc import Sequence
from itertools import groupby
from pathlib import Path
from typing import Annotated, Any

import typer

from hpctensor.cli.console import Lines
from hpctensor.cli.job import (
    AsJson,
    Assignments,
    Launcher,
    Overwrite,
    job,
    lone_job,
    parse_assignments,
    refuse_options,
    show,
)
from hpctensor.cli.text import printable
from hpctensor.errors import InputError
from hpctensor.words import counted

_SECONDS_OF_SILENCE = 5.0

_MOST_NAMED = 8


def generate(
    context: typer.Context,
    output: Annotated[Path, typer.Argument(help="A name ending in .h5 or .tns. Several tensors get one file each.")],
    shape: Annotated[str | None, typer.Option(help="The modes' lengths, as in 87,10000,9998.")] = None,
    nonzeros: Annotated[float | None, typer.Option(help="Distinct cells in each tensor, as in 1e9.")] = None,
    rank: Annotated[int | None, typer.Option(min=1, max=1024, help="The number of planted components.")] = None,
    tensors: Annotated[int | None, typer.Option(min=1, help="How many tensors share the first mode.")] = None,
    seed: Annotated[int, typer.Option(help="One seed gives the same tensors on any number of processes.")] = 0,
    like: Annotated[Path | None, typer.Option(help="Take the sizes from this configuration or tensor file.")] = None,
    longer: Annotated[float | None, typer.Option(help="With --like: multiply one mode and the nonzeros.")] = None,
    denser: Annotated[float | None, typer.Option(help="With --like: multiply the nonzeros alone.")] = None,
    assignments: Assignments = None,
    overwrite: Overwrite = False,
    as_json: AsJson = False,
) -> None:
    """Draw tensors of counts from a planted model, and save them with that model.

    Each cell is a Poisson count about a CP model, whose factor entries are 0.01 plus a gamma variate of shape 1/2. The
    number of nonzeros varies by about its square root. Each process needs about 200 MB, and 8 bytes for each entry of
    the factors. NAME.planted.h5 has the model, laid out as in a result file. With several tensors or --like, NAME.yaml
    is a configuration that fits them.

    --like takes the modes, coupling, shapes, nonzeros, rank, losses and settings. Under a Bernoulli loss every value is
    then 1, and under a loss that admits no zero, empty cells are missing.
    """
    with job() as comm:
        from hpctensor.cluster.generation import generate_files, recipe_like, recipe_of_shape
        from hpctensor.config.request import load_config

        for flag, number in {"--nonzeros": nonzeros, "--longer": longer, "--denser": denser}.items():
            if number is not None and not 0 < number < math.inf:
                raise InputError(f"{flag} {number:g}: give a finite number above 0.")
        if like:
            refuse_options(context, {"shape", "nonzeros", "tensors"}, "with --like")
            config = load_config(like, parse_assignments(assignments, rank=rank), comm)
            recipe = recipe_like(config, longer or 1, denser or 1, seed, comm)
            inputs = [like, *config.inputs]
        elif shape and nonzeros and rank:
            refuse_options(context, {"longer", "denser", "assignments"}, "without --like")
            recipe, inputs = recipe_of_shape(_parse_shape(shape), round(nonzeros), tensors or 1, rank, seed), []
        else:
            raise InputError("Say what to generate, as in --shape 100,200,300 --nonzeros 1e5 --rank 5, or --like FILE.")
        lines = Lines(comm.is_root, first_after=_SECONDS_OF_SILENCE)
        facts = generate_files(
            recipe, output, inputs, overwrite, comm, lambda name, count: lines.offer(f"{name}: {count:,} nonzeros")
        )
        show(facts, _generated_text, as_json, comm)


def _parse_shape(text: str) -> list[int]:
    lengths = [length.strip() for length in text.split(",")]
    if not all(length.isdecimal() for length in lengths):
        raise InputError(f"--shape {text}: give whole numbers parted by commas, as in 87,10000,9998.")
    return list(map(int, lengths))


def _generated_text(facts: dict[str, Any]) -> str:
    lines = [
        f"Saved {each['path']}: {' x '.join(f'{rows:,}' for rows in each['shape'])}, {each['nonzeros']:,} nonzeros"
        for each in facts["tensors"].values()
    ]
    lines += [f"Saved {facts['planted']}: the planted model"]
    if facts["configuration"]:
        lines += [f"Saved {facts['configuration']}: a configuration for `hpctensor fit`"]
    return "\n".join(lines)


def plan(
    source: Annotated[Path, typer.Argument(help="A YAML configuration, or a tensor file.")],
    processes: Annotated[int | None, typer.Option(min=1, max=2**20, help="The size of the job to plan.")] = None,
    nodes: Annotated[int | None, typer.Option(min=1, max=2**13, help="Advise processes and threads for these.")] = None,
    cores: Annotated[int, typer.Option(min=1, max=2**10, help="Of each node.")] = 128,
    rank: Annotated[int | None, typer.Option(help="The number of components.")] = None,
    latency: Annotated[float, typer.Option(min=0, max=1e6, help="Microseconds for each message.")] = 2.0,
    node_bandwidth: Annotated[float, typer.Option(min=1e-6, max=1e6, help="Gigabytes a second, for a node.")] = 10.0,
    bandwidth: Annotated[
        float | None,
        typer.Option(min=1e-6, max=1e6, help="Gigabytes a second, for each process. By default its share."),
    ] = None,
    assignments: Assignments = None,
    as_json: AsJson = False,
) -> None:
    """Say what a job would hold, send and take, without running it.

    It reads the data and runs the real partitioner. The grid, the imbalance and the bytes of rows are those that the
    job would have, except that copies of a cell count separately in the imbalance. Memory and time are estimates, for
    the busiest process under L-BFGS.

    Communicating takes the latency for each message, plus the bytes over the bandwidth, even within a node. Computing
    takes 0.3 ms, plus 0.25 ns for each entry and component and 25 ns for each unknown, as least squares does on a Zen 5
    core. Threads divide three quarters of that, by Amdahl's law from the gain of two; more have not been measured.
    """
    with job() as comm:
        from hpctensor.cluster.advice import Cluster, plan_job
        from hpctensor.config.request import load_config
        from hpctensor.io.dataset import read_dataset
        from hpctensor.parallel.communicator import threads_per_process

        if not (nodes or processes):
            raise InputError("Say what job to plan, as in --nodes 16 --cores 128, or --processes 2048.")
        config = load_config(source, parse_assignments(assignments, rank=rank), comm)
        dataset = read_dataset(config.tensors, comm, threads_per_process(comm), keep_spread=True)
        cluster = Cluster(cores, latency * 1e-6, node_bandwidth * 1e9, bandwidth and bandwidth * 1e9)
        show(plan_job(config, dataset, cluster, nodes, processes, comm), _plan_text, as_json, comm)


def _plan_text(facts: dict[str, Any]) -> str:
    seconds, network, rows = facts["seconds_per_iteration"], facts["network"], facts["rows"]
    gigabytes = {use: f"{count / 1e9:.2f}" for use, count in facts["memory"].items()}
    lines = [
        f"{name}: grid {' x '.join(map(str, tensor['grid']))}, largest block {tensor['imbalance']:.2f} of the mean"
        for name, tensor in facts["tensors"].items()
    ]
    lines += [
        "Exchange: " + ", ".join(f"{mode} by {route}" for mode, route in facts["exchange"].items()) + ".",
        f"Memory: about {facts['memory_per_process'] / 1e9:.2f} GB on the fullest of {facts['processes']:,} processes.",
        f"  Of {rows['all']:,} rows it owns {rows['owned']:,} ({gigabytes['own_rows']} GB) and needs {rows['local']:,} "
        f"({gigabytes['local_rows']} GB).",
        f"  Entries take {gigabytes['entries']} GB, and the program with its buffers {gigabytes['program']} GB.",
        *(
            f"  One process owns all {count:,} rows of {mode}, since a constraint takes its columns whole."
            for mode, count in facts["undivided"].items()
        ),
        f"An iteration sends {facts['rows_per_gradient']:,} rows ({facts['bytes_per_gradient']:,} bytes) in all, "
        f"in about {facts['messages_per_iteration']:,} messages.",
        f"It should take about {1e3 * seconds['computing']:.3g} ms to compute, on "
        f"{counted(facts['threads'], 'core')} a process, and "
        f"{1e3 * seconds['communicating']:.3g} ms to communicate, at {1e6 * network['latency']:g} microseconds "
        f"a message and {network['bandwidth'] / 1e9:.3g} GB/s a process.",
    ]
    if "layouts" in facts:
        lines += ["", "processes a node  threads  ms an iteration  GB a node"]
        lines += [
            f"{each['processes_per_node']:16} {each['threads']:8} {1e3 * each['seconds_per_iteration']:16.3g} "
            f"{each['memory_per_node'] / 1e9:10.1f}"
            for each in facts["layouts"]
        ]
        lines += [
            f"For the job above: sbatch --nodes={facts['nodes']} --ntasks-per-node={facts['processes_per_node']} "
            f"--cpus-per-task={facts['threads']} jobs/fit.sbatch"
        ]
    return "\n".join(lines)


def doctor(as_json: AsJson = False) -> None:
    """Say which MPI, launcher, cores and GPUs a fit would use, and what is wrong. Launch it as you would the fit.

    Its exit status is 0 whatever it finds. With --json, the names under `problems` are no_mpi, mpi_does_not_start,
    wrong_launcher, foreign_mpiexec, shadowed_mpi, mixed_versions, oversubscribed, throttled, idle_cores,
    uneven_threads, no_cupy, no_gpu, shared_gpus and idle_gpus.
    """
    from hpctensor.cluster.diagnosis import diagnose
    from hpctensor.cluster.survey import probe_job, survey_launcher
    from hpctensor.parallel.communicator import Communicator

    processes, start_failure = probe_job()
    if processes:
        show(diagnose(survey_launcher(), processes, start_failure), _diagnosis_text, as_json, Communicator())


def _diagnosis_text(facts: dict[str, Any]) -> str:
    launcher = facts["launcher"]
    started = f"{launcher['name']}, {counted(launcher['processes'], 'process', 'es')}"
    lines = [
        f"Launcher: {started}"
        if launcher["name"]
        else f"Launcher: none; mpiexec is {launcher['mpiexec'] or 'not on the PATH'}"
    ]
    alike: dict[str, list[str]] = {}
    for host, node in facts["nodes"].items():
        alike.setdefault(_node_text(node), []).append(host)
    for description, hosts in alike.items():
        lines += ["", f"{_first_few(hosts)}:", description]
    for problem in facts["problems"]:
        where = f" on {_first_few(problem['nodes'])}" if problem["nodes"] else ""
        lines += ["", f"{problem['severity'].capitalize()}{where}: {problem['finding']}", f"  {problem['cure']}"]
    return "\n".join(lines if facts["problems"] else [*lines, "", "Nothing is wrong."])


def _node_text(node: dict[str, Any]) -> str:
    mpi, processes = node["mpi"], node["processes"]
    rows = {
        "MPI": f"{mpi['vendor']} {mpi['version']}, {mpi['path'] or 'path unknown'}" if mpi else "none",
        "processes": f"{len(processes)} on {counted(node['cores'], 'core')}",
        "threads": _first_few([str(process["threads"]) for process in processes]),
        "binding": _first_few([f"[{_runs(process['cores'])}]" for process in processes]),
        "CUDA-aware": "yes" if mpi and mpi["cuda_aware"] else "no",
        "GPUs": _first_few(list(node["gpus"].values())) or "none",
    }
    return "\n".join(f"  {name:13} {text}" for name, text in rows.items())


def _first_few(names: Sequence[str]) -> str:
    return ", ".join(names[:_MOST_NAMED]) + (f" and {len(names) - _MOST_NAMED} more" * (len(names) > _MOST_NAMED))


def _runs(cores: list[int]) -> str:
    """As in 0-3,8."""
    runs = ([core for _, core in run] for _, run in groupby(enumerate(cores), lambda pair: pair[1] - pair[0]))
    return ",".join(f"{run[0]}-{run[-1]}" if len(run) > 1 else f"{run[0]}" for run in runs)


def check_gpu(
    checkout: Annotated[
        Path, typer.Option(exists=True, file_okay=False, help="hpctensor's source, with its tests and benchmarks.")
    ] = Path(),
    launcher: Launcher = "mpiexec",
    seconds: Annotated[int, typer.Option(min=1, help="The time allowed to all the steps together.")] = 280,
    as_json: AsJson = False,
) -> None:
    """Run the GPU tests, compute-sanitizer and the benchmarks within five minutes, and print one table.

    It lists the devices, runs the tests on one process and on two, runs compute-sanitizer from the PATH or CUDA_HOME,
    and then benchmarks/gpu.py. A step that fails or hangs does not stop the others. The exit status is 0 if all passed,
    and otherwise 1. With --json it prints `passed`, and `steps`, each with its name, status, seconds, detail, figures
    and output.

    The tests have to end within 70% of --seconds. No run on a GPU has confirmed that the default is enough.
    """
    with lone_job("check-gpu") as comm:
        from dataclasses import asdict

        from hpctensor.cluster.gpu_check import gpu_stages, run_stages

        def notify(steps: str) -> None:
            print(f"Running: {steps}", file=sys.stderr, flush=True)

        outcomes = run_stages(gpu_stages(checkout.absolute(), launcher), checkout, seconds, notify)
        for outcome in outcomes:
            if outcome.output.strip() not in ("", outcome.detail) and not as_json:
                print(printable([f"--- {outcome.name}", *outcome.output.splitlines(), ""]), file=sys.stderr)
        passed = all(outcome.status == "passed" for outcome in outcomes)
        show({"passed": passed, "steps": list(map(asdict, outcomes))}, _check_text, as_json, comm)
    raise typer.Exit(0 if passed else 1)


def _check_text(facts: dict[str, Any]) -> str:
    lines = [f"{'step':22} {'status':9} {'seconds':>7}  detail"]
    for step in facts["steps"]:
        lines += ["{name:22} {status:9} {seconds:7.1f}  {detail}".format(**step)]
        for case in step["figures"]:
            times = ", ".join(f"{name} {time:.2f} ms" for name, time in case["milliseconds"].items())
            lines += [f"  {case['case']:39} {times}"]
    return printable(lines)
