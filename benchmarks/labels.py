"""Tables with very many labels, or in very many files: reading beside Polars, and one process beside several.

    python benchmarks/labels.py FOLDER [--kinds numbered hashes names] [--processes 8]

The tables are generated in FOLDER if they are not there. Times are CPU seconds, on one thread for each process, so the
processes need not have a core each. Memory is the peak resident size. Idle is the same command on 1,000 rows.
"""

import argparse
import json
import os
import subprocess
import sys
import time
from contextlib import contextmanager, redirect_stdout
from pathlib import Path

import numpy as np

MODES = {"user": "user", "item": "item", "shop": "shop"}
KINDS = "numbered", "hashes", "names"


def labels_of(kind, count, rng):
    numbers = rng.choice(50 * count, count, replace=False).tolist()
    if kind == "numbered":
        return [f"user{number}" for number in numbers]
    if kind == "hashes":
        return [rng.bytes(16).hex() for _ in numbers]
    syllables = ["an", "bé", "chi", "do", "el", "fu", "gar", "hö", "is", "jo", "ka", "lu", "mi", "no", "ße", "ta"]
    words = ["".join(rng.choice(syllables, 3)).capitalize() for _ in range(5000)]
    return [f"{words[number % 5000]} {words[number % 4999]} {number}" for number in numbers]


def events(kind, labels, rows):
    """Every label occurs, and a few very often."""
    import polars as pl

    rng = np.random.default_rng(0)
    users = rng.permutation(np.append(np.arange(labels), (rng.random(rows - labels) ** 3 * labels).astype(int)))
    columns = {"user": pl.Series(labels_of(kind, labels, rng))[users]}
    columns["item"] = "item" + pl.Series((rng.random(rows) ** 2 * 2000).astype(int)).cast(pl.String)
    return pl.DataFrame(columns | {"shop": rng.integers(50, size=rows)})


def generate(folder, kinds):
    for kind in kinds:
        if not (folder / f"{kind}.parquet").exists():
            table = events(kind, 1_700_000, 4_000_000)
            table.write_csv(folder / f"{kind}.csv")
            table.write_parquet(folder / f"{kind}.parquet")
    if not (folder / "idle.parquet").exists():
        for rows in (20, 200):
            (folder / f"files-of-{rows}").mkdir(exist_ok=True)
            for number, part in enumerate(events("numbered", 20_000, 5000 * rows).iter_slices(rows)):
                part.write_csv(folder / f"files-of-{rows}" / f"{number}.csv")
        events("numbered", 500, 1000).write_csv(folder / "idle.csv")
        events("numbered", 500, 1000).write_parquet(folder / "idle.parquet")


def polars_reader(number):
    import polars as pl

    def read(path):
        # With the types given, Polars is spared guessing them in every file.
        schema = {"user": pl.String, "item": pl.String, "shop": pl.Int64}
        table = (pl.scan_csv if path.endswith(".csv") else pl.scan_parquet)(path, schema=schema).collect()
        labels = {mode: table[mode].unique().sort() for mode in MODES}
        table.select(number(pl.col(mode), labels[mode]) for mode in MODES).group_by(*MODES).len()

    return read


def reader(name):
    import polars as pl

    from hpctensor.config.sources import Source
    from hpctensor.io.dataset import read_dataset
    from hpctensor.parallel.communicator import Communicator

    def by_replacing(column, labels):
        return column.replace_strict(labels, pl.int_range(len(labels), dtype=pl.UInt32, eager=True))

    def by_enum(column, labels):
        return column.cast(pl.Enum(labels)).to_physical() if labels.dtype == pl.String else by_replacing(column, labels)

    if name == "hpctensor":
        return lambda path: read_dataset({"x": Source.model_validate({"path": path, "modes": MODES})}, Communicator())
    return polars_reader({"replace": by_replacing, "enum": by_enum}[name])


def measure_reading(name, path, idle):
    read = reader(name)
    read(idle)
    start = time.process_time()
    read(path)
    print(json.dumps(time.process_time() - start))


def measure_fit(config):
    """Runs the command, with a barrier before each collective call. The time spent in those barriers is waiting."""
    from hpctensor.cli import main as command
    from hpctensor.parallel.communicator import Communicator, world

    comm, timed, waiting = world(), Communicator._timed, []

    @contextmanager
    def after_waiting(self):
        start = time.process_time()
        self._mpi.Barrier()
        waiting.append(time.process_time() - start)
        with timed(self):
            yield

    Communicator._timed = after_waiting
    sys.argv = ["hpctensor", "fit", config, "--overwrite"]
    try:
        with redirect_stdout(sys.stderr):
            command()
    except SystemExit as error:
        if error.code:
            raise
    peak = int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0]) * 1024
    costs = comm.gather((time.process_time() - sum(waiting), peak))
    if comm.is_root:
        print(json.dumps(costs))


def measured(*arguments, processes=1):
    launcher = ["mpiexec", "-n", str(processes)] * (processes > 1)
    command = ["timeout", "600", *launcher, sys.executable, __file__, "--measure", *map(str, arguments)]
    threads = dict.fromkeys(("POLARS_MAX_THREADS", "OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS"), "1")
    job = subprocess.run(command, env=os.environ | threads, capture_output=True, text=True)
    if job.returncode:
        sys.exit(job.stderr)
    return np.array(json.loads(job.stdout))


def beside_polars(paths, folder, repeats):
    print("| table | hpctensor | Polars, the quicker of two ways | ratio |")
    for path in paths:
        idle, names = folder / f"idle{path.suffix}", ("hpctensor", "replace", "enum")
        ours, *theirs = np.min([[measured(name, path, idle) for name in names] for _ in range(repeats)], axis=0)
        print(
            f"| {path.relative_to(folder)} | {ours:.2f} s | {min(theirs):.2f} s | {ours / min(theirs):.2f} |",
            flush=True,
        )


def fit_costs(path, processes):
    """The seconds and the bytes of each process."""
    keys = {"rank": 10, "prior": 0, "starts": 1, "solver": {"max_iterations": 5}, "output": "model.h5"}
    keys["tensors"] = {"x": {"path": path.name, "modes": MODES, "loss": "poisson"}}
    (config := path.with_name("fit.yaml")).write_text(json.dumps(keys))
    return measured(config, processes=processes)


def beside_one_process(paths, folder, processes):
    print(f"| table | above idle: one process | the most of {processes} | ratio | ratio with idle |")
    fit_costs(folder / "idle.csv", 1)  # Compiles the kernels.
    idle = {count: fit_costs(folder / "idle.csv", count) for count in (1, processes)}
    for path in paths:
        costs = {count: fit_costs(path, count) for count in idle}
        one, most = ((costs[count] - idle[count]).max(axis=0) for count in idle)
        whole = costs[processes].max(axis=0) / costs[1][0]
        for n, (unit, size) in enumerate((("s", 1), ("MB", 1e6))):
            sizes = " | ".join(f"{cost[n] / size:.4g} {unit}" for cost in (one, most))
            print(f"| {path.name} | {sizes} | {most[n] / one[n]:.2f} | {whole[n]:.2f} |", flush=True)


def main():
    if sys.argv[1:2] == ["--measure"]:
        return (measure_fit if len(sys.argv) == 3 else measure_reading)(*sys.argv[2:])
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--kinds", nargs="*", choices=KINDS, default=KINDS)
    parser.add_argument("--formats", nargs="+", choices=("csv", "parquet"), default=("csv", "parquet"))
    parser.add_argument("--processes", type=int, default=8, help="1 leaves the fits out")
    parser.add_argument("--repeats", type=int, default=3, help="of each reading; 0 leaves them out")
    args = parser.parse_args()
    folder = args.folder.resolve()
    folder.mkdir(exist_ok=True)
    generate(folder, args.kinds)
    tables = [folder / f"{kind}.{ending}" for kind in args.kinds for ending in args.formats]
    if args.repeats:
        beside_polars([*tables, *(folder / f"files-of-{rows}" / "*.csv" for rows in (20, 200))], folder, args.repeats)
    if args.processes > 1:
        beside_one_process(tables, folder, args.processes)


if __name__ == "__main__":
    main()
