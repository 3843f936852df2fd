"""A stream keeps the constraints that act row by row, and refuses the rest."""

import numpy as np
import pytest
from oracles import dense, reconstruct
from shaped import SHAPES, planted_case

import hpctensor as ht


@pytest.mark.slow
@pytest.mark.parametrize("method", ["running_sums", "rehearsal"])
@pytest.mark.parametrize("loss", ["gaussian", "poisson"])
@pytest.mark.parametrize("streamed", ["mode0", "mode1"])
@pytest.mark.parametrize("name", ["simplex rows", "between", "group_l1"])
def test_those_that_act_row_by_row(name, streamed, loss, method):
    rng = np.random.default_rng(0)
    mean = 30 * dense(planted_case(name, rng, (16, 16, 6), rank=2))
    keys = {"constraints": {"mode0": SHAPES[name][0] if name != "group_l1" else {"group_l1": 0.1}}, "starts": 1}
    stream = {"mode": streamed, "method": method}
    model = ht.stream(rng.poisson(mean).astype(float), 2, loss=loss, stream=stream, **keys)
    factor = model.factors["mode0"] * model.scales["mode0"]
    # A stream keeps a positive model's rows a little above zero, so that they can come alive.
    is_floored = name == "group_l1" and loss == "poisson"
    assert SHAPES[name][2](factor * (factor > 1e-3 * factor.max()) if is_floored else factor)
    assert np.linalg.norm(reconstruct(model) - mean) < 0.1 * np.linalg.norm(mean)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"constraints": {"mode0": "unimodal"}}, "unimodal takes whole columns"),
        ({"constraints": {"mode2": {"smooth": 1}}}, "smooth takes whole columns"),
        ({"modes": ["a", "a", "mode2"]}, "cannot use one factor twice"),
        ({"modes": ["a", {"name": "b", "from": 0, "every": 2, "of": "a"}, "mode2"]}, "cannot make one mode `of`"),
    ],
)
def test_the_rest_are_refused_by_name(keys, message):
    with pytest.raises(ht.InputError, match=message):
        ht.stream(np.ones((4, 4, 12)), 1, stream={"mode": "mode2"}, **keys)
