"""Constrained fits beside TensorLy and MatCoupLy, and what constraints add to an iteration. Times are CPU seconds.

OMP_NUM_THREADS=1 python benchmarks/constraints.py peers BIKES      # needs tensorly and matcouply
OMP_NUM_THREADS=1 python benchmarks/constraints.py iteration WORKLOADS
OMP_NUM_THREADS=1 python benchmarks/constraints.py recovery tests
"""

import argparse
import statistics
import sys
import time
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
from threadpoolctl import threadpool_limits
from workloads import planned, read, start_of

import hpctensor as ht
from hpctensor.search.feasible import feasible
from hpctensor.solvers.lbfgs import LBFGS

SEEDS, RANK, MARGINS = range(2), 4, (1e-3, 1e-5)


def timed(run):
    start = time.process_time()
    return run(), time.process_time() - start


def bikes(folder):
    tables = [pd.read_csv(folder / f"{city}.csv.gz", index_col=0) for city in ("oslo", "bergen", "trondheim")]
    hours = sorted(set().union(*(table.columns for table in tables)), key=float)
    return [table.reindex(columns=hours).fillna(0).to_numpy(float) for table in tables]


def peaks(seed, shape=(100, 80, 60)):
    """Overlapping peaks in the first mode, with noise of a third of the signal's norm."""
    rng = np.random.default_rng(seed)
    first = np.exp(-(((np.linspace(0, 1, shape[0])[:, None] - np.linspace(0.2, 0.8, RANK)) / 0.15) ** 2))
    x = np.einsum("ir,jr,kr->ijk", first, *(rng.random((rows, RANK)) for rows in shape[1:]))
    return x + rng.normal(size=shape) * np.sqrt(np.mean(x * x)) / 3


def matcouply(matrices, keys, seed, **limit):
    """Its squared errors, over the data's squared norm."""
    from matcouply.decomposition import cmf_aoadmm

    options = limit | {"random_state": seed, "return_errors": True}
    return np.square(cmf_aoadmm(matrices, RANK, **keys, **options)[1].rec_errors[1:])


def tensorly(x, keys, seed, **limit):
    from tensorly.decomposition import constrained_parafac

    options = limit | {"random_state": seed, "init": "random", "return_errors": True}
    return np.square(constrained_parafac(x, RANK, **keys, **options)[1])


def cases(folder, seed):
    """Each has its name, the peer, our source and keys, and the data's squared norm."""
    matrices, x = bikes(folder), peaks(seed)
    coupled = {f"x{n}": {"data": m, "modes": [f"station{n}", "time"], "weight": 1} for n, m in enumerate(matrices)}
    size = sum(np.square(matrix).sum() for matrix in matrices)
    for name, theirs, ours in (
        ("nonnegative", {"non_negative": True}, {}),
        ("nonnegative, unimodal time", {"non_negative": True, "unimodal": {2: True}}, {"time": "unimodal"}),
    ):
        keys = {"nonnegative": True, "constraints": ours}
        yield f"bikes, {name}", partial(matcouply, matrices, theirs, seed), {"tensors": coupled}, keys, size
    for name, theirs, ours in (
        ("nonnegative", {"non_negative": True}, {"mode0": "nonnegative"}),
        ("simplex", {"non_negative": {1: True, 2: True}, "simplex": {0: 1.0}}, {"mode0": "simplex"}),
        ("unimodal", {"non_negative": {1: True, 2: True}, "unimodality": {0: True}}, {"mode0": "unimodal"}),
    ):
        keys = {"nonnegative": ["mode1", "mode2"], "constraints": ours}
        yield f"dense, {name}", partial(tensorly, x, theirs, seed), x, keys, np.square(x).sum()


def peers(folder):
    """The peer runs to its own stop. Each side is then timed to the iteration from which it stays near that end."""
    margins = " | ".join(f"within {margin:g}: peer, ours" for margin in MARGINS)
    print(f"| problem | seed | peer's objective | ours | peer to its stop | {margins} | ours to its stop | 8 starts |")
    for seed in SEEDS:
        for name, peer, source, keys, size in cases(folder, seed):
            peer(n_iter_max=1)
            errors, whole = timed(peer)
            fit = partial(ht.fit, source, RANK, seed=seed, ridge=0, **keys)
            fit(starts=1, max_iterations=1)
            single, to_stop = timed(partial(fit, starts=1))
            cells = [f"{errors[-1]:.5f}", f"{single.summary['objective'] / size:.5f}", f"{whole:.2f}"]
            for margin in MARGINS:
                # ADMM's early iterates break the constraints, and may pass below its end on their way.
                far = np.flatnonzero(abs(errors / errors[-1] - 1) > margin)
                theirs = timed(partial(peer, n_iter_max=int(far.max(initial=-1)) + 2))[1]
                near = np.flatnonzero(single.history["objective"] / size <= (1 + margin) * errors[-1])
                ours = timed(partial(fit, starts=1, max_iterations=int(near[0]) + 1))[1] if len(near) else np.inf
                cells.append(f"{theirs:.2f}, {ours:.2f}")
            print("|", " | ".join([name, str(seed), *cells, f"{to_stop:.2f}", f"{timed(fit)[1]:.2f}"]), "|")


def iteration(folder):
    share, smooth = read(folder, "milan"), {"mode1": {"smooth": 1}}
    choices = {
        "nonnegative": {},
        "smooth, simplex": smooth | {"mode2": "simplex"},
        "smooth, simplex rows": smooth | {"mode2": {"simplex": "rows"}},
    }
    print("| loss | constraints | iteration | passes | ratio |")
    for loss in ("gaussian", "poisson"):
        runs = {}
        for name, constraints in choices.items():
            settings, objective = planned(share, 10, loss=loss, nonnegative=True, constraints=constraints)
            solver = LBFGS(objective, settings)
            runs[name] = [solver, solver.start(feasible(objective, start_of(objective, 10))), []]
        # They take turns, so that a noisy spell hits them all.
        for _ in range(30):
            for run in runs.values():
                run[1], seconds = timed(partial(run[0].step, run[1]))
                run[2].append(seconds)
        means = {name: statistics.mean(times[1:]) for name, (*_, times) in runs.items()}
        for name, mean in means.items():
            passes = (runs[name][0].objective.work.passes - 1) / 30
            print(f"| {loss} | {name} | {1e3 * mean:.0f} ms | {passes:.2f} | {mean / means['nonnegative']:.2f} |")


def recovery(folder):
    """On the tests' planted models, with noise of deviation 1: the error of the whole model, over the truth's norm."""
    sys.path.insert(0, str(folder))
    from oracles import dense, planted, reconstruct
    from shaped import SHAPES, planted_case

    def errors(name, seed):
        rng = np.random.default_rng(seed)
        hour, zone, kind, item = planted((60, 9, 8, 8), 3, rng, share=0.8)
        mean = dense(
            planted_case(name, rng) if name in SHAPES else [hour, hour, kind] if name == "twice" else [hour, zone, kind]
        )
        x, tensor = mean + rng.normal(size=mean.shape), "x"
        if name == "of":
            fine = {"data": x, "modes": ["hour", "zone", "kind"]}
            mean, tensor = dense([hour.reshape(-1, 3, 3).sum(axis=1), item]), "y"
            x = mean + rng.normal(size=mean.shape)
            days = {"name": "day", "from": 0, "every": 3, "of": "hour"}
            model = ht.fit({"tensors": {"x": fine, "y": {"data": x, "modes": [days, "item"]}}}, 3)
        elif name == "twice":
            model = ht.fit(x, 3, modes=["person", "person", "topic"])
        else:
            auto = {"smooth": {"smooth": "auto"}, "cyclic": {"smooth": "auto", "cyclic": True}}
            model = ht.fit(x, 3, constraints={"mode0": auto.get(name, SHAPES[name][0])})
        found = reconstruct(ht.fit(x, 3)), reconstruct(model, tensor)
        return [np.linalg.norm(each - mean) / np.linalg.norm(mean) for each in found]

    print("| constraint | error without | with | draws improved |")
    for name in (*SHAPES, "twice", "of"):
        free, held = np.transpose([errors(name, seed) for seed in range(100, 108)])
        print(f"| {name} | {free.mean():.3f} | {held.mean():.3f} | {(held < free).sum()} of {len(free)} |")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("measure", choices=["peers", "iteration", "recovery"])
    parser.add_argument("folder", type=Path)
    args = parser.parse_args()
    with threadpool_limits(1, "blas"):
        {"peers": peers, "iteration": iteration, "recovery": recovery}[args.measure](args.folder)
