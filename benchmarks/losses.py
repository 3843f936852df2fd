"""Loss against time for Poisson and Bernoulli fits, beside GenTen's GCP-SGD and pyttb's CP-APR.

    python benchmarks/losses.py trips.yaml --curves curves.csv

The configuration holds one table of counts. The peers run with their defaults, and ours with no prior, so that all
have one objective. Every final loss is computed here, exactly, per event (Poisson) or per nonzero (Bernoulli).
"""

import argparse
import csv
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from workloads import exact_loss

import hpctensor as ht

SEEDS = range(5)
CP_APR_SECONDS = 120


def hpctensor(*arguments):
    start = time.perf_counter()
    subprocess.run([sys.executable, "-m", "hpctensor", *map(str, arguments)], check=True, capture_output=True)
    return time.perf_counter() - start


def genten(loss, rank, coords, values):
    import pygenten

    np.ascontiguousnarray = np.ascontiguousarray  # pygenten 0.1.5 calls it by this name.
    tensor = pygenten.Sptensor(tuple((coords.max(axis=0) + 1).tolist()), coords, values)
    start = time.perf_counter()
    model, _, history = pygenten.gcp_sgd(tensor, rank=rank, loss_function_type=loss, seed=1, printitn=0)
    seconds = time.perf_counter() - start
    factors = [np.array(model[mode]) for mode in range(coords.shape[1])]
    curve = [(history[n].cum_time, history[n].residual / values.sum()) for n in range(history.size())]
    return seconds, exact_loss(loss, np.array(model.weights), factors, coords, values), curve


def cp_apr(loss, rank, coords, values):
    import pyttb

    np.random.seed(0)  # noqa: NPY002 (pyttb draws its start from the global generator.)
    tensor, model, seconds, curve = pyttb.sptensor(coords, values[:, None]), "random", 0.0, []
    while seconds < CP_APR_SECONDS:
        start = time.perf_counter()
        model, _, _ = pyttb.cp_apr(tensor, rank, init=model, maxiters=2, printitn=0)
        seconds += time.perf_counter() - start
        curve.append((seconds, exact_loss(loss, model.weights, model.factor_matrices, coords, values)))
    return *curve[-1], curve


def compare(config, loss, folder):
    """Yields each tool's name, seconds, final loss and curve."""
    value = "--set=value=" + ("count" if loss == "poisson" else "any")
    hpctensor("convert", config, folder / f"{loss}.tns", value)
    table = np.loadtxt(folder / f"{loss}.tns")
    coords, values = table[:, :-1].astype(np.int64) - 1, table[:, -1].copy()
    fit = "fit", config, value, f"--loss={loss}", "--set=prior=0", "--output", folder / "m.h5", "--overwrite"
    hpctensor(*fit)  # Compiles the kernels.
    for seed in SEEDS:
        seconds = hpctensor(*fit, f"--seed={seed}")
        model = ht.load(folder / "m.h5")
        final = exact_loss(loss, *model.weights.values(), list(model.factors.values()), coords, values)
        curve = zip(model.history["seconds"], model.history["objective"] / values.sum(), strict=True)
        yield f"hpctensor, seed {seed}", seconds, final, curve
    if loss == "poisson":
        yield "pyttb CP-APR", *cp_apr(loss, model.rank, coords, values)
    yield "GenTen GCP-SGD", *genten(loss, model.rank, coords, values)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("config", type=Path)
    parser.add_argument("--curves", type=Path, default=Path("curves.csv"), help="loss against seconds of solving")
    args = parser.parse_args()
    print("| loss | tool | seconds | exact loss |")
    with tempfile.TemporaryDirectory() as folder, args.curves.open("w", newline="") as file:
        curves = csv.writer(file)
        curves.writerow(["loss", "tool", "seconds", "value"])
        for loss in ("poisson", "bernoulli"):
            for tool, seconds, final, curve in compare(args.config, loss, Path(folder)):
                print(f"| {loss} | {tool} | {seconds:.1f} | {final:.4f} |", flush=True)
                curves.writerows((loss, tool, *point) for point in curve)
    os._exit(0)  # pygenten can crash while Python shuts down.


if __name__ == "__main__":
    main()
