"""Components that only some of the coupled tensors have."""

import numpy as np
import pytest
from oracles import dense, match_score, planted, reconstruct

import hpctensor as ht
from hpctensor.cli.text import summary_text

PRESENT = {"x": [0, 1, 2], "y": [0, 1, 3]}


def coupled(loss, second, seed, noise=0.1):
    """Two shared components, and one of each tensor's own."""
    rng = np.random.default_rng(seed)
    lengths = {"a": 50, "b": 14, "c": 12} | dict(zip("de", second, strict=False))
    truth = {m: rng.normal(size=(n, 4)) if loss == "gaussian" else planted([n], 4, rng)[0] for m, n in lengths.items()}
    tensors = {}
    for name, modes in {"x": "abc", "y": "ade"[: 1 + len(second)]}.items():
        mean = dense([truth[mode][:, PRESENT[name]] for mode in modes])
        data = mean + noise * rng.normal(size=mean.shape) if loss == "gaussian" else rng.poisson(10 * mean)
        tensors[name] = {"data": data, "modes": list(modes), "loss": loss}
    return truth, {"tensors": tensors}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("loss", "second", "noise"),
    [("gaussian", (12, 10), 0.5), ("gaussian", (60,), 0.1), ("gaussian", (60,), 0), ("poisson", (12, 10), None)],
)
def test_two_private_and_two_shared_components_are_told_apart(loss, second, noise):
    truth, source = coupled(loss, second, 21, noise)
    model = ht.fit(source, 4, private=True)
    assert sorted(each["tensors"] for each in model.summary["components"]) == [["x"], ["x", "y"], ["x", "y"], ["y"]]
    for name, modes in model.modes.items():
        found = [model.factors[mode][:, model.weights[name] != 0] for mode in modes]
        assert match_score(found, [truth[mode][:, PRESENT[name]] for mode in modes]) > 0.99
    assert (model.status, model.summary["warnings"]) == ("converged", [])
    assert not model.factors["b"][:, model.weights["x"] == 0].any()
    assert summary_text(model.summary).count("only in") == 2


@pytest.mark.slow
@pytest.mark.filterwarnings("error")
def test_in_single_precision_with_missing_cells():
    _, source = coupled("gaussian", (12, 10), 5, noise=0.5)
    for tensor in source["tensors"].values():
        tensor["data"][np.random.default_rng(0).random(tensor["data"].shape) < 0.4] = np.nan
    model = ht.fit(source, 4, private=True, dtype="float32", starts=3)
    assert model.status == "converged"
    assert sorted(len(each["tensors"]) for each in model.summary["components"]) == [1, 1, 2, 2]


@pytest.mark.slow
def test_a_share_drops_what_is_real_but_small():
    rng = np.random.default_rng(0)
    a, b, c, d, e = (rng.normal(size=(12, 2)) for _ in range(5))
    x, y = dense([a, b, c]), dense([a, d, e], np.array([1, 0.03]))
    source = {"tensors": {"x": {"data": x, "modes": list("abc")}, "y": {"data": y, "modes": list("ade")}}}
    kept = [np.count_nonzero(ht.fit(source, 2, private=each, starts=2).weights["y"]) for each in (True, 0.02)]
    assert kept == [2, 1]


@pytest.mark.slow
@pytest.mark.usefixtures("guard")
def test_back_ends_and_checkpoints_agree(folder):
    _, source = coupled("gaussian", (9,), 3, noise=2)
    keys = {"rank": 4, "private": True, "starts": 1, "weight": 1, "ridge": 0, "max_iterations": 3}
    expected, model = ht.fit(source, backend="numpy", **keys), None
    assert any(len(each["tensors"]) == 1 for each in expected.summary["components"])
    for _ in range(100):
        try:
            model = ht.fit(source, checkpoint={"path": folder / "saved"}, time_limit="0s", backend="numpy", **keys)
            break
        except ht.Interrupted:
            continue
    for other in (model, ht.fit(source, backend="gpu", **keys)):
        for name in "xy":
            np.testing.assert_allclose(reconstruct(other, name), reconstruct(expected, name), atol=1e-6)
            np.testing.assert_array_equal(other.weights[name] == 0, expected.weights[name] == 0)


@pytest.mark.mpi
def test_any_number_of_processes_gives_the_same():
    from mpi4py import MPI

    _, source = coupled("gaussian", (9,), 3, noise=2)
    keys = {"rank": 4, "private": True, "starts": 1, "weight": 1, "ridge": 0, "max_iterations": 3}
    together, alone = (ht.fit(source, comm=comm, **keys) for comm in (None, MPI.COMM_SELF))
    assert not all(weights.all() for weights in alone.weights.values())
    for name in "xy":
        np.testing.assert_allclose(together.weights[name], alone.weights[name], rtol=1e-6)


def test_one_tensor_is_refused():
    with pytest.raises(ht.InputError, match="private is for coupled tensors"):
        ht.fit(np.ones((3, 3)), 1, private=True)
