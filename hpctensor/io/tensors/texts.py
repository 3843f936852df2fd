"""Tells the text formats apart by their first lines."""

from collections.abc import Callable, Iterator
from pathlib import Path

from hpctensor.errors import InputError
from hpctensor.io.files import format_of, survey
from hpctensor.io.reading import Reading
from hpctensor.io.sources import Source
from hpctensor.io.tensors import frostt, market, toolbox
from hpctensor.io.tensors.dense import DenseReader
from hpctensor.io.tensors.header import Header, Line, lines_of
from hpctensor.io.tensors.listed import ListedReader
from hpctensor.io.text import Task, TextFile
from hpctensor.parallel.communicator import Communicator


def text_reader(
    key: str, source: Source, paths: list[Path], comm: Communicator
) -> tuple[list[Task], Callable[[], Reading]]:
    """The text to be read, and what to call after that. Collective."""
    files = {path: TextFile(path, source.encoding or "utf-8", key) for path in paths}
    found = zip(paths, survey(paths, lambda path: _read_header(files[path]), comm), strict=True)
    headers = {path: header for path, header in found if header}
    if not headers:
        raise InputError(f"{paths[0]} is empty. It needs a line for each nonzero: indices, then a value.")
    for path, header in headers.items():
        if header.shape and len(paths) > 1:
            raise InputError(f"{path} is a whole tensor, but {key}.path names more files. Name one.")
        if header.shape and source.shape:
            raise InputError(f"{key}.shape has no effect on {path}, which states its own. Remove it.")
    first = next(iter(headers.values()))
    reader = (DenseReader if first.dense else ListedReader)(first, key, source, comm)

    def task(path: Path) -> Task:
        return Task(files[path], lambda block: reader.take(headers[path].body(block)))

    return list(map(task, headers)), reader.finish


def has_header(path: Path) -> bool:
    # Any bytes are Latin-1, and the headers are ASCII.
    first = _first_line(lines_of(TextFile(path, "latin-1", "")))
    return first is not None and _header_reader(first) is not frostt.read_header


def _read_header(file: TextFile) -> Header | None:
    lines = lines_of(file)
    if (first := _first_line(lines)) is None:
        return None
    header = _header_reader(first)(first, lines)
    if format_of(file.path) == "mtx" and not header.shape and header.order == 2:
        raise first.error(
            "this may be the sizes or an entry, since no %%MatrixMarket line comes before it. "
            "Add that line, or if the file lists only entries, end its name in .tns."
        )
    return header


def _first_line(lines: Iterator[Line]) -> Line | None:
    return next((line for line in lines if line.words or market.BANNER.match(line.text)), None)


def _header_reader(first: Line) -> Callable[[Line, Iterator[Line]], Header]:
    if market.BANNER.match(first.text):
        return market.read_header
    return toolbox.read_header if first.words[0].lower() in toolbox.WORDS else frostt.read_header
