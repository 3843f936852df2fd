"""Sums over any modes, against dense brute force."""

import numpy as np
import pytest
from oracles import dense

from hpctensor.io import cells as sorting
from hpctensor.objective.losses import LOSSES
from hpctensor.observations import Observations, zeros
from hpctensor.tensor import Entries, SparseTensor

pytestmark = pytest.mark.usefixtures("in_any_job")

SHAPE = 6, 4, 7
ROWS = [np.array([0, 1, 3, 5]), np.arange(4), np.arange(2, 7)]


@pytest.mark.parametrize("absent", ["zero", "missing"])
@pytest.mark.parametrize("name", ["gaussian", "poisson", "poisson_log"])
def test_sums_over_any_modes(comm, monkeypatch, name, absent):
    monkeypatch.setattr(zeros, "_CELLS_IN_A_BLOCK", 4 if name == "poisson_log" and comm.size == 1 else 11)
    monkeypatch.setattr(sorting, "CHUNK_ENTRIES", 16)
    rng, loss = np.random.default_rng(0), LOSSES[name]()
    factors, weights = [rng.random((rows, 2)) for rows in SHAPE], np.array([2.0, 1.0])
    x, m = np.full(SHAPE, np.nan), dense(factors, weights)
    x[np.ix_(*ROWS)] = rng.choice([0, 0, 1, 3, np.nan], (4, 4, 5))
    is_covered = np.zeros(SHAPE, bool)
    is_covered[np.ix_(*ROWS)] = True
    # Each cell is listed in two halves, in no order.
    coords = rng.permutation(np.tile(np.argwhere(is_covered & ((x != 0) | (absent == "missing"))), (2, 1)))
    own = tuple(coords[comm.index :: comm.size].T)
    tensor = SparseTensor("x", tuple("ijk"), [Entries(own, x[own] / 2)], absent, tuple(map(range, SHAPE)))
    observations = Observations(tensor, ROWS, factors, weights, loss, comm)
    is_listed = ~np.isnan(x) & ((x != 0) | (absent == "missing"))
    deviance = loss.value(x, m) - loss.value(x, np.log(x + 1e-300) if name == "poisson_log" else x)
    expected = {"cells": x * 0 + 1, "listed": is_listed, "totals": x, "deviance": deviance}
    for axes in ([], [2], [2, 0], [0, 1]):
        for method, values in expected.items():
            sums = np.einsum(np.nan_to_num(values * 1.0), range(3), axes)
            np.testing.assert_allclose(getattr(observations.grouped(axes), method)(), sums.ravel(), atol=1e-9)
