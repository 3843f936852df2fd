"""Time to within 0.1% of the best fit, or of the best Poisson loss, beside SPLATT, ALTO and GenTen.

    python benchmarks/solving.py WORKLOADS --splatt PATH --alto PATH --trips trips.yaml

Every tool makes one start for each of five seeds. A start that falls short is followed by the next seed's, and costs
the time until its progress drops below a tolerance: the one that suits that tool best.
"""

import argparse
import re
import statistics
import subprocess
import sys
import tempfile
import time
from bisect import bisect
from functools import cache, partial
from pathlib import Path

import numpy as np
import peers
from workloads import REAL_CASES, read, table_of

import hpctensor as ht

SEEDS = [1, 2, 3, 4, 5]
MOST_ITERATIONS = 300
GENTEN_ALS = {"mttkrp_method": "MttkrpPerm"}
# So many times our own time, after which a peer is stopped.
PATIENCE = {"cp_opt": 60, "APR": 10}


def seconds_to(target, traces):
    """The median over seeds. A trace's second column rises."""

    def cost(trace, tolerance):
        stop = next(iter(np.flatnonzero(abs(np.diff(trace[:, 1])) < tolerance) + 1), len(trace) - 1)
        reached = np.flatnonzero(trace[: stop + 1, 1] >= target)
        return (trace[reached[0], 0], True) if len(reached) else (trace[stop, 0], False)

    def from_seed(costs):
        first = next((n for n, (_, reached) in enumerate(costs) if reached), None)
        return np.inf if first is None else sum(seconds for seconds, _ in costs[: first + 1])

    by_tolerance = ([cost(trace, tolerance) for trace in traces] for tolerance in (1e-4, 1e-5, 1e-6, 1e-7, 0))
    return min(statistics.median(from_seed(own[n:] + own[:n]) for n in range(len(own))) for own in by_tolerance)


def our_traces(share, rank, loss, **settings):
    """Of the fit, or of the loss per event with its sign turned."""
    traces = []
    ht.fit(share, rank, loss=loss, max_iterations=1, **settings)  # It compiles the kernels.
    for seed in SEEDS:
        model = ht.fit(share, rank, loss=loss, seed=seed, **settings)
        objective = model.history["objective"]
        if loss == "gaussian":
            score = 1 - np.sqrt(objective / (share.values @ share.values))
        else:
            score = -objective / share.values.sum()
        traces.append(np.column_stack([model.history["seconds"], score]))
    return traces


def row(name, tool, seconds, traces, target):
    reached = sum(trace[:, 1].max() >= target for trace in traces)
    if seconds == np.inf:
        seconds = statistics.median(trace[-1, 0] for trace in traces)
    best = max(trace[:, 1].max() for trace in traces)
    print(
        f"| {name} | {tool} | {reached} of {len(SEEDS)} | {'over ' * (not reached)}{seconds:.3f} s | {best:.6g} |",
        flush=True,
    )


def least_squares(args, path, rank):
    share = read(path.parent, path.stem)
    traces = {"hpctensor": our_traces(share, rank, "gaussian", starts=1)}
    traces["hpctensor, the default"] = our_traces(share, rank, "gaussian")
    splatt, options = partial(peers.splatt, args.splatt, path, rank), []
    if "SPLATT" in args.peers:
        options = min(peers.SPLATT_SETTINGS, key=lambda options: peers.splatt_trace(splatt(10, *options))[-1, 0])
    runs = {
        "SPLATT": lambda seed: peers.splatt_trace(splatt(MOST_ITERATIONS, "--seed", seed, *options, tolerance=1e-7)),
        "ALTO": lambda seed: peers.alto_trace(
            peers.alto(args.alto, path, rank, MOST_ITERATIONS, "-x", seed, tolerance=1e-7)
        ),
        "GenTen CP-ALS": lambda seed: peers.genten_trace(
            peers.genten(path, "cp_als", rank=rank, maxiters=MOST_ITERATIONS, tol=1e-7, seed=seed, **GENTEN_ALS)
        ),
    }
    traces |= {tool: list(map(run, SEEDS)) for tool, run in runs.items() if tool.split()[0] in args.peers}
    target = 0.999 * max(trace[:, 1].max() for own in traces.values() for trace in own)
    ours = statistics.median(trace[-1, 0] for trace in traces["hpctensor"])

    def cp_opt(seed, iterations):
        keys = {"rank": rank, "maxiters": iterations, "seed": seed, "ftol": 1e-12, "gtol": 1e-12}
        trace = peers.genten_trace(peers.genten(path, "cp_opt", mttkrp_all_method="MttkrpAllDuplicated", **keys))
        # What this solver calls the fit is one less the squared error.
        return np.column_stack([trace[:, 0], 1 - np.sqrt(1 - trace[:, 1])])

    if "GenTen" in args.peers:
        iterations = int(PATIENCE["cp_opt"] * ours / (cp_opt(1, 10)[-1, 0] / 10)) + 1
        traces["GenTen CP-OPT"] = [cp_opt(seed, iterations) for seed in SEEDS]
    for tool, own in traces.items():
        row(f"{path.stem}, {rank}", tool, seconds_to(target, own), own, target)
    return target, traces, options


def poisson(args, path, rank):
    share = read(path.parent, path.stem)
    # With no prior, the objective is the peer's.
    traces = {"hpctensor": our_traces(share, rank, "poisson", prior=0, starts=1)}
    traces["hpctensor, the default search"] = our_traces(share, rank, "poisson", prior=0)
    best = max(trace[:, 1].max() for own in traces.values() for trace in own)
    target = best - 0.001 * abs(best)
    ours = min(seconds_to(target, own) for own in traces.values())

    def apr(seed, inner, iterations):
        output = peers.alto(args.alto, path, rank, iterations, "-l", "APR", "-n", inner, "-x", seed)
        seconds, likelihood = (
            float(re.search(rf"{key}\s+= (\S+)", output)[1]) for key in ("main iteration time", "lihood")
        )
        return seconds, likelihood / share.values.sum()

    # It prints its loss only at the end, so the first iteration that will do is found by bisection.
    for inner in (10, 2):
        most, own = int(PATIENCE["APR"] * ours / (apr(1, inner, 2)[0] / 2)) + 1, []
        for seed in SEEDS:
            after = cache(partial(apr, seed, inner))
            if after(most)[1] >= target:
                first = bisect(range(most), False, lo=1, key=lambda count, after=after: after(count)[1] >= target)
                own.append(np.array([after(first)]))
            else:
                own.append(np.array([after(most)]))
        traces[f"ALTO CP-APR, {inner} inner iterations"] = own
    for tool, own in traces.items():
        row(f"{path.stem}, {rank}", tool, seconds_to(target, own), own, target)


def whole_commands(args, path, rank, target, traces, options):
    """Each tool stops at the iteration at which it is known to reach the fit."""

    def ours(source, seed, iterations):
        keys = f"--rank={rank}", f"--seed={seed}", "--set=starts=1", f"--set=max_iterations={iterations}"
        hpctensor("fit", source, *keys, "--output", Path(folder) / "m.h5", "--overwrite")

    with tempfile.TemporaryDirectory() as folder:
        hpctensor("convert", path, stored := Path(folder) / "x.h5")
        commands = [
            ("hpctensor", "from text", partial(ours, path)),
            ("hpctensor", "from HDF5", partial(ours, stored)),
            ("SPLATT", "", lambda seed, count: peers.splatt(args.splatt, path, rank, count, "--seed", seed)),
            ("SPLATT", "tuned", lambda seed, n: peers.splatt(args.splatt, path, rank, n, "--seed", seed, *options)),
            ("ALTO", "", lambda seed, count: peers.alto(args.alto, path, rank, count, "-x", seed)),
        ]
        for tool, how, command in commands:
            reached = {
                seed: np.flatnonzero(trace[:, 1] >= target) for seed, trace in zip(SEEDS, traces[tool], strict=True)
            }
            times = [timed(partial(command, seed, at[0] + 1)) for seed, at in reached.items() if len(at)]
            print(
                f"| whole command | {tool} {how} | {len(times)} of {len(SEEDS)} | {statistics.median(times):.2f} s |",
                flush=True,
            )
        (tiny := Path(folder) / "tiny.tns").write_text("1 1 1 1\n2 2 2 1\n1 2 1 3\n")
        for arguments in (["--help"], ["fit", tiny, "--rank=2", "--output", Path(folder) / "m.h5", "--overwrite"]):
            print(
                f"| {arguments[0]} | {statistics.median(timed(partial(hpctensor, *arguments)) for _ in SEEDS):.2f} s |"
            )


def hpctensor(*arguments):
    subprocess.run([sys.executable, "-m", "hpctensor", *map(str, arguments)], check=True, capture_output=True)


def timed(action):
    start = time.perf_counter()
    action()
    return time.perf_counter() - start


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    peers.add_arguments(parser)
    parser.add_argument("--trips", type=Path, required=True, help="a configuration of one table of counts")
    parser.add_argument("--only", nargs="+", default=["milan", "taxi", "trips"])
    parser.add_argument("--loss", nargs="+", default=["gaussian", "poisson"])
    parser.add_argument("--peers", nargs="+", default=["SPLATT", "ALTO", "GenTen"])
    parser.add_argument("--seeds", type=int, default=len(SEEDS))
    args = parser.parse_args()
    SEEDS[:] = range(1, args.seeds + 1)
    with tempfile.TemporaryDirectory() as folder:
        trips, path = table_of(args.trips), Path(folder) / "trips.tns"
        np.savez(path.with_suffix(".truth.npz"), coords=trips.coords, values=trips.values, shape=trips.shape)
        np.savetxt(path, np.column_stack([trips.coords + 1, trips.values]), "%d")
        cases = {
            "milan": (args.workloads / "milan.tns", 10),
            "taxi": (args.workloads / "taxi.tns", 16),
            "trips": (path, 10),
        } | {name: (args.workloads / f"{name}.tns", rank) for name, rank in [*REAL_CASES, ("web", 16)]}
        print("| data, rank | tool | starts that reach it | seconds | the best result |")
        for name in args.only if "gaussian" in args.loss else []:
            found = least_squares(args, *cases[name])
            if name == "milan" and {"SPLATT", "ALTO"} <= {*args.peers}:
                whole_commands(args, *cases[name], *found)
        for name in args.only if "poisson" in args.loss else []:
            poisson(args, *cases[name])


if __name__ == "__main__":
    main()
