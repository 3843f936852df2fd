"""Large tensors race on a draw of their rows. Here small ones are made to."""

from functools import partial

import numpy as np
import pytest
from drawn import fit_on, fit_step_by_step
from oracles import dense, match_score, reconstruct
from rigs import Rig

import hpctensor as ht
from hpctensor.fitting import few_rows
from hpctensor.objective import arrays, thinning

SHAPE = 600, 9, 8


@pytest.fixture(autouse=True)
def small_tensors_are_drawn(monkeypatch):
    monkeypatch.setattr(thinning, "FEWEST_ENTRIES", 3000)
    monkeypatch.setattr(few_rows, "FEWEST_ROWS", 70)


def counts(seed=0):
    rng = np.random.default_rng(seed)
    factors = [rng.gamma(1, size=(rows, 3)) for rows in SHAPE]
    return factors, rng.poisson(dense(factors, np.array([9, 6, 3]))).astype(float)


fit = partial(fit_on, "few rows")


@pytest.mark.usefixtures("in_any_job")
@pytest.mark.parametrize(("loss", "size"), [("gaussian", "sum_of_squares"), ("poisson", "sum")])
def test_the_draw_has_the_size_of_the_whole(comm, loss, size):
    whole = Rig(counts()[1], comm, loss=loss).objective
    few, every = (each.terms[0].data.stats for each in (few_rows.FewRows.of(whole, 3).objective, whole))
    assert few.listed < 0.25 * every.listed
    assert getattr(few, size) == pytest.approx(getattr(every, size), rel=0.25)


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize(
    "keys", [{}, {"loss": "poisson"}, {"loss": "poisson", "prior": 0.5}, {"nonnegative": True}, {"ridge": 0.01}]
)
def test_it_ends_as_well_as_a_race_on_all_rows(seed, keys):
    factors, x = counts(seed)
    if "ridge" in keys:
        x[np.random.default_rng(seed).random(SHAPE) < 0.1] = np.nan
    model, plain = fit(x, 3, **keys)[0], ht.fit(x, 3, init="marginals", starts=3, **keys)
    scores = [match_score(list(each.factors.values()), factors) for each in (model, plain)]
    assert scores[0] > max(scores[1] - 1e-3, 0.97)


@pytest.mark.parametrize("seed", range(3))
def test_a_dense_component_that_the_draw_misses_is_found(monkeypatch, seed):
    monkeypatch.setattr(arrays, "FEWEST_DENSE_CELLS", 1)
    monkeypatch.setattr(thinning, "FEWEST_ENTRIES", 8000)
    rng = np.random.default_rng(seed)
    factors = [rng.normal(size=(rows, 4)) for rows in (60, 55, 50)]
    for factor in factors:
        factor[:, 3] = 0
        factor[rng.choice(50, 2, replace=False), 3] = 3
    x = rng.normal(dense(factors, np.ones(4)), 0.1)
    assert match_score(list(fit(x, 4)[0].factors.values()), factors) > 0.999


def test_a_draw_that_is_all_noise_gives_way_to_a_race_on_all_rows():
    stages = fit(np.random.default_rng(0).normal(size=SHAPE), 2)[1]
    assert any(stage.startswith(("start 1", "few entries")) for stage in stages)


@pytest.mark.mpi
@pytest.mark.parametrize("loss", ["gaussian", "poisson"])
def test_any_number_of_processes_gives_the_same(loss):
    from mpi4py import MPI

    keys = {"loss": loss, "starts": 2, "max_iterations": 4, "exchange": "alltoallv"}
    together, alone = (fit(counts()[1], 2, comm=comm, **keys)[0] for comm in (None, MPI.COMM_SELF))
    np.testing.assert_allclose(reconstruct(together), reconstruct(alone), rtol=1e-6, atol=1e-8)


@pytest.mark.usefixtures("guard")
@pytest.mark.parametrize("loss", ["gaussian", "poisson"])
def test_the_stand_in_for_cupy_goes_on_from_its_checkpoints_to_the_same(tmp_path, loss):
    x, keys = counts()[1], {"rank": 2, "starts": 2, "max_iterations": 2, "loss": loss}
    expected = fit(x, backend="numpy", **keys)[0]
    model = fit_step_by_step(x, tmp_path / "saved", backend="gpu", **keys)
    np.testing.assert_allclose(reconstruct(model), reconstruct(expected), atol=1e-6)
