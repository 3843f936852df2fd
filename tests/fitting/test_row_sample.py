"""Large tensors are searched on a sample of their rows. Here small ones are."""

import contextlib

import numpy as np
import pytest
from oracles import dense, match_score, reconstruct
from rigs import Rig

import hpctensor as ht
from hpctensor.objective import arrays
from hpctensor.search import strategy
from hpctensor.search.row_sample import RowSample

SHAPE = 600, 9, 8


@pytest.fixture(autouse=True)
def small_tensors_are_sampled(monkeypatch):
    monkeypatch.setattr(strategy, "SAMPLE_ENTRIES", 3000)
    monkeypatch.setattr(strategy, "LARGEST_SAMPLE", 0.4)


def counts(seed=0):
    rng = np.random.default_rng(seed)
    factors = [rng.gamma(1, size=(rows, 3)) for rows in SHAPE]
    return factors, rng.poisson(dense(factors, np.array([9, 6, 3]))).astype(float)


def fit(x, rank, **keys):
    model = ht.fit(x, rank, **keys)
    assert "extension" in [step["step"] for step in model.summary["search"]]
    return model


@pytest.mark.usefixtures("in_any_job")
@pytest.mark.parametrize(("loss", "size"), [("gaussian", "sum_of_squares"), ("poisson", "sum")])
def test_the_sample_has_the_size_of_the_whole(monkeypatch, comm, loss, size):
    monkeypatch.setattr(strategy, "LARGEST_SAMPLE", 0.25)
    whole = Rig(counts()[1], comm, loss=loss).objective
    few, every = (each.terms[0].data.stats for each in (RowSample.of(whole, 3).objective, whole))
    assert few.listed < 0.25 * every.listed
    assert getattr(few, size) == pytest.approx(getattr(every, size), rel=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize(
    "keys", [{}, {"loss": "poisson"}, {"loss": "poisson", "prior": 0.5}, {"nonnegative": True}, {"ridge": 0.01}]
)
def test_it_ends_as_well_as_a_search_on_all_rows(seed, keys):
    factors, x = counts(seed)
    if "ridge" in keys:
        x[np.random.default_rng(seed).random(SHAPE) < 0.1] = np.nan
    model, plain = fit(x, 3, **keys), ht.fit(x, 3, init="marginals", starts=3, **keys)
    scores = [match_score(list(each.factors.values()), factors) for each in (model, plain)]
    assert scores[0] > max(scores[1] - 1e-3, 0.97)


@pytest.mark.parametrize("seed", range(3))
def test_a_dense_component_that_the_sample_misses_is_found(monkeypatch, seed):
    monkeypatch.setattr(arrays, "FEWEST_DENSE_CELLS", 1)
    monkeypatch.setattr(strategy, "SAMPLE_ENTRIES", 8000)
    rng = np.random.default_rng(seed)
    factors = [rng.normal(size=(rows, 4)) for rows in (60, 55, 50)]
    for factor in factors:
        factor[:, 3] = 0
        factor[rng.choice(50, 2, replace=False), 3] = 3
    x = rng.normal(dense(factors, np.ones(4)), 0.1)
    assert match_score(list(fit(x, 4).factors.values()), factors) > 0.999


@pytest.mark.mpi
@pytest.mark.parametrize("loss", ["gaussian", "poisson"])
def test_any_number_of_processes_gives_the_same(loss):
    from mpi4py import MPI

    keys = {"loss": loss, "starts": 2, "max_iterations": 4, "exchange": "alltoallv"}
    together, alone = (fit(counts()[1], 2, comm=comm, **keys) for comm in (None, MPI.COMM_SELF))
    np.testing.assert_allclose(reconstruct(together), reconstruct(alone), rtol=1e-6, atol=1e-8)


@pytest.mark.slow
@pytest.mark.usefixtures("guard")
@pytest.mark.parametrize("loss", ["gaussian", "poisson"])
def test_the_stand_in_for_cupy_goes_on_from_its_checkpoints_to_the_same(tmp_path, loss):
    x, keys = counts()[1], {"rank": 2, "starts": 2, "max_iterations": 2, "loss": loss, "prior": 0}
    expected = fit(x, backend="numpy", **keys)
    for _ in range(40):
        with contextlib.suppress(ht.Interrupted):
            model = ht.fit(x, checkpoint={"path": tmp_path / "saved"}, time_limit="0s", backend="gpu", **keys)
            break
    np.testing.assert_allclose(reconstruct(model), reconstruct(expected), atol=1e-6)


def test_an_iteration_has_its_cost_though_the_extension_took_them_all():
    model = fit(counts()[1], 3, loss="poisson", starts=1, max_iterations=3, tolerance=0, prior=0)
    assert model.summary["per_iteration"]["seconds"] > 0
