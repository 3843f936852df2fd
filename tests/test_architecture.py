"""docs/guides/architecture.md names what exists, and its examples work where it says to put them."""

import ast
import pkgutil
import re
import shutil
import tomllib
from importlib import import_module
from pathlib import Path

import numpy as np
import pytest
from oracles import dense, reconstruct
from rigs import launch
from scipy.optimize import minimize

import hpctensor as ht

ROOT = Path(__file__).parents[1]
PAGE = (ROOT / "docs" / "guides" / "architecture.md").read_text()
PROSE = re.sub(r"```.*?```", "", PAGE, flags=re.S)


def test_the_page_lists_the_layers_in_their_order():
    [contract, *_] = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["importlinter"]["contracts"]
    layers = [name for layer in contract["layers"] for name in layer.split(" | ") if name != "__main__"]
    rows = re.findall(r"^\| (`.*?) \|", PROSE.partition("\n## ")[0], flags=re.M)
    assert re.findall(r"\w+", " ".join(rows)) == layers


def test_the_files_and_functions_that_it_names_exist():
    paths = re.findall(r"`(\w+/[\w/.]*)`", PROSE)
    assert len(paths) > 10
    assert [path for path in paths if not (ROOT / path).exists() and not (ROOT / "hpctensor" / path).exists()] == []
    for name in re.findall(r"`((?!ht\.)[a-z]+(?:\.\w+)+)`", PROSE):
        assert pkgutil.resolve_name(f"hpctensor.{name}")


def paste_examples(package):
    examples = re.findall(r"The table is `(\w+)`, in `([\w.]+)`.*?```python\n(.*?)```", PAGE, flags=re.S)
    assert [table for table, *_ in examples] == ["CONSTRAINTS", "SOLVERS", "LOSSES"]
    for table, module, code in examples:
        path = package / Path(import_module(f"hpctensor.{module}").__file__).relative_to(Path(ht.__file__).parent)
        lines = path.read_text().splitlines(keepends=True)
        assignments = [node for node in ast.parse("".join(lines)).body if isinstance(node, ast.AnnAssign)]
        [end] = [node.end_lineno for node in assignments if node.target.id == table]
        path.write_text("".join([*lines[:end], code, *lines[end:]]))


@pytest.mark.slow
@pytest.mark.parametrize("processes", [1, 2])
def test_the_three_examples_find_the_optimum_together(processes, tmp_path):
    paste_examples(shutil.copytree(Path(ht.__file__).parent, tmp_path / "hpctensor"))
    rng = np.random.default_rng(0)
    shop, item, day = np.full((4, 1), 0.5), np.array([[0.6], [0.8]]), np.array([[3.0], [-2.0], [1.0]])
    x = dense([shop, item, day]) + rng.normal(0, 0.3, (4, 2, 3))
    np.save(tmp_path / "x.npy", x)
    (tmp_path / "run.yaml").write_text(re.search(r"```yaml\n(.*?)```", PAGE, flags=re.S)[1])
    arguments = "-m", "hpctensor", "fit", "run.yaml", "--rank=1", "--set=starts=2", "--set=tolerance=1e-10"
    done = launch(*arguments, processes=processes, folder=tmp_path, environment={"PYTHONPATH": str(tmp_path)})
    assert done.returncode == 0, done.stderr

    def model_and_objective(unknowns):
        shop, item, day = (part[:, None] for part in np.split(unknowns, [4, 6]))
        m = dense([shop / np.linalg.norm(shop), item / np.linalg.norm(item), day])
        return m, np.log1p(((m - x) / 2) ** 2).sum() + 5 * np.square(np.minimum(day, 0)).sum()

    best = minimize(lambda unknowns: model_and_objective(unknowns)[1], np.vstack([shop, item, day]).ravel())
    model = ht.load(tmp_path / "run.model.h5")
    assert model.summary["objective"] == pytest.approx(best.fun, rel=1e-6)
    np.testing.assert_allclose(reconstruct(model), model_and_objective(best.x)[0], atol=1e-3)
