"""hpctensor doctor"""

from collections.abc import Sequence
from itertools import groupby
from typing import Any

from hpctensor.cli.job import AsJson, show
from hpctensor.words import counted

_MOST_NAMED = 8


def doctor(as_json: AsJson = False) -> None:
    """Say which MPI, launcher, cores and GPUs a fit would use, and what is wrong. Launch it as you would the fit."""
    from hpctensor.cluster.diagnosis import diagnose
    from hpctensor.cluster.probe import probe_job
    from hpctensor.cluster.survey import survey_launcher
    from hpctensor.parallel.communicator import Communicator

    processes, start_failure = probe_job()
    if processes:
        show(diagnose(survey_launcher(), processes, start_failure), _text, as_json, Communicator())


def _text(facts: dict[str, Any]) -> str:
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
        lines += ["", f"{_some(hosts)}:", description]
    for problem in facts["problems"]:
        where = f" on {_some(problem['nodes'])}" if problem["nodes"] else ""
        lines += ["", f"{problem['severity'].capitalize()}{where}: {problem['finding']}", f"  {problem['cure']}"]
    return "\n".join(lines if facts["problems"] else [*lines, "", "Nothing is wrong."])


def _node_text(node: dict[str, Any]) -> str:
    mpi, processes = node["mpi"], node["processes"]
    rows = {
        "MPI": f"{mpi['vendor']} {mpi['version']}, {mpi['path'] or 'path unknown'}" if mpi else "none",
        "processes": f"{len(processes)} on {counted(node['cores'], 'core')}",
        "threads": _some([str(process["threads"]) for process in processes]),
        "binding": _some([f"[{_runs(process['cores'])}]" for process in processes]),
        "GPUs": _some(list(node["gpus"].values())) or "none",
    }
    return "\n".join(f"  {name:13} {text}" for name, text in rows.items())


def _some(names: Sequence[str]) -> str:
    return ", ".join(names[:_MOST_NAMED]) + (f" and {len(names) - _MOST_NAMED} more" * (len(names) > _MOST_NAMED))


def _runs(cores: list[int]) -> str:
    """As in 0-3,8."""
    runs = ([core for _, core in run] for _, run in groupby(enumerate(cores), lambda pair: pair[1] - pair[0]))
    return ",".join(f"{run[0]}-{run[-1]}" if len(run) > 1 else f"{run[0]}" for run in runs)
