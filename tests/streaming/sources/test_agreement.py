"""Random tables in each format give one tensor to a fit, a replay and a followed stream, on any number of processes."""

import csv
import gzip
import json
from collections import Counter
from datetime import date, timedelta

import numpy as np
import polars as pl
import pytest
import xlsxwriter
from hypothesis import assume, given, settings
from random_tables import random_keys

import hpctensor as ht
from hpctensor.fitting import pipeline
from hpctensor.streaming.sources import watch
from hpctensor.streaming.tracker import Tracker

HEADER = ["who", "what", "when", "amount"]
LABELS = [
    *("3.1", "3.10", "007", "7", "1e3", "-0", "2538.1000110", "12345678901234567890", "true", "2023-01-05"),
    *('12" pizza', '"Heat" (1995)', '"', '""', "it's", "a,b", "a;b", "a\tb", "two\nlines", '"\n"', "a\\", "#1"),
    *("=1+1", "Zürich", "東京", "who"),
]
DATE_FORMS = ["%Y-%m-%d", "%m/%d/%Y", "%d.%m.%Y %H:%M"]


def delimited(separator, decimal=".", opener=open, **dialect):
    def write(path, rows):
        with opener(path, "wt", encoding="utf-8", newline="") as file:
            lines = ([*row[:3], str(row[3]).replace(".", decimal)] for row in rows)
            csv.writer(file, delimiter=separator, **dialect).writerows([HEADER, *lines])

    return write


def json_lines(path, rows):
    path.write_text("".join(json.dumps(dict(zip(HEADER, row, strict=True))) + "\n" for row in rows))


def parquet(path, rows):
    pl.DataFrame(rows, HEADER, orient="row").write_parquet(path)


def workbook(path, rows):
    with xlsxwriter.Workbook(path, {"strings_to_formulas": False}) as book:
        sheet = book.add_worksheet()
        for number, row in enumerate([HEADER, *rows]):
            sheet.write_row(number, 0, row)


WRITERS = {
    "csv": delimited(","),
    "quoted.csv": delimited(",", quoting=csv.QUOTE_ALL, lineterminator="\n"),
    "semicolons.csv": delimited(";", decimal=","),
    "tsv": delimited("\t"),
    "csv.gz": delimited(",", opener=gzip.open),
    "jsonl": json_lines,
    "parquet": parquet,
    "xlsx": workbook,
}


def random_files(rng):
    """The rows of three files, and the tensor that they hold. Only the last file tells the day from the month."""
    labels, form = rng.choice(LABELS, 8, replace=False), rng.choice(DATE_FORMS)
    files, tensor = [], Counter()
    for days in ([0, 1], [1, 2], [2, 3]):
        # One program writes whole numbers as 7, and another as 7.0.
        number, own_labels, rows = [int, float][rng.integers(2)], rng.choice(labels, rng.integers(1, 9)), []
        for day in np.repeat(days, 10).tolist():
            who, what, amount = str(rng.choice(own_labels)), int(rng.integers(3)), int(rng.integers(1, 40)) / 4
            when = date(2023, 1, 10) + timedelta(day)
            rows.append([who, number(what), when.strftime(form), amount])
            tensor[who, str(what), when.isoformat()] += amount
        files.append(rows)
    return files, tensor


def labelled(entries, labels):
    cells = zip(
        *(map(str, names[index].tolist()) for names, index in zip(labels, entries.coords, strict=True)), strict=True
    )
    return list(zip(cells, entries.values.tolist(), strict=True))


@pytest.fixture
def tensor_in(monkeypatch, comm):
    """Runs a fit or a stream, and returns the cells that reached its solver."""
    seen, read, update = [], pipeline.read_dataset, Tracker.update

    def read_and_keep(*arguments, **keywords):
        dataset = read(*arguments, **keywords)
        for chunk in dataset.tensors[0].chunks:
            seen.extend(labelled(chunk, [dataset.labels[mode].gather() for mode in ("who", "what", "day")]))
        return dataset

    def keep_and_update(tracker, piece):
        cells = labelled(piece.entries["x"], [tracker.book.labels[mode].gather() for mode in ("who", "what")])
        seen.extend(((*cell, piece.label), value) for cell, value in cells)
        return update(tracker, piece)

    def tensor_in(run, config, **settings):
        seen.clear()
        tensor_in.left_out = run(config, **settings).summary["tensors"]["x"]["left_out"]
        tensor = Counter()
        for cell, value in (pair for own in comm.allgather(seen) for pair in own):
            tensor[cell] += value
        return tensor

    monkeypatch.setattr(pipeline, "read_dataset", read_and_keep)
    monkeypatch.setattr(Tracker, "update", keep_and_update)
    monkeypatch.setattr(watch, "_open_for_writing", set)
    return tensor_in


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*wait until then")
@pytest.mark.parametrize("ending", WRITERS)
@pytest.mark.parametrize(
    ("seed", "in_any_job"), [(0, "alone"), (1, "alone"), pytest.param(0, "job", marks=pytest.mark.mpi)]
)
def test_a_fit_a_replay_and_a_followed_stream_read_what_was_written(ending, seed, folder, comm, tensor_in, in_any_job):
    files, tensor = random_files(np.random.default_rng([seed, list(WRITERS).index(ending)]))
    for number, rows in enumerate(files if comm.is_root else []):
        WRITERS[ending](folder / f"{number}.{ending}", rows)
    comm.allgather("the files are written")
    modes = {"who": "who", "what": "what", "day": {"column": "when", "every": "1d"}}
    config = {
        "rank": 1,
        "backend": "numpy",
        "starts": 1,
        "solver": {"max_iterations": 1},
        "tensors": {"x": {"path": folder / "*", "modes": modes, "value": {"sum": "amount"}}},
    }
    assert tensor_in(ht.fit, config) == tensor
    assert tensor_in(ht.stream, config, mode="day") == tensor
    assert tensor_in(ht.stream, config, mode="day", idle=0) == tensor


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*every row was left out")
@settings(max_examples=5)
@given(case=random_keys())
def test_they_count_or_leave_out_every_row_under_any_keys(case, tmp_path_factory, tensor_in):
    table, keys = case
    expected, left_out = table.under(keys)
    assume(expected)
    table.write(folder := tmp_path_factory.mktemp("table"))
    config = {"rank": 1, "backend": "numpy", "starts": 1, "solver": {"max_iterations": 1}}
    config["tensors"] = {"x": {"path": folder / "*", "loss": "poisson", **keys}}
    for run, options in ((ht.fit, {}), (ht.stream, {"mode": "day"}), (ht.stream, {"mode": "day", "idle": 0})):
        assert tensor_in(run, config, **options) == expected
        assert sum(tensor_in.left_out.values()) == left_out
