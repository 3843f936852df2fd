"""Reading a table with `header`, `file_column`, `derive` and `distinct`, beside Polars doing the same.

    python benchmarks/tables.py FOLDER [--rows 1000000] [--threads 1] [--repeats 3]

The tables are generated in FOLDER if they are not there. Both sides end with sorted labels and the cells as rows of
those, and their totals have to agree. Each time is the least of the repeats, on the clock and as CPU time.
"""

import argparse
import os
import time
from pathlib import Path

import numpy as np

COLUMNS = ["src", "dst", "port", "bytes", "time"]
SUBNET = "split_part(src, '.', 1) || '.' || split_part(src, '.', 2)"
FLOWS = {"src": "src", "dst": "dst", "port": "port"}
CASES = {
    "no new key": ("flows.csv", {"modes": FLOWS}),
    "header": ("bare.csv", {"modes": FLOWS, "header": COLUMNS}),
    "file_column": ("sensors/*.csv", {"modes": {"sensor": "sensor", "src": "src"}, "file_column": "sensor"}),
    "derive, of text": (
        "flows.csv",
        {
            "modes": {"subnet": "subnet", "dst": "dst", "service": "service"},
            "derive": {"subnet": SUBNET, "service": "coalesce(port, '(none)')", "local": "dst LIKE '10.%'"},
            "where": {"local": False},
        },
    ),
    "derive, of numbers and times": (
        "flows.csv",
        {
            "modes": {"src": "src", "size": "size", "day": "day"},
            "derive": {"size": "bytes // 1000", "day": "extract(day from time)"},
        },
    ),
    "derive, of Parquet": (
        "flows.parquet",
        {
            "modes": {"subnet": "subnet", "dst": "dst", "day": "day"},
            "derive": {"subnet": SUBNET, "day": "extract(day from time)"},
        },
    ),
    "derive, of nested JSON": ("flows.jsonl", {"modes": {"src": "src", "to": "to"}, "derive": {"to": "peer.dst"}}),
    "distinct": ("flows.csv", {"modes": {"src": "src", "port": "port"}, "value": {"distinct": "dst"}}),
}


def generate(folder, rows):
    import polars as pl

    rng = np.random.default_rng(0)

    def addresses(count):
        pool = [".".join(map(str, parts)) for parts in rng.integers([8, 0, 0, 0], [14, 40, 256, 256], (count, 4))]
        return pl.Series(pool)[(rng.random(rows) ** 3 * count).astype(int)]

    times = np.datetime64("2023-01-01", "us") + rng.integers(90 * 86400, size=rows).astype("m8[s]")
    ports = pl.Series(rng.integers(200, size=rows)).replace(0, None)
    columns = addresses(20_000), addresses(50_000), ports, rng.integers(10**5, size=rows), times
    table = pl.DataFrame(dict(zip(COLUMNS, columns, strict=True)))
    (folder / "sensors").mkdir(parents=True, exist_ok=True)
    form = {"datetime_format": "%F %T"}
    table.write_csv(folder / "flows.csv", **form)
    table.write_csv(folder / "bare.csv", include_header=False, **form)
    for number, part in enumerate(table.iter_slices(rows // 200)):
        part.write_csv(folder / "sensors" / f"s{number}.csv", **form)
    table.select("src", "bytes", peer=pl.struct("dst", "port")).write_ndjson(folder / "flows.jsonl")
    table.write_parquet(folder / "flows.parquet")


def by_polars(path, keys):
    import polars as pl

    if path.suffix == ".csv":
        # With the types given, Polars is spared guessing them.
        schema = dict(zip(COLUMNS, [pl.String, pl.String, pl.Int64, pl.Int64, pl.Datetime], strict=True))
        table = pl.scan_csv(
            path, schema=schema, has_header="header" not in keys, include_file_paths=keys.get("file_column")
        )
    else:
        table = (pl.scan_parquet if path.suffix == ".parquet" else pl.scan_ndjson)(path)
    table = table.with_columns(**{name: pl.sql_expr(text) for name, text in keys.get("derive", {}).items()})
    table = table.filter(**keys["where"]) if "where" in keys else table
    modes, counted = list(keys["modes"].values()), list(keys.get("value", {}).values())
    table = table.select(*modes, *counted).drop_nulls().collect()
    labels = {mode: table[mode].unique().sort() for mode in modes}
    rows = (
        pl.col(mode).cast(pl.Enum(own)).to_physical()
        if own.dtype == pl.String
        else pl.col(mode).replace_strict(own, pl.int_range(len(own), eager=True))
        for mode, own in labels.items()
    )
    value = pl.col(*counted).n_unique() if counted else pl.len()
    return table.with_columns(rows).group_by(modes).agg(value=value)["value"].sum()


def by_hpctensor(path, keys):
    from hpctensor.config.sources import Source
    from hpctensor.io.dataset import read_dataset
    from hpctensor.parallel.communicator import Communicator

    [tensor] = read_dataset({"x": Source.model_validate({"path": path, **keys})}, Communicator()).tensors
    return sum(chunk.values.sum(dtype=float) for chunk in tensor.chunks)


def timed(read, path, keys):
    began = np.array([time.perf_counter(), time.process_time()])
    total = read(path, keys)
    return *([time.perf_counter(), time.process_time()] - began), total


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--rows", type=int, default=1_000_000)
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=CASES)
    args = parser.parse_args()
    os.environ["POLARS_MAX_THREADS"] = str(args.threads)
    folder = args.folder.resolve() / str(args.rows)
    if not (folder / "flows.parquet").exists():
        generate(folder, args.rows)
    print("| keys | hpctensor | Polars | ratio | ratio of CPU time |")
    for case in args.cases:
        name, keys = CASES[case]
        runs = [[timed(read, folder / name, keys) for read in (by_hpctensor, by_polars)] for _ in range(args.repeats)]
        ours, theirs = np.min(runs, axis=0)
        if ours[2] != theirs[2]:
            raise SystemExit(f"{case}: the totals are {ours[2]} and {theirs[2]}")
        ratios = ours / theirs
        print(f"| {case} | {ours[0]:.2f} s | {theirs[0]:.2f} s | {ratios[0]:.2f} | {ratios[1]:.2f} |", flush=True)


if __name__ == "__main__":
    main()
