"""YAML that expands or nests without end."""

import time

import h5py
import numpy as np
import pytest
from typer.testing import CliRunner

import hpctensor as ht
from hpctensor.cli import app
from hpctensor.config import read_yaml


def chain(first, link, length):
    return f"[&n0 {first}, {', '.join(f'&n{n + 1} ' + link.replace('*', f'*n{n}') for n in range(length))}]"


ENDLESS = {
    "doubling": chain("x", "[*, *]", 30),
    "merges": chain("{a: 1}", "{<<: [*, *, *]}", 30),
    "long text": chain("x" * 20_000, "[*, *, *, *]", 4),
    "itself": "&me [*me]",
    "lists": "[" * 5000 + "]" * 5000,
    "mappings": "{a: " * 5000 + "1" + "}" * 5000,
    "deep aliases": chain("x", "[*]", 500),
}


@pytest.mark.parametrize("text", ENDLESS.values(), ids=ENDLESS)
def test_it_is_refused_at_once_with_its_line(text):
    began = time.process_time()
    with pytest.raises(ht.InputError, match=r"^run\.yaml, line 2: (aliases expand|lists and mappings nest)"):
        read_yaml(f"rank: 1\ntensors: {text}", "run.yaml")
    assert time.process_time() - began < 3


def test_aliases_as_people_use_them_are_read():
    text = "a: &keys {x: [1, 2], y: &word z}\nb: {<<: *keys, y: 3}\nc: [*word, *keys]"
    keys = {"x": [1, 2], "y": "z"}
    assert read_yaml(text, "") == {"a": keys, "b": keys | {"y": 3}, "c": ["z", keys]}


@pytest.mark.parametrize(
    "line",
    [
        ["info", "run.yaml"],
        ["info", "x.tns", "--set", f"modes={ENDLESS['doubling']}"],
        ["info", "x.tns", "--set", "a." * 5000 + "b=1"],
        ["report", "m.h5"],
        ["predict", "m.h5", "x.tns"],
    ],
    ids=["file", "value", "key", "report", "predict"],
)
def test_every_way_in_refuses_it(tmp_path, monkeypatch, line):
    monkeypatch.chdir(tmp_path)
    text = f"rank: 1\ntensors: {ENDLESS['doubling']}"
    (tmp_path / "run.yaml").write_text(text)
    (tmp_path / "x.tns").write_text("1 1 1\n")
    ht.fit(np.eye(2), 1, backend="numpy", starts=1, output="m.h5")
    with h5py.File("m.h5", "r+") as file:
        file.attrs["config"] = text
    done = CliRunner().invoke(app, line)
    assert done.exit_code == 2 and "more than" in done.stderr and len(done.stderr) < 300
