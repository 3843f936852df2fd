"""Large dense arrays are fitted in place, by matrix products. Here small ones are made to."""

import tracemalloc

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from oracles import dense, match_score, reconstruct

import hpctensor as ht
from hpctensor.backends import boxes
from hpctensor.backends.base import INNER_PRODUCT, Arrangement
from hpctensor.backends.cpu.backend import CpuBackend
from hpctensor.backends.reference import NumpyBackend
from hpctensor.io.tensors import arrays as reading
from hpctensor.objective import arrays
from hpctensor.objective.losses import Poisson
from hpctensor.tensor import Entries


@pytest.fixture
def packed(monkeypatch):
    """The arrays that have taken the dense path."""
    seen = []
    for module in (arrays, reading):
        monkeypatch.setattr(module, "FEWEST_DENSE_CELLS", 1)
    monkeypatch.setattr(reading, "CHUNK_ENTRIES", 100)
    monkeypatch.setattr("hpctensor.tensor.CHUNK_ENTRIES", 100)
    monkeypatch.setattr(arrays, "boxes_of", lambda array, counted: seen.append(array) or boxes.boxes_of(array, counted))
    return seen


@settings(max_examples=40, deadline=None, derandomize=True)
@given(st.integers(0, 10**6), st.sampled_from(["all", "known", "nonzero", "unknown"]), st.booleans())
def test_boxes_give_the_sums_of_their_entries(seed, counted, is_linear):
    rng = np.random.default_rng(seed)
    shape = tuple(rng.integers(1, 9, rng.integers(2, 6)))
    x = rng.poisson(2, shape).astype(rng.choice(["float32", "float64"]))
    x[rng.random(shape) < 0.2 * (counted != "all")] = np.nan
    x = x.transpose(rng.permutation(x.ndim))
    is_entry = {"unknown": np.isnan(x), "nonzero": x > 0}.get(counted, ~np.isnan(x))
    entries = Entries(np.nonzero(is_entry), np.nan_to_num(x[is_entry], nan=1))
    factors = [rng.random((rows, 3)) for rows in x.shape]
    wanted, integrand = rng.random(x.ndim) < 0.6, INNER_PRODUCT if is_linear else Poisson().whole
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(boxes, "_WIDEST", 7)
        patch.setattr(boxes, "_CELLS", 30)
        tiles = boxes.boxes_of(x, counted)
    plain, results = NumpyBackend(np.dtype(float)), []
    for backend, own in (CpuBackend(np.dtype(float), 3), tiles), (plain, plain.pack(entries, Arrangement.unsorted(2))):
        gradients = [np.ones_like(factor) if want else None for factor, want in zip(factors, wanted, strict=True)]
        total = backend.mttkrp(own, factors, gradients, integrand, -1.5)
        results.append(np.concatenate([[total], *(each.ravel() for each in gradients if each is not None)]))
    np.testing.assert_allclose(*results, rtol=1e-10, atol=1e-10)
    assert sorted(np.concatenate([tile.values for tile in tiles])) == sorted(entries.values)


def counts(missing=0.0, level=1.0):
    rng = np.random.default_rng(0)
    x = rng.poisson(dense([rng.random((rows, 2)) for rows in (9, 8, 7)], np.array([30, 10])) + level).astype(float)
    return np.where(rng.random(x.shape) < missing, np.nan, x)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("x", "keys"),
    [
        (counts(level=30), {}),
        (np.asfortranarray(counts(0.1)), {}),
        (counts(0.1).astype(np.float32), {"absent": "missing"}),
        (counts(0.1), {"loss": "poisson"}),
        (counts(level=30), {"loss": "gamma"}),
        (counts().astype(int)[::2], {"nonnegative": True}),
        (counts(), {"method": "als"}),
    ],
)
def test_a_fit_is_that_of_the_coordinates(packed, x, keys):
    before, keys = x.copy(), {"starts": 1, "max_iterations": 6} | keys
    model, expected = (ht.fit(x, 2, backend=backend, **keys) for backend in ("cpu", "numpy"))
    assert packed
    np.testing.assert_allclose(reconstruct(model), reconstruct(expected), rtol=1e-5)
    found, wanted = (each.summary["tensors"]["x"] for each in (model, expected))
    assert found == {
        key: pytest.approx(own, rel=1e-6) if isinstance(own, float) else own for key, own in wanted.items()
    }
    np.testing.assert_array_equal(x, before)
    assert model.score(x) == model.score(np.ma.masked_invalid(x))


@pytest.mark.usefixtures("packed")
@pytest.mark.parametrize(
    ("value", "message"), [(np.inf, r"\(3, 2, 1\) is infinite"), (-1, "= 3, .* = 2, .* = 1 is -1")]
)
def test_a_bad_cell_is_named(value, message):
    x = counts()
    x[3, 2, 1] = value
    with pytest.raises(ht.InputError, match=message):
        ht.fit(x, 2, loss="poisson")


@pytest.mark.slow
@pytest.mark.parametrize("lacks_a_row", [False, True])
def test_ample_cells_are_not_held_out_unless_a_row_has_few(packed, lacks_a_row):
    x = counts(0.1)
    x[4] = np.nan if lacks_a_row else x[4]
    model = ht.fit(x, 2)
    assert ("held_out" in model.summary["tensors"]["x"]) == lacks_a_row
    assert reconstruct(model)[4].mean() > 0.3 * np.nanmean(x)


@pytest.mark.slow
def test_a_large_array_is_not_copied():
    rng = np.random.default_rng(0)
    factors = [rng.normal(size=(rows, 3)) for rows in (220, 210, 190)]
    x = np.einsum("ir,jr,kr->ijk", *factors, order="C")
    ht.fit(x[:70, :70, :70].copy(), 3)
    x[::7, ::3] = np.nan
    tracemalloc.start()
    try:
        model = ht.fit(x, 3, starts=2)
        assert tracemalloc.get_traced_memory()[1] < 0.5 * x.nbytes
    finally:
        tracemalloc.stop()
    assert match_score(list(model.factors.values()), factors) > 0.9999
