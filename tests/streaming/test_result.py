"""What a stream's result keeps: its tensors' spans, and its components' names."""

import numpy as np
import pandas as pd
import pytest

import hpctensor as ht

QUICK = {"backend": "numpy", "starts": 1, "loss": "poisson", "warmup": 4}


def test_a_replayed_tensor_covers_only_the_slices_of_its_data():
    rng = np.random.default_rng(0)
    day = {"column": "day", "every": 1}
    tensors = {
        name: {
            "data": pd.DataFrame({"day": rng.integers(*span, 2000), name: rng.integers(5, size=2000)}),
            "modes": {name: name, "day": day},
        }
        for name, span in (("long", (0, 20)), ("short", (2, 14)))
    }
    model = ht.stream({"tensors": tensors}, 1, mode="day", **QUICK)
    assert model.summary["tensors"]["short"]["spans"] == [[0, 5], [2, 14]]
    assert model.totals(tensor="short")["total"][0] == pytest.approx(2000, rel=0.03)


def blocks(sizes):
    """For each slice, the sizes of up to four blocks of 3 x 3 cells."""
    return np.stack([np.kron(np.diag(own), np.ones((3, 3))) for own in sizes], axis=2)


def name_of_block(model, block):
    return model.component_names.get(model.factors["mode0"][3 * block].argmax() + 1)


@pytest.mark.usefixtures("in_any_job")
@pytest.mark.parametrize("how", ["again", "init"])
def test_names_follow_their_components_as_those_change_places(how, folder):
    keys = QUICK | {"rank": 2, "mode": "mode2", "output": folder / "m.h5", "overwrite": True, "starts": 3}
    model = ht.stream(blocks([(9, 4, 0, 0), (8, 1, 0, 0)] * 3), **keys)
    model.name_components({1: "first", 2: "second"})
    model.save(folder / "m.h5", overwrite=True)
    later = {"init": folder / "m.h5", "output": folder / "n.h5", "warmup": 0} if how == "init" else {}
    model = ht.stream(blocks([(3, 9, 0, 0), (1, 8, 0, 0)] * 3), **keys | later)
    assert model.component_names == {1: "second", 2: "first"} and name_of_block(model, 0) == "first"
    assert ht.load((keys | later)["output"]).component_names == model.component_names


def test_a_name_whose_component_is_gone_is_not_given_to_another(tmp_path):
    keys = QUICK | {"rank": 2, "mode": "mode2", "output": tmp_path / "m.h5", "overwrite": True, "starts": 3}
    model = ht.stream(blocks([(9, 4, 0, 0), (8, 1, 0, 0)] * 3), **keys)
    model.name_components({1: "first", 2: "second"})
    model.save(tmp_path / "m.h5", overwrite=True)
    with pytest.warns(UserWarning, match='named "first"'):
        model = ht.stream(blocks([(0, 4, 9, 0), (0, 1, 8, 0)] * 3), **keys)
    assert model.component_names == {2: "second"}


def test_a_warm_up_that_a_penalty_empties_is_refused():
    with pytest.raises(ht.InputError, match="is zero"):
        ht.stream(blocks([(1, 2), (2, 1)] * 3), 2, mode="mode2", l1=1e3, **QUICK | {"loss": "gaussian"})
