import numpy as np
import pytest
import scipy.sparse

from hpctensor.tensor import Share

DENSE = np.array([[0, 1.5, 0], [2, 0, 0]])
CELLS = {(0, 1): 1.5, (1, 0): 2}


@pytest.fixture
def on_device(guard):
    return guard.asarray


@pytest.mark.parametrize("make", [np.array, np.asfortranarray, "cupy", scipy.sparse.coo_array, scipy.sparse.dok_matrix])
def test_an_array_is_taken_from_process_0(read, cells, comm, make, on_device):
    make = on_device if make == "cupy" else make
    for elsewhere in (None, make(DENSE)):
        dataset = read(data=make(DENSE) if comm.is_root else elsewhere)
        assert cells(dataset) == CELLS
        assert dataset.labels["mode1"].gather().tolist() == [0, 1, 2]


@pytest.mark.parametrize("layout", ["csr", "csc", "bsr", "dia", "lil", "dok"])
def test_every_layout_of_scipy(read, cells, layout):
    for kind in (scipy.sparse.coo_array, scipy.sparse.coo_matrix):
        assert cells(read(data=kind(DENSE).asformat(layout))) == CELLS


def test_pyttb_tensors(read, refusal, cells):
    pyttb = pytest.importorskip("pyttb")
    tensor = pyttb.tensor(DENSE)
    for data in (tensor, tensor.to_sptensor(), tensor.to_tenmat(np.array([0]))):
        assert cells(read(data=data)) == CELLS
    assert "a fitted model" in refusal(data=pyttb.ktensor([np.ones((2, 1))] * 2))


def test_masked_cells_are_missing_and_zeros_can_be_kept(read, cells):
    listed = cells(read(data=np.ma.masked_equal(DENSE, 2), absent="missing"))
    assert len(listed) == 6
    assert np.isnan(listed[1, 0])


def test_shares_add_up_and_may_be_empty(read, cells, comm, on_device):
    share = Share(on_device([[1, 2]]), on_device([3]), (2, 4)) if comm.index != 1 else Share([], [], (2, 4))
    assert cells(read(data=share)) == {(1, 2): 3 * max(1, comm.size - 1)}


@pytest.mark.parametrize(
    ("data", "words"),
    [
        (None, "has no input"),
        (np.ones(3), "2 to 16"),
        (np.zeros((2, 2)), "is empty"),
        (np.ones((0, 2)), "is empty"),
        (DENSE * 1j, "real numbers"),
        ({"a": [1]}, "real numbers"),
        (np.array([[1, np.inf]]), "(0, 1) is infinite"),
        (Share([[0, 2]], [1], (2, 2)), "index 2 of mode1"),
        (Share([[0.5, 1]], [1], (2, 2)), "index 0.5 of mode0"),
        (Share([[0, 1, 1]], [1], (2, 2)), "a row of 2 indices"),
        (Share([[0, 1]], [1], (2, 10**12)), "1,000,000,000,000 rows"),
    ],
)
def test_a_bad_array_on_one_process_is_refused_on_all(refusal, comm, data, words):
    assert words in refusal(data=data if comm.is_root else None)
