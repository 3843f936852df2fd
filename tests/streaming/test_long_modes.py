"""Of a long factor a slice takes only the rows that it touches, and the model is none the worse."""

import tracemalloc

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from oracles import LOSS_TABLE, dense, reconstruct

import hpctensor as ht
from hpctensor.streaming import model, rows
from hpctensor.streaming.slices import LabelBook

QUICK = {"rank": 2, "backend": "numpy", "starts": 1, "max_iterations": 15, "mode": "mode2", "warmup": 10}
KEYS = [{"loss": "poisson"}, {"loss": "gaussian"}, {"loss": "gaussian", "nonnegative": True, "ridge": 0.01}]


def rows_in_turn(monkeypatch, count):
    for module in (model, rows):
        monkeypatch.setattr(module, "ROWS_IN_TURN", count)


def thin_counts(slices=40):
    rng = np.random.default_rng(0)
    factors = [rng.gamma(0.1, 1, (300, 2)), np.kron(np.eye(2), np.ones((2, 1))), rng.uniform(0.2, 1.5, (slices, 2))]
    return rng.poisson(dense(factors)).astype(float)


@pytest.mark.slow
@pytest.mark.parametrize("keys", KEYS, ids=str)
def test_rows_that_wait_give_nearly_the_same_model_and_its_exact_loss(keys, monkeypatch):
    x = thin_counts()
    eager = reconstruct(ht.stream(x, **QUICK | keys))
    rows_in_turn(monkeypatch, 16)
    lazy = ht.stream(x, **QUICK | keys)
    assert 0 < np.linalg.norm(reconstruct(lazy) - eager) < 0.03 * np.linalg.norm(eager)
    losses = LOSS_TABLE[keys["loss"]][1](x, reconstruct(lazy)).sum(axis=(0, 1))
    sizes = (x * x if keys["loss"] == "gaussian" else x).sum(axis=(0, 1))
    np.testing.assert_allclose(lazy.stream["global_loss"], losses / sizes, rtol=1e-7)


@pytest.mark.slow
@pytest.mark.usefixtures("in_any_job")
@pytest.mark.parametrize("keys", [*KEYS, {"loss": "poisson", "decay": 0.3}], ids=str)
def test_growth_saving_the_device_and_the_number_of_processes_change_nothing(keys, folder, comm, monkeypatch, guard):
    rows_in_turn(monkeypatch, 16)
    x = thin_counts(32)

    def run(saves, **more):
        stream = ht.Stream(**QUICK | keys | more)
        for t in range(32):
            stream.update(x[: 200 + 3 * t, :, t])
            if t in saves:
                stream.save()
                stream = ht.Stream(**QUICK | keys | more)
        return reconstruct(stream.model())

    found = run([12, 13], checkpoint={"path": folder / "state"}, backend="gpu")
    alone = {"comm": pytest.importorskip("mpi4py.MPI").COMM_SELF} if comm.size > 1 else {}
    np.testing.assert_allclose(found, run([], **alone), rtol=1e-5, atol=1e-7)


@pytest.mark.slow
@pytest.mark.parametrize("loss", ["poisson", "gaussian"])
def test_a_slice_allocates_nothing_as_long_as_a_mode(loss):
    rng, length = np.random.default_rng(1), 10**6
    stream = ht.Stream(**QUICK | {"loss": loss, "warmup": 2, "max_iterations": 2})
    for t in range(8):
        if t == 5:
            tracemalloc.start()
        cells = np.column_stack([rng.integers(length, size=200), rng.integers(5, size=200)])
        stream.update(ht.Share(cells, np.ones(200), (length + 10 * t, 5)))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < length


@given(st.lists(st.lists(st.integers(-50, 400), unique=True, max_size=60), max_size=8), st.integers(0, 8))
def test_labels_keep_their_rows_as_numbers_and_then_as_text(batches, first_text):
    book, known = LabelBook(), {}
    for number, batch in enumerate(batches):
        labels = np.array(list(map(str, batch)), object) if number == first_text else np.array(batch, np.int64)
        assert book.enter("m", labels).tolist() == [known.setdefault(label, len(known)) for label in batch]
        assert list(map(int, book.labels["m"].gather())) == list(known)
