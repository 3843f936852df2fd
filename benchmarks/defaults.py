"""The default fit of the real workloads, as a whole command from their Parquet files.

    python benchmarks/defaults.py WORKLOADS [--names promotions] [--seeds 1 2 3]

Each figure is the median over the seeds, with the range. The loss leaves out any penalty.
"""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path


def fit(config, loss, seed):
    """The seconds of the whole command and of solving, and the loss."""
    command = [sys.executable, "-m", "hpctensor", "fit", config.resolve(), f"--loss={loss}", f"--seed={seed}", "--json"]
    with tempfile.TemporaryDirectory() as folder:
        start = time.perf_counter()
        done = subprocess.run(command, cwd=folder, capture_output=True, check=True)
    summary = json.loads(done.stdout)
    solving = sum(summary["seconds"].get(phase, 0) for phase in ("validating", "computing", "communicating"))
    return time.perf_counter() - start, solving, summary["tensors"]["x"]["loss_value"]


def median_and_range(figures, form):
    return f"{statistics.median(figures):{form}} ({min(figures):{form}} to {max(figures):{form}})"


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("workloads", type=Path)
    parser.add_argument("--names", nargs="+", default=["promotions", "purchases"])
    parser.add_argument("--seeds", type=int, nargs="+", default=[1, 2, 3])
    args = parser.parse_args()
    print("| workload, loss | seconds of the command | of solving | loss |")
    for name in args.names:
        for loss in ("gaussian", "poisson"):
            runs = [fit(args.workloads / f"{name}.yaml", loss, seed) for seed in args.seeds]
            columns = map(median_and_range, zip(*runs, strict=True), (".1f", ".1f", ",.0f"))
            print(f"| {name}, {loss} | {' | '.join(columns)} |", flush=True)


if __name__ == "__main__":
    main()
