"""Whether the anomalies' p-values are true on data with no anomaly, and whether planted anomalies are found.

    python benchmarks/calibration.py [--draws 20] [--kinds sparse trending] [--losses poisson] [--how fit]

Each tensor counts the events of 60 hosts at 12 services in 84 days. Hosts are tested as rows, days as bins, and hosts
in days as pairs. A stream scores its days as they come. The peer is the median and MAD of the totals: of all hosts, of
all days, or of the host's own days.
"""

import argparse
from itertools import product

import numpy as np
import xarray as xr

import hpctensor as ht

HOSTS, SERVICES, DAYS, GROUPS = 60, 12, 84, 3
KINDS = "peer groups", "power laws", "overdispersed", "sparse", "seasonal", "trending"
LOSSES = "poisson", "gaussian", "negative_binomial"
QUESTIONS = {"rows": ["host"], "bins": ["day"], "pairs": ["host", "day"]}
DATES = np.datetime64("2024-01-01") + np.arange(DAYS)


def rates_of(kind, rng):
    groups = np.eye(GROUPS)[np.arange(HOSTS) * GROUPS // HOSTS]
    hosts = groups * rng.lognormal(0, 1, (HOSTS, 1))
    services = rng.dirichlet(np.full(SERVICES, 0.2 if kind == "peer groups" else 1), GROUPS).T
    days = rng.gamma(100, 1 / 100, (DAYS, GROUPS))
    if kind == "power laws":
        hosts = np.eye(GROUPS)[rng.integers(GROUPS, size=HOSTS)] * 20 / np.arange(1, HOSTS + 1)[:, None] ** 1.2
        services = rng.pareto(1.2, (SERVICES, GROUPS))
        services /= services.sum(axis=0)
    if kind in ("seasonal", "trending"):
        days *= np.where(np.arange(DAYS)[:, None] % 7 < 5, [1, 1, 0.05], [0.1, 0.5, 2])
    if kind == "trending":
        days *= np.exp(np.outer(np.arange(DAYS) - DAYS / 2, [0.02, 0.01, -0.01]))
    rates = np.einsum("ir,jr,kr->ijk", hosts, services, days) * (0.15 if kind == "sparse" else 6)
    return rates * rng.gamma(1.5, 1 / 1.5, rates.shape) if kind == "overdispersed" else rates


def planted(rates, rng):
    """Counts with an anomaly for each question, and where those are.

    A host of middling size strays to services at random, or else grows to five times the largest. A day falls to 40%
    or rises to 180%. Another host of middling size has
    five times its usual events in one day, and 8 more.
    """
    rates = rates.copy()
    stray, burst = rng.choice(np.argsort(rates.sum(axis=(1, 2)))[HOSTS // 4 : -HOSTS // 4], 2, replace=False)
    day, other = rng.choice(np.arange(DAYS // 2, DAYS), 2, replace=False)
    if rng.random() < 0.5:
        rates[stray] += rates[stray].mean()
    else:
        rates[stray] *= 5 * rates.sum(axis=(1, 2)).max() / rates[stray].sum()
    rates[..., day] *= rng.choice([0.4, 1.8])
    rates[burst, :, other] = 5 * rates[burst, :, other] + 8 / SERVICES
    return rng.poisson(rates), {"rows": (stray,), "bins": (day,), "pairs": (burst, other)}


def tested(counts, loss, how, seed):
    """For each question, the p-values as an array by row, and the number of discoveries at a rate of 5%."""
    data = xr.DataArray(counts * 1.0, dims=["host", "service", "day"], coords={"day": DATES})
    keys = {"loss": loss, "seed": seed, "starts": 1, "max_iterations": 60}
    model = ht.fit(data, GROUPS, **keys) if how == "fit" else ht.stream(data, GROUPS, mode="day", warmup=14, **keys)
    answers = {}
    for question, modes in QUESTIONS.items():
        frame = model.anomalies(modes, data if how == "stream" and question != "bins" else None)
        rows = [np.searchsorted(model.labels[mode], frame[:, k].to_numpy()) for k, mode in enumerate(modes)]
        p_values = np.ones([data.sizes[mode] for mode in modes])
        p_values[tuple(rows)] = frame["p_value"]
        answers[question] = p_values, int((frame["q_value"] < 0.05).sum())
    return answers


def robust_scores(counts, question):
    totals = counts.sum(axis={"rows": (1, 2), "bins": (0, 1), "pairs": 1}[question])
    distances = abs(totals - np.median(totals, axis=-1, keepdims=True))
    return distances / np.maximum(1.4826 * np.median(distances, axis=-1, keepdims=True), 1)


def leads(scores, place):
    """Whether at most two others score as high."""
    return np.sum(scores >= scores[place]) <= 3


def measured(kind, loss, how, draws, first_seed):
    """Questions x 4: the shares of p-values below 0.01 and of draws with a discovery; of anomalies found, by both."""
    table = np.zeros((len(QUESTIONS), 4))
    for seed in range(first_seed, first_seed + draws):
        rng = np.random.default_rng([seed, KINDS.index(kind)])
        rates = rates_of(kind, rng)
        null = tested(rng.poisson(rates), loss, how, seed)
        counts, places = planted(rates, rng)
        found = tested(counts, loss, how, seed)
        for row, question in zip(table, QUESTIONS, strict=True):
            p_values, discoveries = null[question]
            ours, theirs = -found[question][0], robust_scores(counts, question)
            row += (
                np.mean(p_values < 0.01),
                discoveries > 0,
                leads(ours, places[question]),
                leads(theirs, places[question]),
            )
    return table / draws


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--draws", type=int, default=20)
    parser.add_argument("--seed", type=int, default=0, help="that of the first draw")
    parser.add_argument("--kinds", nargs="+", choices=KINDS, default=KINDS)
    parser.add_argument("--losses", nargs="+", choices=LOSSES, default=LOSSES)
    parser.add_argument("--how", nargs="+", choices=["fit", "stream"], default=["fit", "stream"])
    args = parser.parse_args()
    print("Each entry: p < 0.01, draws with a discovery; planted ones among the first three, and by median and MAD.\n")
    print(f"| model | data | loss | {' | '.join(QUESTIONS)} |\n{'| --- ' * 6}|")
    for how, kind, loss in product(args.how, args.kinds, args.losses):
        table = measured(kind, loss, how, args.draws, args.seed)
        entries = ["{:.1%}, {:.0%}; {:.0%}, {:.0%}".format(*row) for row in table]
        print(f"| {how} | {kind} | {loss} | {' | '.join(entries)} |", flush=True)


if __name__ == "__main__":
    main()
