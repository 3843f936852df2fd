"""Times one least-squares gradient in all modes beside an MTTKRP sweep of SPLATT, ALTO and GenTen.

    python benchmarks/gradient.py WORKLOADS --splatt PATH --alto PATH

Our time is a whole evaluation of the objective. A peer's is its own MTTKRP timer, at the best of its settings.
"""

import argparse
import os
import re
import subprocess
import sys
from functools import partial
from pathlib import Path

from threadpoolctl import threadpool_limits
from workloads import CASES, median_seconds, prepare, read

SWEEPS = 5
THREADS = len(os.sched_getaffinity(0))


def output_of(*command):
    threads = {"OMP_NUM_THREADS": str(THREADS), "OMP_PROC_BIND": "spread", "OPENBLAS_NUM_THREADS": "1"}
    return subprocess.check_output(list(map(str, command)), env=os.environ | threads, text=True, timeout=900)


def ours(folder, name, rank):
    objective, x = prepare(read(folder, name), rank)
    with threadpool_limits(1, "blas"):
        return median_seconds(partial(objective.evaluate, x), 4 * SWEEPS)


def splatt(program, folder, name, rank):
    command = (
        program,
        "cpd",
        folder / f"{name}.tns",
        "-r",
        rank,
        "-i",
        SWEEPS,
        "--tol",
        0,
        "-t",
        THREADS,
        "--nowrite",
        "-v",
    )
    outputs = [output_of(*command, *extra) for extra in ([], ["--csf=all"], ["--tile"], ["--csf=all", "--tile"])]
    return min(float(re.search(r"MTTKRP\s+([\d.]+)s", output)[1]) for output in outputs) / SWEEPS


def alto(program, folder, name, rank):
    output = output_of(program, "--rank", rank, "-m", SWEEPS, "-e", 1e-12, "-i", folder / f"{name}.tns")
    return min(map(float, re.findall(r"it: .*\(([\d.]+) s\)", output)))


def genten(folder, name, rank):
    script = Path(__file__).with_name("genten_mttkrp.py")
    outputs = [output_of(sys.executable, script, folder, name, rank, method) for method in ("Duplicated", "Iterated")]
    timers = [re.search(r"MTTKRP-all:\s+([\d.e-]+).*\[(\d+)\]", output) for output in outputs]
    return min(float(timer[1]) / int(timer[2]) for timer in timers)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("workloads", type=Path)
    parser.add_argument("--splatt", type=Path, help="the splatt program")
    parser.add_argument("--alto", type=Path, help="ALTO's cpd64 program")
    parser.add_argument("--no-genten", action="store_true", help="leave out pygenten")
    args = parser.parse_args()
    peers = {"SPLATT": partial(splatt, args.splatt)} if args.splatt else {}
    peers |= {"ALTO": partial(alto, args.alto)} if args.alto else {}
    peers |= {} if args.no_genten else {"GenTen": genten}
    print("| workload, rank |", " | ".join(peers), "| hpctensor | ahead of the fastest |")
    for name, rank in CASES:
        *theirs, mine = (timer(args.workloads, name, rank) for timer in (*peers.values(), ours))
        times = " | ".join(f"{1e3 * seconds:,.0f} ms" for seconds in (*theirs, mine))
        print(f"| {name}, {rank} | {times} | {min(theirs, default=mine) / mine:.1f}x |", flush=True)


if __name__ == "__main__":
    main()
