"""How MPI is started and asked, and how a job ends."""

import ctypes
import os
from types import SimpleNamespace

import numpy as np
import pytest
from rigs import launch

from hpctensor.parallel import communicator
from hpctensor.parallel.communicator import _is_cuda_aware

FAILING = """
import sys, numpy, polars, hpctensor as ht
from hpctensor.parallel import communicator
communicator._SECONDS_TO_AGREE = 0.2
def fail(*_):
    if communicator.this_launch().index == 1:
        raise {error}
x, quick = numpy.ones((3, 3, 3)), dict(backend="numpy", starts=1, max_iterations=2)
{call}
"""
IN_FIT = "ht.fit(x, 1, progress=fail, **quick)"
PANIC = "polars.exceptions.PanicException('lost')"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("error", "call", "status", "message"),
    [
        (PANIC, IN_FIT, 1, "PanicException: lost"),
        ("SystemExit(7)", IN_FIT, 7, "status 7"),
        ("SystemExit(0)", "ht.stream(x, 1, mode='mode0', progress=fail, **quick)", 1, "SystemExit"),
        ("ht.InputError('only here')", IN_FIT, 2, "only here"),
        ("KeyError('between calls')", "m = ht.fit(x, 1, **quick); fail(); m.save('m.h5')", 1, "between calls"),
        (
            PANIC,
            "import hpctensor.model; hpctensor.model._MOST_NUMBERS_GATHERED = 0\n"
            "m = ht.fit(x, 1, **quick); communicator.Communicator.gather = lambda *_: fail() or []\n"
            "try: m.factors['mode0']\nexcept BaseException: pass",
            1,
            "PanicException: lost",
        ),
        (
            PANIC,
            "import hpctensor.cli as c, hpctensor.io.dataset as d; d.read_dataset = lambda _, comm, __, **k: "
            "fail() or "
            "comm.sum([1]); sys.argv[1:] = ['info', 'x.tns']; c.main()",
            1,
            "PanicException: lost",
        ),
    ],
    ids=["panic", "exit", "clean exit", "unshared refusal", "in the script", "gathering a factor", "command"],
)
def test_any_exception_on_one_process_ends_the_job(tmp_path, error, call, status, message):
    done = launch("-c", FAILING.format(error=error, call=call), processes=2, folder=tmp_path, seconds=60)
    assert done.returncode == status and message in done.stderr, done.stderr


SOME_CALL = """
import time, numpy, hpctensor as ht
from hpctensor.parallel import communicator, rendezvous
from mpi4py import MPI
rendezvous._SECONDS_TO_NOTICE = 0.2
world, x, quick = MPI.COMM_WORLD, numpy.ones((3, 3)), dict(backend="numpy", starts=1, max_iterations=2)
def call(comm):
    with communicator.job_of(comm).abort_on_fault():
        pass
"""
FIT = "model = ht.fit(x, 1, **quick)\n"
MISSED_CALLS = {
    "the first call": (f"if world.rank == 1: {FIT}", "called fit, but process 0 has exited"),
    "a later call": (f"{FIT}if world.rank == 0: model.save('m.h5')", "called Model.save, but process 1 has exited"),
    "after Finalize": ("call(world)\nif world.rank == 1: call(world)\nMPI.Finalize()", "process 0 has exited"),
    "another call": (f"{FIT}if world.rank == 0: model.save('m.h5')\n{FIT}", "another process made another call"),
}


@pytest.mark.slow
@pytest.mark.parametrize("case", MISSED_CALLS)
def test_a_call_that_only_some_processes_make_ends_the_job(tmp_path, case):
    script, message = MISSED_CALLS[case]
    done = launch("-c", SOME_CALL + script, processes=2, folder=tmp_path, seconds=60)
    assert done.returncode == 2 and message in done.stderr and "Every process" in done.stderr, done.stderr


@pytest.mark.slow
def test_a_late_process_is_waited_for_and_one_outside_the_communicator_may_exit():
    """The script's own wildcard receive gets only the script's message."""
    script = """
pair = world.Split(world.rank == 2)
if world.rank == 0:
    assert world.recv() == "mine"
    time.sleep(1.5)
if world.rank == 1:
    world.send("mine", 0)
if world.rank < 2:
    call(pair)
    call(pair)
    pair.Free()
"""
    done = launch("-c", SOME_CALL + script, processes=3, seconds=60)
    assert done.returncode == 0 and done.stderr.count("process 1 waits in") == 1, done.stderr


def test_mpi_is_asked_for_no_more_than_is_used_and_believed_over_a_sites_variable():
    script = (
        "from hpctensor.parallel.communicator import world\n"
        "comm = world()\n"
        "from mpi4py import MPI\n"
        "assert MPI.Query_thread() == MPI.THREAD_FUNNELED\n"
        "assert not comm.takes_device_arrays"
    )
    variables = {"MPICH_GPU_SUPPORT_ENABLED": "1", "HPCTENSOR_CUDA_AWARE_MPI": "", "CUDA_VISIBLE_DEVICES": ""}
    done = launch("-c", script, processes=2, environment=variables, seconds=60)
    assert done.returncode == 0, done.stderr


def mpich(status, answer):
    def query(kind, pointer):
        pointer[0] = answer if kind == 0 else 0
        return status

    return {"MPIX_GPU_query_support": query, "MPIX_Query_cuda_support": pytest.fail}


SAYS_YES = {"MPIX_Query_cuda_support": lambda: 1}
SITE = {"MPICH_GPU_SUPPORT_ENABLED": "1"}
CRAY = "MPI VERSION    : CRAY MPICH version 8"


@pytest.mark.parametrize(
    ("name", "major", "symbols", "variables", "expected"),
    [
        ("MPICH", 4, mpich(0, 1), {}, True),
        ("MPICH", 4, mpich(0, 1), {"HPCTENSOR_CUDA_AWARE_MPI": "0"} | SITE, False),
        ("MPICH", 4, mpich(0, 0), SITE, False),
        ("MPICH", 3, mpich(12, 1), SITE, False),
        ("MPICH", 3, {}, SITE, False),
        ("MPICH", 3, {}, {"HPCTENSOR_CUDA_AWARE_MPI": "1"}, True),
        (CRAY, 8, mpich(0, 1), SITE, True),
        (CRAY, 8, mpich(0, 1), {}, False),
        (CRAY, 8, mpich(0, 0), SITE, False),
        ("MVAPICH2", 2, SAYS_YES, {}, False),
        ("MVAPICH2", 2, SAYS_YES, {"MV2_USE_CUDA": "1"}, True),
        ("Open MPI", 4, SAYS_YES, {}, False),
        ("Open MPI", 5, SAYS_YES, {}, True),
        ("Open MPI", 5, {"MPIX_Query_cuda_support": lambda: 0}, SITE, False),
    ],
)
def test_each_librarys_answer_on_cuda_is_read_as_it_is_meant(monkeypatch, name, major, symbols, variables, expected):
    monkeypatch.setattr(os, "environ", variables)
    monkeypatch.setattr(ctypes, "CDLL", lambda _: SimpleNamespace(**symbols))
    mpi = SimpleNamespace(get_vendor=lambda: (name, (major, 0, 0)), Get_library_version=lambda: name, __file__="")
    assert _is_cuda_aware(mpi) is expected


@pytest.mark.mpi
@pytest.mark.parametrize("are_alike", [True, False])
def test_processes_that_round_differently_take_the_first_one_s_result(monkeypatch, are_alike):
    comm = communicator.world()
    monkeypatch.setattr(communicator, "_arithmetic", lambda: ("kernel", are_alike or comm.index == 1))
    assert comm.agreed(lambda: comm.index) == (comm.index if are_alike else 0)


@pytest.mark.mpi
def test_a_flag_of_one_process_reaches_all_with_a_sum():
    comm = communicator.world()
    for is_raised in (False, True):
        comm.watched = lambda is_raised=is_raised: is_raised and comm.index == 1
        assert comm.sum_with_flag(np.ones(2)).tolist() == [comm.size] * 2
        assert comm.flag is is_raised
