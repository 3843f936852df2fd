"""How far the CPU kernels are from the limit set by loads and stores.

    python benchmarks/limit.py WORKLOADS

The limit is a loop that only loads each entry's scattered factor rows, and adds them to their gradient rows. It has
the kernel's indices, slabs, threads and prefetching, and none of its values, products, runs or outer rows.
"""

import argparse
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

from workloads import CASES, median_seconds, prepare, read

from hpctensor.backends.base import INNER_PRODUCT
from hpctensor.backends.cpu.code import Function
from hpctensor.backends.cpu.machine import address, host
from hpctensor.objective.losses import Poisson


def write_moves(index_types, width, lanes, distance):
    modes = range(len(index_types))
    arrays = {f"index{n}": f"{index_types[n]}[]" for n in modes}
    code = Function({"entries": "int64"} | arrays | {f"{kind}{n}": "float64[]" for kind in "FG" for n in modes})
    with code.loop(0, code["entries"]) as entry:
        ahead = (entry + distance < code["entries"]).choose(entry + distance, entry)
        for n in modes:
            factor, gradient = code[f"F{n}"], code[f"G{n}"]
            row, later = (code[f"index{n}"][at] * width for at in (entry, ahead))
            for column in range(0, width, lanes):
                if distance:
                    factor.prefetch(later + column), gradient.prefetch(later + column)
                gradient[row + column] = gradient.load(row + column, lanes) + factor.load(row + column, lanes)
    return code.finish()


def limit(backend, tiles, shape, rank):
    inner, lanes = tiles[0].arrangement.inner, backend._lanes(rank)
    widths = [slab.stop - slab.start for slab in backend._slabs(rank)]
    factors = {width: [backend.zeros((shape[mode], width)) for mode in inner] for width in widths}
    gradients = [{w: [backend.zeros(f.shape) for f in factors[w]] for w in widths} for _ in range(backend.threads)]

    def work(distance, thread):
        for width in widths:
            for tile in tiles[thread :: backend.threads]:
                indices = tile.indices[-len(inner) :]
                moves = host().kernel(write_moves, tile.types[0][-len(inner) :], width, lanes, distance)
                moves(len(tile.values), *map(address, (*indices, *factors[width], *gradients[thread][width])))

    with ThreadPoolExecutor(backend.threads) as pool:
        return min(
            median_seconds(
                lambda distance=distance: list(pool.map(partial(work, distance), range(backend.threads))), 15
            )
            for distance in (0, 14, 28)
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("workloads", type=Path)
    folder = parser.parse_args().workloads
    print("| workload, rank | loads and stores | least squares | Poisson |")
    for name, rank in CASES:
        objective, x = prepare(read(folder, name), rank)
        backend, tiles, factors = objective.backend, objective.terms[0].data.listed, objective.layout.exchange.expand(x)
        gradients = objective.layout.exchange.zeros(x.shape[1]).parts
        least = limit(backend, tiles, list(map(len, factors)), rank)
        kernels = (
            median_seconds(partial(backend.mttkrp, tiles, factors, gradients, integrand, 1.0), 15)
            for integrand in (INNER_PRODUCT, Poisson().excess)
        )
        times = " | ".join(f"{1e3 * seconds:.1f} ms, {seconds / least:.1f}x" for seconds in kernels)
        print(f"| {name}, {rank} | {1e3 * least:.1f} ms | {times} |", flush=True)


if __name__ == "__main__":
    main()
