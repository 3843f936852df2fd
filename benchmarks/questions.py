"""Times each question to a large model, in this checkout and in others, such as one of the last release.

    python benchmarks/questions.py [--against CHECKOUT] [--nonzeros N] [--losses poisson,bernoulli]

Each checkout fits the same counts for two iterations and saves its model. Each question is then put to the loaded
model, and reads the data from their file. The figure is the least of `--repeats` runs, in seconds.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import scipy.sparse

SHAPE = 20_000, 5_000, 200
RANK = 16


def write_counts(path: Path, nonzeros: int, is_binary: bool) -> None:
    """Counts whose rows are as uneven as those of real events."""
    rng = np.random.default_rng(0)
    coords = [(length * rng.random(nonzeros) ** 2).astype(np.int32) for length in SHAPE]
    counts = scipy.sparse.coo_array((np.ones(nonzeros), coords), SHAPE)
    counts.sum_duplicates()
    if is_binary:
        counts.data[:] = 1
    scipy.sparse.save_npz(path, counts, compressed=False)


def time_questions(data: Path, loss: str, repeats: int, clock: str) -> dict[str, float]:
    import hpctensor as ht

    path = data.with_name(f"{os.getpid()}.h5")
    plain = {"ridge": 0, "prior": 0, "starts": 1, "init": "marginals", "max_iterations": 2}
    plain |= {"solver.method": "lbfgs", "modes": ["user", "item", "day"]}
    ht.fit(data, RANK, loss=loss, output=path, **plain)
    model = ht.load(path)
    cells = np.random.default_rng(1).integers(SHAPE, size=(10**6, 3))
    questions = {
        "load": lambda: ht.load(path),
        "predict": lambda: model.predict(cells),
        "totals": lambda: model.totals(["user", "day"], units="model"),
        "top": lambda: model.top("item", {"user": range(2000)}, exclude=True),
        "score": model.score,
        "worst_cells": model.worst_cells,
        "row_fit": lambda: model.row_fit("user"),
        "events": lambda: model.events(1),
        "events at": lambda: model.events(at={"day": 100}),
        "project": lambda: model.project(None, "day", max_iterations=2),
        "anomalies": lambda: model.anomalies("day"),
        "forecast": lambda: model.forecast(7, "day"),
        "stability": lambda: model.stability(refits=1, max_iterations=1, starts=1),
    }
    if loss == "gaussian":
        questions["core_consistency"] = model.core_consistency
    now = time.process_time if clock == "cpu" else time.perf_counter
    seconds = {}
    for name, ask in questions.items():
        runs = []
        for _ in range(repeats):
            began = now()
            ask()
            runs.append(now() - began)
        seconds[name] = min(runs)
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--against", type=Path, help="the root of another checkout")
    parser.add_argument("--nonzeros", type=int, default=2_000_000)
    parser.add_argument("--losses", default="poisson")
    parser.add_argument("--repeats", type=int, default=2)
    parser.add_argument("--clock", choices=["wall", "cpu"], default="wall")
    parser.add_argument("--data", type=Path, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.data:
        print(json.dumps(time_questions(options.data, options.losses, options.repeats, options.clock)))
        return
    checkouts = [Path(__file__).resolve().parents[1], *filter(None, [options.against])]
    for loss in options.losses.split(","):
        with tempfile.TemporaryDirectory() as folder:
            data = Path(folder, "counts.npz")
            write_counts(data, options.nonzeros, loss.startswith("bernoulli"))
            command = [sys.executable, __file__, f"--data={data}", f"--losses={loss}"]
            command += [f"--repeats={options.repeats}", f"--clock={options.clock}"]
            ours, *others = (
                json.loads(subprocess.check_output(command, env=os.environ | {"PYTHONPATH": str(checkout)}))
                for checkout in checkouts
            )
        print(f"{loss:18}{'here':>8}" + f"{'other':>8}{'ratio':>8}" * len(others))
        for name, seconds in ours.items():
            beside = "".join(f"{other[name]:8.3f}{seconds / other[name]:8.2f}" for other in others)
            print(f"  {name:16}{seconds:8.3f}{beside}", flush=True)


if __name__ == "__main__":
    main()
