"""Every kind of stream checkpoint of version 1 goes on, and is saved again in the current version."""

import gzip
import json
import warnings
from pathlib import Path

import h5py
import numpy as np
import pytest
import stored_streams as stored
from oracles import reconstruct

import hpctensor as ht
from hpctensor.streaming.sources import watch

# What the release that wrote a checkpoint made of the remaining slices.
RELEASED_WEIGHTS = {
    "running_sums": [331.67985, 173.09889],
    "least_squares": [399.82068, 203.49948],
    "rehearsal": [335.96883, 176.66358],
    "online_gcp": [337.83056, 181.14214],
    "online_sgd": [331.84113, 176.77967],
}


def unpack(name, path):
    path.write_bytes(gzip.decompress((Path(__file__).parent / "stored" / f"{name}.checkpoint.gz").read_bytes()))
    return path


def error(model, truth, tensor="x"):
    return np.linalg.norm((reconstruct(model, tensor) - truth)[..., -6:]) / np.linalg.norm(truth[..., -6:])


@pytest.mark.slow
@pytest.mark.parametrize("name", stored.IN_MEMORY)
def test_a_saved_stream_goes_on(name, tmp_path):
    keys, arguments, taken = stored.IN_MEMORY[name]
    keys = stored.QUICK | keys | {"checkpoint": {"path": unpack(name, tmp_path / "state")}}
    x, stream = stored.counts(*arguments), ht.Stream(**keys)
    assert len(stream) == taken
    for t in range(taken, x.shape[2]):
        stream.update(x[..., t])
        if t == taken:
            stream.save()
            stream = ht.Stream(**keys)
    model = stream.model()
    assert model.stream["observed"].tolist() == x.sum(axis=(0, 1)).tolist()
    assert error(model, stored.rates(*arguments)) < 0.15
    if name in RELEASED_WEIGHTS:
        np.testing.assert_allclose(model.weights["x"], RELEASED_WEIGHTS[name], rtol=1e-4)
    assert model.summary["stream"]["adapted"][:1] == ([{"since": 19, "at": 30}] if arguments else [])


@pytest.mark.parametrize("name", stored.REPLAYED)
def test_a_replay_goes_on(name, tmp_path):
    unpack(name, tmp_path / "m.h5.checkpoint")
    keys, reports = stored.QUICK | {"mode": "mode2", "loss": "poisson", "output": tmp_path / "m.h5"}, []
    with pytest.raises(ht.InputError, match="checksum of tensor x"):
        ht.stream(stored.counts()[::-1], **keys)
    model = ht.stream(stored.counts(), on_slice=reports.append, **keys)
    assert len(reports) == (16 if name == "replay_waiting" else 7) and error(model, stored.rates()) < 0.12


@pytest.mark.slow
@pytest.mark.parametrize("name", stored.FOLLOWED)
def test_followed_files_count_once(name, tmp_path, monkeypatch):
    """They were taken from another folder, with a malformed one and a copy. One of the streams named no loss."""
    monkeypatch.setattr(watch, "QUIET_SECONDS", 0.0)
    monkeypatch.setattr(watch, "_open_for_writing", set)
    unpack(name, tmp_path / "m.h5.checkpoint")
    config = stored.followed_config(tmp_path, {"loss": "poisson"} if name == "followed_waiting" else {})
    for days in (10, 11):
        for day in range(days):
            stored.write_day(tmp_path, day)
        with warnings.catch_warnings(action="ignore"):
            model = ht.stream(config, mode="day", idle=0, **stored.QUICK)
        assert model.summary["stream"]["files"] == 2 * days
        assert model.summary["tensors"]["events"]["sum"] == stored.counts()[..., :days].sum() + days - 1
    assert error(model, stored.rates()[..., :11], "events") < 0.15


def test_a_record_that_lacks_a_field_is_called_damaged(tmp_path):
    keys = stored.QUICK | {"checkpoint": {"path": tmp_path / "state"}}
    ht.Stream(**keys).save()
    with h5py.File(tmp_path / "state", "r+") as file:
        assert file.attrs["format_version"] == 2
        record = json.loads(file.pop("record")[:].tobytes())
        del record["stream"]["tracker"]["waiting"]
        file["record"] = np.frombuffer(json.dumps(record).encode(), np.uint8)
    with pytest.raises(ht.InputError, match="is damaged"):
        ht.Stream(**keys)
