"""hpctensor plan"""

from pathlib import Path
from typing import Annotated, Any

import typer

from hpctensor.cli.job import AsJson, Assignments, job, parse_assignments, show


def plan(
    source: Annotated[Path, typer.Argument(help="A YAML configuration, or a tensor file.")],
    processes: Annotated[int, typer.Option(min=1, max=2**20, help="The size of the job to plan.")],
    rank: Annotated[int | None, typer.Option(help="The number of components.")] = None,
    latency: Annotated[float, typer.Option(min=0, max=1e6, help="Microseconds for each message.")] = 2.0,
    bandwidth: Annotated[float, typer.Option(min=1e-6, max=1e6, help="Gigabytes a second, for each process.")] = 1.0,
    assignments: Assignments = None,
    as_json: AsJson = False,
) -> None:
    """Say what a job would hold, send and take, without running it."""
    with job() as comm:
        from hpctensor.fitting.estimate import Network, estimate_job
        from hpctensor.fitting.request import load_config
        from hpctensor.io.dataset import read_dataset
        from hpctensor.parallel.communicator import threads_per_process

        config = load_config(source, parse_assignments(assignments, rank=rank), comm)
        dataset = read_dataset(config.tensors, comm, threads_per_process(comm))
        network = Network(latency * 1e-6, bandwidth * 1e9)
        show(estimate_job(config, dataset, processes, network, comm), _text, as_json, comm)


def _text(facts: dict[str, Any]) -> str:
    seconds, network = facts["seconds_per_iteration"], facts["network"]
    lines = [
        f"{name}: grid {' x '.join(map(str, tensor['grid']))}, largest block {tensor['imbalance']:.2f} of the mean"
        for name, tensor in facts["tensors"].items()
    ]
    lines += [
        "Exchange: " + ", ".join(f"{mode} by {route}" for mode, route in facts["exchange"].items()) + ".",
        f"Memory: about {facts['memory_per_process'] / 1e9:.2f} GB on the fullest of {facts['processes']:,} processes.",
        f"An iteration sends {facts['rows_per_gradient']:,} rows ({facts['bytes_per_gradient']:,} bytes) in all, "
        f"in about {facts['messages_per_iteration']:,} messages.",
        f"It should take about {1e3 * seconds['computing']:.3g} ms to compute, on one core a process, and "
        f"{1e3 * seconds['communicating']:.3g} ms to communicate, at {1e6 * network['latency']:g} microseconds "
        f"a message and {network['bandwidth'] / 1e9:g} GB/s a process.",
    ]
    return "\n".join(lines)
