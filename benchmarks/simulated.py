"""Simulates a fit with a core for each process, on a machine that has fewer. It measures no cluster.

    python benchmarks/simulated.py 1,64 promotions.yaml --rank 16 --loss poisson

The arguments after the numbers of processes are those of `hpctensor fit`. The fit is really run. A process's time is
the CPU time that it uses outside MPI. An MPI call ends when its last member has arrived, plus the time that a network
would take for it. So serial work, imbalance and Python's overhead all count; memory bandwidth, congestion, waiting for
a disk and imports do not. Processes that take turns on a core find its caches cold, which inflates fixed costs.
"""

import argparse
import contextlib
import io
import json
import math
import os
import pickle
import subprocess
import sys
import tempfile
import time
from collections import Counter
from functools import partial

SECONDS_PER_MESSAGE = 2e-6
BYTES_PER_SECOND = 0.5e9
# Other calls, such as those that set a job up, pass through untimed.
COLLECTIVES = {"allreduce", "allgather", "allgatherv", "alltoall", "alltoallv", "bcast", "gather", "reduce_scatter"}


class SimulatedClock:
    """This process's CPU time, shifted by what it has waited and less what the simulation has used."""

    def __init__(self):
        self.shift = -time.process_time()

    def __call__(self):
        return time.process_time() + self.shift

    def set(self, seconds):
        self.shift = seconds - time.process_time()


def bytes_in(message):
    if isinstance(message, list | tuple):
        return sum(map(bytes_in, message))
    if hasattr(message, "nbytes"):
        return message.nbytes
    return 0 if type(message).__module__.startswith("mpi4py") else len(pickle.dumps(message))


class SimulatedNetwork:
    """Stands in for an mpi4py communicator, and sets the clock after each call that moves data."""

    def __init__(self, real, clock, places):
        self._real, self._clock, self._places = real, clock, places

    def __getattr__(self, name):
        return partial(self._collective, name) if name.lower() in COLLECTIVES else getattr(self._real, name)

    def send(self, item, process):
        sent = self._clock() + SECONDS_PER_MESSAGE + bytes_in(item) / BYTES_PER_SECOND
        self._real.send((sent, item), process)
        self._clock.set(sent)

    def recv(self, source):
        ready = self._clock()
        sent, item = self._real.recv(source=source)
        self._clock.set(max(ready, sent))
        return item

    def _collective(self, name, *arguments):
        arrival = self._clock()
        self._latest(0.0)
        result = getattr(self._real, name)(*arguments)
        size = self._real.size
        messages = {"alltoall": size, "alltoallv": size}.get(name.lower(), math.log2(size))
        if name == "Alltoallv":
            messages = (arguments[0][1] > 0).sum()
        load = max(map(bytes_in, (*arguments, result)))
        last, transfer = self._latest(arrival, messages * SECONDS_PER_MESSAGE + load / BYTES_PER_SECOND)
        self._places.book(last + transfer)
        self._clock.set(last + transfer)
        return result

    def _latest(self, *times):
        """Returns the maxima over the processes. It sleeps while it waits, which leaves the cores to the others."""
        import numpy as np
        from mpi4py import MPI

        maxima = np.array(times, float)
        request = self._real.Iallreduce(MPI.IN_PLACE, maxima, MPI.MAX)
        while not request.Test():
            time.sleep(3e-4)
        return maxima.tolist()


class Places:
    """The simulated time up to each collective call, by the function that made the call."""

    def __init__(self):
        self.seconds, self.calls, self._since = Counter(), Counter(), 0.0

    def book(self, now):
        frame = sys._getframe(2)
        while frame.f_globals["__name__"].endswith(("communicator", "contextlib")):
            frame = frame.f_back
        place = f"{frame.f_globals['__name__'].removeprefix('hpctensor.')}.{frame.f_code.co_name}"
        self.seconds[place] += now - self._since
        self.calls[place] += 1
        self._since = now


def run_fit(arguments):
    """Runs as one process of the job. The first prints the figures."""
    for module in ("polars", "scipy.linalg", "scipy.sparse", "llvmlite.binding", "filelock", "hpctensor.api"):
        __import__(module)
    from hpctensor.cli import app
    from hpctensor.io import checkpoint
    from hpctensor.io.models import result
    from hpctensor.parallel import communicator

    comm, places, saving = communicator.world(), Places(), Counter()
    time.perf_counter = clock = SimulatedClock()
    if comm.size > 1:
        comm._mpi, comm._private = (SimulatedNetwork(real, clock, places) for real in (comm._mpi, comm._private))
    communicator.world = lambda: comm

    def timed_write(kind, write, *arguments):
        comm.max([0])
        began = clock()
        write(*arguments)
        saving[kind] = clock() - began

    for kind, module in {"model": result, "checkpoint": checkpoint}.items():
        module.write_matrices = partial(timed_write, kind, module.write_matrices)
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        if status := app(["fit", *arguments, "--json"], standalone_mode=False):
            sys.exit(status)
    comm.max([0])
    if comm.is_root:
        summary = json.loads(printed.getvalue())
        seconds = {"command": clock(), "iteration": summary["per_iteration"]["seconds"], **saving}
        costliest = {place: (own, places.calls[place]) for place, own in places.seconds.most_common(12)}
        print(json.dumps({"seconds": seconds, "calls": comm.calls, "summary": summary, "places": costliest}))


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0], allow_abbrev=False)
    parser.add_argument("processes", help="as in 1,16,64")
    parser.add_argument("--places", action="store_true", help="list the calls before which the time went")
    args, fit_arguments = parser.parse_known_args()
    if args.processes == "worker":
        return run_fit(fit_arguments)
    environment = os.environ | dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "POLARS_MAX_THREADS"), "1")
    first = None
    for processes in args.processes.split(","):
        with tempfile.TemporaryDirectory() as folder:
            worker = sys.executable, __file__, "worker", *fit_arguments, f"--output={folder}/m.h5"
            run = json.loads(subprocess.check_output(["mpiexec", "-n", processes, *worker], env=environment))
        first, summary = first or run, run["summary"]
        times = (f"{name} {own:.4g} s ({first['seconds'][name] / own:.1f}x)" for name, own in run["seconds"].items())
        print(f"{processes} processes, simulated: {', '.join(times)}")
        phases = ", ".join(f"{phase} {seconds:.2f} s" for phase, seconds in summary["seconds"].items())
        print(f"  {phases}; {summary['passes']:.0f} passes, objective {summary['objective']:.8g}")
        print(f"  {run['calls']} collective calls, {summary['per_iteration']['collective_calls']:.1f} an iteration")
        for place, (seconds, calls) in run["places"].items() if args.places else ():
            print(f"  {seconds:8.3f} s {calls:6} {place}")
        sys.stdout.flush()


if __name__ == "__main__":
    main()
