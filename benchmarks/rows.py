"""Each process's peak memory for a tensor with one long mode, beside what `plan` says; and that of `predict`.

python benchmarks/rows.py fit FOLDER [--shape 3000000 100000 50] [--entries 1200000] [--processes 1 4 8]
python benchmarks/rows.py plan FOLDER --shape 28000000 2000000 1400 --entries 30000000 --processes 128 2048
python benchmarks/rows.py predict FOLDER [--entries 10000000] [--processes 1 4 8]

Inputs are written to FOLDER, unless they are there. Seconds are CPU time, and include that of waiting for messages.
"""

import argparse
import json
import os
import resource
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

PIECE = 2**20


def cells(shape, count, seed):
    """Half of each mode's draws are even, and half follow Zipf's law, with the popular rows first."""
    import polars as pl

    rng = np.random.default_rng(seed)
    yield pl.DataFrame({f"mode{n}": [1, rows] for n, rows in enumerate(shape)})
    for start in range(2, count, PIECE):
        draws = rng.random((len(shape), min(PIECE, count - start)))
        rows = [np.where(u < 0.5, 1 + 2 * u * n, n ** (2 * u - 1)) for u, n in zip(draws, shape, strict=True)]
        yield pl.DataFrame({f"mode{n}": own.astype(np.int64) for n, own in enumerate(rows)})


def written(folder, shape, count, suffix):
    path = folder / f"{'x'.join(map(str, shape))}-{count}{suffix}"
    if not path.exists():
        with path.open("wb") as file:
            for n, piece in enumerate(cells(shape, count, seed=int(suffix == ".csv"))):
                if suffix == ".csv":
                    piece.write_csv(file, include_header=n == 0)
                else:
                    piece.with_columns(value=1).write_csv(file, include_header=False, separator=" ")
    return path


def measured(processes, *arguments):
    """What a command prints, and the largest peak in MB and CPU time among its processes."""
    with tempfile.TemporaryDirectory() as notes:
        command = ["mpiexec", "-n", processes, sys.executable, __file__, "--worker", notes, *arguments]
        environment = os.environ | {"OMP_NUM_THREADS": "1", "MPIEXEC_TIMEOUT": "900"}
        printed = subprocess.run(list(map(str, command)), env=environment, stdout=subprocess.PIPE, check=True).stdout
        return printed, *np.max([json.loads(path.read_text()) for path in Path(notes).iterdir()], axis=0)


def work(notes, *arguments):
    import runpy

    sys.argv = ["hpctensor", *arguments]
    try:
        runpy.run_module("hpctensor", run_name="__main__")
    finally:
        used = resource.getrusage(resource.RUSAGE_SELF)
        Path(notes, str(os.getpid())).write_text(json.dumps([used.ru_maxrss * 1024e-6, used.ru_utime + used.ru_stime]))


def fitted(path, processes, keys, model):
    # So many iterations fill the solver's memory, and a checkpoint is written on the way.
    more = "--set=solver.max_iterations=7", "--set=checkpoint.every=20s", f"--output={model}", "--overwrite"
    return measured(processes, "fit", path, *keys, *more, "--restart", "--json")[1:]


def planned(path, processes, keys):
    printed, *used = measured(1, "plan", path, *keys, f"--processes={processes}", "--json")
    return json.loads(printed), *used


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("what", choices=["fit", "plan", "predict"])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--shape", type=int, nargs="+")
    parser.add_argument("--entries", type=int)
    parser.add_argument("--processes", type=int, nargs="+", default=[1, 4, 8])
    parser.add_argument("--losses", nargs="+", default=["gaussian", "poisson"])
    parser.add_argument("--rank", type=int, default=4)
    args = parser.parse_args()
    args.folder.mkdir(exist_ok=True)
    model = args.folder / "model.h5"

    if args.what == "predict":
        shape = args.shape or [100_000, 20_000, 50]
        fitted(written(args.folder, shape, 300_000, ".tns"), 1, [f"--rank={args.rank}", "--set=starts=1"], model)
        print("| cells | processes | peak, MB | seconds |")
        for suffix in (".csv", ".tns"):
            path = written(args.folder, shape, args.entries or 10_000_000, suffix)
            for processes in args.processes:
                output = f"--output={args.folder / f'predictions-{processes}.csv'}"
                _, peak, seconds = measured(processes, "predict", model, path, output, "--overwrite")
                print(f"| {suffix} | {processes} | {peak:.0f} | {seconds:.1f} |", flush=True)
        return

    path = written(args.folder, args.shape or [3_000_000, 100_000, 50], args.entries or 1_200_000, ".tns")
    print(f"| loss | processes | planned, MB | grid | {args.what}'s peak, MB | its seconds |")
    for loss in args.losses:
        keys = [f"--rank={args.rank}", f"--set=loss={loss}"]
        for processes in args.processes:
            plan, *used = planned(path, processes, keys)
            peak, seconds = fitted(path, processes, keys, model) if args.what == "fit" else used
            [grid] = (" x ".join(map(str, tensor["grid"])) for tensor in plan["tensors"].values())
            estimate = plan["memory_per_process"] / 1e6
            print(f"| {loss} | {processes} | {estimate:.0f} | {grid} | {peak:.0f} | {seconds:.1f} |", flush=True)


if __name__ == "__main__":
    work(*sys.argv[2:]) if sys.argv[1:2] == ["--worker"] else main()
