"""Turns the summaries of a study's fits into one row for each run."""

import csv
import io
import json
from pathlib import Path
from statistics import median
from typing import Any, TypeAlias

from hpctensor.cluster.scaling.study import Run, Study, write_text
from hpctensor.errors import InputError
from hpctensor.io.files import reading

Row: TypeAlias = dict[str, Any]

PHASES = ("reading", "distributing", "computing", "communicating")


def collect_rows(study: Study) -> list[Row]:
    """The runs with a finished fit. Speed-up is in nonzeros per second, against the first row of each series."""
    rows = []
    firsts: dict[str, Row] = {}
    for run in study.runs:
        if fits := [_read_summary(path) for path in study.summaries(run) if path.exists()]:
            rows.append(_row(run, fits))
    for row in rows:
        first = firsts.setdefault(row["series"], row)
        row["speed_up"] = first["ns_per_nonzero"] / row["ns_per_nonzero"]
        row["efficiency"] = row["speed_up"] * first["processes"] / row["processes"]
    return rows


def write_csv(path: Path, rows: list[Row]) -> None:
    text = io.StringIO()
    writer = csv.writer(text)
    writer.writerow(rows[0])
    writer.writerows([_inert(cell) for cell in row.values()] for row in rows)
    write_text(path, text.getvalue())


def _inert(cell: Any) -> Any:
    """A spreadsheet would run text that starts like a formula."""
    return f"'{cell}" if isinstance(cell, str) and not cell[:1].isalnum() else cell


def _read_summary(path: Path) -> dict[str, Any]:
    with reading(path):
        lines = path.read_text(errors="replace").splitlines()
    # Launchers and MPI libraries write their warnings to standard output too.
    for line in lines:
        try:
            if isinstance(summary := json.loads(line), dict) and "per_iteration" in summary:
                return summary
        except ValueError:
            continue
    raise InputError(f"{path} does not hold the summary of a fit. Remove it, and make that run again.")


def _row(run: Run, fits: list[dict[str, Any]]) -> Row:
    fit, seconds = fits[0], [each["per_iteration"]["seconds"] for each in fits]
    nonzeros = sum(tensor["nonzeros"] for tensor in fit["tensors"].values())
    return {
        "series": run.series,
        "run": run.name,
        "data": "real" if run.size is None else "planted",
        "processes": fit["processes"],
        "hardware": fit["hardware"],
        "tensors": len(fit["tensors"]),
        "names": " ".join(fit["tensors"]),
        "shapes": " ".join("x".join(map(str, tensor["shape"])) for tensor in fit["tensors"].values()),
        "nonzeros": nonzeros,
        "rank": fit["rank"],
        "method": fit["solver"]["method"],
        "iterations": min(each["iterations"] for each in fits),
        "passes": fit["passes"],
        "objective": fit["objective"],
        "imbalance": max(tensor["imbalance"] for tensor in fit["tensors"].values()),
        "collective_calls": fit["per_iteration"]["collective_calls"],
        "bytes_sent": fit["per_iteration"]["bytes_sent"],
        "repeats": len(fits),
        **{f"seconds_{phase}": median(each["seconds"][phase] for each in fits) for phase in PHASES},
        "seconds_per_iteration": median(seconds),
        "fastest": min(seconds),
        "slowest": max(seconds),
        "ns_per_nonzero": 1e9 * median(seconds) / nonzeros,
    }
