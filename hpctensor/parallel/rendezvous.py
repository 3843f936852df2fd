"""Checks that all the processes of a job make each public call, so that a script in which only some do cannot hang.

They meet in a nonblocking reduction before the call's first blocking one. While it waits, a process says so, and it
gives up once another has exited. Nothing inside a call is checked, so a solver's iteration costs no more.

This module is imported with the package, and so uses only the standard library. `mpi` is the module `mpi4py.MPI`.

Before a communicator's first call, an exit is seen only on the same node, and not if the script has called
`MPI.Finalize` itself.
"""

import atexit
import os
import socket
import sys
import time
import zlib
from array import array
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from traceback import walk_stack
from typing import Any

_SECONDS_TO_NOTICE = 5.0
"""Process p says that it waits after p + 1 times this long, so that a large job does not flood its log."""
_SECONDS_TO_SPIN = 0.01
_LONGEST_SLEEP = 0.01
_SECONDS_BETWEEN_CHECKS = 0.5
_SECONDS_TO_SEND = 1.0
_TAGS = 2**15
"""MPI guarantees this many."""
_ADVICE = "Every process of the job has to make this call, or only those of a communicator that is given as comm=."


class MissedCallError(Exception):
    """Not every process makes a collective call, and the job cannot go on."""


class Rendezvous:
    """The meetings of one communicator's processes, on a duplicate of it that nothing else uses.

    A process that exits sends the next one, in a ring, an empty message whose tag counts the meetings that it attended.
    If some have exited and the rest wait, one of those hears of it, at the cost of one message for each process.
    """

    def __init__(self, mpi: Any, comm: Any) -> None:
        """Collective, and itself a meeting."""
        self._mpi = mpi
        self._index, size = comm.Get_rank(), comm.Get_size()
        self._previous, self._next = (self._index - 1) % size, (self._index + 1) % size
        self._meetings = 0
        self._previous_attended: int | None = None
        members = comm.Get_group().Translate_ranks(None, mpi.COMM_WORLD.Get_group())
        self._comm, duplication = mpi.Intracomm(comm).Idup()
        self._wait(duplication, lambda: next((p for p, rank in enumerate(members) if _is_marked(rank)), None))
        self._farewell = self._comm.Irecv(bytearray(), self._previous, mpi.ANY_TAG)
        _open_rendezvous(mpi).add(self)

    def meet(self) -> None:
        """Returns once every process has come to the same public call."""
        name = _public_call()
        key = zlib.crc32(name.encode())
        extremes = array("q", [key, -key])
        self._meetings += 1
        self._wait(self._comm.Iallreduce(self._mpi.IN_PLACE, extremes, self._mpi.MAX), self._exited_process)
        if extremes[0] != -extremes[1]:
            raise MissedCallError(f"It called {name}, while another process made another call. {_ADVICE}")

    def leave(self) -> None:
        """Tells the next process that this one attends no more meetings. It waits for no process."""
        if self not in _open_rendezvous(self._mpi):
            return
        _open_rendezvous(self._mpi).remove(self)
        sent = self._comm.Isend(b"", self._next, self._meetings % _TAGS)
        deadline = time.monotonic() + _SECONDS_TO_SEND
        while not sent.Test() and time.monotonic() < deadline:
            time.sleep(_SECONDS_TO_SPIN)
        # Freed, and not cancelled, so that the previous process's message still finds its receive.
        for request in filter(None, (sent, self._farewell)):
            request.Free()
        self._comm.Free()

    def _exited_process(self) -> int | None:
        status = self._mpi.Status()
        if self._farewell and self._farewell.Test(status):
            self._previous_attended = status.Get_tag()
        # It may have attended this meeting, which ends sooner for some processes than for others.
        return None if self._previous_attended in (None, self._meetings % _TAGS) else self._previous

    def _wait(self, request: Any, exited_process: Callable[[], int | None]) -> None:
        start = time.monotonic()
        next_check = _SECONDS_BETWEEN_CHECKS
        notice = _SECONDS_TO_NOTICE * (self._index + 1)
        while not request.Test():
            waited = time.monotonic() - start
            if waited > next_check:
                next_check = waited + _SECONDS_BETWEEN_CHECKS
                if (absent := exited_process()) is not None:
                    raise MissedCallError(f"It called {_public_call()}, but process {absent} has exited. {_ADVICE}")
            if waited > notice:
                notice = float("inf")
                sys.stderr.write(f"hpctensor: process {self._index} waits in {_public_call()} for others. {_ADVICE}\n")
                sys.stderr.flush()
            if waited > _SECONDS_TO_SPIN:
                # A small share of the wait, so that sleeping adds little to it.
                time.sleep(min(waited / 100, _LONGEST_SLEEP))


@cache
def _open_rendezvous(mpi: Any) -> set[Rendezvous]:
    """Returns the set of those that this process still has to leave, which it does when it exits."""
    members: set[Rendezvous] = set()

    def leave_all(*_: object) -> None:
        for each in list(members):
            each.leave()

    atexit.register(leave_all)
    # A script may end MPI itself, which begins by deleting the attributes of COMM_SELF.
    mpi.COMM_SELF.Set_attr(mpi.Comm.Create_keyval(delete_fn=leave_all), True)
    return members


def mark_exit() -> None:
    """Shows the other processes on this node that this one is exiting, for as long as it waits in MPI_Finalize.

    Before the first call there is no communicator of ours, and a message on the script's own could be taken for one of
    the script's. So the mark is a name in Linux's abstract socket namespace, which is gone with the process.
    """
    mpi = sys.modules.get("mpi4py.MPI")
    if mpi and mpi.Is_initialized() and not mpi.Is_finalized() and mpi.COMM_WORLD.Get_size() > 1:
        with suppress(OSError):
            mark = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
            mark.bind(_mark_of(mpi.COMM_WORLD.Get_rank()))
            # mpi4py ends MPI after the interpreter has closed its sockets.
            mark.detach()


def _is_marked(world_rank: int) -> bool:
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as probe:
        return probe.connect_ex(_mark_of(world_rank)) == 0


def _mark_of(world_rank: int) -> str:
    """A job's processes on a node are children of one daemon. Where that serves several jobs, PMIx names them apart."""
    job = zlib.crc32(repr((os.getuid(), socket.gethostname(), os.environ.get("PMIX_NAMESPACE"))).encode())
    return f"\0hpctensor/{os.getppid()}/{job}/{world_rank}"


def _public_call() -> str:
    """Returns the name of the outermost function of this package that is running, such as Model.save."""
    frames = (frame for frame, _ in walk_stack(sys._getframe()))
    *_, outermost = (frame for frame in frames if frame.f_globals.get("__name__", "").startswith("hpctensor."))
    return outermost.f_code.co_qualname
