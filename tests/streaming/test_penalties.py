"""A stream and a fit have one objective, penalties included."""

import numpy as np
import pytest
from oracles import LOSS_TABLE, dense, planted, reconstruct
from rigs import Rig

import hpctensor as ht

WEIGHTS = {"x": 1.0, "y": 0.5}
PENALTIES = {
    "ridge": {"ridge": 0.7},
    "l1": {"l1": 0.4},
    "both": {"ridge": 0.7, "l1": 0.4},
    "a ridge for each mode": {"ridge": {"a": 2.0, "b": 0.3, "day": 1.0}},
    "ridge on one mode": {"ridge": {"b": 0.05}},
    "l1 on one mode": {"l1": {"a": 0.5}},
    "l1 on time": {"l1": {"day": 0.5}},
    "one of each": {"ridge": {"day": 0.05}, "l1": {"a": 0.5}},
}


def configuration(loss, is_coupled, days=14):
    """`y` has no mode of its own, so it gets one for its weights."""
    rng = np.random.default_rng(0)
    a, b, day = planted((7, 6, days), 2, rng)
    data = {"x": (dense([a, b, day], 3), ["a", "b", "day"]), "y": (dense([a, day], [8, 2]), ["a", "day"])}
    tensors = {
        name: {"data": rng.poisson(mean).astype(float), "modes": modes, "loss": loss, "weight": WEIGHTS[name]}
        for name, (mean, modes) in list(data.items())[: 1 + is_coupled]
    }
    return {"rank": 2, "backend": "numpy", "starts": 1, "tensors": tensors}


def dense_objective(model, source, factors, ridge=0.0, l1=0.0):
    """The formula of docs/guides/method.md, for factors that hold the weights."""
    tensors = source["tensors"]
    ridge, l1 = (each if isinstance(each, dict) else dict.fromkeys(model.factors, each) for each in (ridge, l1))
    total = 0.0
    for name, tensor in tensors.items():
        own = [factors[mode] for mode in tensor["modes"]]
        np.testing.assert_allclose(dense(own, factors.get(f"weights/{name}", 1.0)), reconstruct(model, name), atol=1e-9)
        total += tensor["weight"] * LOSS_TABLE[tensor["loss"]][1](tensor["data"], reconstruct(model, name)).sum()
        penalised = [mode for mode in tensor["modes"] if ridge.get(mode) or l1.get(mode)]
        others = [mode for mode in (*tensor["modes"], f"weights/{name}") if mode in factors and mode not in penalised]
        scale = np.prod([np.linalg.norm(factors[mode], axis=0) for mode in others], axis=0)
        for mode in penalised:
            measured = factors[mode] * scale ** (1 / len(penalised))
            cost = ridge.get(mode, 0) * np.square(measured).sum() + l1.get(mode, 0) * abs(measured).sum()
            total += cost / sum(mode in each["modes"] for each in tensors.values())
    return total


@pytest.mark.slow
@pytest.mark.usefixtures("in_any_job")
@pytest.mark.parametrize("is_coupled", [False, True])
@pytest.mark.parametrize("loss", ["gaussian", "poisson"])
@pytest.mark.parametrize("penalty", PENALTIES)
def test_a_streams_objective_is_the_dense_one_and_a_fits(penalty, loss, is_coupled, comm):
    source, keys = configuration(loss, is_coupled), PENALTIES[penalty]
    model = ht.stream(source, mode="day", warmup=8, max_iterations=15, **keys)
    rig = Rig(source, comm, rank=2, **keys)
    structure = rig.layout.structure
    factors = model._content.as_fitted(structure)
    assert ("weights/y" in structure.names) == is_coupled
    expected = dense_objective(model, source, dict(zip(structure.names, factors, strict=True)), **keys)
    assert model.summary["objective"] == pytest.approx(expected, rel=1e-8)
    assert rig.objective.evaluate(rig.unknowns(factors)).value == pytest.approx(expected, rel=1e-8)


@pytest.mark.slow
@pytest.mark.parametrize("method", ["running_sums", "rehearsal"])
@pytest.mark.parametrize(
    ("loss", "keys"),
    [("gaussian", {"ridge": {"b": 0.3}}), ("poisson", {"ridge": {"b": 0.02}}), ("poisson", {"l1": {"a": 3.0}})],
)
def test_a_penalty_on_one_mode_ends_near_a_static_fit(loss, keys, method):
    source = configuration(loss, is_coupled=False, days=60)
    static, free = ht.fit(source, prior=0, **keys), ht.fit(source, prior=0)
    model = ht.stream(source, mode="day", warmup=15, decay=1.0, method=method, **keys)
    effect = np.linalg.norm(reconstruct(static) - reconstruct(free))
    assert effect > 0.15 * np.linalg.norm(reconstruct(free))
    assert np.linalg.norm(reconstruct(model) - reconstruct(static)) < 0.3 * effect
    price = static.summary["objective"] - free.summary["objective"]
    assert 0 <= model.summary["objective"] - static.summary["objective"] < 0.05 * price
