"""Reads one file of a followed stream, and refuses what could harm the model."""

from pathlib import Path

from hpctensor.errors import InputError
from hpctensor.io.dataset import read_dataset
from hpctensor.io.sources import Source
from hpctensor.parallel.communicator import Communicator
from hpctensor.streaming.arrivals import checksum
from hpctensor.streaming.reading import outline_of, without_empty_bins
from hpctensor.streaming.screening import check_values
from hpctensor.streaming.timeline import Timeline
from hpctensor.streaming.tracker import Tracker
from hpctensor.tensor import Dataset


def check_source(key: str, source: Source, streamed: str) -> None:
    if not source.path:
        raise InputError(f"{key}.path: following needs a pattern, such as incoming/*.csv.")
    if source.modes and streamed not in source.modes:
        raise InputError(f'stream.mode: {key} has no mode "{streamed}".')
    for name, mode in source.table_modes.items():
        if name == streamed and mode.part:
            raise InputError(f"{key}.modes.{name}: a part of the calendar comes round again. Follow bins: use `every`.")
        if mode.standardize:
            raise InputError(f"{key}.modes.{name}.standardize needs all the data at once. Remove it, to follow files.")


def grown_checksum(path: Path, size: int, earlier: list[int] | None, comm: Communicator) -> int:
    """Refuses a file that no longer begins with what was taken from it. Collective."""
    with comm.agreement():
        if comm.is_root and earlier and checksum(path, earlier[0]) != earlier[1]:
            raise InputError(f"{path} was rewritten after it was taken. Give new rows a new file, or append them.")
        digest = checksum(path, size) if comm.is_root else 0
    return comm.broadcast(digest)


def read_file(name: str, path: Path, timeline: Timeline, tracker: Tracker) -> list[Dataset]:
    """One dataset, or for a mean its sums and its counts. It leaves the tracker as it was. Collective."""
    streamed = tracker.settings.mode
    source = without_empty_bins(tracker.config.tensors[name], streamed).model_copy(update={"path": [path]})
    sources, (statistic, column) = [source], source.statistic
    if statistic == "mean":
        sources = [
            source.model_copy(update={"value": {part: column} if column else part, "absent": "missing"})
            for part in ("sum", "count")
        ]
    datasets = [read_dataset({name: each}, tracker.comm, tracker.backend.threads) for each in sources]
    [tensor] = datasets[0].tensors
    tensor.absent = source.absent or tensor.absent
    outline_of(tensor, datasets[0], tracker)
    timeline.positions(datasets[0].labels[streamed])
    with tracker.comm.agreement():
        for chunk in tensor.chunks if statistic != "mean" else []:
            check_values(
                str(path),
                chunk,
                tensor.modes,
                tracker.config.tensors[name].loss,
                datasets[0].labels,
                tracker.config.dtype,
            )
    return datasets
