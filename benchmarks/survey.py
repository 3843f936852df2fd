"""Times every command and Python call on a small and a large table, and default fits of many kinds.

    python benchmarks/survey.py [--only commands calls fits] [--seed 0] [--sizes small large]

The data are planted, and drawn anew for each seed. Look first at the row that is most out of line.
"""

import argparse
import os
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import polars as pl
from large import watch

import hpctensor as ht

TABLES = {"small": ((300, 200, 70), 30_000), "large": ((60_000, 8_000, 364), 3_000_000)}
RUN = """rank: 10
tensors:
  x: {path: events.csv, loss: poisson, modes: {user: user, item: item, day: {column: day, every: 1d}}}
"""
COMMANDS = [
    "info run.yaml",
    "convert run.yaml x.h5",
    "plan run.yaml --processes 2048",
    "generate planted.h5 --like x.h5 --rank 10",
    "fit run.yaml --output m.h5",
    "stream run.yaml --mode day --output s.h5",
    "select-rank run.yaml --ranks 5,10",
    "predict m.h5 events.csv --output values.csv",
    "score m.h5 events.csv",
    "project m.h5 events.csv --mode user",
    "forecast m.h5 --steps 7",
    "anomalies m.h5",
    "row-fit m.h5 --mode user",
    "explain m.h5 --component 1 --rows 5",
    "stability m.h5",
    "compare m.h5 s.h5",
    "name m.h5 1=First",
    "report m.h5",
]
CALLS = {
    "load": lambda model, events: ht.load("m.h5"),
    "save": lambda model, events: model.save("copy.h5"),
    "predict": lambda model, events: model.predict(events),
    "score": lambda model, events: model.score(events),
    "totals": lambda model, events: model.totals(["day"]),
    "top": lambda model, events: model.top("item", {"user": events["user"][0]}),
    "worst_cells": lambda model, events: model.worst_cells(events),
    "project": lambda model, events: model.project(events, "day"),
    "forecast": lambda model, events: model.forecast(7),
    "anomalies": lambda model, events: model.anomalies("user"),
    "events": lambda model, events: model.events(1),
    "row_fit": lambda model, events: model.row_fit("item"),
    "compare": lambda model, events: ht.compare(model, model),
    "plot": lambda model, events: model.plot(),
    "to_pandas": lambda model, events: model.to_pandas("user"),
}
# Shape, events, rank and keys. The small version has a hundredth of the events, and fewer rows.
FITS = {
    "order 2": ((40_000, 5_000), 3e6, 10, {}),
    "order 3, rank 4": ((3_000, 1_000, 200), 3e6, 4, {}),
    "order 3, rank 50": ((3_000, 1_000, 200), 3e6, 50, {}),
    "order 3, rank 200": ((3_000, 1_000, 200), 3e6, 200, {}),
    "order 6": ((200, 100, 50, 24, 12, 7), 3e6, 10, {}),
    "a long mode": ((1_000_000, 300, 100), 3e6, 10, {}),
    "nonnegative": ((3_000, 1_000, 200), 3e6, 10, {"nonnegative": True}),
    "missing cells": ((3_000, 1_000, 200), 3e6, 10, {"absent": "missing"}),
    **{loss: ((3_000, 1_000, 200), 3e6, 10, {"loss": loss, "absent": "missing"}) for loss in ("gamma", "rayleigh")},
    **{
        loss: ((600, 300, 60), 1e6, 10, {"loss": loss})
        for loss in ("poisson", "poisson_log", "bernoulli", "bernoulli_logit", "negative_binomial", "huber")
    },
    "beta": ((600, 300, 60), 1e6, 10, {"loss": {"name": "beta", "b": 0.5}}),
}


def planted_events(shape, events, rank, rng):
    """Factors with skewed rows, and a row of indices for each event."""
    factors = [rng.gamma(0.3, size=(rows, rank)) * rng.lognormal(size=(rows, 1)) for rows in shape]
    counts = rng.multinomial(events, np.full(rank, 1 / rank))
    coords = [
        np.concatenate([rng.choice(len(f), count, p=f[:, r] / f[:, r].sum()) for r, count in enumerate(counts)])
        for f in factors
    ]
    return factors, rng.permutation(np.column_stack(coords))


def write_table(size, rng):
    user, item, day = planted_events(*TABLES[size], 10, rng)[1].T
    events = pl.DataFrame({"user": user, "item": item, "day": np.datetime64("2024-01-01") + day})
    events = events.with_columns(user=pl.format("u{}", "user"))
    events.write_csv("events.csv")
    Path("run.yaml").write_text(RUN)
    return events


def of_command(line):
    _, seconds, peak = watch(["timeout", 900, sys.executable, "-m", "hpctensor", *line.split()])
    return f"{seconds:.2f} s, {peak / 1e6:.0f} MB"


def of_call(call, *arguments):
    start = time.perf_counter()
    call(*arguments)
    return f"{time.perf_counter() - start:.2f} s"


def of_fit(size, rng, shape, events, rank, keys):
    if size == "small":
        shape, events = [max(int(rows / 100 ** (1 / len(shape))), 3) for rows in shape], events / 100
    factors, coords = planted_events(shape, int(events), rank, rng)
    coords, values = np.unique(coords, axis=0, return_counts=True)
    if "absent" in keys:
        values = rng.gamma(20, np.prod([f[i] for f, i in zip(factors, coords.T, strict=True)], axis=0).sum(axis=1))
    share = ht.Share(coords, np.ones(len(coords)) if "bernoulli" in str(keys) else values, shape)
    start = time.perf_counter()
    model = ht.fit(share, rank, **keys)
    seconds = time.perf_counter() - start
    return f"{seconds:.2f} s, {model.summary['passes']:.0f} passes"


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--only", nargs="+", default=["commands", "calls", "fits"], help="these parts, or named fits")
    parser.add_argument("--sizes", nargs="+", default=list(TABLES))
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    for size in args.sizes:
        print(f"| {size} | |")
        with tempfile.TemporaryDirectory() as folder:
            os.chdir(folder)
            events = write_table(size, np.random.default_rng(args.seed))
            for line in COMMANDS if "commands" in args.only else []:
                print(f"| `hpctensor {line}` | {of_command(line)} |", flush=True)
            if "calls" in args.only:
                model = ht.load("m.h5") if "commands" in args.only else ht.fit("run.yaml", output="m.h5")
                for name, call in CALLS.items():
                    print(f"| `{name}` | {of_call(call, model, events)} |", flush=True)
            for name, case in FITS.items():
                if {"fits", name} & {*args.only}:
                    print(f"| {name} | {of_fit(size, np.random.default_rng(args.seed), *case)} |", flush=True)


if __name__ == "__main__":
    main()
