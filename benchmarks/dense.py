"""Dense arrays, with and without NaN, beside TensorLy and GenTen.

    python benchmarks/dense.py [--seeds 3]

The arrays are planted, with noise of a tenth. A peer is stopped, with hindsight, at the first iteration that is within
0.1% of the best error, and a start that does not get there is not counted. Our times are those of the whole call.
"""

import argparse
import json
import statistics
import tempfile
import time
import tracemalloc
from pathlib import Path

import numpy as np
import peers
import tensorly as tl
from tensorly.decomposition import parafac

import hpctensor as ht

CASES = [((60, 60, 60, 60), 10), ((300, 300, 300), 20)]
MOST_ITERATIONS = 100


def planted(shape, rank, is_signed, missing, rng):
    x = tl.cp_to_tensor((None, [rng.normal(size=(n, rank)) if is_signed else rng.random((n, rank)) for n in shape]))
    x += rng.normal(0, 0.1 * x.std(), shape)
    x[rng.random(shape) < missing] = np.nan
    return np.ascontiguousarray(x)


def ours(x, rank, **keys):
    start = time.perf_counter()
    fit = ht.fit(x, rank, **keys).summary["tensors"]["x"]["fit"]
    return np.array([[time.perf_counter() - start, 1 - fit]])


def tensorly(x, rank, seed, enough):
    """Its error is over the norm of the array as it has filled it in, so that is put right."""
    is_known = ~np.isnan(x)
    mask, filled, trace = None if is_known.all() else is_known.astype(float), np.nan_to_num(x), []
    over = np.sqrt(is_known.mean())
    start = time.perf_counter()

    def note(_, error):
        trace.append((time.perf_counter() - start, error / over if len(trace) > 1 else 1.0))
        return bool(trace[-1][1] <= enough)

    keys = {"init": "random", "random_state": seed, "tol": 1e-7, "return_errors": True}
    parafac(filled, rank, n_iter_max=MOST_ITERATIONS, mask=mask, callback=note, **keys)
    return np.array(trace)


def genten(x, rank, seed):
    keys = {"mttkrp_method": "MttkrpPhan"}
    with tempfile.TemporaryDirectory() as folder:
        np.savez(Path(folder) / "x.truth.npz", dense=x)
        output = peers.genten(
            Path(folder) / "x", "cp_als", rank=rank, maxiters=MOST_ITERATIONS, tol=1e-7, seed=seed, **keys
        )
    return peers.genten_trace(output) * [1, -1] + [0, 1]


def seconds_to(enough, traces):
    times = [trace[trace[:, 1] <= enough][0, 0] for trace in traces if trace[:, 1].min() <= enough]
    slowest = f"over {statistics.median(trace[-1, 0] for trace in traces):.2f} s"
    return f"{statistics.median(times):.2f} s ({len(times)} of {len(traces)})" if times else slowest


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--missing", type=json.loads, nargs="+", default=[0, 0.1])
    args = parser.parse_args()
    seeds = range(1, args.seeds + 1)
    print("| array, rank | factors | NaN | one start | default | TensorLy | GenTen | our memory, with the array |")
    for shape, rank in CASES:
        for is_signed, missing in ((is_signed, share) for share in args.missing for is_signed in (False, True)):
            x = planted(shape, rank, is_signed, missing, np.random.default_rng(rank))
            tracemalloc.start()
            enough = 1.001 * ours(x, rank)[0, 1]
            memory = 1 + tracemalloc.get_traced_memory()[1] / x.nbytes
            tracemalloc.stop()
            traces = [[ours(x, rank, seed=seed, **keys) for seed in seeds] for keys in ({"starts": 1}, {})]
            traces.append([tensorly(x, rank, seed, enough) for seed in seeds])
            times = [seconds_to(enough, own) for own in traces]
            times.append("" if missing else seconds_to(enough, [genten(x, rank, seed) for seed in seeds]))
            case = f"{shape[0]}^{len(shape)}, {rank} | {'normal' if is_signed else 'uniform'} | {missing:.0%}"
            print(f"| {case} | {' | '.join(times)} | {memory:.2f}x |", flush=True)


if __name__ == "__main__":
    main()
