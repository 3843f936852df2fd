"""The conformance suite: every back end against dense brute force."""

import platform
import re
import tracemalloc
from functools import reduce

import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st
from llvmlite import binding
from oracles import dense

from hpctensor.backends.base import INNER_PRODUCT, Arrangement, CellDistribution, Integrand
from hpctensor.backends.choice import make_backend
from hpctensor.backends.cpu.dense import CompiledProducts
from hpctensor.backends.cpu.machine import Machine, host
from hpctensor.backends.cpu.sparse import CpuVariant, write_mttkrp
from hpctensor.backends.dense import Products
from hpctensor.backends.formulas import spell
from hpctensor.backends.hashing import cell_keys
from hpctensor.backends.tiling import arrange, run_sums, sorted_tiles
from hpctensor.tensor import Entries

CURVED = Integrand(lambda x, m: m * m - x * np.log(m), lambda x, m: 2 * m - x / m)

CASES = {
    "matrix": ((30, 17), Arrangement((1,), (0,)), 1),
    "fibers": ((7, 30, 19), Arrangement((1, 0), (2,)), 10),
    "scattered": ((30, 9, 19), Arrangement((0,), (2, 1)), 16),
    "unsorted": ((7, 30, 19), Arrangement.unsorted(3), 3),
    "five modes": ((4, 6, 1, 5, 9), Arrangement((3, 1, 0, 2), (4,)), 50),
    "many tiles": ((36, 50, 55), Arrangement((1, 0), (2,)), 5),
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


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["float64", "float32"])
@pytest.mark.parametrize("integrand", [INNER_PRODUCT, CURVED], ids=["linear", "curved"])
@pytest.mark.parametrize("case", CASES)
def test_sum_and_gradients_match_dense_arithmetic(backend_name, case, integrand, dtype):
    shape, arrangement, rank = CASES[case]
    rng, backend = np.random.default_rng(1), make_backend(backend_name, dtype, threads=3)
    backend.tile_entries = 15_000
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


@pytest.mark.parametrize("is_linear", [True, False])
def test_weights_multiply_each_entry_and_what_was_counted_of_it(backend_name, is_linear):
    shape, arrangement, rank = CASES["fibers"]
    rng, backend = np.random.default_rng(3), make_backend(backend_name, "float64")
    x, w = rng.uniform(1, 2, shape) * (rng.random(shape) < 0.1), rng.integers(1, 9, shape)
    cells = np.nonzero(x)
    counts = [np.bincount(index, minlength=rows) for index, rows in zip(cells, shape, strict=True)]
    [entries] = sorted_tiles([Entries(cells, x[cells], w[cells]).narrowed()], counts, arrangement, backend)
    factors = [rng.uniform(0.1, 1, (rows, rank)) for rows in shape]
    m = dense(factors)
    integrand = INNER_PRODUCT if is_linear else Integrand(CURVED.value, CURVED.slope, counted=INNER_PRODUCT)
    surplus = 0 if is_linear else w - 1
    gradients = [backend.zeros(factor.shape) for factor in factors]
    on_device = list(map(backend.xp.asarray, factors))
    total = backend.mttkrp(backend.pack(entries, arrangement), on_device, gradients, integrand, 1.0)
    assert float(total) == pytest.approx((w * integrand.value(x, m) + surplus * x * m)[cells].sum(), rel=1e-11)
    slopes = (w * integrand.slope(x, m) + surplus * x) * (x != 0)
    for n, gradient in enumerate(gradients):
        np.testing.assert_allclose(backend.to_host(gradient), dense_mttkrp(slopes, factors, n), atol=1e-9)


@pytest.mark.slow
@pytest.mark.parametrize("arrangement", [Arrangement((0,), (2, 1)), Arrangement((0, 1), (2,)), Arrangement.unsorted(3)])
def test_many_threads_copy_only_the_rows_that_they_touch(monkeypatch, arrangement):
    for module in ("tiling", "cpu.backend"):
        monkeypatch.setattr(f"hpctensor.backends.{module}.ENTRIES_WORTH_A_THREAD", 10)
    rng, backend = np.random.default_rng(2), make_backend("cpu", "float64", threads=8)
    backend.tile_entries = 100
    x = rng.uniform(1, 2, (20, 3, 20_000)) * (rng.random((20, 3, 20_000)) < 0.002)
    factors = [rng.uniform(0.1, 1, (rows, 8)) for rows in x.shape]
    tiles = packed(backend, x, arrangement)
    gradients = [backend.zeros(factor.shape) for factor in factors]
    backend.mttkrp(tiles, factors, gradients, CURVED, 0.5)
    backend._recycler._spare.clear()
    tracemalloc.start()
    backend.mttkrp(tiles, factors, gradients, CURVED, 0.5)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < gradients[2].nbytes / 2
    slopes = CURVED.slope(x, dense(factors)) * (x != 0)
    for n, gradient in enumerate(gradients):
        np.testing.assert_allclose(gradient, dense_mttkrp(slopes, factors, n), atol=1e-10)


@pytest.mark.parametrize("case", ["fibers", "unsorted"])
def test_model_values_line_up_with_the_entries(backend_name, case):
    shape, arrangement, rank = CASES[case]
    rng, backend = np.random.default_rng(2), make_backend(backend_name, "float64")
    factors = [rng.random((rows, rank)) for rows in shape]
    tiles = packed(backend, dense(factors) * (rng.random(shape) < 0.3), arrangement)
    assert sum(len(tile.values) for tile in tiles) > 1000
    misfit, on_device = Integrand(lambda x, m: abs(m / x - 1), lambda x, m: m), backend.to_device(*factors)
    assert float(backend.mttkrp(tiles, on_device, [None] * len(shape), misfit, 1.0)) < 1e-12


@pytest.mark.parametrize("dtype", ["float64", "float32"])
def test_host_arrays_reach_the_device_with_their_shapes(backend_name, dtype):
    backend = make_backend(backend_name, dtype)
    arrays = np.array(2.5), np.arange(6).reshape(2, 3).T, np.zeros((0, 4)), np.array([True, False]), np.float32(3)
    for moved, array in zip(backend.to_device(*arrays), arrays, strict=True):
        assert isinstance(moved, backend.xp.ndarray)
        np.testing.assert_array_equal(backend.to_host(moved), np.asarray(array, dtype), strict=True)
    assert backend.to_device() == []


@pytest.mark.slow
def test_factors_and_gradients_may_be_some_columns_of_wider_arrays(backend_name):
    """There are two tiles, each large enough for a GPU to keep copies of the short modes' gradients."""
    shape, arrangement, rank = (60, 90, 110), Arrangement((1, 0), (2,)), 5
    rng, backend = np.random.default_rng(4), make_backend(backend_name, "float64")
    backend.tile_entries = 150_000
    x = rng.random(shape) * (rng.random(shape) < 0.5)
    tiles = packed(backend, x, arrangement)
    for columns in (slice(1, None), slice(2, 4)):
        factors = [rng.random((rows, rank)) for rows in shape]
        gradients = backend.to_device(*map(np.ones_like, factors))
        views = ([array[:, columns] for array in arrays] for arrays in (backend.to_device(*factors), gradients))
        backend.mttkrp(tiles, *views, INNER_PRODUCT, 1.0)
        for n, gradient in enumerate(gradients):
            expected = np.ones_like(factors[n])
            expected[:, columns] += dense_mttkrp(x, factors, n)[:, columns]
            np.testing.assert_allclose(backend.to_host(gradient), expected, rtol=1e-11)


def test_a_process_may_draw_nothing(backend_name):
    backend = make_backend(backend_name, "float64")
    rows, odds, starts = map(backend.xp.asarray, (np.zeros(2, np.uint32), np.ones(2), np.arange(3)))
    cells = CellDistribution(rows, odds, starts, backend.xp.zeros(0, np.uint64))
    for sample in (backend.sample_cells(cells, 0, 1), backend.sample_entries(Entries((rows, rows), odds), 0, 1)):
        assert len(sample) == 0 and backend.pack(sample, Arrangement.unsorted(2)) == []


def test_samplers_draw_what_the_reference_draws(fast_backend):
    def draws(backend):
        xp = backend.xp
        rejected = np.sort(cell_keys([np.array([0, 2, 1]), np.array([5, 5, 6])]))
        rows, odds = np.array([0, 1, 1, 2, 5, 6], np.uint32), np.array([4.0, 2, 2, 4, 2, 2])
        cells = backend.sample_cells(
            CellDistribution(*map(xp.asarray, (rows, odds, np.array([0, 4, 6]), rejected))), 999, 2**63 + 5
        )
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


NARROWER = {
    "AVX2": ("x86_64", "haswell", "+avx,+avx2,+fma", r"vfmadd\w+pd.*ymm"),
    "SSE2": ("x86_64", "x86-64", "", r"mulpd.*xmm"),
    "NEON": ("aarch64", "neoverse-n1", "+neon", r"fmla.*v\d+\.2d"),
}


@pytest.mark.slow
@pytest.mark.parametrize("target", ["AVX2", "SSE2"])
@pytest.mark.parametrize("case", ["fibers", "scattered", "five modes"])
def test_cpu_kernels_are_right_on_narrower_vectors(case, target, monkeypatch):
    """SSE2's vectors are as wide as NEON's."""
    _, cpu, features, _ = NARROWER[target]
    if platform.machine() != "x86_64" or not set(features.split(",")) <= {"", *host().features.split(",")}:
        pytest.skip(f"needs {target}")
    monkeypatch.setattr("hpctensor.backends.cpu.backend.host", lambda: Machine(host().triple, cpu, features))
    test_sum_and_gradients_match_dense_arithmetic("cpu", case, INNER_PRODUCT, "float64")
    test_sum_and_gradients_match_dense_arithmetic("cpu", case, CURVED, "float32")


@pytest.mark.parametrize("target", NARROWER)
def test_cpu_kernels_compile_to_other_machines_vectors(target):
    processor, cpu, features, instruction = NARROWER[target]
    binding.initialize_all_targets()
    binding.initialize_all_asmprinters()
    machine = Machine(f"{processor}-unknown-linux-gnu", cpu, features)
    lanes, formulas = machine.vector_bytes // 8, (spell(CURVED.value), spell(CURVED.slope))
    variant = CpuVariant(2, ("uint32",) * 3, "float32", "float64", lanes, 4, (0, 1, 2), (2,), *formulas, False, lanes)
    assembly = machine.assembly(write_mttkrp(variant))
    assert re.search(instruction, assembly) and not re.search(r"\n\s*(callq?|blr?)\s", assembly)


TERMS = {
    "log": lambda x, m: [np.log(m)],
    "log1p": lambda x, m: [np.log1p(m)],
    "exp": lambda x, m: [np.exp(m) / 16],
    "library": lambda x, m: [np.tanh(m), np.expm1(-abs(m)), np.exp(-np.square(m)), np.sqrt(abs(m)) ** 1.5],
    "choices": lambda x, m: [np.where(m > x, np.sign(m), 2 - np.minimum(m, 0)), (m <= x) * (m != 0), -np.maximum(1, x)],
}


@pytest.mark.slow
@pytest.mark.parametrize("name", TERMS)
@example(m=709.7)
@example(m=709.8)
@example(m=-680.0)
@given(
    m=st.floats(-1e150, 1e150) | st.floats(-40, 40) | st.sampled_from([0.0, -1.0, 5e-324, 1 + 1e-9, 2**-0.5, -0.99999])
)
def test_compiled_formulas_agree_with_numpy(fast_backend, name, m):
    def formula(x, m):
        return reduce(np.add, TERMS[name](x, m))

    backend = make_backend(fast_backend, "float64")
    xp, rows = backend.xp, backend.xp.zeros(11, np.uint32)
    tiles = backend.pack(Entries((rows, rows), xp.ones(11)), Arrangement.unsorted(2))
    gradient = backend.zeros((1, 1))
    total = backend.mttkrp(
        tiles, [xp.full((1, 1), m), xp.ones((1, 1))], [gradient, None], Integrand(formula, formula), 1
    )
    with np.errstate(all="ignore"):
        expected = 11 * formula(1.0, np.float64(m))
        size = 11 * np.nansum(np.abs(TERMS[name](1.0, np.float64(m))))
    # Each maths library rounds each term in its own way, and the terms may cancel.
    tolerance = 1e-14 * size + 1e-300 if np.isfinite(size) else 0
    np.testing.assert_allclose([float(total), float(gradient[0, 0])], expected, rtol=0, atol=tolerance)


@pytest.mark.parametrize("width", [1, 10, 32])
def test_compiled_products_agree_with_blas(width):
    rng, results = np.random.default_rng(3), []
    left, right, matrix, vectors = (rng.normal(size=s) for s in ((37, width), (37, width), (width, width), (3, 90)))
    for products in (CompiledProducts(host()), Products()):
        target, vector = left.copy(), vectors[0, :53].copy()
        products.add_product(target, right, matrix.T)
        products.add_combination(vector, np.array([1.0, -2, 3]), vectors[:, 5:58])
        tables = products.cross(left, right), products.cross(left[:, :0], np.asfortranarray(right))
        results.append([target, vector, *tables, products.dots(vectors[:, 5:58], vector)])
    for found, expected in zip(*results, strict=True):
        np.testing.assert_allclose(found, expected, atol=1e-12)


@pytest.mark.parametrize("dtype", ["float64", "float32"])
@pytest.mark.parametrize(("count", "width"), [(0, 3), (7, 1), (40, 10), (9_000, 37)])
def test_chosen_rows_are_added_to_chosen_rows(backend_name, dtype, count, width):
    rng, backend = np.random.default_rng(3), make_backend(backend_name, dtype, threads=2)
    expected, rows = rng.normal(size=(2 * count + 1, width)).astype(dtype), rng.normal(size=(5, width)).astype(dtype)
    positions, picks = np.sort(rng.integers(len(expected) // 8 + 1, size=count)), rng.integers(5, size=count)
    target = backend.xp.array(expected)
    backend.add_rows(target, *map(backend.xp.asarray, (positions, rows, picks)))
    for position, pick in zip(positions, picks, strict=True):
        expected[position] += rows[pick]
    np.testing.assert_array_equal(backend.to_host(target), expected)


def test_a_small_run_keeps_its_digits_after_a_large_one(backend_name):
    backend = make_backend(backend_name, "float32")
    rows, starts = np.array([[1e9, 1], [1e9, 2], [0.25, 3], [1, 4], [2, 5]], np.float32), np.array([0, 2, 3])
    sums = run_sums(backend.xp.asarray(rows), backend.xp.asarray(starts))
    assert backend.to_host(sums).tolist() == [[2e9, 3], [0.25, 3], [3, 9]]


PLANTED_BUGS = {
    "a fiber's gradient is lost": ("end_run();\n    EACH(n, OUTER) flush(n);", "EACH(n, OUTER) flush(n);", "Not equal"),
    "half a sum over lanes": ("int gap = LANES / 2;", "int gap = LANES / 4;", "assert"),
    "no barrier": ("    __syncthreads();", "", "nan"),
    "a barrier for some": ("    __syncthreads();", "    if (threadIdx.x < 64) __syncthreads();", "deadlock"),
    "another group's mask": ("<< (group_in_warp * LANES)", "", "outside its mask"),
    "lanes beyond the rank": ("s * LANES + lane < RANK;", "true;", "outside the kernel's arrays"),
    "a misaligned batch": ("start = group * stretch;", "start = group * stretch + 1;", "misaligned"),
    "a draw too many": ("if (draw < count) positions", "if (draw <= count) positions", "a write outside"),
    "a search that stops early": ("length > 1;", "length > 2;", "not equal"),
}


@pytest.mark.slow
@pytest.mark.parametrize("bug", PLANTED_BUGS)
def test_a_bug_planted_in_a_kernel_fails_this_suite(plant_in_kernels, bug):
    right, wrong, symptom = PLANTED_BUGS[bug]
    plant_in_kernels(right, wrong)
    with pytest.raises(AssertionError, match=symptom):
        test_sum_and_gradients_match_dense_arithmetic("gpu", "fibers", CURVED, "float64")
        test_samplers_draw_what_the_reference_draws("gpu")


def test_the_sort_order_follows_fibers_that_the_marginals_hide():
    """Each of many products is offered in a few weeks, and then in most stores. Only stores make long runs in cache."""
    rng = np.random.default_rng(0)
    product, week = rng.integers(50_000, size=15_000), rng.integers(50, size=15_000)
    offer, store = np.nonzero(rng.random((15_000, 60)) < 0.7)
    entries = Entries((product[offer], store, week[offer]), np.ones(len(offer)))
    counts = [np.bincount(index) for index in entries.coords]
    assert arrange(counts).inner == (0,) and arrange(counts, [entries]).inner == (1,)
    shuffled = Entries(tuple(map(rng.permutation, entries.coords)), entries.values)
    assert arrange(counts, [shuffled]).inner != (1,)
