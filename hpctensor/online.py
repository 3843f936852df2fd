"""Streams, as Python users meet them."""

import math
import os
import warnings
import weakref
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from typing import Any

from pydantic import TypeAdapter, ValidationError
from threadpoolctl import ThreadpoolController

from hpctensor.api import LossChoice, PerMode
from hpctensor.config.fields import Duration
from hpctensor.config.request import UNSET, given_keys, load_stream_config, messages_for_python
from hpctensor.errors import InputError
from hpctensor.model import Model
from hpctensor.parallel.communicator import job_of, threads_per_process
from hpctensor.runtime.resources import choose_backend, claimed_files
from hpctensor.runtime.supervision import BATCH_SIGNALS, StopRequests
from hpctensor.search.driver import Observer
from hpctensor.streaming.checkpoint import restore_stream, save_stream
from hpctensor.streaming.result import stream_result
from hpctensor.streaming.run import Listener, run_stream
from hpctensor.streaming.sources.memory import slice_from_memory
from hpctensor.streaming.tracker import Report, Tracker


def stream(
    source: Any,
    rank: int | None = None,
    *,
    mode: str = UNSET,
    warmup: int = UNSET,
    decay: float = UNSET,
    method: str = UNSET,
    loss: LossChoice = UNSET,
    nonnegative: bool | Sequence[str] = UNSET,
    ridge: PerMode = UNSET,
    l1: PerMode = UNSET,
    init: Any = UNSET,
    output: str | os.PathLike | None = UNSET,
    follow: bool = False,
    idle: str | float | None = None,
    on_slice: Callable[[Report], None] | None = None,
    comm: Any = None,
    overwrite: bool = False,
    restart: bool = False,
    progress: Observer | None = None,
    **settings: Any,
) -> Model:
    """Fits the first slices along one mode, and updates the model with each later one. It is `hpctensor stream`.

    Under MPI, every process must call it.

    A label that is first seen in mid-stream gets a new row, except in a fixed mode. An empty slice gets zero weights.
    The streamed mode cannot be fixed. Constraints that take a whole factor, one factor twice, `of`, `private`, offsets
    and cell weights are refused. Under a loss of nonnegative models, `group_l1` leaves rows near zero. Matrices as
    `init` have no labels, so they need a row for each label that the stream starts with, and a table's labels have to
    arrive in sorted order.

    Names that were given to the components of the `output`, or of the model in `init`, go to the same components in the
    next result. After a challenger or a new start, a name is kept only if some component has a congruence of 0.85 with
    the named one.

    Args:
        source, rank: as for `fit`.
        mode: the mode along which slices arrive. It is needed unless the configuration has it.
        warmup: how many slices are fitted at once. By default the rank, and 10 at least; or 0 if `init` is a model.
        decay: what is left of the past's weight after one more slice. By default 0.99, or more for thin slices.
        method: "running_sums", "rehearsal", "online_gcp" or "online_sgd". By default it is chosen for the loss.
        loss, nonnegative, ridge, l1, init, output: as for `fit`.
        follow: whether to take new files as they appear, until stopped.
        idle: follow, and finish once no file has come for so many seconds, or for a duration such as "10min".
        on_slice: called on every process with each slice's report, as `Stream.update` returns it.
        comm, overwrite, restart, progress: as for `fit`.
        settings: any other keyword of `fit`, or key under `stream`. The warm-up's method is `solver={"method": ...}`.

    Returns:
        The `Model` after the last slice. Its `stream` has each slice's losses and anomaly score.

    Raises:
        InputError, Interrupted: as for `fit`.

    Examples:
        >>> counts = np.random.default_rng(0).poisson(5.0, (6, 5, 30))
        >>> counts[2, 3, 25] += 100
        >>> model = ht.stream(counts, 1, loss="poisson", modes=["shop", "item", "day"], mode="day")
        >>> int(model.stream["anomaly"].argmax())
        25
    """
    keys = given_keys(locals())
    job = job_of(comm)
    with job.abort_on_fault(), messages_for_python(source, keys):
        config = load_stream_config(source, keys, job)
        stops = StopRequests()
        listener = Listener(progress or _ignore, on_slice or _ignore, warnings.warn if job.is_root else _ignore)
        with stops.listening(*(BATCH_SIGNALS if config.checkpoint_path else ())):
            content = run_stream(config, seconds_to_follow(follow, idle), overwrite, restart, stops, job, listener)
        return Model(content, job, config.tensors)


class Stream:
    """A model that is updated one slice at a time. Under MPI, every process must make each call.

    Args:
        source: a configuration, whose tensors need no `path`. By default there is one tensor, named "x".
        rank: the number of components.
        mode: the name of the streamed mode. With no configuration file it is "time" by default.
        warmup, decay, method: as for `stream`.
        loss, nonnegative, ridge, l1, init, comm: as for `fit`.
        checkpoint: `{"path": ...}`, where `save` writes. If that file exists, the stream goes on from it.
        restart: whether to discard that file instead.
        settings: any other keyword of `fit`, or key under `stream`.

    Examples:
        >>> stream = ht.Stream(rank=1, loss="poisson", warmup=3)
        >>> for counts in np.random.default_rng(0).poisson(5.0, (8, 6, 5)):
        ...     report = stream.update(counts)
        >>> len(stream), stream.model().factors["time"].shape
        (8, (8, 1))
    """

    def __init__(
        self,
        source: Any = None,
        rank: int | None = None,
        *,
        mode: str = UNSET,
        warmup: int = UNSET,
        decay: float = UNSET,
        method: str = UNSET,
        loss: LossChoice = UNSET,
        nonnegative: bool | Sequence[str] = UNSET,
        ridge: PerMode = UNSET,
        l1: PerMode = UNSET,
        init: Any = UNSET,
        checkpoint: Mapping[str, Any] = UNSET,
        restart: bool = False,
        comm: Any = None,
        **settings: Any,
    ) -> None:
        keys = given_keys(locals())
        self._comm = job_of(comm)
        self._threads = ThreadpoolController()
        with self._comm.abort_on_fault(), messages_for_python(source, keys), ExitStack() as claim:
            source = {"tensors": {"x": {}}} if source is None else source
            if isinstance(source, Mapping) and "stream" not in {*source, *keys}:
                keys = {"mode": "time", **keys}
            config = load_stream_config(source, keys, self._comm)
            config, record = claim.enter_context(
                claimed_files(config, True, restart, self._comm, streaming=True, following=True)
            )
            backend = choose_backend(config, threads_per_process(self._comm), self._comm)
            self._tracker = Tracker(config, backend, StopRequests(), self._comm, _ignore)
            if record:
                restore_stream(self._tracker, record)
            else:
                self._tracker.open_saved()
            weakref.finalize(self, claim.pop_all().close)

    def __len__(self) -> int:
        """The slices taken so far."""
        return len(self._tracker.log) + len(self._tracker.waiting)

    def update(self, data: Any, label: Any = None) -> Report | None:
        """Takes the next slice.

        A report's `observed` and `expected` are the first tensor's total. Its `anomaly` is 0 and its `p_value` None
        until six errors are known. A score above 2 has a `cause`, in which components are numbered as after the
        warm-up, and three `rows`. The `local_loss` is over the slice's squared norm (least squares), its events
        (Poisson) or its listed cells. It is an estimate where zeros are sampled. An array may grow from slice to slice.

        Args:
            data: an array, a `Share` or a table; or for coupled tensors, a mapping from their names to such.
            label: by default, the table's own, or the slice's number.

        Returns:
            None while the warm-up waits for more slices. After that, a dict with the `slice`'s label, its `nonzeros`,
            its `local_loss`, its `anomaly` score and `p_value`, the `cause` of a high score and the `rows` behind it,
            the `cells` that surprise the model most, and the `seconds` it took.

        Raises:
            InputError: for a slice that cannot be taken, which leaves the model as it was.

        Examples:
            >>> stream = ht.Stream(rank=1, warmup=2)
            >>> stream.update(np.ones((2, 3)), "Monday") is None
            True
            >>> report = stream.update(np.ones((2, 3)), "Tuesday")
            >>> report["slice"], report["nonzeros"]
            ('Tuesday', 6)
        """
        with (
            self._comm.abort_on_fault(),
            messages_for_python(None, (), "data"),
            self._threads.limit(limits=1, user_api="blas"),
        ):
            tracker = self._tracker
            known = dict(tracker.book.labels), dict(tracker.schemas)
            try:
                tracker.screen(piece := slice_from_memory(data, label, tracker))
            except InputError:
                tracker.book.labels, tracker.schemas = known
                raise
            reports = tracker.update(piece)
        return reports[-1] if reports else None

    def model(self) -> Model:
        """Takes a snapshot. If the warm-up still waits for slices, it ends here.

        Returns:
            The `Model` so far, with a row of the streamed mode for each slice.

        Examples:
            >>> stream = ht.Stream(rank=1)
            >>> stream.update(np.outer([3.0, 4.0], [1.0, 2.0, 2.0]))
            >>> stream.model().weights["x"].round(2)
            array([15.])
        """
        with self._comm.abort_on_fault():
            self._tracker.warm_up()
            return Model(stream_result(self._tracker), self._comm)

    def save(self) -> None:
        """Writes the whole state to `checkpoint.path`, for a later `Stream` with the same keys to go on from.

        Examples:
            >>> stream = ht.Stream(rank=1, checkpoint={"path": "s.checkpoint"})
            >>> stream.update(np.ones((2, 3)))
            >>> stream.save()
            >>> del stream
            >>> len(ht.Stream(rank=1, checkpoint={"path": "s.checkpoint"}))
            1
        """
        config = self._tracker.config
        if not config.checkpoint_path:
            raise InputError('There is nowhere to save. Make the stream with checkpoint={"path": ...}.')
        with self._comm.abort_on_fault():
            save_stream(self._tracker)


def seconds_to_follow(follow: bool, idle: str | float | None) -> float | None:
    if idle is None:
        return math.inf if follow else None
    try:
        return TypeAdapter(Duration).validate_python(idle) if isinstance(idle, str) else idle
    except ValidationError:
        raise InputError(f"idle: give a duration such as 30s or 10min, not {idle!r}.") from None


def _ignore(_: Any) -> None:
    pass
