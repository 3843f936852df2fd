"""Weights for cells: against dense sums and repeated cells, from every kind of input, and in every question."""

import h5py
import numpy as np
import polars as pl
import pytest
import scipy.sparse
from oracles import LOSS_TABLE, dense, draw, reconstruct
from rigs import Rig

import hpctensor as ht
from hpctensor.config.request import load_config
from hpctensor.io.cells import distinct_cells
from hpctensor.io.dataset import read_dataset
from hpctensor.io.tensors.write import write_tensor
from hpctensor.objective.losses import Gaussian
from hpctensor.parallel.communicator import Communicator
from hpctensor.tuning.splits import hold_out

SHAPE = 7, 5, 11
PLAIN = {"ridge": 0, "starts": 1}


def weighted_problem(kind, seed=0, shape=SHAPE):
    rng = np.random.default_rng(seed)
    x = draw(kind, shape, rng)
    x[rng.random(shape) < 0.1] = np.nan
    return x, rng.choice([0, 1, 1, 2, 5], shape), rng


def cells_of(dataset, comm):
    """Dense values and weights, in which an unlisted cell has the weight 1, and a missing one 0."""
    [tensor] = dataset.tensors
    shape = [len(dataset.labels[mode]) for mode in tensor.modes]
    values, weights = np.zeros(shape), np.full(shape, 1.0 * (tensor.absent == "zero"))
    for cells in (c for own in comm.allgather(list(distinct_cells(tensor.chunks, shape, comm))) for c in own if c):
        values[cells.coords] = np.nan_to_num(cells.values)
        weights[cells.coords] = cells.weighted(~np.isnan(cells.values))
    return values, weights


def read(source, comm, **keys):
    return read_dataset(load_config(source, {"rank": 1, **keys}, comm).tensors, comm)


def check_equals_repeats(comm, backend, name, absent):
    loss, formula, kind = LOSS_TABLE[name]
    x, repeats, rng = weighted_problem(kind)
    rig = Rig(x, comm, backend, loss=loss, absent=absent, cell_weights=repeats)
    factors = rig.random_factors(rng)

    def repeated(factors):
        return np.nansum(np.repeat(formula(x, dense(factors)).ravel(), repeats.ravel()))

    unknowns = rig.unknowns(factors)
    point = rig.objective.evaluate(unknowns)
    assert point.value == pytest.approx(repeated(factors), rel=1e-11)
    direction = [rng.normal(size=factor.shape) for factor in factors]
    steps = (rig.layout.to_factors(unknowns + step * rig.scatter(direction)) for step in (1e-6, -1e-6))
    above, below = (repeated(rig.gather(each)) for each in steps)
    slope = sum((g * d).sum() for g, d in zip(rig.gather(point.gradient), direction, strict=True))
    assert slope == pytest.approx((above - below) / 2e-6, rel=1e-5)
    return rig


@pytest.mark.usefixtures("in_any_job")
@pytest.mark.parametrize("absent", ["zero", "missing"])
@pytest.mark.parametrize("name", LOSS_TABLE)
def test_a_whole_weight_equals_repeating_the_cell(comm, name, absent):
    [term] = check_equals_repeats(comm, "numpy", name, absent).objective.terms
    assert (term.path == "closed form") == (name in ("gaussian", "poisson") and absent == "zero")


@pytest.mark.parametrize("name", ["gaussian", "poisson", "huber"])
def test_the_compiled_kernels_weigh_alike(comm, fast_backend, name):
    check_equals_repeats(comm, fast_backend, name, "zero")


@pytest.mark.parametrize("sampling", ["stratified", "semi_stratified"])
def test_sampled_gradients_are_unbiased(comm, sampling):
    x, weights, rng = weighted_problem("binary")
    sizes = {"nonzero_samples": 150, "zero_samples": 400, "sampling": sampling}
    rig = Rig(x, comm, loss="bernoulli", cell_weights=weights, method="adam", **sizes)
    unknowns, solver = rig.unknowns(rig.random_factors(rng)), rig.solver()
    draws = np.array([solver.sampled_gradient(unknowns, key)[0] for key in range(300)])
    errors = abs(draws.mean(axis=0) - rig.objective.evaluate(unknowns).gradient)
    assert (errors < 4.5 * draws.std(axis=0) / 300**0.5).all()


@pytest.mark.usefixtures("in_any_job")
@pytest.mark.parametrize(
    ("value", "expected"),
    [("count", 2), ("any", 1), *(({how: "v"}, x) for how, x in {"mean": 2, "sum": 6, "max": 5, "distinct": 2}.items())],
)
def test_the_rows_of_a_cell_add_their_weights(comm, value, expected):
    table = pl.DataFrame({"a": list("ppqq"), "b": list("uuuv"), "v": [1, 5, 0, 7], "w": [3.0, 1, 0.5, 0]})
    values, weights = cells_of(read(table, comm, modes=["a", "b"], value=value, cell_weights="w", absent="zero"), comm)
    assert values[0, 0] == expected
    assert weights.tolist() == [[4, 1], [0.5, 0]]


@pytest.mark.usefixtures("in_any_job")
def test_shares_and_sparse_arrays_give_the_cells_of_a_dense_one(comm):
    x, weights, _ = weighted_problem("real", shape=(9, 8))
    expected = np.nan_to_num(x) * (weights > 0), weights * ~np.isnan(x)
    cells = np.nonzero((x != 0) | (weights != 1))
    own = slice(comm.index, None, comm.size)
    share = ht.Share(np.transpose(cells)[own], x[cells][own], x.shape)
    sparse = [scipy.sparse.coo_array((each[cells], cells), x.shape) for each in (x, weights)]
    for data, given in ((x, weights), (share, weights[cells][own]), (sparse[0], sparse[1].tocsc())):
        np.testing.assert_array_equal(cells_of(read(data, comm, cell_weights=given), comm), expected)


def test_labelled_weights_go_by_their_labels(comm):
    xarray = pytest.importorskip("xarray")
    data = xarray.DataArray([[1.0, 2, 3], [4, 5, 6]], {"a": ["p", "q"], "b": ["u", "v", "w"]})
    for given in ((10 * data).T[::-1], 10 * data.values):
        values, weights = cells_of(read(data, comm, modes=["b", "a"], cell_weights=given), comm)
        assert values.shape == (3, 2) and (weights == 10 * values).all()


@pytest.mark.usefixtures("in_any_job")
@pytest.mark.parametrize("absent", ["zero", "missing"])
def test_held_out_cells_keep_their_weights(comm, absent):
    x, weights, _ = weighted_problem("real")
    dataset = read(x, comm, cell_weights=weights, absent=absent)
    held = hold_out(dataset.tensors[0], SHAPE, Gaussian(), (), 1, comm).cells
    taken = np.zeros(SHAPE)
    taken[held.coords] = held.weighted(1.0)
    taken = comm.sum(taken)
    assert taken.any() and (cells_of(dataset, comm)[1] + taken == weights * ~np.isnan(x)).all()


def test_questions_weigh_the_cells_or_refuse():
    x, weights, _ = weighted_problem("real", shape=(12, 5, 6))
    model = ht.fit(x, 2, cell_weights=weights, **PLAIN)
    squares = np.nan_to_num(x - reconstruct(model)) ** 2
    score = model.score()
    assert score["loss_value"] == pytest.approx((weights * squares).sum())
    assert score["loss_value"] == pytest.approx(model.summary["tensors"]["x"]["loss_value"])
    assert score["rmse"] ** 2 == pytest.approx((weights * squares).sum() / weights[~np.isnan(x)].sum())
    assert model.score(x)["loss_value"] == pytest.approx(squares.sum())
    assert model.score(x, cell_weights=2 * weights)["loss_value"] == pytest.approx(2 * score["loss_value"])
    assert model.row_fit("mode0")["loss"].to_numpy() == pytest.approx((weights * squares).sum(axis=(1, 2)))
    assert model.worst_cells(count=3)["loss"].to_numpy() == pytest.approx(np.sort(weights * squares, None)[:-4:-1])
    rows = model.project(x, "mode0", cell_weights=weights).rows
    np.testing.assert_allclose(rows, model.factors["mode0"], atol=0.02)
    with pytest.raises(ht.InputError, match="anomalies cannot use the cell_weights"):
        model.anomalies("mode0")
    assert len(model.anomalies("mode0", cell_weights=None)) == 12
    weights[x == 0] += 1
    with pytest.raises(ht.InputError, match="changed since the fit"):
        model.score()


def test_only_hdf5_holds_weights_and_no_stream_takes_them(tmp_path):
    x, weights, _ = weighted_problem("counts")
    comm = Communicator()
    dataset = read(x, comm, cell_weights=weights)
    write_tensor(tmp_path / "x.h5", dataset.tensors[0], dataset.labels, comm)
    np.testing.assert_array_equal(cells_of(read(tmp_path / "x.h5", comm), comm), cells_of(dataset, comm))
    with pytest.raises(ht.InputError, match="no place for the cell_weights"):
        write_tensor(tmp_path / "x.tns", dataset.tensors[0], dataset.labels, comm)
    for source, keys in ((tmp_path / "x.h5", {}), (x, {"cell_weights": weights})):
        with pytest.raises(ht.InputError, match="cell_weights, which a stream cannot use"):
            ht.stream(source, 2, mode="mode2", **keys)
    with h5py.File(tmp_path / "x.h5", "r+") as file:
        file["weights"][3] = -1
    with pytest.raises(ht.InputError, match="the weight of entry 3 is negative"):
        read(tmp_path / "x.h5", comm)


@pytest.mark.parametrize(("bad", "cause"), [(-1, "negative"), (np.inf, "infinite"), (np.nan, "empty")])
def test_a_bad_weight_is_refused_with_its_place(comm, tmp_path, bad, cause):
    with pytest.raises(ht.InputError, match=rf"weight at \(1, 0\) is {cause}"):
        ht.fit(np.ones((2, 2)), 1, cell_weights=[[1, 1], [bad, 1]])
    (tmp_path / "t.csv").write_text(f"a,b,w\np,u,1\nq,v,{'' if np.isnan(bad) else bad}\n")
    with pytest.raises(ht.InputError, match=f"line 3: w .*is {cause}"):
        ht.fit(tmp_path / "t.csv", 1, modes={"a": "a", "b": "b"}, cell_weights="w")


@pytest.mark.parametrize(
    ("weights", "cause"),
    [(np.ones(2), r"shape \(2,\), and not \(2, 2\)"), (np.zeros((2, 2)), "all 0"), ("w", "is no table")],
)
def test_weights_that_do_not_suit_the_data_are_refused(weights, cause):
    with pytest.raises(ht.InputError, match=cause):
        ht.fit(np.ones((2, 2)), 1, cell_weights=weights)
