"""Process grids, row ownership and the exchange of rows."""

import math
import tracemalloc

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from rigs import Rig

from hpctensor import Share
from hpctensor.backends.choice import make_backend
from hpctensor.parallel.blocks import Placement, distribute, total_counts, touched_rows
from hpctensor.parallel.communicator import Communicator
from hpctensor.parallel.exchange import RowExchange
from hpctensor.parallel.grid import RowLoads, RowMap, plan_grid, rows_of_whole_slabs
from hpctensor.parallel.ownership import assign_rows
from hpctensor.parallel.spread_array import SpreadArray
from hpctensor.runtime.resources import PLANNING_BYTES_PER_ROW
from hpctensor.tensor import Entries, SparseTensor


def skewed(shape, count, rng):
    popularity = [rng.lognormal(0, 1, rows) for rows in shape]
    coords = tuple(rng.choice(len(p), count, p=p / p.sum()) for p in popularity)
    return Entries(coords, np.ones(count))


def grid_of(entries, shape, processes, comm=None, whole_rows=None):
    comm = comm or Communicator()
    totals = total_counts(touched_rows([entries], shape), shape, comm)
    return plan_grid(list(map(RowLoads.of, totals)), processes, comm, whole_rows)


@given(st.lists(st.integers(1, 900), min_size=2, max_size=4), st.integers(1, 24), st.integers(0, 99))
def test_every_entry_lies_in_the_block_of_its_process(shape, processes, seed):
    entries = skewed(shape, 200, np.random.default_rng(seed))
    grid = grid_of(entries, shape, processes)
    assert math.prod(grid.shape) == processes
    for process in range(processes):
        rows = map(RowMap.rows_with, grid.slab_of_row, grid.slabs_of(process), map(range, shape))
        inside = np.all(list(map(np.isin, entries.coords, rows)), 0)
        np.testing.assert_array_equal(inside, grid.process_of(entries) == process)


@pytest.mark.parametrize("processes", [2, 7, 64])
def test_blocks_are_balanced_by_counts(processes):
    shape = 87, 600, 5000
    entries = skewed(shape, 400_000, np.random.default_rng(0))
    loads = np.bincount(grid_of(entries, shape, processes).process_of(entries))
    assert loads.max() / loads.mean() < 1.06


def test_the_longest_mode_is_cut_so_that_the_fewest_rows_move():
    shape = 20, 9000, 30
    assert grid_of(skewed(shape, 200_000, np.random.default_rng(0)), shape, 4).shape == (1, 4, 1)


def test_where_blocks_need_whole_slabs_the_grid_spreads_the_rows():
    """Few rows have entries, and the lowest ids have most. Every process needs each row of its slabs all the same."""
    shape, rng = (40_000, 30_000, 50_000), np.random.default_rng(0)
    coords = tuple((rows * rng.random(5000) ** 8).astype(np.int64) for rows in shape)
    grid = grid_of(Entries(coords, np.ones(5000)), shape, 64, whole_rows=shape)
    assert grid.shape == (4, 4, 4)
    for slabs, rows, even in zip(grid.slab_of_row, shape, rows_of_whole_slabs(shape, 64), strict=True):
        assert even == rows / 4
        assert np.bincount(slabs.take(np.arange(rows))).max() < 2 * even


@pytest.mark.parametrize("length", [1000, 2**18, 3_000_001])
def test_a_map_of_rows_gives_what_a_whole_array_would(length):
    rng, starts = np.random.default_rng(0), np.array([0, 7, 7, length // 3, length])
    whole, rows = np.repeat(np.arange(5), np.diff(starts, append=length)), np.array([length - 1, 0, 8, 9, 640])
    whole[rows] = values = rng.integers(0, 5, len(rows))
    found = RowMap(length, starts, np.arange(5)).changed(rows, values)
    np.testing.assert_array_equal(found.take(np.arange(length)), whole)
    np.testing.assert_array_equal(found.rows_with(2, range(8, length - 5)), 8 + np.flatnonzero(whole[8:-5] == 2))


@pytest.mark.mpi
def test_a_grid_does_not_depend_on_who_plans_it(comm):
    shape = 2, 3000, 400_000
    entries = skewed(shape, 20_000, np.random.default_rng(0))
    alone, shared = grid_of(entries, shape, 12), grid_of(entries[comm.index :: comm.size], shape, 12, comm)
    np.testing.assert_array_equal(shared.process_of(entries), alone.process_of(entries))


@pytest.mark.mpi
@pytest.mark.parametrize("length", [2, 1000])
def test_a_spread_array_adds_and_answers_in_rounds(comm, length, monkeypatch):
    monkeypatch.setattr("hpctensor.parallel.spread_array._MOST_ARRIVALS", 40)
    rng, spread = np.random.default_rng(comm.index), SpreadArray.zeros(length, np.int64, comm)
    own = rng.integers(0, 3, length) * (comm.index != 1)
    spread.combine(np.add, np.flatnonzero(own), own[own > 0])
    whole, asked = comm.sum(own), rng.integers(0, length, 90 * comm.index)
    np.testing.assert_array_equal(spread.take(asked), whole[asked])
    np.testing.assert_array_equal(spread.nonzero().gather(), np.flatnonzero(whole))


@pytest.mark.mpi
@pytest.mark.parametrize(("rows_worth_a_call", "expected_calls"), [(99, 4), (10, 6)])
def test_rows_reach_those_who_need_them_and_sums_reach_their_owners(
    comm, backend_name, monkeypatch, rows_worth_a_call, expected_calls
):
    monkeypatch.setattr("hpctensor.parallel.exchange.ROWS_WORTH_A_CALL", rows_worth_a_call)
    rng, backend = np.random.default_rng(1), make_backend(backend_name, "float64")
    lengths, routes = (13, 1, 41, 7, 2, 9), ("allreduce", "alltoallv", "alltoallv", "allreduce", *["alltoallv"] * 2)
    needs = [rng.random((comm.size, rows)) < 0.5 for rows in lengths]
    needs[-1] = np.arange(9) % comm.size == np.arange(comm.size)[:, None]
    wholes = [rng.random((rows, 3)) for rows in lengths]
    kept = [SpreadArray.zeros(rows, bool, comm) for rows in lengths]
    for marks in kept:
        marks.own.fill(True)
    factors = list(map(assign_rows, kept, (np.flatnonzero(each[comm.index]) for each in needs), routes))
    exchange, calls = RowExchange(factors, backend, comm), comm.calls

    def stack(matrices, which):
        return np.concatenate([whole[getattr(factor, which)] for whole, factor in zip(matrices, factors, strict=True)])

    local = exchange.expand(backend.xp.asarray(stack(wholes, "owned")))
    partial = exchange.zeros(3)
    for part, rows in zip(partial.parts, local, strict=True):
        part += rows
    folded = exchange.fold(partial)
    assert comm.calls - calls == expected_calls
    np.testing.assert_array_equal(backend.to_host(np.concatenate(local)), stack(wholes, "local"))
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


@pytest.mark.mpi
def test_distributing_takes_memory_only_for_a_share_of_a_long_mode(comm):
    shape = 3_000_000, 9
    entries = Entries(tuple(np.random.default_rng(comm.index).integers(0, shape, (900, 2)).T), np.ones(900))
    tensor = SparseTensor("x", ("a", "b"), [entries], "zero", tuple(map(range, shape)))
    tracemalloc.start()
    distribute(Placement([tensor], dict(zip("ab", shape, strict=True)), {}, False, ()), comm)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < PLANNING_BYTES_PER_ROW * shape[0] / comm.size
