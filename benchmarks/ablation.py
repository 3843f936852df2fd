"""The default fit on 40 problems: with each device of the search turned off in turn, or beside another checkout.

    python benchmarks/ablation.py DATA [--seeds 0 1 2] [--problems trips ratings] [--variants "one start"]
    python benchmarks/ablation.py DATA --checkout PATH

Each figure is a ratio to today's default on the same problem and seed. The variants take turns on each problem in
one process, after a fit that compiles the kernels. A checkout runs in a process of its own, as today's default then
does too, and those times include compiling.
"""

import argparse
import json
import os
import subprocess
import sys
import time
from contextlib import ExitStack
from dataclasses import replace
from itertools import product
from pathlib import Path
from unittest import mock

import numpy as np
import problems

import hpctensor as ht

# A field of `Strategy`, or in capitals a constant of its module.
VARIANTS = {
    "one start": {"starts": 1},
    "four starts": {"starts": 4},
    "eight starts": {"starts": 8},
    "marginal starts only": {"init": "marginals"},
    "no spectral start": {"spectral": None},
    "no surrogate": {"surrogate": False},
    "no row sample": {"row_sample": False},
    "no wide starts": {"wide_starts": False},
    "no replacement": {"replacement": False},
    "replace to the end": {"WORTH_ANOTHER_REPLACEMENT": 0},
    "small seeds": {"SEED_SIZE": 0.01},
    "one candidate": {"CANDIDATES": 1},
    "no refit": {"REFIT_SWEEPS": 0},
    "long rounds": {"round": (20, 1e-4)},
    "short trials": {"rough": (10, 1e-4)},
    "no regularisation": {"regularised": {}},
    "no line search": {"line_search": False},
    "Bayesian shrinkage": {"SHRINKAGE": 1.0},
    "no damping": {"damped": None},
}
NAMES = [*problems.REAL, *problems.PLANTED]


def problem_of(name, seed, data):
    rng = np.random.default_rng(seed)
    return problems.REAL[name](rng, data) if name in problems.REAL else problems.PLANTED[name](rng)


def measured(problem, seed):
    """The seconds, the passes and the error of a default fit."""
    began = time.perf_counter()
    model = ht.fit(problem.data, seed=seed, **problem.keys)
    return time.perf_counter() - began, model.summary["passes"], float(problem.error(model))


def measured_with(changes, problem, seed):
    from hpctensor.fitting import pipeline
    from hpctensor.search import multistart, strategy
    from hpctensor.tuning import tuner

    fields = {key: strategy.Limits(*own) if isinstance(own, tuple) else own for key, own in changes.items()}
    constants = {key: fields.pop(key) for key in changes if key.isupper()}
    with ExitStack() as stack:
        for module, key in product((strategy, multistart, tuner), constants):
            stack.enter_context(mock.patch.object(module, key, constants[key], create=True))
        changed = mock.patch.object(
            pipeline, "choose_strategy", lambda *a: replace(strategy.choose_strategy(*a), **fields)
        )
        stack.enter_context(changed)
        return measured(problem, seed)


def ablate(args):
    ratios = {variant: [] for variant in args.variants}
    for name in args.problems:
        for seed in args.seeds:
            problem = problem_of(name, seed, args.data)
            ht.fit(problem.data, seed=seed, max_iterations=2, **problem.keys)
            default = measured(problem, seed)
            for variant, own in ratios.items():
                own.append(np.divide(measured_with(VARIANTS[variant], problem, seed), default))
    return ratios


def beside_checkout(args):
    def in_checkout(checkout, seed):
        command = [sys.executable, __file__, args.data, "--json", "--seeds", str(seed), "--problems", *args.problems]
        return json.loads(subprocess.check_output(command, env=os.environ | {"PYTHONPATH": str(checkout.resolve())}))

    pairs = [[in_checkout(each, seed) for each in (args.checkout, Path(__file__).parents[1])] for seed in args.seeds]
    other, ours = np.transpose(pairs, (1, 2, 0, 3))
    print("| problem | seconds | error | the checkout's seconds | error |")
    for name, *both in zip(args.problems, ours, other, strict=True):
        print(f"| {name} |", *("{:.2f} | {:.5g} |".format(*geometric_mean(own)[[0, 2]]) for own in both))
    return {"the checkout": (other / ours).reshape(-1, 3)}


def geometric_mean(figures):
    return np.exp(np.log(figures).mean(axis=0))


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data", type=Path, help="the folder with the taxi, bikes, amino and kinetic data")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0])
    parser.add_argument("--problems", nargs="+", default=NAMES, choices=NAMES)
    parser.add_argument("--variants", nargs="+", default=list(VARIANTS), choices=VARIANTS)
    parser.add_argument("--checkout", type=Path)
    parser.add_argument("--json", action="store_true", help="print the default's own figures")
    args = parser.parse_args()
    if args.json:
        ht.fit(np.ones((2, 2)), 1)
        [seed] = args.seeds
        print(json.dumps([measured(problem_of(name, seed, args.data), seed) for name in args.problems]))
        return
    rows = beside_checkout(args) if args.checkout else ablate(args)
    names = np.repeat(args.problems, len(args.seeds))
    print("| variant | time | passes | error | fits over 1% worse | better | the worst |")
    for variant, ratios in rows.items():
        errors = np.array(ratios)[:, 2]
        means = "{:.2f} | {:.2f} | {:.3f}".format(*geometric_mean(ratios))
        worst = f"{names[errors.argmax()]}, {errors.max():.2f}"
        print(f"| {variant} | {means} | {np.sum(errors > 1.01)} | {np.sum(errors < 0.99)} | {worst} |", flush=True)


if __name__ == "__main__":
    main()
