"""The default fit of the real workloads, beside another checkout of hpctensor, such as the last release.

python benchmarks/defaults.py WORKLOADS CHECKOUT [--names promotions] [--seeds 1]
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path


def fit(checkout, config, loss, seed):
    """The seconds of the whole command and of solving, and the loss without any penalty."""
    command = [sys.executable, "-m", "hpctensor", "fit", config.resolve(), f"--loss={loss}", f"--seed={seed}", "--json"]
    with tempfile.TemporaryDirectory() as folder:
        start, environment = time.perf_counter(), os.environ | {"PYTHONPATH": str(checkout.resolve())}
        done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, check=True)
    summary = json.loads(done.stdout)
    solving = sum(summary["seconds"].get(phase, 0) for phase in ("validating", "computing", "communicating"))
    return time.perf_counter() - start, solving, summary["tensors"]["x"]["loss_value"]


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("workloads", type=Path)
    parser.add_argument("checkout", type=Path)
    parser.add_argument("--names", nargs="+", default=["promotions", "purchases"])
    parser.add_argument("--seeds", type=int, nargs="+", default=[1])
    args = parser.parse_args()
    print("| workload, loss | command | solving | loss | the other's command | solving | loss |")
    for name in args.names:
        for loss in ("gaussian", "poisson"):
            for seed in args.seeds:
                both = (
                    fit(each, args.workloads / f"{name}.yaml", loss, seed)
                    for each in (Path(__file__).parents[1], args.checkout)
                )
                figures = " | ".join("{:.1f} s | {:.1f} s | {:,.0f}".format(*own) for own in both)
                print(f"| {name}, {loss} | {figures} |", flush=True)


if __name__ == "__main__":
    main()
