"""What a run on a cluster meets, and one on a laptop does not: several nodes, their file systems and their MPI."""

import json
import os
import shlex
import shutil
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from rigs import MPI_ENVIRONMENT, launch

import hpctensor as ht
from hpctensor.backends.choice import make_backend
from hpctensor.config.request import load_config
from hpctensor.cp.ktensor import imported
from hpctensor.io import reading
from hpctensor.io.dataset import read_dataset
from hpctensor.io.models import write_model
from hpctensor.io.models.fitted import without_record
from hpctensor.parallel.communicator import Communicator
from hpctensor.runtime import supervision
from hpctensor.runtime.resources import check_memory

PATH = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"], "/usr/sbin", "/sbin"])
QUICK = {"backend": "numpy", "starts": 1, "max_iterations": 5, "seed": 1}


def in_namespaces(options, script, folder, probe="true"):
    """Runs a shell script as the root of new namespaces, or skips the test if `probe` fails in such."""
    command = ["unshare", "--map-root-user", *options, "bash", "-ec"]
    variables = os.environ | MPI_ENVIRONMENT | {"PATH": PATH, "MPIEXEC_TIMEOUT": "40"}
    keys = {"cwd": folder, "env": variables, "capture_output": True, "text": True, "timeout": 120}
    if not shutil.which("unshare") or subprocess.run([*command, probe], **keys).returncode:
        pytest.skip("cannot make namespaces here")
    return subprocess.run([*command, script], **keys)


def write_tensor(path, seed, shape=(9, 8, 7)):
    x = np.random.default_rng(seed).integers(1, 9, shape)
    np.savetxt(path, np.column_stack([np.argwhere(x) + 1, x.ravel()]), "%d")


NODES_WITH_THEIR_OWN_DISKS = f"""
import hpctensor as ht, numpy as np
from mpi4py import MPI
for name in ("other", "longer", "copy"):
    try:
        model = ht.fit(f"disk/{{name}}.tns", 2, output="disk/m.h5", **{QUICK})
        outcome = "fitted"
    except ht.InputError as error:
        outcome = str(error)
    if not MPI.COMM_WORLD.rank:
        print(outcome)
        np.save("last.npy", model.factors["mode0"] if outcome == "fitted" else 0)
"""


@pytest.mark.slow
def test_another_file_at_the_same_path_is_refused_and_a_copy_is_not(tmp_path):
    """The output is on the first node's own disk too, and long enough for both to have a part of it to write."""
    for disk, seed in ("disk", 0), ("second", 1):
        (tmp_path / disk).mkdir()
        write_tensor(tmp_path / disk / "other.tns", seed)
        write_tensor(tmp_path / disk / "longer.tns", 0, (9 + seed, 8, 7))
        write_tensor(tmp_path / disk / "copy.tns", 0, (5000, 2, 2))
    (tmp_path / "fit.py").write_text(NODES_WITH_THEIR_OWN_DISKS)
    python = shlex.quote(sys.executable)
    second = shlex.quote(f"mount --bind second disk && exec {python} fit.py")
    script = f"mpiexec -n 1 {python} fit.py : -n 1 unshare --mount bash -c {second}"
    done = in_namespaces([], script, tmp_path, probe="unshare --mount mount --bind second disk")
    assert done.returncode == 0, done.stderr
    other, longer, copy = done.stdout.splitlines()
    assert "other.tns is a different file on node" in other and "longer.tns is a different file" in longer
    assert copy == "fitted"
    np.testing.assert_array_equal(ht.load(tmp_path / "disk/m.h5").factors["mode0"], np.load(tmp_path / "last.npy"))


# The script's own namespace is the first node. The second lives as long as the process that holds it.
TWO_NODES = """
unshare --net --uts --mount sleep 100 > /dev/null 2>&1 &
export SECOND=$!
trap 'kill $SECOND' EXIT
until [[ $(< /proc/$SECOND/comm) == sleep ]]; do sleep 0.01; done
ip link add name wire type veth peer name wire netns $SECOND
# MPI looks for network devices in /sys, which shows those of the namespace that mounted it.
boot='mount -t sysfs sysfs /sys; hostname node$0; ip address add 192.0.2.$0/24 dev wire
      ip link set lo up; ip link set wire up'
bash -ec "$boot" 1
./remote 192.0.2.2 bash -ec "'$boot'" 2
until ip link show wire | grep -q 'state UP' && ./remote 192.0.2.2 ip link show wire | grep -q 'state UP'; do
    sleep 0.05
done
export UCX_TLS=tcp,self UCX_NET_DEVICES=wire
mpiexec -iface wire -launcher rsh -launcher-exec ./remote -hosts 192.0.2.1,192.0.2.2 -n 2 \
    PYTHON -m hpctensor fit x.tns --rank 2 --output m.h5 --json OPTIONS
grep wire /proc/net/dev >&2
"""


@pytest.mark.slow
def test_a_fit_across_two_network_namespaces_agrees_with_one_process(tmp_path):
    version = subprocess.run([shutil.which("mpiexec", path=PATH), "--version"], capture_output=True, text=True)
    if "HYDRA" not in version.stdout:
        pytest.skip("needs MPICH's mpiexec")
    write_tensor(tmp_path / "x.tns", 0, (9000, 3, 2))
    (tmp_path / "remote").write_text(
        '#!/bin/bash\nshift\nexec nsenter -t $SECOND --net --uts --mount -w bash -c "$*"\n'
    )
    (tmp_path / "remote").chmod(0o755)
    options = " ".join(f"--set {key}={value}" for key, value in QUICK.items())
    script = TWO_NODES.replace("PYTHON", shlex.quote(sys.executable)).replace("OPTIONS", options)
    done = in_namespaces(
        ["--net", "--uts", "--mount"],
        script,
        tmp_path,
        probe="ip link add name wire type veth; nsenter -V; hostname a; mount -t sysfs sysfs /sys",
    )
    assert done.returncode == 0, done.stderr
    alone = ht.fit(tmp_path / "x.tns", 2, **QUICK)
    assert json.loads(done.stdout)["objective"] == pytest.approx(alone.summary["objective"], rel=1e-9)
    np.testing.assert_allclose(ht.load(tmp_path / "m.h5").factors["mode0"], alone.factors["mode0"], atol=1e-8)
    received_bytes = int(done.stderr.rpartition("wire:")[2].split()[0])
    assert received_bytes > alone.factors["mode0"].nbytes / 2


START = """
import os, hpctensor.parallel.communicator as communicator, psutil, scipy.linalg, threadpoolctl
comm = communicator.world()
threads = [pool["num_threads"] for pool in threadpoolctl.threadpool_info() if pool["internal_api"] == "openblas"]
if comm.is_root:
    print(max(threads, default=1), os.environ["MPICH_GPU_SUPPORT_ENABLED"])
"""


def test_processes_start_no_blas_threads_and_no_gpu_support_that_would_abort(monkeypatch):
    for name in ("OPENBLAS_NUM_THREADS", "OMP_NUM_THREADS"):
        monkeypatch.delenv(name, raising=False)
    done = launch("-c", START, processes=2, environment={"MPICH_GPU_SUPPORT_ENABLED": "1"})
    assert done.stdout.split() == ["1", "0"], done.stderr


def test_gpu_support_stays_on_where_crays_library_for_it_is_loaded(tmp_path):
    import _json

    shutil.copy(_json.__file__, library := tmp_path / "libmpi_gtl_cuda.so.0")
    load = f"import ctypes; ctypes.CDLL({str(library)!r})\n"
    script = load + START.replace(
        "comm = communicator.world()", "communicator._start_mpi(); comm = communicator.world()"
    )
    done = launch("-c", script, environment={"MPICH_GPU_SUPPORT_ENABLED": "1"})
    assert done.stdout.split()[1:] == ["1"], done.stderr


def test_labels_that_are_spread_are_counted_once(monkeypatch):
    comm = Communicator()
    comm.size = comm.size_on_node = 128
    monkeypatch.setattr(reading, "free_host_bytes", lambda sharers: 256 * 10**9 // sharers)
    reading.check_length(50e6, reading.TEXT_BYTES, "x", "", comm, spread=True)
    for rows, spread in (50e6, False), (500e6, True):
        with pytest.raises(ht.InputError, match="there is memory for"):
            reading.check_length(rows, reading.TEXT_BYTES, "x", "", comm, spread)


@pytest.mark.mpi
def test_a_mode_that_fits_only_if_spread_is_read_for_a_fit_and_refused_otherwise(monkeypatch, comm):

    rows = 100_000
    monkeypatch.setattr(reading, "free_host_bytes", lambda _: 4 * reading.NUMBER_BYTES * (rows - 1))
    share = ht.Share(np.array([[comm.index, 0]]), np.ones(1), (rows, 2))
    sources = load_config(share, {"rank": 1}, comm).tensors
    assert len(read_dataset(sources, comm, keep_spread=True).labels["mode0"]) == rows
    with pytest.raises(ht.InputError, match="fewer processes on a node"):
        read_dataset(sources, comm)


QUESTION = """
import hpctensor as ht, numpy as np, psutil, sys
def own_bytes():
    used = psutil.Process().memory_info()
    return used.rss - used.shared
def question(path):
    model = ht.load(path)
    return model, model.predict(np.array([[3, 1], [5, 0]]))
question("small.h5")
before = own_bytes()
model, values = question("large.h5")
expected = model.factors["mode0"][[3, 5]] * model.factors["mode1"][[1, 0]] @ model.weights["x"]
np.testing.assert_allclose(values, expected)
sys.stdout.write(f"{own_bytes() - before}\\n")
"""


@pytest.mark.slow
def test_the_processes_of_a_question_share_one_copy_of_a_long_factor(tmp_path):
    ht.fit(np.random.default_rng(0).random((6, 2)), 2, output=tmp_path / "small.h5", **QUICK)
    rows, rng = 100_000, np.random.default_rng(0)
    content = imported(np.ones(100), [rng.random((rows, 100)), rng.random((2, 100))])
    write_model(tmp_path / "large.h5", without_record(content), Communicator(), overwrite=False)
    done = launch("-c", QUESTION, processes=2, folder=tmp_path)
    assert done.returncode == 0, done.stderr
    assert max(map(int, done.stdout.split())) < 0.5 * rows * 100 * 8


def test_the_memory_check_counts_the_rows_of_whole_blocks(monkeypatch):
    """On 64 processes each owns a 64th of the rows, and under a loss that visits zeros needs a quarter of them."""
    rows, alone, job = 100_000, Communicator(), Communicator()
    monkeypatch.setattr(job, "_reduce", lambda array, _: np.array(array))
    monkeypatch.setattr(job, "allgather", lambda item: [item])
    job.size = 64
    backend = make_backend("numpy", "float64")
    monkeypatch.setattr(backend, "free_bytes", lambda _: 40 * 10**6)

    def check(loss):
        share = ht.Share(np.repeat(np.arange(rows)[:, None], 3, axis=1), np.ones(rows), (rows,) * 3)
        config = load_config(share, {"rank": 16, "loss": loss, "starts": 1}, alone)
        check_memory(config, read_dataset(config.tensors, alone), backend, job)

    check("poisson")
    with pytest.raises(ht.InputError, match="or run on 128 processes"):
        check("poisson_log")


@pytest.mark.parametrize(("seconds_to_save", "last_second"), [(10, 2880), (200, 2600)])
def test_the_stop_leaves_twice_the_last_checkpoint_s_time(monkeypatch, tmp_path, seconds_to_save, last_second):
    clock = SimpleNamespace(now=0.0)
    monkeypatch.setattr(supervision, "time", SimpleNamespace(time=lambda: clock.now))
    monkeypatch.setenv("SLURM_JOB_END_TIME", "3000")
    config = load_config(np.eye(2), {"rank": 1, "output": tmp_path / "m.h5"}, Communicator())
    watch = supervision.Supervision(config, supervision.StopRequests(), Communicator())

    def save(_):
        clock.began_saving = clock.now
        clock.now += seconds_to_save

    with pytest.raises(ht.Interrupted, match="time limit"):
        while True:
            clock.now += 1
            watch.after_iteration(save)
    assert clock.began_saving == last_second - 1
