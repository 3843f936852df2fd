"""The conformance suite: every back end against dense brute force."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from oracles import dense
from rigs import launch

from hpctensor.backends.base import INNER_PRODUCT, Arrangement, Integrand, Urn
from hpctensor.backends.choice import make_backend
from hpctensor.backends.hashing import cell_keys
from hpctensor.backends.tiling import arrange, sorted_tiles
from hpctensor.tensor import Entries

CURVED = Integrand(lambda x, m: m * m - x * np.log(m), lambda x, m: 2 * m - x / m)

CASES = {
    "matrix": ((30, 17), Arrangement((1,), (0,)), 1),
    "fibers": ((7, 30, 19), Arrangement((1, 0), (2,)), 10),
    "scattered": ((30, 9, 19), Arrangement((0,), (2, 1)), 16),
    "unsorted": ((7, 30, 19), Arrangement.unsorted(3), 3),
    "five modes": ((4, 6, 1, 5, 9), Arrangement((3, 1, 0, 2), (4,)), 50),
    "many tiles": ((60, 90, 110), Arrangement((1, 0), (2,)), 5),
    "long mode": ((3, 70_000, 2), Arrangement((0, 2), (1,)), 2),
}


def packed(backend, x, arrangement):
    cells = np.nonzero(x)
    entries = Entries(cells, x[cells])[np.random.default_rng(0).permutation(len(cells[0]))].narrowed()
    if not arrangement.outer:
        on_device = Entries(tuple(map(backend.xp.asarray, entries.coords)), backend.xp.asarray(entries.values))
        return backend.pack(on_device, arrangement)
    counts = [np.bincount(index, minlength=rows) for index, rows in zip(cells, x.shape, strict=True)]
    chunks = [entries[::2], entries[1::2]]
    return [
        tile for part in sorted_tiles(chunks, counts, arrangement, backend) for tile in backend.pack(part, arrangement)
    ]


def dense_mttkrp(tensor, factors, mode):
    operands = [item for n, factor in enumerate(factors) if n != mode for item in (factor, [n, 20])]
    return np.einsum(tensor, range(tensor.ndim), *operands, [mode, 20])


@pytest.mark.parametrize("dtype", ["float64", "float32"])
@pytest.mark.parametrize("integrand", [INNER_PRODUCT, CURVED], ids=["linear", "curved"])
@pytest.mark.parametrize("case", CASES)
def test_sum_and_gradients_match_dense_arithmetic(backend_name, case, integrand, dtype):
    shape, arrangement, rank = CASES[case]
    rng, backend = np.random.default_rng(1), make_backend(backend_name, dtype, threads=3)
    backend.tile_entries = 150_000
    x = rng.uniform(1, 2, shape) * (rng.random(shape) < 0.6)
    x = x.round() if rank % 2 else x
    factors = [rng.uniform(0.1, 1, (rows, rank)).astype(dtype).astype(float) for rows in shape]
    m, tiles = dense(factors), packed(backend, x, arrangement)
    on_device = [backend.xp.asarray(factor.astype(dtype)) for factor in factors]
    slopes, tolerance = 0.5 * integrand.slope(x, m) * (x != 0), 1e-11 if dtype == "float64" else 3e-4

    for wanted in (range(len(shape)), [0], [len(shape) - 1], []):
        gradients = [backend.zeros(f.shape) + 1 if n in wanted else None for n, f in enumerate(factors)]
        total = backend.mttkrp(tiles, on_device, gradients, integrand, 0.5)
        assert float(total) == pytest.approx(0.5 * integrand.value(x, m)[x != 0].sum(), rel=tolerance)
        for n in wanted:
            expected = 1 + dense_mttkrp(slopes, factors, n)
            np.testing.assert_allclose(
                backend.to_host(gradients[n]), expected, atol=tolerance * abs(expected).max(), rtol=0
            )


@pytest.mark.parametrize("case", ["fibers", "unsorted"])
def test_model_values_line_up_with_the_entries(backend_name, case):
    shape, arrangement, rank = CASES[case]
    rng, backend = np.random.default_rng(2), make_backend(backend_name, "float64")
    factors = [rng.random((rows, rank)) for rows in shape]
    tiles = packed(backend, dense(factors) * (rng.random(shape) < 0.3), arrangement)
    models = backend.values(tiles, [backend.xp.asarray(factor) for factor in factors])
    assert sum(map(len, models)) > 1000
    for tile, model in zip(tiles, models, strict=True):
        np.testing.assert_allclose(backend.to_host(model), backend.to_host(tile.values), rtol=1e-12)


def test_samplers_draw_what_the_reference_draws(fast_backend):
    def draws(backend):
        xp = backend.xp
        rejected = np.sort(cell_keys([np.array([0, 2, 1]), np.array([5, 5, 6])]))
        rows, odds = np.array([0, 1, 1, 2, 5, 6], np.uint32), np.array([4.0, 2, 2, 4, 2, 2])
        cells = backend.sample_cells(Urn(*map(xp.asarray, (rows, odds, np.array([0, 4, 6]), rejected))), 999, 2**63 + 5)
        entries = backend.sample_entries(Entries((xp.asarray(rows),), xp.asarray(odds)), 999, 7)
        return [backend.to_host(array) for sample in (cells, entries) for array in (*sample.coords, sample.values)]

    expected = draws(make_backend("numpy", "float64"))
    assert (expected[2] == 0).mean() == pytest.approx(0.5, abs=0.06)
    np.testing.assert_array_equal(draws(make_backend(fast_backend, "float64")), expected)


@given(st.lists(st.sampled_from([1, 3, 40, 70_000]), min_size=2, max_size=6), st.integers(1, 300), st.integers(0, 99))
def test_tiles_hold_each_cell_once_in_order(backend_name, shape, count, seed):
    rng, backend = np.random.default_rng(seed), make_backend(backend_name, "float64")
    backend.tile_entries = 50
    cells = np.column_stack([rng.integers(0, rows, count) for rows in shape])[rng.integers(0, count, 2 * count)]
    entries = Entries(tuple(cells.T), np.ones(len(cells))).narrowed()
    counts = [np.bincount(index, minlength=rows) for index, rows in zip(cells.T, shape, strict=True)]
    arrangement = arrange(counts)
    tiles = Entries.join(list(sorted_tiles([entries[:count], entries[count:]], counts, arrangement, backend)))
    expected, copies = np.unique(cells[:, arrangement.modes], axis=0, return_counts=True)
    np.testing.assert_array_equal([backend.to_host(tiles.coords[mode]) for mode in arrangement.modes], expected.T)
    np.testing.assert_array_equal(backend.to_host(tiles.values), copies)


def test_cpu_kernels_on_the_narrowest_vectors_and_without_a_writable_cache(tmp_path):
    (tmp_path / "file").touch()
    environment = {"NUMBA_CPU_NAME": "generic", "NUMBA_CPU_FEATURES": "", "HPCTENSOR_CACHE": f"{tmp_path}/file/cache"}
    done = launch("-m", "pytest", __file__, "-q", "-k", "dense_arithmetic and cpu and fibers", environment=environment)
    assert "4 passed" in done.stdout, done.stdout
