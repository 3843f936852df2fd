"""Times one least-squares gradient in all modes beside an MTTKRP sweep of SPLATT, ALTO and GenTen.

    python benchmarks/gradient.py WORKLOADS --splatt PATH --alto PATH

Our time is a whole evaluation of the objective. A peer's is its own MTTKRP timer, at the best of its settings.
"""

import argparse
import re
import statistics
from functools import partial

import peers
from threadpoolctl import threadpool_limits
from workloads import CASES, REAL_CASES, median_seconds, prepare, read

SWEEPS = 5


def ours(path, rank):
    objective, x = prepare(read(path.parent, path.stem), rank)
    with threadpool_limits(1, "blas"):
        return median_seconds(partial(objective.evaluate, x), 10 * SWEEPS)


def splatt(program, path, rank):
    outputs = [peers.splatt(program, path, rank, SWEEPS, *options) for options in peers.SPLATT_SETTINGS]
    return min(float(re.search(r"MTTKRP\s+([\d.]+)s", output)[1]) for output in outputs) / SWEEPS


def alto(program, path, rank):
    return min(map(float, re.findall(r"it: .*\(([\d.]+) s\)", peers.alto(program, path, rank, SWEEPS))))


def genten(path, rank):
    methods = "MttkrpAllDuplicated", "MttkrpAllIterated"
    outputs = [peers.genten(path, "cp_opt", rank=rank, maxiters=3, mttkrp_all_method=method) for method in methods]
    timers = [re.search(r"MTTKRP-all:\s+([\d.e-]+).*\[(\d+)\]", output) for output in outputs]
    return min(float(timer[1]) / int(timer[2]) for timer in timers)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    peers.add_arguments(parser)
    args, leads = parser.parse_args(), []
    timers = partial(splatt, args.splatt), partial(alto, args.alto), genten, ours
    print("| workload, rank | SPLATT | ALTO | GenTen | hpctensor | ahead of the fastest |")
    for name, rank in REAL_CASES + CASES:
        *theirs, mine = (timer(args.workloads / f"{name}.tns", rank) for timer in timers)
        leads.append(min(theirs) / mine)
        times = " | ".join(f"{1e3 * seconds:,.1f} ms" for seconds in (*theirs, mine))
        print(f"| {name}, {rank} | {times} | {leads[-1]:.1f}x |", flush=True)
    print(f"geometric mean of the planted cases {statistics.geometric_mean(leads[-len(CASES) :]):.2f}x")


if __name__ == "__main__":
    main()
