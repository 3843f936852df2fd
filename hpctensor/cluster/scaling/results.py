"""Collects a study: its table and its plots."""

from typing import Any

from hpctensor.cluster.scaling.plots import plot_series
from hpctensor.cluster.scaling.study import Study
from hpctensor.cluster.scaling.table import collect_rows, write_csv
from hpctensor.errors import InputError
from hpctensor.io.outputs import claimed_outputs
from hpctensor.parallel.communicator import Communicator


def collect_study(study: Study, overwrite: bool) -> dict[str, Any]:
    rows = collect_rows(study)
    if not rows:
        raise InputError(f"No run in {study.folder} has finished. Wait for its jobs, or look at their logs there.")
    table = study.folder / "scaling.csv"
    plots = {row["series"]: study.folder / f"{row['series']}.png" for row in rows}
    with claimed_outputs([table, *plots.values()], [], overwrite, Communicator()):
        write_csv(table, rows)
        for series, path in plots.items():
            plot_series(path, [row for row in rows if row["series"] == series])
    finished = {row["run"] for row in rows if row["repeats"] == study.repeats}
    return {
        "rows": rows,
        "unfinished": [run.name for run in study.runs if run.name not in finished],
        "files": [str(path) for path in (table, *plots.values())],
    }
