"""New tables meet the labels of a stored model, whichever rules those were read under."""

import h5py
import numpy as np
import pandas as pd
import pytest

import hpctensor as ht
from hpctensor.errors import InputError

MODES = {"a": "a", "b": "b"}
QUICK = {"rank": 1, "backend": "numpy", "starts": 1}


@pytest.fixture
def table(tmp_path):
    def table(name, labels, c="1"):
        """The nth label has n events."""
        rows = (f'"{label}",{b},{c}\n' * n for n, label in enumerate(labels, 1) for b in "xy")
        (tmp_path / name).write_text("a,b,c\n" + "".join(rows))
        return tmp_path / name

    return table


@pytest.fixture
def stored_earlier(tmp_path):
    def stored_earlier(path, **keys):
        """A model whose file does not say that its labels are as they were written."""
        ht.fit({**QUICK, "tensors": {"x": {"path": path, "modes": MODES, "loss": "gaussian", **keys}}}).save(
            tmp_path / "old.h5"
        )
        with h5py.File(tmp_path / "old.h5", "r+") as file:
            del file.attrs["labels_as_written"]
        return ht.load(tmp_path / "old.h5")

    return stored_earlier


@pytest.mark.parametrize(
    ("stored", "written"),
    [
        (["1.5", "2.25"], ["1.50", "2.25"]),
        (["1234.5", "7"], ["1,234.50", "+7"]),
        (["428", "E849"], ["428.00", "E849"]),
        (["1.5, x", "2, y"], ["1.50, x", "2.0, y"]),
        (["2023-01-01T10:00:00+01:00", "x"], ["2023-01-01T09:00:00+00:00", "x"]),
    ],
)
def test_labels_that_were_respelled_are_found(table, stored_earlier, tmp_path, stored, written):
    model, path = stored_earlier(table("fitted.csv", stored)), table("new.csv", written)
    np.testing.assert_allclose(model.predict(path), [1, 1, 2, 2, 2, 2], rtol=1e-2)
    assert model.project(path, "b").left_out.get("x", {}) == {}
    started = ht.fit(path, modes=MODES, loss="gaussian", init=tmp_path / "old.h5", max_iterations=1, **QUICK)
    assert started.history["objective"][0] < 1e-3


def test_the_numbers_of_a_stored_where_are_still_numbers(table, stored_earlier):
    model = stored_earlier(table("fitted.csv", ["p", "q"], c="2.5"), where={"c": "2.5"})
    assert model.project(table("new.csv", ["p", "q"], c="2.50"), "b").left_out.get("x", {}) == {}


def test_a_new_model_keeps_codes_apart(table):
    versions = ht.fit(table("versions.csv", ["1.2", "1.9"]), modes=MODES, **QUICK)
    with pytest.raises(InputError, match='20" is not in the model'):
        versions.predict(table("new.csv", ["1.20"]))
    assert versions.project(table("new.csv", ["1.20", "1.9"]), "b").left_out["x"]
    codes = ht.fit(table("codes.csv", ["428", "428.0", "1.50"]), modes=MODES, **QUICK)
    np.testing.assert_allclose(codes.predict(table("new.csv", ["428.0"])), 2, rtol=1e-2)
    np.testing.assert_allclose(codes.predict(pd.DataFrame({"a": [1.5], "b": "x"})), 3, rtol=1e-2)


def test_questions_may_be_a_partitioned_folder(table, tmp_path):
    pd.DataFrame({"a": ["1.20", "1.2"], "b": "x"}).to_parquet(tmp_path / "lake", partition_cols=["a"])
    model = ht.fit(table("fitted.csv", ["1.2", "1.20"]), modes=MODES, **QUICK)
    np.testing.assert_allclose(model.predict(tmp_path / "lake"), [1, 2], rtol=1e-2)
