"""Whole fits, streams and analyses on the stand-in for CuPy. They run the CUDA kernels, and use no device."""

from itertools import pairwise

import numpy as np
import pytest
import scipy.sparse
from device_guard import counting
from oracles import LOSS_TABLE, dense, draw, planted, reconstruct

import hpctensor as ht
from hpctensor.cp.constraints.base import column_sums
from hpctensor.parallel.communicator import Communicator

BRIEF = {"rank": 2, "starts": 1, "max_iterations": 4, "tolerance": 0}
SAMPLED = {"epoch_steps": 3, "nonzero_samples": 40, "zero_samples": 40}
SOLVERS = {
    "race": {"starts": 3},
    "als": {"method": "als"},
    "gauss_newton": {"method": "gauss_newton"},
    "lbfgs": {"method": "lbfgs"},
    "poisson": {"loss": "poisson"},
    "summed zeros": {"loss": "poisson_log", "method": "lbfgs", "zeros": "all"},
    "fixed sample": {"loss": "poisson_log", "method": "lbfgs", "zeros": "sample", "zero_samples": 100},
    "adam": {"loss": "poisson", "method": "adam", **SAMPLED},
    "sgd": {"loss": "poisson_log", "method": "sgd", "sampling": "stratified", **SAMPLED},
}
PENALTIES = {
    "nonnegative": {"nonnegative": True},
    "ridge": {"ridge": 0.5},
    "l1": {"l1": 0.3},
    "by mode": {"nonnegative": ["mode0"], "l1": {"mode1": 0.3}, "ridge": {"mode2": 0.5}},
}
STREAMS = {
    "running_sums": {},
    "rehearsal": {"steps": 2},
    "online_gcp": {"steps": 2},
    "online_sgd": {"steps": 2},
}


@pytest.fixture(autouse=True)
def on_the_guard(guard, monkeypatch):
    # A million sampled cells take seconds under the emulation.
    monkeypatch.setattr("hpctensor.objective.objective.Objective.fixed_sample_size", 2000)


def counts(shape=(7, 5, 6), seed=0):
    rng = np.random.default_rng(seed)
    return rng.poisson(dense(planted(shape, 2, rng))).astype(float)


def with_holes(x):
    return np.where(np.random.default_rng(1).random(x.shape) < 0.1, np.nan, x)


def coupled(tensors=2, **first):
    others = {f"y{n}": {"data": counts((7, 4), n), "modes": ["a", f"d{n}"]} for n in range(1, tensors)}
    return {"tensors": {"x": {"data": counts(), "modes": ["a", "b", "c"], **first}, **others}}


def assert_same(model, reference, tolerance=1e-6):
    for name in reference.weights:
        expected = reconstruct(reference, name)
        assert np.linalg.norm(reconstruct(model, name) - expected) <= tolerance * np.linalg.norm(expected)


def assert_agrees(run, tolerance=1e-6):
    with counting() as counted:
        model = run("gpu")
    assert any(launch.kernel == "mttkrp" for launch in counted.launches)
    assert_same(model, run("numpy"), tolerance)


def assert_fit_agrees(source, settings, tolerance=1e-6):
    assert_agrees(lambda backend: ht.fit(source, backend=backend, **BRIEF | settings), tolerance)


def after_stops(run, **settings):
    """Stops at every chance, and goes on from the checkpoint."""
    for stops in range(50):
        try:
            model = run(time_limit="0s", **settings)
        except ht.Interrupted:
            continue
        assert stops >= 2
        return model
    raise AssertionError("resuming makes no progress")


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["float64", "float32"])
@pytest.mark.parametrize("solver", SOLVERS)
def test_every_solver(solver, dtype):
    assert_fit_agrees(counts(), SOLVERS[solver] | {"dtype": dtype}, 1e-6 if dtype == "float64" else 1e-2)


def test_a_bug_planted_in_a_kernel_fails_a_whole_fit(plant_in_kernels):
    plant_in_kernels("t += w * v;", "t += v;")
    with pytest.raises(AssertionError, match="norm"):
        assert_fit_agrees(counts(), SOLVERS["poisson"])


@pytest.mark.slow
@pytest.mark.parametrize("holes", [False, True], ids=["whole", "holes"])
@pytest.mark.parametrize("name", LOSS_TABLE)
def test_every_loss(name, holes):
    loss, _, kind = LOSS_TABLE[name]
    x = draw(kind, (7, 5, 6), np.random.default_rng(0))
    assert_fit_agrees(with_holes(x) if holes else x, {"loss": loss})


@pytest.mark.slow
@pytest.mark.parametrize("penalty", PENALTIES)
@pytest.mark.parametrize("solver", ["race", "als", "poisson", "adam"])
def test_bounds_and_penalties(solver, penalty):
    assert_fit_agrees(counts(), SOLVERS[solver] | PENALTIES[penalty])


@pytest.mark.slow
@pytest.mark.parametrize("solver", ["race", "poisson", "adam"])
def test_absent_cells_that_are_missing(solver):
    sampled = {key: value for key, value in SOLVERS[solver].items() if key != "zero_samples"}
    assert_fit_agrees(counts(), sampled | {"absent": "missing"})


@pytest.mark.slow
@pytest.mark.parametrize("settings", [{}, {"nonnegative": True}, {"l1": 0.3}, {"loss": "poisson"}], ids=str)
def test_a_fit_that_runs_until_it_converges(settings):
    assert_fit_agrees(counts(), settings | {"max_iterations": 100, "tolerance": 1e-3}, 1e-4)


@pytest.mark.slow
@pytest.mark.usefixtures("in_any_job")
@pytest.mark.parametrize("exchange", ["allreduce", "alltoallv"])
@pytest.mark.parametrize("method", ["als", "gauss_newton", "lbfgs"])
def test_coupled_tensors(method, exchange):
    source = coupled(**({"loss": "poisson"} if method == "lbfgs" else {}))
    assert_fit_agrees(source, {"method": method, "exchange": exchange, "ridge": 0.1})


@pytest.mark.mpi
@pytest.mark.parametrize("solver", ["race", "poisson", "fixed sample", "adam"])
def test_processes_with_no_entries_or_samples(solver):
    x = np.zeros((2, 1, 2))
    x[0, 0, 1] = 3
    few = {key: 1 for key in SOLVERS[solver] if key.endswith("samples")}
    settings = BRIEF | SOLVERS[solver] | few | {"rank": 1}
    assert_same(*(ht.fit(x, backend=backend, **settings) for backend in ("gpu", "numpy")), 1e-4)


@pytest.mark.mpi
def test_a_process_that_owns_no_row_of_a_mode(guard):
    assert column_sums(guard.zeros((0, 2))).tolist() == [0, 0]
    assert_fit_agrees(with_holes(counts((7, 1, 6))), {"loss": "poisson"})
    settings = BRIEF | {"mode": "mode2", "warmup": 4, "loss": "poisson"}
    assert_agrees(lambda backend: ht.stream(counts((7, 1, 6)), backend=backend, **settings))


@pytest.mark.mpi
@pytest.mark.parametrize("exchange", ["allreduce", "alltoallv"])
def test_a_cuda_aware_mpi_moves_device_arrays_but_adds_none(guard, monkeypatch, exchange):
    """The guard's arrays are refused by every call that is not replaced here, and so by Reduce_scatter."""
    moved = []

    def taking_device_arrays(collective):
        def call(comm, *arguments, **options):
            moved.extend(each for each in arguments if isinstance(each, guard.ndarray))
            collective(comm, *(getattr(each, "_host", each) for each in arguments), **options)

        return call

    monkeypatch.setattr(Communicator, "takes_device_arrays", True)
    monkeypatch.setattr("hpctensor.parallel.exchange.ROWS_WORTH_A_CALL", 7)
    for name in ("allgatherv", "alltoallv"):
        monkeypatch.setattr(Communicator, name, taking_device_arrays(getattr(Communicator, name)))
    assert_fit_agrees(counts(), {"exchange": exchange})
    assert moved


@pytest.mark.slow
@pytest.mark.parametrize("solver", SOLVERS)
def test_a_fit_stops_and_resumes(solver, tmp_path):
    settings = BRIEF | SOLVERS[solver] | {"source": counts(), "max_iterations": 3}
    model = after_stops(ht.fit, backend="gpu", output=tmp_path / "m.h5", **settings)
    assert_same(model, ht.fit(backend="numpy", **settings))


@pytest.mark.parametrize("loss", ["gaussian", "poisson"])
def test_a_saved_start(loss, tmp_path):
    ht.fit(counts(), loss=loss, backend="numpy", output=tmp_path / "m.h5", **BRIEF)
    settings = BRIEF | {"loss": loss, "init": tmp_path / "m.h5"}
    assert_fit_agrees(counts(), settings)
    assert_agrees(lambda backend: ht.stream(counts(seed=1), mode="mode2", backend=backend, **settings))


@pytest.mark.slow
@pytest.mark.parametrize("loss", ["gaussian", "poisson"])
@pytest.mark.parametrize("method", STREAMS)
def test_a_stream_grows_and_is_saved(method, loss, tmp_path):
    x, settings = counts(), BRIEF | STREAMS[method] | {"method": method, "loss": loss, "warmup": 3}

    def run(backend):
        where = {"backend": backend, "checkpoint": {"path": tmp_path / backend}}
        stream = ht.Stream(**settings, **where)
        for t, rows in enumerate([5, 5, 5, 6, 6, 7]):
            stream.update(x[:rows, :, t])
            if t == 3:
                stream.save()
                stream = ht.Stream(**settings, **where)
        return stream.model()

    assert_agrees(run)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("in_any_job", "settings"),
    [
        pytest.param("job", {"loss": "poisson"}, marks=pytest.mark.mpi),
        pytest.param("job", {"method": "online_gcp", "steps": 2}, marks=pytest.mark.mpi),
        ("alone", {"nonnegative": True, "ridge": 0.5, "l1": 0.2}),
        ("alone", {"loss": "poisson", "dtype": "float32"}),
        ("alone", {"loss": "poisson_log", "steps": 2}),
        ("alone", {"absent": "missing"}),
    ],
    ids=str,
)
def test_a_replay_with_missing_cells(in_any_job, settings):
    settings = BRIEF | settings | {"mode": "mode2", "warmup": 4}
    tolerance = 1e-2 if "dtype" in settings else 1e-6
    assert_agrees(lambda backend: ht.stream(with_holes(counts()), backend=backend, **settings), tolerance)


@pytest.mark.slow
def test_coupled_streams_stop_and_resume(tmp_path):
    settings = BRIEF | {"source": coupled(), "mode": "a", "warmup": 4}
    model = after_stops(ht.stream, backend="gpu", output=tmp_path / "m.h5", **settings)
    reference = ht.stream(backend="numpy", **settings)
    assert_same(model, reference)
    for series in ("local_loss", "global_loss", "anomaly"):
        np.testing.assert_allclose(model.stream[series], reference.stream[series], rtol=1e-5, atol=1e-8)


@pytest.mark.usefixtures("in_any_job")
@pytest.mark.parametrize("settings", [{}, {"nonnegative": True}, {"loss": "poisson"}], ids=str)
def test_project(settings):
    model, new = ht.fit(counts(), backend="numpy", **BRIEF | settings), with_holes(counts(seed=1)[:3])
    with counting() as counted:
        found = model.project(new, "mode0", backend="gpu").rows
    assert counted.launches
    np.testing.assert_allclose(found, model.project(new, "mode0", backend="numpy").rows, atol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("loss", ["gaussian", "poisson"])
def test_select_rank(loss):
    found, expected = (
        ht.select_rank(counts((9, 8, 7)), [1, 2], loss=loss, backend=backend, starts=2, max_iterations=3).trials
        for backend in ("gpu", "numpy")
    )
    for trial, reference in zip(found, expected, strict=True):
        assert trial.held_out_loss == pytest.approx(reference.held_out_loss, rel=1e-5)


ITERATIONS = {
    "lbfgs": {"method": "lbfgs"},
    "nonnegative": {"method": "lbfgs", "nonnegative": True},
    "l1": {"method": "lbfgs", "l1": 0.3},
    "poisson": {"method": "lbfgs", "loss": "poisson"},
    "gauss_newton": {"method": "gauss_newton"},
}


def plain_iterations(source, settings):
    """The reads and uploads of each iteration that takes its first trial step, and so makes the fewest passes."""
    marks = []
    with counting() as counted:

        def mark(progress):
            if progress.iteration:
                marks.append((len(counted.launches), len(counted.reads), len(counted.uploads)))

        ht.fit(source, backend="gpu", progress=mark, **BRIEF | settings | {"max_iterations": 8})
    spans = [list(map(slice, *ends)) for ends in pairwise(marks)]
    passes = [sum(launch.kernel == "mttkrp" for launch in counted.launches[span[0]]) for span in spans]
    plain = [span for span, count in zip(spans, passes, strict=True) if count == min(filter(None, passes))]
    return [counted.reads[span[1]] for span in plain], [counted.uploads[span[2]] for span in plain]


@pytest.mark.slow
@pytest.mark.parametrize("solver", ITERATIONS)
def test_an_iteration_reads_from_the_device_at_most_twice(solver):
    for source in (counts(), coupled(3)):
        reads = max(plain_iterations(source, ITERATIONS[solver])[0], key=len)
        assert len(reads) <= 2, [read.where for read in reads]


@pytest.mark.slow
@pytest.mark.parametrize("solver", ITERATIONS)
def test_an_iterations_uploads_do_not_grow_with_the_modes_or_tensors(solver):
    few, *many = (
        max(plain_iterations(source, ITERATIONS[solver])[1], key=len)
        for source in (counts(), counts((4, 3, 4, 3, 4)) + 1, coupled(4))
    )
    for uploads in many:
        assert len(uploads) <= len(few), [upload.where for upload in uploads]


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["dense", "share", "coo", "csr"])
def test_a_device_array_does_not_pass_through_the_host(guard, kind):
    from cupyx.scipy import sparse

    x = counts((200, 150)) + (np.random.default_rng(2).random((200, 150)) < 0.9)
    source = {
        "dense": lambda: guard.asarray(x),
        "share": lambda: ht.Share(guard.asarray(np.argwhere(x)), guard.asarray(x[x != 0]), x.shape),
        "coo": lambda: sparse.coo_matrix(scipy.sparse.coo_array(x)),
        "csr": lambda: sparse.csr_matrix(scipy.sparse.coo_array(x)),
    }[kind]()
    with counting() as counted:
        model = ht.fit(source, backend="gpu", **BRIEF)
    assert_same(model, ht.fit(x, backend="numpy", **BRIEF))
    factors_bytes = sum(factor.nbytes for factor in model.factors.values())
    assert [read for read in counted.reads if read.bytes > 2 * factors_bytes] == []
    assert sum(read.bytes for read in counted.reads) < 2 * np.count_nonzero(x)
