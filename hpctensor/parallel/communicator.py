"""The processes of a job, and their collective operations. No other module imports mpi4py."""

import ctypes
import os
import platform
import re
import socket
import sys
import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cache, cached_property
from importlib.util import find_spec
from typing import Any, NamedTuple, TypeVar

import numpy as np

from hpctensor.errors import InputError, Interrupted
from hpctensor.parallel.launcher import this_launch, thread_limits, usable_cores
from hpctensor.parallel.rendezvous import MissedCallError, Rendezvous
from hpctensor.tensor import Array

T = TypeVar("T")

# How long a process waits for the others to raise the error that it has raised.
_SECONDS_TO_AGREE = 30
_SECONDS_TO_PASS_ON = 0.5
_MPIX_GPU_SUPPORT_CUDA = 0
_CRAY_GPU_SWITCH = "MPICH_GPU_SUPPORT_ENABLED"
# These libraries need their own switch on as well, whatever they answer.
_CUDA_SWITCHES = {"CRAY MPICH": [_CRAY_GPU_SWITCH], "MVAPICH": ["MV2_USE_CUDA", "MVP_USE_CUDA"]}


class Communicator:
    """The processes of a job. With no mpi4py communicator it is a job of one, and needs no MPI."""

    def __init__(self, mpi: Any = None) -> None:
        self.index: int = 0 if mpi is None else mpi.Get_rank()
        self.size: int = 1 if mpi is None else mpi.Get_size()
        self.index_on_node, self.size_on_node = 0, 1
        self.seconds = 0.0
        """Time spent in collective calls, waiting included."""
        self.calls = 0
        self.row_bytes_sent = 0
        """Of factor rows, to other processes."""
        self.watched: Callable[[], bool] = bool
        """A condition of this process, such as having had a signal, of which all should hear without a call for it."""
        self.flag: bool | None = None
        """Whether that held on any process at the latest `sum_with_flag`."""
        self._mpi = mpi
        if self.size > 1:
            from mpi4py import MPI

            self._library = MPI
            _abort_on_uncaught_exception()
            try:
                self._private, self._rendezvous, self.index_on_node, self.size_on_node = _attachment(mpi)
            except MissedCallError as error:
                self._abort(error)

    @property
    def is_root(self) -> bool:
        return self.index == 0

    @cached_property
    def takes_device_arrays(self) -> bool:
        """Whether the collectives may be given arrays that lie on a GPU. Asking is not collective."""
        return self.size > 1 and _is_cuda_aware(self._library)

    def sum(self, array: Any) -> np.ndarray:
        return self._reduce(array, "SUM")

    def sum_with_flag(self, numbers: np.ndarray) -> np.ndarray:
        """Returns the sum of a vector of floats. The same call asks `watched` on every process, and sets `flag`."""
        total = self._reduce(np.concatenate([numbers, [float(self.watched())]]), "SUM")
        self.flag = bool(total[-1])
        return total[:-1]

    def max(self, array: Any) -> np.ndarray:
        return self._reduce(array, "MAX")

    def allgather(self, item: T) -> list[T]:
        """Every process's item, in order."""
        if self.size == 1:
            return [item]
        return self._call(self._mpi.allgather, item)

    def gather(self, item: T) -> list[T]:
        """Every process's item on the root, and an empty list elsewhere."""
        if self.size == 1:
            return [item]
        return self._call(self._mpi.gather, item) or []

    def broadcast(self, item: T) -> T:
        """The root's item."""
        if self.size == 1:
            return item
        return self._call(self._mpi.bcast, item)

    def agreed(self, compute: Callable[[], T]) -> T:
        """Returns the root's result of NumPy's arithmetic on numbers that every process has.

        Processors of different kinds round differently. Where all are alike, each computes it and nothing is sent.
        """
        if self._rounds_alike:
            return compute()
        return self.broadcast(compute() if self.is_root else None)  # type: ignore[return-value]

    @cached_property
    def _rounds_alike(self) -> bool:
        if self.size == 1:
            return True
        first, *others = self.allgather(_arithmetic())
        return first is not None and all(other == first for other in others)

    def alltoall(self, parcels: Sequence[T]) -> list[T]:
        """Sends parcel `p` to process `p`, and returns those that came here. Keep them well under 2 GB."""
        if self.size == 1:
            return list(parcels)
        return self._call(self._mpi.alltoall, parcels)

    def deal(self, items: Iterator[T]) -> T | None:
        """Gives each process in turn the next of the root's items, or None. The root holds two at most.

        If the iterator fails, the others still return, so this call may stand in an `agreement`.
        """
        with self._timed():
            if not self.is_root:
                return self._private.recv(source=0)
            served = 1
            try:
                own = next(items, None)
                while served < self.size:
                    self._private.send(next(items, None), served)
                    served += 1
                return own
            finally:
                for process in range(served, self.size):
                    self._private.send(None, process)

    def fetch(self, item: T, source: int) -> T | None:
        """On the root, the item of process `source`; elsewhere None."""
        if source == 0:
            return item if self.is_root else None
        with self._timed():
            if self.index == source:
                self._private.send(item, 0)
            return self._private.recv(source=source) if self.is_root else None

    def alltoallv(self, send: Array, send_counts: Array, receive: Array, receive_counts: Array) -> None:
        """Sends `send_counts[p]` consecutive rows to process `p`, and receives `receive_counts[p]` from it."""
        self._count(send, len(send) - send_counts[self.index])
        row = self._row_type(send)
        self._call(self._mpi.Alltoallv, [send, send_counts, row], [receive, receive_counts, row])

    def send_rows(self, matrices: Sequence[np.ndarray], counts: np.ndarray) -> list[np.ndarray]:
        """Sends `counts[p]` consecutive rows of each matrix to process `p`, and returns the rows that came here."""
        if self.size == 1:
            return list(matrices)
        arriving = np.empty(self.size, np.int64)
        self._call(self._mpi.Alltoall, counts.astype(np.int64), arriving)
        received = [np.empty((arriving.sum(), matrix.shape[1]), matrix.dtype) for matrix in matrices]
        for matrix, room in zip(matrices, received, strict=True):
            self.alltoallv(np.ascontiguousarray(matrix), counts, room, arriving)
        return received

    def allgatherv(self, send: Array, receive: Array, counts: Array) -> None:
        """The second half of an Allreduce: every process gets every process's rows."""
        self._count(send, len(send) * (self.size - 1))
        row = self._row_type(send)
        self._call(self._mpi.Allgatherv, [send, len(send), row], [receive, counts, row])

    def reduce_scatter(self, send: Array, receive: Array, counts: Array) -> None:
        """The first half of an Allreduce: process `p` gets the sum of its `counts[p]` rows."""
        self._count(send, len(send) - counts[self.index])
        self._call(self._mpi.Reduce_scatter, send, receive, counts * send.shape[1])

    @contextmanager
    def agreement(self) -> Iterator[None]:
        """Raises on every process the first `InputError` that any of them meets in the block.

        The block must make no collective call, since a process may leave it early.
        """
        failure = None
        try:
            yield
        except InputError as error:
            failure = error
        if self.max([int(failure is not None)])[0]:
            messages = self.allgather(None if failure is None else str(failure))
            raise InputError(next(message for message in messages if message is not None)) from failure

    @contextmanager
    def abort_on_fault(self) -> Iterator[None]:
        """Ends the whole job on an exception that would leave the other processes waiting for ever.

        An `InputError` or `Interrupted` passes, once every process is seen to have raised one. Entering is collective,
        and ends the job too if a process has exited, or has come to another call.
        """
        try:
            if self.size > 1:
                self._rendezvous.meet()
            yield
        except BaseException as error:
            is_expected = isinstance(error, InputError | Interrupted)
            if self.size > 1 and not (is_expected and self._all_arrive()):
                self._abort(error)
            raise

    def _all_arrive(self) -> bool:
        arrival = self._private.Ibarrier()
        deadline = time.monotonic() + _SECONDS_TO_AGREE
        while not arrival.Test():
            if time.monotonic() > deadline:
                return False
            time.sleep(1e-4)
        return True

    def _abort(self, error: BaseException) -> None:
        status = 1
        try:
            report = "".join(traceback.format_exception(error))
            if isinstance(error, KeyboardInterrupt):
                status, report = 130, ""
            elif isinstance(error, InputError | MissedCallError):
                status, report = 2, f"hpctensor: {error}"
            elif isinstance(error, SystemExit) and isinstance(error.code, int) and error.code % 256:
                status, report = error.code, f"It exited with status {error.code}."
            if report:
                print(f"Process {self.index} failed.\n{report}", file=sys.__stderr__, flush=True)
                # Hydra drops the output that it has not passed on when an abort reaches it.
                time.sleep(_SECONDS_TO_PASS_ON)
        finally:
            self._mpi.Abort(status)
            # MPICH's Abort only asks the launcher, and may return.
            os._exit(status)

    def _count(self, matrix: Array, rows: int) -> None:
        self.row_bytes_sent += int(rows) * matrix.shape[1] * matrix.dtype.itemsize

    def _reduce(self, array: Any, operation: str) -> np.ndarray:
        result = np.array(array, order="C")
        if self.size > 1:
            self._call(self._mpi.Allreduce, self._library.IN_PLACE, result, getattr(self._library, operation))
        return result

    def _row_type(self, rows: Array) -> Any:
        # Counting rows, not numbers, keeps counts and displacements below 2^31.
        return _contiguous_type(rows.dtype.char, rows.shape[1])

    def _call(self, operation: Callable[..., T], *arguments: Any) -> T:
        """Makes an MPI call, and books it."""
        start = time.perf_counter()
        result = operation(*arguments)
        self._book(start)
        return result

    @contextmanager
    def _timed(self) -> Iterator[None]:
        """Books several messages as one call."""
        start = time.perf_counter()
        yield
        self._book(start)

    def _book(self, start: float) -> None:
        self.seconds += time.perf_counter() - start
        self.calls += 1


@cache
def _arithmetic() -> tuple | None:
    """Returns all that this process's rounding depends on, or None with a BLAS such as MKL, where alignment counts."""
    from threadpoolctl import threadpool_info

    libraries = [each for each in threadpool_info() if each["user_api"] == "blas"]
    if {each["internal_api"] for each in libraries} != {"openblas"}:
        return None
    kernels = sorted((each["version"] or "", each["architecture"] or "") for each in libraries)
    loops = np.lib.introspect.opt_func_info("^(power|log|add|multiply)$", "float64")
    return np.__version__, platform.machine(), platform.libc_ver(), kernels, repr(loops)


@cache
def _contiguous_type(code: str, count: int) -> Any:
    """Returns the MPI type of so many numbers. It is kept, since there are few and MPI frees them at its end."""
    from mpi4py import MPI

    return MPI.Datatype.fromcode(code).Create_contiguous(count).Commit()


def job_of(comm: Any) -> Communicator:
    """The processes of the mpi4py communicator that a user gave, or with none, all."""
    return world() if comm is None else Communicator(comm)


def world() -> Communicator:
    """Every process that the launcher started."""
    launch = this_launch()
    # A lone process leaves MPI alone: inside another program's Slurm step, starting it can end the interpreter.
    if launch.is_alone and "mpi4py.MPI" not in sys.modules:
        return Communicator()
    mpi = _start_mpi()
    if mpi is None:
        raise InputError(
            f"{launch.launcher} launched this job, but no MPI library could be loaded. Load your cluster's MPI module "
            "(on a Cray, cray-mpich-abi), or install the extra hpctensor[mpich]."
        )
    if launch.is_alone and (not mpi.Is_initialized() or mpi.Is_finalized()):
        return Communicator()
    if launch.processes > 1 and mpi.COMM_WORLD.Get_size() == 1:
        raise InputError(
            f"{launch.launcher} launched several processes, but each is alone in its job: the launcher does not belong "
            f"to the MPI library in use ({mpi.get_vendor()[0]}). Use that library's mpiexec, give srun the "
            "matching --mpi option, or set MPI4PY_LIBMPI to the launcher's library."
        )
    return Communicator(mpi.COMM_WORLD)


def threads_per_process(comm: Communicator) -> int:
    """The cores that this process may run on, shared among the processes that may run there too. It is collective."""
    cores = usable_cores()
    host = socket.gethostname()
    rivals = sum(where == host and not cores.isdisjoint(theirs) for where, theirs in comm.allgather((host, cores)))
    return max(min([len(cores) // rivals, *thread_limits(comm.size_on_node)]), 1)


def library_facts() -> dict[str, Any] | None:
    """The MPI library in use, if one can be loaded, however the job was launched."""
    if (mpi := _start_mpi()) is None:
        return None
    vendor, version = mpi.get_vendor()
    loaded = _loaded_files()
    return {
        "vendor": vendor,
        "version": ".".join(map(str, version)),
        "path": next((path for path in loaded if re.search(r"/libmpi(ch|_cray|_abi)?\.so", path)), None),
        "world_size": mpi.COMM_WORLD.Get_size(),
        "cuda_aware": _is_cuda_aware(mpi),
    }


def _start_mpi() -> Any:
    """The module `mpi4py.MPI`, or None if no library can be loaded."""
    try:
        import mpi4py

        # Worker threads never call MPI, and Open MPI gives up UCX where that lacks mpi4py's default, MULTIPLE.
        mpi4py.rc.thread_level = "funneled"
        _drop_unusable_gpu_support()
        from mpi4py import MPI
    except (ImportError, RuntimeError):
        return None
    return MPI


def _drop_unusable_gpu_support() -> None:
    """Cray sites switch GPU support on for everyone, and `MPI_Init` then aborts unless Cray's GTL library is loaded.

    Without that support, rows pass through the host.
    """
    if os.environ.get(_CRAY_GPU_SWITCH) != "1" or "mpi4py.MPI" in sys.modules:
        return
    if (extension := find_spec("mpi4py.MPI")) and extension.origin:
        # This loads what mpi4py was linked with, and does not start MPI.
        with suppress(OSError):
            ctypes.CDLL(extension.origin)
    if not any("libmpi_gtl" in path for path in _loaded_files()):
        os.environ[_CRAY_GPU_SWITCH] = "0"


def _loaded_files() -> list[str]:
    import psutil

    return [area.path for area in getattr(psutil.Process(), "memory_maps", list)()]


class _Attachment(NamedTuple):
    """What is set up once for an mpi4py communicator, and freed with it."""

    private: Any
    """A duplicate on which no other operation can be pending."""
    rendezvous: Rendezvous
    index_on_node: int
    size_on_node: int

    def free(self) -> None:
        self.rendezvous.leave()
        self.private.Free()


def _attachment(mpi: Any) -> _Attachment:
    """Collective the first time, and local after that."""
    from mpi4py import MPI

    if mpi.Get_attr(_attachment_key()) is None:
        rendezvous = Rendezvous(MPI, mpi)
        node = mpi.Split_type(MPI.COMM_TYPE_SHARED)
        mpi.Set_attr(_attachment_key(), _Attachment(mpi.Dup(), rendezvous, node.Get_rank(), node.Get_size()))
        node.Free()
    return mpi.Get_attr(_attachment_key())


@cache
def _attachment_key() -> int:
    from mpi4py import MPI

    return MPI.Comm.Create_keyval(delete_fn=lambda _comm, _key, attachment: attachment.free())


@cache
def _abort_on_uncaught_exception() -> None:
    """Between two of our calls, a script's own exception would leave the other processes waiting in the second."""
    from mpi4py.run import set_abort_status

    show = sys.excepthook

    def show_and_abort(kind: type[BaseException], error: BaseException, trace: Any) -> None:
        set_abort_status(error)
        show(kind, error, trace)

    sys.excepthook = show_and_abort


def _is_cuda_aware(mpi: Any) -> bool:
    """Asks the library. Where its answer settles nothing the result is False, since a wrong True is a crash."""
    if (setting := os.environ.get("HPCTENSOR_CUDA_AWARE_MPI")) in ("0", "1"):
        return setting == "1"
    vendor, version = mpi.get_vendor()
    # Before version 5, Open MPI says how it was built, and not whether that support is working.
    if vendor == "Open MPI" and version[0] < 5:
        return False
    for name, switches in _CUDA_SWITCHES.items():
        if name in mpi.Get_library_version() and "1" not in map(os.environ.get, switches):
            return False
    # mpi4py wraps neither query. Its extension module leads to the symbols of the library that it was linked with.
    library = ctypes.CDLL(mpi.__file__)
    # In MPICH 3.4, the base of Cray's, MPIX_Query_cuda_support fails an assertion where this one returns an error.
    if hasattr(library, "MPIX_GPU_query_support"):
        answer = ctypes.c_int()
        return library.MPIX_GPU_query_support(_MPIX_GPU_SUPPORT_CUDA, ctypes.pointer(answer)) == 0 and answer.value == 1
    return hasattr(library, "MPIX_Query_cuda_support") and library.MPIX_Query_cuda_support() == 1
