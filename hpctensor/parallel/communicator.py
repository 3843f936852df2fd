"""The collective operations of a job. No other module imports mpi4py."""

import os
import re
import sys
import time
import traceback
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeVar

import numpy as np

from hpctensor.errors import InputError, Interrupted
from hpctensor.parallel.launcher import launcher_position, may_be_launched
from hpctensor.tensor import Array

T = TypeVar("T")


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
        self.takes_device_arrays = False
        self._mpi = mpi
        if self.size > 1:
            from mpi4py import MPI

            self._library = MPI
            node = mpi.Split_type(MPI.COMM_TYPE_SHARED)
            self.index_on_node, self.size_on_node = node.Get_rank(), node.Get_size()
            node.Free()
            self.takes_device_arrays = all(self.allgather(_is_cuda_aware()))

    @property
    def is_root(self) -> bool:
        return self.index == 0

    def sum(self, array: Any) -> np.ndarray:
        return self._reduce(array, "SUM")

    def max(self, array: Any) -> np.ndarray:
        return self._reduce(array, "MAX")

    def allgather(self, item: T) -> list[T]:
        """Every process's item, in order."""
        if self.size == 1:
            return [item]
        with self._timed():
            return self._mpi.allgather(item)

    def gather(self, item: T) -> list[T]:
        """Every process's item on the root, and an empty list elsewhere."""
        if self.size == 1:
            return [item]
        with self._timed():
            return self._mpi.gather(item) or []

    def broadcast(self, item: T) -> T:
        """The root's item."""
        if self.size == 1:
            return item
        with self._timed():
            return self._mpi.bcast(item)

    def alltoall(self, parcels: Sequence[T]) -> list[T]:
        """Sends parcel `p` to process `p`, and returns those that came here. Keep them well under 2 GB."""
        if self.size == 1:
            return list(parcels)
        with self._timed():
            return self._mpi.alltoall(parcels)

    def alltoallv(self, send: Array, send_counts: Array, receive: Array, receive_counts: Array) -> None:
        """Sends `send_counts[p]` consecutive rows to process `p`, and receives `receive_counts[p]` from it."""
        self._count(send, len(send) - send_counts[self.index])
        with self._timed(), self._row_type(send) as row:
            self._mpi.Alltoallv([send, send_counts, row], [receive, receive_counts, row])

    def allgatherv(self, send: Array, receive: Array, counts: Array) -> None:
        """The second half of an Allreduce: every process gets every process's rows."""
        self._count(send, len(send) * (self.size - 1))
        with self._timed(), self._row_type(send) as row:
            self._mpi.Allgatherv([send, len(send), row], [receive, counts, row])

    def reduce_scatter(self, send: Array, receive: Array, counts: Array) -> None:
        """The first half of an Allreduce: process `p` gets the sum of its `counts[p]` rows."""
        self._count(send, len(send) - counts[self.index])
        with self._timed():
            self._mpi.Reduce_scatter(send, receive, counts * send.shape[1])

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
        """Ends the whole job on an unexpected exception, which would leave the others waiting for ever."""
        try:
            yield
        except (InputError, Interrupted):
            raise
        except KeyboardInterrupt:
            if self.size > 1:
                self._mpi.Abort(130)
            raise
        except Exception:
            if self.size > 1:
                print(f"Process {self.index} failed.\n{traceback.format_exc()}", file=sys.__stderr__, flush=True)
                self._mpi.Abort(1)
            raise

    def _count(self, matrix: Array, rows: int) -> None:
        self.row_bytes_sent += int(rows) * matrix.shape[1] * matrix.dtype.itemsize

    def _reduce(self, array: Any, operation: str) -> np.ndarray:
        result = np.array(array, order="C")
        if self.size > 1:
            with self._timed():
                self._mpi.Allreduce(self._library.IN_PLACE, result, getattr(self._library, operation))
        return result

    @contextmanager
    def _row_type(self, rows: Array) -> Iterator[Any]:
        # Counting rows, not numbers, keeps counts and displacements below 2^31.
        row = self._library.Datatype.fromcode(rows.dtype.char).Create_contiguous(rows.shape[1]).Commit()
        yield row
        row.Free()

    @contextmanager
    def _timed(self) -> Iterator[None]:
        start = time.perf_counter()
        yield
        self.seconds += time.perf_counter() - start
        self.calls += 1


def job_of(comm: Any) -> Communicator:
    """The processes of the mpi4py communicator that a user gave, or with none, all."""
    return world() if comm is None else Communicator(comm)


def world() -> Communicator:
    """Every process that the launcher started."""
    # Starting MPI takes a tenth of a second, which a lone process can save.
    if not may_be_launched():
        return Communicator()
    launched, _ = launcher_position()
    try:
        from mpi4py import MPI
    except (ImportError, RuntimeError) as error:
        if launched > 1:
            raise InputError(
                f"{launched} processes were launched, but no MPI library could be loaded. "
                "Load your cluster's MPI module, or install the extra hpctensor[mpich]."
            ) from error
        return Communicator()
    if launched > 1 and MPI.COMM_WORLD.Get_size() == 1:
        raise InputError(
            f"{launched} processes were launched, but each is alone in its job: the launcher does not belong "
            f"to the MPI library in use ({MPI.get_vendor()[0]}). Use that library's mpiexec, give srun the "
            "matching --mpi option, or set MPI4PY_LIBMPI to the launcher's library."
        )
    return Communicator(MPI.COMM_WORLD)


def library_facts() -> dict[str, Any] | None:
    """The MPI library in use, if one can be loaded, however the job was launched."""
    try:
        from mpi4py import MPI
    except (ImportError, RuntimeError):
        return None
    import psutil

    vendor, version = MPI.get_vendor()
    loaded = [area.path for area in getattr(psutil.Process(), "memory_maps", list)()]
    path = next((path for path in loaded if re.search(r"/libmpi(ch|_cray|_abi)?\.so", path)), None)
    size = MPI.COMM_WORLD.Get_size()
    return {"vendor": vendor, "version": ".".join(map(str, version)), "path": path, "world_size": size}


def _is_cuda_aware() -> bool:
    """True only where the user has switched on the library's own support: a wrong guess is a crash."""
    switches = {"MPICH_GPU_SUPPORT_ENABLED", "MV2_USE_CUDA", "HPCTENSOR_CUDA_AWARE_MPI"}
    return any(os.environ.get(switch) == "1" for switch in switches)
