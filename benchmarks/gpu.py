"""Times the GPU back end beside plain CuPy, and beside the time that the memory traffic alone must take.

    python benchmarks/gpu.py [WORKLOADS] [--huge 1e9 2.2e9] [--json]

With no folder of workloads, it draws planted tensors of the same sizes. `--huge` gives the nonzeros of tensors of
87 x 10,000 x 9,998 that are made on the device.
"""

import argparse
import json
import math
import sys
import traceback
from functools import lru_cache, partial
from pathlib import Path

import cupy
import numpy as np
from workloads import CASES, median_seconds, prepare, read

from hpctensor.backends.base import INNER_PRODUCT, Arrangement
from hpctensor.backends.choice import make_backend
from hpctensor.cluster.planted import cut_boxes, draw_box, generator, plant_factors, plant_tensor
from hpctensor.solvers.lbfgs import DEFAULT_MEMORY, LBFGS
from hpctensor.tensor import Entries, Share

SIZES = {
    "milan": ((87, 6_564, 9_998), 10_300_000),
    "taxi": ((265, 265, 24, 365), 5_400_000),
    "web": ((500_000, 1_500_000, 200_000), 10_000_000),
}


@lru_cache(1)
def workload(folder, name):
    if folder:
        return read(folder, name)
    shape, nonzeros = SIZES[name]
    factors = plant_factors(dict(enumerate(shape)), rank=10, seed=0)
    tensor = plant_tensor(list(factors.values()), nonzeros, generator(0))
    cells = Entries.join([draw_box(tensor, box, generator(1, n)) for n, box in enumerate(cut_boxes(tensor))])
    return Share(np.column_stack(cells.coords).astype(np.int64), cells.values.astype(float), shape)


def milliseconds(action, repeats=15):
    return 1e3 * median_seconds(lambda: (action(), cupy.cuda.Device().synchronize()), repeats)


def copy_bytes_per_millisecond():
    source, target = cupy.ones(2**28), cupy.empty(2**28)
    return 2 * source.nbytes / milliseconds(partial(cupy.copyto, target, source))


def plain_mttkrp(coords, values, factors):
    """Gather, multiply, scatter-add."""
    rows = [factor[index] for factor, index in zip(factors, coords, strict=True)]
    for mode, factor in enumerate(factors):
        products = math.prod(rows[:mode] + rows[mode + 1 :], start=values[:, None])
        cupy.add.at(cupy.zeros_like(factor), coords[mode], products)


def kernel_pass(backend, tiles, factors):
    gradients = [backend.zeros(factor.shape) for factor in factors]
    return backend.mttkrp(tiles, factors, gradients, INNER_PRODUCT, 1.0), gradients


def least_bytes(tiles, factors):
    """Every entry and every factor row read once, and every gradient row written once."""
    return sum(tile.indices.nbytes + tile.values.nbytes for tile in tiles) + 2 * sum(f.nbytes for f in factors)


def time_case(folder, name, rank, bandwidth):
    share = workload(folder, name)
    objective, x = prepare(share, rank, "gpu")
    tiles, factors = objective.terms[0].data.listed, objective.layout.exchange.expand(x)
    coords, whole = list(map(cupy.asarray, share.coords.T)), [cupy.random.rand(rows, rank) for rows in share.shape]
    plain = milliseconds(partial(plain_mttkrp, coords, cupy.asarray(share.values), whole), 3)
    kernel = milliseconds(partial(kernel_pass, objective.backend, tiles, factors))
    gradient = milliseconds(partial(objective.evaluate, x))
    solver = LBFGS(objective, LBFGS.Options(memory=DEFAULT_MEMORY))
    states = [solver.start(x)]
    iteration = milliseconds(lambda: states.append(solver.step(states.pop())))
    times = {"plain CuPy": plain, "kernel": kernel, "whole gradient": gradient, "iteration": iteration}
    return times | {"memory traffic": least_bytes(tiles, factors) / bandwidth}


def time_huge(nonzeros, bandwidth, shape=(87, 10_000, 9_998), rank=10):
    """Cells are taken at random gaps along the sort order, so they come distinct and sorted."""
    backend, arrangement = make_backend("gpu", "float64"), Arrangement(outer=(1, 0), inner=(2,))
    factors, tiles = [cupy.random.rand(rows, rank) for rows in shape], []
    slabs = np.array_split(np.arange(shape[1]), math.ceil(nonzeros / backend.tile_entries))
    for slab in slabs:
        cells = len(slab) * shape[0] * shape[2]
        count = math.ceil(nonzeros * len(slab) / shape[1])
        cell = ((cupy.arange(count) + cupy.random.rand(count) * (1 - count / cells)) * (cells / count)).astype(np.int64)
        coords = cell // shape[2] % shape[0], cell // (shape[0] * shape[2]) + int(slab[0]), cell % shape[2]
        entries = Entries(tuple(index.astype(np.uint16) for index in coords), cupy.ones(count, np.float32))
        tiles += backend.pack(entries, arrangement)
    count = sum(len(tile.values) for tile in tiles)
    _, sums = kernel_pass(backend, tiles, [cupy.ones_like(factor) for factor in factors])
    assert all(float(gradient.sum()) == rank * count for gradient in sums), "an entry was lost or counted twice"
    kernel = milliseconds(partial(kernel_pass, backend, tiles, factors), 5)
    return {"kernel": kernel, "memory traffic": least_bytes(tiles, factors) / bandwidth}


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("workloads", type=Path, nargs="?")
    parser.add_argument("--json", action="store_true", help="print a JSON line for each case")
    parser.add_argument("--huge", type=float, nargs="*", default=[1e9], metavar="NONZEROS")
    args = parser.parse_args()
    bandwidth = copy_bytes_per_millisecond()
    drawn = "" if args.workloads else " (drawn)"
    cases = {f"{name}{drawn}, rank {rank}": partial(time_case, args.workloads, name, rank) for name, rank in CASES}
    cases |= {f"{int(nonzeros):,} nonzeros": partial(time_huge, int(nonzeros)) for nonzeros in args.huge}
    failed = []
    for case, measure in cases.items():
        try:
            times = measure(bandwidth)
        except Exception:
            traceback.print_exc()
            failed.append(case)
            continue
        text = f"{case}: " + ", ".join(f"{name} {time:.2f} ms" for name, time in times.items())
        print(json.dumps({"case": case, "milliseconds": times}) if args.json else text, flush=True)
    if failed:
        sys.exit(f"Failed: {'; '.join(failed)}")
    print(f"{make_backend('gpu', 'float64').description}: a copy moves {bandwidth / 1e9:.2f} TB/s")


if __name__ == "__main__":
    main()
