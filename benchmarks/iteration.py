"""What an L-BFGS iteration costs beyond its kernel, how it scales to two processes, and peak memory.

python benchmarks/iteration.py WORKLOADS
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

ROUNDS, ITERATIONS = 3, 25


def time_iterations(folder, name, rank):
    from threadpoolctl import threadpool_limits
    from workloads import planned, read, start_of

    from hpctensor.solvers.lbfgs import LBFGS

    settings, objective = planned(read(folder, name), rank, method="lbfgs")
    solver, work = LBFGS(objective, settings), objective.work
    with threadpool_limits(1, "blas"):
        state = solver.start(start_of(objective, rank))
        for _ in range(settings.memory + 1):
            state = solver.step(state)
        start, kernel, passes = time.perf_counter(), work.kernel_seconds, work.passes
        for _ in range(ITERATIONS):
            state = solver.step(state)
    if objective.comm.is_root:
        totals = time.perf_counter() - start, work.kernel_seconds - kernel, work.passes - passes
        print(json.dumps([total / ITERATIONS for total in totals]))


def peak_bytes(tensor, rank):
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-m", "hpctensor", "fit", tensor.resolve(), f"--rank={rank}", "--json"]
        with subprocess.Popen(command, cwd=folder, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as process:
            summary = json.loads(process.stdout.read())
            return 1024 * os.wait4(process.pid, 0)[2].ru_maxrss, summary["tensors"]["x"]["nonzeros"]


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("workloads", type=Path)
    parser.add_argument("--name", default="milan")
    parser.add_argument("--rank", type=int, default=10)
    parser.add_argument("--worker", action="store_true", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.worker:
        return time_iterations(args.workloads, args.name, args.rank)

    # Rounds alternate between the layouts, so that a noisy spell hits them all.
    results = {(1, 1): [], (1, 2): [], (2, 1): []}
    for _ in range(ROUNDS):
        for processes, threads in results:
            command = ["mpiexec", "-n", str(processes), sys.executable, *sys.argv, "--worker"]
            environment = os.environ | {"OMP_NUM_THREADS": str(threads), "MPIEXEC_TIMEOUT": "600"}
            results[processes, threads].append(json.loads(subprocess.check_output(command, env=environment)))
    print("| processes x threads | iteration | passes | their time | ratio | speed-up |")
    for (processes, threads), rounds in results.items():
        whole, kernel, passes = map(statistics.median, zip(*rounds, strict=True))
        speed_up = statistics.median(times[0] for times in results[1, 1]) / whole
        times = f"{1e3 * whole:.1f} ms | {passes:.2f} | {1e3 * kernel:.1f} ms"
        print(f"| {processes} x {threads} | {times} | {whole / kernel:.2f} | {speed_up:.2f} |")

    with tempfile.TemporaryDirectory() as folder:
        (tiny := Path(folder) / "tiny.tns").write_text("1 1 1 1\n2 2 2 1\n")
        tensor = args.workloads / f"{args.name}.tns"
        # Each runs twice, so that compiling is not counted.
        (idle, _), (peak, nonzeros) = ([peak_bytes(path, args.rank) for _ in range(2)][1] for path in (tiny, tensor))
    print(f"peak {peak / 1e6:.0f} MB, idle {idle / 1e6:.0f} MB: {(peak - idle) / nonzeros:.1f} bytes a nonzero")


if __name__ == "__main__":
    main()
