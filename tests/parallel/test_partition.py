"""Process grids, row ownership and the exchange of rows."""

import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from rigs import Rig

from hpctensor import Share
from hpctensor.backends.choice import make_backend
from hpctensor.parallel.exchange import RowExchange
from hpctensor.parallel.grid import plan_grid
from hpctensor.parallel.ownership import assign_rows
from hpctensor.tensor import Entries


def skewed(shape, count, rng):
    popularity = [rng.lognormal(0, 1, rows) for rows in shape]
    coords = tuple(rng.choice(len(p), count, p=p / p.sum()) for p in popularity)
    return Entries(coords, np.ones(count)), [np.bincount(c, minlength=n) for c, n in zip(coords, shape, strict=True)]


@given(st.lists(st.integers(1, 900), min_size=2, max_size=4), st.integers(1, 24), st.integers(0, 99))
def test_every_entry_lies_in_the_block_of_its_process(shape, processes, seed):
    entries, counts = skewed(shape, 200, np.random.default_rng(seed))
    grid = plan_grid(counts, processes)
    assert math.prod(grid.shape) == processes
    for process in range(processes):
        inside = np.all([mask[index] for mask, index in zip(grid.rows_of(process), entries.coords, strict=True)], 0)
        np.testing.assert_array_equal(inside, grid.process_of(entries) == process)


@pytest.mark.parametrize("processes", [2, 7, 64])
def test_blocks_are_balanced_by_counts(processes):
    entries, counts = skewed((87, 600, 5000), 400_000, np.random.default_rng(0))
    loads = np.bincount(plan_grid(counts, processes).process_of(entries))
    assert loads.max() / loads.mean() < 1.06


def test_the_longest_mode_is_cut_so_that_the_fewest_rows_move():
    assert plan_grid(skewed((20, 9000, 30), 200_000, np.random.default_rng(0))[1], 4).shape == (1, 4, 1)


@pytest.mark.mpi
def test_rows_reach_those_who_need_them_and_sums_reach_their_owners(comm, backend_name):
    rng, backend = np.random.default_rng(1), make_backend(backend_name, "float64")
    lengths, routes = (13, 1, 41, 7, 2), ("allreduce", "alltoallv", "alltoallv", "allreduce", "alltoallv")
    needs = [rng.random((comm.size, rows)) < 0.5 for rows in lengths]
    wholes = [rng.random((rows, 3)) for rows in lengths]
    factors = [
        assign_rows(np.ones(n.shape[1], bool), n[comm.index], r, comm) for n, r in zip(needs, routes, strict=True)
    ]
    exchange, calls = RowExchange(factors, backend, comm), comm.calls

    def stack(matrices, which):
        return np.concatenate([whole[getattr(factor, which)] for whole, factor in zip(matrices, factors, strict=True)])

    local = exchange.expand(backend.xp.asarray(stack(wholes, "owned")))
    folded = exchange.fold(local)
    assert comm.calls - calls == 4
    np.testing.assert_array_equal(backend.to_host(local), stack(wholes, "local"))
    copies = [n.sum(axis=0)[:, None] if r == "alltoallv" else comm.size for n, r in zip(needs, routes, strict=True)]
    np.testing.assert_allclose(
        backend.to_host(folded), stack([w * c for w, c in zip(wholes, copies, strict=True)], "owned")
    )
    for factor in factors:
        assert sorted(np.concatenate(comm.allgather(factor.owned))) == list(range(factor.length))


@pytest.mark.mpi
def test_no_process_holds_a_whole_tensor_or_a_whole_long_factor(comm):
    rng, shape = np.random.default_rng(comm.index), (5, 30_000, 90_000)
    rig = Rig(Share(rng.integers(0, shape, (5000, 3)), np.ones(5000), shape), comm)
    assert [each.route for each in rig.layout.ownership] == ["allreduce", "alltoallv", "alltoallv"]
    assert sum(len(tile.values) for tile in rig.objective.terms[0].data.listed) < 5100
    assert all(len(each.local) < 5100 for each in rig.layout.ownership)
