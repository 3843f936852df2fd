"""Questions to a saved model whose table had `header`, `file_column` or `derive`."""

import h5py
import numpy as np
import pytest

import hpctensor as ht

ROWS = {"north": ["10.1.0.1 80", "10.1.0.2 80", "10.2.0.1 22"], "south": ["10.1.0.9 22", "10.2.0.1 22", "8.8.8.8 53"]}
KEYS = {
    "header": ["ip", "port"],
    "file_column": "file",
    "derive": {"far": "ip NOT LIKE '10.%'", "net": "split_part(ip, '.', 2)", "port": "port // 10"},
    "where": {"far": False, "net": {"not": "10.0.0.0/8"}},
    "modes": {"site": "file", "ip": "net", "port": "port"},
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("flows")
    for site, rows in ROWS.items():
        (folder / f"{site}.txt").write_text("\n".join(rows))
    ht.fit(folder / "*.txt", 1, loss="gaussian", backend="numpy", starts=1, output=folder / "m.h5", **KEYS)
    return folder


def test_cells_are_named_by_their_labels_or_by_what_those_were_made_of(folder):
    model = ht.load(folder / "m.h5")
    expected = model.predict({"site": ["north"] * 3, "ip": ["1", "1", "2"], "port": [8, 8, 2]})
    (folder / "cells.csv").write_text("port,ip,site\n80,10.1.7.7,north\n81,10.1.0.2,north\n22,10.2.0.1,north\n")
    for cells in (folder / "north.txt", folder / "cells.csv"):
        np.testing.assert_array_equal(model.predict(cells), expected)


def test_other_data_are_read_by_the_same_keys(folder):
    model = ht.load(folder / "m.h5")
    assert model.score()["left_out"] == {"far excluded by where": 1}
    assert model.score({"file": ["south"], "ip": ["10.1.5.5"], "port": [22]})["left_out"] == {}
    (folder / "east.new").write_text("\n".join(ROWS["north"]))
    projected = model.project(folder / "east.new", "site")
    assert list(projected.labels) == ["east"]


def test_rows_are_cited_with_their_added_columns(folder):
    rows = ht.load(folder / "m.h5").events(1, rows=2, count=1, columns=["far"])
    assert {"line", "far"} <= set(rows.columns) and set(rows["far"]) == {"false"}


def test_the_summary_names_a_value_of_where_that_no_row_has(folder):
    [warning] = (each for each in ht.load(folder / "m.h5").summary["warnings"] if each["kind"] == "unmatched")
    assert '"10.0.0.0/8" in net' in warning["message"]


def test_an_expression_in_a_stored_model_reads_no_file(folder, tmp_path):
    (path := tmp_path / "m.h5").write_bytes((folder / "m.h5").read_bytes())
    with h5py.File(path, "r+") as file:
        text = file.attrs["config"]
        assert "NOT LIKE" in text
        file.attrs["config"] = text.replace("NOT LIKE", f"IN (FROM read_csv('{folder}/north.txt')) OR ip LIKE")
    with pytest.raises(ht.InputError, match=r"derive\.far: .* cannot use a subquery"):
        ht.load(path).score()
