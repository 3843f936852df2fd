import json
from importlib.resources import files
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from jsonschema import Draft202012Validator

from hpctensor.cli.files import schema
from hpctensor.config import read_yaml, validate
from hpctensor.config.modes import Mode
from hpctensor.config.schema import json_schema
from hpctensor.errors import InputError

SHORTHANDS = """
rank: 2
ridge: {zone: 1e-3}
nonnegative: [zone]
init: earlier.h5
checkpoint: false
time_limit: 01:30:00
solver: {memory: auto}
stream: {mode: day, warmup: auto}
tensors:
  trips:
    path: [a.csv, b.csv]
    loss: {name: huber, d: 2}
    where: {fare: {above: 0}, kind: [a, 7], paid: true, 2023: x}
    value: {sum: fare}
    modes:
      origin: 7
      zone: {column: to, names: {path: zones.csv, key: id, show: Zone}}
      day: {column: time, every: 1d, from: 2023-01-01, unit: s, origin: 2014-01-01}
      miles: {column: distance, edges: [0, 1.5, .inf]}
      place: {columns: [lat, long], every: 0.002}
  weather:
    path: weather.csv
    value: max
    modes: {day: {column: date, every: 1d}, variable: {across: rest, standardize: true}}
  calls:
    path: calls.tns
    loss: poisson
    modes: [{name: day, from: 2023-01-01, every: 1d}, sender, {name: receiver, labels: receivers.txt}]
"""


def checked(text):
    return validate(read_yaml(text, "run.yaml"), Path("/data"), "run.yaml")


def suits_the_schema(text):
    """An editor sees a date as text."""
    content = json.loads(json.dumps(read_yaml(text, "run.yaml"), default=str))
    return Draft202012Validator(json_schema()).is_valid(content)


def test_the_packaged_schema_is_current(capsys):
    Draft202012Validator.check_schema(json_schema())
    schema()
    packaged = files("hpctensor").joinpath("schema.json").read_text()
    assert packaged == capsys.readouterr().out, "Run: hpctensor schema > hpctensor/schema.json"


def test_the_schema_accepts_real_configurations(shared):
    paths = [*(shared / "configs").glob("*.yaml"), *(Path(__file__).parents[2] / "configs").glob("*.yaml")]
    assert len(paths) > 4
    assert [path for path in paths if not suits_the_schema(path.read_text())] == []


def test_shorthands_suit_the_schema_and_survive_a_result_file():
    config = checked(SHORTHANDS)
    assert suits_the_schema(SHORTHANDS)
    again = checked(config.to_yaml())
    assert again.to_yaml() == config.to_yaml()
    assert again.tensors["trips"].modes == config.tensors["trips"].modes
    assert again.tensors["calls"].label_files == [Path("/data/receivers.txt")]


@pytest.mark.parametrize(
    ("right", "wrong", "words"),
    [
        ("rank:", "rnak:", "rnak: there is no such key. The nearest is `rank`"),
        ("memory:", "tol:", "The nearest is `tolerance`"),
        ("memory:", "Max-Iterations:", "The nearest is `max_iterations`"),
        ("init: earlier.h5", "max_iterations: 5", "It belongs under solver"),
        ("above:", "abov:", "tensors.trips.where.fare.abov: there is no such key. The nearest is `above`"),
        ("standardize:", "standardise:", "The nearest is `standardize`"),
        ("labels:", "label:", "tensors.calls.modes.2.label: there is no such key. The nearest is `labels`"),
        ("show:", "xyz:", "The keys here are path, key, show"),
    ],
)
def test_a_misspelt_key_gets_advice(right, wrong, words):
    text = SHORTHANDS.replace(right, wrong)
    with pytest.raises(InputError) as raised:
        checked(text)
    assert words in str(raised.value)
    assert not suits_the_schema(text)


def test_every_key_says_what_it_is_for():
    models = [json_schema(), *json_schema()["$defs"].values()]
    forms = [item for model in models for item in model.get("properties", {}).items()]
    assert len(forms) > 80
    assert [key for key, form in forms if not form.get("description", "").endswith(".")] == []


@pytest.mark.parametrize(
    ("right", "wrong", "words"),
    [
        ("rank: 2", "", "rank: this key is needed. Add it. (rank: The number of components.)"),
        ("mode: day, ", "", "(mode: The mode along which slices arrive.)"),
        ("memory: auto", "memory: -1", "(memory: The steps that L-BFGS remembers.)"),
        ("[0, 1.5, .inf]", "[0, far]", "(edges: The edges of bins."),
        ("every: 0.002", "every: wide", "(every: The width of a bin"),
        ("checkpoint: false", "checkpoint: {every: often}", "(every: The time between two checkpoints.)"),
    ],
)
def test_a_missing_or_wrong_value_is_told_what_its_key_is_for(right, wrong, words):
    with pytest.raises(InputError) as raised:
        checked(SHORTHANDS.replace(right, wrong))
    assert words in str(raised.value)


@given(
    halves=st.integers(1, 10**4),
    unit=st.sampled_from(
        [("min", 60), ("minutes", 60), ("h", 3600), ("Hour", 3600), ("d", 86_400), ("weeks", 604_800)]
    ),
    space=st.sampled_from(["", " "]),
)
def test_a_duration_means_the_same_in_every_key(halves, unit, space):
    text = f"{halves / 2:g}{space}{unit[0]}"
    config = validate({"rank": 1, "time_limit": text, "tensors": {"x": {}}}, Path(), "run.yaml")
    assert config.time_limit == Mode(column="t", every=text).seconds == halves * unit[1] / 2
