"""The public calls: their help, and how their keywords meet a configuration."""

import doctest
import inspect
import re

import numpy as np
import pytest

import hpctensor as ht
from hpctensor.config import read_yaml
from hpctensor.objective.losses import LOSSES
from hpctensor.solvers import SOLVERS

PUBLIC = {name: getattr(ht, name) for name in ht.__all__} | {
    f"{owner.__name__}.{name}": method
    for owner in (ht.Model, ht.Stream)
    for name, method in inspect.getmembers(owner, inspect.isfunction)
    if not name.startswith("_")
}
CALLS = [name for name, call in PUBLIC.items() if inspect.isfunction(call)]


@pytest.mark.slow
@pytest.mark.parametrize("name", PUBLIC)
def test_the_example_runs(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    example = doctest.DocTestParser().get_doctest(PUBLIC[name].__doc__, {"np": np, "ht": ht}, name, None, None)
    failed, attempted = doctest.DocTestRunner(verbose=False).run(example)
    assert attempted and not failed


@pytest.mark.parametrize("name", [*CALLS, "Stream", "Share"])
def test_the_help_has_every_argument_and_the_result(name):
    text, signature = inspect.getdoc(PUBLIC[name]), inspect.signature(PUBLIC[name])
    lines = text.partition("Args:\n")[2].partition("\n\n")[0].splitlines()
    described = {word for line in lines if line[4] != " " for word in line.strip().partition(":")[0].split(", ")}
    assert described == signature.parameters.keys() - {"self"}
    assert ("Returns:" in text) == (signature.return_annotation is not None)


def test_the_help_of_a_model_has_every_attribute():
    attributes = inspect.getdoc(ht.Model).partition("Attributes:\n")[2].partition("\n\n")[0]
    public = {name for name in vars(ht.fit(np.ones((2, 2)), 1, backend="numpy")) if not name.startswith("_")}
    assert set(re.findall(r"^    (\w+):", attributes, re.MULTILINE)) == public


def test_the_help_of_fit_names_every_loss_and_solver():
    assert [name for name in (*LOSSES, *SOLVERS) if f'"{name}"' not in ht.fit.__doc__] == []


def configuration(**keys):
    x = np.random.default_rng(0).poisson(3.0, (4, 3, 6))
    tensors = {"x": {"data": x, "loss": "poisson", "modes": ["a", "b", "c"]}}
    solver = {"method": "lbfgs", "max_iterations": 2}
    return {
        "rank": 2,
        "seed": 7,
        "ridge": 0.5,
        "starts": 1,
        "backend": "numpy",
        "solver": solver,
        "tensors": tensors,
    } | keys


@pytest.mark.parametrize("call", [ht.fit, ht.stream])
def test_a_keyword_changes_its_own_key_and_no_other(call):
    source = configuration(stream={"mode": "c", "warmup": 3, "decay": 0.8})
    plain = read_yaml(call(source).config, "")
    assert (plain["rank"], plain["seed"], plain["ridge"], plain["tensors"]["x"]["loss"]) == (2, 7, 0.5, "poisson")
    assert read_yaml(call(source, 1, ridge=0, seed=0).config, "") == plain | {"rank": 1, "ridge": 0, "seed": 0}


def test_none_is_a_value_too(tmp_path):
    ht.fit(configuration(output=tmp_path / "m.h5"), output=None)
    assert list(tmp_path.iterdir()) == []


def test_a_keyword_outlasts_the_mapping_that_holds_its_key():
    model = ht.stream(configuration(), warmup=4, stream={"mode": "c", "warmup": 2})
    assert model.summary["stream"]["warmup_slices"] == 4
