"""Large tensors race on a draw of their entries. Here small ones are made to."""

from functools import partial

import numpy as np
import pytest
from drawn import fit_on, fit_step_by_step
from oracles import dense, match_score, planted, reconstruct
from rigs import Rig

import hpctensor as ht
from hpctensor.fitting.stand_ins import thinned
from hpctensor.objective import thinning

SHAPE = 40, 36, 32


@pytest.fixture(autouse=True)
def small_tensors_are_thinned(monkeypatch):
    monkeypatch.setattr(thinning, "FEWEST_ENTRIES", 5000)


def case(loss, seed=0):
    rng = np.random.default_rng(seed)
    factors = planted(SHAPE, 3, rng) if loss == "poisson" else [rng.normal(size=(rows, 3)) for rows in SHAPE]
    mean = dense(factors, np.array([30, 10, 1]))
    return factors, rng.poisson(mean + 3).astype(float) if loss == "poisson" else rng.normal(mean, 0.5)


fit = partial(fit_on, "few entries")


@pytest.mark.usefixtures("in_any_job")
@pytest.mark.parametrize("loss", ["gaussian", "poisson"])
def test_the_draw_has_the_gradient_of_the_whole_on_average(comm, loss):
    rig = Rig(abs(case(loss)[1]), comm, loss=loss)
    few = thinned(rig.objective)
    assert few.terms[0].data.stats.listed < 0.25 * np.prod(SHAPE)
    x = rig.scatter(rig.random_factors(np.random.default_rng(0)))
    found, whole = (np.vstack(rig.gather(each.evaluate(x).gradient)) for each in (few, rig.objective))
    assert 0 < np.linalg.norm(found - whole) < 0.1 * np.linalg.norm(whole)
    assert found.sum() == pytest.approx(whole.sum(), rel=0.03)


@pytest.mark.parametrize("seed", range(3))
def test_a_component_that_the_draw_hides_is_found(seed):
    factors, x = case("gaussian", seed)
    assert match_score(list(fit(x, 3)[0].factors.values()), factors) > 0.99


def test_counts_end_as_well_as_without_the_draw():
    x = case("poisson")[1]
    plain = ht.fit(x, 4, loss="poisson", init="marginals").summary["tensors"]["x"]["deviance_explained"]
    assert fit(x, 4, loss="poisson")[0].summary["tensors"]["x"]["deviance_explained"] > plain - 1e-4


def test_a_draw_that_is_all_noise_gives_way_to_a_race_on_all_entries():
    assert "start 1 of 8" in fit(np.random.default_rng(0).normal(size=SHAPE), 2)[1]


@pytest.mark.mpi
def test_any_number_of_processes_gives_the_same():
    from mpi4py import MPI

    x = case("poisson")[1]
    together, alone = (fit(x, 2, loss="poisson", starts=2, max_iterations=5, comm=c)[0] for c in (None, MPI.COMM_SELF))
    np.testing.assert_allclose(reconstruct(together), reconstruct(alone), rtol=1e-6)


@pytest.mark.usefixtures("guard")
def test_the_stand_in_for_cupy_goes_on_from_its_checkpoints_to_the_same(tmp_path):
    x, keys = case("gaussian")[1], {"rank": 2, "starts": 2, "max_iterations": 2}
    expected = fit(x, backend="numpy", **keys)[0]
    model = fit_step_by_step(x, tmp_path / "saved", backend="gpu", **keys)
    np.testing.assert_allclose(reconstruct(model), reconstruct(expected), atol=1e-6)
