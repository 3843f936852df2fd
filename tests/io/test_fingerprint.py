import numpy as np
import pytest

from hpctensor.io.fingerprint import Fingerprint, fingerprint_of
from hpctensor.parallel.communicator import Communicator
from hpctensor.tensor import Entries, SparseTensor, StoredEntries


def of_chunks(chunks, comm):
    return fingerprint_of(SparseTensor("x", (), chunks, "zero", ()), comm)


def of_array(x):
    return of_chunks([StoredEntries(x, 0, False)], Communicator())


@pytest.fixture
def x():
    x = np.random.default_rng(0).normal(size=(3, 70_000, 2))
    x[0, :5] = np.nan
    return x


def test_it_does_not_depend_on_how_the_cells_are_listed(in_any_job, comm, x):
    rng = np.random.default_rng(1)
    cells = rng.permutation(np.argwhere(x != 0))[comm.index :: comm.size].T.astype(np.uint32)
    part = np.nan_to_num(x[tuple(cells)]) * rng.normal(size=cells.shape[1])
    chunks = [Entries(tuple(cells), x[tuple(cells)] - part), Entries(tuple(cells), part)]
    assert of_array(x).matches(of_chunks(chunks, comm)) and of_array(x).matches(of_array(np.asfortranarray(x)))


def test_any_one_change_shows(x):
    for cells, values in [
        ((1, 69_999, 1), x[1, 69_999, 1] + 1e-3),
        ((0, 0, 0), 0),
        ((1, [4, 65_540]), x[1, [65_540, 4]]),
    ]:
        changed = x.copy()
        changed[cells] = values
        assert not of_array(x).matches(of_array(changed))


def test_the_weights_are_those_that_stored_models_have():
    cells = Entries((np.array([0, 70_000], np.uint32), np.array([3, 1], np.uint16)), np.array([-2.0, np.nan]))
    assert Fingerprint(-1.9196071531941705, 1.9196071531941705, 0.89433498432395).matches(
        of_chunks([cells], Communicator())
    )
