"""The stand-in for CuPy refuses what CuPy refuses, and counts."""

import pickle
import sys
from types import ModuleType

import numpy as np
import pytest
from device_guard import counting, installed

from hpctensor.backends.base import INNER_PRODUCT, Arrangement
from hpctensor.backends.choice import make_backend
from hpctensor.backends.cuda.source import sampling_source
from hpctensor.backends.tiling import sorted_tiles
from hpctensor.errors import InputError
from hpctensor.tensor import Entries

HOST = np.array([2, 0, 1])

REFUSED = {
    "conversion": np.asarray,
    "a list of its numbers": lambda a: np.array([a.sum(), a.max()]),
    "pickle": pickle.dumps,
    "a range": lambda a: range(a.sum()),
    "a host operand": lambda a: HOST + a,
    "a 0-d host operand": lambda a: a * np.array(2.0),
    "a host product": lambda a: a @ HOST,
    "a host result": lambda a: np.add(a, a, out=HOST.copy()),
    "indexing a host array": lambda a: HOST[a],
    "assigning a host array": lambda a: a.__setitem__(slice(None), HOST),
    "assigning to a host array": lambda a: HOST.copy().__setitem__(slice(None), a),
    "joining a host array": lambda a: np.concatenate([a, HOST]),
    "joining a number": lambda a: np.stack([a.sum(), 1.0]),
    "a host condition": lambda a: np.where(HOST > 0, a, a),
    "host keys": lambda a: np.searchsorted(a, [1]),
    "a missing function": lambda a: np.insert(a, 0, 1),
    "initial": lambda a: a.max(initial=0),
    "where": lambda a: np.divide(a, a, where=a > 0, out=a * 1.0),
    "a sort's kind": lambda a: np.argsort(a, kind="mergesort"),
    "take's mode": lambda a: a.take(a, mode="clip"),
    "lexsort of a tuple": lambda a: np.lexsort((a, a)),
    "maximum.reduce": np.maximum.reduce,
    "bincount": np.bincount,
    "add.reduceat": lambda a: np.add.reduceat(a, a),
    "a copy that overlaps": lambda a: a.__setitem__(slice(1, None), a[:-1]),
    "two values for one place": lambda a: a.__setitem__(a * 0, a + 1),
    "add.at of short integers": lambda a: np.add.at(a.astype(np.uint16), a, 1),
}


@pytest.mark.parametrize("name", REFUSED)
def test_the_guard_refuses(guard, name):
    REFUSED[name](HOST.copy())
    with pytest.raises(TypeError):
        REFUSED[name](guard.asarray(HOST))


def test_the_guard_differs_from_numpy_as_cupy_does(guard):
    a = guard.asarray(HOST)
    assert isinstance(a.sum(), guard.ndarray) and a.sum().shape == ()
    assert a[a + 4].tolist() == a.take(a + 4).tolist() == [2, 0, 1]
    first = a[0]
    a[0] = 7
    assert int(first) == 7
    assert np.isnan(np.linalg.solve(guard.zeros((2, 2)), guard.ones(2)).get()).all()
    assert np.isnan(guard.empty(3).get()).all()
    assert np.ones_like(a, shape=0).shape == (3,)
    assert float(guard.full((), 1e-20, np.float32) ** 2) == 0


def test_a_gpu_too_old_for_the_compiler_is_refused_with_the_extra_that_suits_it(guard, monkeypatch):
    v100 = {"name": b"Tesla V100", "major": 7, "minor": 0, "multiProcessorCount": 80}
    monkeypatch.setattr(guard.cuda.runtime, "getDeviceProperties", lambda _: v100)
    with pytest.raises(InputError, match=r"V100 has compute capability 7\.0.*needs 7\.5.*hpctensor\[cuda12\]"):
        make_backend("gpu", "float64")
    monkeypatch.setattr(guard.cuda.nvrtc, "getSupportedArchs", lambda: (50, 70, 90))
    assert make_backend("gpu", "float64").description == "Tesla V100"


def test_the_guard_counts_what_is_hidden_too(guard):
    a = guard.asarray(HOST)
    with counting() as counts:
        b = (a[HOST] + 1)[1:].reshape(2, 1).T
    assert [event.bytes for event in counts.uploads] == [24] and len(counts.launches) == 2 and not counts.reads
    with counting() as counts:
        _ = b.get(), a.tolist(), float(a[0]), bool(a[0]), a[a > 0], np.flatnonzero(a), np.unique(a)
    assert len(counts.reads) == 7 and counts.reads[0].bytes == 16 and not counts.uploads


@pytest.mark.mpi
def test_mpi_cannot_take_the_guards_arrays(guard):
    from mpi4py import MPI

    with pytest.raises((TypeError, BufferError), match="Implicit conversion"):
        MPI.buffer(guard.ones(3))


def test_the_guard_checks_a_raw_kernels_arguments(guard):
    kernel = guard.RawModule(code=sampling_source()).get_function("draw_positions")
    sizes, positions = (np.int64(5), np.uint64(1), np.int64(40)), guard.zeros(80, np.int64)
    kernel((2,), (32,), (*sizes, positions[:40]))
    assert set(positions.tolist()) == set(range(5))
    for blocks, *arguments in (
        (0, *sizes, positions[:40]),
        (2, 5, *sizes[1:], positions[:40]),
        (2, *sizes, positions[::2]),
        (2, *sizes, positions[:39]),
        (2, *sizes, positions[:40].astype(np.int32)),
        (2, *sizes, positions[:40].get()),
    ):
        with pytest.raises(AssertionError):
            kernel((blocks,), (32,), arguments)


def test_the_guard_leaves_the_modules_as_they_were(monkeypatch):
    monkeypatch.setitem(sys.modules, "cupy", real := ModuleType("cupy"))
    before = sys.modules.get("hpctensor.backends.cuda.backend")
    with installed() as cupy:
        assert make_backend("gpu", "float64").xp is cupy is not real
    assert sys.modules["cupy"] is real and sys.modules.get("hpctensor.backends.cuda.backend") is before


def test_on_the_guard_the_back_end_seldom_waits(guard):
    backend, arrangement = make_backend("gpu", "float64"), Arrangement((0,), (1,))
    entries = Entries((HOST, HOST), np.ones(3)).narrowed()
    with counting() as counts:
        (part,) = sorted_tiles([entries, entries], [np.full(3, 2)] * 2, arrangement, backend)
    assert len(counts.reads) == 2
    with counting() as counts:
        factors = backend.to_device(np.ones((3, 2)), np.ones((3, 2)))
        total = backend.mttkrp(backend.pack(part, arrangement), factors, [None, None], INNER_PRODUCT, 1.0)
    assert len(counts.uploads) == 1 and not counts.reads and float(total) == 12
