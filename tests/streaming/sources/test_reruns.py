"""A followed stream that is run again and again counts each row once, whatever has become of its files."""

import gzip
import json
import os
import shutil
import signal
import warnings
from pathlib import Path

import h5py
import numpy as np
import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from oracles import reconstruct

import hpctensor as ht
from hpctensor.streaming.sources import follow, watch

HEADER = "when,who,what\n"


def rows(*days, count=20, first=0, spelling="2023-01-{:02}"):
    return "".join(f"{spelling.format(day)},u{n % 7},{n % 3}\n" for day in days for n in range(first, first + count))


def config_for(folder, day=None, modes=None, **keys):
    modes = {"who": "who", "what": "what", "day": {"column": "when", "every": "1d", **(day or {})}, **(modes or {})}
    return {
        "rank": 1,
        "backend": "numpy",
        "starts": 1,
        "solver": {"max_iterations": 3},
        "tensors": {"x": {"path": folder / "in" / "*", "loss": "poisson", "modes": modes, **keys}},
        "stream": {"mode": "day", "warmup": 2},
        "output": folder / "m.h5",
    }


def compress(path):
    with Path(f"{path}.gz").open("wb") as file, gzip.GzipFile("", "wb", 0, file, mtime=0) as packed:
        packed.write(path.read_bytes())
    path.unlink()


class Folder:
    """A folder that the first process changes, and a stream that every process runs on it."""

    def __init__(self, path, comm):
        self.path, self.comm = path, comm
        self.do(lambda: (path / "in").mkdir(parents=True))

    def __truediv__(self, name):
        return self.path / "in" / name

    def do(self, action, *arguments):
        self.comm.allgather("every process has finished reading")
        if self.comm.is_root:
            action(*arguments)
        self.comm.allgather("the change is made")

    def write(self, name, text):
        self.do((self / name).write_text, HEADER + text)

    def append(self, name, text):
        self.do(lambda: (self / name).write_text((self / name).read_text() + text))

    def move(self):
        self.do(shutil.move, self.path, moved := self.path.with_name(self.path.name + "2"))
        self.path = moved

    def run(self, options=None, **keys):
        """The events in the model."""
        with warnings.catch_warnings(record=True) as notices:
            warnings.simplefilter("always")
            self.model = ht.stream(config_for(self.path, **keys), idle=0, **(options or {}))
        self.notices = self.comm.broadcast([str(notice.message) for notice in notices])
        self.facts = self.model.summary["stream"]
        self.left_out = self.model.summary["tensors"]["x"]["left_out"]
        return self.model.summary["tensors"]["x"]["sum"]


@pytest.fixture(autouse=True)
def no_writers(monkeypatch):
    monkeypatch.setattr(watch, "_open_for_writing", set)


@pytest.fixture
def logs(folder, comm):
    return Folder(folder / "run", comm)


def test_a_file_that_grows_and_is_then_rotated_and_compressed_counts_once(logs, in_any_job):
    logs.write("log", rows(1, 2, 3))
    assert logs.run() == 60
    logs.append("log", rows(3, count=5) + rows(4))
    logs.do(os.rename, logs / "log", logs / "log.1")
    logs.do(compress, logs / "log.1")
    logs.write("log", rows(4, first=1, count=7))
    assert logs.run() == 92 and logs.notices == []
    logs.move()
    logs.append("log", rows(5))
    assert logs.run() == 112 and logs.notices == [] and logs.facts["files"] == 2


def test_a_log_that_is_copied_and_emptied_goes_on(logs):
    logs.write("log", rows(1, 2, 3))
    logs.run()
    shutil.copy(logs / "log", logs / "log.1")
    logs.run()
    (logs / "log").write_text("")
    assert logs.run() == 60 and logs.notices == []
    logs.write("log", rows(3, first=1))
    assert logs.run() == 80 and logs.notices == []


def test_copies_are_named_and_their_rows_are_listed(logs, in_any_job):
    logs.write("b.csv", rows(1, 2, 3))
    logs.run()
    logs.write("a.csv", rows(1, 2, 3))
    logs.write("b.csv.bak", rows(1, 2))
    assert logs.run() == 60 and len(logs.notices) == 2
    assert logs.facts["duplicate_files"] == {str(logs / name): str(logs / "b.csv") for name in ("a.csv", "b.csv.bak")}
    logs.append("b.csv", rows(4))
    logs.run()
    logs.move()
    assert logs.run() == 80 and logs.left_out == {"in copies of files": 100} and not logs.facts["rejected_files"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("names", "second", "is_first_removed"),
    [
        (("east.csv", "west.csv"), rows(2, count=9), False),
        (("east.csv", "west.csv"), rows(2, count=30), True),
        (("east/2.csv", "west/2.csv"), rows(2, count=30), False),
        (("east/2.csv", "west/2.csv"), rows(2, count=30), True),
    ],
    ids=["shorter", "longer", "in folders", "in folders, alone"],
)
def test_a_file_that_begins_like_another_source_s_counts_in_full(logs, names, second, is_first_removed):
    for name in names:
        (logs / name).parent.mkdir(exist_ok=True)
    logs.write("1.csv", rows(1))
    logs.write(names[0], rows(2))
    logs.run(path=logs / "**/*")
    logs.write(names[1], second)
    if is_first_removed:
        (logs / names[0]).unlink()
    assert logs.run(path=logs / "**/*") == 40 + second.count("\n") and logs.notices == []


@pytest.mark.parametrize("east", [20, 10])
def test_files_that_are_equal_for_a_while_both_count(logs, east):
    logs.write("1.csv", rows(1))
    logs.write("east.csv", rows(2, count=east))
    logs.write("west.csv", rows(2))
    logs.run()
    logs.append("east.csv", rows(2, first=east, count=20 - east))
    logs.append("west.csv", rows(3))
    assert logs.run() == 80 and logs.left_out == {}


def test_file_column_tells_equal_files_apart_and_outlasts_rotation(logs, in_any_job):
    keys = {"file_column": "till", "modes": {"who": "till"}}
    for name in ("east.csv", "west.csv"):
        logs.write(name, rows(1, 2))
    assert logs.run(**keys) == 80
    logs.append("west.csv", rows(2, first=1))
    logs.do(os.rename, logs / "west.csv", logs / "west.csv.1")
    logs.write("west.csv", rows(3))
    assert logs.run(**keys) == 120 and logs.model.labels["who"].tolist() == ["east", "west"]


def test_distinct_values_count_once_over_files_and_runs(logs, in_any_job):
    keys = {"value": {"distinct": "who"}, "modes": {"who": "what"}}
    logs.write("a.csv", rows(1, 2, count=6))
    assert logs.run(**keys) == 12
    logs.write("b.csv", rows(2, count=50) + rows(1, count=50))
    assert logs.run(**keys) == 6 + 21 and logs.left_out == {"for closed slices": 50}


def test_the_rows_of_files_that_bring_none_are_listed(logs):
    keys = {"where": {"who": {"not": ["bot", "u*"]}}, "value": {"mean": "what"}, "loss": "gaussian"}
    logs.write("1.csv", rows(1, 2))
    logs.write("2.csv", "2023-01-02,bot,1\n" * 3)
    logs.write("3.csv", "2023-01-03,u1,0\n" * 20)
    logs.write("4.csv", "2023-01-03,u1,1\nsoon,u1,1\n")
    for _ in range(2):
        logs.run(**keys)
        assert logs.left_out == {"who excluded by where": 3, "in rejected files": 2} and logs.facts["files"] == 2
        assert 'no row has "u*" in who' in logs.model.summary["warnings"][0]["message"]
        logs.move()
    (logs / "4.csv").unlink()
    assert replayed(logs, **keys).summary["warnings"] == logs.model.summary["warnings"]


@pytest.mark.slow
@pytest.mark.parametrize("has_backup", [False, True])
def test_a_file_that_is_edited_is_not_counted_again(logs, has_backup):
    logs.write("a.csv", rows(1, 2, 3))
    logs.run()
    if has_backup:
        shutil.copy(logs / "a.csv", logs / "a.csv.bak")
    logs.write("a.csv", rows(1, 2) + rows(3, first=1))
    assert logs.run() == 60 and "a.csv was rewritten" in logs.notices[-1]
    compress(logs / "a.csv")
    assert logs.run() == 60 and "a.csv.gz was rewritten" in logs.notices[-1]


def test_a_name_that_is_used_again_for_later_slices_is_a_new_file(logs):
    logs.write("today.csv", rows(1, 2))
    logs.run()
    logs.write("today.csv", rows(3))
    assert logs.run() == 60 and logs.notices == []


def test_a_rotated_file_that_turns_up_late_clears_its_successor(logs):
    logs.write("log", rows(1, 2))
    logs.run()
    logs.write("log", rows(2, first=1))
    assert logs.run() == 40
    logs.write("log.1", rows(1, 2))
    assert logs.run() == 60 and not logs.facts["rejected_files"]


def test_a_file_that_is_rotated_while_it_is_read_counts_once(logs, monkeypatch):
    logs.write("log", rows(1, 2))
    read = follow.read_dataset

    def rotate_and_read(*arguments, **keywords):
        if not (logs / "log.1").exists():
            (logs / "log").rename(logs / "log.1")
            logs.write("log", rows(3))
        return read(*arguments, **keywords)

    monkeypatch.setattr(follow, "read_dataset", rotate_and_read)
    assert logs.run() == 60 and logs.notices == []


@pytest.mark.slow
@settings(max_examples=10)
@given(st.lists(st.sampled_from(["append", "rotate", "copytruncate", "compress", "move", "run"]), max_size=12))
def test_no_history_of_a_log_changes_the_count(tmp_path_factory, comm, history):
    logs = Folder(tmp_path_factory.mktemp("logs") / "run", comm)
    logs.write("log", rows(1))
    day = 1
    for step in history:
        older = sorted((logs / "").glob("log.*"), key=lambda path: -int(path.name.split(".")[1]))
        if step in ("rotate", "copytruncate"):
            for path in older:
                _, number, *ending = path.name.split(".")
                path.rename(logs / ".".join(["log", str(int(number) + 1), *ending]))
            (os.rename if step == "rotate" else shutil.copy)(logs / "log", logs / "log.1")
            logs.write("log", "")
        if step in ("append", "rotate", "copytruncate"):
            logs.append("log", rows(day, first=1, count=10) + rows(day + 1))
            day += 1
        elif step == "compress" and older and older[0].suffix != ".gz":
            compress(older[0])
        elif step in ("move", "run"):
            getattr(logs, step)()
    assert logs.run() == 30 * day - 10 and logs.notices == []


@pytest.mark.slow
@pytest.mark.parametrize(
    ("change", "difference"),
    [
        ({"modes": {"who": "what"}}, "modes.who.column was who, and is now what"),
        ({"modes": {"who": {"columns": ["who", "what"]}}}, "modes.who.column was who"),
        ({"day": {"format": "%Y-%d-%m"}}, "modes.day.format was %Y-%m-%d"),
        ({"day": {"format": "%Y-%m-%d", "until": "2023-02-01"}}, "modes.day.until was not set"),
        ({"where": {"what": 1}}, "where.what.in was not set"),
        ({"value": "any"}, "value was not set"),
    ],
)
def test_a_key_that_changes_what_the_rows_mean_is_refused(logs, change, difference):
    logs.write("a.csv", rows(1, 2, 3))
    logs.run(day={"format": "%Y-%m-%d"})
    with pytest.raises(ht.InputError, match=difference):
        logs.run(**{"day": {"format": "%Y-%m-%d"}} | change)
    assert logs.run(day={"format": "%Y-%m-%d"}, path=logs / "*.csv") == 60


def test_any_key_may_be_put_right_before_a_file_has_been_taken(logs):
    logs.write("a.csv", rows(1, 2, 3))
    with pytest.raises(ht.InputError, match="no slice"):
        logs.run(modes={"who": "whom"})
    assert logs.run() == 60


def test_a_time_limit_stops_a_backlog_and_the_files_order_still_does_not_matter(logs, in_any_job, monkeypatch):
    for name, day in enumerate([4, 5, 1, 3, 2]):
        logs.write(f"{name}.csv", rows(day, first=day))
    unbroken = ht.stream(config_for(logs.path) | {"output": None}, idle=0)
    reads, cut = [], follow.slice_tensor
    monkeypatch.setattr(follow, "slice_tensor", lambda *given: reads.append(1) or cut(*given))
    for stops in (1, 2, 3):
        with pytest.raises(ht.Interrupted):
            logs.run({"time_limit": "0s"})
        assert len(reads) == stops
    # The first poll of a new run finds no file ready, and must not close a slice.
    monkeypatch.setattr(watch, "QUIET_SECONDS", 0.02)
    assert logs.run() == 100 and len(reads) == 5
    np.testing.assert_allclose(reconstruct(logs.model), reconstruct(unbroken), rtol=1e-6)


def test_a_signal_does_not_wait_for_the_backlog(logs, monkeypatch):
    for day in range(1, 6):
        logs.write(f"{day}.csv", rows(day))
    reads, read = [], follow.read_dataset

    def signal_and_read(*arguments, **keywords):
        reads.append(signal.raise_signal(signal.SIGUSR1))
        return read(*arguments, **keywords)

    with monkeypatch.context() as patch, pytest.raises(ht.Interrupted, match="SIGUSR1"):
        patch.setattr(follow, "read_dataset", signal_and_read)
        logs.run()
    assert len(reads) == 1 and logs.run() == 100


def replayed(logs, **keys):
    return ht.stream(config_for(logs.path, **keys) | {"output": None})


@pytest.mark.slow
@pytest.mark.parametrize("spelling", ["01/{:02}/2023", "{:02}.01.2023"])
def test_ambiguous_dates_wait_until_a_later_file_settles_them(logs, spelling, in_any_job):
    for day in (1, 2, 11):
        logs.write(f"{day}.csv", rows(day, spelling=spelling))
    assert logs.run() == 20 and len(logs.notices) == 1 and "no row settles which" in logs.notices[0]
    assert [Path(name).name for name in logs.facts["waiting_files"]] == ["2.csv", "11.csv"]
    logs.write("13.csv", rows(13, spelling=spelling))
    assert logs.run() == 80 and not logs.facts["waiting_files"]
    assert logs.model.labels["day"].tolist() == replayed(logs).labels["day"].tolist()
    # The checkpoint alone now tells how this one is written.
    logs.do(shutil.rmtree, logs / "")
    logs.do(os.mkdir, logs / "")
    logs.write("14.csv", rows(1, spelling={"0": "02/{:02}/2023", "{": "{:02}.02.2023"}[spelling[0]]))
    assert logs.run() == 100 and logs.model.labels["day"][-1] == "2023-02-01" and logs.notices == []


def test_a_clear_file_waits_behind_an_ambiguous_one_until_a_key_settles_it(logs):
    for name, day in enumerate(["01/01/2023", "02/01/2023", "02/02/2023", "03/03/2023"]):
        logs.write(f"{name}.csv", rows(0, spelling=day))
    assert logs.run() == logs.run() == 20 and len(logs.facts["waiting_files"]) == 3 and len(logs.notices) == 1
    assert logs.run(day={"format": "%d/%m/%Y"}) == 80 and logs.notices == []


def test_the_stream_goes_on_once_an_ambiguous_file_is_taken_away(logs):
    logs.write("1.csv", rows(1))
    logs.write("2.csv", rows(2, spelling="01/{:02}/2023"))
    logs.write("3.csv", rows(3))
    assert logs.run() == 20
    (logs / "2.csv").unlink()
    assert logs.run() == 40 and not logs.facts["waiting_files"]


def test_two_files_that_are_each_ambiguous_can_settle_each_other(logs):
    logs.write("1.csv", '01/02/2023,u,"1,5"\n')
    logs.write("2.csv", '01/13/2023,u,"1,250"\n')
    assert logs.run(value={"sum": "what"}, loss="gaussian") == 2.75


def test_decimal_marks_and_label_types_hold_for_the_whole_stream(logs):
    keys = {"value": {"sum": "what"}, "loss": "gaussian"}
    logs.write("1.csv", '2023-01-01,7.0,"2,5"\n2023-01-01,x,1\n')
    logs.run(**keys)
    logs.write("2.csv", '2023-01-02,7.0,"1,250"\n')
    assert logs.run(**keys) == 4.75 == replayed(logs, **keys).summary["tensors"]["x"]["sum"]
    assert logs.model.labels["who"].tolist() == ["7.0", "x"]
    with pytest.raises(ht.InputError, match="decimal was not set"):
        logs.run(decimal=".", **keys)
    assert logs.run(decimal=",", **keys) == 4.75


def test_a_format_may_be_added_if_it_agrees_with_the_files_taken(logs):
    logs.write("1.csv", rows(12, 13, spelling="01/{:02}/2023"))
    logs.run()
    with pytest.raises(ht.InputError, match="format was not set"):
        logs.run(day={"format": "%d/%m/%Y"})
    assert logs.run(day={"format": "%m/%d/%Y"}) == 40


def test_the_same_bytes_in_two_partitions_both_count(logs):
    frame = pl.DataFrame({"who": ["a", "b"], "what": [1, 2]})
    for folder in ("when=2023-01-01/site=a", "when=2023-01-01/site=b", "when=2023-01-02/site=a"):
        frame.write_parquet(logs / folder / "0.parquet", mkdir=True)
    assert logs.run(path=logs / "") == 6
    logs.move()
    assert logs.run(path=logs / "") == 6 and logs.notices == []


def write_first_layout_files(logs):
    """The files that `followed1.checkpoint` has taken from /data/in: one late row, one refusal, and day 4 open."""
    logs.write("1.csv", rows(1, 2))
    logs.write("2.csv", rows(3) + rows(4, count=6))
    logs.do(compress, logs / "2.csv")
    logs.write("3.csv", "no date,u1,1\n")
    logs.write("4.csv", rows(4, first=1) + rows(1, count=1))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("change", "in_any_job"),
    [
        *((change, "alone") for change in ("none", "moved", "rotated", "unpacked")),
        pytest.param("moved", "job", marks=pytest.mark.mpi),
    ],
)
def test_a_checkpoint_that_knew_files_by_name_goes_on(logs, change, in_any_job):
    def put_checkpoint():
        shutil.copy(Path(__file__).with_name("followed1.checkpoint"), logs.path / "m.h5.checkpoint")
        with h5py.File(logs.path / "m.h5.checkpoint", "r+") as file:
            record = file.pop("record")[:].tobytes().decode()
            assert "inbox" in json.loads(record)["stream"]
            record = record if change == "moved" else record.replace("/data/in", str(logs / ""))
            file["record"] = np.frombuffer(record.encode(), np.uint8)

    write_first_layout_files(logs)
    logs.do(put_checkpoint)
    with pytest.raises(ht.InputError, match=r"modes\.day\.every was 1d"):
        logs.run(day={"every": "2d"})
    logs.append("4.csv", rows(4, count=4))
    if change == "rotated":
        logs.do(compress, logs / "4.csv")
    elif change == "unpacked":
        logs.do(os.remove, logs / "2.csv.gz")
        logs.write("2.csv", rows(3) + rows(4, count=6))
    # That release took 2.000 for the label 2.
    logs.write("5.csv", rows(5).replace(",2\n", ",2.000\n"))
    for _ in range(2):
        assert logs.run() == 110 and logs.facts["files"] == 4 and list(logs.facts["late_rows"].values()) == [1]
        assert len(logs.model.labels["what"]) == 3
        logs.do(compress, min((logs / "").glob("[15].csv")))
