"""Which job may write a file."""

import errno
import os
import signal
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest
from marks import alone
from typer.testing import CliRunner

import hpctensor as ht
from hpctensor.cli import app
from hpctensor.io import outputs
from hpctensor.io.outputs import claimed_outputs, whole_file
from hpctensor.parallel.communicator import Communicator

pytestmark = alone

X = np.arange(1.0, 61).reshape(3, 4, 5)
QUICK = {"backend": "numpy", "starts": 1, "max_iterations": 2}
# Holds the files that it is given, in the middle of writing the first, until it gets a line.
RIVAL = """
import socket, sys
from pathlib import Path
from hpctensor.io import outputs
host, lease_seconds, *names = sys.argv[1:]
socket.gethostname = lambda: host
outputs._LEASE_SECONDS, outputs._HEARTBEAT_SECONDS = float(lease_seconds), 0.02
with outputs.claimed_outputs(map(Path, names), [], True, outputs.Communicator()):
    with outputs.whole_file(Path(names[0])) as temporary:
        temporary.write_text("the rival's")
        print(flush=True)
        input()
"""


@contextmanager
def rival(*paths, host=None):
    command = [sys.executable, "-c", RIVAL, host or socket.gethostname(), str(outputs._LEASE_SECONDS), *map(str, paths)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as job:
        try:
            assert job.stdout.readline(), job.stderr.read()
            yield job
        finally:
            job.kill()


@pytest.fixture
def short_leases(monkeypatch):
    monkeypatch.setattr(outputs, "_LEASE_SECONDS", 1)
    monkeypatch.setattr(outputs, "_HEARTBEAT_SECONDS", 0.02)


@pytest.fixture(scope="module")
def busy_folder(tmp_path_factory):
    """Holds a tensor and its model, while another job writes the files called `taken`."""
    folder = tmp_path_factory.mktemp("busy")
    np.savetxt(folder / "x.tns", np.column_stack([np.argwhere(X) + 1, X.ravel()]), "%d")
    ht.fit(folder / "x.tns", 1, output=folder / "m.h5", **QUICK)
    (folder / "taken").mkdir()
    with rival(*(folder / f"taken{ending}" for ending in (".h5", ".csv", ".png", ".html", "/study.json"))):
        yield folder


@pytest.mark.slow
@pytest.mark.parametrize(
    "line",
    [
        "fit x.tns --rank 1 --output taken.h5",
        "fit x.tns --rank 1 --set checkpoint.path=taken.h5 --restart",
        "stream x.tns --rank 1 --mode mode2 --output taken.h5",
        "convert x.tns taken.h5",
        "convert m.h5 taken.csv",
        "generate taken.h5 --shape 5,5 --nonzeros 9 --rank 1",
        "select-rank x.tns --ranks 1:2 --output taken.png",
        "scale x.tns --rank 1 --processes 1 --slurm --output taken",
        "report m.h5 --output taken.html",
        "predict m.h5 x.tns --output taken.csv",
        "project m.h5 x.tns --mode mode2 --output taken.csv",
    ],
)
def test_a_command_is_refused_another_jobs_file(busy_folder, monkeypatch, line):
    monkeypatch.chdir(busy_folder)
    before = set(busy_folder.iterdir())
    done = CliRunner().invoke(app, [*line.split(), "--overwrite"])
    assert done.exit_code == 2 and "is being written by another job (process" in done.stderr
    assert set(busy_folder.iterdir()) == before


@pytest.mark.parametrize(
    "call",
    [
        lambda path: ht.fit(X, 1, output=path, overwrite=True),
        lambda path: ht.stream(X, 1, mode="mode2", output=path),
        lambda path: ht.Stream(rank=1, checkpoint={"path": path}),
        lambda path: ht.load(path.with_name("m.h5")).save(path),
    ],
)
def test_a_call_is_refused_another_jobs_file(busy_folder, call):
    with pytest.raises(ht.InputError, match=r"taken\.h5 is being written by another job"):
        call(busy_folder / "taken.h5")


def test_a_fit_holds_its_files_from_before_reading_even_against_another_thread(tmp_path):
    refusals = []

    def compete(_):
        for keys in {"output": tmp_path / "m.h5"}, {"checkpoint": {"path": tmp_path / "m.h5.checkpoint"}}:
            with ThreadPoolExecutor() as pool:
                refusals.append(pool.submit(ht.fit, X, 1, overwrite=True, **keys, **QUICK).exception())

    ht.fit(X, 1, output=tmp_path / "m.h5", progress=compete, **QUICK)
    assert len(refusals) > 4 and all("another job" in str(refusal) for refusal in refusals)
    assert [path.name for path in tmp_path.iterdir()] == ["m.h5"]


def test_a_stream_holds_its_checkpoint_while_it_lives(tmp_path):
    stream = ht.Stream(rank=1, checkpoint={"path": tmp_path / "state"})
    stream = ht.Stream(rank=1, checkpoint={"path": tmp_path / "state"})
    assert [path.suffix for path in tmp_path.iterdir()] == [".lock"]
    del stream
    assert not list(tmp_path.iterdir())


def test_a_job_killed_here_blocks_nothing_and_its_litter_goes(tmp_path):
    with rival(tmp_path / "m.h5"):
        pass
    assert {path.suffix for path in tmp_path.iterdir()} == {".lock", ".partial"}
    began = time.monotonic()
    ht.fit(X, 1, output=tmp_path / "m.h5", **QUICK)
    assert time.monotonic() - began < outputs._LEASE_SECONDS / 2
    assert [path.name for path in tmp_path.iterdir()] == ["m.h5"]


@pytest.mark.slow
@pytest.mark.usefixtures("short_leases")
def test_a_job_on_another_node_blocks_only_while_it_lives(tmp_path):
    with rival(tmp_path / "m.h5", host="node7"), pytest.raises(ht.InputError, match=r"process \d+ on node7\)"):
        ht.fit(X, 1, output=tmp_path / "m.h5", **QUICK)
    ht.fit(X, 1, output=tmp_path / "m.h5", **QUICK)
    assert [path.name for path in tmp_path.iterdir()] == ["m.h5"]


@pytest.mark.slow
@pytest.mark.usefixtures("short_leases")
@pytest.mark.parametrize("host", [None, "node7"])
def test_a_claim_lapses_where_names_cannot_be_exchanged(monkeypatch, tmp_path, host):
    """Lustre and NFS refuse every flag of renameat2."""
    monkeypatch.setattr("filelock._filesystem._exchange._rename_call", lambda: (lambda *_: errno.EINVAL, 2))
    with rival(tmp_path / "m.h5", host=host), pytest.raises(ht.InputError, match="another job"):
        ht.fit(X, 1, output=tmp_path / "m.h5", **QUICK)
    ht.fit(X, 1, output=tmp_path / "m.h5", **QUICK)
    assert [path.name for path in tmp_path.iterdir()] == ["m.h5"]


@pytest.mark.slow
@pytest.mark.usefixtures("short_leases")
def test_a_job_that_outslept_its_claim_replaces_nothing(tmp_path):
    path = tmp_path / "m.h5"
    with rival(path) as job:
        os.kill(job.pid, signal.SIGSTOP)
        with whole_file(path) as temporary:
            temporary.write_text("the successor's")
        os.kill(job.pid, signal.SIGCONT)
        assert b"another job" in job.communicate(b"\n", timeout=30)[1]
    assert [each.read_text() for each in tmp_path.iterdir()] == ["the successor's"]


def test_an_output_is_checked_before_the_work(tmp_path):
    with whole_file(path := tmp_path / "m.h5") as temporary:
        temporary.write_text("whole")
        assert not path.exists()
    (plain := tmp_path / "plain").touch()
    assert path.stat().st_mode == plain.stat().st_mode
    with claimed_outputs([path, tmp_path / ("long" * 63)], [], True, Communicator()):
        pass
    for bad, words in {
        path: "overwrite=True",
        tmp_path: "is a folder",
        tmp_path / "no/m.h5": "no folder",
        Path(os.devnull): "not an ordinary file",
    }.items():
        with pytest.raises(ht.InputError, match=words), claimed_outputs([bad], [], False, Communicator()):
            pass
    assert set(tmp_path.iterdir()) == {path, plain}
