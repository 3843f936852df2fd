"""Faults that the users of other tensor packages report."""

import numpy as np
import pytest
from oracles import dense, draw, planted, reconstruct

import hpctensor as ht
from hpctensor.objective.losses import Gaussian

pytestmark = pytest.mark.usefixtures("in_any_job")


@pytest.fixture
def tns(comm, folder):
    def tns(lines):
        if comm.is_root:
            (folder / "x.tns").write_text("\n".join(lines) + "\n")
        return comm.broadcast(folder / "x.tns")

    return tns


@pytest.mark.slow
@pytest.mark.parametrize(
    "settings", [{}, {"loss": "poisson"}, {"loss": "bernoulli", "epoch_steps": 3, "method": "adam"}], ids=str
)
def test_a_tensor_with_more_cells_than_an_int64_holds(tns, backend_name, settings):
    # Were it made dense anywhere, it could not be fitted either.
    path = tns([f"{i} {j} 9000 9000 9000 9000 1" for i in (1, 9000) for j in (5, 9000)])
    model = ht.fit(path, 1, backend=backend_name, starts=1, max_iterations=9, **settings)
    assert model.summary["tensors"]["x"]["shape"] == [9000] * 6
    assert sorted(np.argsort(-model.factors["mode0"][:, 0])[:2]) == [0, 8999]
    assert model.factors["mode5"][-1, 0] == pytest.approx(1, abs=1e-3)


@pytest.mark.parametrize(("line", "settings"), [("2 9 1 1", {"shape": [2, 3, 2]}), ("2 0 1 1", {"index_base": 1})])
def test_an_index_out_of_range_is_named_with_its_line_and_mode(tns, line, settings):
    with pytest.raises(ht.InputError, match=r"x\.tns, line 41.*mode1"):
        ht.fit(tns(["1 1 1 1"] * 40 + [line]), 1, **settings)


def test_a_cell_listed_at_both_ends_of_a_file_is_added_up(tns, backend_name):
    filler = [f"{i} {j} 1" for i in range(1, 9) for j in range(1, 9) if (i, j) != (1, 1)]
    model = ht.fit(tns(["1 1 0.25", *filler, "1 1 0.75"]), 1, backend=backend_name, starts=1)
    assert model.summary["tensors"]["x"]["nonzeros"] == 64
    assert model.summary["tensors"]["x"]["fit"] == pytest.approx(1, abs=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("exchange", ["allreduce", "alltoallv"])
@pytest.mark.parametrize("loss", ["gaussian", "poisson", "huber"])
def test_fewer_nonzeros_and_rows_than_processes(tns, backend_name, exchange, loss):
    model = ht.fit(tns(["1 1 1 3", "1 1 2 4"]), 1, backend=backend_name, exchange=exchange, loss=loss, starts=2)
    np.testing.assert_allclose(reconstruct(model), [[[3, 4]]], rtol=1e-4)


@pytest.mark.parametrize("settings", [{"l1": 1e4}, {"l1": 1e4, "method": "als"}, {"l1": {"mode0": 1e4}}], ids=str)
def test_columns_that_go_to_zero_in_float32_leave_no_nan(fast_backend, settings):
    x = draw("counts", (7, 5, 6), np.random.default_rng(0)).astype(np.float32)
    model = ht.fit(x, 3, dtype="float32", backend=fast_backend, starts=2, **settings)
    assert not model.weights["x"].any()
    for factor in model.factors.values():
        assert set(np.linalg.norm(factor, axis=0).round(4)) <= {0, 1}


@pytest.mark.parametrize("dtype", ["float64", "float32"])
def test_a_rank_above_the_tensors_own_is_harmless(dtype):
    x = dense(planted((3, 2, 4), 1, np.random.default_rng(0), share=1))
    np.testing.assert_allclose(reconstruct(ht.fit(x, 9, dtype=dtype, starts=2)), x, rtol=1e-2)


def test_one_seed_gives_one_answer_and_another_seed_another():
    x = draw("counts", (7, 5, 6), np.random.default_rng(1))
    first, again, other = (ht.fit(x, 3, seed=seed, max_iterations=3, backend="cpu").weights["x"] for seed in (5, 5, 6))
    np.testing.assert_array_equal(first, again)
    assert not np.allclose(first, other)


class WrongSlope(Gaussian):
    zero_sum = None

    def slope(self, x, m):
        return 2 * (m - x) + 5


def test_a_failed_line_search_is_not_called_convergence():
    x = dense(planted((7, 5, 6), 2, np.random.default_rng(2)))
    assert ht.fit(x, 2, loss=WrongSlope(), starts=1, backend="numpy").status == "stalled"
    assert ht.fit(x, 2, starts=1, tolerance=0, backend="numpy").status == "converged"


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"method": "als", "memory": 3}, "method als would ignore solver.memory"),
        ({"method": "lbfgs", "rate": 0.1}, "method lbfgs would ignore solver.rate"),
        ({"rate": 0.1}, "solver.rate would be ignored by lbfgs"),
        ({"zeros": "all"}, "solver.zeros would be ignored"),
        ({"method": "als", "loss": "poisson"}, "als is for the gaussian loss"),
        ({"ridge": {"day": 1}}, 'ridge: there is no mode "day"'),
        ({"nonnegative": ["day"]}, 'nonnegative: there is no mode "day"'),
        ({"loss": {"name": "poisson", "b": 1}}, "poisson takes no parameter"),
        ({"iterations": 5}, "iterations: there is no such key"),
    ],
)
def test_an_option_that_would_be_ignored_is_refused(settings, message):
    with pytest.raises(ht.InputError, match=message):
        ht.fit(np.eye(3), 1, **settings)


@pytest.mark.parametrize(
    ("loss", "bad", "message"),
    [
        ("poisson", -1, "is -1, but under the poisson loss a value must be 0 or more.*gaussian"),
        ("bernoulli", 2, "is 2, but .* must be 0 or 1.*value: any"),
        ("negative_binomial", 0.5, "is 0.5, but .* a whole number.*poisson"),
        ("gamma", 0, "is 0, since it is not listed, but .* above 0.*absent: missing"),
    ],
)
def test_data_outside_a_losss_domain_are_refused_at_the_first_such_cell(backend_name, loss, bad, message):
    x = np.ones((5, 6, 7))
    x[1, 4, 6] = x[1, 5, 0] = x[3, 0, 0] = bad
    with pytest.raises(ht.InputError, match=f"Tensor x: the value at mode0 = 1, mode1 = 4, mode2 = 6 {message}"):
        ht.fit(x, 1, loss=loss, backend=backend_name)


def test_copies_of_a_cell_are_added_before_the_domain_is_checked(tns):
    with pytest.raises(ht.InputError, match="mode0 = 2, mode1 = 1 is 2"):
        ht.fit(tns(["2 1 1", "1 2 1", "2 1 1"]), 1, loss="bernoulli")


def test_values_whose_squares_overflow_are_refused():
    with pytest.raises(ht.InputError, match="Change its units, or use dtype: float64"):
        ht.fit(np.eye(3) * 1e30, 1, dtype="float32")
