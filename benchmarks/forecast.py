"""Forecasts each week of a table of counts from a fit of the days before it, beside the mean of four like weekdays.

    python benchmarks/forecast.py trips.yaml --rank 10

The configuration's last mode has to be days.
"""

import argparse
from pathlib import Path

import numpy as np
from stream import days
from workloads import table_of

import hpctensor as ht

FIRST_ORIGIN = 42
SMALLEST_RATE = 1e-4
"""The seasonal mean gives a new cell no rate at all, which would make its Poisson loss infinite."""


def week_ahead(share, rank, origin):
    """The squared errors and the Poisson losses of the forecast and of the mean, the events, and the days covered."""
    cells, place = np.unique(share.coords[:, :-1], axis=0, return_inverse=True)
    table = np.zeros((len(cells), share.shape[-1]))
    table[place, share.coords[:, -1]] = share.values
    actual = table[:, origin : origin + 7]
    mean = table[:, origin - 28 : origin].reshape(-1, 4, 7).mean(axis=1)
    future = ht.fit(days(share, 0, origin), rank, loss="poisson", starts=1).forecast(7, f"mode{len(share.shape) - 1}")
    *factors, times = (future.factors[mode] for mode in future.modes["x"])
    times = times * future.weights["x"]
    forecast = np.prod([factor[index] for factor, index in zip(factors, cells.T, strict=True)], axis=0) @ times.T
    squares = (times @ np.prod([factor.T @ factor for factor in factors], axis=0) * times).sum()
    mass = (times @ np.prod([factor.sum(axis=0) for factor in factors], axis=0)).sum()
    totals = future.summary["forecast"]["tensors"]["x"]
    return [
        squares + ((actual - 2 * forecast) * actual).sum(),
        ((actual - mean) ** 2).sum(),
        mass - (actual * np.log(np.maximum(forecast, SMALLEST_RATE))).sum(),
        mean.sum() - (actual * np.log(np.maximum(mean, SMALLEST_RATE))).sum(),
        actual.sum(),
        np.mean((totals["low"] <= actual.sum(axis=0)) & (actual.sum(axis=0) <= totals["high"])),
    ]


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("config", type=Path)
    parser.add_argument("--rank", type=int, default=10)
    parser.add_argument("--every", type=int, default=7, help="the days from one forecast to the next")
    args = parser.parse_args()
    share = table_of(args.config)
    origins = range(FIRST_ORIGIN, share.shape[-1] - 6, args.every)
    ours, theirs, loss, their_loss, events, covered = np.mean(
        [week_ahead(share, args.rank, o) for o in origins], axis=0
    )
    print("| RMS error over the mean's | Poisson loss per event | the mean's | totals covered |")
    print(f"| {(ours / theirs) ** 0.5:.2f} | {loss / events:.3f} | {their_loss / events:.3f} | {covered:.0%} |")


if __name__ == "__main__":
    main()
