"""Tables that describe a mode's rows, and the names of components."""

import json
import re
from dataclasses import replace

import h5py
import numpy as np
import polars as pl
import pytest
import typer
from reported import LABELS, MARKUP, planted, plot, words

import hpctensor as ht
from hpctensor.cli.files import info
from hpctensor.cli.reporting import name, report
from hpctensor.cp.ktensor import LocalRows
from hpctensor.io.models.result import write_result

SHOPS = "shop;town;lat;lon;name\n1;Oslo;59,9;10,7;Torg\n2;Bergen;60,4;5,3;Kai\n3;Oslo;0;0;\n9;Bodø;67,3;14,4;Nord\n"


def shops():
    content = planted({"t": ("shop", "hour")}, 1, LABELS | {"shop": np.arange(1, 5)}, status="imported")
    return replace(content, factors={**content.factors, "shop": LocalRows(np.array([[0.1], [0.4], [0.2], [0.3]]))})


@pytest.mark.parametrize("form", ["csv", "parquet", "polars", "pandas"])
def test_rows_are_named_grouped_and_mapped(tmp_path, form):
    (tmp_path / "s.csv").write_text(SHOPS + SHOPS.splitlines()[1])
    frame = pl.read_csv(tmp_path / "s.csv", separator=";", decimal_comma=True).reverse()
    frame.write_parquet(tmp_path / "s.parquet")
    table = {"polars": frame, "pandas": frame.to_pandas().set_index("shop")}.get(form, tmp_path / f"s.{form}")
    keys = {"table": table, "group": "town", "map": ["lat", "lon"], "show": "name"}
    labels, towns, places = plot(shops(), [1], ["shop"], shop=keys).axes
    assert words(labels)[::2] == ["Torg (1)", "Kai (2)", "3", "4"]
    assert dict(zip(words(towns)[::2], words(towns)[1::2], strict=True)) == {
        "Bergen": "40%",
        "Oslo": "30%",
        "(none)": "30%",
    }
    dots = places.collections[1]
    assert np.asarray(dots.get_offsets()) == pytest.approx(np.array([[5.3, 60.4], [10.7, 59.9]]))
    assert dots.get_sizes()[0] == pytest.approx(4 * dots.get_sizes()[1])


def test_the_table_may_have_the_labels_that_a_fit_replaced_with_names(tmp_path, capsys):
    (tmp_path / "s.csv").write_text(SHOPS)
    (tmp_path / "sales.csv").write_text("store,item\n1,a\n2,a\n2,a\n2,a\n")
    modes = {
        "shop": {"column": "store", "names": {"path": tmp_path / "s.csv", "key": "shop", "show": "name"}},
        "item": "item",
    }
    ht.fit(
        {"tensors": {"sales": {"path": tmp_path / "sales.csv", "modes": modes}}},
        1,
        output=tmp_path / "m.h5",
        backend="numpy",
    )
    report(
        tmp_path / "m.h5", tmp_path / "m.html", attributes=[f"shop={tmp_path}/s.csv"], group=["shop=town"], as_json=True
    )
    assert json.loads(capsys.readouterr().out) == {"output": str(tmp_path / "m.html")}
    assert ">Bergen 75%, Oslo 25%<" in (tmp_path / "m.html").read_text()


@pytest.mark.parametrize(
    ("rows", "options", "message"),
    [
        ("", {"group": ["shop=twon"]}, 'no column "twon". The nearest is "town"'),
        ("", {"group": ["hour=town"]}, "Add --attributes hour=FILE"),
        ("", {"group": ["town"]}, "write a mode, an equals sign"),
        ("", {}, "name no column to use"),
        ("", {"places": ["shop=lat"]}, "`map`"),
        ("", {"group": ["shop=town"], "key": ["shop=name"]}, 'name holds no label such as "1"'),
        ("2;Oslo;1;1;x\n", {"group": ["shop=town"]}, 'the rows for shop "2" differ'),
        ("4;Oslo;120;1;x\n", {"places": ["shop=lat,lon"]}, "lat reaches 120"),
        ("4;Oslo;north;1;x\n", {"places": ["shop=lat,lon"]}, 'line 6: lat "north" is not a number'),
    ],
)
def test_a_bad_table_is_named(tmp_path, comm, capsys, rows, options, message):
    (tmp_path / "s.csv").write_text(SHOPS + rows)
    write_result(tmp_path / "m.h5", shops(), comm)
    with pytest.raises(typer.Exit):
        report(tmp_path / "m.h5", tmp_path / "m.html", attributes=[f"shop={tmp_path}/s.csv"], **options)
    assert message in capsys.readouterr().err and not (tmp_path / "m.html").exists()


def test_names_stay_with_the_model(tmp_path, capsys):
    path, rng = tmp_path / "m.h5", np.random.default_rng(0)
    model = ht.fit(rng.random((4, 3, 12)), 2, backend="numpy", starts=1, ridge=0, max_iterations=3)
    model.name_components({2: MARKUP})
    model.save(path)
    assert model.forecast(1, "mode2").component_names == ht.load(path).component_names == {2: MARKUP}
    assert "2 <span" in model._repr_html_() and "&lt;img" in model._repr_html_() and "<img" not in model._repr_html_()

    with h5py.File(path, "r+") as file:
        file["notes"] = [1, 2]
    path.chmod(0o600)
    name(path, ["1= a=b ", "2="])
    info(path)
    assert re.findall(r"Component .* \(", capsys.readouterr().out) == ["Component 1: a=b (", "Component 2 ("]
    with h5py.File(path) as file:
        assert file["notes"][:].tolist() == [1, 2] and path.stat().st_mode & 0o777 == 0o600
    assert "Component 1: a=b" in words(ht.load(path).plot([1]))

    before = path.read_bytes()
    for wrong in ("3=c", "one=c", "1"):
        with pytest.raises(typer.Exit):
            name(path, ["2=b", wrong])
    assert path.read_bytes() == before and list(tmp_path.iterdir()) == [path]
