"""Streams a table of counts along its last mode, beside static fits and GenTen's OnlineGCP.

    python benchmarks/stream.py trips.yaml --picture losses.png

Static fits have no prior, as streams have none. Every loss of a whole model is computed here, exactly.
"""

import argparse
import os
import time
from pathlib import Path

import numpy as np
import psutil
from matplotlib.figure import Figure
from workloads import exact_loss, loss_of, table_of

import hpctensor as ht

WARMUP = 14
METHODS = "auto", "online_gcp", "online_sgd"


def stream(share, rank=10, loss="poisson", **settings):
    return ht.stream(share, rank, loss=loss, mode=f"mode{len(share.shape) - 1}", warmup=WARMUP, **settings)


def milliseconds(model):
    return 1e3 * model.stream["seconds"][WARMUP:].mean()


def days(share, start, stop):
    inside = (share.coords[:, -1] >= start) & (share.coords[:, -1] < stop)
    coords = share.coords[inside] - np.eye(len(share.shape), dtype=int)[-1] * start
    return ht.Share(coords, share.values[inside], (*share.shape[:-1], stop - start))


def genten(share, penalty, rate):
    """From our warm start, with the solver settings of GenTen's own example for sparse counts."""
    import pygenten
    import pyttb

    np.ascontiguousnarray = np.ascontiguousarray  # pygenten 0.1.5 calls it by this name.
    parts = [days(share, 0, WARMUP), *(days(share, day, day + 1) for day in range(WARMUP, share.shape[-1]))]
    first, *slices = (pyttb.sptensor(part.coords, part.values[:, None], part.shape) for part in parts)
    warm = ht.fit(parts[0], 10, loss="poisson", prior=0)
    *spatial, times = warm.factors.values()
    times = times * warm.weights["x"]
    solver = {"sampling": "stratified", "fnzs": 10_000, "fzs": 10_000, "gnzs": 1000, "gzs": 1000, "hash": True}
    solver |= {"fuse": True, "maxiters": 5, "fails": 3, "epochiters": 100, "gcp-tol": 1e-5}
    window = {"window-size": 30, "window-penalty": penalty, "window-method": "reservoir", "streaming-solver": "sgd"}
    start = time.perf_counter()
    model, _, _ = pygenten.online_gcp(
        slices,
        first,
        pyttb.ktensor([*spatial, times]),
        solver | {"rate": 1.0},
        solver | {"rate": rate},
        type="poisson",
        rank=10,
        printitn=0,
        **window,
    )
    seconds = (time.perf_counter() - start) / len(slices)
    factors = [*model.factor_matrices[:-1], np.vstack([times, model.factor_matrices[-1] * model.weights])]
    return exact_loss("poisson", np.ones(10), factors, share.coords, share.values), 1e3 * seconds


def beside_genten(share):
    stream(share)  # Compiles the kernels.
    for seed in range(5):
        model = stream(share, seed=seed)
        print(f"| hpctensor, seed {seed} | {loss_of(model, 'poisson', share):.4f} | {milliseconds(model):.2f} ms |")
    for penalty, rate in ((10, 1e-3), (10, 1e-4), (1, 1e-4), (1, 1e-5)):
        print(
            "| GenTen, penalty {}, rate {} | {:.4f} | {:.0f} ms |".format(penalty, rate, *genten(share, penalty, rate))
        )


def time_of_a_slice(config):
    """From the configuration, so that slices have dates. The first run compiles the kernels."""
    for seed in range(4):
        seconds = ht.stream(config, output=None, seed=seed).stream["seconds"][WARMUP:]
        print(f"| seed {seed} | median {1e3 * np.median(seconds):.2f} ms | mean {1e3 * seconds.mean():.2f} ms |")


def beside_static_fits(share):
    print("| loss | static | stream | frozen after the warm-up | ms a slice |")
    for loss in ("gaussian", "bernoulli", "poisson"):
        own = ht.Share(share.coords, np.ones(len(share.values)), share.shape) if loss == "bernoulli" else share
        frozen = stream(own, loss=loss, method="online_sgd", steps=1, rate=1e-12)
        models = ht.fit(own, 10, loss=loss, prior=0), stream(own, loss=loss), frozen
        losses = " | ".join(f"{loss_of(model, loss, own):.4f}" for model in models)
        print(f"| {loss} | {losses} | {milliseconds(models[1]):.1f} |", flush=True)


def per_slice(model, share):
    """A least-squares model's negative values count as zero."""
    *spatial, times = model.factors.values()
    parts = (days(share, day, day + 1) for day in range(len(times)))
    weights = model.weights["x"]
    return np.array(
        [exact_loss("poisson", weights, [*spatial, times[[n]]], p.coords, p.values) for n, p in enumerate(parts)]
    )


def draw(share, rank, picture):
    static = {name: per_slice(ht.fit(share, rank, loss=name, prior=0), share) for name in ("poisson", "gaussian")}
    streams = {method: stream(share, rank, method=method).stream for method in METHODS}
    figure = Figure((10, 5.5), layout="constrained")
    grid = figure.subplots(2, 2, sharex=True, sharey="row")
    for (top, bottom), kind in zip(grid.T, ("local", "global"), strict=True):
        for method, series in streams.items():
            top.plot(series[f"{kind}_loss"], label=method, linewidth=1)
            bottom.plot(series[f"{kind}_loss"] - static["poisson"], linewidth=1)
        top.plot(static["poisson"], "k", label="static Poisson", linewidth=1)
        top.plot(static["gaussian"], "0.6", label="static least squares", linewidth=1)
        bottom.axhline(0, color="k", linewidth=1)
        top.set_title(f"{kind.capitalize()} Poisson loss per trip, rank {rank}")
        bottom.set(xlabel="day", title="The same, less that of the static Poisson fit")
    figure.legend(*top.get_legend_handles_labels(), loc="outside lower center", ncols=5, frameon=False)
    figure.savefig(picture, dpi=90)
    print(f"| rank {rank} | global loss above the static fit's, by quarter of the stream |")
    for method, series in streams.items():
        quarters = np.array_split(series["global_loss"] - static["poisson"], 4)
        print(f"| {method} |", " | ".join(f"{quarter.mean():.3f}" for quarter in quarters), "|", flush=True)


def over_a_long_stream():
    rng = np.random.default_rng(0)
    a, b = rng.gamma(0.3, 1, (100, 10)), rng.gamma(0.3, 1, (80, 10))
    online, seconds = ht.Stream(rank=10, loss="poisson"), []
    print("| slices | median ms for the last 1,000 | resident MB |")
    for number in range(1, 5001):
        report = online.update(rng.poisson(a * rng.uniform(0.1, 0.5, 10) @ b.T))
        seconds += [report["seconds"]] if report else []
        if number % 1000 == 0:
            resident = psutil.Process().memory_info().rss
            print(f"| {number} | {1e3 * np.median(seconds[-1000:]):.2f} | {resident / 1e6:.1f} |")


def over_long_modes():
    print("| rows | median ms for a slice of 5,000 events |")
    for rows in (10**4, 10**6):
        rng, seconds = np.random.default_rng(0), []
        online = ht.Stream(rank=10, loss="poisson", starts=1, max_iterations=10)
        for _ in range(70):
            cells = np.column_stack([(rng.random(5000) ** 3 * rows).astype(int), rng.integers(100, size=5000)])
            start = time.process_time()
            online.update(ht.Share(cells, np.ones(5000), (rows, 100)))
            seconds.append(time.process_time() - start)
        print(f"| {rows:,} | {1e3 * np.median(seconds[12:]):.1f} |", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("config", type=Path)
    parser.add_argument("--picture", type=Path, default=Path("losses.png"), help="of the losses at rank 50")
    parser.add_argument("--time", action="store_true", help="only time a slice, of a configuration with `stream`")
    args = parser.parse_args()
    if args.time:
        return time_of_a_slice(args.config)
    share = table_of(args.config)
    over_a_long_stream()
    over_long_modes()
    beside_static_fits(share)
    draw(share, 50, args.picture)
    beside_genten(share)
    print(flush=True)
    os._exit(0)  # pygenten can crash while Python shuts down.


if __name__ == "__main__":
    main()
