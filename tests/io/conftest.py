from collections import defaultdict

import pytest
from xopen import xopen

from hpctensor.config.sources import Source
from hpctensor.errors import InputError
from hpctensor.io import text
from hpctensor.io.dataset import read_dataset


@pytest.fixture(autouse=True)
def everywhere(in_any_job):
    """Every test here also runs on several processes."""


@pytest.fixture
def small_blocks(monkeypatch):
    """Makes a few lines fill many blocks."""
    monkeypatch.setattr(text, "BLOCK_BYTES", 40)


@pytest.fixture
def save(comm, folder):
    """Writes a file for the whole job, from text, bytes or a function of its path."""

    def save(name, content):
        path = folder / name
        comm.allgather("no process is still reading the last one")
        if comm.is_root:
            path.parent.mkdir(exist_ok=True)
            if callable(content):
                content(path)
            else:
                with xopen(path, "wb", threads=0) as file:
                    file.write(content.encode() if isinstance(content, str) else content)
        return comm.broadcast(path)

    return save


@pytest.fixture
def read(comm):
    """Reads a tensor x from its keys, or several from `tensors`."""

    def read(path=None, tensors=None, **keys):
        entries = tensors or {"x": {"path": path, **keys}}
        return read_dataset({name: Source.model_validate(entry) for name, entry in entries.items()}, comm)

    return read


@pytest.fixture
def refusal(read):
    def refusal(*path, **keys):
        with pytest.raises(InputError) as raised:
            read(*path, **keys)
        return str(raised.value)

    return refusal


@pytest.fixture
def cells(comm):
    """A tensor's values over the whole job, by the labels of their cells."""

    def cells(dataset, number=0):
        tensor, totals = dataset.tensors[number], defaultdict(float)
        for chunks in comm.allgather(tensor.chunks):
            for chunk in chunks:
                pairs = zip(tensor.modes, chunk.coords, strict=True)
                labels = zip(*(dataset.labels[mode].take(index).tolist() for mode, index in pairs), strict=True)
                for cell, value in zip(labels, chunk.values.tolist(), strict=True):
                    totals[cell] += value
        return dict(totals)

    return cells
